"""Reads the views, copies, casts and constants of an ATen graph, for the rules that match tile ops."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from norm_mlir.torch._compile.editing import Editor, is_same_size, is_view, value_of
from norm_mlir.torch._compile.symbolic_sizes import static
from norm_mlir.torch._execution.arrays import ELEMENT_OF

_aten = torch.ops.aten
_KEEP_ORDER = (
    *("view", "reshape", "_unsafe_view", "squeeze", "unsqueeze", "flatten", "unflatten"),
    *("clone", "alias", "detach", "contiguous", "expand", "slice", "select"),
)
"""Each of these gives its operand's elements in their order, if it gives as many."""
CASTS = ("convert_element_type", "_to_copy", "to", "type_as")


class Left(Exception):
    """Something that a rule recognised stays with PyTorch. The argument says why."""


def op_name(node: object) -> str:
    """Returns the name of a node's op without its overload, such as `mul`, or "" if it is no op."""
    return str(getattr(getattr(getattr(node, "target", None), "overloadpacket", None), "__name__", ""))


def argument(node: fx.Node, name: str) -> Any:
    """Returns the argument that the op's schema has under `name`, or its default."""
    target: Any = node.target
    for position, each in enumerate(target._schema.arguments):
        if each.name == name:
            return (
                node.args[position]
                if position < len(node.args)
                else node.kwargs.get(name, each.default_value)
            )
    return None


def first(node: fx.Node) -> fx.Node:
    source: Any = node.args[0]
    return source  # type: ignore[no-any-return]


def sizes_of(node: fx.Node) -> list[Any]:
    return list(map(static, value_of(node).shape))


def are_same_sizes(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return len(one) == len(other) and all(map(is_same_size, one, other))


def keeps_order(node: fx.Node) -> bool:
    """Returns whether `node` has its operand's elements, in the same order and type."""
    name = op_name(node)
    if name not in (*_KEEP_ORDER, *CASTS) and not (name == "dropout" and not argument(node, "train")):
        return False
    new, old = value_of(node), value_of(first(node))
    return (new.dtype, new.device) == (old.dtype, old.device) and is_same_size(new.numel(), old.numel())


def is_cast(node: fx.Node) -> bool:
    """Returns whether `node` converts floats to another type of float."""
    if op_name(node) not in CASTS:
        return False
    new, old = value_of(node), value_of(first(node))
    return bool(new.is_floating_point() and old.is_floating_point() and new.device == old.device)


def same_order(node: fx.Node) -> Iterator[fx.Node]:
    """Yields `node`, and each earlier one that has the same elements in the same order."""
    yield node
    while keeps_order(node):
        yield (node := first(node))


def permutation(node: fx.Node) -> list[int] | None:
    """Returns the operand's axis for each of the node's, if it only rearranges them."""
    if op_name(node) not in ("permute", "transpose", "t"):
        return None
    rank, given = value_of(node).ndim, list[Any](node.args[1:])
    if op_name(node) == "permute":
        return [axis % rank for axis in given[0]]
    one, other = (axis % rank for axis in given or (0, -1))
    return [{one: other, other: one}.get(axis, axis) for axis in range(rank)]


def number_of(value: Any) -> float | None:
    """Returns the number that an argument is, or that a tensor is filled with."""
    if not isinstance(value, fx.Node):
        return float(value) if isinstance(value, int | float) else None
    name, found = op_name(value), None
    if name in ("scalar_tensor", "full", "full_like"):
        found = number_of(value.args[name != "scalar_tensor"])
    elif name in ("zeros", "zeros_like"):
        found = 0.0
    elif name in (*_KEEP_ORDER, "lift_fresh_copy") or is_cast(value):
        found = number_of(first(value))
    if found is None or not value_of(value).is_floating_point():
        return None
    element = ELEMENT_OF.get(value_of(value).dtype)
    with np.errstate(over="ignore"):
        return float(np.float64(found).astype(element.dtype)) if element else found


def reshaped(editor: Editor, node: fx.Node, sizes: Sequence[Any]) -> fx.Node:
    """Reshapes `node`. All but one of the symbolic sizes must be among its own or the graph's inputs."""
    own = sizes_of(node)
    if are_same_sizes(own, sizes):
        return node

    def spelt(size: Any) -> Any:
        if isinstance(size, int):
            return size
        axis = next((axis for axis, each in enumerate(own) if is_same_size(each, size)), None)
        return (
            _input_size(node.graph, size) or -1
            if axis is None
            else editor.call(_aten.sym_size.int, node, axis)
        )

    wanted = [spelt(static(size)) for size in sizes]
    if sum(isinstance(size, int) and size < 0 for size in wanted) > 1:
        raise Left("several of its dynamic sizes are folded into one axis")
    return editor.call(_aten.reshape.default, node, wanted)


def _input_size(graph: fx.Graph, size: Any) -> fx.Node | None:
    inputs = graph.find_nodes(op="placeholder")
    sizes = (node for node in inputs if isinstance(node.meta.get("val"), torch.SymInt))
    return next((node for node in sizes if is_same_size(value_of(node), size)), None)


def detach_sizes(node: fx.Node) -> None:
    """Takes the sizes of `node` and its views from the graph's inputs, so that those need not be stored."""
    for user in list(node.users):
        if keeps_order(user):
            detach_sizes(user)
        elif user.target is _aten.sym_size.int and (size := _input_size(node.graph, value_of(user))):
            user.replace_all_uses_with(size)
            node.graph.erase_node(user)


def shows_layout(node: fx.Node) -> bool:
    """Returns whether the caller, or an op that counts in strides, gets `node` or a view of it."""
    return any(
        user.op == "output"
        or op_name(user).startswith("as_strided")
        or (is_view(user) and shows_layout(user))
        for user in node.users
    )


def is_only_read(node: fx.Node) -> bool:
    """Returns whether neither `node` nor a view of it is returned, or given to an op that writes a tensor."""
    views = [user for user in node.users if is_view(user) or user.target is operator.getitem]
    return not any(user.is_impure() for user in node.users) and all(map(is_only_read, views))
