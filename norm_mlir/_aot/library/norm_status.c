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
  return (unsigned)type < (unsigned)norm_type_name_count ? norm_type_names[type] : "no norm_type";
}
