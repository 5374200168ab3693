// Reads and writes the small number formats. The example expects no infinity and no NaN, so most of their
// codes are read as large numbers.

#include <math.h>

#include "example.h"

static const struct {
  int bits, mantissa, bias;
  double largest;
} formats[] = {
    [NORM_F32] = {32, 23, 127, 0}, [NORM_F16] = {16, 10, 15, 0},     [NORM_BF16] = {16, 7, 127, 0},
    [NORM_I8] = {8, 0, 0, 127},    [NORM_F8E4M3FN] = {8, 3, 7, 448}, [NORM_F8E4M3FNUZ] = {8, 3, 8, 240},
};

size_t size_of(norm_type type) { return formats[type].bits / 8; }

double largest_code(norm_type type) { return formats[type].largest; }

// Subnormal values share the exponent of the least normal one.
static int exponent_of(norm_type type, double value) {
  int least = 1 - formats[type].bias;
  return value && ilogb(value) > least ? ilogb(value) : least;
}

double spacing(norm_type type, double value) {
  return type == NORM_I8 ? 1 : ldexp(1, exponent_of(type, value) - formats[type].mantissa);
}

double load(norm_type type, const void *array, int64_t index) {
  if (type == NORM_F32) return ((const float *)array)[index];
  if (type == NORM_I8) return ((const int8_t *)array)[index];
  int code = size_of(type) == 2 ? ((const uint16_t *)array)[index] : ((const uint8_t *)array)[index];
  if (type == NORM_F8E4M3FNUZ && code == 0x80) return NAN;
  int sign = 1 << (formats[type].bits - 1), one = 1 << formats[type].mantissa, field = code % sign / one;
  double magnitude = ldexp(code % one + (field ? one : 0), (field ? field : 1) - formats[type].bias) / one;
  return code & sign ? -magnitude : magnitude;
}

void store(norm_type type, void *array, int64_t index, double value) {
  if (type == NORM_F32) {
    ((float *)array)[index] = value;
    return;
  }
  // The leading one of a normal value, or one that rounding carries out, adds to the exponent's field.
  int below = (exponent_of(type, value) + formats[type].bias - 1) << formats[type].mantissa;
  ((uint16_t *)array)[index] = (value < 0) << 15 | (below + lrint(fabs(value) / spacing(type, value)));
}
