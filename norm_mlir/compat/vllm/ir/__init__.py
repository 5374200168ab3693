"""Mirrors `vllm.ir`."""

from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.vllm.ir import ops

__all__ = ["ops"]


__getattr__ = lacking(__name__)
