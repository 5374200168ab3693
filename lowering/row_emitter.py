"""The kernel generator: evaluates any row program on one row, phase by phase between its reductions."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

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

    def emit_phase(self, phase: int) -> None:
        program, row = self._program, self._row
        # A scalar is computed before the pass, so that it stays outside the loop.
        for value in (*self._inputs, *(op.result for op in program.ops)):
            if not program.varies(value) and program.depth(value) == phase:
                self._scalar(value)
        due = [op for op in program.reductions if program.depth(op.result) == phase + 1]
        reducers = [reducer_for(op, row, self._vector) for op in due]
        stores = [(value, view) for value, view in self._outputs if self._store_phase(value) == phase]
        row_stores = [(value, view) for value, view in stores if shape_of(value.type) == program.shape]
        needed = self._loads(phase, [*(op.operands[0] for op in due), *(value for value, _ in row_stores)])
        starts = [reducer.start() for reducer in reducers]

        def step(chunks: list[Chunk], state: list[Value]) -> list[Value]:
            # Every load goes out before the first use, and before any store that may alias it.
            for group in needed:
                for chunk, value in itertools.product(chunks, group):
                    self._vector(value, chunk)
            for chunk, (value, view) in itertools.product(chunks, row_stores):
                self._store(self._vector(value, chunk), view, chunk)
            parts = zip(reducers, _split(state, starts))
            return [value for reducer, part in parts for value in reducer.step(chunks, part)]

        if reducers or row_stores:
            state = row.sweep([value for start in starts for value in start], step)
            self._finish(list(zip(reducers, _split(state, starts))))
        for value, view in stores:
            if shape_of(value.type) != program.shape:
                memref.store(self._scalar(value).ir, view, [index(0).ir])

    def _store_phase(self, value: ir.Value) -> int:
        """An output may alias an input, so nothing is stored until the row's last read from memory."""
        return self._program.depth(value) if self._schedule.resident else self._program.passes - 1

    def _loads(self, phase: int, values: Iterable[ir.Value]) -> tuple[list[ir.Value], list[ir.Value]]:
        """The inputs that a pass computing `values` loads: those from memory, then those that stay cached."""
        program = self._program
        pending, reached = list(values), set[ir.Value]()
        streamed = [program.inputs[position] for position in program.streamed]
        if self._schedule.resident and phase == 0:
            pending += self._inputs if self._schedule.prefetch else streamed
        while pending:
            value = pending.pop()
            if program.varies(value) and value not in reached:
                reached.add(value)
                pending += op.operands if (op := producer(value)) is not None else []
        loads = [value for value in self._inputs if value in reached]
        return [v for v in loads if v in streamed], [v for v in loads if v not in streamed]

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
