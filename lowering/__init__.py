"""Lowers scheduled row programs to machine code."""
