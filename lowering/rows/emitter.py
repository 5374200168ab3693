"""The kernel generator: evaluates any row program on one row, phase by phase between its reductions."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from norm_mlir.dialect import elementwise, ops
from norm_mlir.dialect.bindings import arith, ir, vector
from norm_mlir.dialect.rewriting import clone_with, name_of, producer
from norm_mlir.dialect.types import BF16, Tensor
from norm_mlir.dialect.values import Value, constant, element_of, f32
from norm_mlir.lowering.expand.bf16 import SHORT_NAN
from norm_mlir.lowering.rows.addresses import Addresses
from norm_mlir.lowering.rows.chunks import Chunk, ChunkedRow
from norm_mlir.lowering.rows.memory import RowMemory
from norm_mlir.lowering.rows.pooling import pool
from norm_mlir.lowering.rows.prefetch import Prefetcher
from norm_mlir.lowering.rows.reducers import Reducer, add_terms, reduce_groups, reducer_for, spread_groups
from norm_mlir.lowering.threads.distribute import UNIFORM
from norm_mlir.passes.row_program import RowProgram, read_by

_Read = tuple[tuple[ir.AffineMap, ...], ir.Value]
"""A load: the maps of the gathers that it is read through, and an input, table row or workspace."""


class RowEmitter:
    def __init__(self, program: RowProgram, addresses: Addresses) -> None:
        self._program, self._schedule = program, addresses.interface.schedule
        self._prefetcher = Prefetcher(program, addresses)
        self._row = ChunkedRow(self._schedule, addresses.length)
        divides = any(name_of(op) in (*elementwise.DIVISIONS, "arith.remf") for op in program.ops)
        self._memory = RowMemory(addresses, self._row, fill_with_zeros=divides)
        self._inputs = {program.inputs[position]: position for position in program.used}
        self._scalars: dict[ir.Value, Value] = {}
        self._pool = functools.cache(functools.partial(pool, addresses))
        self._reads = [self._find_reads(phase) for phase in range(program.passes)]

    def emit(self) -> None:
        if self._program.pooled and self._schedule.resident:  # The row is on its way during the pooling.
            self._request_streamed(self._row.held)
        for phase in range(self._program.passes):
            self._emit_phase(phase)

    def take(self, values: Sequence[ir.Value]) -> list[Value]:
        """Returns the emitted form of `values`, to `put` into another row: a scalar, or a vector a chunk."""
        return [
            self._scalar(v) if chunk is None else self._vector(v, chunk) for v, chunk in self._slots(values)
        ]

    def put(self, values: Sequence[ir.Value], taken: Sequence[Value]) -> None:
        for (value, chunk), held in zip(self._slots(values), taken, strict=True):
            if chunk is None:
                self._scalars[value] = held
            else:
                chunk.values[value, 1] = held

    def types(self, values: Sequence[ir.Value]) -> list[ir.Type]:
        """Returns the type of each value that `take` returns."""
        slots = ((element_of(value.type), chunk) for value, chunk in self._slots(values))
        return [element if chunk is None else self._row.vector_of(element) for element, chunk in slots]

    def _slots(self, values: Sequence[ir.Value]) -> list[tuple[ir.Value, Chunk | None]]:
        return [
            (v, chunk) for v in values for chunk in (self._row.held if self._program.varies(v) else [None])
        ]

    def store_sums(self) -> None:
        """Writes out the sums over rows as they were `put`, or else as zeros."""

        def step(chunks: list[Chunk], state: list[Value]) -> list[Value]:
            for chunk, (position, value) in itertools.product(chunks, enumerate(self._program.outputs)):
                if producer(value, "norm.sum_rows") is not None:
                    total = chunk.values.get((value, 1)) or constant(0, self._row.vector_of(f32()))
                    self._memory.store(position, total, chunk)
            return state

        self._row.sweep([], step)

    def _emit_phase(self, phase: int) -> None:
        program = self._program
        self._memory.last_pass = self._schedule.resident or phase == program.passes - 1
        # A scalar is computed before the pass, so that it stays outside the loop.
        plain = (value for value, position in self._inputs.items() if position not in program.pooled)
        for value in (*plain, *(op.result for op in program.ops)):
            if not program.varies(value) and program.depth(value) == phase:
                self._scalar(value)
        reducers = [reducer_for(op, self._row, self._vector) for op in self._reductions(phase)]
        starts, stores = [reducer.start() for reducer in reducers], self._stores(phase, whole_rows=True)

        def step(chunks: list[Chunk], state: list[Value]) -> list[Value]:
            if len(chunks) == self._schedule.chunks and chunks[0].mask is None:
                self._prefetcher.in_step(phase, chunks[0].column)
            for batch in self._batches(phase, chunks):
                parts = zip(reducers, _split(state, starts))
                state = [value for reducer, part in parts for value in reducer.step(batch, part)]
                for chunk, (position, value) in itertools.product(batch, stores):
                    self._store(position, value, chunk)
            return state

        backwards = self._schedule.backwards and not reducers  # So it never changes the order of a sum.
        if reducers or stores:
            state = self._row.sweep([value for start in starts for value in start], step, backwards)
            self._finish(list(zip(reducers, _split(state, starts))))
        for position, value in self._stores(phase, whole_rows=False):
            self._memory.store_scalar(position, self._scalar(value))

    def _store(self, position: int, value: ir.Value, chunk: Chunk) -> None:
        """Stores one chunk of an output. A sum over rows accumulates, in registers if the row is resident."""
        if (store := self._program.stores.get(position)) is not None:
            x, slot = read_by(store)
            self._memory.store_at_slot(position, self._vector(x, chunk), chunk, self._scalar(slot))
            return
        if (total := producer(value, "norm.sum_rows")) is None:
            data = self._vector(value, chunk, self._program.output_grain(value))
            is_residual = self._program.depth(value) == 0 and self._program.passes > 1
            self._memory.store(position, data, chunk, is_residual)
            return
        added = add_terms(self._vector(value, chunk), total.operands[0], chunk, self._vector)
        if self._schedule.resident:
            chunk.values[value, 1] = added
        else:
            self._memory.store(position, added, chunk)

    def _reductions(self, phase: int) -> list[ops.Reduce]:
        return [op for op in self._program.reductions if self._program.depth(op.result) == phase + 1]

    def _stores(self, phase: int, whole_rows: bool) -> list[tuple[int, ir.Value]]:
        """Returns the outputs to store in `phase`. They may alias inputs, so all wait for the last load."""
        program = self._program
        return [
            (position, value)
            for position, value in enumerate(program.outputs)
            if phase == (program.depth(value) if self._schedule.resident else program.passes - 1)
            and whole_rows == (program.output_grain(value) > 0)
        ]

    def _batches(self, phase: int, chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        """Yields the batches of chunks that are computed together, each after emitting its loads."""
        if not self._schedule.resident:
            # A loop reduces a step's chunks as one batch. Its last pass loads only so far ahead.
            size = len(chunks) if self._reductions(phase) else self._schedule.prefetch + 1
            for start in range(0, len(chunks), size):
                self._request(self._reads[phase], chunks[start : start + size])
                yield chunks[start : start + size]
            return
        # All that comes from memory goes out first, and so before any store that may alias it.
        self._request_streamed(chunks)
        # Finishing one chunk before the next keeps few values alive. Weights run a little way ahead.
        agenda = list(itertools.product(range(phase, self._program.passes), chunks))
        for position, chunk in enumerate(chunks):
            for later_phase, later_chunk in agenda[position : position + self._schedule.prefetch + 1]:
                self._request(self._reads[later_phase], [later_chunk])
            yield [chunk]

    def _request_streamed(self, chunks: list[Chunk]) -> None:
        streamed = [self._program.inputs[position] for position in self._program.streamed]
        self._request([read for reads in self._reads for read in reads if read[1] in streamed], chunks)

    def _request(self, reads: list[_Read], chunks: list[Chunk]) -> None:
        for chunk, (maps, value) in itertools.product(chunks, reads):
            self._vector(value, chunk.through(*maps))

    def _find_reads(self, phase: int) -> list[_Read]:
        """Returns the loads that a phase needs itself, and not only through an earlier reduction."""
        roots = [op.operands[0] for op in self._reductions(phase)]
        roots += [value for _, value in self._stores(phase, whole_rows=True)]
        pending: list[_Read] = [((), value) for value in roots]
        reached: dict[_Read, bool] = {}
        while pending:
            maps, value = read = pending.pop()
            if self._program.varies(value) and read not in reached:
                op = producer(value)
                is_sum = isinstance(op, ops.SumRows)
                reached[read] = op is None or ops.reads_table(op) or (is_sum and not self._schedule.resident)
                if op is not None and not ops.reads_table(op):
                    maps = (*maps, op.option("columns")) if isinstance(op, ops.Gather) else maps
                    pending += [(maps, operand) for operand in read_by(op)]
        loads = [read for read, is_load in reached.items() if is_load]
        return sorted(loads, key=lambda read: self._inputs.get(read[1], len(self._program.inputs)))

    def _finish(self, pending: list[tuple[Reducer, list[Value]]]) -> None:
        """Reduces across the vector. Reductions that stand together share a barrier on a GPU."""
        while pending:
            ready = [(reducer, state) for reducer, state in pending if self._is_ready(reducer.op)]
            partials = []
            for reducer, state in ready:
                centre = reducer.op.operand("centre")
                partials.append(reducer.partial(state, None if centre is None else self._scalar(centre)))
            totals = [
                Value(vector.reduction(partial.element, reducer.combiner, partial.ir))
                for (reducer, _), partial in zip(ready, partials)
            ]
            for (reducer, _), total in zip(ready, totals):
                self._scalars[reducer.op.result] = reducer.finish(total)
            pending = [entry for entry in pending if entry[0].op.result not in self._scalars]

    def _is_ready(self, op: ir.OpView) -> bool:
        """Returns whether the reductions behind the scalar operands of `op` have finished."""
        scalars = op.operands[1:] if isinstance(op, ops.Reduce) else op.operands
        sources = [producer(value) for value in scalars if value not in self._scalars]
        return all(not isinstance(source, ops.Reduce) and self._is_ready(source) for source in sources)

    def _scalar(self, value: ir.Value) -> Value:
        if value not in self._scalars:
            if value in self._inputs:
                self._scalars[value] = self._memory.load_scalar(self._inputs[value])
            elif isinstance(op := value.owner.opview, ops.Pool):
                self._scalars[value] = self._pool(*map(self._inputs.get, op.operands))[op.option("kind")]
            else:
                operands = [self._scalar(operand) for operand in op.operands]
                self._scalars[value] = self._copy(op, operands, element_of(value.type))
        return self._scalars[value]

    def _vector(self, value: ir.Value, chunk: Chunk, grain: int = 1) -> Value:
        """Returns `value` for the columns of `chunk`, with one element for every `grain` columns."""
        if (value, grain) not in chunk.values:
            chunk.values[value, grain] = self._compute(value, chunk, grain)
        return chunk.values[value, grain]

    def _compute(self, value: ir.Value, chunk: Chunk, grain: int) -> Value:
        type_, op = self._row.vector_of(element_of(value.type), grain), producer(value)
        if not self._program.varies(value):
            return self._scalar(value).broadcast(type_)
        if op is None:
            return self._memory.load(self._inputs[value], chunk)
        if isinstance(op, ops.SumRows):
            return self._memory.load_sum(self._program.outputs.index(value), chunk)
        if isinstance(op, ops.Column):
            return self._row.columns(chunk).apply(arith.index_castui, type_.element_type)
        if isinstance(op, ops.Gather):
            source, there = op.operands[0], chunk.through(op.option("columns"))
            if not ops.reads_table(op):
                return self._vector(source, there)
            return self._memory.load(self._inputs[source], there, table_row=self._scalar(op.operands[1]))
        if isinstance(op, ops.Reduce):
            return reduce_groups(op, self._row, chunk, self._vector(op.operands[0], chunk))
        if isinstance(op, ops.Broadcast) and (size := op.option("group_size")):
            return spread_groups(self._vector(op.operands[0], chunk, size), size)
        copy = self._copy(op, [self._vector(operand, chunk, grain) for operand in op.operands], type_)
        sharing = None if chunk.maps else _columns_sharing(op)
        if sharing and sharing % self._schedule.vector_width == 0:
            copy.ir.owner.attributes[UNIFORM] = ir.UnitAttr.get()
        return copy

    def _copy(self, op: ir.OpView, operands: list[Value], type_: ir.Type) -> Value:
        """Clones an elementwise op of the row program onto scalars, or onto the vectors of one chunk."""
        copy = copy_elementwise(op, operands, type_)
        if name_of(op) == "arith.truncf":
            sources = [Tensor.of(self._program.inputs[i]).element for i in self._program.leaves([op.result])]
            if set(sources) == {BF16} and element_of(type_) == BF16.type:
                copy.ir.owner.attributes[SHORT_NAN] = ir.UnitAttr.get()
        return copy


def copy_elementwise(op: ir.OpView, operands: list[Value], type_: ir.Type) -> Value:
    """Clones an elementwise op of a row program onto scalars, vectors or tiles. A broadcast needs no code."""
    if isinstance(op, ops.Broadcast):
        return operands[0]
    copy = clone_with(op, [operand.ir for operand in operands])
    copy.result.set_type(type_)
    return Value(copy.result)


def _columns_sharing(op: ir.OpView) -> int | None:
    """Returns how many adjacent columns share a result, if `op` drops low bits of the column index."""
    if name_of(op) != "arith.shrui" or producer(op.lhs, "norm.column") is None:
        return None
    repeated = producer(op.rhs, "norm.broadcast")
    bits = None if repeated is None else producer(repeated.operands[0], "arith.constant")
    return None if bits is None else 1 << (bits.value.value & 31)


def _split(values: list[Value], like: list[list[Value]]) -> list[list[Value]]:
    remaining = iter(values)
    return [list(itertools.islice(remaining, len(group))) for group in like]
