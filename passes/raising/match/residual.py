"""Matches the residual add in front of a norm."""

from collections.abc import Collection
from dataclasses import dataclass

from norm_mlir.dialect.types import Shape
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import STORABLE, Kind, Node
from norm_mlir.passes.raising.match.tracing import as_operand, copies, is_used
from norm_mlir.passes.raising.sites import Operand


@dataclass(frozen=True)
class Residual:
    add: Node
    total: Node
    """The sum as the norm sees it: `add`, or a cast that rounds it."""
    operands: tuple[Operand, ...]
    nodes: tuple[Node, ...]
    """The nodes from `add` to `total`."""
    is_direct: bool = True
    """False if the model keeps the f32 sum, which is then `total`, and rounds a copy of it for the norm."""


def match_residual(x: Node, shape: Shape, taken: Collection[Node]) -> Residual | None:
    """Matches `x` as the sum of two tensors of one shape, unless a norm has `taken` that add as its bias."""
    add = total = copies(x, [Kind.VIEW])[-1]
    nodes = [total]
    if total.kind is Kind.CAST:
        nodes += copies(total.operands[0], [Kind.VIEW])
        add = nodes[-1]
        if add.element != "f32":  # One op cannot round twice.
            return None
    if add.kind is not Kind.ADD or add in taken or not {add.element, total.element} <= set(STORABLE):
        return None
    if shapes.row_start(add.shape, shape[-1]) is None:
        return None
    if any(term.shape != add.shape or _is_repeated(term) for term in add.operands):
        return None
    first, second = (as_operand(term, shape) for term in add.operands)
    if first is None or second is None:
        return None
    if add.value is not None and any(is_used(node, nodes) for node in nodes[1:]):
        return Residual(add, add, (first, second), (add,), is_direct=False)
    return Residual(add, total, (first, second), tuple(nodes))


def _is_repeated(term: Node) -> bool:
    return term.number is not None or copies(term)[-1].kind is Kind.BROADCAST
