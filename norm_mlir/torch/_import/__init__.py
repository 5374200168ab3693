"""Turns a whole PyTorch model into torch-dialect IR."""
