"""Runs kernels on this machine's cores."""

import ctypes
from collections.abc import Sequence

from llvmlite import binding as llvm

from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.lowering.backends.cpu.backend import HOST
from norm_mlir.lowering.environment import host_threads
from norm_mlir.lowering.pipeline.stages import Build
from norm_mlir.runtime.arrays import Place, View
from norm_mlir.runtime.devices.threads import Job, shares_openmp
from norm_mlir.runtime.executable import Executable
from norm_mlir.runtime.launches import recorders
from norm_mlir.runtime.pieces import Piece

_OPENMP_SHARE, _POOL_SHARE = 1 << 16, 1 << 18
"""With fewer elements for each, waking another thread of that kind costs more than it saves."""


class CPUExecutable(Executable):
    def __init__(self, build: Build) -> None:
        super().__init__(build)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), HOST.machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(self.binary))
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(self.interface.arguments))
        self._address = self._engine.get_function_address(self.interface.name)
        self._function = signature(self._address)

    def rows_per_launch(self, rows: int, row_length: int) -> int:
        share = _OPENMP_SHARE if shares_openmp() else _POOL_SHARE
        threads = max(1, min(host_threads(), rows * row_length // share))
        return min(ceil_div(rows, threads), self.interface.max_rows)

    def run(self, pieces: Sequence[Piece], views: Sequence[View], place: Place) -> None:
        if len(pieces) == 1:
            super().run(pieces, views, place)
            return
        addresses = [view.address for view in views]
        self.job(pieces).run(addresses)
        for piece in pieces if recorders else ():
            self.record(piece.rows, piece.rows, piece.values(addresses))

    def job(self, pieces: Sequence[Piece]) -> Job:
        """Its bases are the tensors' addresses."""
        return Job(self._address, [(*piece.offsets, *piece.scalars) for piece in pieces])

    def launch(self, grid: int, values: list[int], views: Sequence[View], place: Place) -> None:
        self._function(*values)  # ctypes releases the GIL.
