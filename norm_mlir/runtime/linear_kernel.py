"""A kernel of linear layers in a program, compiled on demand for each K, tile and alignment."""

import math
from collections.abc import Sequence

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.ops import MAX_FEATURES
from norm_mlir.dialect.types import format_shape
from norm_mlir.lowering.abi import MAX_ROWS
from norm_mlir.passes.linear_program import LinearProgram, read_linears
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.linear import rows_of_tile
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.runtime.arrays import View
from norm_mlir.runtime.shapes import Sizes, sizes_within
from norm_mlir.runtime.tile_kernel import TileKernel


class JitLinear(TileKernel):
    program: LinearProgram
    _read = staticmethod(read_linears)

    def check(self, shapes: Sequence[Sizes], names: Sequence[str]) -> None:
        *leading, length = shapes[self.x]
        if (rows := math.prod(leading)) > MAX_ROWS // 2:
            raise NormError(f"{names[self.x]} has {rows} rows, but the limit is {MAX_ROWS // 2}")
        for side, whole in self.program.sides(shapes):
            giver = names[side.weights[0] if side.weights else self.x]
            if not 1 <= whole[-1] <= MAX_FEATURES:
                sizes = "rows" if side.weights else "columns"
                raise NormError(f"{giver} must have 1 to {MAX_FEATURES} {sizes}, but has {whole[-1]}")
            wanted = [(i, sizes_within(self.inputs[i].shape, whole)) for i in side.inputs]
            for position, shape in (*((i, (whole[-1], length)) for i in side.weights), *wanted):
                if shapes[position] != shape:
                    others = dict.fromkeys(name for name in (names[self.x], giver) if name != names[position])
                    raise NormError(
                        f"{names[position]} must have shape {format_shape(shape)} to match "
                        f"{' and '.join(others)}, but has {format_shape(shapes[position])}"
                    )

    def slices(self, shapes: Sequence[Sizes]) -> int:
        return 0

    def result_shapes(self, shapes: Sequence[Sizes], slices: int) -> list[Sizes]:
        return self.program.result_shapes(shapes)

    def is_idle(self, inputs: Sequence[View], outputs: Sequence[View]) -> bool:
        return 0 in inputs[self.x].shape

    def _options(self, shapes: Sequence[Sizes]) -> ScheduleOptions:
        (*leading, length), target = shapes[self.x], self.machine.target
        tuning = self._tuning.narrowed(target.name, rows := math.prod(leading), length)
        return ScheduleOptions(target.name, MAX_ACCESS, length, tuning, rows_of_tile(rows, target))

    def _work(self, shapes: Sequence[Sizes]) -> int:
        columns = sum(shapes[i][0] for i in self.program.weights)
        return math.prod(shapes[self.x]) * columns
