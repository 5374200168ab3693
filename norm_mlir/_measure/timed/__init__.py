"""Times kernels and their peers on this machine. This needs PyTorch."""
