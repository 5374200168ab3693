"""Turns code on whole chunks into one thread's code: thread t takes the t-th part of each vector.

A vector with fewer elements than there are threads holds a value for each group of columns, and all the
threads of a group keep a copy of it.
"""

from norm_mlir.dialect.bindings import arith, ir, memref, vector
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import before, name_of, producer, replace, retype, walk
from norm_mlir.dialect.values import Value, either, from_elements, index, select, when
from norm_mlir.lowering.rows.memory import RUN, STREAMS, WINDOW
from norm_mlir.lowering.rows.prefetch import line_of
from norm_mlir.lowering.threads.reduce import in_group
from norm_mlir.passes.schedule.record import Schedule
from norm_mlir.passes.targets import find_target

UNIFORM = "norm.uniform"
"""On an elementwise op: within each thread's part, all the elements of its result are equal."""

_ELEMENTWISE = ("vector.broadcast", "vector.bitcast", "vector.reduction")


def distribute(kernel: ir.OpView, schedule: Schedule, thread: Value) -> None:
    ops = walk(kernel)
    for op in ops:
        _check(op, schedule)
    rules = _Rules(schedule, thread, {result: result.type for op in ops for result in op.results})
    retype(kernel, rules.share)
    for op in ops:
        if rule := _Rules.uniform if UNIFORM in op.attributes else _RULES.get(name_of(op)):
            with before(op):
                rule(rules, op)
    for op in reversed(walk(kernel, "vector.shape_cast", "vector.broadcast")):
        if op.result.type.rank > 1:  # What fed the ops on groups, which are gone.
            op.operation.erase()


def _check(op: ir.OpView, schedule: Schedule) -> None:
    name = name_of(op)
    if name.startswith("vector.") and name not in (*_RULES, *_ELEMENTWISE):
        raise IRError.at(op, f"cannot spread '{name}' over threads")
    for result in op.results:
        if isinstance(result.type, ir.VectorType):
            count, threads = result.type.shape[0], schedule.threads_per_row
            reshapes = result.type.rank == 1 or name in ("vector.shape_cast", "vector.broadcast")
            if schedule.chunk_length % count or (count % threads and threads % count) or not reshapes:
                raise IRError.at(op, f"cannot spread {result.type} over {threads} threads")


class _Rules:
    """The rewrites of ops that depend on which thread runs them. Elementwise ops only get new types."""

    def __init__(self, schedule: Schedule, thread: Value, whole: dict[ir.Value, ir.Type]) -> None:
        self._schedule, self._thread = schedule, thread
        self._whole = whole
        """Each value's type before it was spread."""
        self._remaining: dict[ir.Value, Value] = {}
        """For each mask, how many of its true elements lie at or after the start of this thread's part."""

    def share(self, type_: ir.Type) -> ir.Type:
        if not isinstance(type_, ir.VectorType) or type_.rank > 1:
            return type_
        return ir.VectorType.get(
            [max(type_.shape[0] // self._schedule.threads_per_row, 1)], type_.element_type
        )

    def _threads_sharing(self, value: ir.Value) -> int:
        return max(self._schedule.threads_per_row // self._whole[value].shape[0], 1)

    def _start(self, value: ir.Value) -> Value:
        """Returns the index in the whole vector of this thread's first element."""
        sharing = self._threads_sharing(value)
        return self._thread // sharing if sharing > 1 else self._thread * Value(value).lanes

    def _replace(self, op: ir.OpView, value: ir.Value) -> None:
        self._whole[value] = self._whole.pop(op.result)
        replace(op, [value])

    def constant(self, op: ir.OpView) -> None:
        if isinstance(op.result.type, ir.VectorType):
            if not op.value.is_splat:
                raise IRError.at(op, "cannot spread a constant with differing elements over threads")
            op.attributes["value"] = ir.DenseElementsAttr.get_splat(
                op.result.type, op.value.get_splat_value()
            )

    def uniform(self, op: ir.OpView) -> None:
        first = Value(op.operation.clone().result).elements()[0]
        self._replace(op, first.broadcast(op.result.type).ir)

    def step(self, op: ir.OpView) -> None:
        start = self._start(op.result)
        self._replace(op, from_elements([start + lane for lane in range(Value(op.result).lanes)]).ir)

    def mask(self, op: ir.OpView) -> None:
        count = Value(op.operands[0]) if op.operands else index(op.mask_dim_sizes[0])
        remaining = count - self._start(op.result)
        if self._schedule.whole_vectors:
            mask = (remaining >= 1).broadcast(op.result.type).ir
        else:
            mask = vector.create_mask(op.result.type, [remaining.ir])
        self._remaining[mask] = remaining
        self._replace(op, mask)

    def access(self, op: ir.OpView) -> None:
        data = op.result if op.results else op.valueToStore
        if STREAMS in op.attributes:
            op.nontemporal = ir.BoolAttr.get(True)
        op.operands[len(op.operands) - 1] = (Value(op.indices[0]) + self._start(data)).ir

    def masked_load(self, op: ir.OpView) -> None:
        column = Value(op.indices[0]) + self._start(op.result)
        whole, type_ = self._is_whole(op), op.result.type

        def load(at: Value) -> ir.Value:
            return vector.load(type_, op.base, [at.ir], **_access_options(op))

        if self._schedule.whole_vectors:
            # Threads past the end read the row's first vector: unlike a branch, that keeps loads in flight.
            loaded = self._filled(op, load(select(whole, column, 0)))
        else:
            (loaded,) = either(whole, [type_], lambda: [load(column)], lambda: self._again(op, column))
        self._replace(op, loaded)

    def masked_store(self, op: ir.OpView) -> None:
        column, whole = Value(op.indices[0]) + self._start(op.valueToStore), self._is_whole(op)

        def store() -> list[ir.Value]:
            vector.store(op.valueToStore, op.base, [column.ir], **_access_options(op))
            return []

        if self._schedule.whole_vectors:
            with when(whole):
                store()
        else:
            either(whole, [], store, lambda: self._again(op, column))
        op.operation.erase()

    def gather(self, op: ir.OpView) -> None:
        places = (select(Value(op.mask), Value(op.indices), 0) + Value(op.offsets[0])).elements()
        if WINDOW in op.attributes and self._schedule.whole_vectors:
            shuffle, alignment = (op.attributes[WINDOW][field] for field in ("shuffle", "alignment"))
            if (size := max(shuffle) + 1) > len(places):  # An aligned pair of vectors.
                size = 2 * len(places)
                start = places[0] // size * size
            else:
                start = places[list(shuffle).index(0)]
            type_ = ir.VectorType.get([size], op.result.type.element_type)
            loaded = Value(vector.load(type_, op.base, [start.ir], alignment=alignment)).pick(shuffle)
        else:
            loaded = from_elements([Value(memref.load(op.base, [place.ir])) for place in places])
        self._replace(op, self._filled(op, loaded.ir))

    def scatter(self, op: ir.OpView) -> None:
        if RUN in op.attributes:
            return self._store_runs(op)
        leads = (self._thread % self._threads_sharing(op.valueToStore)).equals(0)
        parts = (Value(value).elements() for value in (op.mask, op.indices, op.valueToStore))
        for wanted, place, value in zip(*parts):
            with when(leads & wanted):
                memref.store(value.ir, op.base, [(place + Value(op.offsets[0])).ir])
        op.operation.erase()

    def _store_runs(self, op: ir.OpView) -> None:
        length, alignment = op.attributes[RUN]["length"].value, op.attributes[RUN]["alignment"]
        data, places = Value(op.valueToStore), Value(op.indices).elements()
        # A row holds whole runs, so a run's first column decides for all of it.
        for start, wanted in list(enumerate(Value(op.mask).elements()))[::length]:
            with when(wanted):
                run, at = data.pick(range(start, start + length)), places[start] + Value(op.offsets[0])
                vector.store(run.ir, op.base, [at.ir], alignment=alignment).attributes[RUN] = (
                    ir.UnitAttr.get()
                )
        op.operation.erase()

    def scalar_store(self, op: ir.OpView) -> None:
        with when(self._thread.equals(0)):
            op.operation.clone()
        op.operation.erase()

    def prefetch(self, op: ir.OpView) -> None:
        if not (target := find_target(self._schedule.target)).is_gpu:
            return
        line = line_of(op.memref, target)
        column = Value(op.indices[0]) + self._thread * line
        last = Value(memref.dim(op.memref, index(0).ir)) - 1
        with when(column < last + line):  # A row that starts inside a line may end in one more.
            op.operation.clone().operands[1] = column.minimum(last).ir
        op.operation.erase()

    def reduce_groups(self, op: ir.OpView) -> None:
        cast = producer(op.source, "vector.shape_cast")
        if cast is None or list(op.reduction_dims) != [1] or cast.source.type.rank != 1:
            raise IRError.at(op, "can spread only a reduction of the groups in a chunk")
        values, groups = Value(cast.source), Value(op.result).lanes
        size, threads = values.lanes // groups, self._threads_sharing(op.result)
        parts = [values.pick(range(start, start + size)) for start in range(0, values.lanes, size)]
        self._replace(op, from_elements([in_group(op, part, threads) for part in parts]).ir)

    def spread_groups(self, op: ir.OpView) -> None:
        if op.result.type.rank > 1:
            return
        repeat = producer(op.source, "vector.broadcast")
        if repeat is None or (cast := producer(repeat.source, "vector.shape_cast")) is None:
            raise IRError.at(op, "can spread only a reshape that repeats each group's value")
        groups, lanes = Value(cast.source), Value(op.result).lanes
        self._replace(op, groups.pick([lane * groups.lanes // lanes for lane in range(lanes)]).ir)

    def _is_whole(self, op: ir.OpView) -> Value:
        if op.mask not in self._remaining:
            raise IRError.at(op, "the mask must come from vector.create_mask")
        return self._remaining[op.mask] >= Value(op.mask).lanes

    def _filled(self, op: ir.OpView, loaded: ir.Value) -> ir.Value:
        is_poison = producer(op.pass_thru, "ub.poison") is not None
        return loaded if is_poison else arith.select(op.mask, loaded, op.pass_thru)

    def _again(self, op: ir.OpView, column: Value) -> list[ir.Value]:
        """Clones the masked access at `column`. It goes element by element, so only a row's tail uses it."""
        copy = op.operation.clone()
        copy.operands[1] = column.ir
        return list(copy.results)


def _access_options(op: ir.OpView) -> dict[str, ir.Attribute | bool | None]:
    return {"alignment": op.alignment, "nontemporal": STREAMS in op.attributes or None}


_RULES = {
    "arith.constant": _Rules.constant,
    "vector.step": _Rules.step,
    "vector.create_mask": _Rules.mask,
    "vector.constant_mask": _Rules.mask,
    "vector.load": _Rules.access,
    "vector.store": _Rules.access,
    "vector.maskedload": _Rules.masked_load,
    "vector.maskedstore": _Rules.masked_store,
    "vector.gather": _Rules.gather,
    "vector.scatter": _Rules.scatter,
    "vector.multi_reduction": _Rules.reduce_groups,
    "vector.shape_cast": _Rules.spread_groups,
    "memref.prefetch": _Rules.prefetch,
    "memref.store": _Rules.scalar_store,
}
