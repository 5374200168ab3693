"""Follows the columns of a tensor back through the nodes that only move, widen or negate elements."""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from norm_mlir.dialect import columns
from norm_mlir.dialect.reference.interval import Array
from norm_mlir.dialect.types import with_rank
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import REACH, Kind, Node, holds

Rows = tuple[Node, int]
"""A tensor, and how many of its last axes make up a row. The axes before those broadcast as usual."""
Sources = dict[Rows, Array]
"""For each column of a result, 1 + its place in the tensor's row, with its sign, or 0 if it is not there."""

_MOST_AXES = 4


class Read(NamedTuple):
    """Where some columns of a result lie in `node`."""

    node: Node
    columns: Array
    at: Array
    """For each of the last axes of `node`, each column's index along it."""
    sign: int = 1

    @property
    def places(self) -> Array:
        """Each column's index in the flattened row."""
        return np.asarray(np.ravel_multi_index(tuple(self.at), _last_axes(self.node, len(self.at))))

    def into(self, operand: Node, sign: int = 1) -> "Read":
        """Returns the read of an operand that is broadcast to this node's shape."""
        spans = np.array(_last_axes(operand, len(self.at))) > 1
        return Read(operand, self.columns, self.at * spans[:, None], self.sign * sign)

    def along(self, operand: Node, chosen: Array | slice, indices: Array, sign: int = 1) -> "Read":
        """Returns the read of `operand` for the `chosen` columns, at other `indices` on the node's axis."""
        at = self.at.copy()
        at[self.node.axis] = indices
        return Read(operand, self.columns[chosen], at[:, chosen], self.sign * sign)


def _last_axes(node: Node, count: int) -> tuple[int, ...]:
    return tuple(size or 0 for size in with_rank(node.shape, count)[-count:])


def whole_row(node: Node) -> Read:
    every = np.arange(node.shape[-1] or 0)
    return Read(node, every, every[None])


def moved(read: Read) -> list[Read]:
    """Returns the reads of the node's operands that give the same values, or none if it computes."""
    node = read.node
    if not node.operands or -node.axis > len(read.at):
        return []
    source, index = node.operands[0], read.at[node.axis]
    if node.kind is Kind.MUL and (scaled := node.with_constant()) and scaled[1] == -1:
        return [read.into(scaled[0], -1)] if holds(node.element, scaled[0].element) else []
    if not all(holds(node.element, operand.element) for operand in node.operands):
        return []
    if node.kind in (Kind.CAST, Kind.BROADCAST):
        return [read.into(source)] if all(_last_axes(source, len(read.at))) else []
    if node.kind is Kind.SLICE:
        return [read.along(source, slice(None), np.array([node.picks[i] for i in index]))]
    if node.kind is Kind.ROTATE:
        style = "half" if node.picks[-1] == len(node.picks) - 1 else "interleaved"
        _, partner, is_first = columns.pairs(style, 2 * len(node.picks))
        parts = [read.along(source, is_first[index] == (sign < 0), partner[index], sign) for sign in (-1, 1)]
        return [part for part in parts if len(part.columns)]
    if node.kind is Kind.JOIN:
        places, parts = np.array([node.picks[i] for i in index]), []
        for operand in node.operands:
            size = operand.shape[node.axis] or 0
            parts.append(read.along(operand, (places >= 0) & (places < size), places))
            places = places - size
        return [part for part in parts if len(part.columns)]
    return _through_view(read) if node.kind is Kind.VIEW else []


def _through_view(read: Read) -> list[Read]:
    shape, source, axes = read.node.shape, read.node.operands[0], len(read.at)
    for count in range(1, _MOST_AXES + 1):
        is_aligned = shapes.trimmed(source.shape[:-count]) == shapes.trimmed(shape[:-axes])
        if is_aligned and shapes.count(source.shape[-count:]) == shapes.count(shape[-axes:]):
            at = np.array(np.unravel_index(read.places, _last_axes(source, count)))
            return [Read(source, read.columns, at, read.sign)]
    return []


def sources_of(read: Read, length: int) -> Sources:
    """Returns every tensor that holds the values of some of the columns, of a result that has `length`."""
    found: Sources = defaultdict(lambda: np.zeros(length, int))
    pending = [read]
    for each in itertools.islice(pending, 2 * REACH):
        if all(_last_axes(each.node, len(each.at))):
            found[each.node, len(each.at)][each.columns] = each.sign * (each.places + 1)
            pending += moved(each)
    return found
