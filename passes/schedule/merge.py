"""The schedule of the kernel that merges attention's splits."""

from dataclasses import dataclass

from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.attention import head_size
from norm_mlir.passes.schedule.record import MAX_CHUNKS, HeadSchedule
from norm_mlir.passes.targets import find_target
from norm_mlir.passes.tile_program import TileProgram

MOST_TOGETHER = 16
"""The most splits that a thread loads together."""


@dataclass(frozen=True)
class MergeSchedule(HeadSchedule):
    """Each thread takes one vector of one row, and walks that row's splits in order."""

    vector_width: int
    chunks: int
    """The splits that a thread loads together."""
    dependent_launch: bool = False
    waves_per_eu: int = 0

    @property
    def waves(self) -> int:
        return 128 // self.unit.lanes if find_target(self.target).is_gpu else 1

    def check(self) -> None:
        super().check()
        if self.vector_width != merged_width(self.target, self.row_length):
            raise NormError(f"vector_width must be {merged_width(self.target, self.row_length)}")
        if not 1 <= self.chunks <= MAX_CHUNKS:
            raise NormError(f"chunks must be from 1 to {MAX_CHUNKS}, but is {self.chunks}")


def merged_width(target: str, row_length: int) -> int:
    """Returns how many of a row's columns one thread merges."""
    return 4 if find_target(target).is_gpu else row_length


def schedule_merge(program: TileProgram, options: ScheduleOptions) -> MergeSchedule:
    target, length = find_target(options.target), head_size(program.types["out"], options)
    alignment, chunks = (
        (options.alignment, min(options.splits or MOST_TOGETHER, MOST_TOGETHER)) if target.is_gpu else (1, 1)
    )
    width, budget = merged_width(target.name, length), target.heuristics.tiles.merge_waves_per_eu
    return MergeSchedule(target.name, length, alignment, width, chunks, target.dependent_launch, budget)
