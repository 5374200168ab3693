"""Huge pages for large results on the CPU, where the faults of fresh memory cost more than a kernel."""

import ctypes
import functools
import mmap
from typing import Any

LARGE = 4 << 20
"""Bytes that hold a whole huge page wherever they start. NumPy gives the same advice from this size."""


def advise_huge_pages(address: int, size: int) -> None:
    """Asks Linux to back a large allocation with huge pages. Its settings may refuse."""
    if size >= LARGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        _madvise()(address + skipped, (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Any:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))
