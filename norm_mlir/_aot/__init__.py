"""What norm-gen writes: kernels compiled ahead of time, and the C library that launches them."""
