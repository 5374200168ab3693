"""Maps graph nodes to the arith, math and norm ops that compute them in a kernel."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import arith
from norm_mlir.dialect.building import OpKind
from norm_mlir.passes.raising.graph import ARITHMETIC, LONGEST_ROTATION, STORABLE, TRUTH, Kind, Node

_POWERS: dict[float | None, tuple[str, tuple[float | None, ...]]] = {
    2: ("arith.mulf", (None, None)),
    0.5: ("math.sqrt", (None,)),
    -0.5: ("math.rsqrt", (None,)),
    -1: ("arith.divf", (1.0, None)),
}
"""Maps an exponent to the op that computes the power and its operands, in which None is the base."""
PICKS_COLUMNS = (Kind.SLICE, Kind.TURN)
"""The kinds that read an operand whose rows have another length than the kernel's."""
_RELATIONS = {Kind.LESS: "LT", Kind.LESS_OR_EQUAL: "LE", Kind.EQUAL: "EQ"}


class KernelOp(NamedTuple):
    """The op, operands and attributes that compute one node."""

    op: OpKind | None
    """The op to build, or None for a cast, which only converts its operand."""
    operands: tuple[Node | float, ...]
    attributes: Mapping[str, Any]


def kernel_op(node: Node) -> KernelOp | None:
    """Returns the op that computes `node`, or None if a kernel cannot compute it."""
    if node.is_loose:
        return None
    if any(each.element == TRUTH for each in (node, *node.operands)):
        return _with_truths(node)
    if node.element not in STORABLE or not _are_floats(node.operands):
        return None
    if node.kind in ARITHMETIC:
        return KernelOp(node.kind.value, node.operands, {})
    if node.kind is Kind.POW and (power := _POWERS.get(node.operands[1].number)):
        return KernelOp(power[0], tuple(each or node.operands[0] for each in power[1]), {})
    if node.kind is Kind.ROTATE and 2 * len(node.picks) <= LONGEST_ROTATION:
        style = "half" if node.picks[-1] == len(node.picks) - 1 else "interleaved"
        return KernelOp(ops.Rotate, node.operands, {"style": style})
    if node.kind is Kind.TURN:
        return KernelOp(ops.Turn, node.operands, node.attributes)
    if node.kind is Kind.SLICE and node.axis == -1 and isinstance(node.picks, range) and node.picks.step > 1:
        # A slice of adjacent columns needs no op, since the kernel can read it as a view.
        return KernelOp(ops.Slice, node.operands, {"start": node.picks.start, "step": node.picks.step})
    return KernelOp(None, node.operands, {}) if node.kind is Kind.CAST else None


def _with_truths(node: Node) -> KernelOp | None:
    """Returns the op for a node that reads or gives truth values."""
    operands = node.operands
    if any(each.element == TRUTH and each.number is not None for each in operands):
        return None
    if node.kind in _RELATIONS and _are_floats(operands):
        predicate = arith.CmpFPredicate[("U" if node.holds_for_nan else "O") + _RELATIONS[node.kind]]
        return KernelOp("arith.cmpf", operands, {"predicate": predicate})
    if node.kind is Kind.NOT:
        return KernelOp("arith.xori", (*operands, 1), {})
    if node.kind in (Kind.AND, Kind.OR) and all(each.element == TRUTH for each in operands):
        return KernelOp(f"arith.{node.kind}i", operands, {})
    if node.element in STORABLE and operands[0].element == TRUTH and _are_floats(operands[1:]):
        name = {Kind.SELECT: "arith.select", Kind.CAST: "arith.uitofp"}.get(node.kind)
        return KernelOp(name, operands, {}) if name else None
    return None


def _are_floats(nodes: Iterable[Node]) -> bool:
    return all(node.element in STORABLE or node.number is not None for node in nodes)
