// Runs kernels on the calling thread.

#include "norm_internal.h"

norm_status norm_current_device(Device **device, int *chip) {
  const char *missing = norm_missing_cpu_feature();
  *device = NULL;
  *chip = 0;
  if (missing)
    return norm_fail(NORM_NOT_BUILT, "the kernels were built for a CPU with %s, which this lacks", missing);
  return NORM_OK;
}

norm_status norm_start(Device *device, const Kernel *kernel, int64_t rows, int64_t *values, void *stream) {
  (void)device, (void)rows, (void)stream;
  kernel->entry(values);
  return NORM_OK;
}
