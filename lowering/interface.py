"""The calling convention of a kernel, which the emitter, the runtime and the manifest all read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from norm_mlir.dialect.types import Tensor
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule_config import Schedule

_T = TypeVar("_T")

_MAX_THREADS = (1 << 32) - 1
"""HIP counts a launch's threads in 32 bits."""
MAX_ROWS = (1 << 31) - 1
"""CUDA's limit on workgroups. It also lets a kernel split a row's number into indices in 32 bits."""


@dataclass(frozen=True)
class Argument:
    """One 64-bit argument: a pointer, the number of rows, a size of x, or a stride in elements."""

    kind: Literal["input", "output", "rows", "size", "input_stride", "output_stride"]
    index: int | None = None
    axis: int | None = None


@dataclass(frozen=True)
class Interface:
    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    x: int
    """The input whose shape is the kernel's."""
    arguments: tuple[Argument, ...]
    schedule: Schedule

    @staticmethod
    def of(program: RowProgram, schedule: Schedule) -> "Interface":
        inputs, outputs = program.input_types, program.output_types
        # The first axis's size follows from the number of rows.
        sizes = [axis for axis in range(1, len(program.shape) - 1) if program.shape[axis] is None]
        if not schedule.row_length:
            sizes.append(len(program.shape) - 1)
        arguments = (
            *(Argument("input", i) for i in program.used),
            *(Argument("output", i) for i in range(len(outputs))),
            Argument("rows"),
            *(Argument("size", program.x, axis) for axis in sizes),
            *(Argument("input_stride", i, axis) for i in program.used for axis in strided_axes(inputs[i])),
            *(Argument("output_stride", i, axis) for i, t in enumerate(outputs) for axis in strided_axes(t)),
        )
        return Interface(program.name, inputs, outputs, program.x, arguments, schedule)

    def pointers(self, inputs: Sequence[_T], outputs: Sequence[_T]) -> list[_T]:
        """The tensors behind the pointer arguments, in order."""
        return [*(inputs[a.index or 0] for a in self.arguments if a.kind == "input"), *outputs]

    @property
    def max_rows(self) -> int:
        """The most rows that one launch may cover."""
        schedule = self.schedule
        return min(_MAX_THREADS // schedule.block * schedule.rows_per_block, MAX_ROWS)


def strided_axes(tensor: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape[:-1]) if size != 1]
