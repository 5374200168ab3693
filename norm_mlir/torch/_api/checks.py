"""Checks of single arguments. Dynamo traces them, and they add no guard on a leading size."""

from collections.abc import Collection
from typing import Any

import torch

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import FLOATS
from norm_mlir.torch._execution.arrays import DTYPES, refuse_gradient

FLOAT_DTYPES = tuple(DTYPES[element] for element in FLOATS)
F32_EPSILON, F32_MAX = torch.finfo(torch.float32).eps, torch.finfo(torch.float32).max


def no_tensor(name: str, tensor: object) -> NormError:
    found = "None" if tensor is None else type(tensor).__name__
    return NormError(f"{name} must be a torch tensor, but is {found}")


def check_tensor(name: str, tensor: Any, x: torch.Tensor, trains: bool = False) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise no_tensor(name, tensor)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise NormError(
            f"{name} must be a dense tensor, but is {'nested' if tensor.is_nested else tensor.layout}"
        )
    if tensor.device != x.device:
        raise NormError(f"{name} is on {tensor.device}, but x is on {x.device}")
    if not trains:
        refuse_gradient(name, tensor)


def check_choice(name: str, value: object, allowed: Collection[object]) -> None:
    if not (value is None or isinstance(value, str | bool | torch.dtype)) or value not in allowed:
        raise NormError(f"{name} must be {' or '.join(map(repr, allowed))}, but is {value!r}")


def check_number(name: str, number: object, least: float) -> None:
    if not isinstance(number, int | float | torch.SymFloat) or not least <= number <= F32_MAX:
        raise NormError(f"{name} must be a number from {least:g} to {F32_MAX:g}, but is {number!r}")


def check_count(name: str, number: object, least: int) -> None:
    if not isinstance(number, int | torch.SymInt) or number < least:
        raise NormError(f"{name} must be a whole number of at least {least}, but is {number!r}")
