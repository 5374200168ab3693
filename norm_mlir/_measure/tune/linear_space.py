"""The search space of linear layers."""

from collections.abc import Callable, Iterable

from norm_mlir._measure.linear_cases import LinearCase
from norm_mlir._measure.tune.space import pins_of
from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.schedule.attention_record import CACHE_HINTS
from norm_mlir.passes.schedule.linear import choose_linear, linear_key, rows_of_tile
from norm_mlir.passes.schedule.linear_record import LinearSchedule
from norm_mlir.passes.schedule.pins import Pins
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.passes.targets import Target

Coordinate = Callable[[LinearSchedule], Iterable[Pins]]


class LinearSpace:
    def __init__(self, case: LinearCase, target: Target) -> None:
        self._case, self._target = case, target
        self.key, self.default = linear_key(case.program), self._schedule({})

    def _schedule(self, pins: Pins) -> LinearSchedule:
        case, target = self._case, self._target
        return choose_linear(
            case.program, case.shape[-1], MAX_ACCESS, target, rows_of_tile(case.rows, target), pins
        )

    def neighbours(self, schedule: LinearSchedule, coordinate: Coordinate) -> list[LinearSchedule]:
        kept, found = {name: pin for name, pin in pins_of(schedule).items() if name != "panel_steps"}, []
        for pins in coordinate(schedule):
            try:
                found.append(self._schedule({**kept, **pins}))
            except NormError:
                continue
        return found

    def coordinates(self, sees_caches: bool) -> list[Coordinate]:
        return [
            *map(_scaling, ("depth_waves", "wave_depth", "tile_columns", "tile_rows")),
            lambda _: [{"warm_steps": count} for count in (0, 1, 2, 4, 8)],
            lambda _: [{"cache_hint": hint} for hint in CACHE_HINTS],
            lambda _: [{"panel_steps": count} for count in (0, 1)],
            _scaling("panel_steps"),
        ]


def _scaling(name: str) -> Coordinate:
    return lambda schedule: [{name: getattr(schedule, name) * factor // 2} for factor in (1, 4)]
