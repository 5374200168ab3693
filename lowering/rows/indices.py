"""Computes the current row's length, and its index on each leading axis of x."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence

from norm_mlir.dialect.bindings import arith
from norm_mlir.dialect.values import Value, index, integer
from norm_mlir.lowering.abi import Argument, Interface


def _product(sizes: Iterable[Value]) -> Value:
    return functools.reduce(operator.mul, sizes, index(1))


class RowIndices:
    def __init__(
        self, interface: Interface, arguments: Mapping[Argument, Value], row: Value, step: Value | None
    ) -> None:
        """Computes the indices. If the kernel sums, `row` is the workspace's and `step` counts the terms."""
        self._interface, self._arguments = interface, arguments
        self._shape = interface.inputs[interface.x].shape
        known = interface.schedule.row_length
        self.length = index(known) if known else self.size(interface.x, len(self._shape) - 1)
        if interface.schedule.max_length or interface.schedule.length_multiple > 1:
            # This changes no valid length. It shows LLVM that masks take 32 bits and whole vectors.
            unit, longest = interface.schedule.length_multiple, interface.schedule.lengths[-1]
            self.length = (self.length & ((1 << longest.bit_length()) - 1)) // unit * unit
        leading, summed = range(len(self._shape) - 1), interface.summed
        if summed is None:
            indices = self.split(row, interface.x, leading)
        else:
            kept = [axis for axis in leading if axis not in summed]
            sharing = self.count(interface.x, kept)
            self.step = row // sharing if step is None else step
            indices = self.split(row % sharing, interface.x, kept) | self.split(
                self.step, interface.x, summed
            )
        self.leading = [indices[axis] for axis in leading]

    def steps(self) -> Value:
        """Returns how many rows each sum runs over."""
        axes = self._interface.summed or ()
        sizes = (index(0) if self._shape[axis] == 0 else self.size(self._interface.x, axis) for axis in axes)
        return _product(sizes)

    def size(self, position: int, axis: int) -> Value:
        size = self._interface.inputs[position].shape[axis]
        # A kernel with an empty axis is never launched, but must not divide by a constant 0.
        return self._arguments[Argument("size", position, axis)] if size is None else index(size or 1)

    def count(self, position: int, axes: Iterable[int]) -> Value:
        """Returns the product of an input's sizes on `axes`."""
        return _product(self.size(position, axis) for axis in axes)

    def split(self, row: Value, position: int, axes: Sequence[int]) -> dict[int, Value]:
        """Splits `row` into an index on each of an input's `axes`, in 32 bits, where GPUs divide faster."""
        if len(axes) <= 1:
            return dict.fromkeys(axes, row)
        rest, indices = row.apply(arith.index_castui, integer(32)), []
        for axis in reversed(axes[1:]):
            size = self.size(position, axis).apply(arith.index_castui, integer(32))
            indices.append(rest % size)
            rest = rest // size
        parts = (rest, *reversed(indices))
        return {axis: part.apply(arith.index_castui, row.type) for axis, part in zip(axes, parts)}
