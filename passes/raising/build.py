"""Builds the ops of the fusions that were found, and removes what they replace."""

from collections.abc import Sequence

from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.building import build_op
from norm_mlir.dialect.rewriting import name_of, producer, users
from norm_mlir.dialect.types import tensor_type
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import Kind, Node, NodeGraph
from norm_mlir.passes.raising.read import ANNOTATIONS, SIZE_QUERIES
from norm_mlir.passes.raising.read.aten import COMPLEX_OPS
from norm_mlir.passes.raising.read.linalg import builtin_tensor
from norm_mlir.passes.raising.read.torch_dialect import as_real, torch_tensor
from norm_mlir.passes.raising.reshaping import (
    FROM_BUILTIN,
    TO_BUILTIN,
    create,
    reshape,
    torch_type,
    transpose,
)
from norm_mlir.passes.raising.sites import Fusion, Operand, Result

_MOVES_AXES = (Kind.RESHAPE, Kind.BROADCAST, Kind.TRANSPOSE)
_INTEGERS = ("torch.constant.int", "arith.constant")
_SUPPORT = ("torch.constant.", "torch.prim.ListConstruct", "arith.constant", "tensor.empty")
"""Name prefixes of the pure ops that are in no graph, and that raising can leave without a user."""


def build(fusions: Sequence[Fusion], block: ir.Block, graph: NodeGraph) -> None:
    steps = [step for fusion in fusions for step in fusion.steps]
    _redirect_size_queries(graph, {op.operation for step in steps for op in step.covers})
    # An op's hash follows its operands, so no set of ops can be asked once they start to change.
    pure = [
        op for op in block.operations if op.operation in graph.expressed or name_of(op).startswith(_SUPPORT)
    ]
    replacements = {old: new for fusion in fusions for old, new in _build(fusion).items()}
    # Only now, since one step's operand may be a value that another replaces.
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    for new in replacements.values():
        _fold_round_trips(new)
    _erase_unused(pure)
    _erase_unused([op for op in block.operations if name_of(op).startswith("torch_c.")])


def _build(fusion: Fusion) -> dict[ir.Value, ir.Value]:
    """Builds a fusion's ops, and returns the replacement for each value of the model that it computes."""
    built: dict[Result, ir.Value] = {}
    inputs: dict[Operand, ir.Value] = {}  # A kernel would read two conversions of one tensor twice.
    replacements: dict[ir.Value, ir.Value] = {}
    for step in fusion.steps:
        with ir.InsertionPoint(step.anchor), step.location:
            inputs |= {
                each: _operand(each, built) for each in dict.fromkeys(step.operands) if each not in inputs
            }
            operands, types = [inputs[each] for each in step.operands], [each.type for each in step.results]
            values = build_op(step.op, operands, types, step.attributes)
            for result, value in zip(step.results, values):
                built[result] = value
                if result in fusion.stored:
                    turned = transpose(value, result.order)
                    replacements.update((old, _like(old, turned)) for old in result.replaces)
    return replacements


def _redirect_size_queries(graph: NodeGraph, covered: set[ir.Operation]) -> None:
    """Points size queries on a site's intermediates at its input, so that the old ops become dead."""
    for node in graph.nodes:
        if node.value is None or None not in node.shape or node.op.operation not in covered:
            continue
        for query in users(node.value):
            if name_of(query) in SIZE_QUERIES and (axis := producer(query.operands[1], *_INTEGERS)):
                query.operands[0] = _sized_like(node, axis.attributes["value"].value, covered)


def _sized_like(node: Node, axis: int, covered: set[ir.Operation]) -> ir.Value:
    value = node.value
    while node.operands and node.op.operation in covered and node.kind not in _MOVES_AXES:
        rank = len(node.shape)
        alike = [each for each in node.operands if len(each.shape) == rank and -rank <= axis < rank]
        if not (alike := [each for each in alike if each.shape[axis] is node.shape[axis] is None]):
            break
        node = alike[0]
        value = value if node.value is None else node.value
    return value


def _operand(operand: Operand, built: dict[Result, ir.Value]) -> ir.Value:
    source, type_ = operand.source, operand.type.type
    if isinstance(source, Result):
        return built[source]
    if isinstance(source, int | float):
        splat = ir.DenseElementsAttr.get_splat(type_, ir.FloatAttr.get(type_.element_type, source))
        return arith.constant(type_, splat)
    if found := as_real(source.type):
        source = create(COMPLEX_OPS[-1], torch_type(found[0], ir.Type.parse(found[1])), source)
    if found := torch_tensor(source.type):
        source = create(TO_BUILTIN, tensor_type(found[0], ir.Type.parse(found[1])), source)
    source = reshape(source, shapes.permuted(operand.type.shape, operand.order))
    source = transpose(source, shapes.inverse(operand.order))
    return source if source.type == type_ else arith.extf(type_, source)


def _like(old: ir.Value, value: ir.Value) -> ir.Value:
    """Returns `value` reshaped and converted to the type of `old`."""
    found = torch_tensor(old.type) or builtin_tensor(old.type)
    assert found is not None
    value = reshape(value, found[0])
    if (cast := producer(value, TO_BUILTIN)) and cast.operands[0].type == old.type:
        return cast.operands[0]
    return value if value.type == old.type else create(FROM_BUILTIN, old.type, value)


def _fold_round_trips(value: ir.Value) -> None:
    """Removes casts to a torch tensor and back, as --norm-fuse follows only direct edges between ops."""
    if cast := producer(value, FROM_BUILTIN):
        for user in users(value):
            if name_of(user) == TO_BUILTIN and user.result.type == cast.operands[0].type:
                user.result.replace_all_uses_with(cast.operands[0])


def _erase_unused(pure: Sequence[ir.OpView]) -> None:
    for op in reversed(pure):
        if all(name_of(use.owner) in ANNOTATIONS for result in op.results for use in result.uses):
            for annotation in {user.operation for result in op.results for user in users(result)}:
                annotation.erase()
            op.operation.erase()
