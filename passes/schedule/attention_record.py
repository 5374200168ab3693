"""Defines `AttentionSchedule`, and the limits on its fields."""

from dataclasses import dataclass

from norm_mlir.dialect.attention_sizes import MAX_POSITIONS
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.sizes import ceil_div, round_up
from norm_mlir.passes.schedule.record import HeadSchedule
from norm_mlir.passes.targets import find_target

CACHE_HINTS = ("none", "stream_loads")
MAX_WAVES = 16
COLUMN_MULTIPLE = 16


@dataclass(frozen=True)
class AttentionSchedule(HeadSchedule):
    """How a workgroup divides its work. A row is one query of one head, among those that share a KV head."""

    tile_rows: int
    """The rows that a workgroup takes."""
    row_waves: int
    key_waves: int
    column_waves: int
    """How many waves share the rows, each step's keys, and the result's columns. Their product is all."""
    wave_keys: int
    """The keys that a wave takes in one step."""
    stages: int
    """How many steps of K and V the workgroup's memory holds. With 0, they go straight into registers."""
    workgroups_per_unit: int
    """The keys are split until each compute unit has about this many workgroups."""
    split_keys: int = 0
    """A fixed number of keys for each split, which gives a row the same bits in any batch. 0 fixes none."""
    reloads_queries: bool = False
    """Whether each step loads the queries again, for a chip whose registers cannot keep them."""
    waves_per_eu: int = 0
    cache_hint: str = "none"
    dependent_launch: bool = False

    @property
    def waves(self) -> int:
        return self.row_waves * self.key_waves * self.column_waves

    @property
    def step_keys(self) -> int:
        return self.key_waves * self.wave_keys

    @property
    def split_length(self) -> int:
        return round_up(self.split_keys, self.step_keys)

    @property
    def wave_rows(self) -> int:
        """The rows that a wave computes. Those past its share of `tile_rows` fill up the matrix unit."""
        return round_up(self.tile_rows // self.row_waves, self.unit.rows.size)

    @property
    def wave_columns(self) -> int:
        return round_up(ceil_div(self.row_length, self.column_waves), COLUMN_MULTIPLE)

    @property
    def copies_ahead(self) -> int:
        """How many steps ahead K and V are copied without passing through registers."""
        return max(self.stages - 1, 0) if find_target(self.target).async_copies else 0

    def check(self) -> None:
        super().check()
        target = find_target(self.target)
        waves, hints = (MAX_WAVES, CACHE_HINTS) if target.is_gpu else (1, CACHE_HINTS[:1])
        if self.cache_hint not in hints:
            raise NormError(
                f"for attention on {target.name}, {unknown('cache_hint', self.cache_hint, hints)}"
            )
        for name, value, low, high in (
            ("row_waves * key_waves * column_waves", self.waves, 1, waves),
            ("row_waves", self.row_waves, 1, waves),
            ("key_waves", self.key_waves, 1, waves),
            ("column_waves", self.column_waves, 1, waves),
            ("tile_rows", self.tile_rows, self.row_waves, self.row_waves * (64 if target.is_gpu else 8)),
            ("wave_keys", self.wave_keys, 16 if target.is_gpu else 8, 128 if target.is_gpu else 32),
        ):
            if not low <= value <= high or value.bit_count() != 1:
                raise NormError(f"{name} must be a power of two from {low} to {high}, but is {value}")
        for name, value, low, high in (
            ("stages", self.stages, 0, 8 if target.async_copies else 2 * target.is_gpu),
            ("workgroups_per_unit", self.workgroups_per_unit, 1, 64),
            ("waves_per_eu", self.waves_per_eu, 0, target.max_waves),
            ("split_keys", self.split_keys, 0, MAX_POSITIONS),
        ):
            if not low <= value <= high:
                raise NormError(f"{name} must be from {low} to {high}, but is {value}")
