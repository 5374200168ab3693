"""Rounds f32 to int8, fp8 and fp4 codes and packs them. fp8 and fp4 saturate, and keep a NaN."""

from collections.abc import Callable, Collection

from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.rewriting import pattern, producer
from norm_mlir.dialect.types import ELEMENTS, Element, Minifloat
from norm_mlir.dialect.values import Value, constant, element_of, f32, fma, from_elements, integer, select
from norm_mlir.passes.row_ops import IN_RANGE

ROUNDER = 1.5 * 2**23
"""A constant that, added to an f32, rounds it to nearest even and leaves the integer in the low bits."""
Convert = Callable[[list[Value], Element], Value]
"""A chip's own conversion, of as many f32 values as fill one 32-bit word."""

_MANTISSA_BITS = 23


def packs(words: Value, count: int) -> bool:
    """Returns whether `words` is a vector whose elements make whole groups of `count`."""
    return isinstance(words.type, ir.VectorType) and words.lanes % count == 0


def in_pairs(words: list[Value], combine: Callable[[Value, Value], Value]) -> list[Value]:
    return list(map(combine, words[::2], words[1::2]))


def reinterpret(words: list[Value], lanes: int) -> Value:
    """Returns the bits of `words`, as a vector of `lanes` integers."""
    return from_elements(words).as_lanes(lanes)


def low_bytes(words: Value) -> Value:
    return words.apply(arith.trunci, integer(8))


@pattern("arith.fptosi")
def lower_int8(op: ir.OpView, narrow: Callable[[Value], Value]) -> Value | None:
    """Replaces a multiply, a rounding and a conversion, which is slow on GPUs, with one fma."""
    rounding = producer(op.operands[0], "math.roundeven")
    if rounding is None or element_of(op.result.type) != integer(8):
        return None
    if (product := producer(rounding.operands[0], "arith.mulf")) is not None:
        shifted = fma(Value(product.lhs), Value(product.rhs), ROUNDER)
    else:
        shifted = Value(rounding.operands[0]) + ROUNDER
    return narrow(shifted.bitcast(integer(32)))


@pattern("arith.bitcast", "vector.bitcast")
def lower_minifloats(
    op: ir.OpView, narrow: Callable[[Value], Value], native_codes: Collection[Element], native: Convert | None
) -> Value | None:
    """Replaces each rounding, and the cast of its result to bytes. `narrow` keeps each word's low byte."""
    rounding = producer(op.operands[0], "arith.truncf")
    codes = ELEMENTS.get(str(element_of(op.operands[0].type)))
    if rounding is None or codes is None or codes.minifloat is None:
        return None
    values = Value(rounding.operands[0])
    if codes.limits and IN_RANGE not in rounding.attributes:
        values = values.maximum(codes.limits[0]).minimum(codes.limits[1])
    if native is not None and codes in native_codes:
        return _in_hardware(values, codes, native)
    words = _encode(values, codes.minifloat)
    return narrow(_in_pairs(words) if codes.per_byte > 1 else words)


def _in_hardware(values: Value, codes: Element, convert: Convert) -> Value:
    elements, per_word = values.elements(), 4 * codes.per_byte
    elements += [constant(0, f32())] * (-len(elements) % per_word)
    words = [
        convert(elements[start : start + per_word], codes) for start in range(0, len(elements), per_word)
    ]
    return reinterpret(words, 4 * len(words)).pick(range(values.lanes // codes.per_byte))


def _encode(values: Value, form: Minifloat) -> Value:
    """Returns words whose low bits are the codes, rounded to nearest even.

    Adding a power of two whose last place is the format's own step at that magnitude makes the adder round,
    subnormals included, and leaves the count of steps in the low bits. The addend's own low bits already hold
    the codes of the binades below.
    """
    bits, least_exponent = values.bitcast(integer(32)), 128 - form.bias
    exponent = ((bits >> _MANTISSA_BITS) & 0xFF).maximum(least_exponent)
    offset = ((_MANTISSA_BITS - form.mantissa) << _MANTISSA_BITS) - (least_exponent << form.mantissa)
    addend = exponent * ((1 << _MANTISSA_BITS) + (1 << form.mantissa)) + offset
    magnitude = (abs(values) + addend.bitcast(f32())).bitcast(integer(32))
    sign_bit = 1 << (form.bits - 1)
    signed = magnitude | ((bits >> (32 - form.bits)) & sign_bit)
    code = signed if form.signed_zero else select((magnitude & (sign_bit - 1)).equals(0), 0, signed)
    return code if form.nan is None else select(values.equals(values), code, form.nan)


def _in_pairs(nibbles: Value) -> Value:
    return (nibbles.pick(range(0, nibbles.lanes, 2)) & 15) | (nibbles.pick(range(1, nibbles.lanes, 2)) << 4)
