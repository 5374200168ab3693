"""Keeps a CPU vector's even columns in its first half, and its odd ones in its second.

Two bf16 share a 32-bit word, so a shift widens the even one and a mask the odd one, and neither leaves its
lane. In column order each would take a shuffle as well, and two to be stored. Elementwise ops do not care
about the order, and all others get it back, so no result changes.
"""

from norm_mlir.dialect.bindings import arith, ir, vector
from norm_mlir.dialect.rewriting import before, name_of, producer, users, walk
from norm_mlir.dialect.values import Value, integer
from norm_mlir.lowering.expand.bf16 import HIGH_HALF, high_halves_of, round_halves, unrounded_of, widening_of
from norm_mlir.passes.targets import Target


def gains(kernel: ir.OpView) -> bool:
    """Returns whether splitting pays: the kernel moves mostly bf16, and has no groups or gathers."""
    accessed = [op.result.type for op in walk(kernel, "vector.load")]
    accessed += [op.valueToStore.type for op in walk(kernel, "vector.store")]
    floats = [type_.element_type for type_ in accessed if isinstance(type_.element_type, ir.FloatType)]
    mostly_bf16 = 3 * floats.count(ir.BF16Type.get()) >= 2 * len(floats) > 0
    return mostly_bf16 and not walk(kernel, "vector.multi_reduction", "vector.gather")


def rounds_halves(target: Target) -> bool:
    """Returns whether to round to bf16 in 16-bit lanes, which takes 8 instructions for a register and not 10.

    AVX-512 has no cheap blend of 16-bit lanes, and LLVM uses permutations that cost what is saved.
    """
    return target.wave < 16


def split_lanes(kernel: ir.OpView, lanes: int, target: Target) -> None:
    """Reorders the vectors of `lanes` elements, an even number. Needs bf16 to have become integers."""

    def is_whole(value: ir.Value) -> bool:
        return isinstance(value.type, ir.VectorType) and value.type.shape == [lanes]

    ordered = [op for op in walk(kernel) if not _is_orderless(op)]
    sources = dict.fromkeys(result for op in ordered for result in op.results if is_whole(result))
    for source in sources:
        for reader in filter(_is_orderless, users(source)):
            with before(reader):
                _split_for(reader, Value(source))
    for op in ordered:
        for position, operand in enumerate(op.operands):
            if is_whole(operand) and operand not in sources:
                with before(op):
                    op.operands[position] = _joined(Value(operand), target).ir


def _is_orderless(op: ir.OpView) -> bool:
    """Returns whether `op` ignores the order of lanes. Constants do, since all of ours are splats."""
    return name_of(op).startswith(("arith.", "math.", "scf.", "ub.poison", "vector.broadcast"))


def _split_for(reader: ir.OpView, source: Value) -> None:
    lanes = source.lanes
    if (widened := widening_of(reader)) is not None:
        words = source.as_lanes(lanes // 2)
        both = vector.shuffle((words << 16).ir, (words & HIGH_HALF).ir, list(range(lanes)))
        widened.replace_all_uses_with(both)
        return
    split = source.pick([*range(0, lanes, 2), *range(1, lanes, 2)])
    for position, operand in enumerate(reader.operands):
        if operand == source.ir:
            reader.operands[position] = split.ir


def _joined(split: Value, target: Target) -> Value:
    """Puts a split vector back in column order, redoing a narrowing cast on even and odd words together."""
    lanes, half = split.lanes, split.lanes // 2

    def parts(words: ir.Value) -> tuple[Value, Value]:
        return Value(words).pick(range(half)), Value(words).pick(range(half, lanes))

    if (words := high_halves_of(split.ir)) is not None:
        # If another op reads the rounded words, they are computed anyway.
        bits = unrounded_of(words) if rounds_halves(target) and len(users(words)) == 1 else None
        even, odd = parts(words if bits is None else bits)
        high = (even >> 16 | odd & HIGH_HALF).as_lanes(lanes)
        return high if bits is None else round_halves(high, (even & 0xFFFF | odd << 16).as_lanes(lanes))
    cut = producer(split.ir, "arith.trunci")
    if cut is not None and (Value(cut.operands[0]).element.width, split.element.width) == (32, 8):
        even, odd = parts(cut.operands[0])
        return (even & 0xFF | odd << 8).apply(arith.trunci, integer(16)).as_lanes(lanes)
    return split.pick([column // 2 + column % 2 * half for column in range(lanes)])
