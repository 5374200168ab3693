// The HIP runtime, versions 5 to 8, found when the program runs.

#define _GNU_SOURCE

#include <dirent.h>
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "norm_driver.h"

#define LIBRARY "libamdhip64"

static int (*get_device)(int *device);
static int (*get_properties)(void *properties, int device);
static int (*get_last_error)(void);
static const char *(*get_error_string)(int code);

// Where hipDeviceProp_t has the string gcnArchName, since HIP 6 and before it. The size leaves room for
// fields that a release may append.
enum { ARCH_SINCE_6 = 1160, ARCH_BEFORE_6 = 396, PROPERTIES_SIZE = 4096 };
static size_t arch_offset;

static int copy_path_if_hip(struct dl_phdr_info *loaded, size_t size, void *path) {
  (void)size;
  const char *slash = strrchr(loaded->dlpi_name, '/');
  if (strncmp(slash ? slash + 1 : loaded->dlpi_name, LIBRARY, strlen(LIBRARY))) return 0;
  snprintf(path, PATH_MAX, "%s", loaded->dlpi_name);
  return 1;
}

// Leaves *library null if there is none in `folder`, which is empty or ends in a slash.
static norm_status open_in(const char *folder, void **library) {
  const char *versions[] = {"", ".8", ".7", ".6", ".5"};
  for (size_t i = 0; !*library && i < sizeof versions / sizeof *versions; i++) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s" LIBRARY ".so%s", folder, versions[i]);
    if ((*library = dlopen(path, RTLD_NOW))) break;
    // One that exists is the one that was meant, so another version does not take its place.
    const char *error = dlerror();
    if (strncmp(error, path, strlen(path)) || !strstr(error, "cannot open"))
      return norm_fail(NORM_DRIVER_ERROR, "cannot load %s: %s", path, error);
  }
  return NORM_OK;
}

static int is_core(const struct dirent *entry) { return !strncmp(entry->d_name, "core-", strlen("core-")); }

// Newer releases of ROCm put their libraries under core-VERSION. The latest comes first.
static norm_status open_under(const char *root, void **library) {
  char folder[PATH_MAX];
  snprintf(folder, sizeof folder, "%s/lib/", root);
  norm_status status = open_in(folder, library);
  struct dirent **cores = NULL;
  for (int i = scandir(root, &cores, is_core, versionsort) - 1; i >= 0; i--) {
    snprintf(folder, sizeof folder, "%s/%s/lib/", root, cores[i]->d_name);
    if (status == NORM_OK) status = open_in(folder, library);
    free(cores[i]);
  }
  free(cores);
  return status;
}

// The program's own copy if it has one, since its streams and its current device mean nothing to another.
static norm_status find_library(void **library) {
  char path[PATH_MAX];
  *library = dl_iterate_phdr(copy_path_if_hip, path) ? dlopen(path, RTLD_NOW | RTLD_NOLOAD) : NULL;
  const char *chosen = getenv("ROCM_PATH");
  if (chosen && *chosen) TRY(open_under(chosen, library));
  TRY(open_in("", library));
  TRY(open_under("/opt/rocm", library));
  if (*library) return NORM_OK;
  return norm_fail(NORM_DRIVER_ERROR, "found no " LIBRARY "; set ROCM_PATH if ROCm is installed");
}

norm_status norm_open_driver(Driver *driver) {
  void *library;
  TRY(find_library(&library));
  BIND(library, "hipModuleLoadData", driver->load_module);
  BIND(library, "hipModuleGetFunction", driver->get_function);
  BIND(library, "hipModuleLaunchKernel", driver->launch);
  BIND(library, "hipGetDevice", get_device);
  BIND(library, "hipGetLastError", get_last_error);
  BIND(library, "hipGetErrorString", get_error_string);
  arch_offset =
      norm_bind(library, "hipGetDevicePropertiesR0600", &get_properties) ? ARCH_SINCE_6 : ARCH_BEFORE_6;
  if (!get_properties) BIND(library, "hipGetDeviceProperties", get_properties);
  return NORM_OK;
}

norm_status norm_driver_status(int code, const char *action) {
  if (!code) return NORM_OK;
  get_last_error();  // HIP also keeps the error for the thread, and the caller would blame its own next
                     // launch.
  return norm_fail(NORM_DRIVER_ERROR, "%s failed: %s (%d)", action, get_error_string(code), code);
}

norm_status norm_device_key(uint64_t *key) {
  int device;
  TRY(norm_driver_status(get_device(&device), "finding an AMD GPU"));
  *key = device;
  return NORM_OK;
}

norm_status norm_identify(char *name, size_t size, int *chip) {
  uint64_t device;
  _Alignas(16) char properties[PROPERTIES_SIZE] = {0};
  TRY(norm_device_key(&device));
  TRY(norm_driver_status(get_properties(properties, device), "finding an AMD GPU"));
  // Features follow, as in gfx942:sramecc+:xnack-. The code objects allow either setting of each.
  const char *arch = properties + arch_offset;
  snprintf(name, size, "%.*s", (int)strcspn(arch, ":"), arch);
  *chip = norm_chip_count - 1;
  while (*chip >= 0 && strcmp(norm_chips[*chip], name)) --*chip;
  return NORM_OK;
}
