// Picks a function's kernel for a call, and launches it.

#include <inttypes.h>
#include <string.h>

#include "norm_internal.h"

const norm_kernel *norm_kernel_at(int index) {
  return 0 <= index && index < norm_kernel_count ? &norm_kernels[index].info : NULL;
}

static bool has_length(const Kernel *kernel, int64_t columns) {
  const norm_kernel *info = &kernel->info;
  return info->min_columns <= columns && columns <= info->max_columns && columns % info->column_multiple == 0;
}

static bool is_aligned(const Kernel *kernel, const Call *call) {
  for (int i = 0; i < kernel->argument_count && kernel->arguments[i].kind == POINTER; i++) {
    const Argument *pointer = &kernel->arguments[i];
    const norm_tensor *tensor = &call->tensors[pointer->tensor];
    uint64_t bits = (uintptr_t)tensor->data;
    for (int axis = 0; tensor->data && axis < tensor->rank - 1; axis++)
      bits |= (uint64_t)norm_stride(tensor, axis) * call->function->operands[pointer->tensor].element_bytes;
    if (bits % pointer->alignment) return false;
  }
  return true;
}

static norm_status choose(const Call *call, const Kernel **chosen) {
  const Function *function = call->function;
  const char *misaligned = NULL;
  for (int i = 0; i < function->kernel_count; i++) {
    *chosen = &norm_kernels[function->first_kernel + i];
    if (!has_length(*chosen, call->columns)) continue;
    if (is_aligned(*chosen, call)) return NORM_OK;
    misaligned = (*chosen)->info.name;
  }
  if (misaligned)
    return norm_fail(NORM_NOT_BUILT, "%s needs better aligned rows, and no kernel for these was built",
                     misaligned);
  return norm_fail(NORM_NOT_BUILT, "no kernel of %s was built for rows of %" PRId64 " elements",
                   function->name, call->columns);
}

// The part of a batch that one or more launches cover.
typedef struct {
  int64_t start[MAX_RANK], rows;
} Part;

static int64_t value_of(const Argument *argument, const Call *call, const Part *part) {
  const norm_tensor *tensor = &call->tensors[argument->tensor];
  const Operand *operand = &call->function->operands[argument->tensor];
  if (argument->kind == ROWS) return part->rows;
  if (!tensor->data) return 0;
  if (argument->kind == VALUE) {  // The drivers read its four bytes from the start of the slot.
    int64_t slot = 0;
    memcpy(&slot, tensor->data, sizeof(float));
    return slot;
  }
  if (argument->kind == SIZE) return tensor->sizes[argument->axis];
  if (argument->kind == STRIDE) return norm_stride(tensor, argument->axis);
  int missing_axes = call->tensors[call->function->x].rank - tensor->rank;
  int64_t offset = 0;
  for (int axis = 0; operand->use != TABLE && axis < tensor->rank - 1; axis++)
    offset += part->start[missing_axes + axis] * norm_stride(tensor, axis);
  return (intptr_t)tensor->data + offset * operand->element_bytes;
}

// `part` starts at 0 on `axis` and those after it. One that is too large for a launch is cut into runs of
// whole slices, so that the indices that the kernel works out start from 0 too.
static norm_status launch(const Call *call, const Kernel *kernel, Part part, int axis, Device *device,
                          void *stream) {
  if (part.rows <= kernel->max_rows) {
    int64_t values[MAX_ARGUMENTS];
    for (int i = 0; i < kernel->argument_count; i++) values[i] = value_of(&kernel->arguments[i], call, &part);
    TRY(norm_start(device, kernel, part.rows, values, stream));
    norm_record_launch(kernel);
    return NORM_OK;
  }
  int64_t size = call->tensors[call->function->x].sizes[axis], inner = part.rows / size;
  int64_t step = inner < kernel->max_rows ? kernel->max_rows / inner : 1;
  for (int64_t first = 0; first < size; first += step) {
    part.start[axis] = first;
    part.rows = (size - first < step ? size - first : step) * inner;
    TRY(launch(call, kernel, part, axis + 1, device, stream));
  }
  return NORM_OK;
}

norm_status norm_dispatch(const Call *call, Device *device, void *stream) {
  const Kernel *kernel = NULL;
  if (!call->rows) return NORM_OK;
  TRY(choose(call, &kernel));
  return launch(call, kernel, (Part){.rows = call->rows}, 0, device, stream);
}

norm_status norm_launch(const char *name, const norm_tensor *inputs, int input_count,
                        const norm_tensor *outputs, int output_count, void *stream) {
  norm_begin_call();
  if (!name || !inputs || !outputs)
    return norm_fail(NORM_INVALID_ARGUMENT, "function, inputs and outputs must not be NULL");
  Device *device;
  int chip;
  TRY(norm_current_device(&device, &chip));
  for (const Function *function = norm_functions; function < norm_functions + norm_function_count;
       function++) {
    if (function->chip != chip || function->traits || strcmp(function->name, name)) continue;
    if (input_count != function->input_count || output_count != function->output_count)
      return norm_fail(NORM_INVALID_ARGUMENT, "%s takes %d inputs and %d outputs, but got %d and %d", name,
                       function->input_count, function->output_count, input_count, output_count);
    Call call;
    call.function = function;
    memcpy(call.tensors, inputs, input_count * sizeof *inputs);
    memcpy(call.tensors + input_count, outputs, output_count * sizeof *outputs);
    TRY(norm_check(&call));
    return norm_dispatch(&call, device, stream);
  }
  return norm_fail(NORM_NOT_BUILT, "no function '%s' of an IR file was built for %s", name, norm_chips[chip]);
}
