// Loads kernels on each GPU when they are first needed, and launches them.
//
// Nothing is ever freed, since a captured graph may use it for as long as the process runs. So the list
// of devices only grows, at its head, and a call that finds what it needs takes no lock.

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "norm_driver.h"

struct Device {
  Device *next;
  uint64_t key;
  int chip;
  char name[64];
  void *_Atomic functions[];  // One for each of norm_kernels.
};

static Driver driver;
static char why_no_driver[512];
static Device *_Atomic devices;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Runs `add`, which looks again for what the caller missed: another thread may have had the lock meanwhile.
#define TRY_LOCKED(add)          \
  do {                           \
    pthread_mutex_lock(&lock);   \
    norm_status status = (add);  \
    pthread_mutex_unlock(&lock); \
    if (status) return status;   \
  } while (0)

bool norm_bind(void *library, const char *name, void *slot) {
  void *function = dlsym(library, name);
  memcpy(slot, &function, sizeof function);
  return function;
}

static void open_driver(void) {
  if (norm_open_driver(&driver)) snprintf(why_no_driver, sizeof why_no_driver, "%s", norm_last_error());
}

static norm_status out_of_memory(void) { return norm_fail(NORM_DRIVER_ERROR, "the host is out of memory"); }

static Device *find_device(uint64_t key) {
  Device *device = devices;
  while (device && device->key != key) device = device->next;
  return device;
}

static norm_status add_device(uint64_t key) {
  if (find_device(key)) return NORM_OK;
  Device *device = calloc(1, sizeof *device + norm_kernel_count * sizeof *device->functions);
  if (!device) return out_of_memory();
  norm_status status = norm_identify(device->name, sizeof device->name, &device->chip);
  if (status) {
    free(device);
    return status;
  }
  device->key = key;
  device->next = devices;
  devices = device;
  return NORM_OK;
}

norm_status norm_current_device(Device **device, int *chip) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_driver);
  if (*why_no_driver) return norm_fail(NORM_DRIVER_ERROR, "%s", why_no_driver);
  uint64_t key;
  TRY(norm_device_key(&key));
  while (!(*device = find_device(key))) TRY_LOCKED(add_device(key));
  *chip = (*device)->chip;
  if (*chip < 0)
    return norm_fail(NORM_NOT_BUILT, "the kernels were built for %s, but this GPU is %s", norm_chip_list,
                     (*device)->name);
  return NORM_OK;
}

static norm_status add_function(void *_Atomic *slot, const Kernel *kernel) {
  void *module, *function;
  if (*slot) return NORM_OK;
  TRY(norm_driver_status(driver.load_module(&module, kernel->image), "loading the kernel"));
  TRY(norm_driver_status(driver.get_function(&function, module, kernel->info.name), "finding the kernel"));
  *slot = function;
  return NORM_OK;
}

norm_status norm_start(Device *device, const Kernel *kernel, int64_t rows, int64_t *values, void *stream) {
  void *_Atomic *function = &device->functions[kernel - norm_kernels];
  if (!*function) TRY_LOCKED(add_function(function, kernel));
  void *parameters[MAX_ARGUMENTS];
  for (int i = 0; i < kernel->argument_count; i++) parameters[i] = &values[i];
  unsigned grid = (rows + kernel->rows_per_block - 1) / kernel->rows_per_block;
  int code = kernel->is_dependent && driver.launch_dependent
                 ? driver.launch_dependent(*function, grid, kernel->block, stream, parameters)
                 : driver.launch(*function, grid, 1, 1, kernel->block, 1, 1, 0, stream, parameters, NULL);
  return norm_driver_status(code, "the launch");
}
