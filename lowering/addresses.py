"""Where the current row of each operand is."""

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from norm_mlir.dialect.bindings import arith, ir, memref
from norm_mlir.dialect.types import SHUFFLE_COLUMNS, SHUFFLE_ROWS, SHUFFLED, Tensor
from norm_mlir.dialect.values import Value, index, integer, select, when
from norm_mlir.lowering.interface import Argument, Interface


def memory_element(tensor: Tensor) -> ir.Type:
    """LLVM has no 8-bit or 4-bit floats, and a truth value takes a byte."""
    return integer(8) if tensor.element.size == 1 else tensor.element.type


def _product(sizes: Iterable[Value]) -> Value:
    return functools.reduce(operator.mul, sizes, index(1))


class Addresses:
    def __init__(
        self, interface: Interface, arguments: Mapping[Argument, Value], row: Value, step: Value | None = None
    ) -> None:
        """In a kernel that sums, `row` is the workspace's, and `step` counts along the summed axes."""
        self.interface, self._arguments, self._row = interface, arguments, row
        self._shape = interface.inputs[interface.x].shape
        known = interface.schedule.row_length
        self.length = index(known) if known else self._size(interface.x, len(self._shape) - 1)
        if interface.schedule.max_length or interface.schedule.length_multiple > 1:
            # This changes no valid length. It shows LLVM that masks take 32 bits and whole vectors.
            unit, longest = interface.schedule.length_multiple, interface.schedule.lengths[-1]
            self.length = (self.length & ((1 << longest.bit_length()) - 1)) // unit * unit
        leading, summed = range(len(self._shape) - 1), interface.summed
        if summed is None:
            indices = self._split(row, leading)
        else:
            kept = [axis for axis in leading if axis not in summed]
            sharing = _product(self._size(interface.x, axis) for axis in kept)
            self.step = row // sharing if step is None else step
            indices = self._split(row % sharing, kept) | self._split(self.step, summed)
        self._indices = [indices[axis] for axis in leading]

    @contextmanager
    def ahead(self, rows: int, spare: int) -> Iterator["Addresses"]:
        """Code for a later row, which runs only if the launch has that row and `spare` more."""
        with when(self._row + (rows + spare) < self._arguments[Argument("rows")]):
            yield Addresses(self.interface, self._arguments, self._row + rows)

    def steps(self) -> Value:
        """How many rows each sum runs over."""
        axes = self.interface.summed or ()
        sizes = (index(0) if self._shape[axis] == 0 else self._size(self.interface.x, axis) for axis in axes)
        return _product(sizes)

    def is_given(self, pointer: Argument) -> Value:
        """Whether the pointer is not null."""
        return Value(memref.extract_aligned_pointer_as_index(self._arguments[pointer].ir)).equals(0) ^ 1

    def _size(self, position: int, axis: int) -> Value:
        size = self.interface.inputs[position].shape[axis]
        # A kernel with an empty axis is never launched, but must not divide by a constant 0.
        return self._arguments[Argument("size", position, axis)] if size is None else index(size or 1)

    def _split(self, row: Value, axes: Sequence[int]) -> dict[int, Value]:
        """The row's index on each of `axes`. GPUs divide in software, and far faster in 32 bits."""
        if len(axes) <= 1:
            return dict.fromkeys(axes, row)
        rest, indices = row.apply(arith.index_castui, integer(32)), []
        for axis in reversed(axes[1:]):
            size = self._size(self.interface.x, axis).apply(arith.index_castui, integer(32))
            indices.append(rest % size)
            rest = rest // size
        parts = (rest, *reversed(indices))
        return {axis: part.apply(arith.index_castui, row.type) for axis, part in zip(axes, parts)}

    def row(self, pointer: Argument) -> ir.Value:
        """A memref of the operand's current row. If its elements lie apart, it spans all of them."""
        tensor = self.interface.tensor(pointer)
        if tensor.layout == SHUFFLED:
            width = tensor.stored_shape((1, tensor.shape[1] or 0))[1]
            (row,) = self._indices
            offset = row // SHUFFLE_ROWS * (SHUFFLE_ROWS * width) + row % 16 * 4 + row % SHUFFLE_ROWS // 16
            return self._view(pointer, offset, index(SHUFFLE_ROWS * width))
        if self.interface.is_workspace(pointer) and pointer.kind == "output":
            return self._view(pointer, self._row * self.length, self.length)
        offset, missing_axes = index(0), self.interface.missing_axes(pointer)
        for stride in self.interface.strides(pointer):
            if (axis := missing_axes + (stride.axis or 0)) < len(self._indices):
                offset += self._indices[axis] * self._arguments[stride]
        if (grain := self.interface.grain(pointer)) > 1 or self.interface.is_workspace(pointer):
            return self._view(pointer, offset, self.place_of_group(pointer, self.length // grain - 1) + 1)
        return self._view(pointer, offset, self.length // tensor.element.per_byte if grain else index(1))

    def place_of_group(self, pointer: Argument, group: Value) -> Value:
        """Where in `row(pointer)` a group's scale goes, or a slice's sum is."""
        if self.interface.tensor(pointer).layout == SHUFFLED:
            tile = SHUFFLE_ROWS * SHUFFLE_COLUMNS
            return group // SHUFFLE_COLUMNS * tile + group % 4 * 64 + group % SHUFFLE_COLUMNS // 4 * 2
        return group * self._arguments[self.interface.strides(pointer)[-1]]

    def table_row(self, position: int, place: Value) -> ir.Value:
        """A memref of a table's row, or of its nearest one: no position may lead outside the tensor."""
        pointer, last = Argument("input", position), self._size(position, 0) - 1
        place = place.apply(arith.index_cast, last.type)
        place = select(place < 0, 0, select(place > last, last, place))
        offset = sum(
            (place * self._arguments[stride] for stride in self.interface.strides(pointer)), index(0)
        )
        return self._view(pointer, offset, self._size(position, 1))

    def _view(self, pointer: Argument, offset: Value, size: Value) -> ir.Value:
        dynamic, base = ir.ShapedType.get_dynamic_size(), self._arguments[pointer]
        type_ = ir.MemRefType.get([dynamic], base.element, ir.StridedLayoutAttr.get(dynamic, [1]))
        return memref.reinterpret_cast(type_, base.ir, [offset.ir], [size.ir], [], [dynamic], [dynamic], [1])
