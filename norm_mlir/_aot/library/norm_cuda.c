// The CUDA driver, found when the program runs.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "norm_driver.h"

enum { COMPUTE_MAJOR = 75, COMPUTE_MINOR = 76 };

static int (*get_error_string)(int code, const char **text);
static int (*get_device)(int *device, int ordinal);
static int (*get_attribute)(int *value, int attribute, int device);
static int (*retain_primary_context)(void **context, int device);
static int (*get_context)(void **context);
static int (*set_context)(void *context);
static int (*get_context_device)(int *device);
static int (*get_context_id)(void *context, unsigned long long *id);  // Since CUDA 12.

#define FIND(call) TRY(norm_driver_status(call, "finding an NVIDIA GPU"))

// CUlaunchAttribute and CUlaunchConfig.
typedef struct {
  int id;
  _Alignas(8) int value[16];
} LaunchAttribute;
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  const LaunchAttribute *attributes;
  unsigned attribute_count;
} LaunchConfig;
enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6 };
static int (*launch_with_config)(const LaunchConfig *config, void *function, void **parameters, void **extra);

static int launch_dependent(void *function, unsigned grid, unsigned block, void *stream, void **parameters) {
  const LaunchAttribute dependent = {PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
  const LaunchConfig config = {{grid, 1, 1}, {block, 1, 1}, 0, stream, &dependent, 1};
  return launch_with_config(&config, function, parameters, NULL);
}

norm_status norm_open_driver(Driver *driver) {
  int (*init)(unsigned flags);
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return norm_fail(NORM_DRIVER_ERROR, "found no CUDA driver: %s", dlerror());
  BIND(library, "cuModuleLoadData", driver->load_module);
  BIND(library, "cuModuleGetFunction", driver->get_function);
  BIND(library, "cuLaunchKernel", driver->launch);
  BIND(library, "cuInit", init);
  BIND(library, "cuGetErrorString", get_error_string);
  BIND(library, "cuDeviceGet", get_device);
  BIND(library, "cuDeviceGetAttribute", get_attribute);
  BIND(library, "cuDevicePrimaryCtxRetain", retain_primary_context);
  BIND(library, "cuCtxGetCurrent", get_context);
  BIND(library, "cuCtxSetCurrent", set_context);
  BIND(library, "cuCtxGetDevice", get_context_device);
  norm_bind(library, "cuCtxGetId", &get_context_id);
  if (norm_bind(library, "cuLaunchKernelEx", &launch_with_config)) driver->launch_dependent = launch_dependent;
  FIND(init(0));
  return NORM_OK;
}

norm_status norm_driver_status(int code, const char *action) {
  const char *text = NULL;
  if (!code) return NORM_OK;
  get_error_string(code, &text);
  return norm_fail(NORM_DRIVER_ERROR, "%s failed: %s (%d)", action, text ? text : "unknown error", code);
}

norm_status norm_device_key(uint64_t *key) {
  void *context;
  FIND(get_context(&context));
  if (!context) {  // A thread that has chosen no device gets the first, as it does from the CUDA runtime.
    int device;
    FIND(get_device(&device, 0));
    FIND(retain_primary_context(&context, device));
    FIND(set_context(context));
  }
  // A new context may have the address of one that was destroyed, but never its id.
  unsigned long long id = (uintptr_t)context;
  if (get_context_id) FIND(get_context_id(context, &id));
  *key = id;
  return NORM_OK;
}

// The driver compiles PTX for any later chip, so the newest that is old enough serves.
norm_status norm_identify(char *name, size_t size, int *chip) {
  int device, major, minor, newest = 0;
  FIND(get_context_device(&device));
  FIND(get_attribute(&major, COMPUTE_MAJOR, device));
  FIND(get_attribute(&minor, COMPUTE_MINOR, device));
  snprintf(name, size, "sm_%d%d", major, minor);
  *chip = -1;
  for (int i = 0; i < norm_chip_count; i++) {
    int version = atoi(norm_chips[i] + strlen("sm_"));
    if (newest < version && version <= 10 * major + minor) newest = version, *chip = i;
  }
  return NORM_OK;
}
