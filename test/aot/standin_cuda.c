// A stand-in for libcuda.so.1, which runs nothing. Its one GPU has the capability STANDIN_SM, and it prints
// the calls that matter. A context's id is the number of times that a context has been made current.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_CONTEXT = 201, NOT_FOUND = 500 };

static int sm, contexts;
static _Thread_local void *current;

#define NEED_CONTEXT \
  if (!current) return INVALID_CONTEXT

int cuInit(unsigned flags) { return (sm = atoi(getenv("STANDIN_SM"))) && !flags ? SUCCESS : NO_DEVICE; }
int cuGetErrorString(int code, const char **text) { return *text = code == NO_DEVICE ? "no GPU" : NULL, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int *value, int key, int device) {
  return *value = key == 75 ? sm / 10 : sm % 10, 0;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &sm, 0; }
int cuCtxGetCurrent(void **context) { return *context = current, sm ? SUCCESS : NOT_INITIALIZED; }
int cuCtxSetCurrent(void *context) { return current = context, contexts++, 0; }
int cuCtxGetId(void *context, unsigned long long *id) { return *id = contexts, 0; }

int cuCtxGetDevice(int *device) {
  NEED_CONTEXT;
  return *device = 0;
}

int cuModuleLoadData(const char **module, const char *ptx) {
  NEED_CONTEXT;
  printf("load %.5s of %zu bytes\n", strstr(ptx, "sm_"), strlen(ptx));
  return *module = ptx, 0;
}

int cuModuleGetFunction(const char **function, const char *module, const char *name) {
  return (*function = strstr(module, name)) ? SUCCESS : NOT_FOUND;
}

// The stream is at byte 32 of a CUlaunchConfig, and the attributes and their count follow it.
int cuLaunchKernelEx(void **config, void *function, void **parameters, void **extra) {
  NEED_CONTEXT;
  int *attribute = config[5];
  printf("%d attribute %d = %d, ", *(int *)&config[6], attribute[0], attribute[2]);
  printf("launch on %p with %g\n", config[4], *(float *)parameters[3]);
  return fflush(stdout);
}

// In the tests' kernel, the fourth argument is epsilon.
int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **parameters,
                   void **extra) {
  NEED_CONTEXT;
  printf("launch on %p with %g\n", stream, *(float *)parameters[3]);
  return fflush(stdout);
}
