"""Emulates bf16 in integer arithmetic, for chips that have no instruction to round to it."""

from collections.abc import Callable

from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.elementwise import scalar_of
from norm_mlir.dialect.rewriting import before, name_of, pattern, producer, replace, retype, users, walk
from norm_mlir.dialect.values import (
    Value,
    constant,
    element_of,
    f32,
    integer,
    number_of,
    select,
    with_element,
)

SHORT_NAN = "norm.short_nan"
"""On `arith.truncf`: the operand comes from bf16 inputs alone, so a NaN's low 16 bits are zero."""
HIGH_HALF = -0x10000
"""The bits of an f32 that a bf16 has."""
_BELOW_HALF = 0x7FFF


def high_halves(words: Value) -> Value:
    return (words >> 16).apply(arith.trunci, integer(16))


def high_halves_of(halves: ir.Value) -> ir.Value | None:
    """Returns the words from which `high_halves` made `halves`, or None if it did not make them."""
    cut = producer(halves, "arith.trunci")
    shift = None if cut is None else producer(cut.operands[0], "arith.shrui")
    return shift.lhs if shift and _shifts_by_half(shift) and element_of(halves.type) == integer(16) else None


def unrounded_of(words: ir.Value) -> ir.Value | None:
    """Returns the f32 bits that `emulate_bf16` rounded to make `words`, if it needed no test for a NaN."""
    biased = producer(words, "arith.addi")
    nudged = producer(biased.lhs, "arith.addi") if biased and number_of(biased.rhs) == _BELOW_HALF else None
    parity = producer(nudged.rhs, "arith.andi") if nudged else None
    shift = producer(parity.lhs, "arith.shrui") if parity and number_of(parity.rhs) == 1 else None
    return shift.lhs if nudged and shift and _shifts_by_half(shift) and shift.lhs == nudged.lhs else None


def round_halves(high: Value, low: Value) -> Value:
    """Rounds f32 numbers to bf16, given the i16 halves of their bits. Any NaN must have a low half of zero.

    The top bit of the low half says whether to round up. Taking 1 from it first, where the high half is even
    and without going below zero, clears that bit for a tie alone.
    """
    is_even = (high ^ -1) & 1
    return high + ((low.maximum(is_even) - is_even) >> 15)


def widening_of(op: ir.OpView) -> ir.Value | None:
    """Returns the i32 result if `op` and a shift only move an i16 into the high half of a word."""
    if name_of(op) != "arith.extui" or element_of(op.operands[0].type) != integer(16):
        return None
    shift, *others = users(op.result) or [op]
    return shift.result if not others and name_of(shift) == "arith.shli" and _shifts_by_half(shift) else None


def _shifts_by_half(shift: ir.OpView) -> bool:
    return number_of(shift.rhs) == 16 and element_of(shift.result.type) == integer(32)


def emulate_bf16(root: ir.OpView, narrow: Callable[[Value], Value] = high_halves) -> None:
    """Turns every bf16 into an i16. LLVM's own emulation is slower, and on x86 calls a library."""
    bf16 = ir.BF16Type.get()
    _round_constants(root)
    widenings = [op for op in walk(root, "arith.extf") if element_of(op.operands[0].type) == bf16]
    roundings = [op for op in walk(root, "arith.truncf") if element_of(op.result.type) == bf16]
    products = [op for op in walk(root, "amdgpu.mfma", "amdgpu.wmma") if Value(op.sourceA).element == bf16]
    retype(root, lambda type_: with_element(type_, integer(16)) if element_of(type_) == bf16 else type_)
    for op in products:  # A matrix instruction takes its format from its operands' type.
        with before(op):
            op.operands[0], op.operands[1] = (
                Value(each).bitcast(bf16).ir for each in (op.sourceA, op.sourceB)
            )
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
                words[source] & HIGH_HALF
                if source in words
                else Value(source).apply(arith.extui, integer(32)) << 16
            )
            wide = bits.bitcast(f32())
        replace(op, [wide.ir])


@pattern("arith.constant")
def _round_constants(op: ir.OpView) -> Value | None:
    if not isinstance(element := element_of(op.result.type), ir.BF16Type):
        return None
    return constant(scalar_of(op).value, with_element(op.result.type, f32())).to(element)


def _round_to_high_half(value: Value, short_nan: bool) -> Value:
    bits = value.bitcast(integer(32))
    rounded = bits + ((bits >> 16) & 1) + _BELOW_HALF
    # The carry out of a long NaN's low half would turn it into a zero or an infinity.
    return rounded if short_nan else select(value.equals(value), rounded, 0x7FC00000)
