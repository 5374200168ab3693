"""Builds the norm ops of the sites that were found, and removes what they replace."""

from collections.abc import Iterable, Sequence

from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.rewriting import name_of, producer, users
from norm_mlir.dialect.types import tensor_type
from norm_mlir.passes.raising.graph import Graph, Kind, Node
from norm_mlir.passes.raising.read import ANNOTATIONS, SIZE_QUERIES
from norm_mlir.passes.raising.read_linalg import builtin_tensor
from norm_mlir.passes.raising.read_torch import torch_tensor
from norm_mlir.passes.raising.reshaping import create, reshape
from norm_mlir.passes.raising.sites import Operand, Result, Site

_TO_BUILTIN, _FROM_BUILTIN = "torch_c.to_builtin_tensor", "torch_c.from_builtin_tensor"
_INTEGERS = ("torch.constant.int", "arith.constant")
_SUPPORT = ("torch.constant.", "torch.prim.ListConstruct", "arith.constant", "tensor.empty")
"""Prefixes of the pure ops, outside any graph, that raising can leave with no user."""


def build(sites: Iterable[Site], block: ir.Block, graph: Graph) -> None:
    steps = dict.fromkeys(step for site in sites for step in site.steps)
    _redirect_size_queries(graph, {op.operation for step in steps for op in step.covers})
    # An op's hash follows its operands, so no set of ops can be asked once they start to change.
    pure = [
        op for op in block.operations if op.operation in graph.expressed or name_of(op).startswith(_SUPPORT)
    ]
    built: dict[Result, ir.Value] = {}
    replacements: dict[ir.Value, ir.Value] = {}
    for step in steps:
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
    _erase_unused(pure)
    _erase_unused([op for op in block.operations if name_of(op).startswith("torch_c.")])


def _redirect_size_queries(graph: Graph, covered: set[ir.Operation]) -> None:
    """Asks a site's input for a dynamic size. Asking an intermediate would keep the old ops alive."""
    for node in graph.nodes:
        if node.value is None or None not in node.shape or node.op.operation not in covered:
            continue
        for query in users(node.value):
            if name_of(query) in SIZE_QUERIES and (axis := producer(query.operands[1], *_INTEGERS)):
                query.operands[0] = _sized_like(node, axis.attributes["value"].value, covered)


def _sized_like(node: Node, axis: int, covered: set[ir.Operation]) -> ir.Value:
    value = node.value
    while node.operands and node.op.operation in covered and node.kind not in (Kind.RESHAPE, Kind.BROADCAST):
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
    if found := torch_tensor(source.type):
        source = create(_TO_BUILTIN, tensor_type(found[0], ir.Type.parse(found[1])), source)
    source = reshape(source, operand.type.shape)
    return source if source.type == type_ else arith.extf(type_, source)


def _like(old: ir.Value, value: ir.Value) -> ir.Value:
    """`value` in the type of `old`."""
    found = torch_tensor(old.type) or builtin_tensor(old.type)
    assert found is not None
    value = reshape(value, found[0])
    return value if value.type == old.type else create(_FROM_BUILTIN, old.type, value)


def _fold_round_trips(value: ir.Value) -> None:
    """Lets a norm op read another's result directly: --norm-fuse follows only such edges."""
    if cast := producer(value, _FROM_BUILTIN):
        for user in users(value):
            if name_of(user) == _TO_BUILTIN and user.result.type == cast.operands[0].type:
                user.result.replace_all_uses_with(cast.operands[0])


def _erase_unused(pure: Sequence[ir.OpView]) -> None:
    for op in reversed(pure):
        if all(name_of(use.owner) in ANNOTATIONS for result in op.results for use in result.uses):
            for annotation in {user.operation for result in op.results for user in users(result)}:
                annotation.erase()
            op.operation.erase()
