"""Runs kernels on a GPU."""

import ctypes
from collections.abc import Sequence
from ctypes import c_void_p

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.pipeline.stages import Build
from norm_mlir.runtime.arrays import Place, View
from norm_mlir.runtime.devices.driver import Driver
from norm_mlir.runtime.executable import Executable


class GPUExecutable(Executable):
    """A launch only enqueues work on the caller's stream, so it can be captured in a graph.

    Modules are never unloaded, since a captured graph may outlive every Python object.
    """

    def __init__(self, build: Build, driver: Driver) -> None:
        super().__init__(build)
        self._driver = driver
        self._functions: dict[int, int] = {}
        self._count = len(self.interface.arguments)
        self._values, self._pointers = ctypes.c_int64 * self._count, c_void_p * self._count

    def launch(self, grid: int, values: list[int], views: Sequence[View], place: Place) -> None:
        packed = self._values(*values)
        first = ctypes.addressof(packed)
        pointers = self._pointers(*range(first, first + 8 * self._count, 8))
        with self._driver.on(place.device):
            function = self._functions.get(place.device) or self._load(place.device)
            self._driver.call(
                "launch", function, grid, 1, 1, self.block, 1, 1, 0, place.stream, pointers, None
            )

    def handle(self, device: int) -> int:
        """The driver's name for the kernel, once it has been launched on `device`."""
        return self._functions[device]

    def _load(self, device: int) -> int:
        driver, target = self._driver, self.interface.schedule.target
        if not driver.runs(target, device):
            raise NormError(
                f"the program is compiled for {target}, but GPU {device} is {driver.chip(device)}"
            )
        self._functions[device] = driver.load(self.binary, self.interface.name)
        return self._functions[device]
