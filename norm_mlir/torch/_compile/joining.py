"""Joins independent kernel calls of one layer, such as those of Q, K and V, into one launch."""

import functools
import operator
from collections.abc import Container, Iterable

import torch
from torch import fx

from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.parts import MAX_PARTS
from norm_mlir.torch._compile.calls import Call, add_call, check_call
from norm_mlir.torch._compile.editing import Editor, hoist, is_view, value_of
from norm_mlir.torch._execution.description import joined

_aten = torch.ops.aten
_ROWS_OF_PRODUCT: dict[object, int] = {_aten.mm.default: 0, _aten.bmm.default: 0, _aten.addmm.default: 1}
_LOOK_BACK = 3
"""How many of the latest launches a call may join. Joining moves the work that it needs up the graph."""


def join_calls(calls: Iterable[Call], products: Iterable[Call]) -> list[Call]:
    """Joins calls that read one tensor, or projections of one, and returns the calls that remain."""
    groups: list[list[Call]] = []
    sources = functools.partial(_sources, products={call.node for call in products})
    for call in sorted(calls, key=lambda call: call.node):
        recent = reversed(groups[-_LOOK_BACK:])
        related = (group for group in recent if any(sources(call) & sources(member) for member in group))
        fitting = (group for group in related if _move_to(group, call))
        if group := next(fitting, None):
            group.append(call)
        else:
            groups.append([call])
    return list(map(_as_one, groups))


def _move_to(group: list[Call], call: Call) -> bool:
    """Moves the inputs of `call` in front of `group`, if the two can share a launch."""
    together = [*group, call]
    inputs = [each for member in together for each in member.inputs]
    if len(together) > MAX_PARTS:
        return False
    if len({value_of(each).device for each in inputs}) > 1:
        return False
    if not hoist(call.inputs, [member.node for member in group]):
        return False
    try:
        check_call(joined(tuple(member.text for member in together)), inputs)
    except NormError:
        return False
    return True


def _sources(call: Call, products: Container[fx.Node]) -> set[fx.Node]:
    """Returns the tensors that the call reads views of, and what those are projections of.

    That is the rows of one of PyTorch's products, or the node of one of our own `products`.
    """
    read = set(map(_unviewed, call.inputs))
    theirs = (
        node.all_input_nodes[_ROWS_OF_PRODUCT[node.target]]
        for node in read
        if node.target in _ROWS_OF_PRODUCT
    )
    ours = {source for node in read for source in node.all_input_nodes if source in products}
    return read | ours | set(map(_unviewed, theirs))


def _unviewed(node: fx.Node) -> fx.Node:
    while is_view(node) or (node.target is operator.getitem and is_view(node.all_input_nodes[0])):
        node = node.all_input_nodes[0]
    return node


def _as_one(group: list[Call]) -> Call:
    first = group[0]
    if len(group) == 1:
        return first
    node = add_call(
        Editor(first.node, like=first.inputs[0]),
        joined(tuple(call.text for call in group)),
        [each for call in group for each in call.inputs],
        [order for call in group for order in call.orders],
        [result for call in group for result in call.results],
    )
    for call in group:
        node.graph.erase_node(call.node)
    return Call(node, first.anchor, [each for call in group for each in call.covered])
