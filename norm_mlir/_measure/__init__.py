"""Checks, counts, times and tunes kernels, for norm-bench, norm-tune and `--stats`."""
