"""norm-mlir for PyTorch."""

from norm_mlir.torch._importer import import_model

__all__ = ["import_model"]
