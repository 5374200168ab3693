"""Runs a kernel on PyTorch's tensors: directly, as a repeated call, or as a custom op."""
