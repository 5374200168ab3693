// Turns traits and arguments into a call of one function of the standard set.

#include <float.h>

#include "norm_internal.h"

static const char *const op_names[] = {"NORM_RMSNORM", "NORM_LAYERNORM"};
static const char *const add_names[] = {"NORM_ADD_NONE", "NORM_ADD_PRE", "NORM_ADD_POST"};
static const char *const quant_names[] = {"NORM_QUANT_NONE", "NORM_QUANT_DYNAMIC", "NORM_QUANT_SMOOTH"};

static bool same_traits(const norm_traits *a, const norm_traits *b) {
  return a->op == b->op && a->x_type == b->x_type && a->y_type == b->y_type && a->add == b->add &&
         a->quant == b->quant;
}

static norm_status find(const norm_traits *traits, int chip, const Function **found) {
  for (*found = norm_functions; *found < norm_functions + norm_function_count; ++*found)
    if ((*found)->chip == chip && (*found)->traits && same_traits((*found)->traits, traits)) return NORM_OK;
  if ((unsigned)traits->op > NORM_LAYERNORM || (unsigned)traits->add > NORM_ADD_POST ||
      (unsigned)traits->quant > NORM_QUANT_SMOOTH)
    return norm_fail(NORM_INVALID_ARGUMENT,
                     "the traits' op, add and quant are %d, %d and %d, not all of which exist",
                     (int)traits->op, (int)traits->add, (int)traits->quant);
  return norm_fail(NORM_NOT_BUILT, "%s from %s to %s with %s and %s was not built for %s",
                   op_names[traits->op], norm_type_name(traits->x_type), norm_type_name(traits->y_type),
                   add_names[traits->add], quant_names[traits->quant], norm_chips[chip]);
}

// A pointer that the function would ignore most likely means that the traits are not those intended.
static norm_status refuse_unused(const Function *function, Role role) {
  if (role == ROLE_RSTD || (role == ROLE_MEAN && function->traits->op == NORM_LAYERNORM))
    return norm_fail(NORM_NOT_BUILT, "%s was built without statistics, but %s is not NULL", function->name,
                     norm_role_names[role]);
  return norm_fail(NORM_INVALID_ARGUMENT, "%s has no %s, which must be NULL", function->name,
                   norm_role_names[role]);
}

norm_status norm_forward(const norm_traits *traits, const norm_args *args, void *stream) {
  norm_begin_call();
  if (!traits || !args) return norm_fail(NORM_INVALID_ARGUMENT, "traits and args must not be NULL");
  if (!(args->epsilon >= 0 && args->epsilon <= FLT_MAX))
    return norm_fail(NORM_INVALID_ARGUMENT, "epsilon must be finite and at least 0, but is %g",
                     args->epsilon);
  Device *device;
  int chip;
  Call call;
  TRY(norm_current_device(&device, &chip));
  TRY(find(traits, chip, &call.function));

  const void *unused[ROLES] = {
      [ROLE_X] = args->x,       [ROLE_RESIDUAL] = args->residual, [ROLE_WEIGHT] = args->weight,
      [ROLE_BIAS] = args->bias, [ROLE_SMOOTH] = args->smooth,     [ROLE_EPSILON] = &args->epsilon,
      [ROLE_Y] = args->y,       [ROLE_SUM] = args->sum,           [ROLE_SCALE] = args->scale,
      [ROLE_MEAN] = args->mean, [ROLE_RSTD] = args->rstd,
  };
  const int64_t whole[] = {args->rows, args->columns}, per_row[] = {args->rows, 1}, packed[] = {1, 1};
  const int64_t strides[ROLES][2] = {
      [ROLE_X] = {args->x_stride, 1},
      [ROLE_RESIDUAL] = {args->residual_stride, 1},
      [ROLE_Y] = {args->y_stride, 1},
      [ROLE_SUM] = {args->sum_stride, 1},
  };
  for (int position = 0; position < call.function->input_count + call.function->output_count; position++) {
    const Operand *operand = &call.function->operands[position];
    bool has_stride = strides[operand->role][1];
    call.tensors[position] = (norm_tensor){
        .data = (void *)unused[operand->role],
        .type = operand->type,
        .rank = operand->rank,
        .sizes = has_stride       ? whole
                 : operand->grain ? &args->columns
                                  : per_row,
        .strides = has_stride ? strides[operand->role] : packed,
    };
    unused[operand->role] = NULL;
  }
  for (Role role = ROLE_X; role < ROLES; role++)
    if (unused[role]) return refuse_unused(call.function, role);
  TRY(norm_check(&call));
  return norm_dispatch(&call, device, stream);
}
