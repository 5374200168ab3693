"""One kernel of a program, compiled on demand for each row length and alignment that it meets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import to_bytecode
from norm_mlir.dialect.diagnostics import Source, located_in
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import PARTIAL_SUMS, SHUFFLED, Shape, format_shape
from norm_mlir.lowering.interface import MAX_ROWS, Interface
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule_config import MAX_ACCESS, MAX_ROW_LENGTH
from norm_mlir.passes.summing import FEW_SLICES, count_slices
from norm_mlir.passes.tuning import Tuning
from norm_mlir.runtime.arrays import Place, View
from norm_mlir.runtime.compiling import compile_kernel
from norm_mlir.runtime.devices import Machine
from norm_mlir.runtime.executable import Executable
from norm_mlir.runtime.launches import Piece, count_rows, pieces, strides_of

_REMEMBERED_LAYOUTS = 1024


class _Plan(NamedTuple):
    executable: Executable
    pieces: list[Piece]


class Kernel:
    def __init__(self, function: ir.OpView, machine: Machine, source: Source, tuning: Tuning) -> None:
        """`function` is a row program. Nothing of it is kept but its bytecode."""
        program = RowProgram(function, "norm-schedule")
        self.name, self.x, self.used = program.name, program.x, program.used
        self.inputs, self.outputs = program.input_types, program.output_types
        self.output_grains = [program.output_grain(output) for output in program.outputs]
        self.streamed, self._tables = program.streamed, program.tables
        self._summed, self.adds_slices = program.summed, program.adds_slices
        self._row_multiple = math.lcm(*program.groups, *(output.element.per_byte for output in self.outputs))
        self._machine, self._source, self._tuning = machine, source, tuning
        self._bytecode = to_bytecode(function.operation)
        self._plans: dict[tuple[object, ...], _Plan] = {}

    def output_shapes(self, shapes: Sequence[tuple[int, ...]], names: Sequence[str]) -> list[tuple[int, ...]]:
        """The stored shapes of the results, after checking the sizes that the types left open."""
        whole = shapes[self.x]
        if self.adds_slices:
            return [whole[:-1]] * len(self.outputs)
        if not 1 <= whole[-1] <= MAX_ROW_LENGTH:
            raise NormError(
                f"{names[self.x]} must have rows of 1 to {MAX_ROW_LENGTH} elements, but has {whole[-1]}"
            )
        if whole[-1] % self._row_multiple:
            raise NormError(
                f"{names[self.x]} has rows of {whole[-1]}, "
                f"but its groups or packed codes need a multiple of {self._row_multiple}"
            )
        for position in self.used:
            if position in self._tables:
                if not shapes[position][0]:
                    raise NormError(f"{names[position]} must have at least one row")
                continue
            if shapes[position] != (expected := _within(self.inputs[position].shape, whole)):
                raise NormError(
                    f"{names[position]} must have shape {format_shape(expected)} to match {names[self.x]}, "
                    f"but has {format_shape(shapes[position])}"
                )
        return [
            self._workspace_shape(output.shape[:-1], whole, names[self.x])
            if output.layout == PARTIAL_SUMS
            else output.stored_shape((*whole[:-1], whole[-1] // grain if grain else 1))
            for output, grain in zip(self.outputs, self.output_grains)
        ]

    def _workspace_shape(self, declared: Shape, whole: tuple[int, ...], name: str) -> tuple[int, ...]:
        shape, steps = _within(declared, whole), math.prod(whole[axis] for axis in self._summed or ())
        if shape[-1] != whole[-1] or any(size not in (None, found) for size, found in zip(declared, shape)):
            cause = f"whose rows cannot be summed to {format_shape(declared)}"
            raise NormError(f"{name} has shape {format_shape(whole)}, {cause}")
        if steps > MAX_ROWS:
            raise NormError(f"{name} has {steps} rows to sum, but the limit is {MAX_ROWS}")
        schedule = self._executable(whole[-1], MAX_ACCESS, self._tuned(whole)).interface.schedule
        return (*shape, count_slices(schedule, self._machine.compute_units, steps, math.prod(shape[:-1])))

    def can_write(self, position: int, view: View) -> bool:
        """Whether the kernel can address `view` as that result."""
        if view.address % view.element.size:
            return False
        if self.outputs[position].layout == SHUFFLED:
            return view.strides == (view.shape[1], 1)
        return not view.needs_copy or self.output_grains[position] > 1

    def run(self, inputs: Sequence[View], outputs: Sequence[View], place: Place) -> None:
        # Sums over no rows are zeros, which still have to be written.
        if 0 in inputs[self.x].shape and all(0 in view.shape for view in outputs if self._summed is not None):
            return
        views = [*(inputs[position] for position in self.used), *outputs]
        plan = self.plan(inputs, outputs, views)
        plan.executable.run(plan.pieces, views, place)

    def plan(self, inputs: Sequence[View], outputs: Sequence[View], views: Sequence[View]) -> _Plan:
        """The launches for tensors laid out as these. `views` are those behind the pointer arguments."""
        layout = tuple((view.shape, view.strides, view.address % MAX_ACCESS) for view in views)
        plan = self._plans.get(layout)
        if plan is None:
            if len(self._plans) >= _REMEMBERED_LAYOUTS:
                self._plans.clear()
            plan = self._plans[layout] = self._plan(inputs, outputs, views)
        return plan

    def _plan(self, inputs: Sequence[View], outputs: Sequence[View], views: Sequence[View]) -> _Plan:
        shape = inputs[self.x].shape
        length, tuning = shape[-1], self._tuned(shape)
        executable = self._executable(length, MAX_ACCESS, tuning)
        if (alignment := _alignment(views, executable.interface)) < MAX_ACCESS:
            executable = self._executable(length, alignment, tuning)
        if length not in (served := executable.interface.schedule.lengths):
            fixed = f"{served[0]} to {served[-1]} by steps of {served.step}" if served[1:] else served[0]
            raise NormError(
                f"@{self.name} is scheduled for rows of {fixed} elements, but these have {length}"
            )
        rows = count_rows(executable.interface, inputs, outputs)
        max_rows = executable.rows_per_launch(rows, math.prod(shape) // rows)
        return _Plan(executable, pieces(executable.interface, inputs, outputs, max_rows))

    def _tuned(self, shape: tuple[int, ...]) -> Tuning:
        return self._tuning.narrowed(self._machine.target.name, math.prod(shape[:-1]), shape[-1])

    def _executable(self, length: int, alignment: int, tuning: Tuning) -> Executable:
        if self.adds_slices:  # Two kernels serve every number of slices.
            length = FEW_SLICES if length <= FEW_SLICES else MAX_ROW_LENGTH
        with located_in(self._source):
            return compile_kernel(self._bytecode, self._machine, length, alignment, tuning)


def _within(declared: Shape, whole: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a tensor that is declared so, if it broadcasts to `whole`."""
    ends = whole[len(whole) - len(declared) :]
    return tuple(1 if size == 1 else found for size, found in zip(declared, ends))


def _alignment(views: Sequence[View], interface: Interface) -> int:
    """The alignment of the worst row among those that the kernel would misread; `MAX_ACCESS` if none."""
    worst = MAX_ACCESS
    for pointer, view in zip(interface.arguments, views):
        if interface.is_workspace(pointer):  # It is our own, and packed.
            continue
        strides = (stride * view.element.size for stride in strides_of(view)[:-1])
        if (found := math.gcd(MAX_ACCESS, view.address, *strides)) < interface.alignment(pointer):
            worst = min(worst, found)
    return worst
