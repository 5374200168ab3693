"""Builds the norm ops of the sites that were found, and removes what they replace."""

from collections.abc import Iterable, Sequence

from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.rewriting import name_of, producer, users
from norm_mlir.dialect.types import Shape, shape_of, tensor_type
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.read import ANNOTATIONS
from norm_mlir.passes.raising.read_linalg import builtin_tensor
from norm_mlir.passes.raising.read_torch import torch_tensor
from norm_mlir.passes.raising.sites import Operand, Result, Site

_TO_BUILTIN, _FROM_BUILTIN = "torch_c.to_builtin_tensor", "torch_c.from_builtin_tensor"
_SUPPORT = ("torch.constant.", "torch.prim.ListConstruct", "arith.constant", "tensor.empty", "torch_c.")
"""Prefixes of the pure ops, outside any graph, that raising can leave with no user."""


def build(sites: Iterable[Site], block: ir.Block, expressed: Sequence[ir.OpView]) -> None:
    """`expressed` are the ops of `block` that were read into its graph."""
    built: dict[Result, ir.Value] = {}
    replacements: dict[ir.Value, ir.Value] = {}
    for step in dict.fromkeys(step for site in sites for step in site.steps):
        with ir.InsertionPoint(step.anchor), step.location:
            operands = [_operand(operand, built) for operand in step.operands]
            values = step.op.create(
                operands, [result.type.type for result in step.results], **step.attributes
            )
            for result, value in zip(step.results, values):
                built[result] = value
                replacements.update((old, _like(old, value)) for old in result.replaces)
    # Only now, since one step's operand may be a value that another replaces.
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    for new in replacements.values():
        _fold_round_trips(new)
    _erase_unused(block, {op.operation for op in expressed})


def _operand(operand: Operand, built: dict[Result, ir.Value]) -> ir.Value:
    source, type_ = operand.source, operand.type.type
    if isinstance(source, Result):
        return built[source]
    if isinstance(source, int | float):
        splat = ir.DenseElementsAttr.get_splat(type_, ir.FloatAttr.get(type_.element_type, source))
        return arith.constant(type_, splat)
    if found := torch_tensor(source.type):
        source = _create(_TO_BUILTIN, tensor_type(found[0], ir.Type.parse(found[1])), source)
    source = _reshape(source, operand.type.shape)
    return source if source.type == type_ else arith.extf(type_, source)


def _like(old: ir.Value, value: ir.Value) -> ir.Value:
    """`value` in the type of `old`."""
    found = torch_tensor(old.type) or builtin_tensor(old.type)
    assert found is not None
    value = _reshape(value, found[0])
    return value if value.type == old.type else _create(_FROM_BUILTIN, old.type, value)


def _create(name: str, type_: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return ir.Operation.create(name, [type_], list(operands), attributes).result


def _reshape(value: ir.Value, shape: Shape) -> ir.Value:
    """For shapes that `shapes.regroups` accepts: joins the axes after those they share, and splits them anew."""
    current, element = shape_of(value.type), value.type.element_type
    shared = next(
        (axis for axis, sizes in enumerate(zip(current, shape)) if sizes[0] != sizes[1]), len(shape)
    )
    shared = min(shared, len(current) - 1, len(shape) - 1)
    joined = (*shape[:shared], shapes.count(shape[shared:])) if shared >= 0 else ()

    def groups(whole: Shape) -> ir.Attribute:
        axes = [*([axis] for axis in range(shared)), range(shared, len(whole))] if joined else []
        i64 = ir.IntegerType.get_signless(64)
        return ir.ArrayAttr.get(
            [ir.ArrayAttr.get([ir.IntegerAttr.get(i64, a) for a in each]) for each in axes]
        )

    if current == shape:
        return value
    result = value
    if current != joined:
        result = _create(
            "tensor.collapse_shape", tensor_type(joined, element), value, reassociation=groups(current)
        )
    if shape != joined:
        index, type_ = ir.IndexType.get(), tensor_type(shape, element)
        dynamic = [axis for axis, size in enumerate(shape) if size is None]
        sizes = [_create("tensor.dim", index, value, arith.constant(index, axis)) for axis in dynamic]
        static = ir.DenseI64ArrayAttr.get(type_.shape)
        result = _create(
            "tensor.expand_shape",
            type_,
            result,
            *sizes,
            reassociation=groups(shape),
            static_output_shape=static,
        )
    return result


def _fold_round_trips(value: ir.Value) -> None:
    """Lets a norm op read another's result directly: --norm-fuse follows only such edges."""
    if cast := producer(value, _FROM_BUILTIN):
        for user in users(value):
            if name_of(user) == _TO_BUILTIN and user.result.type == cast.operands[0].type:
                user.result.replace_all_uses_with(cast.operands[0])


def _erase_unused(block: ir.Block, expressed: set[ir.Operation]) -> None:
    for op in reversed(list(block.operations)):
        is_pure = op.operation in expressed or name_of(op).startswith(_SUPPORT)
        if is_pure and all(name_of(use.owner) in ANNOTATIONS for result in op.results for use in result.uses):
            for annotation in {user.operation for result in op.results for user in users(result)}:
                annotation.erase()
            op.operation.erase()
