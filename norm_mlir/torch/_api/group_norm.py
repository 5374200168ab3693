"""The public functions `group_norm` and `instance_norm`."""

import functools
import math
from typing import Any, Literal

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.gating import ACTIVATIONS
from norm_mlir.dialect.group_view import view_groups
from norm_mlir.torch._api.checks import FLOAT_DTYPES, check_choice, check_count, check_number, check_tensor
from norm_mlir.torch._execution.call import Request, call
from norm_mlir.torch._execution.description import describe_layer

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"] | None


def group_norm(
    input: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes `torch.nn.functional.group_norm` and an activation in f32, and rounds once.

    A group of up to 16,384 elements takes one launch, and a longer one takes two. It has no gradients.

    Args:
        input: `(batch, channels, ...)`. A channels-last one is copied first, and the result is contiguous.
        weight: One value for each channel. It and `bias` may each be f32, f16 or bf16.
        out: It may be `input`.
    """
    _check_image(input)
    check_count("num_groups", num_groups, 1)
    if input.shape[1] % num_groups:
        raise NormError(f"num_groups must divide input's {input.shape[1]} channels, but is {num_groups}")
    check_number("eps", eps, 0)
    check_choice("activation", activation, (None, *ACTIVATIONS, "relu"))
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            _check_like(name, tensor, input, input.shape[1:2], FLOAT_DTYPES)
    if out is not None:
        _check_like("out", out, input, input.shape, (input.dtype,))
    sizes = [_fixed(size) for size in input.shape[1:]]
    if 0 in sizes:
        return torch.empty_like(input) if out is None else out
    rows, channels = _view(_fixed(num_groups), sizes[0], math.prod(sizes[1:]))
    shape = (input.shape[0], *rows)
    parameters = [None if each is None else each.reshape(channels) for each in (weight, bias)]
    direct = out.view(shape) if out is not None and out.is_contiguous() else None
    y: torch.Tensor = call(_request, (eps, activation), (input.reshape(shape), *parameters), direct)
    if out is None:
        return y.view(input.shape)
    return out.copy_(y.view(input.shape)) if direct is None else out


def instance_norm(
    input: torch.Tensor,
    running_mean: None = None,
    running_var: None = None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes `torch.nn.functional.instance_norm`, as `group_norm` does with a group for each channel.

    It keeps no running statistics, so it refuses them, and `momentum` has no effect.
    """
    for name, running in (("running_mean", running_mean), ("running_var", running_var)):
        if running is not None:
            raise NormError(f"{name} must be None, since kernels keep no running statistics")
    check_choice("use_input_stats", use_input_stats, (True,))
    _check_image(input)
    if input.ndim == 2:
        raise NormError(
            f"input must have a spatial axis after its channels, but has shape {tuple(input.shape)}"
        )
    return group_norm(input, max(input.shape[1], 1), weight, bias, eps, activation=activation, out=out)


def _check_image(x: torch.Tensor) -> None:
    check_tensor("input", x, x)
    check_choice("input's dtype", x.dtype, FLOAT_DTYPES)
    if x.ndim < 2:
        raise NormError(f"input must start with a batch and channels, but has shape {tuple(x.shape)}")


def _check_like(
    name: str, tensor: torch.Tensor, x: torch.Tensor, shape: torch.Size, dtypes: tuple[torch.dtype, ...]
) -> None:
    check_tensor(name, tensor, x)
    check_choice(f"{name}'s dtype", tensor.dtype, dtypes)
    if tensor.shape != shape:
        raise NormError(
            f"{name} must have shape {tuple(shape)} to match input, but has {tuple(tensor.shape)}"
        )


def _fixed(size: Any) -> int:
    """Returns a size as a number. Under `torch.compile` that adds a guard, as a kernel's rows are static."""
    return int(guard_scalar(size))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _view(groups: int, channels: int, positions: int) -> tuple[tuple[int, ...], ...]:
    return tuple(_remembered_view(groups, channels // groups, positions))


_remembered_view = functools.lru_cache(maxsize=1024)(view_groups)


def _request(options: tuple[Any, ...], tensors: tuple[Any, ...]) -> Request:
    eps, activation = options
    x, weight, bias = tensors
    inputs = [("x", (None, *[_fixed(size) for size in x.shape[1:]]), x.dtype)]
    for role, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            inputs.append((role, tuple([_fixed(size) for size in tensor.shape]), tensor.dtype))
    text = describe_layer(tuple(inputs), norm="groupnorm", eps=guard_scalar(eps), activation=activation)
    return Request(text)
