// Memory and a stream on the library's target. An engine would call hipMalloc or cudaMalloc; this finds the
// driver when it runs, so that it builds with no GPU's headers.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "example.h"

static void *driver;  // NULL on the CPU.
static bool is_amd;

static void *function(const char *name) {
  void *found = dlsym(driver, name);
  if (!found) fprintf(stderr, "%s\n", dlerror()), exit(1);
  return found;
}

static void check(int code, const char *name) {
  if (code) fprintf(stderr, "%s failed with code %d\n", name, code), exit(1);
}

#define CALL(name, types, ...) check(((int(*) types)function(name))(__VA_ARGS__), name)

void *open_device(const char *chip) {
  if (!strcmp(chip, "cpu")) return NULL;
  is_amd = !strncmp(chip, "gfx", 3);
  const char *hip[] = {"libamdhip64.so",   "/opt/rocm/lib/libamdhip64.so", "libamdhip64.so.8",
                       "libamdhip64.so.7", "libamdhip64.so.6",             "libamdhip64.so.5",
                       NULL};
  const char *cuda[] = {"libcuda.so.1", NULL};
  for (const char **name = is_amd ? hip : cuda; *name && !driver; name++) driver = dlopen(*name, RTLD_NOW);
  if (!driver) fprintf(stderr, "found no driver for %s: %s\n", chip, dlerror()), exit(1);
  void *stream, *context;
  if (is_amd) {
    CALL("hipStreamCreate", (void **), &stream);
  } else {
    CALL("cuInit", (unsigned), 0);
    CALL("cuDevicePrimaryCtxRetain", (void **, int), &context, 0);
    CALL("cuCtxSetCurrent", (void *), context);
    CALL("cuStreamCreate", (void **, unsigned), &stream, 0);
  }
  return stream;
}

void *copy_to_device(const void *host, size_t size) {
  void *device;
  if (!driver) {
    if (!(device = malloc(size))) abort();
    return memcpy(device, host, size);
  }
  CALL(is_amd ? "hipMalloc" : "cuMemAlloc_v2", (void **, size_t), &device, size);
  CALL(is_amd ? "hipMemcpyHtoD" : "cuMemcpyHtoD_v2", (void *, const void *, size_t), device, host, size);
  return device;
}

void take_from_device(void *host, void *device, size_t size, void *stream) {
  if (!driver) {
    memcpy(host, device, size);
    free(device);
    return;
  }
  CALL(is_amd ? "hipStreamSynchronize" : "cuStreamSynchronize", (void *), stream);
  CALL(is_amd ? "hipMemcpyDtoH" : "cuMemcpyDtoH_v2", (void *, void *, size_t), host, device, size);
  CALL(is_amd ? "hipFree" : "cuMemFree_v2", (void *), device);
}
