"""Emits the loads and stores of one row."""

import math
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from norm_mlir.dialect import columns
from norm_mlir.dialect.bindings import arith, ir, memref, ub, vector
from norm_mlir.dialect.types import I1
from norm_mlir.dialect.values import Value, constant, f32, index, integer, integer_attribute, select, when
from norm_mlir.lowering.abi import Argument
from norm_mlir.lowering.rows.addresses import Addresses
from norm_mlir.lowering.rows.chunks import Chunk, ChunkedRow

WINDOW = "norm.window"
"""On `vector.gather`: each thread's indices are its least one plus these, so one load serves them."""

RUN = "norm.run"
"""On `vector.scatter`: its indices come in runs of adjacent ones, and one aligned store serves each run."""

STREAMS = "norm.streams"
"""On a load or a store: its data is not needed again, so it need not stay in the cache."""


class RowMemory:
    def __init__(self, addresses: Addresses, row: ChunkedRow, fill_with_zeros: bool) -> None:
        """Sets up the row's views. Lanes past its end are poison, or zero for a program that divides."""
        self._addresses, self._interface, self._row = addresses, addresses.interface, row
        self._fill_with_zeros = fill_with_zeros
        self.last_pass = False
        pointers = [a for a in self._interface.arguments if a.is_pointer]
        following = (p for p in pointers if not self._interface.is_table(p) and not self._interface.cache(p))
        self._views = {pointer: addresses.row(pointer) for pointer in following}

    def load_scalar(self, position: int) -> Value:
        if (pointer := Argument("input", position)) not in self._views:
            return self._addresses.scalar(position)
        return self._as_value(pointer, Value(memref.load(self._views[pointer], [index(0).ir])))

    def store_scalar(self, position: int, value: Value) -> None:
        with self._if_wanted(position):
            memref.store(as_bytes(value).ir, self._views[Argument("output", position)], [index(0).ir])

    def _if_wanted(self, position: int) -> AbstractContextManager[None]:
        if position not in self._interface.optional:
            return nullcontext()
        return when(self._addresses.is_given(Argument("output", position)))

    def load(self, position: int, chunk: Chunk, table_row: Value | None = None) -> Value:
        pointer = Argument("input", position)
        view = self._views[pointer] if table_row is None else self._addresses.table_row(position, table_row)
        type_, alignment = self._row.vector_of(view.type.element_type), self._interface.alignment(pointer)
        if self._interface.is_workspace(pointer):
            slices = Value(vector.step(self._row.vector_of(chunk.column.type))) + chunk.column
            places, mask = self._addresses.place_of_group(pointer, slices), self._mask(chunk, 1)
            return Value(vector.gather(type_, view, [index(0).ir], places.ir, mask, self._filler(type_)))
        if chunk.maps:
            length = self._interface.tensor(pointer).shape[-1] or self._row.schedule.row_length
            loaded = self._gather(type_, view, chunk, alignment, length)
        else:
            loaded = self._read(type_, view, chunk, alignment)
        shapes = self._interface.tensor(pointer).shape, self._interface.inputs[self._interface.x].shape
        if self.last_pass and shapes[0] == shapes[1] and table_row is None:
            self._hint(loaded.owner, "stream_loads", "stream_residual")
        return self._as_value(pointer, Value(loaded))

    def load_sum(self, position: int, chunk: Chunk) -> Value:
        """Loads the partial sums that an output workspace holds so far."""
        pointer = Argument("output", position)
        type_ = self._row.vector_of(f32())
        return Value(self._read(type_, self._views[pointer], chunk, self._interface.alignment(pointer)))

    def _read(self, type_: ir.Type, view: ir.Value, chunk: Chunk, alignment: int) -> ir.Value:
        at = [chunk.column.ir]
        if chunk.mask is None:
            return vector.load(type_, view, at, alignment=alignment)
        return vector.maskedload(type_, view, at, chunk.mask.ir, self._filler(type_), alignment=alignment)

    def _hint(self, op: ir.OpView, *hints: str) -> None:
        if self._row.schedule.cache_hint in (*hints, "stream"):
            op.attributes[STREAMS] = ir.UnitAttr.get()

    def _gather(
        self, type_: ir.Type, view: ir.Value, chunk: Chunk, row_alignment: int, length: int
    ) -> ir.Value:
        schedule, size = self._row.schedule, type_.element_type.width // 8
        read = chunk.source_of(np.arange(schedule.row_length))
        window = columns.window(read, schedule.vector_width, length)
        alignment = math.gcd(row_alignment, window.multiple * size) if window else size
        indices, mask = self._row.columns(chunk), self._mask(chunk, 1)
        loaded = vector.gather(
            type_, view, [index(0).ir], indices.ir, mask, self._filler(type_), alignment=size
        )
        if window:
            fields = {
                "shuffle": ir.DenseI32ArrayAttr.get(window.shuffle),
                "alignment": integer_attribute(alignment),
            }
            loaded.owner.attributes[WINDOW] = ir.DictAttr.get(fields)
        return loaded

    def store(self, position: int, value: Value, chunk: Chunk, is_residual: bool = False) -> None:
        with self._if_wanted(position):
            self._store(Argument("output", position), as_bytes(value), chunk, is_residual)

    def store_at_slot(self, position: int, value: Value, chunk: Chunk, slot: Value) -> None:
        """Stores a chunk into a cache. All of it is masked off if the slot is outside the cache."""
        pointer, data = Argument("output", position), as_bytes(value)
        cache = self._interface.cache(pointer)
        assert cache is not None
        view, is_inside = self._addresses.cache_row(cache, slot)
        own = Value(vector.step(self._row.vector_of(chunk.column.type))) + chunk.column
        count = index(self._row.schedule.chunk_length) if chunk.remaining is None else chunk.remaining
        places, mask = self._addresses.place_in_cache(cache, own), self._row.mask(select(is_inside, count, 0))
        with self._if_wanted(position):
            store = vector.ScatterOp(None, view, [index(0).ir], places.ir, mask.ir, data.ir)
        fields = {
            "length": self._interface.run_length(pointer),
            "alignment": self._interface.alignment(pointer),
        }
        store.attributes[RUN] = ir.DictAttr.get({name: integer_attribute(n) for name, n in fields.items()})

    def _store(self, pointer: Argument, data: Value, chunk: Chunk, is_residual: bool) -> None:
        view, grain = self._views[pointer], self._row.schedule.chunk_length // data.lanes
        at = chunk.column // grain if grain > 1 else chunk.column
        alignment = self._interface.alignment(pointer)
        if self._interface.grain(pointer) > 1:
            groups = Value(vector.step(self._row.vector_of(at.type, grain))) + at
            places = self._addresses.place_of_group(pointer, groups)
            vector.scatter(None, view, [index(0).ir], places.ir, self._mask(chunk, grain), data.ir)
            return
        if chunk.mask is None:
            store = vector.store(data.ir, view, [at.ir], alignment=alignment)
        else:
            store = vector.maskedstore(view, [at.ir], self._mask(chunk, grain), data.ir, alignment=alignment)
        if not self._interface.is_workspace(pointer):
            self._hint(store, "stream_stores", *["stream_residual"] * is_residual)

    def _mask(self, chunk: Chunk, grain: int) -> ir.Value:
        count = index(self._row.schedule.chunk_length) if chunk.remaining is None else chunk.remaining
        if self._row.ends_inside(grain):
            count += grain - 1
        return self._row.mask(count // grain if grain > 1 else count, grain).ir

    def _filler(self, type_: ir.Type) -> ir.Value:
        return constant(0, type_).ir if self._fill_with_zeros else ub.poison(type_)

    def _as_value(self, pointer: Argument, loaded: Value) -> Value:
        is_truth = self._interface.tensor(pointer).element is I1
        return loaded.apply(arith.trunci, integer(1)) if is_truth else loaded


def as_bytes(value: Value) -> Value:
    """Converts values to their type in memory, which for truth values and small floats is i8."""
    bits = value.element.width
    if bits == 1:
        return value.apply(arith.extui, integer(8))
    if bits == 4:
        return value.as_lanes(value.lanes // 2)
    return value.bitcast(integer(8)) if bits == 8 and value.is_float else value
