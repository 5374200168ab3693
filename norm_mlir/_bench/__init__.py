"""What norm-bench measures and how it reports. The timing needs PyTorch, and is in `torch._bench`."""
