"""Exact conversions in integer arithmetic, for what a chip lacks or does slowly."""

from collections.abc import Callable

from norm_mlir.dialect.bindings import arith, ir, vector
from norm_mlir.dialect.elementwise import scalar_of
from norm_mlir.dialect.rewriting import before, producer, replace, retype, walk
from norm_mlir.dialect.values import (
    Value,
    constant,
    element_of,
    f32,
    fma,
    from_elements,
    integer,
    select,
    with_element,
)

SHORT_NAN = "norm.short_nan"
"""On `arith.truncf`: the operand comes from bf16 inputs alone, so a NaN's low 16 bits are zero."""

ROUNDER = 1.5 * 2**23
"""Adding this rounds to a whole number, to nearest even, and leaves that number in the low bits."""


def packs(words: Value, count: int) -> bool:
    """Whether `words` is a vector whose elements make whole groups of `count`."""
    return isinstance(words.type, ir.VectorType) and words.lanes % count == 0


def in_pairs(words: list[Value], combine: Callable[[Value, Value], Value]) -> list[Value]:
    return list(map(combine, words[::2], words[1::2]))


def reinterpret(words: list[Value], lanes: int) -> Value:
    """The bits of `words`, as a vector of `lanes` integers."""
    type_ = ir.VectorType.get([lanes], integer(words[0].type.width * len(words) // lanes))
    return Value(vector.bitcast(type_, from_elements(words).ir))


def low_bytes(words: Value) -> Value:
    return words.apply(arith.trunci, integer(8))


def lower_int8(root: ir.OpView, narrow: Callable[[Value], Value] = low_bytes) -> None:
    """Replaces a multiply, a rounding and a conversion, which is slow on GPUs, with one fma."""
    for op in walk(root, "arith.fptosi"):
        rounding = producer(op.operands[0], "math.roundeven")
        if rounding is None or element_of(op.result.type) != integer(8):
            continue
        with before(op):
            if (product := producer(rounding.operands[0], "arith.mulf")) is not None:
                shifted = fma(Value(product.lhs), Value(product.rhs), ROUNDER)
            else:
                shifted = Value(rounding.operands[0]) + ROUNDER
            codes = narrow(shifted.bitcast(integer(32)))
        replace(op, [codes.ir])


def high_halves(words: Value) -> Value:
    return (words >> 16).apply(arith.trunci, integer(16))


def emulate_bf16(root: ir.OpView, narrow: Callable[[Value], Value] = high_halves) -> None:
    """Turns every bf16 into an i16. LLVM's own emulation is slower, and on x86 calls a library."""
    bf16 = ir.BF16Type.get()
    for op in walk(root, "arith.constant"):
        if element_of(op.result.type) == bf16:
            with before(op):
                rounded = constant(scalar_of(op).value, with_element(op.result.type, f32())).to(bf16)
            replace(op, [rounded.ir])
    widenings = [op for op in walk(root, "arith.extf") if element_of(op.operands[0].type) == bf16]
    roundings = [op for op in walk(root, "arith.truncf") if element_of(op.result.type) == bf16]
    retype(root, lambda type_: with_element(type_, integer(16)) if element_of(type_) == bf16 else type_)
    words: dict[ir.Value, Value] = {}
    for op in roundings:
        with before(op):
            rounded = _round_to_high_half(Value(op.operands[0]), SHORT_NAN in op.attributes)
            halves = narrow(rounded)
        words[halves.ir] = rounded
        replace(op, [halves.ir])
    for op in widenings:
        with before(op):
            source = op.operands[0]
            bits = (
                words[source] & -0x10000
                if source in words
                else Value(source).apply(arith.extui, integer(32)) << 16
            )
            wide = bits.bitcast(f32())
        replace(op, [wide.ir])


def _round_to_high_half(value: Value, short_nan: bool) -> Value:
    bits = value.bitcast(integer(32))
    rounded = bits + ((bits >> 16) & 1) + 0x7FFF
    # The carry out of a long NaN's low half would turn it into a zero or an infinity.
    return rounded if short_nan else select(value.equals(value), rounded, 0x7FC00000)
