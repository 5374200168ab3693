// Fused RMSNorm and LayerNorm kernels, compiled ahead of time by norm-gen.
//
// Every function may be called from any thread. Tensors are in the memory of the library's target: the
// current GPU's, or the host's. `stream` is a hipStream_t or a cudaStream_t of that GPU, and NULL is the
// default stream. A CPU library ignores it, and returns when the calling thread has done the work.

#ifndef NORM_KERNELS_H
#define NORM_KERNELS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
  NORM_OK,
  NORM_INVALID_ARGUMENT,  // Nothing was launched.
  NORM_NOT_BUILT,         // The call is valid, but this library has no kernel for it. Nothing was launched.
  NORM_DRIVER_ERROR,      // There is no GPU or no driver, or a call to the driver failed.
} norm_status;

// Why this thread's latest call failed, or "" if it did not. The text lasts until its next call.
const char *norm_last_error(void);

// As MLIR spells them. NORM_F8E4M3FNUZ is gfx942's fp8, and NORM_F8E4M3FN that of the other targets.
typedef enum {
  NORM_F32,
  NORM_F16,
  NORM_BF16,
  NORM_I8,
  NORM_F8E4M3FN,
  NORM_F8E4M3FNUZ,
  NORM_F8E5M2,
  NORM_F8E5M2FNUZ,
  NORM_F4E2M1FN,
  NORM_F8E8M0FNU,
  NORM_I1,
  NORM_I16,
  NORM_I32,
  NORM_I64,
} norm_type;

// The standard set.

typedef enum { NORM_RMSNORM, NORM_LAYERNORM } norm_op;

typedef enum {
  NORM_ADD_NONE,
  NORM_ADD_PRE,   // x + residual is rounded to x's type, stored in `sum`, and normalised.
  NORM_ADD_POST,  // x + residual is normalised in f32, and not stored.
} norm_add;

typedef enum {
  NORM_QUANT_NONE,
  NORM_QUANT_DYNAMIC,  // y holds codes, and `scale` is each row's largest magnitude over the largest code.
  NORM_QUANT_SMOOTH,   // The same, after multiplying by `smooth`.
} norm_quant;

typedef struct {
  norm_op op;
  norm_type x_type;  // Also that of residual, weight, bias and sum.
  norm_type y_type;  // x's type, or with quantisation the codes'.
  norm_add add;
  norm_quant quant;
} norm_traits;

// A pointer that the traits do not call for must be NULL. y and sum may each be x or residual, with the same
// rows in the same places; no other tensors may overlap an output.
typedef struct {
  int64_t rows, columns;
  float epsilon;

  const void *x, *residual;   // [rows, columns]
  const void *weight, *bias;  // [columns]. LayerNorm has a bias, and RMSNorm has none.
  const float *smooth;        // [columns]

  void *y, *sum;       // [rows, columns]
  float *scale;        // [rows]
  float *mean, *rstd;  // [rows], or NULL to skip either. Only LayerNorm has a mean.

  // Elements from the start of one row to that of the next. An input's may be 0, which repeats its row.
  int64_t x_stride, residual_stride, y_stride, sum_stride;
} norm_args;

// On a GPU, the first call with each kernel loads it. Make that call before capturing a graph.
norm_status norm_forward(const norm_traits *traits, const norm_args *args, void *stream);

// The functions of an IR file.

// Sizes and strides count elements, but for NORM_F4E2M1FN, where they count bytes of two codes each.
// An argument of the type f32 is a tensor of rank 0 in the host's memory.
typedef struct {
  void *data;
  norm_type type;
  int rank;
  const int64_t *sizes, *strides;
} norm_tensor;

norm_status norm_launch(const char *function, const norm_tensor *inputs, int input_count,
                        const norm_tensor *outputs, int output_count, void *stream);

// What was built.

typedef struct {
  const char *name, *chip;
  const norm_traits *traits;  // NULL if it comes from an IR file.
  int64_t min_columns, max_columns, column_multiple;
} norm_kernel;

// Each kernel in turn, from index 0, and then NULL.
const norm_kernel *norm_kernel_at(int index);

// The kernel that this thread's latest call launched, or NULL if it launched none.
const norm_kernel *norm_last_kernel(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
