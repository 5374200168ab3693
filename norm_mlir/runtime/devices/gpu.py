"""Runs kernels on a GPU."""

import ctypes
from collections.abc import Sequence

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.pipeline.stages import Build
from norm_mlir.runtime.arrays import View
from norm_mlir.runtime.devices.driver import Driver
from norm_mlir.runtime.executable import BoundLaunch, Executable
from norm_mlir.runtime.planning import PlannedLaunch


class GPUExecutable(Executable):
    """A kernel that is loaded on each device at its first launch there.

    Modules are never unloaded, since a captured graph may outlive every Python object.
    """

    def __init__(self, build: Build, driver: Driver) -> None:
        super().__init__(build)
        self.driver = driver
        self._functions: dict[int, int] = {}

    def bind(self, planned: Sequence[PlannedLaunch], views: Sequence[View], device: int) -> list[BoundLaunch]:
        return [GPULaunch(self, each, device) for each in planned]

    def function(self, device: int) -> int:
        """Returns the driver's handle of the kernel on `device`, and loads it there if need be."""
        if device not in self._functions:
            driver, interface = self.driver, self.interface
            if not driver.runs(interface.target, device):
                chip = driver.chip(device)
                raise NormError(f"the program is compiled for {interface.target}, but GPU {device} is {chip}")
            with driver.on(device):
                self._functions[device] = driver.load(self.binary, interface.name, interface.shared_bytes)
        return self._functions[device]

    def spilt_bytes(self, device: int) -> int:
        with self.driver.on(device):
            return self.driver.spilt_bytes(self.function(device))


class GPULaunch(BoundLaunch):
    """A launch that only enqueues work on the caller's stream, so that it can be captured in a graph."""

    def __init__(self, executable: GPUExecutable, planned: PlannedLaunch, device: int) -> None:
        super().__init__(executable, planned)
        self._driver, self._device = executable.driver, device
        first, count = ctypes.addressof(self._slots), len(self._slots)
        parameters = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        function = ctypes.c_void_p(executable.function(device))
        call = self._driver.bind_launch(function, planned.geometry, parameters)
        self._enqueue, self._arguments, self._stream = call

    def start(self, values: Sequence[int], stream: int) -> int:
        self._fill(*values)
        self._stream.value = stream
        return self._enqueue(*self._arguments)

    def _start_checked(self, values: Sequence[int], stream: int) -> None:
        with self._driver.on(self._device):
            if status := self.start(values, stream):
                raise self._driver.failure(self._enqueue, status)
