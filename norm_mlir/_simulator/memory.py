"""Simulates global memory with the host's own, allowing accesses only inside the launch's tensors."""

import ctypes
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from norm_mlir._simulator.faults import AccessTrap, FaultKind
from norm_mlir._simulator.values import Array
from norm_mlir.dialect.errors import NormError


@dataclass(frozen=True)
class Region:
    """A tensor in host memory, whose element (0, ..., 0) is at `address`. Its gaps are not part of it."""

    name: str
    address: int
    shape: tuple[int, ...]
    strides_in_bytes: tuple[int, ...]
    itemsize: int
    writable: bool

    def __post_init__(self) -> None:
        if len(self.shape) != len(self.strides_in_bytes) or self.itemsize < 1 or min((0, *self.shape)) < 0:
            raise NormError(
                f"region '{self.name}' is not a tensor: shape {self.shape}, "
                f"strides {self.strides_in_bytes}, itemsize {self.itemsize}"
            )

    @classmethod
    def of(cls, name: str, array: Array, writable: bool) -> "Region":
        """Returns the region of a NumPy array, which the caller keeps alive."""
        return cls(name, array.ctypes.data, array.shape, array.strides, array.itemsize, writable)


class _Runs:
    """A region as sorted, disjoint runs of bytes, so that its cost follows its rows and not its span."""

    def __init__(self, region: Region) -> None:
        self.region = region
        axes = list(zip(region.strides_in_bytes, region.shape))
        starts = np.array([region.address + sum(min(0, stride * (size - 1)) for stride, size in axes)])
        length = region.itemsize
        for stride, size in sorted((abs(stride), size) for stride, size in axes):
            if stride <= length:
                length += stride * (size - 1)
            else:
                starts = np.add.outer(np.arange(size) * stride, starts).ravel()
        starts.sort()
        apart = np.diff(starts) > length
        self.starts, self.ends = starts[np.r_[True, apart]], starts[np.r_[apart, True]] + length
        self.low, self.high = int(self.starts[0]), int(self.ends[-1])
        self._bytes = memoryview((ctypes.c_char * (self.high - self.low)).from_address(self.low))

    def room(self, addresses: Array) -> Array:
        """Returns how many bytes of the tensor follow each address without a gap, or at most 0 outside it."""
        run = np.searchsorted(self.starts, addresses, side="right") - 1
        return np.where(run < 0, 0, self.ends[run] - addresses)

    def items(self, size: int) -> Array:
        """Returns a view with an item of `size` bytes at every byte offset."""
        return np.ndarray((self.high - self.low - size + 1,), f"V{size}", self._bytes, strides=(1,))


class Memory:
    """The tensors of a launch, and the `segments` that the runtime adds, whose traffic is not counted."""

    def __init__(self, tensors: Sequence[Region], segments: Sequence[Region]) -> None:
        self._segments = segments
        # An input comes before an output that aliases it, so that reads are counted against the input.
        regions = [*sorted(tensors, key=lambda region: region.writable), *segments]
        self._all = [_Runs(region) for region in regions if 0 not in region.shape]
        self._writable = [runs for runs in self._all if runs.region.writable]
        self.read: Counter[str] = Counter()
        self.written: Counter[str] = Counter()

    def load(self, addresses: Array, size: int) -> Array:
        """Returns a row of `size` bytes for each address."""
        data = np.empty(len(addresses), f"V{size}")
        for runs, which in self._locate(addresses, size, store=False):
            offsets = addresses[which] - runs.low
            data[which] = runs.items(size)[offsets]
            self._count_read(runs.region, size * len(offsets))
        return data.view(np.uint8).reshape(-1, size)

    def store(self, addresses: Array, data: Array) -> None:
        size = data.shape[1]
        items = np.ascontiguousarray(data).view(f"V{size}")[:, 0]
        for runs, which in list(self._locate(addresses, size, store=True)):
            offsets = addresses[which] - runs.low
            runs.items(size)[offsets] = items[which]
            self.written[runs.region.name] += size * len(offsets)

    def load_scalar(self, address: int, size: int, waves: int) -> bytes:
        """Returns the bytes of a scalar load, as far as they are inside the tensor.

        LLVM widens a uniform load to the alignment that it knows, which cannot cross a page, and rounds up
        loads of arguments. So those may end early.
        """
        for runs in self._all:
            if runs.low <= address < runs.high:
                room = min(size, int(runs.room(np.array([address]))[0]))
                widened = address % size == 0 or runs.region in self._segments
                if room == size or (room > 0 and widened):
                    self._count_read(runs.region, room * waves)
                    return ctypes.string_at(address, room)
        raise self._outside(address, size, 0, store=False)

    def _count_read(self, region: Region, size: int) -> None:
        if region not in self._segments:
            self.read[region.name] += size

    def _locate(self, addresses: Array, size: int, store: bool) -> Iterator[tuple[_Runs, Array | slice]]:
        """Yields each region that the accesses touch, with those that lie in it. Traps on any other."""
        if not len(addresses):
            return
        low, high = int(addresses.min()), int(addresses.max()) + size
        left = np.ones(len(addresses), bool)
        for runs in self._writable if store else self._all:
            if high <= runs.low or runs.high <= low:
                continue
            if len(runs.starts) == 1 and runs.low <= low and high <= runs.high and left.all():
                yield runs, slice(None)
                return
            inside = left & (runs.room(addresses) >= size)
            if inside.any():
                yield runs, inside
                left = left & ~inside
        if left.any():
            index = int(left.argmax())
            raise self._outside(int(addresses[index]), size, index, store)

    def _outside(self, address: int, size: int, index: int, store: bool) -> AccessTrap:
        access = f"a {size}-byte {'store' if store else 'load'} at {address % (1 << 64):#x}"
        for runs in self._all:
            if runs.room(np.array([address]))[0] >= size:
                return AccessTrap(FaultKind.READ_ONLY, f"{access} is in '{runs.region.name}'", index)
        near = min(self._all, key=lambda runs: max(runs.low - address, address - runs.high + 1)).region
        detail = (
            f"{access} is not inside a tensor; it is at byte {address - near.address} of '{near.name}' "
            f"(shape {near.shape}, byte strides {near.strides_in_bytes})"
        )
        return AccessTrap(FaultKind.OUT_OF_BOUNDS, detail, index)
