"""Reads the ops that move elements: transposes of the leading axes, and the parts of `rotate_half`."""

from typing import Any

from norm_mlir.dialect.types import Shape
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import Kind, Node, NodeGraph, Unreadable


def _axis(axis: object, rank: int) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise Unreadable
    return axis % rank


def permute(graph: NodeGraph, x: Node, axes: object) -> Node:
    rank = len(x.shape)
    order = [_axis(axis, rank) for axis in axes] if isinstance(axes, list) else []
    if not order or sorted(order[:-1]) != list(range(rank - 1)) or order[-1] != rank - 1:
        raise Unreadable
    return graph.pick(Kind.TRANSPOSE, x, order, shapes.permuted(x.shape, order))


def swap(graph: NodeGraph, x: Node, first: object, second: object) -> Node:
    axes = list(range(len(x.shape)))
    i, j = _axis(first, len(axes)), _axis(second, len(axes))
    axes[i], axes[j] = j, i
    return permute(graph, x, axes)


def slice_(graph: NodeGraph, x: Node, axis: object, start: Any, stop: Any, step: Any) -> Node:
    is_constant = all(isinstance(bound, int | None) for bound in (start, stop, step)) and step != 0
    if _axis(axis, len(x.shape)) != len(x.shape) - 1 or x.shape[-1] is None or not is_constant:
        raise Unreadable
    columns = range(x.shape[-1])[start:stop:step]
    return graph.pick(Kind.SLICE, x, columns, (*x.shape[:-1], len(columns)))


def repeat(graph: NodeGraph, x: Node, count: object, axis: object) -> Node:
    """Reads a `repeat_interleave` of the last axis as the broadcast that PyTorch decomposes it to."""
    if _axis(axis, len(x.shape)) != len(x.shape) - 1 or not x.shape[-1] or not isinstance(count, int):
        raise Unreadable
    repeated = graph.broadcast(graph.reshape(x, (*x.shape, 1), keeps_axes=True), (*x.shape, count))
    return graph.reshape(repeated, (*x.shape[:-1], x.shape[-1] * count), keeps_axes=True)


def join(graph: NodeGraph, parts: object, axis: object, shape: Shape) -> Node:
    """Reads a `cat` or `stack` of (-second, first) of each pair of columns as a rotation."""
    if not isinstance(parts, list) or len(parts) != 2 or _axis(axis, len(shape)) != len(shape) - 1:
        raise Unreadable
    negated, first = map(_squeezed, parts)
    second, factor = (negated.kind is Kind.MUL and negated.with_constant()) or (negated, 1)
    if factor != -1 or not first.kind is second.kind is Kind.SLICE or first.operands != second.operands:
        raise Unreadable
    x = first.operands[0]
    every = range(x.shape[-1] or 0)
    half, pairs = len(every) // 2, (first.picks, second.picks)
    if not every or len(every) % 2 or not x.is_float:
        raise Unreadable
    if shape == x.shape and pairs == (every[:half], every[half:]):
        return graph.pick(Kind.ROTATE, x, first.picks, shape)
    if shape == (*x.shape[:-1], half, 2) and pairs == (every[::2], every[1::2]):
        return graph.reshape(graph.pick(Kind.ROTATE, x, first.picks, x.shape), shape, keeps_axes=True)
    raise Unreadable


def _squeezed(part: Node) -> Node:
    """Undoes the unsqueeze that PyTorch adds to each part when it turns a stack into a concatenation."""
    is_unsqueezed = part.kind is Kind.VIEW and part.shape == (*part.operands[0].shape, 1)
    return part.operands[0] if is_unsqueezed else part
