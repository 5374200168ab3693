"""Turns code on whole chunks into one thread's code: thread t takes the t-th vector of each chunk."""

from norm_mlir.dialect.bindings import arith, ir, vector
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import before, name_of, producer, replace, retype, walk
from norm_mlir.dialect.values import Value, either, index, select, when
from norm_mlir.passes.schedule_config import Schedule


def distribute(kernel: ir.OpView, schedule: Schedule, thread: Value) -> None:
    ops = walk(kernel)
    for op in ops:
        _check(op, schedule)

    def share(type_: ir.Type) -> ir.Type:
        if not isinstance(type_, ir.VectorType):
            return type_
        return ir.VectorType.get([schedule.vector_width], type_.element_type)

    retype(kernel, share)
    rules = _Rules(schedule, thread)
    for op in ops:
        if rule := _RULES.get(name_of(op)):
            with before(op):
                rule(rules, op)


def _check(op: ir.OpView, schedule: Schedule) -> None:
    name = name_of(op)
    if name.startswith("vector.") and name not in (*_RULES, "vector.broadcast", "vector.reduction"):
        raise IRError.at(op, f"cannot spread '{name}' over threads")
    for result in op.results:
        if isinstance(result.type, ir.VectorType) and result.type.shape != [schedule.chunk_length]:
            raise IRError.at(
                op, f"the schedule's chunks have {schedule.chunk_length} elements, unlike {result.type}"
            )


class _Rules:
    """Elementwise ops need only their new types. These are the ops that care which thread runs them."""

    def __init__(self, schedule: Schedule, thread: Value) -> None:
        self._schedule, self._thread = schedule, thread
        self._remaining: dict[ir.Value, Value] = {}
        """For each mask, how many elements of the row lie at or after the start of this thread's vector."""

    def _offset(self) -> Value:
        return self._thread * self._schedule.vector_width

    def constant(self, op: ir.OpView) -> None:
        if isinstance(op.result.type, ir.VectorType):
            if not op.value.is_splat:
                raise IRError.at(op, "cannot spread a constant with differing elements over threads")
            op.attributes["value"] = ir.DenseElementsAttr.get_splat(
                op.result.type, op.value.get_splat_value()
            )

    def mask(self, op: ir.OpView) -> None:
        count = Value(op.operands[0]) if op.operands else index(op.mask_dim_sizes[0])
        remaining = count - self._offset()
        if self._schedule.whole_vectors:
            mask = (remaining >= 1).broadcast(op.result.type).ir
        else:
            mask = vector.create_mask(op.result.type, [remaining.ir])
        self._remaining[mask] = remaining
        replace(op, [mask])

    def access(self, op: ir.OpView) -> None:
        op.operands[len(op.operands) - 1] = (Value(op.indices[0]) + self._offset()).ir

    def masked_load(self, op: ir.OpView) -> None:
        column, whole, type_ = Value(op.indices[0]) + self._offset(), self._is_whole(op), op.result.type

        def load(at: Value) -> ir.Value:
            return vector.load(type_, op.base, [at.ir], alignment=op.alignment)

        if self._schedule.whole_vectors:
            # Threads past the end read the row's first vector: unlike a branch, that keeps loads in flight.
            loaded = load(select(whole, column, 0))
            if producer(op.pass_thru, "ub.poison") is None:
                loaded = arith.select(op.mask, loaded, op.pass_thru)
        else:
            (loaded,) = either(whole, [type_], lambda: [load(column)], lambda: self._again(op, column))
        replace(op, [loaded])

    def masked_store(self, op: ir.OpView) -> None:
        column, whole = Value(op.indices[0]) + self._offset(), self._is_whole(op)

        def store() -> list[ir.Value]:
            vector.store(op.valueToStore, op.base, [column.ir], alignment=op.alignment)
            return []

        if self._schedule.whole_vectors:
            with when(whole):
                store()
        else:
            either(whole, [], store, lambda: self._again(op, column))
        op.operation.erase()

    def scalar_store(self, op: ir.OpView) -> None:
        with when(self._thread.equals(0)):
            op.operation.clone()
        op.operation.erase()

    def _is_whole(self, op: ir.OpView) -> Value:
        if op.mask not in self._remaining:
            raise IRError.at(op, "the mask must come from vector.create_mask")
        return self._remaining[op.mask] >= self._schedule.vector_width

    def _again(self, op: ir.OpView, column: Value) -> list[ir.Value]:
        """The masked access itself, which goes element by element and so serves only a row's last vector."""
        copy = op.operation.clone()
        copy.operands[1] = column.ir
        return list(copy.results)


_RULES = {
    "arith.constant": _Rules.constant,
    "vector.create_mask": _Rules.mask,
    "vector.constant_mask": _Rules.mask,
    "vector.load": _Rules.access,
    "vector.store": _Rules.access,
    "vector.maskedload": _Rules.masked_load,
    "vector.maskedstore": _Rules.masked_store,
    "memref.store": _Rules.scalar_store,
}
