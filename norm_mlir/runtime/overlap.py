"""Whether strided tensors share memory.

The answers are exact, so the slices of one buffer that only interleave, such as Q and K in QKV, do not.
"""

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from norm_mlir.dialect.errors import NormError
from norm_mlir.runtime.arrays import View
from norm_mlir.runtime.planning import strides_of

_MAX_WORK = 100_000
"""Bounds NumPy's search, which is NP-hard in general. Strides that exhaust it are taken to overlap."""


def check_result(name: str, view: View, others: Mapping[str, View]) -> None:
    """Raises a `NormError` if a result's elements share memory with each other or with another result."""
    if _overlaps_itself(view):
        is_broadcast = any(size > 1 and not stride for size, stride in zip(view.shape, view.strides))
        kind = "a broadcast view" if is_broadcast else f"a view with the strides {view.strides}"
        raise NormError(f"{name} is {kind}, whose elements share memory")
    for other_name, other in others.items():
        if share_memory(view, other):
            raise NormError(f"{name} shares its memory with {other_name}")


def near_distances(first: View, second: View) -> tuple[int, int]:
    """Returns the open interval of `first.address - second.address` outside which they cannot overlap."""
    low, high = _extent(first.shape, first.strides, first.element.size)
    other_low, other_high = _extent(second.shape, second.strides, second.element.size)
    return other_low - high, other_high - low


def share_memory(first: View, second: View) -> bool:
    """Returns whether some byte belongs to an element of both views."""
    if 0 in first.shape or 0 in second.shape:
        return False
    low, high = near_distances(first, second)
    return low < first.address - second.address < high and _intersect(first, second)


def are_same_elements(first: View, second: View) -> bool:
    """Returns whether each index names the same bytes in both views."""
    return (
        first.address == second.address
        and (first.shape, first.element.size) == (second.shape, second.element.size)
        and strides_of(first) == strides_of(second)
    )


@functools.lru_cache(maxsize=1024)
def _overlaps_itself(view: View) -> bool:
    """Returns whether two indices of the view name the same element."""
    # Two such indices first differ on some axis. Both can be shifted until one is 0 up to that axis.
    for axis, size in enumerate(() if 0 in view.shape else view.shape):
        inner, strides = view.shape[axis + 1 :], view.strides[axis:]
        second = view.address + strides[0] * view.element.size
        if size > 1 and share_memory(
            View(view.address, inner, strides[1:], view.element),
            View(second, (size - 1, *inner), strides, view.element),
        ):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """Returns the offsets from a view's address of its lowest byte, and of the byte after its highest."""
    reaches = [(size - 1) * stride * itemsize for size, stride in zip(shape, strides)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize


@functools.lru_cache(maxsize=1024)
def _intersect(first: View, second: View) -> bool:
    try:
        return bool(np.shares_memory(_unreadable(first), _unreadable(second), max_work=_MAX_WORK))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def _unreadable(view: View) -> Any:
    """Returns an array at the view's addresses. They may be a GPU's, so it must never be read."""
    interface = {
        "version": 3,
        "data": (view.address, True),
        "shape": view.shape,
        "strides": tuple(stride * view.element.size for stride in view.strides),
        "typestr": f"|V{view.element.size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
