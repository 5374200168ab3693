"""Mirrors `aiter.ops`."""
