"""Passes on tensors, from torch ops to a scheduled row program."""
