"""Describes a call of a module by all that can change what it computes, and by no batch or sequence length.

Dynamo traces this file, and can pass plain tuples to a function that it does not trace, but no named ones.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from norm_mlir.torch._api.request import specialized


class Layout(NamedTuple):
    """A tensor's type."""

    shape: tuple[int, ...]
    """A negative size stands for any size above 1. On one axis, equal numbers stand for equal sizes."""
    depths: tuple[int, ...]
    """For each axis, how many others have a greater stride."""
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class Call(NamedTuple):
    values: tuple[Any, ...]
    """The module's tensors, the positional arguments and the keyword arguments, with tensors as `Layout`s."""
    keywords: tuple[str, ...]
    training: bool
    grad_enabled: bool
    autocast: tuple[str, torch.dtype] | None
    """The type of device and the dtype, if autocast is on."""

    @classmethod
    def of(cls, described: tuple[Any, ...]) -> "Call":
        values = [Layout(*value) if is_tensor else value for is_tensor, value in described[0]]
        return cls(tuple(values), *described[1:])


def is_plain(value: object) -> bool:
    """Returns whether `value` is a constant that is compared by its value."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, int | float | str | torch.dtype | torch.device)


def describe_call(
    owned: Sequence[Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    training: bool,
    fixed: Collection[int] | None,
) -> tuple[Any, ...]:
    """Describes a call of a module that has the tensors `owned`, in plain tuples for `Call.of`.

    An argument's leading sizes are left open, except 0, 1 and those in `fixed`. With None, all are kept.
    """
    given = [*args, *kwargs.values()]
    tensors = [each for each in given if isinstance(each, torch.Tensor)]
    values = [_describe(each, tensors, None) for each in owned]
    values += [_describe(each, tensors, fixed) for each in given]
    device = tensors[0].device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    autocast = (device, torch.get_autocast_dtype(device)) if is_cast else None
    return tuple(values), tuple(kwargs), training, torch.is_grad_enabled(), autocast


def _describe(value: Any, tensors: Sequence[torch.Tensor], fixed: Collection[int] | None) -> Any:
    if not isinstance(value, torch.Tensor):
        return False, specialized(value)
    shape = []
    for axis, size in enumerate(value.shape):
        if fixed is None or axis == value.ndim - 1 or any([size == each for each in (0, 1, *fixed)]):  # noqa: C419
            shape.append(specialized(size))
        else:
            alike = [i for i, other in enumerate(tensors) if axis < other.ndim and other.shape[axis] == size]
            shape.append(-1 - alike[0])
    strides = value.stride()
    depths = [len([other for other in strides if other > stride]) for stride in strides]
    return True, (tuple(shape), tuple(depths), value.dtype, value.device, value.requires_grad)
