"""What the GPU lowerings share: math without a device library, and the frame of a wave reduction."""

import functools
from collections.abc import Callable, Sequence

from norm_mlir.dialect.bindings import ir, llvm
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import before, name_of, replace, walk
from norm_mlir.dialect.values import Value, elementwise
from norm_mlir.lowering.thread_reduce import Combiner, combiner_of
from norm_mlir.passes.row_program import NORMAL

_EXACT = {
    "math.sqrt": "llvm.sqrt",
    "math.absf": "llvm.fabs",
    "math.fma": "llvm.fma",
    "math.roundeven": "llvm.roundeven",
}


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


def lower_wave_reductions(
    root: ir.OpView, wave: int, reduce: Callable[[Value, Combiner, int], Value]
) -> None:
    """`reduce(value, combiner, lanes)` must leave the same bits in every lane of each run of `lanes`."""
    for op in walk(root, "gpu.subgroup_reduce"):
        lanes = wave if op.cluster_size is None else op.cluster_size.value
        if lanes > wave or op.cluster_stride.value != 1 or str(op.result.type) not in ("f32", "i32"):
            raise IRError.at(op, f"can reduce only f32 or i32, across at most {wave} adjacent lanes")
        with before(op):
            total = reduce(Value(op.operands[0]), combiner_of(op, "op"), lanes)
        replace(op, [total.ir])
