"""The search space of attention."""

from collections.abc import Callable, Iterable

from norm_mlir._measure.attention_cases import AttentionCase
from norm_mlir._measure.tune.space import pins_of, scheduled_next
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.schedule.attention import attention_key, choose_attention, choose_tile_rows
from norm_mlir.passes.schedule.attention_record import CACHE_HINTS, AttentionSchedule
from norm_mlir.passes.schedule.pins import Pins, Tuning
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.passes.targets import Target
from norm_mlir.passes.tile_program import TileProgram

Coordinate = Callable[[AttentionSchedule], Iterable[Pins]]


class AttentionSpace:
    def __init__(self, case: AttentionCase, target: Target, units: int) -> None:
        """`units` is the number of compute units, which decides the tile and so the key."""
        self._target, self._size = target, case.shape[-1]
        with session():
            module = parse(case.text)
            self._program = TileProgram.of(scheduled_next(module, target)[0], "norm-schedule")
        self._rows = choose_tile_rows(self._program, case.shapes, target, units, Tuning())
        self.key, self.default = attention_key(self._program, self._rows), self._schedule({})

    def _schedule(self, pins: Pins) -> AttentionSchedule:
        return choose_attention(self._program, self._size, MAX_ACCESS, self._target, self._rows, pins)

    def neighbours(self, schedule: AttentionSchedule, coordinate: Coordinate) -> list[AttentionSchedule]:
        found = []
        for pins in coordinate(schedule):
            try:
                found.append(self._schedule({**pins_of(schedule), **pins}))
            except NormError:
                continue
        return found

    def coordinates(self, sees_caches: bool) -> list[Coordinate]:
        timed: list[Coordinate] = [
            lambda _: [{"workgroups_per_unit": count} for count in (1, 2, 3, 4, 8)],
            lambda _: [{"cache_hint": hint} for hint in CACHE_HINTS],
        ]
        return [
            *timed[:sees_caches],
            lambda s: [{"stages": count} for count in (0, s.stages - 1, s.stages + 1, 3)],
            _scaling("wave_keys"),
            _scaling("key_waves"),
            _scaling("tile_rows", "row_waves"),
            _scaling("row_waves"),
            _scaling("column_waves"),
            *timed[1 : 1 + sees_caches],
        ]


def _scaling(*names: str) -> Coordinate:
    """Returns the coordinate that halves and doubles these fields together."""
    return lambda s: [{name: getattr(s, name) * factor // 2 for name in names} for factor in (1, 4)]
