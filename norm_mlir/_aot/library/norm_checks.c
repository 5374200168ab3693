// Checks a call's tensors against its function's types.

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "norm_internal.h"

const char *const norm_role_names[ROLES] = {
    [ROLE_X] = "x",           [ROLE_RESIDUAL] = "residual", [ROLE_WEIGHT] = "weight", [ROLE_BIAS] = "bias",
    [ROLE_SMOOTH] = "smooth", [ROLE_EPSILON] = "epsilon",   [ROLE_Y] = "y",           [ROLE_SUM] = "sum",
    [ROLE_SCALE] = "scale",   [ROLE_MEAN] = "mean",         [ROLE_RSTD] = "rstd",
};

typedef struct {
  char text[32];
} Name;

static Name name_of(const Call *call, int position) {
  Name name;
  int inputs = call->function->input_count;
  Role role = call->function->operands[position].role;
  if (role)
    snprintf(name.text, sizeof name.text, "%s", norm_role_names[role]);
  else if (position < inputs)
    snprintf(name.text, sizeof name.text, "input %d", position);
  else
    snprintf(name.text, sizeof name.text, "output %d", position - inputs);
  return name;
}

__attribute__((format(printf, 3, 4))) static norm_status refuse(const Call *call, int position,
                                                                const char *format, ...) {
  char reason[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  return norm_fail(NORM_INVALID_ARGUMENT, "%s %s", name_of(call, position).text, reason);
}

static bool is_absent(const Call *call, int position) {
  Use use = call->function->operands[position].use;
  return use == UNUSED || (use == OPTIONAL && !call->tensors[position].data);
}

static norm_status check_type(const Call *call, int position) {
  const Operand *operand = &call->function->operands[position];
  const norm_tensor *tensor = &call->tensors[position];
  if (tensor->type != operand->type)
    return refuse(call, position, "must be %s, but is %s", norm_type_name(operand->type),
                  norm_type_name(tensor->type));
  if (tensor->rank != operand->rank)
    return refuse(call, position, "must have rank %d, but has %d", operand->rank, tensor->rank);
  if (tensor->rank && !(tensor->sizes && tensor->strides))
    return refuse(call, position, "needs sizes and strides, but has NULL");
  return NORM_OK;
}

// Sets the call's rows and columns.
static norm_status measure(Call *call) {
  const Function *function = call->function;
  const norm_tensor *x = &call->tensors[function->x];
  call->rows = 1;
  call->columns = x->sizes[x->rank - 1];
  for (int axis = 0; axis < x->rank - 1; axis++)
    if (x->sizes[axis] < 0 || __builtin_mul_overflow(call->rows, x->sizes[axis], &call->rows))
      return refuse(call, function->x, "cannot have size %" PRId64 " on axis %d", x->sizes[axis], axis);
  if (call->columns < 1 || call->columns > function->max_columns)
    return refuse(call, function->x, "must have 1 to %" PRId64 " columns, but has %" PRId64,
                  function->max_columns, call->columns);
  if (call->columns % function->column_multiple)
    return refuse(call, function->x,
                  "has %" PRId64 " columns, but its groups or packed codes need a multiple of %" PRId64,
                  call->columns, function->column_multiple);
  return NORM_OK;
}

// The size that x calls for on an axis of the operand, as it is stored.
static int64_t matching_size(const Call *call, const Operand *operand, int axis) {
  const norm_tensor *x = &call->tensors[call->function->x];
  int64_t size = x->sizes[x->rank - operand->rank + axis];
  if (operand->use < DESTINATION) return operand->shape[axis] == 1 ? 1 : size;
  if (axis == operand->rank - 1)
    size = operand->grain ? (size + operand->grain - 1) / operand->grain / operand->per_byte : 1;
  int64_t step = operand->padding[0] ? operand->padding[axis] : 1;
  return size + (step - size % step) % step;
}

static norm_status check_sizes(const Call *call, int position) {
  const Operand *operand = &call->function->operands[position];
  for (int axis = 0; axis < operand->rank; axis++) {
    int64_t size = call->tensors[position].sizes[axis], wanted = size;
    if (operand->use < DESTINATION && operand->shape[axis] != DYNAMIC) wanted = operand->shape[axis];
    if (size == wanted && operand->use != TABLE) wanted = matching_size(call, operand, axis);
    if (size != wanted)
      return refuse(call, position, "must have size %" PRId64 " on axis %d, but has %" PRId64, wanted, axis,
                    size);
    if (operand->use == TABLE && size < 1) return refuse(call, position, "must have at least one row");
  }
  return NORM_OK;
}

static uint64_t magnitude(int64_t stride) { return stride < 0 ? -(uint64_t)stride : (uint64_t)stride; }

static norm_status check_memory(const Call *call, int position) {
  const Operand *operand = &call->function->operands[position];
  const norm_tensor *tensor = &call->tensors[position];
  int last = tensor->rank - 1;
  if (!tensor->data) return refuse(call, position, "is NULL");
  if ((uintptr_t)tensor->data % operand->element_bytes)
    return refuse(call, position, "is at %p, but its elements need a multiple of %d", tensor->data,
                  operand->element_bytes);
  if (operand->padding[0] && (tensor->strides[0] != tensor->sizes[1] || tensor->strides[1] != 1))
    return refuse(call, position, "is shuffled, and so must be packed");
  if (operand->grain == 1 && tensor->sizes[last] > 1 && tensor->strides[last] != 1)
    return refuse(call, position, "must have stride 1 on its last axis, but has %" PRId64,
                  tensor->strides[last]);
  if (operand->use < DESTINATION) return NORM_OK;
  uint64_t least = operand->grain == 1 ? tensor->sizes[last] : 1;
  for (int axis = 0; axis < tensor->rank - (operand->grain == 1); axis++)
    if (tensor->sizes[axis] > 1 && magnitude(tensor->strides[axis]) < least)
      return refuse(call, position, "has stride %" PRId64 " on axis %d, so its rows overlap",
                    tensor->strides[axis], axis);
  return NORM_OK;
}

// Whether each row of one tensor starts where that of the other does. Both have x's leading sizes.
static bool same_rows(const Call *call, int one, int other) {
  const Operand *operands = call->function->operands;
  for (int axis = 0; axis < operands[one].rank - 1; axis++)
    if (norm_stride(&call->tensors[one], axis) * operands[one].element_bytes !=
        norm_stride(&call->tensors[other], axis) * operands[other].element_bytes)
      return false;
  return true;
}

// A row of x's shape is read before any of it is stored, and nothing else is. This finds only tensors that
// start together.
static norm_status check_aliases(const Call *call, int output) {
  for (int other = 0; other < output; other++) {
    if (is_absent(call, other) || call->tensors[other].data != call->tensors[output].data) continue;
    if (call->function->operands[other].use != STREAMED)
      return refuse(call, output, "shares its memory with %s", name_of(call, other).text);
    if (!same_rows(call, output, other))
      return refuse(call, output, "starts where %s does, but its rows do not", name_of(call, other).text);
  }
  return NORM_OK;
}

norm_status norm_check(Call *call) {
  int inputs = call->function->input_count, count = inputs + call->function->output_count;
  for (int position = 0; position < count; position++)
    if (!is_absent(call, position)) TRY(check_type(call, position));
  TRY(measure(call));
  for (int position = 0; position < count; position++) {
    if (is_absent(call, position)) continue;
    TRY(check_sizes(call, position));
    if (!call->rows) continue;  // An empty tensor need have no memory.
    TRY(check_memory(call, position));
    if (position >= inputs) TRY(check_aliases(call, position));
  }
  return NORM_OK;
}
