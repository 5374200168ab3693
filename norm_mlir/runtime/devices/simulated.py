"""Runs AMD code objects in the simulator, on host memory."""

import struct
from collections.abc import Sequence

from norm_mlir import _simulator
from norm_mlir.lowering.pipeline.stages import Build
from norm_mlir.runtime.arrays import Place, View
from norm_mlir.runtime.executable import Executable


class SimulatedExecutable(Executable):
    def __init__(self, build: Build) -> None:
        super().__init__(build)
        self._code = _simulator.load(self.binary, build.products["asm"])

    def launch(self, grid: int, values: list[int], views: Sequence[View], place: Place) -> _simulator.Counts:
        regions = []
        for argument, view in zip(self.interface.arguments, views):
            size, name = view.element.size, f"{argument.kind} {argument.index}"
            strides = tuple(stride * size for stride in view.strides)
            regions.append(
                _simulator.Region(name, view.address, view.shape, strides, size, argument.kind == "output")
            )
        packed = struct.pack(f"<{len(values)}q", *values)
        return self._code.launch(self.interface.name, (grid, 1, 1), (self.block, 1, 1), packed, regions)
