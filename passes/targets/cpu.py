"""This machine's processor, and its schedule heuristics."""

from llvmlite import binding as llvm

from norm_mlir.passes.targets.matrix_units import CONTRACT
from norm_mlir.passes.targets.records import Heuristics, LinearHeuristics, RowFacts, Target, TileHeuristics

_PREFETCHED_BYTES = range(1 << 11, 1 << 18)
"""A row's traffic for which prefetching pays. Hardware covers shorter rows; longer ones outgrow L2."""
_ROWS_AHEAD = dict.fromkeys(("znver1", "znver2", "znver3"), 1)
"""How far to prefetch, by LLVM's name for the processor, where it is not four rows.

A Xeon's own prefetcher stays within a page, and four rows ahead ran 15% faster than one. On Zen 3 one row
hides as much latency, and its simpler addresses saved up to a third of the time.
"""


def _warm_rows(row: RowFacts, threads: int, resident: bool) -> int:
    """Chooses how far to prefetch, counting the current row as 1."""
    moved = row.bytes_read + row.bytes_written
    if resident or moved not in _PREFETCHED_BYTES:
        return 0
    furthest = min(_ROWS_AHEAD.get(llvm.get_host_cpu_name(), 4), _PREFETCHED_BYTES.stop // moved)
    return 1 + max(rows for rows in (1, 2, 4) if rows <= furthest)


_HEURISTICS = Heuristics(
    TileHeuristics(compute_units=64, most_rows=4, fewest_split_keys=512, most_queries=16),
    # Prefetching the weight lost.
    LinearHeuristics(most_rows=4, fewest_columns=0, waves=1, wave_depth=256, panel_bytes=48 << 10),
    max_block=1,
    max_vector=2048,  # One vector has to hold a whole group.
    max_warm_rows=17,
    cache_hints=("none",),
    line_bytes=64,
    fewest_slice_rows=64,
    warm_rows=_warm_rows,
)


def host() -> Target:
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    return Target("cpu", "cpu", _HEURISTICS, lanes, products="host", matrix_unit=CONTRACT)
