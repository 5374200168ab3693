"""NVIDIA's chips, and their schedule heuristics. The figures beside these were measured on an H100."""

from functools import partial

from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import E4M3, E5M2
from norm_mlir.passes.targets.matrix_units import MMA_SYNC
from norm_mlir.passes.targets.records import (
    BLOCK,
    FULLEST,
    HALF_BLOCK,
    MAX_BLOCK,
    NARROW,
    SIMDS,
    Heuristics,
    Limit,
    LinearHeuristics,
    RowFacts,
    Target,
    TileHeuristics,
    within,
)

_WARP = 32
_REGISTERS, _OTHER_REGISTERS = 1 << 16, 40
"""The registers of a multiprocessor, and what a thread needs besides the row's values."""
_WARM_BYTES = 1 << 20
"""How many bytes ahead to prefetch. At four times this, rows were evicted before they were read."""
_SHORTEST_WARMED, _LONGEST_WARMED = 4 << 10, 128 << 10


def _is_odd_add(row: RowFacts) -> bool:
    return row.is_narrow and row.adds and row.width == 1


def _may_thin(row: RowFacts) -> bool:
    """Returns whether to halve a thread's elements, which gained 0.2% to 0.5%.

    That cost LayerNorm 9%. On an H200 it also cost 6% to 8% where a lone row is quantised or activated.
    """
    is_busy = (row.quantises or row.exponentiates) and not row.adds
    return not row.is_narrow and not row.centres and not is_busy


_RESIDENT = (
    NARROW,
    # With two odd rows to load, more threads ran 2% to 4% faster. With one they ran 10% slower.
    Limit(lambda row: min(ceil_div(row.vectors, 768), row.most_chunks), 768, when=_is_odd_add),
    Limit(lambda row: row.most_chunks, HALF_BLOCK, when=lambda row: row.is_narrow and not _is_odd_add(row)),
    # A short row is thinned only if that leaves no lane idle.
    Limit(
        lambda row: row.most_chunks, _WARP, when=lambda row: _may_thin(row) and row.vectors.bit_count() != 1
    ),
    # A long row that adds and quantises gained 0.6% more from one vector a thread.
    Limit(
        lambda row: 1,
        MAX_BLOCK,
        when=lambda row: _may_thin(row) and row.adds and row.quantises and row.vectors > HALF_BLOCK,
    ),
    Limit(
        lambda row: max(row.most_chunks // 2, 1),
        lambda row: MAX_BLOCK if row.adds and not row.quantises else HALF_BLOCK,
        when=_may_thin,
    ),
    FULLEST,
)

_RESIDENT_WITH_SUMS = (
    # Where 16 elements crowd a thread's 128 registers, half the threads with twice the registers ran faster.
    Limit(
        within(32, 208, lookahead=True),
        256,
        when=lambda row: row.registers_ahead > 5 * row.width and row.width >= 4 and row.vectors >= 96,
        lookahead=True,
    ),
    Limit(within(16, 104, lookahead=True), 512, when=lambda row: row.width >= 4, lookahead=True),
    Limit(within(16, 80, lookahead=True), 512, when=lambda row: row.width < 4, lookahead=True),
    Limit(within(32, 104, lookahead=False), 512, when=lambda row: row.width >= 4),
    Limit(within(32, 80, lookahead=False), 512, when=lambda row: row.width < 4),
    # This one may spill a little, and still ran up to twice as fast as a loop.
    Limit(within(64, 256, lookahead=False), 256, when=lambda row: row.width >= 4),
)


def _sum_waves(row: RowFacts, registers: int, block: int) -> int:
    blocks = min(_REGISTERS // (registers + _OTHER_REGISTERS), MAX_BLOCK) // block
    return max(blocks * block // (SIMDS * _WARP), ceil_div(block, SIMDS * _WARP))


def _warm_rows(row: RowFacts, threads: int, resident: bool) -> int:
    if row.sums:
        return 0
    if row.width == 1:
        # One workgroup cannot keep enough narrow loads in flight, unless its row is too long to stay cached.
        return int(threads > HALF_BLOCK and row.bytes_read <= _LONGEST_WARMED)
    # A kernel that quantises or activates has no instructions to spare: on an H200 it ran up to 7% slower.
    is_light = row.bytes_written and not row.quantises and not row.exponentiates
    gains = is_light and resident and row.bytes_read >= _SHORTEST_WARMED
    return 1 + _WARM_BYTES // row.bytes_read if gains else 0


_TILES = TileHeuristics(
    compute_units=132,
    most_rows=128,
    fewest_split_keys=128,
    workgroups_per_unit=2,
    registers=200,
    shared_bytes=113 << 10,
    stages=(3, 2),
    most_chunk_heads=66,  # cuDNN gives a workgroup to each head, and wins once those fill half the chip.
    key_waves=8,  # At batch 1 this ran 4% faster than four waves up to 8k keys, and 5% slower at 32k.
    most_row_waves=4,  # Two workgroups of four waves ran up to 9% faster than one of eight.
    merge_waves_per_eu=4,  # Without a budget, ptxas loads the splits in two rounds, which costs 0.4 us.
)

_LINEARS = LinearHeuristics(
    few_workgroups=2 * _TILES.compute_units,  # On an H200 this took 7% off a layer of Llama-3.2-1B.
    waves_per_eu=4,  # Without a budget, ptxas saves registers by making loads wait for each other.
    stages_plain_x=False,
)

_HEURISTICS = Heuristics(
    _TILES,
    _LINEARS,
    take="all",
    max_warm_rows=4096,
    resident=_RESIDENT,
    resident_with_sums=_RESIDENT_WITH_SUMS,
    sum_waves=_sum_waves,
    # Small workgroups spread a small batch over more of the chip, and measured no slower on a large one.
    short_row_block=lambda elements: BLOCK // (4 if elements >= 16 else 2 if elements >= 8 else 1),
    warm_rows=_warm_rows,
)

_turing = partial(Target, vendor="nvidia", heuristics=_HEURISTICS, wave=_WARP, max_waves=8)
_ampere = partial(
    _turing,
    max_waves=16,
    native_bf16=True,
    native_maximum=True,
    reduces_integers=True,
    matrix_unit=MMA_SYNC,
    async_copies=True,
    shared_bytes=99 << 10,
    llvm_features="+ptx74",  # It has the hints for the L2 cache.
)
_ada = partial(_ampere, native_codes=(E4M3, E5M2))
_hopper = partial(_ada, dependent_launch=True, llvm_features="")

TARGETS = (
    _turing("sm_75", products="T4 T4G RTX2060 RTX2070 RTX2080 RTX2080Ti"),
    _ampere("sm_80", products="A100 A30 A800", shared_bytes=163 << 10),
    _ampere("sm_86", products="A10 A10G A40 RTX3090"),
    _ampere("sm_87"),
    # PTX 8.1 gave sm_89 its fp8 converts. For the later chips, LLVM's own choice of version has them.
    _ada("sm_89", products="L4 L40 L40S RTX4090", llvm_features="+ptx81"),
    _hopper("sm_90", products="H100 H200 H20 H800 GH200", shared_bytes=227 << 10),
    _hopper("sm_100", products="B200 GB200", shared_bytes=227 << 10),
    _hopper("sm_103", products="B300 GB300", shared_bytes=227 << 10),
    _hopper("sm_120", products="RTX5090"),
    _hopper("sm_121", products="GB10"),
)
