// The norms in double precision.

#include <math.h>
#include <stdlib.h>

#include "example.h"

static const double NOISE = 1e-5;  // What f32 arithmetic may add, as a share of a row's largest value.

static bool is_near(const float *saved, int64_t row, double wanted, double size) {
  return !saved || fabs(saved[row] - wanted) <= NOISE * size;
}

// Fills `values` with what the norm sees, and tells whether the stored sum is right.
static bool add(const norm_traits *traits, const norm_args *host, int64_t row, double *values) {
  norm_type type = traits->x_type;
  bool right = true;
  for (int64_t i = 0; i < host->columns; i++) {
    float value = load(type, host->x, row * host->x_stride + i);
    if (host->residual) value += (float)load(type, host->residual, row * host->residual_stride + i);
    if (host->sum) {
      uint16_t rounded;
      store(type, &rounded, 0, value);
      value = load(type, &rounded, 0);
      right &= value == load(type, host->sum, row * host->sum_stride + i);
    }
    values[i] = value;
  }
  return right;
}

bool row_is_right(const norm_traits *traits, const norm_args *host, int64_t row) {
  int64_t columns = host->columns;
  double *values = malloc(columns * sizeof *values), mean = 0, variance = 0, amax = 0, scale = 1;
  if (!values) abort();
  bool right = add(traits, host, row, values);
  for (int64_t i = 0; traits->op == NORM_LAYERNORM && i < columns; i++) mean += values[i] / columns;
  for (int64_t i = 0; i < columns; i++) variance += (values[i] - mean) * (values[i] - mean) / columns;
  double rstd = 1 / sqrt(variance + host->epsilon);
  right &=
      is_near(host->mean, row, mean, fabs(mean) + sqrt(variance)) && is_near(host->rstd, row, rstd, rstd);

  for (int64_t i = 0; i < columns; i++) {
    values[i] = (values[i] - mean) * rstd * load(traits->x_type, host->weight, i);
    if (host->bias) values[i] += load(traits->x_type, host->bias, i);
    if (host->smooth) values[i] *= host->smooth[i];
    amax = fmax(amax, fabs(values[i]));
  }
  if (host->scale && amax) scale = amax / largest_code(traits->y_type);
  right &= is_near(host->scale, row, scale, scale);
  for (int64_t i = 0; i < columns; i++) {
    double wanted = values[i] / scale, found = load(traits->y_type, host->y, row * host->y_stride + i);
    right &= fabs(found - wanted) <= spacing(traits->y_type, wanted) / 2 + NOISE * amax / scale;
  }
  free(values);
  return right;
}
