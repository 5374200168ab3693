"""Mirrors `aiter.ops.triton`. The kernels are ours, and need no Triton."""
