"""Decomposes `norm.quant` and `norm.quant_static` into the ops of a row program."""

import numpy as np

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import arith, ir, math
from norm_mlir.dialect.types import E4M3, E8M0, Element, Tensor
from norm_mlir.dialect.values import Value, f32, integer, select
from norm_mlir.passes.row_ops import IN_RANGE, SHRINK, mark_normal, reduce, spread

_MANTISSA_BITS = 23
_MANTISSA = (1 << _MANTISSA_BITS) - 1


def quant_bounded(op: ops.QuantBounded, x: Value, bound: Value, smooth: Value | None = None) -> list[Value]:
    return quant(op, x, smooth, bound.maximum(ops.SMALLEST_AMAX))


def quant_global(op: ops.QuantGlobal, x: Value, factor: Value, smooth: Value | None = None) -> list[Value]:
    return quant(op, x, smooth, global_scale=factor)


def quant(
    op: ops.DynamicQuant,
    x: Value,
    smooth: Value | None = None,
    bound: Value | None = None,
    global_scale: Value | None = None,
) -> list[Value]:
    v = x if smooth is None else x * smooth
    amax = reduce("amax", v, group=op.group)
    if amax_min := op.option("amax_min"):
        amax = amax.maximum(amax_min)
    if amax_max := bound or op.option("amax_max"):
        amax = amax.minimum(amax_max)
    if op.has_fp8_scales:
        scale, inverse = _fp8_scale(op, amax, global_scale)
    else:
        scale, inverse = _mx_scale(op, amax) if op.is_mx else _f32_scale(op, amax)
    if op.option("rounding") == "toward_zero" and not op.is_mx:
        # The largest element is exactly qmax, which noise must not cut to one less.
        inverse *= 1 + 3 * 2.0**-23
    # Otherwise only rounding errors can take an element past qmax.
    overflows = amax_max or op.has_fp8_scales or op.option("scale_rule") in ("even", "floor")
    overflows = overflows or op.option("guard") == "zero_or_nan"  # A row with a NaN is not scaled at all.
    # By AMD's manual, a conversion to fp8 gives NaN for anything above the largest code, however slightly.
    if _codes(op).has_nan and not (overflows or op.is_mx):
        inverse = select(amax * inverse > op.limits[1], inverse * SHRINK, inverse)
    scaled = v * spread(inverse, v, op.group)
    if scale.type != op.results[1].type:  # It has a layout.
        scale = Value(ops.Broadcast.create([scale.ir], [op.results[1].type])[0])
    return [_encode(op, _saturate(op, scaled) if overflows else scaled), scale]


def quant_static(op: ops.QuantStatic, x: Value, scale: Value | None = None) -> list[Value]:
    if scale is None:
        return [_encode(op, _saturate(op, x))]
    # Through a reciprocal, an exact multiple of the scale could be cut to one less.
    scaled = x / scale if op.option("rounding") == "toward_zero" else x * (1.0 / scale)
    return [_encode(op, _saturate(op, scaled))]


def amax(op: ops.Amax, x: Value) -> list[Value]:
    return [reduce("amax", x, group=op.group)]


def _f32_scale(op: ops.DynamicQuant, amax: Value) -> tuple[Value, Value]:
    """Returns the f32 scale to store, and the factor by which to multiply the values."""
    stored = divisor = amax * (1 / op.limits[1])
    if scale_min := op.option("scale_min"):
        stored = divisor = divisor.maximum(scale_min)
    elif not op.option("amax_min"):
        zero, zero_scale = amax < ops.SMALLEST_AMAX, op.option("zero_scale")
        if op.option("guard") == "zero_or_nan":
            zero = select(amax.equals(amax), amax, 0.0) < ops.SMALLEST_AMAX
        stored = select(zero, 1.0 if zero_scale is None else zero_scale, stored)
        divisor = select(zero, 1.0, divisor)
        if op.option("guard") == "none":
            divisor = select(amax.equals(0.0), np.nan, divisor)
    inverse = 1.0 / divisor
    if op.limits[1] >= 4:  # Otherwise the largest scales have a subnormal reciprocal.
        mark_normal(inverse)
    return stored, inverse


def _fp8_scale(op: ops.DynamicQuant, amax: Value, global_scale: Value | None) -> tuple[Value, Value]:
    """Returns the e4m3 scale, and the global scale divided by it.

    The scale is needed in f32 too, so an addition rounds it. The addend is the power of two whose last
    place is e4m3's step at that magnitude, which leaves the count of steps in the sum's low bits.
    """
    form, factor = E4M3.minifloat, global_scale or 1.0
    assert form is not None and form.nan is not None and E4M3.limits is not None
    wanted = amax * (1 / op.limits[1]) if global_scale is None else amax * global_scale * (1 / op.limits[1])
    magnitude, least = abs(wanted).minimum(E4M3.limits[1]), 128 - form.bias
    exponent = (magnitude.bitcast(integer(32)) >> _MANTISSA_BITS).maximum(least)
    addend = ((exponent + (_MANTISSA_BITS - form.mantissa)) << _MANTISSA_BITS).bitcast(f32())
    shifted = magnitude + addend
    code = ((exponent - least) << form.mantissa) + (shifted.bitcast(integer(32)) & 0xFF)
    byte = select(wanted.equals(wanted), code | ((wanted.bitcast(integer(32)) >> 24) & 0x80), form.nan)
    rounded = shifted - addend
    divisor = select(wanted < 0.0, -rounded, rounded)
    inverse = select(rounded.equals(0.0), 0.0, factor / divisor)
    return byte.apply(arith.trunci, integer(8)).bitcast(E4M3.type), inverse


def _mx_scale(op: ops.DynamicQuant, amax: Value) -> tuple[Value, Value]:
    """Returns the E8M0 scale and its reciprocal. Each rule is an exact integer add to the bits of amax."""
    top = int(np.float32(op.limits[1]).view(np.uint32))
    carries = {"round_up": _MANTISSA - (top & _MANTISSA), "even": 1 << (_MANTISSA_BITS - 2), "floor": 0}
    raised = amax.bitcast(integer(32)) + carries[op.option("scale_rule") or "round_up"]
    exponent = ((raised >> _MANTISSA_BITS) - ((top >> _MANTISSA_BITS) - 127)).minimum(254)
    zero = amax < ops.SMALLEST_AMAX
    finite, is_number = amax < np.inf, amax.equals(amax)
    byte = select(finite, select(zero, 0, exponent), select(is_number, 254, exponent | 255))
    inverse = ((254 - exponent) << _MANTISSA_BITS).bitcast(f32())
    otherwise = select(is_number, 0.0, amax) if _codes(op).has_nan else 0.0
    inverse = select(finite, select(zero, 0.0, inverse), otherwise)
    return byte.apply(arith.trunci, integer(8)).bitcast(E8M0.type), inverse


def _codes(op: ops.Quantization) -> Element:
    return Tensor.of(op.results[0]).element


def _saturate(op: ops.Quantization, scaled: Value) -> Value:
    low, high = op.limits
    return scaled.maximum(low).minimum(high) if _codes(op).has_nan else scaled.maxnum(low).minnum(high)


def _encode(op: ops.Quantization, scaled: Value) -> Value:
    codes = _codes(op)
    if codes.minifloat:
        rounded = scaled.to(codes.type)
        rounded.ir.owner.attributes[IN_RANGE] = ir.UnitAttr.get()
        return rounded
    if op.option("rounding") != "toward_zero":
        scaled = Value(math.roundeven(scaled.ir))
    return scaled.apply(arith.fptosi, codes.type)
