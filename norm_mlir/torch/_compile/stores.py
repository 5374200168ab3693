"""Turns the writes into caches of an ATen graph into stores, fused with the kernels that make their rows."""

import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import fx

from norm_mlir.dialect import ops
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import Tensor
from norm_mlir.passes.raising import shapes
from norm_mlir.torch._compile.buildable import reason_of
from norm_mlir.torch._compile.cache_writes import CacheWrite, find_cache_writes
from norm_mlir.torch._compile.calls import Call, add_call, check_call
from norm_mlir.torch._compile.editing import (
    Editor,
    erase_unused,
    hoist,
    is_same_size,
    order_of,
    shape_of,
    value_of,
)
from norm_mlir.torch._compile.report import GraphReport
from norm_mlir.torch._compile.shadow import ASSERTION
from norm_mlir.torch._compile.views import keeps_order, permutation
from norm_mlir.torch._execution.arrays import ELEMENT_OF
from norm_mlir.torch._execution.description import Op, describe, signature, with_store

_aten = torch.ops.aten

_Axes = list[int | None]
"""For each axis of one tensor, the axis of another that it is, or None if its size is 1."""


def add_stores(
    graph: fx.Graph, calls: list[Call], alone: bool, left_out: Container[fx.Node], report: GraphReport
) -> None:
    """Adds to `calls`, and replaces some. `alone` also takes the writes whose rows no kernel makes."""
    for write in find_cache_writes(graph):
        if write.node in left_out:
            continue
        try:
            if not _fuse(write, calls) and alone:
                calls.append(_store_alone(write))
        except NormError as error:
            report.add_left(write.node, f"cache store not raised: {reason_of(error)}")


def _fuse(write: CacheWrite, calls: list[Call]) -> bool:
    """Appends the store to the kernel that makes its rows, if there is one."""
    path, axes = _trace(write)
    result = path[-1]
    makers = (call for call in calls if result.target is operator.getitem and call.node is result.args[0])
    if (call := next(makers, None)) is None or axes[-1] != value_of(result).ndim - 1:
        return False
    position = call.results.index(result)
    declared = signature(call.text)
    if position in declared.caches or declared.results[position].layout:
        return False
    if axes[write.axis] is None:  # There is one token, so any spare axis of size 1 can take its slot.
        spare = [axis for axis, size in enumerate(shape_of(result)) if size == 1]
        axes[write.axis] = spare[-1] if spare else None
    if (axis := axes[write.axis]) is None or not hoist([write.slots, write.cache], [call.node]):
        return False
    editor = Editor(call.node, like=write.node)
    own = [
        write.cache_axes[axes.index(each)] if each in axes else [] for each in range(value_of(result).ndim)
    ]
    cache, slots = _operands(editor, write, own, axis)
    readers = (user for node in path for user in node.users if user.target is not ASSERTION)
    is_read = any(user is not write.node and user not in path for user in readers)
    types = _types(cache, slots, declared.results[position], own, axis)
    try:
        text = with_store(call.text, position, *types, _attributes(write, axis), keeps_rows=is_read)
        check_call(text, [*call.inputs, cache, slots])
    except NormError:
        erase_unused(editor.made)
        return False
    kept = [i for i in range(len(call.results)) if is_read or i != position]
    orders = [*(call.orders[i] for i in kept), range(value_of(cache).ndim)]
    node = add_call(editor, text, [*call.inputs, cache, slots], orders, [call.results[i] for i in kept])
    _replace(editor, write, node, own)
    erase_unused(path[: len(path) - is_read])
    node.graph.erase_node(call.node)
    call.node, call.covered = node, [*call.covered, write.node]
    return True


def _store_alone(write: CacheWrite) -> Call:
    editor, rows, rank = Editor(write.node), write.rows, len(write.cache_axes)
    for _ in range(rank - value_of(rows).ndim):
        rows = editor.call(_aten.unsqueeze.default, rows, 0)
    if order_of(rows)[-1] != rank - 1:
        rows = editor.reorder(rows, range(rank))
    x = Tensor((*[None] * (rank - 1), shape_of(rows)[-1]), ELEMENT_OF[value_of(rows).dtype])
    cache, slots = _operands(editor, write, write.cache_axes, write.axis)
    types = _types(cache, slots, x, write.cache_axes, write.axis)
    try:
        text = describe(
            [x, *types], [Op(ops.Store, range(3), types[:1], _attributes(write, write.axis))], [3]
        )
        check_call(text, [rows, cache, slots])
    except NormError:
        erase_unused(editor.made)
        raise
    node = add_call(editor, text, [rows, cache, slots], [range(value_of(cache).ndim)], [])
    _replace(editor, write, node, write.cache_axes)
    return Call(node, write.node, [write.node])


def _trace(write: CacheWrite) -> tuple[list[fx.Node], _Axes]:
    """Follows the rows back through views and copies. Returns the nodes, and the rows' axes in the last."""
    path: list[Any] = [write.rows]
    shape = shape_of(path[0])
    axes: _Axes = [None] * (len(write.cache_axes) - len(shape))
    axes += [None if size == 1 else axis for axis, size in enumerate(shape)]
    while (moves := _source_axes(path[-1])) is not None:
        axes = [axis if axis is None else moves[axis] for axis in axes]
        path.append(path[-1].args[0])
    return path, axes


def _source_axes(node: fx.Node) -> dict[int, int] | None:
    """Maps each axis of `node` that is longer than 1 to its operand's, if the two have the same such axes."""
    arguments: Any = node.args
    if moves := permutation(node):
        return dict(enumerate(moves))
    if not keeps_order(node):
        return None
    new, old = (value_of(each) for each in (node, arguments[0]))
    after, before = (
        [a for a, size in enumerate(shape_of(each)) if size != 1] for each in (node, arguments[0])
    )
    pairs = dict(zip(after, before))
    is_alike = len(after) == len(before) and all(
        is_same_size(new.shape[a], old.shape[b]) for a, b in pairs.items()
    )
    return pairs if is_alike else None


def _operands(
    editor: Editor, write: CacheWrite, axes: Sequence[Sequence[int]], axis: int
) -> tuple[fx.Node, fx.Node]:
    """Returns the cache and the slots as `norm.store` takes them.

    `axes` gives the cache's axes for each axis of the rows, or none if both have only one element there.
    """
    cache = write.cache
    if write.write_back is None:  # Others may read the same zeros, so the store gets its own.
        cache = editor.call(cache.target, *cache.args, **cache.kwargs)
    order, added = _rearrangement(write, axes)
    cache = editor.permute(cache, order)
    if dropped := len(order) - sum(map(len, axes)):
        cache = editor.call(_aten.squeeze.dims, cache, list(range(dropped)))
    for position in added:
        cache = editor.call(_aten.unsqueeze.default, cache, position)
    slots = write.slots
    for _ in range(len(axes) - 1 - axis):
        slots = editor.call(_aten.unsqueeze.default, slots, -1)
    return cache, slots


def _rearrangement(write: CacheWrite, axes: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
    """Returns an order of the cache's axes, with the unused ones first, and where axes of 1 are then added.

    A cache whose columns are not adjacent gets one at the end, and so holds each row in runs of one.
    """
    listed = [own for each in axes for own in each or [-1]]
    used = [own for own in listed if own >= 0]
    unused = [own for own in range(value_of(write.node).ndim) if own not in used]
    added = [position for position, own in enumerate(listed) if own < 0]
    has_packed_rows = is_same_size(value_of(write.cache).stride(used[-1]), 1)
    return [*unused, *used], added if has_packed_rows else [*added, len(listed)]


def _types(
    cache: fx.Node, slots: fx.Node, x: Tensor, axes: Sequence[Sequence[int]], axis: int
) -> tuple[Tensor, Tensor]:
    leading = [*x.shape[:axis], *[None] * len(axes[axis]), *x.shape[axis + 1 : -1]]
    return (
        Tensor((*leading, *shape_of(cache)[len(leading) :]), x.element),
        Tensor((x.shape[axis], *shape_of(slots)[1:]), ELEMENT_OF[value_of(slots).dtype]),
    )


def _attributes(write: CacheWrite, axis: int) -> dict[str, Any]:
    return {"axis": axis, "negative": "wrap" if write.wraps else None}


def _replace(editor: Editor, write: CacheWrite, call: fx.Node, axes: Sequence[Sequence[int]]) -> None:
    """Replaces the write by the call's last result, with the cache's own axes again."""
    order, added = _rearrangement(write, axes)
    cache = editor.call(operator.getitem, call, len(value_of(call)) - 1)
    if added:
        cache = editor.call(_aten.squeeze.dims, cache, added)
    for _ in range(len(order) - value_of(cache).ndim):
        cache = editor.call(_aten.unsqueeze.default, cache, 0)
    write.node.replace_all_uses_with(editor.permute(cache, shapes.inverse(order)))
    indices = [each for each in write.node.all_input_nodes if write.slots in each.all_input_nodes]
    if write.write_back:
        write.write_back.replace_all_uses_with(write.write_back.all_input_nodes[1])
        call.graph.erase_node(write.write_back)
    erase_unused([write.node, *(each for each in indices if each is not write.rows)])
