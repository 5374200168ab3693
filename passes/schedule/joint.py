"""Schedules the parts of a joint kernel, whose workgroups must all have one size."""

from collections.abc import Sequence
from dataclasses import replace

from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule import ScheduleOptions, choose, schedule_rows
from norm_mlir.passes.schedule.record import Schedule
from norm_mlir.passes.targets import find_target


def schedule_parts(programs: Sequence[RowProgram], options: ScheduleOptions) -> list[Schedule]:
    """Returns each part's own schedule, changed as little as a common workgroup size allows.

    A row of several waves needs a workgroup to itself, so the widest such row sets the size.
    """
    target, alone = find_target(options.target), [schedule_rows(program, options) for program in programs]
    widest = max(schedule.threads_per_row for schedule in alone)
    block = widest if widest > target.wave else max(schedule.block for schedule in alone)
    is_dependent = all(schedule.dependent_launch for schedule in alone)

    def fitted(program: RowProgram, own: Schedule) -> Schedule:
        if target.wave < own.threads_per_row < block or block % own.threads_per_row:
            own = choose(program, own.row_length, own.alignment, target, {"threads_per_row": block})
        return replace(own, rows_per_block=block // own.threads_per_row, dependent_launch=is_dependent)

    return list(map(fitted, programs, alone))
