"""Mirrors `aiter.ops.triton.attention`."""

from norm_mlir.compat._lacking import lacking

__getattr__ = lacking(__name__)
