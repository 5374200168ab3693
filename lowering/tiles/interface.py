"""The calling conventions of tile kernels. Each workgroup takes one item of work, which a launch counts."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import Tensor
from norm_mlir.lowering.abi import Argument, KernelInterface, Size
from norm_mlir.passes.linear_program import LinearProgram, input_role
from norm_mlir.passes.schedule import linear
from norm_mlir.passes.schedule.attention import count_tiles, shared_layout
from norm_mlir.passes.schedule.attention_record import AttentionSchedule
from norm_mlir.passes.schedule.linear_record import LinearSchedule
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
    def sized(self) -> Mapping[str, int]:
        """For each tensor whose dynamic sizes are arguments, how many of its first axes that holds for."""
        raise NotImplementedError

    @property
    def is_split(self) -> bool:
        return "workspace" in self.program.types

    @property
    def declared_length(self) -> int | None:
        """The row length that the types fix, if they do."""
        return self.program.types["out"].shape[-1]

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
            for role, axes in self.sized.items()
            for axis, size in enumerate(self.program.shapes.get(role, ())[:axes])
            if size is None
        )
        counts = Argument("rows"), Argument("first_row"), *[Argument("slices")] * self.is_split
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
    def sized(self) -> Mapping[str, int]:
        return dict.fromkeys(("q", "k", "pages", "query_starts", "key_scale", "value_scale"), 3)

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
    def sized(self) -> Mapping[str, int]:
        return {"out": 3}

    def items(self, shapes: Shapes, slices: int) -> int:
        return ceil_div(math.prod(shapes["out"]), self.schedule.block * self.schedule.vector_width)


@dataclass(frozen=True)
class LinearInterface(TileInterface):
    """An item is a tile of the rows, and of the columns of one epilogue."""

    program: LinearProgram
    schedule: LinearSchedule

    @property
    def rows_per_block(self) -> int:
        return self.schedule.tile_rows

    @property
    def sized(self) -> Mapping[str, int]:
        weights = {input_role(side.weights[0]): 1 for side in self.program.epilogues}
        return {"x": len(self.program.x.shape) - 1} | weights

    @property
    def declared_length(self) -> int | None:
        return self.program.x.shape[-1]

    @property
    def shared_bytes(self) -> int:
        return linear.shared_layout(self.program, self.schedule).size

    def items(self, shapes: Shapes, slices: int) -> int:
        inputs = [shapes.get(input_role(position), ()) for position in range(len(self.inputs))]
        return linear.count_tiles(self.program, inputs, self.schedule)

    def alignment(self, pointer: Argument) -> int:
        """Rows of K elements are read and written in vectors, and all others by the element."""
        program, tensor, length = self.program, self.tensor(pointer), self.schedule.row_length
        along_k = program.prologue.outputs
        if pointer.kind == "input":
            along_k = (*program.prologue.inputs, *program.weights)
        size, in_vectors = (
            tensor.element.size,
            pointer.index in along_k and tensor.shape[-1:] not in ((), (1,)),
        )
        return max(size, math.gcd(self.schedule.alignment, length * size) * in_vectors)
