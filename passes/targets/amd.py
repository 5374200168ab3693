"""AMD's chips, and their schedule heuristics. These rest on counts of instructions and spills, not times."""

from dataclasses import replace
from functools import partial

from norm_mlir.dialect.types import E2M1, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ
from norm_mlir.passes.targets.matrix_units import MFMA, MFMA_CDNA4, WMMA_RDNA3, WMMA_RDNA4
from norm_mlir.passes.targets.records import (
    FULLEST,
    MAX_BLOCK,
    NARROW,
    NARROW_AND_LONG,
    Heuristics,
    Limit,
    RegisterFile,
    RowFacts,
    Target,
    TileHeuristics,
    within,
)


def _sum_waves(row: RowFacts, *_: int) -> int:
    """Returns 4 waves, which leave a thread 128 registers, or 2 for kernels that would then spill."""
    return 4 if row.is_plain_backward else 2


def _chunks_ahead(row: RowFacts) -> int:
    """Returns the most vectors of a thread that loads the next row early. 16 narrow ones can spill."""
    return within(12 if row.is_narrow else 16, 80, lookahead=True)(row)


_TILES = TileHeuristics(
    compute_units=304,
    most_rows=128,
    fewest_split_keys=256,
    workgroups_per_unit=2,
    registers=140,
    shared_bytes=80 << 10,
    stages=(1,),
    waves_per_eu=2,  # This leaves a lane 256 registers, and keeps the sums out of the accumulation registers.
)

_HEURISTICS = Heuristics(
    _TILES,
    resident=(NARROW, NARROW_AND_LONG, FULLEST),
    resident_with_sums=(
        Limit(_chunks_ahead, lambda row: MAX_BLOCK * _sum_waves(row) // 4, lookahead=True),
        Limit(within(24, 80, lookahead=False), lambda row: MAX_BLOCK * _sum_waves(row) // 4),
    ),
    sum_step=lambda row: 8 if row.column_bytes > 8 else 16,  # With more, a step spills.
    sum_waves=_sum_waves,
)

_amd = partial(Target, vendor="amd", heuristics=_HEURISTICS)
_cdna1 = partial(_amd, wave=64, streaming_bits=3, streams_by_default=True)
_cdna = partial(
    _cdna1,
    max_waves=8,
    preloads_arguments=True,
    matrix_unit=MFMA,
    register_file=RegisterFile(512, 8, 64 << 10),
)
_WAVE32 = replace(_HEURISTICS, tiles=replace(_TILES, compute_units=48, registers=135, widening_registers=24))
_rdna2 = partial(
    _amd,
    heuristics=_WAVE32,
    wave=32,
    max_waves=16,
    streaming_bits=2,
    register_file=RegisterFile(1024, 16, 128 << 10),
)
_small_rdna3 = partial(_rdna2, streaming_bits=6, matrix_unit=WMMA_RDNA3)
_rdna3 = partial(_small_rdna3, register_file=RegisterFile(1536, 24, 128 << 10))
_rdna4 = partial(
    _rdna3, streaming_bits=1, native_codes=(E4M3, E5M2), native_maximum=True, matrix_unit=WMMA_RDNA4
)

TARGETS = (
    _cdna(
        "gfx942",
        products="MI300 MI300A MI300X MI308X MI325 MI325X CDNA3",
        native_codes=(E4M3_FNUZ, E5M2_FNUZ),
    ),
    _cdna(
        "gfx950",
        products="MI350 MI350X MI355 MI355X CDNA4",
        register_file=RegisterFile(512, 8, 160 << 10),
        native_codes=(E4M3, E5M2, E2M1),
        matrix_unit=MFMA_CDNA4,
        shared_bytes=160 << 10,
        native_bf16=True,
        native_maximum=True,
        llvm_features="-bitop3-insts",  # LLVM 22 computes some truth tables wrongly.
    ),
    _cdna("gfx90a", products="MI200 MI210 MI250 MI250X CDNA2"),
    _cdna1("gfx908", products="MI100 CDNA1", max_waves=10, register_file=RegisterFile(256, 4, 64 << 10)),
    _rdna2("gfx1030", products="RX6800 RX6800XT RX6900XT RX6950XT W6800 V620"),
    _rdna3("gfx1100", products="RX7900 RX7900XT RX7900XTX RX7900GRE W7800 W7900"),
    _rdna3("gfx1101", products="RX7700 RX7700XT RX7800XT W7700 V710"),
    _small_rdna3("gfx1102", products="RX7600 RX7600XT RX7700S W7500 W7600"),
    _small_rdna3("gfx1103", products="740M 760M 780M Phoenix HawkPoint"),
    _small_rdna3("gfx1150", products="880M 890M StrixPoint"),
    _rdna3("gfx1151", products="8040S 8050S 8060S StrixHalo"),
    _rdna4("gfx1200", products="RX9060 RX9060XT"),
    _rdna4("gfx1201", products="RX9070 RX9070XT RX9070GRE R9700"),
)
