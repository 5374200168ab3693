"""The records that describe a chip, and the shape of a vendor's table of schedule heuristics."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import Element
from norm_mlir.passes.targets.matrix_units import MatrixUnit

MAX_BLOCK = 1024
HALF_BLOCK = MAX_BLOCK // 2
"""A workgroup size at which two share a multiprocessor, so that one loads while the other reduces."""
BLOCK = 256
"""The threads in a workgroup of short rows."""
SIMDS = 4
"""The SIMDs in a compute unit. On NVIDIA, a multiprocessor's schedulers stand for them."""
CACHE_HINTS = ("none", "stream_loads", "stream_stores", "stream", "stream_residual")


class RowFacts(NamedTuple):
    """What a vendor's heuristics may know of a row program, for one row length and vector width."""

    length: int
    width: int
    vector_bytes: int
    most_chunks: int
    """The most vectors that a thread can hold without spilling."""
    adds: bool
    """Whether it reads more than one row from memory, as a residual add does."""
    quantises: bool
    centres: bool
    exponentiates: bool
    sums: bool
    """Whether it sums over rows, as a weight's gradient does."""
    is_plain_backward: bool
    """Whether it is at most one whole backward op and an add."""
    bytes_read: int
    bytes_written: int
    column_bytes: int
    """The bytes that a thread loads for one column, weights included."""
    registers_ahead: int
    registers_alone: int
    """The registers for one vector in a kernel that sums, with and without loading the next row early."""

    @property
    def vectors(self) -> int:
        return ceil_div(self.length, self.width)

    @property
    def is_narrow(self) -> bool:
        """Whether its vectors have under 8 bytes, as those of an odd row do."""
        return self.vector_bytes < 8


@dataclass(frozen=True)
class Limit:
    """The most chunks and threads with which a row may stay in registers, if `when` holds for it."""

    chunks: Callable[[RowFacts], int]
    threads: Callable[[RowFacts], int] | int
    when: Callable[[RowFacts], bool] = lambda row: True
    lookahead: bool = False


def within(elements: int, budget: int, lookahead: bool) -> Callable[[RowFacts], int]:
    """Returns a `Limit.chunks` function for threads that hold at most `elements` and `budget` registers."""
    return lambda row: min(
        max(elements // row.width, 1), budget // (row.registers_ahead if lookahead else row.registers_alone)
    )


NARROW = Limit(lambda row: min(row.most_chunks, 9), HALF_BLOCK, when=lambda row: row.is_narrow)
"""The limit for narrow vectors, which ran fastest at about nine to a thread."""
NARROW_AND_LONG = Limit(lambda row: row.most_chunks, HALF_BLOCK, when=lambda row: row.is_narrow)
FULLEST = Limit(lambda row: row.most_chunks, MAX_BLOCK)


@dataclass(frozen=True)
class TileHeuristics:
    """One vendor's choices for the tile generator."""

    compute_units: int
    """Those of a typical chip, for when no device can be asked."""
    most_rows: int
    fewest_split_keys: int
    most_queries: int = 64
    """With more queries than this, attention is left to PyTorch."""
    most_chunk_heads: int = 1 << 30
    """If the batch has more heads than this, only half as many queries are taken."""
    workgroups_per_unit: int = 1
    registers: int = 0
    """The registers of a lane that may hold tiles."""
    widening_registers: int = 0
    """How many of those go to widening a cache of fp8 codes."""
    shared_bytes: int = 0
    """The most shared memory that a default schedule takes, so that several workgroups share a unit."""
    stages: tuple[int, ...] = ()
    """The steps of K and V to keep in shared memory, by preference."""
    most_row_waves: int = 8
    key_waves: int = 4
    """How many waves share the keys of a few rows, if each takes only 16 and heads have up to 128 columns."""
    waves_per_eu: int = 0
    merge_waves_per_eu: int = 0
    """The register budget of the kernel that merges the splits."""


@dataclass(frozen=True)
class LinearHeuristics:
    """One vendor's choices for linear layers."""

    most_rows: int = 16
    """The most rows in a tile. A larger batch reads the weights once for each tile, mostly from the cache."""
    rows_taken: int = 16
    """With more rows than this, a linear layer is left to PyTorch."""
    fewest_columns: int = 1024
    """Products of one x with fewer columns in all have few workgroups, so a long K leaves them to PyTorch."""
    long_row_bytes: int = 16 << 10
    """K is long if a row of the weight has more bytes than this."""
    waves: int = 8
    wave_depth: int = 128
    few_workgroups: int = 0
    """A kernel with at most this many tiles of columns gets twice the waves."""
    tile_columns: int = 16
    panel_bytes: int = 32 << 10
    """The shared memory for x, unless one step of each wave needs more."""
    waves_per_eu: int = 0
    """The register budget of a kernel with a light prologue. With 0, that of the other tile kernels holds."""
    stages_plain_x: bool = True
    """Whether x goes through shared memory even if there is no prologue."""


@dataclass(frozen=True)
class Heuristics:
    """One vendor's limits on a schedule, and its choices within them."""

    tiles: TileHeuristics
    linears: LinearHeuristics = field(default_factory=LinearHeuristics)
    take: str = "norms"
    """The default of `norm.take` for the backend "norm": the widest that was measured to be no slower."""
    max_block: int = MAX_BLOCK
    max_vector: int = 64
    max_warm_rows: int = 0
    cache_hints: tuple[str, ...] = CACHE_HINTS
    line_bytes: int = 128
    fewest_slice_rows: int = 4
    """The fewest rows in a slice. Below this, partial sums cost more than parallelism gains."""
    resident: tuple[Limit, ...] = ()
    resident_with_sums: tuple[Limit, ...] = ()
    """In each of these two, the first limit that holds the row is used."""
    sum_step: Callable[[RowFacts], int] = lambda row: 16
    """The elements that a thread takes in one step, in a summing kernel whose row is not resident."""
    sum_waves: Callable[[RowFacts, int, int], int] = lambda row, registers, block: 0
    """The waves on a SIMD for a summing kernel, given a thread's registers of values and the block's size."""
    short_row_block: Callable[[int], int] = lambda elements: BLOCK
    """The size of a workgroup of several rows, given the elements that each thread holds."""
    warm_rows: Callable[[RowFacts, int, bool], int] = lambda row, threads, resident: 0


@dataclass(frozen=True)
class RegisterFile:
    """The registers and LDS that limit how many waves one SIMD of an AMD chip holds."""

    registers: int
    granule: int
    lds_bytes: int
    """The LDS of a compute unit, which its SIMDs share."""


@dataclass(frozen=True)
class Target:
    name: str
    vendor: Literal["amd", "nvidia", "cpu"]
    heuristics: Heuristics = field(repr=False, compare=False)
    wave: int
    """The lanes in a wave; on the CPU, the f32 lanes in a SIMD register."""
    max_waves: int = 0
    """The most waves on one SIMD, or on one of an NVIDIA multiprocessor's schedulers."""
    products: str = ""
    """Other names for it, separated by spaces."""
    register_file: RegisterFile | None = None
    native_bf16: bool = False
    """Whether an instruction rounds f32 to bf16, to nearest even and keeping subnormals."""
    native_codes: tuple[Element, ...] = ()
    """The minifloats that an instruction converts to."""
    native_maximum: bool = False
    """Whether an instruction takes the IEEE 754 maximum of two floats, which is NaN if either is."""
    reduces_integers: bool = False
    """Whether one instruction reduces an integer across a wave."""
    llvm_features: str = ""
    streaming_bits: int = 0
    """The cache policy that makes an AMD buffer access non-temporal."""
    streams_by_default: bool = False
    """Whether rows that are read once are loaded past the cache, unless a tuning file says otherwise."""
    dependent_launch: bool = False
    """Whether a kernel can start while the one before it in the stream is still running."""
    preloads_arguments: bool = False
    """Whether a wave can start with the kernel's first arguments in its scalar registers."""
    matrix_unit: MatrixUnit | None = None
    shared_bytes: int = 64 << 10
    """The most shared memory (LDS) that one workgroup can have."""
    async_copies: bool = False
    """Whether a copy into shared memory can bypass the registers, and be waited for later."""

    def require_matrix_unit(self) -> MatrixUnit:
        if self.matrix_unit is None:
            raise NormError(
                f"{self.name} has no matrix unit that we use, so attention and linear layers cannot run on it"
            )
        return self.matrix_unit

    @property
    def is_gpu(self) -> bool:
        return self.vendor != "cpu"
