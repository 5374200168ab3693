"""The runtime's share of the environment variables."""

from norm_mlir.lowering.environment import host_threads, tuning_file

__all__ = ["host_threads", "tuning_file"]
