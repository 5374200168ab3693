"""Runs AMD code objects in the simulator, on host memory."""

from collections.abc import Sequence

from norm_mlir import _simulator
from norm_mlir.lowering.pipeline.stages import Build
from norm_mlir.runtime.arrays import View
from norm_mlir.runtime.executable import BoundLaunch, Executable
from norm_mlir.runtime.planning import PlannedLaunch


class SimulatedExecutable(Executable):
    def __init__(self, build: Build) -> None:
        super().__init__(build)
        self.code = _simulator.load(self.binary, build.products["asm"])

    def bind(self, planned: Sequence[PlannedLaunch], views: Sequence[View], device: int) -> list[BoundLaunch]:
        return [SimulatedLaunch(self, each, views) for each in planned]


class SimulatedLaunch(BoundLaunch):
    def __init__(
        self, executable: SimulatedExecutable, planned: PlannedLaunch, views: Sequence[View]
    ) -> None:
        super().__init__(executable, planned)
        self._code, self._views = executable.code, views

    def start(self, values: Sequence[int], stream: int) -> int:
        self.counts = self.simulate(values)
        return 0

    def simulate(self, values: Sequence[int]) -> _simulator.Counts:
        self._fill(*values)
        interface, (planned,), regions = self._executable.interface, self._planned, []
        for argument, view, address, offset in zip(interface.arguments, self._views, values, planned.offsets):
            size, name = view.element.size, f"{argument.kind} {argument.index}"
            strides, is_written = tuple(stride * size for stride in view.strides), argument.kind == "output"
            regions.append(_simulator.Region(name, address - offset, view.shape, strides, size, is_written))
        # As a driver does, this copies each argument from its slot to where the code object expects it.
        kernarg, slots = b"", bytes(self._slots)
        for at, entry in zip(range(0, len(slots), 8), self._code.kernels[interface.name].metadata[".args"]):
            kernarg = kernarg.ljust(entry[".offset"], b"\0") + slots[at : at + entry[".size"]]
        grid, block, shared_bytes, _ = planned.geometry
        return self._code.launch(interface.name, grid, block, kernarg, regions, dynamic_lds=shared_bytes)
