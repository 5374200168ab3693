"""The kernel generator: evaluates any row program on one row, phase by phase between its reductions."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir, memref, ub, vector
from norm_mlir.dialect.rewriting import name_of, producer
from norm_mlir.dialect.types import BF16, Tensor, shape_of
from norm_mlir.dialect.values import Value, element_of, index
from norm_mlir.lowering.chunks import Chunk, Row
from norm_mlir.lowering.conversions import SHORT_NAN
from norm_mlir.lowering.reducers import Reducer, reducer_for
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule_config import Schedule


def emit_row(
    program: RowProgram,
    schedule: Schedule,
    inputs: Mapping[int, ir.Value],
    outputs: Sequence[ir.Value],
    length: Value,
) -> None:
    """Emits the code for one row, given a memref of that row for each input and output."""
    emitter = _Emitter(program, Row(schedule, length), inputs, outputs)
    for phase in range(program.passes):
        emitter.emit_phase(phase)


class _Emitter:
    def __init__(
        self, program: RowProgram, row: Row, inputs: Mapping[int, ir.Value], outputs: Sequence[ir.Value]
    ) -> None:
        self._program, self._row, self._schedule = program, row, row.schedule
        self._inputs = {program.inputs[position]: view for position, view in inputs.items()}
        self._outputs = list(zip(program.outputs, outputs))
        self._scalars: dict[ir.Value, Value] = {}
        self._reads = [self._find_reads(phase) for phase in range(program.passes)]

    def emit_phase(self, phase: int) -> None:
        program = self._program
        # A scalar is computed before the pass, so that it stays outside the loop.
        for value in (*self._inputs, *(op.result for op in program.ops)):
            if not program.varies(value) and program.depth(value) == phase:
                self._scalar(value)
        reducers = [reducer_for(op, self._row, self._vector) for op in self._reductions(phase)]
        starts = [reducer.start() for reducer in reducers]

        def step(chunks: list[Chunk], state: list[Value]) -> list[Value]:
            for batch in self._batches(phase, chunks):
                parts = zip(reducers, _split(state, starts))
                state = [value for reducer, part in parts for value in reducer.step(batch, part)]
                for chunk, (value, view) in itertools.product(batch, self._stores(phase, whole_rows=True)):
                    self._store(self._vector(value, chunk), view, chunk)
            return state

        if reducers or self._stores(phase, whole_rows=True):
            state = self._row.sweep([value for start in starts for value in start], step)
            self._finish(list(zip(reducers, _split(state, starts))))
        for value, view in self._stores(phase, whole_rows=False):
            memref.store(self._scalar(value).ir, view, [index(0).ir])

    def _reductions(self, phase: int) -> list[ops.Reduce]:
        return [op for op in self._program.reductions if self._program.depth(op.result) == phase + 1]

    def _stores(self, phase: int, whole_rows: bool) -> list[tuple[ir.Value, ir.Value]]:
        """An output may alias an input, so nothing is stored until the row's last read from memory."""
        program = self._program
        return [
            (value, view)
            for value, view in self._outputs
            if phase == (program.depth(value) if self._schedule.resident else program.passes - 1)
            and whole_rows == (shape_of(value.type) == program.shape)
        ]

    def _batches(self, phase: int, chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        """The chunks in the groups that are computed together, each once its loads are under way."""
        if not self._schedule.resident:
            self._request(self._reads[phase], chunks)
            yield chunks
            return
        # All that comes from memory goes out first, and so before any store that may alias it.
        self._request([self._program.inputs[position] for position in self._program.streamed], chunks)
        # Finishing one chunk before the next keeps few values alive. Weights run a little way ahead.
        agenda = list(itertools.product(range(phase, self._program.passes), chunks))
        for position, chunk in enumerate(chunks):
            for later_phase, later_chunk in agenda[position : position + self._schedule.prefetch + 1]:
                self._request(self._reads[later_phase], [later_chunk])
            yield [chunk]

    def _request(self, inputs: list[ir.Value], chunks: list[Chunk]) -> None:
        for chunk, value in itertools.product(chunks, inputs):
            self._vector(value, chunk)

    def _find_reads(self, phase: int) -> list[ir.Value]:
        """The inputs that a phase needs for itself, and not just through an earlier reduction."""
        pending = [op.operands[0] for op in self._reductions(phase)]
        pending += [value for value, _ in self._stores(phase, whole_rows=True)]
        reached = set[ir.Value]()
        while pending:
            value = pending.pop()
            if self._program.varies(value) and value not in reached:
                reached.add(value)
                pending += op.operands if (op := producer(value)) is not None else []
        return [value for value in self._inputs if value in reached]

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
        """Whether the reductions behind the scalar operands of `op` have finished."""
        scalars = op.operands[1:] if isinstance(op, ops.Reduce) else op.operands
        sources = [producer(value) for value in scalars if value not in self._scalars]
        return all(not isinstance(source, ops.Reduce) and self._is_ready(source) for source in sources)

    def _scalar(self, value: ir.Value) -> Value:
        if value not in self._scalars:
            if value in self._inputs:
                self._scalars[value] = Value(memref.load(self._inputs[value], [index(0).ir]))
            else:
                op = value.owner.opview
                operands = [self._scalar(operand) for operand in op.operands]
                self._scalars[value] = self._copy(op, operands, element_of(value.type))
        return self._scalars[value]

    def _vector(self, value: ir.Value, chunk: Chunk) -> Value:
        if value not in chunk.values:
            type_ = self._row.vector_of(element_of(value.type))
            if not self._program.varies(value):
                chunk.values[value] = self._scalar(value).broadcast(type_)
            elif value in self._inputs:
                chunk.values[value] = self._load(type_, self._inputs[value], chunk)
            else:
                op = value.owner.opview
                chunk.values[value] = self._copy(op, [self._vector(v, chunk) for v in op.operands], type_)
        return chunk.values[value]

    def _copy(self, op: ir.OpView, operands: list[Value], type_: ir.Type) -> Value:
        """An elementwise op of the row program, on scalars or on one chunk."""
        if isinstance(op, ops.Broadcast):
            return operands[0]
        copy = op.operation.clone()
        for position, operand in enumerate(operands):
            copy.operands[position] = operand.ir
        copy.result.set_type(type_)
        if name_of(op) == "arith.truncf":
            sources = [Tensor.of(self._program.inputs[i]).element for i in self._program.leaves([op.result])]
            if set(sources) == {BF16}:
                copy.attributes[SHORT_NAN] = ir.UnitAttr.get()
        return Value(copy.result)

    def _load(self, type_: ir.Type, view: ir.Value, chunk: Chunk) -> Value:
        at, alignment = [chunk.column.ir], self._schedule.access_alignment(type_.element_type.width // 8)
        if chunk.mask is None:
            return Value(vector.load(type_, view, at, alignment=alignment))
        # What lies outside the row is never stored or reduced, so any value will do.
        return Value(vector.maskedload(type_, view, at, chunk.mask.ir, ub.poison(type_), alignment=alignment))

    def _store(self, value: Value, view: ir.Value, chunk: Chunk) -> None:
        at, alignment = [chunk.column.ir], self._schedule.access_alignment(value.element.width // 8)
        if chunk.mask is None:
            vector.store(value.ir, view, at, alignment=alignment)
        else:
            vector.maskedstore(view, at, chunk.mask.ir, value.ir, alignment=alignment)


def _split(values: list[Value], like: list[list[Value]]) -> list[list[Value]]:
    remaining = iter(values)
    return [list(itertools.islice(remaining, len(group))) for group in like]
