"""Mirrors `aiter.ops.triton`. The kernels are ours, and need no Triton."""

from norm_mlir.compat._lacking import lacking

__getattr__ = lacking(__name__)
