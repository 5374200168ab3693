"""Mirrors `aiter.ops.triton.normalization`."""
