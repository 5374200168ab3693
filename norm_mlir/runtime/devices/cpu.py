"""Runs kernels on this machine's cores."""

import ctypes
from collections.abc import Sequence

from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.lowering.backends.cpu.backend import HOST
from norm_mlir.lowering.backends.llvm_child import link
from norm_mlir.lowering.environment import host_threads
from norm_mlir.lowering.pipeline.stages import Build
from norm_mlir.runtime.arrays import View
from norm_mlir.runtime.devices.threads import prepare, run_on_threads, shares_openmp
from norm_mlir.runtime.executable import BoundLaunch, Executable
from norm_mlir.runtime.planning import PlannedLaunch

_OPENMP_SHARE, _POOL_SHARE = 1 << 16, 1 << 18
"""The fewest elements for which it pays to wake one of OpenMP's threads, or one of our own pool's."""


class CPUExecutable(Executable):
    def __init__(self, build: Build) -> None:
        super().__init__(build)
        self.address, self._code = link(self.binary, self.interface.name, HOST)

    def rows_per_launch(self, rows: int, row_length: int) -> int:
        share = _OPENMP_SHARE if shares_openmp() else _POOL_SHARE
        threads = max(1, min(host_threads(), rows * row_length // share))
        return min(ceil_div(rows, threads), self.interface.max_rows)

    def bind(self, planned: Sequence[PlannedLaunch], views: Sequence[View], device: int) -> list[BoundLaunch]:
        return [CPULaunch(self, planned)]


class CPULaunch(BoundLaunch):
    """One call of the kernel for each thread's share of the rows."""

    def __init__(self, executable: CPUExecutable, planned: Sequence[PlannedLaunch]) -> None:
        super().__init__(executable, *planned)
        arguments = executable.interface.arguments
        formats = "".join(argument.format for argument in arguments)
        calls = [each.packed(arguments) for each in planned]
        self._worker, self._job = prepare(executable.address, formats, calls, self._slots)
        self._address, self._threads = ctypes.addressof(self._job), min(len(calls), host_threads())
        # Each call adds its own arguments to the slots, which hold only what the caller supplies.
        self._slots[:] = [0] * len(arguments)

    def start(self, values: Sequence[int], stream: int) -> int:
        self._fill(*values)
        self._job[0] = 0
        if self._threads == 1:
            self._worker(self._address)  # ctypes releases the GIL.
        else:
            run_on_threads(self._worker, self._address, self._threads)
        return 0
