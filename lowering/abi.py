"""The calling convention of a kernel, which the emitter, the runtime and the manifest all read."""

import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Self, TypeVar

from norm_mlir.dialect.ops import GROUP_AXES, Placement, Role
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import PARTIAL_SUMS, TILINGS, Tensor, run_of
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule.record import KernelSchedule, Schedule

_T = TypeVar("_T")
_Kind = Literal[
    "input",
    "output",
    "rows",
    "first_row",
    "first_block",
    "slices",
    "size",
    "input_stride",
    "output_stride",
    "scalar",
]
Size = tuple[int, int, int]
LaunchAttribute = Literal["programmatic_dependent_launch"]
"""A hint to the driver. One that does not know it launches without it."""

_MAX_THREADS = (1 << 32) - 1
"""HIP counts a launch's threads in 32 bits."""
MAX_ROWS = (1 << 31) - 1
"""CUDA's limit on workgroups. It also lets a kernel split a row's number into indices in 32 bits."""


@dataclass(frozen=True)
class Argument:
    """One argument of a kernel: a pointer, a count, a size of x, a stride in elements, or an f32."""

    kind: _Kind
    index: int | None = None
    axis: int | None = None

    @property
    def is_pointer(self) -> bool:
        return self.kind in ("input", "output")

    @property
    def rank(self) -> int:
        """Where it stands among a kernel's arguments: inputs, outputs, f32 values, and then the rest."""
        return {"input": 0, "output": 1, "scalar": 2}.get(self.kind, 3)

    @property
    def format(self) -> str:
        """The argument's type, as a format character of the `struct` module. An f32 is given as its bits."""
        return "I" if self.kind == "scalar" else "q"


def packer(arguments: Sequence[Argument]) -> struct.Struct:
    """Returns what packs the arguments' values for any launch, each at the start of a slot of 8 bytes."""
    return struct.Struct("".join(f"{argument.format}0q" for argument in arguments))


class Geometry(NamedTuple):
    """All that a driver is told about a launch, apart from its kernel, arguments and stream."""

    grid: Size
    """In workgroups."""
    block: Size
    shared_bytes: int
    attributes: tuple[LaunchAttribute, ...]


@dataclass(frozen=True)
class Cache:
    """A result that is written at slots. Its memory must already hold the elements of an input."""

    output: int
    input: int
    placement: Placement


class KernelInterface:
    """The base of each generator's calling convention."""

    if TYPE_CHECKING:  # Each has these, as fields in an order of its own or as properties.

        @property
        def name(self) -> str: ...
        @property
        def inputs(self) -> tuple[Tensor, ...]: ...
        @property
        def outputs(self) -> tuple[Tensor, ...]: ...
        @property
        def used(self) -> tuple[int, ...]: ...
        @property
        def schedule(self) -> KernelSchedule: ...
        @property
        def rows_per_block(self) -> int: ...
        @property
        def max_rows(self) -> int: ...
        @property
        def arguments(self) -> tuple[Argument, ...]: ...
        def alignment(self, pointer: Argument) -> int: ...
        def grid(self, rows: int) -> Size: ...

    @property
    def parts(self) -> tuple[Self, ...]:
        return (self,)

    @property
    def target(self) -> str:
        return self.schedule.target

    @property
    def row_lengths(self) -> range:
        """The row lengths that the kernel serves."""
        return self.schedule.lengths

    @property
    def block(self) -> Size:
        return self.schedule.block, 1, 1

    @property
    def shared_bytes(self) -> int:
        """The dynamic shared memory (LDS) of a workgroup. Kernels on rows declare theirs statically."""
        return 0

    @property
    def attributes(self) -> tuple[LaunchAttribute, ...]:
        return ("programmatic_dependent_launch",) if self.schedule.dependent_launch else ()

    @property
    def max_workgroups(self) -> int:
        return min(_MAX_THREADS // self.schedule.block, MAX_ROWS)

    def geometry(self, rows: int) -> Geometry:
        """Returns the geometry of a launch that covers `rows` rows."""
        return Geometry(self.grid(rows), self.block, self.shared_bytes, self.attributes)

    def tensor(self, pointer: Argument) -> Tensor:
        return (self.inputs if pointer.kind == "input" else self.outputs)[pointer.index or 0]

    def is_workspace(self, pointer: Argument) -> bool:
        return self.tensor(pointer).layout == PARTIAL_SUMS

    def pointers(self, inputs: Sequence[_T], outputs: Sequence[_T]) -> list[_T]:
        """The tensors behind the pointer arguments, in order."""
        return [*(inputs[position] for position in self.used), *outputs]


@dataclass(frozen=True)
class Interface(KernelInterface):
    """The calling convention of a kernel on rows."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    x: int
    """The input whose shape is the kernel's."""
    roles: tuple[Role, ...]
    """The role of each input."""
    output_grains: tuple[int, ...]
    schedule: Schedule
    optional: tuple[int, ...] = ()
    """The outputs that are skipped if their pointer is null."""
    summed: tuple[int, ...] | None = None
    """The axes that the kernel sums over, if it does.

    Its "rows" are then those of its workspaces: one for each slice and each index on the other leading axes.
    """
    caches: tuple[Cache, ...] = ()
    is_part: bool = False
    """Whether this is a part of a joint kernel, whose workgroups start somewhere inside the grid."""
    length_multiple: int = 1
    """What a row's length must be a multiple of, to hold whole groups and whole bytes of codes."""

    @staticmethod
    def of(program: RowProgram, schedule: Schedule) -> "Interface":
        return Interface(
            program.name,
            program.input_types,
            program.output_types,
            program.x,
            program.roles,
            program.output_grains,
            schedule,
            program.optional,
            program.summed,
            tuple(Cache(i, program.caches[i], op.placement) for i, op in program.stores.items()),
            length_multiple=program.length_multiple,
        )

    def inputs_with(self, *roles: Role) -> tuple[int, ...]:
        return tuple(position for position, role in enumerate(self.roles) if role in roles)

    @functools.cached_property
    def used(self) -> tuple[int, ...]:
        """The inputs that are passed as pointers."""
        return self.inputs_with(Role.STREAMED, Role.SHARED, Role.POOLED, Role.TABLE)

    @property
    def tables(self) -> tuple[int, ...]:
        return self.inputs_with(Role.TABLE)

    def role(self, pointer: Argument) -> Role:
        return Role.DESTINATION if pointer.kind == "output" else self.roles[pointer.index or 0]

    @property
    def rows_per_block(self) -> int:
        return self.schedule.rows_per_block

    def grid(self, rows: int) -> Size:
        return ceil_div(rows, self.rows_per_block), 1, 1

    @functools.cached_property
    def arguments(self) -> tuple[Argument, ...]:
        pointers = [Argument("input", i) for i in self.used]
        pointers += [Argument("output", i) for i in range(len(self.outputs))]
        *leading, _ = self.inputs[self.x].shape
        sums = self.summed is not None
        # Without sums, the first axis's size follows from the number of rows.
        axes = [axis for axis in range(0 if sums else 1, len(leading)) if leading[axis] is None]
        return (
            *pointers,
            *(Argument("scalar", position) for position in self.inputs_with(Role.SCALAR)),
            Argument("rows"),
            *((Argument("first_row"), Argument("slices")) if sums else ()),
            *(
                Argument("size", self.x, axis)
                for axis in (axes if self.schedule.row_length else [*axes, len(leading)])
            ),
            *(Argument("size", table, 0) for table in self.tables if self.inputs[table].shape[0] is None),
            *dict.fromkeys(
                Argument("size", cache.input, axis)
                for cache in self.caches
                for axis in cache.placement.slot_axes
                if self.inputs[cache.input].shape[axis] is None
                and (cache.input != self.x or axis not in axes)
            ),
            *(stride for pointer in pointers for stride in self.strides(pointer)),
            *[Argument("first_block")] * self.is_part,
        )

    def is_table(self, pointer: Argument) -> bool:
        return self.role(pointer) is Role.TABLE

    def cache(self, pointer: Argument) -> Cache | None:
        return next((each for each in self.caches if pointer == Argument("output", each.output)), None)

    def run_length(self, pointer: Argument) -> int:
        """How many of a thread's columns are adjacent in a cache, or in a tensor with shorter rows."""
        return math.gcd(self.schedule.vector_width, self.tensor(pointer).shape[-1] or 1)

    def grain(self, pointer: Argument) -> int:
        """The columns that share one of the tensor's elements; 0 if the whole row does."""
        if pointer.kind == "output":
            return self.output_grains[pointer.index or 0]
        return int(self.tensor(pointer).shape[-1:] not in ((), (1,)))

    def strides(self, pointer: Argument) -> list[Argument]:
        """One for each leading axis of x that the tensor has.

        Scales by group have one for the last too, and so any plain layout, as has a workspace that is read.
        One that is written is packed.
        """
        tensor, is_output = self.tensor(pointer), pointer.kind == "output"
        if tensor.layout in TILINGS or (is_output and self.is_workspace(pointer)):
            return []
        has_all = self.grain(pointer) > 1 or self.is_workspace(Argument("input", self.x))
        sizes = tensor.shape if has_all else tensor.shape[:-1]
        kind: _Kind = "output_stride" if is_output else "input_stride"
        return [Argument(kind, pointer.index, axis) for axis, size in enumerate(sizes) if size != 1]

    def followed_axes(self, pointer: Argument) -> dict[int, int]:
        """Maps each leading axis of x that the tensor has to the tensor's own axis."""
        if cache := self.cache(pointer):
            return cache.placement.followed
        rank = len(self.inputs[self.x].shape)
        lacks = rank - len(self.tensor(pointer).shape) if pointer.kind == "input" else 0
        end = rank - (GROUP_AXES if self.role(pointer) is Role.POOLED else 1)
        return {} if self.is_table(pointer) else {axis: axis - lacks for axis in range(lacks, end)}

    def alignment(self, pointer: Argument) -> int:
        """The bytes that the address of each of the tensor's rows must be a multiple of."""
        element, schedule = self.tensor(pointer).element, self.schedule
        in_runs = self.cache(pointer) or run_of(self.tensor(pointer).shape, (schedule.row_length,))
        width = self.run_length(pointer) if in_runs else schedule.vector_width
        vector = width * element.size // element.per_byte if self.grain(pointer) == 1 else 1
        return max(element.size, math.gcd(schedule.alignment, vector))

    @property
    def max_rows(self) -> int:
        """The most rows that one launch may cover."""
        most = min(self.max_workgroups * self.rows_per_block, MAX_ROWS)
        return most - most % self.row_multiple

    @property
    def row_multiple(self) -> int:
        """A launch that covers part of a batch must start at a multiple of this."""
        return max((TILINGS[each.layout].rows for each in self.outputs if each.layout in TILINGS), default=1)


class JointInterface(NamedTuple):
    """The calling convention of a joint kernel. Its grid is those of its parts, one after another."""

    name: str
    parts: tuple[Interface, ...]

    @property
    def arguments(self) -> tuple[Argument, ...]:
        """Those of the parts, by rank. Tensors are numbered through all parts, and counts by their part."""
        found, inputs, outputs = [], 0, 0
        for number, part in enumerate(self.parts):
            for each in part.arguments:
                first = outputs if each.kind.startswith("output") else inputs
                found.append(replace(each, index=number if each.index is None else first + each.index))
            inputs, outputs = inputs + len(part.inputs), outputs + len(part.outputs)
        return tuple(sorted(found, key=lambda argument: argument.rank))

    @property
    def target(self) -> str:
        return self.parts[0].target

    @property
    def block(self) -> Size:
        return self.parts[0].block

    @property
    def shared_bytes(self) -> int:
        return self.parts[0].shared_bytes

    @property
    def attributes(self) -> tuple[LaunchAttribute, ...]:
        return self.parts[0].attributes

    @property
    def max_rows(self) -> int:
        """The most rows that one launch may cover in each part."""
        return min(part.max_rows for part in self.parts) // (2 * len(self.parts))


Convention = KernelInterface | JointInterface
"""What a back end or a driver needs to know about a kernel of any kind."""


def row_parts(convention: Convention) -> tuple[Interface, ...]:
    return tuple(part for part in convention.parts if isinstance(part, Interface))
