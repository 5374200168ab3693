"""Checks the shapes of a kernel's inputs and works out those of its results, whatever the target."""

import math
from collections.abc import Mapping, Sequence

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.limits import MAX_ROW_LENGTH
from norm_mlir.dialect.ops import Role
from norm_mlir.dialect.types import PARTIAL_SUMS, TILINGS, Shape, Tensor, format_shape
from norm_mlir.lowering.abi import MAX_ROWS
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.runtime.arrays import View
from norm_mlir.runtime.overlap import are_same_elements, share_memory

Sizes = tuple[int, ...]


class KernelShapes:
    """What a kernel asks of its tensors. It keeps no IR, so it can be used without the compiler's lock."""

    def __init__(self, program: RowProgram) -> None:
        self.name, self.x, self.streamed = program.name, program.x, program.streamed
        self.scalars: Sequence[int] = [
            position for position in program.used if program.roles[position] is Role.SCALAR
        ]
        self.used = [position for position in program.used if position not in self.scalars]
        self.inputs, self.outputs = program.input_types, program.output_types
        self.summed, self.adds_slices = program.summed, program.adds_slices
        self.pooled: Sequence[int] = program.pooled
        self._tables, self._grains = program.tables, program.output_grains
        self._resized, self._length = program.resized, program.shape[-1]
        self.caches: Mapping[int, int] = program.caches
        """For each result that is written at slots, the input whose elements it starts with."""
        self._placements = {position: op.placement for position, op in program.stores.items()}
        self._length_multiple = program.length_multiple
        self._declared_sums = program.sums[0].sum_shape if program.sums else ()

    def rows_of(self, x: Sizes) -> Sizes:
        """Returns the kernel's shape, which is x's unless the kernel reads only some of x's columns."""
        return (*x[:-1], self._length or 0) if self.x in self._resized else x

    def check(self, shapes: Sequence[Sizes], names: Sequence[str]) -> None:
        """Checks the sizes of the inputs that their types leave open."""
        if self.adds_slices:
            return
        whole, x = self.rows_of(shapes[self.x]), names[self.x]
        if not 1 <= whole[-1] <= MAX_ROW_LENGTH:
            raise NormError(f"{x} must have rows of 1 to {MAX_ROW_LENGTH} elements, but has {whole[-1]}")
        if whole[-1] % self._length_multiple:
            raise NormError(
                f"{x} has rows of {whole[-1]}, "
                f"but its groups or packed codes need a multiple of {self._length_multiple}"
            )
        for position in self.used:
            if position in self._tables:
                if not shapes[position][0]:
                    raise NormError(f"{names[position]} must have at least one row")
                continue
            declared = self.inputs[position].shape
            rows = (*whole[:-1], declared[-1] or 0) if position in self._resized else whole
            if shapes[position] != (expected := sizes_within(declared, rows)):
                raise NormError(
                    f"{names[position]} must have shape {format_shape(expected)} to match {x}, "
                    f"but has {format_shape(shapes[position])}"
                )
        if self.summed is not None:
            self._check_sums(whole, x)
        for output, position in self.caches.items():
            placement, shape, name = self._placements[output], shapes[position], names[position]
            for axis, own in placement.followed.items():
                if shape[own] != whole[axis]:
                    found = f"but has shape {format_shape(shape)}"
                    raise NormError(
                        f"{name} must have size {whole[axis]} on axis {own} to match {x}, {found}"
                    )
            if not 1 <= (count := math.prod(shape[axis] for axis in placement.slot_axes)) <= MAX_ROWS:
                raise NormError(f"{name} must have from 1 to {MAX_ROWS} slots, but has {count}")

    def _check_sums(self, whole: Sizes, x: str) -> None:
        declared, (steps, shape) = self._declared_sums, self.sums_of(whole)
        if shape[-1] != whole[-1] or any(size not in (None, found) for size, found in zip(declared, shape)):
            cause = f"whose rows cannot be summed to {format_shape(declared)}"
            raise NormError(f"{x} has shape {format_shape(whole)}, {cause}")
        if steps > MAX_ROWS:
            raise NormError(f"{x} has {steps} rows to sum, but the limit is {MAX_ROWS}")

    def sums_of(self, whole: Sizes) -> tuple[int, Sizes]:
        """Returns how many rows each sum runs over and the sums' shape, if x has the shape `whole`."""
        return math.prod(whole[axis] for axis in self.summed or ()), sizes_within(self._declared_sums, whole)

    def result_shapes(self, shapes: Sequence[Sizes], slices: int) -> list[Sizes]:
        """Returns the results' stored shapes for inputs of these shapes. It guards no symbolic size."""
        whole = self.rows_of(shapes[self.x])
        if self.adds_slices:
            return [whole[:-1]] * len(self.outputs)

        def shape_at(position: int) -> Sizes:
            if position in self.caches:
                return shapes[self.caches[position]]
            if self.outputs[position].layout == PARTIAL_SUMS:
                return (*sizes_within(self._declared_sums, whole), slices)
            return result_shape(self.outputs[position], self._grains[position], whole)

        return list(map(shape_at, range(len(self.outputs))))

    def can_write(self, position: int, view: View) -> bool:
        """Returns whether the kernel can store the result at `position` into `view`."""
        if view.address % view.element.size:
            return False
        if self.outputs[position].layout in TILINGS:
            return view.strides == (view.shape[1], 1)
        if self.outputs[position].layout == PARTIAL_SUMS:
            return _has_packed_slices(view)
        return not view.needs_copy or self._grains[position] > 1

    def would_overwrite(self, position: int, operand: View, output: int, result: View) -> bool:
        """Returns whether storing an `output` could change the input at `position` before it is read.

        The one safe overlap is an input of x's own shape with the very same elements, since each row of it
        is read before that row is stored.
        """
        is_in_place = position in self.streamed and position not in self._resized
        is_in_place = is_in_place and output not in self.caches and are_same_elements(operand, result)
        return not is_in_place and share_memory(operand, result)


def result_shape(type_: Tensor, grain: int, whole: Sizes) -> Sizes:
    """Returns the stored shape of a result that has a row for each of x's, if x has the shape `whole`."""
    return type_.stored_shape((*whole[:-1], type_.shape[-1] or whole[-1] // grain))


def _has_packed_slices(workspace: View) -> bool:
    """Returns whether a workspace's slices, its last axis, are packed and lie one after another."""
    shape = workspace.shape[:-1]
    packed = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))] + [math.prod(shape)]
    return all(size == 1 or a == b for size, a, b in zip(workspace.shape, workspace.strides, packed))


def sizes_within(declared: Shape, whole: Sizes) -> Sizes:
    """Returns the sizes of a tensor of the shape `declared` that broadcasts to `whole`."""
    ends = whole[len(whole) - len(declared) :]
    return tuple(1 if size == 1 else found for size, found in zip(declared, ends))
