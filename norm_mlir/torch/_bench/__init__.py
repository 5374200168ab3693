"""Times our kernels and their peers on PyTorch's tensors."""
