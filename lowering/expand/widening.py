"""Widens fp8 codes to floats, which is exact."""

from collections.abc import Callable, Collection

from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.rewriting import pattern, producer
from norm_mlir.dialect.types import BF16, E5M2, ELEMENTS, Element
from norm_mlir.dialect.values import Value, element_of, f32, from_elements, integer, select
from norm_mlir.lowering.expand.bf16 import SHORT_NAN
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
    rounded = values.to(f32()).to(element)
    if element == BF16.type and not native:
        rounded.ir.owner.attributes[SHORT_NAN] = ir.UnitAttr.get()
    return rounded


def _decode(bits: Value, codes: Element) -> Value:
    """Moves a code's fields into those of an f16, whose subnormals then stand for the format's own."""
    assert codes.minifloat is not None
    form, halves = codes.minifloat, bits.apply(arith.extui, integer(16))
    moved = (halves & 0x80) << 8 | (halves & 0x7F) << (10 - form.mantissa)
    if codes is E5M2:
        return moved.bitcast(ir.F16Type.get())
    # Halving by the exponent field keeps the largest e5m2fnuz codes from reading as f16's infinity.
    is_top = (halves & 0x7C).equals(0x7C) if form.mantissa == 2 else None
    value = (
        (moved if is_top is None else select(is_top, moved - 0x400, moved))
        .bitcast(ir.F16Type.get())
        .to(f32())
    )
    factor = 2.0 ** (15 - form.bias)
    value *= factor if is_top is None else select(is_top, 2 * factor, factor)
    is_nan = (halves & 0x7F if form.signed_zero else halves).equals(form.nan or 0)
    return select(is_nan, float("nan"), value)
