"""The calling conventions of tile kernels. Each workgroup takes one item of work, which a launch counts."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import Tensor
from norm_mlir.lowering.abi import Argument, KernelInterface, Size
from norm_mlir.passes.schedule.attention import count_tiles, shared_layout
from norm_mlir.passes.schedule.attention_record import AttentionSchedule
from norm_mlir.passes.schedule.merge import MergeSchedule
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.passes.tile_program import TileProgram

Shapes = Mapping[str, tuple[int, ...]]
"""The shapes of a call's tensors, by role."""

_IN_VECTORS = ("q", "k", "v", "out")
"""The tensors whose rows are read or written in vectors, and so follow the schedule's alignment."""


@dataclass(frozen=True)
class TileInterface(KernelInterface):
    program: TileProgram

    @property
    def name(self) -> str:
        return self.program.name

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.program.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.program.outputs

    @property
    def used(self) -> tuple[int, ...]:
        return self.program.read

    @property
    def rows_per_block(self) -> int:
        raise NotImplementedError

    @property
    def sized(self) -> tuple[str, ...]:
        """The roles of the tensors whose dynamic sizes are arguments."""
        raise NotImplementedError

    def items(self, shapes: Shapes, slices: int) -> int:
        """Returns how many items of work there are for tensors of these shapes."""
        raise NotImplementedError

    def grid(self, rows: int) -> Size:
        return rows, 1, 1

    @property
    def max_rows(self) -> int:
        return self.max_workgroups

    def pointer(self, role: str) -> Argument:
        if role in self.program.results:
            return Argument("output", self.program.results.index(role))
        return Argument("input", self.program.operands[role])

    def roles_of(self, pointer: Argument) -> list[str]:
        return [role for role in self.program.types if self.pointer(role) == pointer]

    @functools.cached_property
    def arguments(self) -> tuple[Argument, ...]:
        pointers = [Argument("input", position) for position in self.used]
        pointers += [Argument("output", position) for position in range(len(self.outputs))]
        sizes = (
            Argument("size", self.program.operands[role], axis)
            for role in self.sized
            for axis, size in enumerate(self.program.shapes.get(role, ())[:3])
            if size is None
        )
        counts = Argument("rows"), Argument("first_row"), Argument("slices")
        return (*pointers, *counts, *dict.fromkeys(sizes), *(s for p in pointers for s in self.strides(p)))

    def strides(self, pointer: Argument) -> list[Argument]:
        """One for each axis but the last, unless its size is 1. A workspace is packed."""
        sizes = () if self.is_workspace(pointer) else self.tensor(pointer).shape[:-1]
        kind: Any = f"{pointer.kind}_stride"
        return [Argument(kind, pointer.index, axis) for axis, size in enumerate(sizes) if size != 1]

    def alignment(self, pointer: Argument) -> int:
        in_vectors = any(role in _IN_VECTORS for role in self.roles_of(pointer))
        least = MAX_ACCESS if self.is_workspace(pointer) else self.tensor(pointer).element.size
        return max(least, self.schedule.alignment * in_vectors)


@dataclass(frozen=True)
class AttentionInterface(TileInterface):
    """An item is one split of the keys, for one KV head and one tile of its queries and heads."""

    schedule: AttentionSchedule

    @property
    def rows_per_block(self) -> int:
        return self.schedule.tile_rows

    @property
    def sized(self) -> tuple[str, ...]:
        return "q", "k", "pages", "query_starts", "key_scale", "value_scale"

    @property
    def shared_bytes(self) -> int:
        return shared_layout(self.program, self.schedule).size

    def items(self, shapes: Shapes, slices: int) -> int:
        return count_tiles(shapes, self.schedule.tile_rows) * slices


@dataclass(frozen=True)
class MergeInterface(TileInterface):
    """An item is a run of the result's elements, in row-major order."""

    schedule: MergeSchedule

    @property
    def rows_per_block(self) -> int:
        return 1

    @property
    def sized(self) -> tuple[str, ...]:
        return ("out",)

    def items(self, shapes: Shapes, slices: int) -> int:
        return ceil_div(math.prod(shapes["out"]), self.schedule.block * self.schedule.vector_width)
