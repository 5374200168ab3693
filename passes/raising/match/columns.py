"""Recognises operands with one value for each column: weights, biases and smoothing scales."""

import math
from dataclasses import dataclass
from itertools import groupby

from norm_mlir.dialect.types import Shape, with_rank
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import Kind, Node
from norm_mlir.passes.raising.match.tracing import as_operand, conversions, copies
from norm_mlir.passes.raising.sites import Operand


@dataclass(frozen=True)
class Columns:
    operand: Operand
    node: Node
    """The node that the operand was found from, before any broadcast."""
    declared: Shape
    """The operand's shape in the model, before any view."""


def unexpanded(node: Node) -> Node:
    source = copies(node, [Kind.BROADCAST])
    return next((copy.operands[0] for copy in reversed(source) if copy.kind is Kind.BROADCAST), node)


def columns(node: Node, shape: Shape, rows: Shape) -> Columns | None:
    """Matches `node` if it broadcasts one value to each column of `shape`, which is a reshape of `rows`."""
    node = unexpanded(node)
    sizes = with_rank(node.shape, len(shape))
    if len(sizes) != len(shape) or shapes.broadcast(sizes, shape) != shape:
        return None
    if node.shape == shape and shapes.count(rows[:-1]) != 1:
        return None  # A value for each element of many rows is an activation, such as a gate.
    target = along_rows(sizes, shape, rows)
    if target is None or not node.shape:
        return None
    is_usable = len(node.shape) <= len(rows) and shapes.trimmed(node.shape) == shapes.trimmed(target)
    operand = as_operand(node, node.shape if is_usable else shapes.trimmed(target) or (1,))
    return Columns(operand, node, conversions(node, [Kind.VIEW])[-1].shape) if operand else None


def along_rows(sizes: Shape, shape: Shape, rows: Shape) -> Shape | None:
    """Returns the shape that broadcasts to `rows` as `sizes` does to `shape`, if it spans whole rows."""
    start = shapes.row_start(shape, rows[-1])
    if start is not None and shape[:start] == rows[:-1]:
        return (*sizes[:start], rows[-1]) if sizes[start:] == shape[start:] else None
    # The rows were regrouped on the way, as in a grouped norm with one weight for all its groups.
    dense = shapes.trimmed(sizes)
    if None in dense or dense != shape[len(shape) - len(dense) :]:
        return None
    start = shapes.row_start(rows, shapes.count(dense))
    return None if start is None else rows[start:]


def along_channels(sizes: Shape, shape: Shape, rows: Shape) -> Shape | None:
    """Returns the shape that goes with a GroupNorm's `rows` as `sizes` broadcasts to `shape`, if one does.

    Its last axis may be shorter than a row, and then each element serves a run of adjacent columns.
    """
    if not shapes.regroups(shape, rows) or shapes.broadcast(sizes, shape) != shape or 0 in shape:
        return None
    batch = int(rows[0] is None)
    # Adjacent axes act as one if the tensor has them all, or is repeated along them all.
    axes = [(size != 1, whole or 1) for size, whole in zip(sizes[batch:], shape[batch:]) if whole != 1]
    runs = [(has, math.prod(whole for _, whole in run)) for has, run in groupby(axes, lambda axis: axis[0])]
    placed = list(sizes[:batch])
    for size in (each or 1 for each in rows[batch:-1]):
        has, left = runs.pop(0) if runs else (False, 1)
        if left % size:
            return None
        placed.append(size if has else 1)
        runs[:0] = [(has, left // size)] if left > size else []
    if any(has for has, _ in runs[1:]):
        return None
    return (*placed, runs[0][1] if runs and runs[0][0] else 1)
