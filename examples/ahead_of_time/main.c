// Runs each kernel of the library at both ends of its bucket and just past it, and checks every result.
//
//     check_kernels [PATTERN [ROWS]]

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "example.h"

enum { MAX_ARRAYS = 10, FILLER = 0x55, LOOPED_COLUMNS = 20000 };

// The arrays of one call, each on the host and on the device.
typedef struct {
  int count;
  struct {
    void *host, *device;
    size_t size;
  } of[MAX_ARRAYS];
} Arrays;

// An input gets random values between `low` and `high`. An output, for which they are equal, gets FILLER.
static void *new_array(Arrays *arrays, norm_type type, int64_t length, double low, double high) {
  size_t size = length * size_of(type);
  void *host = malloc(size);
  if (!host) abort();
  memset(host, FILLER, size);
  for (int64_t i = 0; low < high && i < length; i++)
    store(type, host, i, low + (high - low) * rand() / RAND_MAX);
  arrays->of[arrays->count].host = host;
  arrays->of[arrays->count].device = copy_to_device(host, size);
  arrays->of[arrays->count++].size = size;
  return host;
}

static void *on_device(const Arrays *arrays, const void *host) {
  for (int i = 0; i < arrays->count; i++)
    if (arrays->of[i].host == host) return arrays->of[i].device;
  return NULL;
}

static bool gap_is_untouched(const void *array, norm_type type, int64_t from, int64_t to) {
  for (size_t byte = from * size_of(type); array && byte < to * size_of(type); byte++)
    if (((const unsigned char *)array)[byte] != FILLER) return false;
  return true;
}

// Rows lie `gap` elements apart. Sets `*right` if the call succeeds.
static norm_status run(const norm_traits *traits, int64_t rows, int64_t columns, int64_t gap, bool statistics,
                       void *stream, bool *right) {
  Arrays arrays = {0};
  norm_type type = traits->x_type;
  int64_t stride = columns + gap;
  bool centred = traits->op == NORM_LAYERNORM;
  norm_args host = {.rows = rows, .columns = columns, .epsilon = columns % 2 ? 1e-5f : 0.25f};
  host.x_stride = host.residual_stride = host.y_stride = host.sum_stride = stride;
  host.x = new_array(&arrays, type, rows * stride, -1, 3);
  host.weight = new_array(&arrays, type, columns, 0.5, 1.5);
  host.y = new_array(&arrays, traits->y_type, rows * stride, 0, 0);
  if (centred) host.bias = new_array(&arrays, type, columns, -1, 1);
  if (traits->add != NORM_ADD_NONE) host.residual = new_array(&arrays, type, rows * stride, -2, 2);
  if (traits->add == NORM_ADD_PRE) host.sum = new_array(&arrays, type, rows * stride, 0, 0);
  if (traits->quant != NORM_QUANT_NONE) host.scale = new_array(&arrays, NORM_F32, rows, 0, 0);
  if (traits->quant == NORM_QUANT_SMOOTH) host.smooth = new_array(&arrays, NORM_F32, columns, 0.5, 2);
  if (statistics) host.rstd = new_array(&arrays, NORM_F32, rows, 0, 0);
  if (statistics && centred) host.mean = new_array(&arrays, NORM_F32, rows, 0, 0);

  norm_args args = host;
#define MOVE(field) args.field = on_device(&arrays, host.field)
  MOVE(x), MOVE(residual), MOVE(weight), MOVE(bias), MOVE(smooth);
  MOVE(y), MOVE(sum), MOVE(scale), MOVE(mean), MOVE(rstd);

  norm_status status = norm_forward(traits, &args, stream);

  for (int i = 0; i < arrays.count; i++)
    take_from_device(arrays.of[i].host, arrays.of[i].device, arrays.of[i].size, stream);
  *right = status == NORM_OK;
  for (int64_t row = 0, end = stride; *right && row < rows; row++, end += stride)
    *right = row_is_right(traits, &host, row) && gap_is_untouched(host.y, traits->y_type, end - gap, end) &&
             gap_is_untouched(host.sum, type, end - gap, end);
  for (int i = 0; i < arrays.count; i++) free(arrays.of[i].host);
  return status;
}

int main(int argc, char **argv) {
  const char *pattern = argc > 1 ? argv[1] : "*";
  int64_t rows = argc > 2 ? atoll(argv[2]) : 3;
  if (rows < 1) return fprintf(stderr, "usage: %s [PATTERN [ROWS]]\n", argv[0]), 1;
  void *stream = open_device(norm_kernel_at(0)->chip);
  int calls = 0, failures = 0;
  const norm_kernel *kernel;
  for (int index = 0; (kernel = norm_kernel_at(index)); index++) {
    if (!kernel->traits || fnmatch(pattern, kernel->name, 0)) continue;
    // A gap of one vector keeps rows aligned. A gap of one element leaves most to the narrow kernels.
    int64_t gap = kernel->column_multiple;
    int64_t longest = kernel->max_columns < LOOPED_COLUMNS ? kernel->max_columns : LOOPED_COLUMNS;
    int64_t widths[] = {kernel->min_columns, longest, longest + 1};
    for (int i = 0; i < 3; i++) {
      bool right, statistics = i != 0;
      norm_status status = run(kernel->traits, rows, widths[i], gap, statistics, stream, &right);
      // A library may have been built without statistics, or without the next bucket.
      if (status == NORM_NOT_BUILT && statistics)
        status = run(kernel->traits, rows, widths[i], gap, false, stream, &right);
      if (status == NORM_NOT_BUILT && widths[i] > longest) continue;
      printf("%s at %" PRId64 " columns: %s\n", status ? kernel->name : norm_last_kernel()->name, widths[i],
             status  ? norm_last_error()
             : right ? "right"
                     : "WRONG");
      calls++;
      failures += !right;
    }
  }
  printf("%d of %d calls are right\n", calls - failures, calls);
  return failures || !calls;
}
