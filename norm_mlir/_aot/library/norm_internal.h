// The tables that norm-gen writes, and what the parts of the library ask of each other.

#ifndef NORM_INTERNAL_H
#define NORM_INTERNAL_H

#include <stdbool.h>
#include <stddef.h>

#include "norm_kernels.h"

#pragma GCC visibility push(hidden)

enum { MAX_RANK = 8, MAX_TENSORS = 32, MAX_ARGUMENTS = 256, DYNAMIC = -1 };

// The fields of norm_args.
typedef enum {
  ROLE_NONE,
  ROLE_X,
  ROLE_RESIDUAL,
  ROLE_WEIGHT,
  ROLE_BIAS,
  ROLE_SMOOTH,
  ROLE_EPSILON,
  ROLE_Y,
  ROLE_SUM,
  ROLE_SCALE,
  ROLE_MEAN,
  ROLE_RSTD,
  ROLES,
} Role;

typedef enum {
  UNUSED,
  STREAMED,  // An input of x's shape.
  SHARED,    // An input that broadcasts to it.
  TABLE,     // An input whose rows are picked by position.
  SCALAR,    // An f32 in the host's memory, which is passed by value.
  DESTINATION,
  OPTIONAL,  // An output that a null pointer skips.
} Use;

typedef struct {
  Use use;
  Role role;
  norm_type type;
  int element_bytes, per_byte;
  int64_t grain;       // The columns that share an element; 0 if the whole row does.
  int64_t padding[2];  // What the sizes of tiled scales are rounded up to, or else 0.
  int rank;
  int64_t shape[MAX_RANK];
} Operand;

// `tensor` counts a function's inputs, and then its outputs.
typedef struct {
  enum { POINTER, ROWS, SIZE, STRIDE, VALUE } kind;
  uint8_t tensor, axis;
  uint8_t alignment;  // In bytes, of each row behind a pointer.
} Argument;

typedef struct {
  norm_kernel info;
  unsigned block, rows_per_block;
  bool is_dependent;  // Whether it may start before the previous kernel ends.
  int64_t max_rows;
  int argument_count;
  const Argument *arguments;
  const char *image;                     // For a GPU: the code object or the PTX.
  void (*entry)(const int64_t *values);  // For the CPU.
} Kernel;

// A function, on one chip. Its kernels lie together in norm_kernels, the preferred ones first.
typedef struct {
  const char *name;
  int chip;
  const norm_traits *traits;
  int input_count, output_count, x;
  int64_t column_multiple, max_columns;
  const Operand *operands;
  int first_kernel, kernel_count;
} Function;

// norm_tables.c

extern const Kernel norm_kernels[];
extern const Function norm_functions[];
extern const char *const norm_chips[], *const norm_type_names[];
extern const int norm_kernel_count, norm_function_count, norm_chip_count, norm_type_name_count;
extern const char norm_chip_list[];
const char *norm_missing_cpu_feature(void);

// Keeps a symbol that is defined outside C from being exported.
#define HIDDEN __attribute__((visibility("hidden")))

// The assembler finds `file` through the include path. PTX is text, and so needs the final zero.
#define EMBED(symbol, file)                                                 \
  __asm__(".pushsection .rodata\n.balign 64\n" #symbol ":\n.incbin \"" file \
          "\"\n"                                                            \
          ".byte 0\n.popsection");                                          \
  extern HIDDEN const char symbol[]

#define NEED_CPU_FEATURE(name) \
  if (!__builtin_cpu_supports(name)) return name

// norm_status.c

void norm_begin_call(void);
norm_status norm_fail(norm_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
void norm_record_launch(const Kernel *kernel);
const char *norm_type_name(norm_type type);

#define TRY(call)                 \
  do {                            \
    norm_status status_ = (call); \
    if (status_) return status_;  \
  } while (0)

// norm_cpu.c or norm_gpu.c

typedef struct Device Device;

// This thread's device, and its place in norm_chips.
norm_status norm_current_device(Device **device, int *chip);
norm_status norm_start(Device *device, const Kernel *kernel, int64_t rows, int64_t *values, void *stream);

// norm_checks.c and norm_dispatch.c

typedef struct {
  const Function *function;
  norm_tensor tensors[MAX_TENSORS];
  int64_t rows, columns;  // These are set by norm_check.
} Call;

extern const char *const norm_role_names[ROLES];

norm_status norm_check(Call *call);
// For a call that has been checked.
norm_status norm_dispatch(const Call *call, Device *device, void *stream);

// Returns the f32 at the start of an argument's slot.
static inline float norm_float(int64_t slot) {
  return (union { int64_t slot; float value; }){slot}.value;
}

// An axis of one element may claim any stride. Here it has 0.
static inline int64_t norm_stride(const norm_tensor *tensor, int axis) {
  return tensor->sizes[axis] > 1 ? tensor->strides[axis] : 0;
}

#pragma GCC visibility pop

#endif
