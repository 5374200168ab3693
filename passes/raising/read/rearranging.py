"""Reads the ops that move elements: transposes of the leading axes, and the parts of a rope."""

import itertools
from collections.abc import Sequence
from typing import Any

from norm_mlir.dialect.types import Shape
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import LONGEST_ROTATION, Kind, Node, NodeGraph, Unreadable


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


def _row_axis(shape: Shape, axis: object) -> tuple[int, range]:
    """Returns `axis` counted from the end, and its indices. It must be the last, or hold a rope's pairs."""
    found = _axis(axis, len(shape)) - len(shape)
    if (size := shape[found]) is None or not (found == -1 or (found, size) == (-2, 2)):
        raise Unreadable
    return found, range(size)


def repeat(graph: NodeGraph, x: Node, count: object, axis: object) -> Node:
    """Reads a `repeat_interleave` of the last axis as the broadcast that PyTorch decomposes it to."""
    if _axis(axis, len(x.shape)) != len(x.shape) - 1 or not x.shape[-1] or not isinstance(count, int):
        raise Unreadable
    repeated = graph.broadcast(graph.reshape(x, (*x.shape, 1), keeps_axes=True), (*x.shape, count))
    return graph.reshape(repeated, (*x.shape[:-1], x.shape[-1] * count), keeps_axes=True)


def _sliced(indices: range, start: Any, stop: Any, step: Any) -> range:
    if not all(isinstance(bound, int | None) for bound in (start, stop, step)) or step == 0:
        raise Unreadable
    return indices[start:stop:step]


def slice_(graph: NodeGraph, x: Node, axis: object, *bounds: object) -> Node:
    found, indices = _row_axis(x.shape, axis)
    return graph.slice(x, found, _sliced(indices, *bounds))


def select(graph: NodeGraph, x: Node, axis: object, index: object) -> Node:
    """Reads `select`, and leaves it to the caller to drop the axis."""
    found, indices = _row_axis(x.shape, axis)
    return graph.slice(x, found, [_axis(index, len(indices))])


def split(graph: NodeGraph, x: Node, axis: object, sizes: Sequence[int | None]) -> list[Node]:
    found, indices = _row_axis(x.shape, axis)
    if None in sizes:
        raise Unreadable
    ends = list(itertools.accumulate((size or 0 for size in sizes), initial=0))
    return [graph.slice(x, found, indices[start:stop]) for start, stop in itertools.pairwise(ends)]


def flip(graph: NodeGraph, x: Node, axes: object) -> Node:
    return slice_(graph, x, _only(axes), None, None, -1)


def roll(graph: NodeGraph, x: Node, shifts: object, axes: object) -> Node:
    (found, indices), shift = _row_axis(x.shape, _only(axes)), _only(shifts)
    return graph.slice(x, found, [(index - shift) % len(indices) for index in indices])


def _only(numbers: object) -> int:
    if not isinstance(numbers, list) or len(numbers) != 1 or not isinstance(numbers[0], int):
        raise Unreadable
    return numbers[0]


def scatter(graph: NodeGraph, x: Node, part: Node, axis: object, *bounds: object) -> Node:
    """Reads `slice_scatter`, which is what an assignment to a slice becomes."""
    found, indices = _row_axis(x.shape, axis)
    written = _sliced(indices, *bounds)
    if len(indices) > LONGEST_ROTATION or part.shape != shapes.resized(x.shape, found, len(written)):
        raise Unreadable
    picks = [len(indices) + written.index(index) if index in written else index for index in indices]
    return graph.join([x, part], found, picks, x.element)


def join(graph: NodeGraph, parts: object, axis: object, shape: Shape, element: str) -> Node:
    """Reads a `cat` or a `stack` that is short enough to be part of a rope."""
    found, indices = _row_axis(shape, axis)
    if not isinstance(parts, list) or len(indices) > LONGEST_ROTATION:
        raise Unreadable
    if found == -1 and len(parts) == 2 and (rotated := _rotation(graph, parts, shape)):
        return rotated
    if all(len(part.shape) < len(shape) for part in parts):
        parts = [graph.reshape(part, shapes.resized(shape, found, 1), keeps_axes=True) for part in parts]
    if any(len(part.shape) != len(shape) or part.shape[found] is None for part in parts):
        raise Unreadable
    return graph.join(parts, found, indices, element)


def complex_product(graph: NodeGraph, first: Node, second: Node) -> Node:
    """Multiplies complex numbers, whose real and imaginary parts lie along a last axis."""
    (a, b), (c, d) = ([graph.slice(each, -1, [part]) for part in (0, 1)] for each in (first, second))
    ac, bd, ad, bc = (graph.apply(Kind.MUL, "f32", *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
    parts = graph.apply(Kind.SUB, "f32", ac, bd), graph.apply(Kind.ADD, "f32", ad, bc)
    return graph.join(parts, -1, range(2), "f32")


def _rotation(graph: NodeGraph, parts: Sequence[Node], shape: Shape) -> Node | None:
    """Reads a join of (-second, first) of each pair of columns as a rotation."""
    negated, first = map(_squeezed, parts)
    second, factor = (negated.kind is Kind.MUL and negated.with_constant()) or (negated, 1)
    if factor != -1 or not first.kind is second.kind is Kind.SLICE or first.operands != second.operands:
        return None
    x = first.operands[0]
    every = range(x.shape[-1] or 0)
    half, pairs = len(every) // 2, (first.picks, second.picks)
    if not every or len(every) % 2 or not x.is_float or (first.axis, second.axis) != (-1, -1):
        return None
    if shape == x.shape and pairs == (every[:half], every[half:]):
        return graph.pick(Kind.ROTATE, x, first.picks, shape)
    if shape == (*x.shape[:-1], half, 2) and pairs == (every[::2], every[1::2]):
        return graph.reshape(graph.pick(Kind.ROTATE, x, first.picks, x.shape), shape, keeps_axes=True)
    return None


def _squeezed(part: Node) -> Node:
    """Undoes the unsqueeze that PyTorch adds to each part when it turns a stack into a concatenation."""
    is_unsqueezed = part.kind is Kind.VIEW and part.shape == (*part.operands[0].shape, 1)
    return part.operands[0] if is_unsqueezed else part
