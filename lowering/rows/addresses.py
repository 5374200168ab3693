"""Computes where each operand's current row is in memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from norm_mlir.dialect.bindings import arith, ir, memref
from norm_mlir.dialect.ops import rows_in_group
from norm_mlir.dialect.types import TILINGS, Tensor
from norm_mlir.dialect.values import Value, index, integer, select, when
from norm_mlir.lowering.abi import Argument, Cache, Interface
from norm_mlir.lowering.rows.indices import RowIndices


def memory_element(tensor: Tensor) -> ir.Type:
    """Returns the type in memory. 8-bit and 4-bit floats, which LLVM lacks, and i1 are stored as i8."""
    return integer(8) if tensor.element.size == 1 else tensor.element.type


class Addresses:
    def __init__(
        self, interface: Interface, arguments: Mapping[Argument, Value], row: Value, step: Value | None = None
    ) -> None:
        self.interface, self._arguments, self._row = interface, arguments, row
        self.indices = RowIndices(interface, arguments, row, step)
        self.length = self.indices.length

    @contextmanager
    def ahead(self, rows: int, spare: int) -> Iterator["Addresses"]:
        """Emits the block for a row `rows` later, under a test that the launch has it and `spare` more."""
        with when(self._row + (rows + spare) < self._arguments[Argument("rows")]):
            yield Addresses(self.interface, self._arguments, self._row + rows)

    def later(self, rows: Value) -> "Addresses":
        """Returns the addresses of the row that this thread reaches so many rows later, or of its last."""
        interface, arguments = self.interface, self._arguments
        if interface.summed is None:
            return Addresses(
                interface, arguments, (self._row + rows).minimum(arguments[Argument("rows")] - 1)
            )
        step = self.indices.step + rows * arguments[Argument("slices")]
        return Addresses(interface, arguments, self._row, step.minimum(self.indices.steps() - 1))

    def scalar(self, position: int) -> Value:
        """Returns an input that is passed by value."""
        return self._arguments[Argument("scalar", position)]

    def is_given(self, pointer: Argument) -> Value:
        """Returns whether the pointer is not null."""
        return Value(memref.extract_aligned_pointer_as_index(self._arguments[pointer].ir)).equals(0) ^ 1

    def row(self, pointer: Argument) -> ir.Value:
        """Returns a memref of the operand's current row. If its elements are strided, it spans them all."""
        tensor = self.interface.tensor(pointer)
        if tiling := TILINGS.get(tensor.layout):
            width = tensor.stored_shape((1, tensor.shape[1] or 0))[1]
            (row,) = self.indices.leading
            return self._view(pointer, tiling.row_offset(row, width), index(tiling.rows * width))
        if self.interface.is_workspace(pointer) and pointer.kind == "output":
            return self._view(pointer, self._row * self.length, self.length)
        offset = self._offset(pointer, {})
        if (grain := self.interface.grain(pointer)) > 1 or self.interface.is_workspace(pointer):
            return self._view(pointer, offset, self.place_of_group(pointer, (self.length - 1) // grain) + 1)
        if pointer.kind == "input" and tensor.shape[-1:] not in ((), (1,), (None,)):
            return self._view(pointer, offset, index(tensor.shape[-1] or 0))  # It may not be the kernel's.
        return self._view(pointer, offset, self.length // tensor.element.per_byte if grain else index(1))

    def _offset(self, pointer: Argument, picked: Mapping[int, Value]) -> Value:
        """Returns the elements before the current row. `picked` has the indices that do not follow x's."""
        followed = self.interface.followed_axes(pointer).items()
        indices = {own: self.indices.leading[axis] for axis, own in followed} | dict(picked)
        offset = index(0)
        for stride in self.interface.strides(pointer):
            if stride.axis in indices:
                offset += indices[stride.axis] * self._arguments[stride]
        return offset

    def cache_row(self, cache: Cache, slot: Value) -> tuple[ir.Value, Value]:
        """Returns a memref that starts at a cache's row for `slot`, and whether there is such a row."""
        pointer, axes = Argument("output", cache.output), cache.placement.slot_axes
        count = self.indices.count(cache.input, axes)
        slot = slot.apply(arith.index_cast, count.type)
        if cache.placement.wraps:
            slot = select(slot < 0, slot + count, slot)
        offset = self._offset(pointer, self.indices.split(slot, cache.input, axes))
        size = self.place_in_cache(cache, self.length - 1) + 1
        return self._view(pointer, offset, size), (slot >= 0) & (slot < count)

    def place_in_cache(self, cache: Cache, column: Value) -> Value:
        """Returns the index of a column in the memref from `cache_row`."""
        if not cache.placement.in_runs:
            return column
        pointer = Argument("output", cache.output)
        run = self.interface.tensor(pointer).shape[-1] or 1
        return column // run * self._arguments[self.interface.strides(pointer)[-1]] + column % run

    def place_of_group(self, pointer: Argument, group: Value) -> Value:
        """Returns the index in `row(pointer)` of a group's scale, or of a slice's sum."""
        if tiling := TILINGS.get(self.interface.tensor(pointer).layout):
            place: Value = tiling.column_offset(group)
            return place
        return group * self._arguments[self.interface.strides(pointer)[-1]]

    def group(self, pointer: Argument) -> ir.Value:
        """Returns a memref that spans a pooled input's values for all the rows of the current row's group."""
        last = index(rows_in_group(self.interface.tensor(pointer).shape) - 1)
        return self._view(pointer, self._offset(pointer, {}), self.place_in_group(pointer, last) + 1)

    def place_in_group(self, pointer: Argument, row: Value) -> Value:
        """Returns the index in `group(pointer)` of one of the group's rows.

        It computes in 32 bits. LLVM's AMD back end never finishes the same on vectors of one 64-bit element.
        """
        shape, row = self.interface.tensor(pointer).shape, row.apply(arith.index_castui, integer(32))
        indices = {len(shape) - 3: row // (shape[-2] or 1), len(shape) - 2: row % (shape[-2] or 1)}
        first, *rest = (
            indices[stride.axis] * self._arguments[stride].apply(arith.index_castui, integer(32))
            for stride in self.interface.strides(pointer)
            if stride.axis in indices
        )
        return sum(rest, first).apply(arith.index_castui, ir.IndexType.get())

    def table_row(self, position: int, place: Value) -> ir.Value:
        """Returns a memref of a table's row, with `place` clamped so that it stays inside the table."""
        pointer, last = Argument("input", position), self.indices.size(position, 0) - 1
        place = place.apply(arith.index_cast, last.type)
        place = select(place < 0, 0, select(place > last, last, place))
        offset = sum(
            (place * self._arguments[stride] for stride in self.interface.strides(pointer)), index(0)
        )
        return self._view(pointer, offset, self.indices.size(position, 1))

    def _view(self, pointer: Argument, offset: Value, size: Value) -> ir.Value:
        dynamic, base = ir.ShapedType.get_dynamic_size(), self._arguments[pointer]
        type_ = ir.MemRefType.get([dynamic], base.element, ir.StridedLayoutAttr.get(dynamic, [1]))
        return memref.reinterpret_cast(type_, base.ir, [offset.ir], [size.ir], [], [dynamic], [dynamic], [1])
