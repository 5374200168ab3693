"""The back ends, one for each vendor, which take a kernel from the vector dialect to a binary."""

import functools

from norm_mlir.lowering.backends.amd.backend import AMD
from norm_mlir.lowering.backends.base import Backend
from norm_mlir.lowering.backends.cpu.backend import CPU
from norm_mlir.lowering.backends.nvidia.backend import NVIDIA
from norm_mlir.passes.targets import Target

_BACKENDS: dict[str, type[Backend]] = {"amd": AMD, "nvidia": NVIDIA, "cpu": CPU}


@functools.cache
def backend_of(target: Target) -> Backend:
    return _BACKENDS[target.vendor](target)
