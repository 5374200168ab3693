"""The table of stages, the loop that runs it, and the kernel cache."""
