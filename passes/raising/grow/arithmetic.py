"""Maps graph nodes to the arith, math and norm ops that compute them in a kernel."""

from typing import NamedTuple

from norm_mlir.dialect import ops
from norm_mlir.dialect.building import OpKind
from norm_mlir.passes.raising.graph import ARITHMETIC, STORABLE, Kind, Node

_POWERS: dict[float | None, tuple[str, tuple[float | None, ...]]] = {
    2: ("arith.mulf", (None, None)),
    0.5: ("math.sqrt", (None,)),
    -0.5: ("math.rsqrt", (None,)),
    -1: ("arith.divf", (1.0, None)),
}
"""Maps an exponent to the op that computes the power and its operands, in which None is the base."""
_LONGEST_ROTATION = 512
"""A rotated row must fit the registers of one wave. Every even length up to this does, on every target."""


class KernelOp(NamedTuple):
    """The op, operands and attributes that compute one node."""

    op: OpKind | None
    """The op to build, or None for a cast, which only converts its operand."""
    operands: tuple[Node | float, ...]
    attributes: dict[str, str]


def kernel_op(node: Node) -> KernelOp | None:
    """Returns the op that computes `node`, or None if a kernel cannot compute it."""
    typed = [node, *(operand for operand in node.operands if operand.number is None)]
    if node.is_loose or any(each.element not in STORABLE for each in typed):
        return None
    if node.kind in ARITHMETIC:
        return KernelOp(node.kind.value, node.operands, {})
    if node.kind is Kind.POW and (power := _POWERS.get(node.operands[1].number)):
        return KernelOp(power[0], tuple(each or node.operands[0] for each in power[1]), {})
    if node.kind is Kind.ROTATE and 2 * len(node.picks) <= _LONGEST_ROTATION:
        style = "half" if node.picks[-1] == len(node.picks) - 1 else "interleaved"
        return KernelOp(ops.Rotate, node.operands, {"style": style})
    return KernelOp(None, node.operands, {}) if node.kind is Kind.CAST else None
