"""The `NORM_*` environment variables."""

import os

from norm_mlir.dialect.errors import NormError


def host_threads() -> int:
    """`NORM_NUM_THREADS`, or else the cores that this process may use."""
    text = os.environ.get("NORM_NUM_THREADS")
    if not text:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not text.isdecimal() or int(text) < 1:
        raise NormError(f"NORM_NUM_THREADS must be a positive whole number, but is '{text}'")
    return int(text)


def tuning_file() -> str:
    """`NORM_TUNING_FILE`: the schedules for the kernels that `norm_mlir.torch` compiles. It may be empty."""
    return os.environ.get("NORM_TUNING_FILE", "")
