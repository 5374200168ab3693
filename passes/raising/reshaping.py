"""Builds a reshape between two shapes that `shapes.regroups` accepts, and a transpose."""

from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.rewriting import producer
from norm_mlir.dialect.types import Shape, shape_of, tensor_type
from norm_mlir.dialect.values import integer_attribute
from norm_mlir.passes.raising import shapes

TO_BUILTIN, FROM_BUILTIN = "torch_c.to_builtin_tensor", "torch_c.from_builtin_tensor"


def create(name: str, type_: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return ir.Operation.create(name, [type_], list(operands), attributes).result


def reshape(value: ir.Value, shape: Shape) -> ir.Value:
    """Reshapes `value` by collapsing the axes after those that the shapes share, then expanding them."""
    current = shape_of(value.type)
    shared = 0
    while shared < min(len(current), len(shape)) - 1 and current[shared] == shape[shared]:
        shared += 1
    joined = (*shape[:shared], shapes.count(shape[shared:])) if current and shape else ()
    return value if current == shape else _expand(_collapse(value, joined), shape)


def transpose(value: ir.Value, axes: tuple[int, ...]) -> ir.Value:
    """Permutes `value` with a torch op, which is a view. Only torch IR yields transposes to rebuild."""
    if not axes:
        return value
    shape, element = shape_of(value.type), value.type.element_type
    cast = producer(value, TO_BUILTIN)
    source = cast.operands[0] if cast else create(FROM_BUILTIN, torch_type(shape, element), value)
    integer = ir.Type.parse("!torch.int")
    numbers = [create("torch.constant.int", integer, value=integer_attribute(axis)) for axis in axes]
    listed = create("torch.prim.ListConstruct", ir.Type.parse("!torch.list<int>"), *numbers)
    shape = shapes.permuted(shape, axes)
    turned = create("torch.aten.permute", torch_type(shape, element), source, listed)
    return create(TO_BUILTIN, tensor_type(shape, element), turned)


def torch_type(shape: Shape, element: ir.Type) -> ir.Type:
    sizes = ",".join("?" if size is None else str(size) for size in shape)
    return ir.Type.parse(f"!torch.vtensor<[{sizes}],{element}>")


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
    """Returns a reassociation that pairs axes one to one, and gives the last low axis all the rest."""
    groups = [range(axis, high if axis == low - 1 else axis + 1) for axis in range(low)]
    return ir.ArrayAttr.get([ir.ArrayAttr.get([integer_attribute(axis) for axis in g]) for g in groups])
