"""Widens 8-bit codes to floats, which is exact."""

from collections.abc import Callable, Collection

from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.rewriting import pattern, producer
from norm_mlir.dialect.types import BF16, E5M2, E5M2_FNUZ, ELEMENTS, F16, F32, Element
from norm_mlir.dialect.values import Value, element_of, f32, from_elements, integer
from norm_mlir.lowering.expand.bf16 import high_halves
from norm_mlir.lowering.expand.packing import packs

Widen = Callable[[Value, Element], list[Value]]
"""A chip's own conversion of the four codes in one 32-bit word, to f16 or f32."""


@pattern("arith.extf")
def lower_widenings(op: ir.OpView, native_codes: Collection[Element], native: Widen | None) -> Value | None:
    codes, cast = (
        ELEMENTS.get(str(element_of(op.operands[0].type))),
        producer(op.operands[0], "arith.bitcast"),
    )
    if codes is None or not codes.has_nan or cast is None:
        return None
    bits, element = Value(cast.operands[0]), element_of(op.result.type)
    if native and codes in native_codes and packs(bits, 4):
        words = bits.as_lanes(bits.lanes // 4).elements()
        values = from_elements([value for word in words for value in native(word, codes)])
    else:
        values = _decode(bits, codes)
    if values.element == element:
        return values
    if element != BF16.type:
        return values.to(f32()).to(element)
    return high_halves(values.to(f32()).bitcast(integer(32))).bitcast(element)  # No code needs rounding.


@pattern("arith.sitofp")
def widen_int8(op: ir.OpView) -> Value | None:
    """Converts int8 to bf16 by way of f32, whose high half holds it."""
    if element_of(op.result.type) != BF16.type:
        return None
    return high_halves(Value(op.operands[0]).apply(arith.sitofp, f32()).bitcast(integer(32))).bitcast(
        BF16.type
    )


def _decode(bits: Value, codes: Element) -> Value:
    """Moves a code's fields into those of a wider float, whose subnormals then stand for the format's own.

    It compares nothing, since a tile's worth of lane masks would not fit an AMD chip's scalar registers.
    """
    assert codes.minifloat is not None
    form = codes.minifloat
    # An f16 is the quickest to widen, but would read the largest e5m2fnuz codes as its infinity.
    carrier, width, fraction, bias = (F32, 32, 23, 127) if codes is E5M2_FNUZ else (F16, 16, 10, 15)
    words = bits.apply(arith.extui, integer(width))
    moved = (words & 0x80) << (width - 8) | (words & 0x7F) << (fraction - form.mantissa)
    if codes is E5M2:
        return moved.bitcast(carrier.type)
    distance = (words & 0x7F if form.signed_zero else words) ^ (form.nan or 0)
    ones_if_nan = (distance - 1) >> 8
    return (moved | ones_if_nan << 7).bitcast(carrier.type).to(f32()) * 2.0 ** (bias - form.bias)
