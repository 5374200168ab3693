"""Fused, exact normalisation kernels from MLIR."""

from norm_mlir.dialect.errors import NormError

__version__ = "0.1.0"
__all__ = ["NormError"]
