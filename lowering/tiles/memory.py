"""Loads and stores of tiles, in a kernel's tensors and in its workgroup's memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from norm_mlir.dialect.bindings import arith, gpu, ir, memref, ub, vector
from norm_mlir.dialect.values import Value, constant, index, integer, integer_attribute
from norm_mlir.lowering.abi import Argument
from norm_mlir.lowering.rows.memory import STREAMS
from norm_mlir.lowering.rows.prefetch import INTO_L2
from norm_mlir.lowering.threads.reduce import address_space
from norm_mlir.lowering.tiles.interface import TileInterface
from norm_mlir.lowering.tiles.tile import least, most, narrow, steps, wide, word
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.passes.targets import Target

ROWS = "norm.rows"
"""On a gather or a scatter: each row is adjacent in memory, and the mask is the same along any 16 columns."""
PITCH = "norm.pitch"
"""On one with `ROWS`: the elements from each row to the next."""
EARLY = "norm.early"
"""On a gather: it is a prefetch, and must not be moved towards its use."""
STABLE = "norm.stable"
"""On a load: no running kernel writes what it reads, so it may come before a dependent launch's wait."""
ASYNC = "norm.async"
"""On a scatter of a gather: the copy may land as late as the barriers' `PENDING` allows."""
PENDING = "norm.pending"
"""On a barrier: how many of the latest `ASYNC` copies need not have landed. Without it, none need have."""


@dataclass(frozen=True)
class Memory:
    """A tensor or a buffer, as a memref of one axis."""

    ref: ir.Value
    alignment: int
    """That of every row, in bytes."""
    pitch: int | None = None
    marks: tuple[str, ...] = ()

    @property
    def element(self) -> ir.Type:
        return self.ref.type.element_type

    def marked(self, *marks: str) -> "Memory":
        """Returns the same memory, whose accesses have these unit attributes too."""
        return replace(self, marks=(*self.marks, *marks))

    def load(self, offsets: Value) -> Value:
        """Loads the element at a scalar offset, or at each offset of a tile."""
        if not isinstance(offsets.type, ir.VectorType):
            # An offset may be negative, which an index of `memref.load` may not.
            dynamic, space = ir.ShapedType.get_dynamic_size(), self.ref.type.memory_space
            type_ = ir.MemRefType.get([], self.element, ir.StridedLayoutAttr.get(dynamic, []), space)
            element = memref.reinterpret_cast(type_, self.ref, [offsets.ir], [], [], [dynamic], [], [])
            return Value(memref.load(element, []))
        type_ = ir.VectorType.get(offsets.type.shape, self.element)
        mask = constant(-1, integer(1)).broadcast(type_)
        return Value(vector.gather(type_, self.ref, [index(0).ir], offsets.ir, mask.ir, ub.poison(type_)))

    def store(self, offsets: Value, tile: Value, wanted: Value) -> ir.OpView:
        mask = wanted.broadcast(offsets.type)
        return vector.ScatterOp(None, self.ref, [index(0).ir], offsets.ir, mask.ir, tile.ir)

    def load_rows(self, starts: Value, width: int) -> Value:
        """Loads `width` adjacent elements from each of a column of offsets."""
        tile = self.load(starts + steps(width, 1))
        self._describe(tile.ir.owner, width)
        return tile

    def store_rows(self, starts: Value, tile: Value, wanted: Value) -> None:
        width = tile.type.shape[1]
        self._describe(self.store(starts + steps(width, 1), tile, wanted), width)

    def prefetch_rows(self, starts: Value, width: int, line_bytes: int) -> None:
        for row in range(starts.type.shape[0]):
            start = Value(vector.extract(starts.ir, [], [row, 0]))
            for column in range(0, width, line_bytes * 8 // self.element.width):
                self.prefetch(start + column)

    def prefetch(self, offset: Value) -> None:
        """Brings the line at a scalar offset into the L2 cache."""
        memref.prefetch(self.ref, [offset.ir], is_write=False, locality_hint=INTO_L2, is_data_cache=True)

    def _describe(self, access: ir.OpView, width: int) -> None:
        alignment = math.gcd(self.alignment, width * self.element.width // 8)
        access.attributes["alignment"] = integer_attribute(alignment)
        if self.pitch:
            access.attributes[PITCH] = integer_attribute(self.pitch)
        for mark in (ROWS, *self.marks):
            access.attributes[mark] = ir.UnitAttr.get()


class Tensors:
    """A kernel's arguments, by the role of the tensor that each belongs to."""

    def __init__(self, interface: TileInterface, arguments: Mapping[Argument, Value]) -> None:
        self._interface, self._arguments = interface, arguments
        self.types = interface.program.types
        self.slices = narrow(arguments[Argument("slices")]) if interface.is_split else word(1)

    def __contains__(self, role: str) -> bool:
        return role in self.types

    def size(self, role: str, axis: int) -> Value:
        if (size := self.types[role].shape[axis]) is not None:
            return word(size)
        return narrow(self._arguments[Argument("size", self._interface.program.operands[role], axis)])

    def offset(self, role: str, *indices: Value) -> Value:
        """Returns the offset of the element at these first indices. An axis of size 1 ignores its own."""
        shape, total = self.types[role].shape, index(0)
        strides = {each.axis: each for each in self._interface.strides(self._interface.pointer(role))}
        for axis, at in enumerate(indices[: len(shape)]):
            if shape[axis] != 1:
                total += wide(at) * self._arguments[strides[axis]] if axis in strides else wide(at)
        return total

    def memory(self, role: str, streams: bool = False) -> Memory:
        pointer = self._interface.pointer(role)
        base, dynamic = self._arguments[pointer], ir.ShapedType.get_dynamic_size()
        # Any size serves, since nothing checks an offset against it.
        type_, size = ir.MemRefType.get([dynamic], base.element), index(1 << 62)
        ref = memref.reinterpret_cast(type_, base.ir, [], [size.ir], [], [0], [dynamic], [1])
        return Memory(ref, self._interface.alignment(pointer), marks=(STREAMS,) * streams)

    def read(self, role: str, *indices: Value) -> Value:
        return self.memory(role).load(self.offset(role, *indices))

    def position(self, role: str, *indices: Value, last: Value) -> Value:
        """Reads integers that the caller gave, and clamps them from 0 to `last`, since they may be bad."""
        found = self.read(role, *indices)
        if found.element.width == 32:
            return most(least(found, last), 0)
        return most(least(found, last.apply(arith.extui, found.element)), 0).apply(arith.trunci, last.element)


class Workgroup:
    """The waves of a workgroup, and the memory that they share. On the CPU it is one thread and its stack."""

    def __init__(self, target: Target, waves: int, shared_bytes: int) -> None:
        self.waves, self.lanes, self._is_gpu = waves, target.require_matrix_unit().lanes, target.is_gpu
        self.wave = narrow(Value(gpu.subgroup_id(upper_bound=waves))) if waves > 1 else word(0)
        self._space = address_space("workgroup") if target.is_gpu else None
        if shared_bytes:
            type_ = ir.MemRefType.get([shared_bytes], integer(8), memory_space=self._space)
            self._bytes = memref.alloca(type_, [], [], alignment=MAX_ACCESS)

    def lane(self) -> Value:
        """Returns the lane's number as a scalar, for prefetches, which take no tile."""
        return narrow(Value(gpu.lane_id(upper_bound=self.lanes)))

    def buffer(self, start: int, count: int, element: ir.Type, pitch: int | None = None) -> Memory:
        """Returns `count` elements of the shared memory, from the byte `start` on."""
        type_ = ir.MemRefType.get([count], element, memory_space=self._space)
        return Memory(memref.view(type_, self._bytes, index(start).ir, []), MAX_ACCESS, pitch)

    def barrier(self, pending: int | None = None) -> None:
        if self._is_gpu:
            op = gpu.barrier(address_spaces=ir.ArrayAttr.get([self._space]))
            if pending is not None:
                op.attributes[PENDING] = integer_attribute(pending)
