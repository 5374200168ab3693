"""Describes a function of the library, and splits its row lengths and alignments among several kernels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import to_bytecode
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.limits import MAX_ROW_LENGTH
from norm_mlir.lowering.backends import backend_of
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule.record import MAX_ACCESS, SCHEDULE
from norm_mlir.passes.targets import Target
from norm_mlir.passes.tile_program import is_tiled

_WIDE_EDGES = (128, 256, 512, 1024, 2048, 4096, 8192, 16384)
_NARROW_EDGES = (256, 1024, 4096)
"""The longest row of each bucket. Unaligned rows get fewer, as they are rare and slow to compile for."""
_CPU_EDGES = (32, 2048)
"""The longest rows that a CPU keeps in registers, and that it can sum in f32."""
_WIDE = 8
"""The number of 16-bit elements in the widest memory access."""


class Bucket(NamedTuple):
    """The row lengths and the alignment that one kernel serves."""

    name: str
    alignment: int
    lengths: range | None = None
    """None if the function fixes its row length or its schedule."""
    typical: int = 0
    """The row length whose default schedule is used for the whole bucket."""


@dataclass(frozen=True)
class Function:
    names: tuple[str, ...]
    """The names by which `norm_launch` finds it. They need not be C identifiers."""
    stem: str
    """An identifier, which starts the names of its kernels and their files."""
    bytecode: bytes
    """Its IR after `norm-decompose`."""
    buckets: tuple[Bucket, ...]
    """In the order in which the dispatcher tries them."""
    traits: tuple[tuple[str, str], ...] = ()
    """For a function of the standard set, each field of the C struct `norm_traits` and its value."""
    roles: tuple[str, ...] = ()
    """For a function of the standard set, the field of `norm_args` that holds each input and output."""


class Kernel(NamedTuple):
    function: Function
    bucket: Bucket
    target: Target

    @property
    def name(self) -> str:
        return f"{self.function.stem}_{self.bucket.name}"

    @property
    def file(self) -> str:
        return f"{self.name}.{self.target.name}{backend_of(self.target).binary_ending}"


def read_kernel(kernel: ir.OpView, target: Target) -> tuple[bytes, tuple[Bucket, ...]]:
    """Returns the bytecode of a decomposed kernel, and the buckets to compile it for."""
    if is_tiled(kernel):
        raise IRError.at(
            kernel, "the C library has no attention or linear layers; use norm-compile and its manifest"
        )
    program = RowProgram(kernel, "norm-schedule")
    for store in program.stores.values():
        raise IRError.at(store, "the C library cannot store into a cache; use norm-compile and its manifest")
    step = program.length_multiple
    if SCHEDULE in kernel.attributes:
        buckets = [Bucket("pinned", MAX_ACCESS)]
    elif length := program.shape[-1]:
        buckets = [Bucket(f"n{length}_a{size}", size) for size in (MAX_ACCESS, 1)[not target.is_gpu :]]
    elif target.is_gpu:
        buckets = [*_buckets(_WIDE_EDGES, step, _WIDE), *_buckets(_NARROW_EDGES, step, 1)]
    else:
        buckets = [*_buckets(_CPU_EDGES, step, 0)]
    return to_bytecode(kernel.operation), tuple(buckets)


def _buckets(edges: tuple[int, ...], step: int, width: int) -> Iterator[Bucket]:
    """Yields buckets of lengths that `step` and the vector `width` divide. A `width` of 0 allows any."""
    step = math.lcm(step, width or 1)
    for low, high in zip((0, *edges), (*edges, MAX_ROW_LENGTH)):
        if lengths := range(low - low % step + step, high + 1, step):
            # A schedule's vectors divide its row, so an odd multiple gets the narrowest.
            typical = (lengths[-1] // step - 1 | 1) * step if width == 1 else lengths[-1]
            name = ("loop" if high == MAX_ROW_LENGTH else f"n{high}") + (f"_v{width}" if width else "")
            yield Bucket(name, MAX_ACCESS if width == _WIDE else 1, lengths, typical)
