"""Math on a GPU without a device library."""

import functools
from collections.abc import Sequence

from norm_mlir.dialect.bindings import ir, llvm
from norm_mlir.dialect.elementwise import ERROR_BOUNDS, NAMES
from norm_mlir.dialect.rewriting import before, name_of, replace, walk
from norm_mlir.dialect.values import Value, elementwise
from norm_mlir.passes.row_ops import NORMAL

_EXACT = {
    name: "llvm.fabs" if name == "math.absf" else name.replace("math.", "llvm.")
    for name in NAMES - ERROR_BOUNDS.keys()
    if name.startswith("math.")
}
"""LLVM has an intrinsic for each math op that is correctly rounded."""


def intrinsic(name: str, operands: Sequence[Value], result: ir.Type | None = None) -> Value:
    """Calls an LLVM intrinsic. The result has the first operand's type unless one is given."""
    values = [operand.ir for operand in operands]
    return Value(llvm.call_intrinsic(result or operands[0].type, name, values, [], []))


def lower_math(root: ir.OpView, rsqrt: str, reciprocal: str) -> None:
    """Leaves no math op: the upstream conversions would call a device library, which we do not link.

    `rsqrt` and `reciprocal` name the chip's fast intrinsics, which are good to an ulp or two.
    """
    for op in walk(root, *_EXACT, "math.rsqrt", "arith.divf"):
        name, operands = name_of(op), [Value(operand) for operand in op.operands]
        with before(op):
            if name in _EXACT:
                lowered = intrinsic(_EXACT[name], operands)
            elif NORMAL in op.attributes:
                unit = rsqrt if name == "math.rsqrt" else reciprocal
                fast = elementwise(functools.partial(_unary, unit), operands[-1])
                lowered = fast if name == "math.rsqrt" else operands[0] * fast
            elif name == "math.rsqrt":
                lowered = 1.0 / intrinsic("llvm.sqrt", operands)
            else:
                continue
        replace(op, [lowered.ir])


def _unary(name: str, value: Value) -> Value:
    return intrinsic(name, [value])
