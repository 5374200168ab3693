// What norm_gpu.c needs from a vendor's driver. HIP's module API mirrors CUDA's, so most of it is shared.

#ifndef NORM_DRIVER_H
#define NORM_DRIVER_H

#include "norm_internal.h"

#pragma GCC visibility push(hidden)

// Each gives 0, or the driver's code for an error.
typedef struct {
  int (*load_module)(void **module, const void *image);
  int (*get_function)(void **function, void *module, const char *name);
  int (*launch)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **parameters,
                void **extra);
  // Launches a kernel that waits for the previous one by itself. It is NULL if the driver cannot.
  int (*launch_dependent)(void *function, unsigned grid, unsigned block, void *stream, void **parameters);
} Driver;

// norm_hip.c or norm_cuda.c

// Is called once. The others are called only after it has succeeded.
norm_status norm_open_driver(Driver *driver);
// Tells this thread's device or context from every other that the process has had.
norm_status norm_device_key(uint64_t *key);
// The name of this thread's GPU, and the place in norm_chips of the chip that suits it, or -1.
norm_status norm_identify(char *name, size_t size, int *chip);
// NORM_OK for the code 0. Otherwise it reports that `action` failed.
norm_status norm_driver_status(int code, const char *action);

// norm_gpu.c

// Sets the function pointer at `slot`, and tells whether the library has that function.
bool norm_bind(void *library, const char *name, void *slot);

#define BIND(library, name, pointer)         \
  if (!norm_bind(library, name, &(pointer))) \
  return norm_fail(NORM_DRIVER_ERROR, "the GPU driver lacks %s", name)

#pragma GCC visibility pop

#endif
