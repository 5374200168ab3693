"""The search space of one kernel: its default schedule, and the steps from a schedule to its neighbours."""

from collections.abc import Callable, Iterable
from functools import partial

from norm_mlir._measure.cases import Case
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import ceil_div, round_up
from norm_mlir.lowering.kinds import AttachSchedule
from norm_mlir.lowering.pipeline.stages import mlir_stages
from norm_mlir.passes.kernels import kernels
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule import ScheduleOptions, choose
from norm_mlir.passes.schedule.pins import PINNABLE, Entry, Pins, Tuning, kernel_key
from norm_mlir.passes.schedule.record import MAX_ACCESS, Schedule
from norm_mlir.passes.targets import Target
from norm_mlir.passes.targets.records import CACHE_HINTS, MAX_BLOCK

Coordinate = Callable[[Schedule], Iterable[Pins]]
"""One direction of the search. It returns the pins of the schedules that are one step from a given one."""

_MOST_HELD = 128
"""The most elements that a thread may hold. More would be slow to compile, and would then spill."""


def pins_of(schedule: Schedule, names: Iterable[str] = PINNABLE) -> Pins:
    return {name: getattr(schedule, name) for name in names}


def pinning(schedule: Schedule) -> Tuning:
    """Returns a tuning that gives every kernel this schedule."""
    return Tuning((Entry(tuple(pins_of(schedule).items())),))


class Space:
    def __init__(self, case: Case, target: Target) -> None:
        self._target, self._length = target, case.shape[-1]
        with session():
            self._module = parse(case.text)
            for step in mlir_stages(ScheduleOptions(target.name)).values():
                if isinstance(step, AttachSchedule):
                    break
                step.run(self._module.operation)
            found = kernels(self._module.operation, AttachSchedule.name)
            programs = [RowProgram(kernel, AttachSchedule.name) for kernel in found]
            # The launch that adds up a workspace is small, and takes no tuning.
            (self._program,) = [program for program in programs if not program.adds_slices]
            self.key = kernel_key(self._program)
            self._has_sums = bool(self._program.sums)
        self.default = self._schedule({})

    def _schedule(self, pins: Pins) -> Schedule:
        with session():
            schedule = choose(self._program, self._length, MAX_ACCESS, self._target, pins)
        schedule.check()
        return schedule

    def neighbours(self, schedule: Schedule, coordinate: Coordinate) -> list[Schedule]:
        """Returns the valid schedules that are one step from `schedule` along `coordinate`."""
        found = []
        for pins in coordinate(schedule):
            try:
                neighbour = self._schedule(pins)
            except NormError:
                continue
            if not self._target.is_gpu or neighbour.chunks * neighbour.vector_width <= _MOST_HELD:
                found.append(neighbour)
        return list(dict.fromkeys(found))

    def coordinates(self, sees_caches: bool) -> list[Coordinate]:
        """Returns the coordinates, most important first. Cache settings need a judge that `sees_caches`."""
        if not self._target.is_gpu:
            return [self._widths, _chunks, self._residence]
        caches: list[Coordinate] = (
            [partial(_varied, "cache_hint", CACHE_HINTS), _direction] if sees_caches else []
        )
        ahead = partial(_varied, "lookahead", (False, True)) if self._has_sums else _warming
        return [
            self._threads,
            _rows,
            ahead,
            *caches,
            self._residence,
            _chunks,
            _prefetch,
            self._waves,
            self._widths,
        ]

    def _threads(self, schedule: Schedule) -> Iterable[Pins]:
        """Tries the two nearest thread counts on each side, among powers of two and those the row fills."""
        wave, vectors = self._target.wave, ceil_div(self._length, schedule.vector_width)
        powers = {1 << bits for bits in range(MAX_BLOCK.bit_length())}
        filling = {round_up(ceil_div(vectors, chunks), wave) for chunks in (1, 2, 3, 4, 6, 8)}
        counts = sorted(count for count in powers | filling if count <= MAX_BLOCK and count < 2 * vectors)
        fewer = [count for count in counts if count < schedule.threads_per_row]
        more = [count for count in counts if count > schedule.threads_per_row]
        kept = pins_of(schedule, ("vector_width", "resident", "cache_hint"))
        return [{**kept, "threads_per_row": count} for count in (*fewer[-2:], *more[:2])]

    def _widths(self, schedule: Schedule) -> Iterable[Pins]:
        kept, width = pins_of(schedule, ("threads_per_row", "resident", "cache_hint")), schedule.vector_width
        return [
            {**kept, "vector_width": other}
            for other in (width // 2, width * 2)
            # On a GPU, one that does not divide the row would leave packed rows misaligned.
            if other and not (self._target.is_gpu and self._length % other)
        ]

    def _residence(self, schedule: Schedule) -> Iterable[Pins]:
        return [{**pins_of(schedule, ("threads_per_row", "vector_width")), "resident": not schedule.resident}]

    def _waves(self, schedule: Schedule) -> Iterable[Pins]:
        most = self._target.max_waves
        return _varied("waves_per_eu", (0, most // 2, most * 3 // 4, most), schedule)


def _varied(name: str, values: Iterable[object], schedule: Schedule) -> Iterable[Pins]:
    return [{**pins_of(schedule), name: value} for value in values]


def _rows(schedule: Schedule) -> Iterable[Pins]:
    rows = schedule.rows_per_block
    return _varied("rows_per_block", (rows // 4, rows // 2, rows * 2), schedule)


def _warming(schedule: Schedule) -> Iterable[Pins]:
    return _varied("warm_rows", (0, 1, 17, 65, 257), schedule)


def _direction(schedule: Schedule) -> Iterable[Pins]:
    return _varied("backwards", () if schedule.resident else (False, True), schedule)


def _chunks(schedule: Schedule) -> Iterable[Pins]:
    if schedule.resident:  # Then they follow from the threads.
        return []
    kept = pins_of(schedule, (name for name in PINNABLE if name != "prefetch"))
    return [{**kept, "chunks": chunks} for chunks in (schedule.chunks // 2, schedule.chunks * 2) if chunks]


def _prefetch(schedule: Schedule) -> Iterable[Pins]:
    return _varied("prefetch", (0, schedule.chunks - 1, 2 * schedule.chunks - 1), schedule)
