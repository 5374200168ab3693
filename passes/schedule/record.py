"""Defines what all schedules share, such as their form as the attribute `norm.schedule`, and that of rows."""

import dataclasses
import typing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from norm_mlir.dialect.attention_sizes import HEAD_SIZES
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.limits import MAX_ROW_LENGTH
from norm_mlir.dialect.sizes import round_up
from norm_mlir.dialect.values import integer_attribute
from norm_mlir.passes.targets import find_target
from norm_mlir.passes.targets.matrix_units import MatrixUnit
from norm_mlir.passes.targets.records import SIMDS

SCHEDULE = "norm.schedule"

MAX_ACCESS = 16
"""Bytes in the widest load or store of one lane."""
MAX_CHUNKS = 64


@dataclass(frozen=True)
class KernelSchedule:
    """The base of each kind's schedule."""

    target: str

    if TYPE_CHECKING:  # Every schedule has these, as fields in an order of its own or as properties.

        @property
        def block(self) -> int: ...
        @property
        def row_length(self) -> int: ...
        @property
        def alignment(self) -> int: ...
        @property
        def waves_per_eu(self) -> int: ...
        @property
        def dependent_launch(self) -> bool: ...

    @property
    def lengths(self) -> range:
        """The row lengths that the kernel serves."""
        return range(self.row_length, self.row_length + 1)

    @property
    def blocks_per_unit(self) -> int:
        """The workgroups that `waves_per_eu` asks a compute unit to have room for."""
        return self.waves_per_eu * SIMDS * find_target(self.target).wave // self.block

    @property
    def attribute(self) -> ir.Attribute:
        return ir.DictAttr.get({name: _attribute(value) for name, value in dataclasses.asdict(self).items()})

    def attach(self, function: ir.OpView) -> None:
        function.attributes[SCHEDULE] = self.attribute

    @classmethod
    def of(cls, function: ir.OpView, pass_name: str) -> Self:
        if SCHEDULE not in function.attributes:
            raise IRError.at(function, f"--{pass_name} needs a schedule; run --norm-schedule first")
        try:
            schedule = cls(**_fields(cls, function.attributes[SCHEDULE]))
            schedule.check()
        except NormError as error:
            raise IRError.at(function, f"bad {SCHEDULE}: {error}") from None
        return schedule

    def check(self) -> None:
        """Raises a `NormError` if the target cannot run such a kernel."""
        if self.alignment.bit_count() != 1 or self.alignment < 1:
            raise NormError(f"alignment must be a power of two, but is {self.alignment}")
        if self.dependent_launch and not (target := find_target(self.target)).dependent_launch:
            raise NormError(f"{target.name} has no dependent_launch")


@dataclass(frozen=True)
class TileSchedule(KernelSchedule):
    """The base of the tile generator's schedules."""

    row_length: int
    alignment: int

    @property
    def waves(self) -> int:
        raise NotImplementedError

    @property
    def unit(self) -> MatrixUnit:
        return find_target(self.target).require_matrix_unit()

    @property
    def block(self) -> int:
        return self.waves * self.unit.lanes

    def check(self) -> None:
        super().check()
        find_target(self.target).require_matrix_unit()


@dataclass(frozen=True)
class HeadSchedule(TileSchedule):
    """The base of the schedules whose rows are attention's heads."""

    def check(self) -> None:
        super().check()
        if self.row_length not in HEAD_SIZES:
            raise NormError(f"row_length must be a multiple of 16 up to 256, but is {self.row_length}")


@dataclass(frozen=True)
class Schedule(KernelSchedule):
    """How a kernel maps rows to threads. A row is cut into chunks, and a chunk into one vector a thread."""

    rows_per_block: int
    threads_per_row: int
    vector_width: int
    chunks: int
    """Chunks loaded together: the whole row if it is resident, or else one step of a loop."""
    resident: bool
    """Whether the row is read once and stays in registers."""
    passes: int
    """How many times the row is read from memory."""
    prefetch: int
    """How many chunks ahead a resident row loads its weights, or a loop's last pass all that it needs."""
    wide_sums: bool
    """Whether a loop keeps its running sums in f64."""
    alignment: int
    """The alignment of each operand's rows in bytes, unless the operand's vectors are narrower."""
    row_length: int
    """The row length that the kernel is specialised to, or 0 if that is an argument."""
    waves_per_eu: int = 0
    """The waves that each SIMD must have room for, which caps a thread's registers. 0 leaves it to LLVM."""
    cache_hint: str = "none"
    """Which accesses to whole rows are marked as never needed again: one of `CACHE_HINTS`.

    `stream_residual` marks the loads, and the stores of what needs no reduction, such as a residual sum.
    """
    backwards: bool = False
    """Whether a loop's last pass starts from the row's end, which is the part still in the cache."""
    lookahead: bool = False
    """Whether a kernel that sums over rows loads the next row before it works on this one."""
    warm_rows: int = 0
    """The furthest row that is prefetched into the L2 cache, counting the current one as 1. 0 is none."""
    dependent_launch: bool = False
    """Whether the kernel may start before the previous one ends. It waits for that before any access."""
    min_length: int = 1
    max_length: int = 0
    """Bounds on a row length that is an argument; 0 sets none. With one, the row can be resident."""
    length_multiple: int = 1
    """A number that divides the row length, if that is an argument."""

    @property
    def lengths(self) -> range:
        if self.row_length:
            return super().lengths
        step = self.length_multiple
        return range(round_up(self.min_length, step), (self.max_length or MAX_ROW_LENGTH) + 1, step)

    @property
    def chunk_length(self) -> int:
        return self.threads_per_row * self.vector_width

    @property
    def block(self) -> int:
        return self.rows_per_block * self.threads_per_row

    @property
    def whole_vectors(self) -> bool:
        """Whether each thread's vector lies wholly inside the row or wholly outside it."""
        return (self.row_length or self.length_multiple) % self.vector_width == 0

    def check(self) -> None:
        target = find_target(self.target)
        threads, wave, length = self.threads_per_row, target.wave, self.row_length
        limits, most_threads = target.heuristics, target.heuristics.max_block
        if self.cache_hint not in (hints := limits.cache_hints):
            raise NormError(f"for {target.name}, {unknown('cache_hint', self.cache_hint, hints)}")
        for name, value, low, high in (
            ("threads_per_row", threads, 1, most_threads),
            ("rows_per_block * threads_per_row", self.block, 1, most_threads),
            ("vector_width", self.vector_width, 1, limits.max_vector),
            ("chunks", self.chunks, 1, MAX_CHUNKS),
            ("prefetch", self.prefetch, 0, 16 * MAX_CHUNKS),
            ("waves_per_eu", self.waves_per_eu, 0, target.max_waves),
            ("warm_rows", self.warm_rows, 0, limits.max_warm_rows),
            ("alignment", self.alignment, 1, MAX_ACCESS),
            ("row_length", length, 0, MAX_ROW_LENGTH),
            ("min_length", self.min_length, 1, MAX_ROW_LENGTH),
            ("max_length", self.max_length, 0, MAX_ROW_LENGTH),
            ("length_multiple", self.length_multiple, 1, MAX_ROW_LENGTH),
        ):
            if not low <= value <= high:
                raise NormError(f"{name} must be from {low} to {high}, but is {value}")
        if self.wide_sums and (target.is_gpu or self.resident):
            raise NormError("wide_sums is only for a loop on the CPU")
        if self.lookahead and not self.resident:
            raise NormError("lookahead needs a resident row")
        super().check()
        if wave % threads and threads % wave:
            raise NormError(f"threads_per_row must divide or be a multiple of {wave}, but is {threads}")
        if threads > wave and self.rows_per_block > 1:
            raise NormError(f"a row of more than {wave} threads needs a workgroup to itself")
        if length and (self.min_length, self.max_length, self.length_multiple) != (1, 0, 1):
            raise NormError("min_length, max_length and length_multiple need a row_length of 0")
        if not self.lengths:
            raise NormError("no row length fits min_length, max_length and length_multiple")
        if self.resident and self.lengths[-1] > (room := self.chunks * self.chunk_length):
            name, longest = ("max_length", self.max_length) if self.max_length else ("row_length", length)
            raise NormError(f"a resident row needs a {name} from 1 to {room}, but it is {longest}")


def _attribute(value: bool | int | str) -> ir.Attribute:
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    return ir.StringAttr.get(value) if isinstance(value, str) else integer_attribute(value)


def _fields(record: type[KernelSchedule], attribute: ir.Attribute) -> dict[str, Any]:
    if not isinstance(attribute, ir.DictAttr):
        raise NormError(f"it must be a dictionary, but is {attribute}")
    kinds = typing.get_type_hints(record)
    values = {entry.name: getattr(entry.attr, "value", entry.attr) for entry in attribute}
    for name, value in values.items():
        if name not in kinds:
            raise NormError(unknown("key", name, kinds))
        if type(value) is not kinds[name]:
            raise NormError(f"{name} must be of type {kinds[name].__name__}, but is {attribute[name]}")
    required = [field.name for field in dataclasses.fields(record) if field.default is dataclasses.MISSING]
    if missing := [name for name in required if name not in values]:
        raise NormError(f"it lacks {', '.join(missing)}")
    return values
