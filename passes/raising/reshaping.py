"""Builds a reshape between two shapes that `shapes.regroups` accepts."""

from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.types import Shape, shape_of, tensor_type
from norm_mlir.passes.raising import shapes


def create(name: str, type_: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return ir.Operation.create(name, [type_], list(operands), attributes).result


def reshape(value: ir.Value, shape: Shape) -> ir.Value:
    """Joins the axes after those that the two shapes share, and splits them anew."""
    current = shape_of(value.type)
    shared = 0
    while shared < min(len(current), len(shape)) - 1 and current[shared] == shape[shared]:
        shared += 1
    joined = (*shape[:shared], shapes.count(shape[shared:])) if current and shape else ()
    return value if current == shape else _expand(_collapse(value, joined), shape)


def _collapse(value: ir.Value, shape: Shape) -> ir.Value:
    if shape_of(value.type) == shape:
        return value
    type_, groups = tensor_type(shape, value.type.element_type), _groups(len(shape), value.type.rank)
    return create("tensor.collapse_shape", type_, value, reassociation=groups)


def _expand(value: ir.Value, shape: Shape) -> ir.Value:
    if shape_of(value.type) == shape:
        return value
    type_, groups = tensor_type(shape, value.type.element_type), _groups(value.type.rank, len(shape))
    index, static = ir.IndexType.get(), ir.DenseI64ArrayAttr.get(type_.shape)
    dynamic = [axis for axis, size in enumerate(shape) if size is None]
    sizes = [create("tensor.dim", index, value, arith.constant(index, axis)) for axis in dynamic]
    return create(
        "tensor.expand_shape", type_, value, *sizes, reassociation=groups, static_output_shape=static
    )


def _groups(low: int, high: int) -> ir.Attribute:
    """Each axis of the lower rank stands for one of the higher, and the last for all the rest."""
    i64 = ir.IntegerType.get_signless(64)
    groups = [range(axis, high if axis == low - 1 else axis + 1) for axis in range(low)]
    return ir.ArrayAttr.get([ir.ArrayAttr.get([ir.IntegerAttr.get(i64, axis) for axis in g]) for g in groups])
