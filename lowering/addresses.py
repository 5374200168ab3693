"""Where the current row of each operand is."""

from collections.abc import Mapping

from norm_mlir.dialect.bindings import arith, ir, memref
from norm_mlir.dialect.types import SHUFFLE_COLUMNS, SHUFFLE_ROWS, SHUFFLED, Tensor
from norm_mlir.dialect.values import Value, index, integer, select
from norm_mlir.lowering.interface import Argument, Interface


def memory_element(tensor: Tensor) -> ir.Type:
    """LLVM has no 8-bit or 4-bit floats, and a truth value takes a byte."""
    return integer(8) if tensor.element.size == 1 else tensor.element.type


class Addresses:
    def __init__(self, interface: Interface, arguments: Mapping[Argument, Value], row: Value) -> None:
        self.interface, self._arguments = interface, arguments
        self._shape = interface.inputs[interface.x].shape
        known = interface.schedule.row_length
        self.length = index(known) if known else self._size(interface.x, len(self._shape) - 1)
        if interface.schedule.max_length or interface.schedule.length_multiple > 1:
            # This changes no valid length. It shows LLVM that masks take 32 bits and whole vectors.
            step, longest = interface.schedule.length_multiple, interface.schedule.lengths[-1]
            self.length = (self.length & ((1 << longest.bit_length()) - 1)) // step * step
        self._indices = self._split(row)

    def is_given(self, pointer: Argument) -> Value:
        """Whether the pointer is not null."""
        return Value(memref.extract_aligned_pointer_as_index(self._arguments[pointer].ir)).equals(0) ^ 1

    def _size(self, position: int, axis: int) -> Value:
        size = self.interface.inputs[position].shape[axis]
        # A kernel with an empty axis is never launched, but must not divide by a constant 0.
        return self._arguments[Argument("size", position, axis)] if size is None else index(size or 1)

    def _split(self, row: Value) -> list[Value]:
        """The row's index on each leading axis. GPUs divide in software, and far faster in 32 bits."""
        axes = len(self._shape) - 1
        if axes <= 1:
            return [row] * axes
        rest, indices = row.apply(arith.index_castui, integer(32)), []
        for axis in range(axes - 1, 0, -1):
            size = self._size(self.interface.x, axis).apply(arith.index_castui, integer(32))
            indices.append(rest % size)
            rest = rest // size
        return [part.apply(arith.index_castui, row.type) for part in (rest, *reversed(indices))]

    def row(self, pointer: Argument) -> ir.Value:
        """A memref of the operand's current row. For scales by group, it spans all that the row's are in."""
        tensor = self.interface.tensor(pointer)
        if tensor.layout == SHUFFLED:
            width = tensor.stored_shape((1, tensor.shape[1] or 0))[1]
            (row,) = self._indices
            offset = row // SHUFFLE_ROWS * (SHUFFLE_ROWS * width) + row % 16 * 4 + row % SHUFFLE_ROWS // 16
            return self._view(pointer, offset, index(SHUFFLE_ROWS * width))
        offset, missing_axes = index(0), len(self._shape) - len(tensor.shape)
        for stride in self.interface.strides(pointer):
            if (axis := missing_axes + (stride.axis or 0)) < len(self._indices):
                offset += self._indices[axis] * self._arguments[stride]
        if (grain := self.interface.grain(pointer)) > 1:
            return self._view(pointer, offset, self.place_of_group(pointer, self.length // grain - 1) + 1)
        return self._view(pointer, offset, self.length // tensor.element.per_byte if grain else index(1))

    def place_of_group(self, pointer: Argument, group: Value) -> Value:
        """Where in `row(pointer)` a group's scale goes."""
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
