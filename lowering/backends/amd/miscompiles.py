"""Keeps LLVM 22's AMD back end from the folds that it is known to get wrong.

Most of these hide one value behind empty inline assembly, so that the faulty pattern cannot match.
`docs/amd-hazards.md` links each one to its report.
"""

from collections.abc import Sequence

from norm_mlir.dialect.bindings import arith, ir, llvm
from norm_mlir.dialect.rewriting import clone_with, name_of, pattern, producer, walk
from norm_mlir.dialect.values import Value, element_of, elementwise, from_elements, integer, number_of

_BOUNDS = ("arith.minnumf", "arith.maxnumf")


def avoid_miscompiles(module: ir.OpView) -> None:
    _keep_f16_roundings_apart(module)
    _split_odd_f16_conversions(module)
    selected = {number_of(arm) for op in walk(module, "arith.select") for arm in op.operands[1:]}
    _hide_compared_constants(module, selected - {None, 0})
    _hide_subtraction_from_zero(module)
    _keep_negation_out_of_medians(module)
    _hide_sign_bits(module)
    _hide_narrow_dividends(module)


@pattern("arith.truncf")
def _keep_f16_roundings_apart(op: ir.OpView) -> Value | None:
    """Stops LLVM folding a multiply and its rounding into `v_fma_mix`, whose addend of +0 loses a -0."""
    is_f16 = isinstance(element_of(op.result.type), ir.F16Type)
    return _hiding(op, [is_f16 and producer(op.operands[0], "arith.mulf")])


@pattern("arith.extf", "arith.truncf")
def _split_odd_f16_conversions(op: ir.OpView) -> Value | None:
    """Scalarises conversions of 5 to 7 f16 elements. LLVM aborts on folding them into a load or store."""
    source, element = Value(op.operands[0]), element_of(op.result.type)
    is_f16 = any(isinstance(each, ir.F16Type) for each in (source.element, element))
    if is_f16 and isinstance(source.type, ir.VectorType) and source.lanes in (5, 6, 7):
        return from_elements([each.to(element) for each in source.elements()])
    return None


@pattern("arith.cmpf")
def _hide_compared_constants(op: ir.OpView, selected: set[float | None]) -> Value | None:
    """Stops LLVM turning `x <> c ? y : c` into `x <> c ? y : x`, which is wrong if x is NaN."""
    return _hiding(op, [number_of(operand) in selected for operand in op.operands])


@pattern("arith.subf")
def _hide_subtraction_from_zero(op: ir.OpView) -> Value | None:
    """Stops LLVM taking `+0 - x` for a negation, which gives -0 where x is +0."""
    return _hiding(op, [number_of(op.lhs) == 0, False])


@pattern("arith.negf", "arith.subf", "arith.mulf", "arith.divf", "math.fma")
def _keep_negation_out_of_medians(op: ir.OpView) -> Value | None:
    """Stops LLVM moving a negation to the operands of `v_med3`, where a NaN gives the wrong bound."""
    bounds = [producer(operand, *_BOUNDS) for operand in op.operands]
    return _hiding(op, [each and any(producer(x, *_BOUNDS) for x in each.operands) for each in bounds])


@pattern("arith.shrsi", "arith.extsi")
def _hide_sign_bits(op: ir.OpView) -> Value | None:
    """Stops LLVM folding a signed shift or widening into `v_perm` or SDWA, which loses the sign bits."""
    operands, element, word = list(map(Value, op.operands)), element_of(op.result.type), integer(32)
    if not 1 < operands[0].element.width <= element.width <= 32:
        return None
    wide = [each if each.element == word else each.apply(arith.extsi, word) for each in operands]
    result = Value(arith.shrsi(wide[0].ir, wide[1].ir)) if name_of(op) == "arith.shrsi" else wide[0]
    hidden = elementwise(_opaque, result)
    return hidden if element == word else hidden.apply(arith.trunci, element)


@pattern("arith.divsi", "arith.divui", "arith.remsi", "arith.remui")
def _hide_narrow_dividends(op: ir.OpView) -> Value | None:
    """Stops LLVM dividing integers that it knows to have 24 bits as floats, which can be off by one.

    A program's own divisions are those whose divisor is guarded against zero. Row indices have 31 bits.
    """
    is_wide = str(element_of(op.result.type)) in ("i32", "i64")
    return _hiding(op, [is_wide and producer(op.rhs, "arith.select"), False])


def _hiding(op: ir.OpView, hidden: Sequence[object]) -> Value | None:
    """Returns a copy of `op` in which each operand that `hidden` marks is opaque, if it marks any."""
    if not any(hidden):
        return None
    operands = [elementwise(_opaque, Value(x)).ir if hide else x for x, hide in zip(op.operands, hidden)]
    return Value(clone_with(op, operands).result)


def _opaque(value: Value) -> Value:
    """Hides a value from LLVM with empty assembly. `llvm.arithmetic.fence` is fatal on a uniform value."""
    return Value(llvm.inline_asm(value.type, [value.ir], "", "=v,0"))
