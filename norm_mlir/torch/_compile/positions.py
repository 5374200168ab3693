"""Removes the small launches in which a decode step of transformers works out its positions.

A static cache keeps a length for each layer on the device. A step adds `arange(tokens)` to it to find where
to store, and then advances it. That is a launch in each layer, which also ends a chain of dependent launches.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from norm_mlir.torch._compile.editing import Editor, erase_behind, is_same_size, value_of
from norm_mlir.torch._compile.views import argument, first, is_only_read, op_name, reshaped, sizes_of

_aten = torch.ops.aten


def simplify_positions(graph: fx.Graph) -> None:
    """Reads a single token's position from its counter, and advances all the counters in one launch."""
    for target in (_aten.mm.default, _aten.bmm.default):
        for node in graph.find_nodes(op="call_function", target=target):
            _multiply_directly(node)
    for node in graph.find_nodes(op="call_function", target=_aten.add.Tensor):
        _read_in_place(node)
    steps = defaultdict[tuple[Any, ...], list[fx.Node]](list)
    for store in graph.find_nodes(op="call_function", target=_aten.copy_.default):
        if _is_counter(counter := first(store)) and (step := _step(store.args[1], counter)):
            steps[step, value_of(counter).dtype, value_of(counter).device].append(store)
    for (step, *_), stores in steps.items():
        if len(stores) > 1:
            _advance_together(stores, step)


def _multiply_directly(product: fx.Node) -> None:
    """Rewrites an f32 matrix product whose K is 1 as `mul`. Older models make rope's angles by one."""
    if value_of(product).dtype is torch.float32 and is_same_size(sizes_of(first(product))[-1], 1):
        editor = Editor(product)
        product.replace_all_uses_with(editor.like(editor.call(_aten.mul.Tensor, *product.args), product))
        product.graph.erase_node(product)


def _is_counter(node: object) -> bool:
    if not isinstance(node, fx.Node) or node.op != "placeholder":
        return False
    value = value_of(node)
    return getattr(value, "dtype", None) in (torch.int32, torch.int64) and is_same_size(value.numel(), 1)


def _is_arange_of_one(node: Any) -> bool:
    if op_name(node) == "iota":
        return bool(node.args == (1,) and argument(node, "start") == 0)
    return bool(op_name(node) == "arange" and node.args == (1,))


def _read_in_place(total: fx.Node) -> None:
    """Replaces `arange(1) + counter` by a view of the counter.

    A position that is returned or stored stays a copy, since by then its counter has moved on.
    """
    for counter, zero in (total.args, total.args[::-1]):
        if _is_counter(counter) and _is_arange_of_one(zero) and not total.kwargs and is_only_read(total):
            assert isinstance(counter, fx.Node)
            old, new = value_of(total), value_of(counter)
            if (old.dtype, old.device) == (new.dtype, new.device):
                total.replace_all_uses_with(reshaped(Editor(total), counter, sizes_of(total)))
                return erase_behind([total])


def _step(total: Any, counter: fx.Node) -> int | None:
    """Returns the constant that `total` adds to the counter, if it is computed only to be stored there."""
    is_sum = total.target is _aten.add.Tensor and total.args[0] is counter and not total.kwargs
    return total.args[1] if is_sum and len(total.users) == 1 and type(total.args[1]) is int else None


def _advance_together(stores: list[fx.Node], step: int) -> None:
    editor = Editor(min(stores))
    totals = editor.call(_aten._foreach_add.Scalar, list(map(first, stores)), step)
    for position, store in enumerate(stores):
        old: Any = store.args[1]
        old.replace_all_uses_with(editor.call(operator.getitem, totals, position))
        old.graph.erase_node(old)
