"""Keeps LLVM 22's AMD back end from the folds that it is known to get wrong.

Most of these hide one value behind empty inline assembly, so that the faulty pattern cannot match.
`docs/amd-hazards.md` links each one to its report.
"""

from norm_mlir.dialect.bindings import arith, ir, llvm
from norm_mlir.dialect.rewriting import before, name_of, producer, replace, users, walk
from norm_mlir.dialect.values import Value, element_of, elementwise, from_elements, integer, number_of


def avoid_miscompiles(module: ir.OpView) -> None:
    _keep_f16_roundings_apart(module)
    _split_odd_f16_conversions(module)
    _hide_compared_constants(module)
    _hide_subtraction_from_zero(module)
    _keep_negation_out_of_medians(module)
    _hide_sign_bits(module)
    _hide_narrow_dividends(module)


def _keep_f16_roundings_apart(module: ir.OpView) -> None:
    """LLVM would fold a multiply and its rounding into `v_fma_mix` with an addend of +0, and so lose a -0."""
    for op in walk(module, "arith.truncf"):
        if isinstance(element_of(op.result.type), ir.F16Type) and producer(op.operands[0], "arith.mulf"):
            _hide_operand(op, 0)


def _split_odd_f16_conversions(module: ir.OpView) -> None:
    """LLVM folds a conversion into its load or store, and aborts if that is of 5, 6 or 7 f16 elements."""
    for op in walk(module, "arith.extf", "arith.truncf"):
        source, element = Value(op.operands[0]), element_of(op.result.type)
        is_f16 = any(isinstance(each, ir.F16Type) for each in (source.element, element))
        if is_f16 and isinstance(source.type, ir.VectorType) and source.lanes in (5, 6, 7):
            with before(op):
                converted = from_elements([each.to(element) for each in source.elements()])
            replace(op, [converted.ir])


def _hide_compared_constants(module: ir.OpView) -> None:
    """LLVM turns `x <> c ? y : c` into `x <> c ? y : x`, which is wrong if x is NaN."""
    selected = {number_of(arm) for op in walk(module, "arith.select") for arm in op.operands[1:]}
    for op in walk(module, "arith.cmpf"):
        for position, operand in enumerate(op.operands):
            if (number := number_of(operand)) and number in selected:
                _hide_operand(op, position)


def _hide_subtraction_from_zero(module: ir.OpView) -> None:
    """LLVM takes `+0 - x` for a negation, which gives -0 where x is +0."""
    for op in walk(module, "arith.subf"):
        if number_of(op.lhs) == 0:
            _hide_operand(op, 0)


def _keep_negation_out_of_medians(module: ir.OpView) -> None:
    """LLVM negates the operands of a `v_med3` in place of its result, so a NaN gives the wrong bound."""
    for op in walk(module, "arith.negf", "arith.subf", "arith.mulf", "arith.divf", "math.fma"):
        for position, operand in enumerate(op.operands):
            bound = producer(operand, "arith.minnumf", "arith.maxnumf")
            if bound and any(producer(each, "arith.minnumf", "arith.maxnumf") for each in bound.operands):
                _hide_operand(op, position)


def _hide_sign_bits(module: ir.OpView) -> None:
    """LLVM loses the copies of a sign bit when it folds a shift or a widening into `v_perm` or SDWA."""
    word = integer(32)
    for op in walk(module, "arith.shrsi", "arith.extsi"):
        operands, element = list(map(Value, op.operands)), element_of(op.result.type)
        if not 1 < operands[0].element.width <= 32 or element.width > 32 or not users(op.result):
            continue
        with before(op):
            wide = [each if each.element == word else each.apply(arith.extsi, word) for each in operands]
            result = Value(arith.shrsi(wide[0].ir, wide[1].ir)) if name_of(op) == "arith.shrsi" else wide[0]
            hidden = elementwise(_opaque, result)
            narrowed = hidden if element == word else hidden.apply(arith.trunci, element)
        replace(op, [narrowed.ir])


def _hide_narrow_dividends(module: ir.OpView) -> None:
    """LLVM divides integers that it knows to have 24 bits as floats, and can then be off by one.

    A program's own divisions are those whose divisor is guarded against zero. Row indices have 31 bits.
    """
    for op in walk(module, "arith.divsi", "arith.divui", "arith.remsi", "arith.remui"):
        if str(element_of(op.result.type)) in ("i32", "i64") and producer(op.rhs, "arith.select"):
            _hide_operand(op, 0)


def _hide_operand(op: ir.OpView, position: int) -> None:
    with before(op):
        op.operands[position] = elementwise(_opaque, Value(op.operands[position])).ir


def _opaque(value: Value) -> Value:
    """Costs no instruction. `llvm.arithmetic.fence` would do, but is fatal on a uniform value."""
    return Value(llvm.inline_asm(value.type, [value.ir], "", "=v,0"))
