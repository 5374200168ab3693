"""Edits ATen and Dynamo FX graphs, giving each new node the fake value that Inductor needs."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from norm_mlir.dialect.types import Shape
from norm_mlir.passes.raising import shapes
from norm_mlir.torch._compile.shadow import ASSERTION
from norm_mlir.torch._compile.symbolic_sizes import static

_aten, _prims = torch.ops.aten, torch.ops.prims


class Editor:
    """Adds nodes in front of `anchor`."""

    def __init__(self, anchor: fx.Node, like: fx.Node | None = None) -> None:
        """`like` is a node whose value is one tensor, which is needed if that of `anchor` is a list."""
        self._anchor = anchor
        self._key = _key_of(anchor)
        self._mode: Any = maybe_get_fake_mode(value_of(like or anchor))
        self.made: list[fx.Node] = []

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        values, named = fx.map_arg((args, kwargs), value_of)
        with self._mode, enable_python_dispatcher():
            value = target(*values, **named)
        with self._anchor.graph.inserting_before(self._anchor):
            node = self._anchor.graph.call_function(target, args, kwargs)
        node.meta[self._key] = value
        self.made.append(node)
        if "stack_trace" in self._anchor.meta:
            node.meta["stack_trace"] = self._anchor.meta["stack_trace"]
        return node

    def reshape(self, node: fx.Node, shape: Shape) -> fx.Node:
        """Reshapes `node`. Each dynamic size in `shape` stands for the size that `node` has on that axis."""
        if shape_of(node) == shape:
            return node
        sizes = [self.call(_aten.sym_size.int, node, i) if n is None else n for i, n in enumerate(shape)]
        return self.call(_aten.reshape.default, node, sizes)

    def permute(self, node: fx.Node, axes: Sequence[int]) -> fx.Node:
        """Permutes `node`, or returns it unchanged if `axes` is empty."""
        return self.call(_aten.permute.default, node, list(axes)) if axes else node

    def convert(self, node: fx.Node, dtype: torch.dtype, device: torch.device) -> fx.Node:
        if value_of(node).dtype != dtype:
            node = self.call(_prims.convert_element_type.default, node, dtype)
        if value_of(node).device != device:
            node = self.call(_prims.device_put.default, node, device)
        return node

    def reorder(self, node: fx.Node, order: Sequence[int]) -> fx.Node:
        """Returns `node`, or a copy of it if necessary, with its axes laid out in `order` in memory."""
        long = [axis for axis, size in enumerate(shape_of(node)) if size != 1]
        if [axis for axis in order_of(node) if axis in long] == [axis for axis in order if axis in long]:
            return node
        copy = self.call(
            _aten.clone.default, self.permute(node, order), memory_format=torch.contiguous_format
        )
        return self.permute(copy, shapes.inverse(order))

    def like(self, node: fx.Node, old: fx.Node) -> fx.Node:
        """Gives `node` the shape and strides of `old`, on which later views and the caller rely."""
        return self.reorder(self.reshape(node, shape_of(old)), order_of(old))


def value_of(node: fx.Node) -> Any:
    return node.meta[_key_of(node)]


def _key_of(node: fx.Node) -> str:
    """Returns the `meta` key of a node's fake value, which differs between ATen and Dynamo graphs."""
    return "val" if "val" in node.meta else "example_value"


def shape_of(node: fx.Node) -> Shape:
    return tuple(size if isinstance(size, int) else None for size in map(static, value_of(node).shape))


def is_same_size(first: Any, second: Any) -> bool:
    """Returns whether two sizes are known to be equal. It adds no guard."""
    return statically_known_true(first == second)


def is_view(node: fx.Node) -> bool:
    is_reshape = node.target in (_aten.reshape.default, _aten._unsafe_view.default)
    return is_reshape or bool(getattr(node.target, "is_view", False))


def order_of(node: fx.Node) -> list[int]:
    """Returns the axes from outermost to innermost in memory. Size-1 and stride-0 axes keep their place."""
    strides = [typical(stride) for stride in value_of(node).stride()]
    moving = [axis for axis, size in enumerate(shape_of(node)) if size != 1 and strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return [next(by_stride) if axis in moving else axis for axis in range(len(strides))]


def typical(size: Any) -> int:
    """Returns a size's or a stride's value in the traced example. Comparing symbolic ones adds a guard."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, 1024)))


def hoist(sources: Iterable[fx.Node], replaced: Collection[fx.Node]) -> bool:
    """Moves `sources` and their inputs above `replaced`. Returns False if one is replaced or impure."""
    first, pending = min(replaced), list(sources)
    late: set[fx.Node] = set()
    while pending:
        node = pending.pop()
        if node < first or node in late:
            continue
        if node in replaced or node.is_impure():
            return False
        late.add(node)
        pending += node.all_input_nodes
    for node in sorted(late):
        first.prepend(node)
    return True


def erase_unused(pure: Iterable[fx.Node]) -> None:
    for node in sorted(pure, reverse=True):
        if all(user.target is ASSERTION for user in node.users):
            for each in (*node.users, node):
                node.graph.erase_node(each)


def erase_behind(replaced: Iterable[fx.Node]) -> None:
    """Erases the pure nodes that nothing reads any more, among `replaced` and all that led up to them.

    `replaced` must draw no random numbers. PyTorch takes each attention for an op that does, and keeps it.
    """
    pending = {node for node in replaced if not node._erased}
    known = set(pending)
    while pending:
        pending.remove(node := max(pending))
        if node.op == "call_function" and (dead := _unread(node, known)):
            for each in sorted(dead, reverse=True):
                pending.update(each.all_input_nodes)
                node.graph.erase_node(each)
            pending -= dead


def _unread(node: fx.Node, not_random: Collection[fx.Node], depth: int = 8) -> set[fx.Node]:
    """Returns `node` and all that follows from it, if none of that has an effect. Otherwise it is empty."""
    found = {node}
    if node.target is not ASSERTION and (node.is_impure(impure_random=node not in not_random) or not depth):
        return set()
    for user in node.users:
        if not (own := _unread(user, not_random, depth - 1)):
            return set()
        found |= own
    return found
