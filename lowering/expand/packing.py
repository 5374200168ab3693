"""Packs words into narrower integers, and rounds to int8 without a conversion instruction."""

from collections.abc import Callable

from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.rewriting import pattern, producer
from norm_mlir.dialect.values import Value, element_of, fma, from_elements, integer

ROUNDER = 1.5 * 2**23
"""A constant that, added to an f32, rounds it to nearest even and leaves the integer in the low bits."""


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
