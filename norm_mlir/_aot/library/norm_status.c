// What a thread can ask about its latest call.

#include <stdarg.h>
#include <stdio.h>

#include "norm_internal.h"

static _Thread_local char message[512];
static _Thread_local const norm_kernel *launched;

const char *norm_last_error(void) { return message; }

const norm_kernel *norm_last_kernel(void) { return launched; }

void norm_begin_call(void) {
  message[0] = 0;
  launched = NULL;
}

void norm_record_launch(const Kernel *kernel) { launched = &kernel->info; }

norm_status norm_fail(norm_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

const char *norm_type_name(norm_type type) {
#define NAME(constant) [constant] = #constant
  static const char *const names[] = {
      NAME(NORM_F32),      NAME(NORM_F16),        NAME(NORM_BF16),   NAME(NORM_I8),
      NAME(NORM_F8E4M3FN), NAME(NORM_F8E4M3FNUZ), NAME(NORM_F8E5M2), NAME(NORM_F8E5M2FNUZ),
      NAME(NORM_F4E2M1FN), NAME(NORM_F8E8M0FNU),  NAME(NORM_I1),     NAME(NORM_I16),
      NAME(NORM_I32),      NAME(NORM_I64),
  };
  return (unsigned)type < sizeof names / sizeof *names ? names[type] : "no norm_type";
}
