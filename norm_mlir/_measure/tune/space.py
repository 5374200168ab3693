"""The search space of a kernel on rows: its default schedule, and the steps to a schedule's neighbours."""

from collections.abc import Callable, Iterable

from norm_mlir._measure.cases import Case
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import ceil_div, round_up
from norm_mlir.lowering.kinds import AttachSchedule
from norm_mlir.lowering.pipeline.stages import mlir_stages
from norm_mlir.passes.kernels import kernels
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule import ScheduleOptions, choose
from norm_mlir.passes.schedule.pins import ROW_PINS, Entry, Pins, Tuning, kernel_key, pinnable
from norm_mlir.passes.schedule.record import MAX_ACCESS, KernelSchedule, Schedule
from norm_mlir.passes.targets import Target
from norm_mlir.passes.targets.records import CACHE_HINTS, MAX_BLOCK

Coordinate = Callable[[Schedule], Iterable[Pins]]
"""One direction of the search. It returns the pins of the schedules that are one step from a given one."""

_MOST_HELD = 128
"""The most elements that a thread may hold. More would be slow to compile, and would then spill."""


def pins_of(schedule: KernelSchedule, names: Iterable[str] | None = None) -> Pins:
    return {name: getattr(schedule, name) for name in (pinnable(type(schedule)) if names is None else names)}


def pinning(schedule: KernelSchedule, key: str | None = None) -> Tuning:
    """Returns a tuning that gives this schedule to the kernels with `key`, or to all of its kind."""
    return Tuning((Entry(tuple(pins_of(schedule).items()), kernel=key),))


def scheduled_next(module: ir.Module, target: Target) -> list[ir.OpView]:
    """Takes a module as far as --norm-schedule, and returns its kernels."""
    for step in mlir_stages(ScheduleOptions(target.name)).values():
        if isinstance(step, AttachSchedule):
            break
        step.run(module.operation)
    return list(kernels(module.operation, AttachSchedule.name))


class Space:
    def __init__(self, case: Case, target: Target) -> None:
        self._target, self._length = target, case.shape[-1]
        with session():
            self._module = parse(case.text)
            found = scheduled_next(self._module, target)
            programs = [RowProgram(kernel, AttachSchedule.name) for kernel in found]
            # The launch that adds up a workspace is small, and takes no tuning. Of a GroupNorm's two, this
            # is the one that stores the result.
            *_, self._program = [program for program in programs if not program.adds_slices]
            self.key = kernel_key(self._program)
            self._has_sums = bool(self._program.sums)
        self.default = self._schedule({})

    def _schedule(self, pins: Pins) -> Schedule:
        with session():
            schedule = choose(self._program, self._length, MAX_ACCESS, self._target, pins)
        schedule.check()
        return schedule

    def neighbours(self, schedule: Schedule, coordinate: Coordinate) -> list[Schedule]:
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
        if not self._target.is_gpu:
            return [self._widths, _chunks, self._residence]
        waves = [self._target.max_waves * quarters // 4 for quarters in (0, 2, 3, 4)]
        rows = _varying("rows_per_block", lambda s: [s.rows_per_block * n // 4 for n in (1, 2, 8)])
        lookahead = _varying("lookahead", lambda _: (False, True))
        ahead = lookahead if self._has_sums else _varying("warm_rows", lambda _: (0, 1, 17, 65, 257))
        hint = _varying("cache_hint", lambda _: CACHE_HINTS)
        direction = _varying("backwards", lambda s: () if s.resident else (False, True))
        prefetch = _varying("prefetch", lambda s: (0, s.chunks - 1, 2 * s.chunks - 1))
        minor = [self._residence, _chunks, prefetch, _varying("waves_per_eu", lambda _: waves), self._widths]
        return [self._threads, rows, ahead, *([hint, direction] if sees_caches else []), *minor]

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


def _varying(name: str, values: Callable[[Schedule], Iterable[object]]) -> Coordinate:
    """Returns the coordinate that tries `values` for one field of a schedule, and keeps the others."""
    return lambda schedule: [{**pins_of(schedule), name: value} for value in values(schedule)]


def _chunks(schedule: Schedule) -> Iterable[Pins]:
    if schedule.resident:  # Then they follow from the threads.
        return []
    kept = pins_of(schedule, (name for name in ROW_PINS if name != "prefetch"))
    return [{**kept, "chunks": chunks} for chunks in (schedule.chunks // 2, schedule.chunks * 2) if chunks]
