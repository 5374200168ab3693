"""Runs kernels on this machine's cores."""

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from concurrent import futures

from llvmlite import binding as llvm

from norm_mlir.lowering.codegen import target_machine
from norm_mlir.lowering.stages import Build
from norm_mlir.passes.targets import find_target
from norm_mlir.runtime.arrays import Place, View
from norm_mlir.runtime.environment import host_threads
from norm_mlir.runtime.executable import Executable
from norm_mlir.runtime.launches import Piece

_ELEMENTS_PER_THREAD = 1 << 18
"""With fewer, waking another thread costs more than it saves."""


class CPUExecutable(Executable):
    def __init__(self, build: Build) -> None:
        super().__init__(build)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(find_target("cpu")))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(self.binary))
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(self.interface.arguments))
        self._function = signature(self._engine.get_function_address(self.interface.name))

    def rows_per_launch(self, rows: int, row_length: int) -> int:
        threads = max(1, min(host_threads(), rows * row_length // _ELEMENTS_PER_THREAD))
        return min(-(-rows // threads), self.interface.max_rows)

    def run(self, pieces: Sequence[Piece], views: Sequence[View], place: Place) -> None:
        run = super().run
        others = [_pool().submit(run, [piece], views, place) for piece in pieces[1:]]
        try:
            run(pieces[:1], views, place)
        finally:  # The caller may free the tensors as soon as this returns.
            for other in others:
                other.result()

    def launch(self, grid: int, values: list[int], views: Sequence[View], place: Place) -> None:
        self._function(*values)  # ctypes releases the GIL.


@functools.cache
def _pool() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(host_threads(), "norm-mlir")


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of its parent's threads.
