"""Fused, exact normalisation kernels from MLIR.

The public API is what `__all__` lists here, in `norm_mlir.norm` and in `norm_mlir.torch`. The other
subpackages are the compiler's own, and may change.
"""

import importlib as _importlib
from types import ModuleType as _ModuleType

from norm_mlir import _interrupts as _interrupts  # It has to come before the slow imports.
from norm_mlir._program import Program, compile
from norm_mlir.dialect.errors import NormError
from norm_mlir.runtime.arrays import LOADERS as _LOADERS
from norm_mlir.runtime.executable import record_launches

__version__ = "0.2.0"
__all__ = ["NormError", "Program", "compile", "record_launches"]


def __getattr__(name: str) -> _ModuleType:
    if name in ("norm", "torch"):  # PyTorch is an extra, and both take time to import.
        return _importlib.import_module(f"norm_mlir.{name}")
    raise AttributeError(f"module 'norm_mlir' has no attribute '{name}'")


_LOADERS["torch"] = lambda: __getattr__("torch")
