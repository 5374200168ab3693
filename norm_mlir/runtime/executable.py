"""A compiled kernel and its launches, whether the processor, a GPU or the simulator runs it."""

import ctypes
import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from norm_mlir.lowering.abi import Interface, packer, row_parts
from norm_mlir.lowering.pipeline.stages import Build
from norm_mlir.runtime.arrays import Place, View
from norm_mlir.runtime.planning import PlannedLaunch

if TYPE_CHECKING:
    from norm_mlir._simulator import Counts


class Executable:
    def __init__(self, build: Build) -> None:
        (self.interface,) = build.interfaces
        self.binary: bytes = build.products["binary"]

    @property
    def rows(self) -> tuple[Interface, ...]:
        """The calling convention of each of its parts, if it is a kernel on rows."""
        return row_parts(self.interface)

    def rows_per_launch(self, rows: int, row_length: int) -> int:
        return self.interface.max_rows

    def bind(
        self, planned: Sequence[PlannedLaunch], views: Sequence[View], device: int
    ) -> Sequence["BoundLaunch"]:
        """Prepares the launches for tensors laid out as `views`, which are those of the pointer arguments."""
        raise NotImplementedError

    def run(
        self,
        planned: Sequence[PlannedLaunch],
        views: Sequence[View],
        place: Place,
        scalars: Sequence[int] = (),
    ) -> None:
        """Binds the launches and makes them once. `scalars` are the bits of the f32 arguments."""
        for launch in self.bind(planned, views, place.device):
            launch.run([*(view.address for view in views), *scalars], place.stream)

    def spilt_bytes(self, device: int) -> int:
        """Returns the bytes that a thread spills, if it is the driver that allocates registers, or else 0."""
        return 0


class BoundLaunch:
    """A launch whose geometry and arguments are packed ahead, apart from the values that each call supplies.

    Those are the first arguments: the tensors' addresses. A bound launch is not for sharing between threads.
    """

    counts: "Counts | None" = None
    """What the simulator counted in the latest launch."""

    def __init__(self, executable: Executable, *planned: PlannedLaunch) -> None:
        """Only the CPU binds several planned launches as one, since its threads make them at once."""
        self._executable, self._planned = executable, planned
        arguments, first = executable.interface.arguments, planned[0]
        self._slots = (ctypes.c_int64 * len(arguments)).from_buffer_copy(first.packed(arguments))
        self._fill = functools.partial(packer(arguments[: len(first.offsets)]).pack_into, self._slots, 0)

    def start(self, values: Sequence[int], stream: int) -> int:
        """Launches with `values` as the first arguments, on the current device. Returns a driver's status."""
        raise NotImplementedError

    def run(self, values: Sequence[int], stream: int) -> None:
        """Launches on this launch's part of the tensors at the addresses `values`, and raises on failure."""
        self._start_checked(self._planned[0].moved(values), stream)
        if recorders:
            self.record(values)

    def _start_checked(self, values: Sequence[int], stream: int) -> None:
        self.start(values, stream)

    def record(self, values: Sequence[int]) -> None:
        """Reports the launch to every open `record_launches` block."""
        name, target = self._executable.interface.name, self._executable.interface.target
        for each in self._planned:
            grid, block = math.prod(each.geometry.grid), math.prod(each.geometry.block)
            arguments = (*each.moved(values), *each.scalars)
            for launches in list(recorders.values()):
                launches.append(Launch(name, target, each.rows, grid, block, arguments, self.counts))


@dataclass(frozen=True)
class Launch:
    """A kernel launch that was made. On the CPU, each thread's share of the rows is one."""

    kernel: str
    target: str
    rows: int
    grid: int
    block: int
    arguments: tuple[int, ...]
    """As the manifest lists them."""
    counts: "Counts | None"
    """What the simulator counted, if it ran the kernel."""


recorders: dict[int, list[Launch]] = {}


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collects the launches that any thread makes while the block runs."""
    launches: list[Launch] = []
    recorders[id(launches)] = launches
    try:
        yield launches
    finally:
        del recorders[id(launches)]
