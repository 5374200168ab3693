// A stand-in for libamdhip64. It has HIP's entry points and struct layouts, and forwards each call to
// standin_hip.py over the socket that STANDIN_HIP_FD names. Device memory lives on that side, so the caller
// may be any program, in that process or in a child of it. Build with -DHIP_MAJOR=5 or 7.

#include <elf.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_IMAGE = 200, MAX_ARGUMENTS = 128 };

typedef struct {
  char name[32];
  uint64_t device, size, words[10];
} Request;

typedef struct {
  uint64_t status, size;
} Reply;

// What the code object's metadata says about a kernel's explicit arguments.
typedef struct {
  uint64_t handle, count;
  struct { uint64_t offset, size; } arguments[MAX_ARGUMENTS];
} Function;

static _Thread_local int current_device, last_error;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void put(int fd, const void *data, size_t size) {
  if (size && send(fd, data, size, 0) != (ssize_t)size) abort();
}

static void get(int fd, void *data, size_t size) {
  if (size && recv(fd, data, size, MSG_WAITALL) != (ssize_t)size) abort();
}

static int report(int status) {
  if (status) last_error = status;
  return status;
}

static int forward(const char *name, Request request, const void *payload, void *result) {
  const char *variable = getenv("STANDIN_HIP_FD");
  if (!variable) return report(NO_DEVICE);
  int fd = atoi(variable);
  Reply reply;
  strncpy(request.name, name, sizeof request.name - 1);
  request.device = current_device;
  pthread_mutex_lock(&lock);
  put(fd, &request, sizeof request);
  put(fd, payload, request.size);
  get(fd, &reply, sizeof reply);
  get(fd, result, reply.size);
  pthread_mutex_unlock(&lock);
  return report(reply.status);
}

#define FORWARD(payload, bytes, result, ...) \
  forward(__func__, (Request){.size = bytes, .words = {__VA_ARGS__}}, payload, result)

int hipGetLastError(void) {
  int status = last_error;
  last_error = SUCCESS;
  return status;
}

const char *hipGetErrorString(int status) {
  static _Thread_local char text[128];
  return FORWARD(NULL, 0, text, status) ? "no stand-in device" : text;
}

int hipInit(unsigned flags) { return FORWARD(NULL, 0, NULL, flags); }

int hipGetDeviceCount(int *count) { return FORWARD(NULL, 0, count, 0); }

int hipGetDevice(int *device) {
  *device = current_device;
  return SUCCESS;
}

int hipSetDevice(int device) {
  int status = FORWARD(NULL, 0, NULL, device);
  if (!status) current_device = device;
  return status;
}

// Every other field is filled with text that names no chip, so that a wrong offset shows.
static int properties(char *out, size_t size, size_t arch_offset, int device) {
  memset(out, '?', size - 1);
  out[size - 1] = 0;
  return forward("hipGetDeviceProperties", (Request){.words = {device}}, NULL, out + arch_offset);
}

// Later versions keep this one, with the old layout, for old binaries.
int hipGetDeviceProperties(void *out, int device) { return properties(out, 792, 396, device); }

#if HIP_MAJOR >= 6
int hipGetDevicePropertiesR0600(void *out, int device) { return properties(out, 1472, 1160, device); }
#endif

int hipMalloc(void **address, size_t size) { return FORWARD(NULL, 0, address, size); }

int hipFree(void *address) { return FORWARD(NULL, 0, NULL, (uintptr_t)address); }

int hipMemcpyHtoD(void *to, const void *from, size_t size) { return FORWARD(from, size, NULL, (uintptr_t)to); }

int hipMemcpyDtoH(void *to, void *from, size_t size) { return FORWARD(NULL, 0, to, (uintptr_t)from, size); }

int hipStreamCreate(void **stream) { return FORWARD(NULL, 0, stream, 0); }

int hipStreamSynchronize(void *stream) { return FORWARD(NULL, 0, NULL, (uintptr_t)stream); }

int hipModuleLoadData(void **module, const void *image) {
  Elf64_Ehdr header;
  if (memcmp(image, ELFMAG, SELFMAG)) return report(INVALID_IMAGE);
  memcpy(&header, image, sizeof header);
  return FORWARD(image, header.e_shoff + header.e_shnum * header.e_shentsize, module, 0);
}

int hipModuleGetFunction(Function **function, void *module, const char *name) {
  *function = calloc(1, sizeof **function);
  return FORWARD(name, strlen(name), *function, (uintptr_t)module);
}

int hipModuleLaunchKernel(Function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                          void *stream, void **parameters, void **extra) {
  char packed[4096] = {0};
  size_t size = 0;
  if (!function || !parameters || extra) return report(INVALID_VALUE);
  for (uint64_t i = 0; i < function->count; i++) {
    memcpy(packed + function->arguments[i].offset, parameters[i], function->arguments[i].size);
    size = function->arguments[i].offset + function->arguments[i].size;
  }
  return FORWARD(packed, size, NULL, function->handle, (uintptr_t)stream, grid_x, grid_y, grid_z, block_x,
                 block_y, block_z, shared_bytes);
}
