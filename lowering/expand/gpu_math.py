"""Lowers math ops to LLVM intrinsics, so that a GPU kernel needs no device library."""

from collections.abc import Sequence

from norm_mlir.dialect.bindings import ir, llvm
from norm_mlir.dialect.elementwise import ERROR_BOUNDS, NAMES
from norm_mlir.dialect.rewriting import name_of, pattern
from norm_mlir.dialect.values import Value, elementwise
from norm_mlir.passes.row_ops import NORMAL

_EXACT = {
    name: "llvm.fabs" if name == "math.absf" else name.replace("math.", "llvm.")
    for name in NAMES - ERROR_BOUNDS.keys()
    if name.startswith("math.")
}
"""Maps each correctly rounded math op to its LLVM intrinsic."""


def intrinsic(name: str, operands: Sequence[Value], result: ir.Type | None = None) -> Value:
    """Calls an LLVM intrinsic. The result has the first operand's type unless one is given."""
    values = [operand.ir for operand in operands]
    return Value(llvm.call_intrinsic(result or operands[0].type, name, values, [], []))


@pattern(*_EXACT, "math.rsqrt", "arith.divf")
def lower_math(op: ir.OpView, rsqrt: str, reciprocal: str) -> Value | None:
    """Replaces each math op, which the upstream conversions would turn into a call to a device library.

    `rsqrt` and `reciprocal` name the chip's fast intrinsics, which are good to an ulp or two.
    """
    name, operands = name_of(op), [Value(operand) for operand in op.operands]
    if name in _EXACT:
        return intrinsic(_EXACT[name], operands)
    if NORMAL in op.attributes:
        unit = rsqrt if name == "math.rsqrt" else reciprocal
        fast = elementwise(lambda value: intrinsic(unit, [value]), operands[-1])
        return fast if name == "math.rsqrt" else operands[0] * fast
    return 1.0 / intrinsic("llvm.sqrt", operands) if name == "math.rsqrt" else None
