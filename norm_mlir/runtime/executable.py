"""A compiled kernel as the runtime sees it, whether the processor, a GPU or the simulator runs it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.lowering.pipeline.stages import Build
from norm_mlir.runtime.arrays import Place, View
from norm_mlir.runtime.launches import Launch, recorders
from norm_mlir.runtime.pieces import Piece

if TYPE_CHECKING:
    from norm_mlir._simulator import Counts


class Executable:
    def __init__(self, build: Build) -> None:
        (self.interface,) = build.interfaces
        self.binary: bytes = build.products["binary"]
        self.block = self.interface.schedule.block

    def rows_per_launch(self, rows: int, row_length: int) -> int:
        return self.interface.max_rows

    def run(self, pieces: Sequence[Piece], views: Sequence[View], place: Place) -> None:
        """Launches each piece. `views` are the tensors behind the pointer arguments."""
        addresses, schedule = [view.address for view in views], self.interface.schedule
        for piece in pieces:
            grid, values = ceil_div(piece.rows, schedule.rows_per_block), piece.values(addresses)
            counts = self.launch(grid, values, views, place)
            if recorders:
                self.record(piece.rows, grid, values, counts)

    def record(self, rows: int, grid: int, values: Sequence[int], counts: "Counts | None" = None) -> None:
        name, target = self.interface.name, self.interface.schedule.target
        for launches in list(recorders.values()):
            launches.append(Launch(name, target, rows, grid, self.block, tuple(values), counts))

    def launch(self, grid: int, values: list[int], views: Sequence[View], place: Place) -> "Counts | None":
        raise NotImplementedError
