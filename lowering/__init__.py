"""From a scheduled row program to machine code."""
