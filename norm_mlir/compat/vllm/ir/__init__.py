"""Mirrors `vllm.ir`."""

from norm_mlir.compat.vllm.ir import ops

__all__ = ["ops"]
