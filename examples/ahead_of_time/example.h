#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <norm_kernels.h>
#include <stdbool.h>
#include <stddef.h>

// device.c: what an engine already has. Any failure ends the program.

// Opens the driver that `chip` needs, and gives a new stream.
void *open_device(const char *chip);
void *copy_to_device(const void *host, size_t size);
// Waits for the stream, copies back, and frees the device's memory.
void take_from_device(void *host, void *device, size_t size, void *stream);

// formats.c: C has none of these types but f32 and int8.

size_t size_of(norm_type type);
double load(norm_type type, const void *array, int64_t index);
// Rounds to nearest even. It takes f32, f16 and bf16.
void store(norm_type type, void *array, int64_t index, double value);
// The distance between the type's values around `value`.
double spacing(norm_type type, double value);
double largest_code(norm_type type);

// reference.c

// Whether one row of the outputs is what double precision gives, to within its last rounding.
bool row_is_right(const norm_traits *traits, const norm_args *host, int64_t row);

#endif
