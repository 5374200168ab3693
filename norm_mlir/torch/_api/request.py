"""Checks the arguments of `rms_norm`, `layer_norm` and `quantize`, and returns the kernel they need."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._api.checks import (
    F32_EPSILON,
    F32_MAX,
    FLOAT_DTYPES,
    check_choice,
    check_number,
    check_tensor,
)
from norm_mlir.torch._execution.call import Request
from norm_mlir.torch._execution.description import Input, describe_layer
from norm_mlir.torch._quant import settings_of

ROLES = (
    "x",
    "residual",
    "weight",
    "bias",
    "smooth",
    "scale",
    "x_bias",
    "gate",
    "global_scale",
    "counted",
    "amax_max",
)
_SINGLE = ("scale", "global_scale", "amax_max")
_ROWS = ("x", "residual", "gate", "dy", "dtotal", "mean", "rstd")
"""The roles that have x's leading axes, and so never broadcast."""


class Options(NamedTuple):
    """The options as the caller gave them, unchecked. Each has the name of a field of `Layer`."""

    norm: str | None
    eps: float | None = None
    residual_dtype: torch.dtype | None = None
    round_sum: bool = True
    weight_offset: float = 0.0
    round_before_weight: torch.dtype | None = None
    gate_first: bool = False
    activation: str | None = None
    dtype: torch.dtype | None = None
    return_unquantized: bool | str = False
    return_stats: bool = False
    quant: Any = None


def request(values: tuple[Any, ...], tensors: tuple[Any, ...], trains: bool = False) -> Request:
    """Checks a call and returns its kernel. `values` are the fields of `Options`, and `tensors` follow ROLES.

    Dynamo traces this, and guards only on what the kernel depends on, which includes no leading size.
    """
    options = Options(*values)
    given, named, alignment = checked_layer(
        options, tensors, options.quant is not None or not options.norm, trains
    )
    return Request(describe_layer(types_of(given), **named), alignment)


def checked_layer(
    options: Options, tensors: tuple[Any, ...], quantizes: bool, trains: bool = False
) -> tuple[dict[str, torch.Tensor], dict[str, Any], int]:
    """Checks a call, and returns its tensors by role, its options for `Layer`, and its scales' alignment."""
    given = {role: tensor for role, tensor in zip(ROLES, tensors) if tensor is not None or role == "x"}
    for role, tensor in given.items():
        check_tensor(role, tensor, given["x"], trains)
        check_choice(f"{role}'s dtype", tensor.dtype, (torch.float32,) if role in _SINGLE else FLOAT_DTYPES)
        _check_shape(role, tensor.shape, given["x"].shape)
    _check_options(options, given)
    settings = settings_of(options.quant, "scale" in given) if quantizes else {}
    alignment = specialized(settings.pop("scale_alignment", 1))
    quant = tuple([(name, specialized(value)) for name, value in settings.items()])
    eps = F32_EPSILON if options.eps is None else options.eps
    named = {name: specialized(value) for name, value in zip(Options._fields, options)}
    named.update(eps=specialized(eps), quant=quant)
    return given, named, alignment


def types_of(given: Mapping[str, torch.Tensor]) -> tuple[Input, ...]:
    """Returns each tensor's type. Leading sizes are dynamic, except those of 1 that broadcast."""
    types = []
    for role, tensor in given.items():
        leading = [1 if role not in _ROWS and size == 1 else None for size in tensor.shape[:-1]]
        shape = (1,) * tensor.ndim if role in _SINGLE else (*leading, specialized(tensor.shape[-1]))
        types.append((role, shape, tensor.dtype))
    return tuple(types)


def specialized(value: Any) -> Any:
    """Makes a number that Dynamo holds as a symbol into a constant, with a guard on its value."""
    return guard_scalar(value) if isinstance(value, int | float | torch.SymInt | torch.SymFloat) else value


def _check_options(options: Options, given: Mapping[str, torch.Tensor]) -> None:
    if options.eps is not None:
        check_number("eps", options.eps, 0)
    check_number("weight_offset", options.weight_offset, -F32_MAX)
    check_choice("activation", options.activation, (None, "silu"))
    for name in ("round_before_weight", "dtype", "residual_dtype"):
        if (dtype := getattr(options, name)) is not None:
            check_choice(name, dtype, FLOAT_DTYPES)
    for name in ("round_sum", "gate_first", "return_stats"):
        check_choice(name, getattr(options, name), (False, True))
    check_choice("return_unquantized", options.return_unquantized, (False, True, "smoothed"))
    for name, is_set, role in (
        ("weight_offset", options.weight_offset != 0, "weight"),
        ("residual_dtype", options.residual_dtype is not None, "residual"),
        ("gate_first", options.gate_first, "gate"),
        ("return_unquantized", options.return_unquantized == "smoothed", "smooth"),
    ):
        if is_set and role not in given:
            raise NormError(f"{name} is {getattr(options, name)}, but {role} is None")
    if options.return_unquantized and options.quant is None:
        raise NormError("return_unquantized is True, but quant is None")
    for role in ("smooth", "scale"):
        if role in given and options.quant is None:
            raise NormError(f"{role} is given, but quant is None")
    if "global_scale" in given and getattr(options.quant, "scale_dtype", None) is None:
        raise NormError("global_scale is given, but quant has no scale_dtype")
    if "smooth" in given and "scale" in given:
        raise NormError("smooth and scale are both given, but a static scale takes no smoothing")


def _check_shape(role: str, shape: torch.Size, whole: torch.Size) -> None:
    if role == "x":
        if not shape or shape[-1] == 0:
            raise NormError(f"x must have a last axis of at least one element, but has shape {tuple(shape)}")
    elif role in _ROWS:
        if shape != whole:
            raise NormError(f"{role} must have x's shape {tuple(whole)}, but has {tuple(shape)}")
    elif role in _SINGLE:
        if shape.numel() != 1 or len(shape) > len(whole):
            raise NormError(
                f"{role} must hold one value and have at most x's rank, but has shape {tuple(shape)}"
            )
    elif not (
        0 < len(shape) <= len(whole)
        and shape[-1] == whole[-1]
        and all(size == 1 or size == other for size, other in zip(shape[::-1], whole[::-1]))
    ):
        raise NormError(
            f"{role} must have x's row length and broadcast to x's shape {tuple(whole)}, "
            f"but has {tuple(shape)}"
        )
