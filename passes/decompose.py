"""--norm-decompose"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import arith, ir, math
from norm_mlir.dialect.rewriting import before, replace, walk
from norm_mlir.dialect.values import Value, f32, fma, select
from norm_mlir.passes.base import tidy
from norm_mlir.passes.kernels import LAYER_OP_NAMES, KernelPass
from norm_mlir.passes.row_program import NORMAL, reduce


@dataclass(frozen=True)
class Decompose(KernelPass):
    """Rewrite each kernel as a row program.

    Needs the kernels of --norm-fuse. Leaves elementwise arith and math ops in f32, `norm.reduce` and
    `norm.broadcast`, with an `arith.truncf` at each rounding point.
    """

    name = "norm-decompose"

    def rewrite_function(self, function: ir.OpView) -> None:
        for op in walk(function, *LAYER_OP_NAMES):
            decompose(op)
        tidy(function)


def decompose(op: ops.NormOp) -> list[ir.Value]:
    """Replaces one op with its part of a row program, and gives the values that stand for its results."""
    with before(op):
        values = _RULES[type(op)](op, *(Value(operand).to(f32()) for operand in op.operands))
        rounded = [value.to(result.type.element_type).ir for value, result in zip(values, op.results)]
    replace(op, rounded)
    return rounded


def _rmsnorm(op: ops.NormOp, x: Value, weight: Value | None = None, bias: Value | None = None) -> list[Value]:
    eps = op.option("eps")
    rstd = Value(math.rsqrt((reduce("mean", x * x) + eps).ir))
    if eps >= np.finfo(np.float32).smallest_normal:
        _mark_normal(rstd)
    y = x * rstd
    if (element := op.option("round_before_weight")) is not None:
        y = y.to(element.type).to(f32())
    if weight is not None:
        if offset := op.option("weight_offset"):
            weight = weight + offset
        y = y * weight if bias is None else fma(y, weight, bias)
    return [y, rstd]


def _layernorm(op: ops.NormOp, x: Value, *affine: Value) -> list[Value]:
    mean = reduce("mean", x)
    y, rstd = _rmsnorm(op, x - mean, *affine)
    return [y, mean, rstd]


def _fused_add(op: ops.NormOp, x: Value, residual: Value) -> list[Value]:
    return [x + residual]


def _quant(op: ops.Quant, x: Value, smooth: Value | None = None) -> list[Value]:
    v = x if smooth is None else x * smooth
    amax = reduce("amax", v)
    if amax_min := op.option("amax_min"):
        amax = amax.maximum(amax_min)
    scale = amax * (1 / op.limits[1])
    if scale_min := op.option("scale_min"):
        scale = scale.maximum(scale_min)
    elif not amax_min:
        scale = select(amax < ops.SMALLEST_AMAX, 1.0, scale)
    inverse = 1.0 / scale
    if op.limits[1] >= 4:  # Otherwise the largest scales have a subnormal reciprocal.
        _mark_normal(inverse)
    # No element exceeds amax, so none needs saturating.
    return [_encode(op, v * inverse), scale]


def _quant_static(op: ops.QuantStatic, x: Value, scale: Value) -> list[Value]:
    low, high = op.limits
    return [_encode(op, (x * (1.0 / scale)).maxnum(low).minnum(high))]


def _encode(op: ops.Quantization, scaled: Value) -> Value:
    return Value(math.roundeven(scaled.ir)).apply(arith.fptosi, op.results[0].type.element_type)


def _mark_normal(value: Value) -> None:
    value.ir.owner.attributes[NORMAL] = ir.UnitAttr.get()


_RULES: dict[type, Callable[..., list[Value]]] = {
    ops.RMSNorm: _rmsnorm,
    ops.LayerNorm: _layernorm,
    ops.FusedAdd: _fused_add,
    ops.Quant: _quant,
    ops.QuantStatic: _quant_static,
}
