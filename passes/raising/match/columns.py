"""Recognises operands with one value for each column: weights, biases and smoothing scales."""

from dataclasses import dataclass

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


def columns(node: Node, shape: Shape, rows: Shape) -> Columns | None:
    """Matches `node` if it broadcasts one value to each column of `shape`, which is a reshape of `rows`."""
    for copy in copies(node, [Kind.BROADCAST]):
        if copy.kind is Kind.BROADCAST:
            node = copy.operands[0]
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
