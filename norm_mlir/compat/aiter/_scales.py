"""Views a caller's scale buffer as AITER's kernels fill it: from its first byte, whatever its shape."""

import math

import torch
from torch import Tensor

from norm_mlir import NormError
from norm_mlir.dialect.sizes import round_up
from norm_mlir.dialect.types import SHUFFLED, TILINGS

E8M0 = torch.float8_e8m0fnu


def row_major(buffer: Tensor, x: Tensor, groups: int = 1, mx: bool = False) -> Tensor:
    shape = (*x.shape[:-1], groups)
    if buffer.shape == shape and (not mx or buffer.element_size() == 1):
        return buffer.view(E8M0) if mx else buffer
    return start_of(buffer, math.prod(shape), mx).view(shape)


def column_major(buffer: Tensor, x: Tensor, groups: int, mx: bool) -> Tensor:
    shape = (groups, *x.shape[:-1])
    is_transposed = buffer.ndim == 2 and not buffer.is_contiguous()
    return start_of(buffer.T if is_transposed else buffer, math.prod(shape), mx).view(shape).movedim(0, -1)


def shuffled_shape(rows: int, groups: int) -> tuple[int, int]:
    padding = TILINGS[SHUFFLED].padding
    return round_up(rows, padding[0]), round_up(groups, padding[1])


def start_of(buffer: Tensor, count: int, mx: bool) -> Tensor:
    """Returns the first `count` scales. Errors say `out[1]`, which `drop_in` rewrites to AITER's name."""
    if not buffer.is_contiguous():
        raise NormError(f"out[1] must be contiguous, but has strides {buffer.stride()}")
    flat = buffer.view(-1).view(E8M0) if mx else buffer.view(-1)
    if flat.numel() < count:
        raise NormError(
            f"out[1] must hold {count} scales, but is {buffer.dtype} of shape {tuple(buffer.shape)}"
        )
    return flat[:count]
