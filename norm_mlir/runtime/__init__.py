"""Binds arrays to compiled kernels and launches them."""
