"""Chooses attention's schedule, lays out its workgroup's memory, and decides how often to split its keys."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from norm_mlir.dialect.attention_sizes import HEAD_SIZES, STATISTICS, most_keys, sequences
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import ceil_div, power_of_two, round_up
from norm_mlir.dialect.types import Tensor
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.attention_record import MAX_WAVES, AttentionSchedule
from norm_mlir.passes.schedule.pins import (
    ATTENTION_PINS,
    LARGE_BATCH,
    ROW_PINS,
    Entry,
    Pins,
    Tuning,
    pins_from,
)
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.passes.schedule.tuning_file import as_tuning
from norm_mlir.passes.targets import Target, find_target
from norm_mlir.passes.tile_program import TileProgram

Shapes = Mapping[str, tuple[int, ...]]

FEW_ROWS = 16
"""The rows of one matrix instruction. A tile has this many if the number of queries is not known."""
FLAGGED_KEYS = 1 << 16
"""For how many of a sequence's keys a workgroup notes, in a bit each, whether a mask hides them."""
_HELD_BYTES = 8 << 10
"""The most K and V that a wave loads in one step, if it has them to itself."""
_LONG_SPLIT, _FEW_SPLITS = 8, 4
_SLACK = 30
"""The registers by which the leanest schedule may pass a chip's budget, since it has the least overhead."""


class SharedLayout(NamedTuple):
    """Where things lie in a workgroup's memory, in bytes. The waves' results reuse the place of K and V."""

    key_pitch: int
    value_pitch: int
    values: int
    flags: int
    bounds: int
    size: int


def shared_layout(program: TileProgram, schedule: AttentionSchedule) -> SharedLayout:
    row, keys = schedule.row_length * program.types["k"].element.size, schedule.stages * schedule.step_keys
    # No two rows that are read together share a bank if a pitch is an odd multiple of a row's bytes there.
    together = schedule.unit.rows.divisor * MAX_ACCESS
    key_pitch, value_pitch = (round_up(row - each, 2 * each) + each for each in (together, MAX_ACCESS))
    merged = schedule.key_waves * schedule.tile_rows * (schedule.row_length + STATISTICS) * 4
    flags = max(keys * (key_pitch + value_pitch), merged if schedule.key_waves > 1 else 0)
    bounds = flags + FLAGGED_KEYS // 8
    size = bounds + 3 * MAX_WAVES * 4 if "mask" in program.operands else flags
    return SharedLayout(key_pitch, value_pitch, keys * key_pitch, flags, bounds, size)


def head_size(tensor: Tensor, options: ScheduleOptions) -> int:
    if (size := tensor.shape[-1] or options.row_length) not in HEAD_SIZES:
        raise NormError(
            f"a dynamic head size needs a row-length that is a multiple of 16 up to 256, not {size}"
        )
    return size


def attention_key(program: TileProgram, tile_rows: int) -> str:
    """Returns the kernel's key in tuning files, such as `attention=bf16 cache=bf16 rows=4 with=pages`."""
    types, given = program.types, sorted(program.operands.keys() & {"mask", "pages", "query_starts"})
    words = f"attention={types['q'].element} cache={types['k'].element} rows={tile_rows}"
    return f"{words} with={'+'.join(given)}" if given else words


def schedule_attention(program: TileProgram, options: ScheduleOptions) -> AttentionSchedule:
    target, tuning = find_target(options.target), as_tuning(options.tuning)
    length, shapes = head_size(program.types["q"], options), program.shapes
    rows = min(
        options.tile_rows or _declared_rows(program, length, target, tuning),
        target.heuristics.tiles.most_rows,
    )
    entry = _entry(
        program, rows, math.prod(size or LARGE_BATCH for size in shapes["q"][:-1]), length, target, tuning
    )
    with pins_from(entry) as pins:
        return choose_attention(program, length, options.alignment, target, rows, pins)


def _entry(
    program: TileProgram, tile_rows: int, rows: int, length: int, target: Target, tuning: Tuning
) -> Entry | None:
    key = attention_key(program, tile_rows)
    return tuning.narrowed(target.name, rows, length).find(key, ATTENTION_PINS.keys() - ROW_PINS.keys())


def _declared_rows(program: TileProgram, length: int, target: Target, tuning: Tuning) -> int:
    """Returns the rows of a tile as far as the types say. A batch or keys of unknown number count as many."""
    (_, queries, heads, _), kv_heads = program.shapes["q"], program.shapes["k"][2]
    if None in (queries, heads, kv_heads):
        return FEW_ROWS
    shapes = {role: tuple(size or LARGE_BATCH for size in shape) for role, shape in program.shapes.items()}
    shapes["q"] = (*shapes["q"][:-1], length)
    return choose_tile_rows(program, shapes, target, target.heuristics.tiles.compute_units, tuning)


def choose_tile_rows(program: TileProgram, shapes: Shapes, target: Target, units: int, tuning: Tuning) -> int:
    """Returns the rows of a tile: all that share a KV head, or fewer if the workgroups would be too few."""
    (_, queries, heads, length), limits = shapes["q"], target.heuristics.tiles
    if "query_starts" in shapes:
        queries = ceil_div(queries, max(sequences(shapes) or 0, 1))
    rows = min(power_of_two(max(queries, 1) * heads // shapes["k"][2]), limits.most_rows)
    entry = _entry(program, rows, math.prod(shapes["q"][:-1]), length, target, tuning)
    if entry and dict(entry.pins).get("split_keys"):
        return rows  # The tile decides a row's bits too, so it must not follow the batch.
    splits = ceil_div(_keys_seen(program, shapes), limits.fewest_split_keys)
    while rows > FEW_ROWS and count_tiles(shapes, rows) * splits < units:
        rows //= 2
    # Waves that take 32 rows gain only over long splits: with 16 splits of 512 keys they ran 34% slower.
    while rows > limits.most_row_waves * FEW_ROWS and count_tiles(shapes, rows) * _FEW_SPLITS < units:
        rows //= 2
    return rows


def count_tiles(shapes: Shapes, tile_rows: int) -> int:
    """Returns the number of tiles for all KV heads. Ragged queries get enough for any starts."""
    (batch, queries, heads, _), kv_heads = shapes["q"], shapes["k"][2]
    rows = queries * heads // kv_heads
    if "query_starts" in shapes:
        return (rows // tile_rows + shapes["query_starts"][0] + 1) * kv_heads
    return batch * ceil_div(rows, tile_rows) * kv_heads


def count_splits(program: TileProgram, schedule: AttentionSchedule, shapes: Shapes, units: int) -> int:
    if schedule.split_keys:
        return max(ceil_div(most_keys(shapes) or 0, schedule.split_length), 1)
    keys, limits = max(_keys_seen(program, shapes), 1), find_target(schedule.target).heuristics.tiles
    tiles = count_tiles(shapes, schedule.tile_rows)
    if "query_starts" in shapes:  # The spare tiles end at once.
        tiles = max(
            tiles - shapes["query_starts"][0] * shapes["k"][2], (sequences(shapes) or 0) * shapes["k"][2]
        )
    # A unit gets more than one workgroup only if the splits stay long, since each has a fixed cost.
    tiles, fewest = max(tiles, 1), limits.fewest_split_keys
    shared = min(units * schedule.workgroups_per_unit // tiles, keys // (_LONG_SPLIT * fewest))
    wanted = max(min(units // tiles, keys // fewest), shared)
    steps = ceil_div(keys, schedule.step_keys)
    return ceil_div(steps, ceil_div(steps, max(wanted, 1)))


def _keys_seen(program: TileProgram, shapes: Shapes) -> int:
    """Returns the most keys that one tile is likely to read."""
    keys, options = most_keys(shapes) or 0, program.options
    if "window" in options and "causal" in options:
        return min(keys, int(options["window"]))
    return keys


def choose_attention(
    program: TileProgram, length: int, alignment: int, target: Target, rows: int, pins: Pins
) -> AttentionSchedule:
    """Returns the first schedule that fits the chip, or else the leanest one, with `pins` applied."""
    limits = target.heuristics.tiles
    rows = pins.get("tile_rows", rows)
    base = AttentionSchedule(
        target.name,
        length,
        alignment if target.is_gpu else 1,
        tile_rows=rows,
        row_waves=1,
        key_waves=1,
        column_waves=1,
        wave_keys=16,
        stages=0,
        workgroups_per_unit=limits.workgroups_per_unit,
        waves_per_eu=limits.waves_per_eu,
        dependent_launch=target.dependent_launch,
    )
    if target.is_gpu:
        layouts = ((each, shared_layout(program, each)) for each in _candidates(base, program, target))
        fitting = [
            each for each, at in layouts if at.flags <= limits.shared_bytes and at.size <= target.shared_bytes
        ]
        base = min(fitting, key=lambda each: max(_registers(each, program), limits.registers))
        base = replace(base, reloads_queries=_registers(base, program) > limits.registers + _SLACK)
    schedule = replace(base, **pins)
    check_attention(program, schedule)
    return schedule


def check_attention(program: TileProgram, schedule: AttentionSchedule) -> None:
    schedule.check()
    target, size = find_target(schedule.target), shared_layout(program, schedule).size
    if size > target.shared_bytes:
        raise NormError(
            f"it needs {size} bytes of shared memory, but {target.name} has {target.shared_bytes}"
        )


def _candidates(base: AttentionSchedule, program: TileProgram, target: Target) -> Iterator[AttentionSchedule]:
    """Yields a GPU's schedules from the fastest down. Each later one needs fewer registers or less memory."""
    limits, rows = target.heuristics.tiles, base.tile_rows
    key_bytes = 2 * base.row_length * program.types["k"].element.size
    own_keys = [keys for keys in (64, 32) if keys * key_bytes <= _HELD_BYTES] + [16]

    def staged(
        like: AttentionSchedule, waves: tuple[int, int, int], keys: Sequence[int]
    ) -> Iterator[AttentionSchedule]:
        named: dict[str, Any] = dict(zip(("row_waves", "key_waves", "column_waves"), waves))
        return (replace(like, **named, wave_keys=n, stages=stages) for n in keys for stages in limits.stages)

    while rows > FEW_ROWS:
        tiles = rows // FEW_ROWS
        shapes = [(min(tiles, 4), max(4 // tiles, 1), 1), (min(tiles, limits.most_row_waves), 1, 1)]
        for waves in shapes + [(tiles, 1, columns) for columns in (2, 4) if tiles * columns <= 8]:
            yield from staged(replace(base, tile_rows=rows), waves, (64 // waves[1], 32, 16))
        rows //= 2
    few = replace(base, tile_rows=rows, cache_hint="stream_loads")
    keys = max(own_keys[0], base.unit.depth), 16
    # Where both halves of a wave hold all of an operand, each would load it too. CDNA 4 transposes V only
    # from shared memory, and has plenty.
    if not base.unit.replicates and (target.async_copies or not base.unit.transposes):
        sharing = limits.key_waves if own_keys == [16] and base.row_length <= 128 else 4
        yield from (replace(few, key_waves=sharing, wave_keys=count) for count in own_keys)
    for waves in ((1, 4, 1), (1, 2, 2), (1, 1, 4), (1, 1, 8)):
        yield from staged(few, waves, keys)


def _registers(schedule: AttentionSchedule, program: TileProgram) -> int:
    """Estimates the registers of a lane that hold tiles. Indices and the like come on top."""
    unit, size, length = schedule.unit, program.types["k"].element.size, schedule.row_length
    copies = 2 if unit.replicates else 1
    scores = schedule.wave_keys * (10 if "mask" in program.operands or "softcap" in program.options else 6)
    own = schedule.wave_rows * (4 * schedule.wave_columns + (2 * length + scores) * copies)
    if not schedule.stages:
        own += schedule.wave_keys * (length + schedule.wave_columns) * copies * size
        own += schedule.wave_keys * unit.rows.lanes * 16  # Each of a lane's keys has an address and a stride.
    elif not schedule.copies_ahead:
        own += 2 * schedule.step_keys * length * size // schedule.waves
    widening = find_target(schedule.target).heuristics.tiles.widening_registers if size == 1 else 0
    return own // (4 * unit.lanes) + widening
