"""Defines `LinearSchedule`, and the limits on its fields."""

from dataclasses import dataclass

from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.ops import MAX_FEATURES
from norm_mlir.dialect.sizes import round_up
from norm_mlir.passes.schedule.attention_record import CACHE_HINTS, MAX_WAVES
from norm_mlir.passes.schedule.record import TileSchedule
from norm_mlir.passes.targets import find_target

MOST_WARM_STEPS = 16


@dataclass(frozen=True)
class LinearSchedule(TileSchedule):
    """How a workgroup divides a product. Only `depth_waves` and `wave_depth` bear on a row's bits."""

    tile_rows: int
    """The rows of x that a workgroup takes."""
    tile_columns: int
    """The rows of each weight that it takes, which are columns of the result."""
    depth_waves: int
    """The waves, which take the steps along K in turn."""
    wave_depth: int
    """The elements of K in one step of one wave."""
    panel_steps: int
    """For how many steps of each wave the workgroup's memory holds x at a time. With 0, waves load x."""
    warm_steps: int = 0
    """How many of its first steps a wave prefetches into the L2 cache before a dependent launch waits."""
    waves_per_eu: int = 0
    cache_hint: str = "none"
    dependent_launch: bool = False

    @property
    def waves(self) -> int:
        return self.depth_waves

    @property
    def stride(self) -> int:
        """The elements of K from one of a wave's steps to its next."""
        return self.depth_waves * self.wave_depth

    @property
    def panel(self) -> int:
        """The columns of x that the waves take between two barriers."""
        return min(self.panel_steps * self.stride or self.row_length, self.row_length)

    @property
    def wave_rows(self) -> int:
        """The rows that a wave computes. Those past `tile_rows` fill up the matrix unit."""
        return round_up(self.tile_rows, self.unit.rows.size)

    def check(self) -> None:
        super().check()
        target = find_target(self.target)
        hints = CACHE_HINTS if target.is_gpu else CACHE_HINTS[:1]
        if self.cache_hint not in hints:
            raise NormError(f"for linear on {target.name}, {unknown('cache_hint', self.cache_hint, hints)}")
        for name, value, low, high in (
            ("tile_rows", self.tile_rows, 1, 64 if target.is_gpu else 8),
            ("tile_columns", self.tile_columns, 16, 64),
            ("depth_waves", self.depth_waves, 1, MAX_WAVES if target.is_gpu else 1),
            ("wave_depth", self.wave_depth, 32, 512),
        ):
            if not low <= value <= high or value.bit_count() != 1:
                raise NormError(f"{name} must be a power of two from {low} to {high}, but is {value}")
        for name, value, low, high in (
            ("row_length", self.row_length, 1, MAX_FEATURES),
            ("panel_steps", self.panel_steps, 0, MAX_FEATURES),
            (
                "warm_steps",
                self.warm_steps,
                0,
                MOST_WARM_STEPS * target.dependent_launch,
            ),
            ("waves_per_eu", self.waves_per_eu, 0, target.max_waves),
        ):
            if not low <= value <= high:
                raise NormError(f"{name} must be from {low} to {high}, but is {value}")
