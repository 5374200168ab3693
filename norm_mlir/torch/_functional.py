"""`rms_norm` and `layer_norm`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._launch import Tensors, launch_and_remember, repeat
from norm_mlir.torch._ops import KERNEL, KERNEL_OUT, may_skip_dispatcher
from norm_mlir.torch._request import ROLES, Options, check, check_tensor, kernel_for, results_of

_Out = torch.Tensor | Sequence[torch.Tensor | None] | None


def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    eps: float | None = None,
    *,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    round_before_weight: torch.dtype | None = None,
    dtype: torch.dtype | None = None,
    quant: torch.dtype | None = None,
    smooth: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    return_stats: bool = False,
    out: _Out = None,
) -> Any:
    """`x * rsqrt(mean(x * x) + eps) * (weight + weight_offset) + bias` over the last axis, in one kernel.

    The results are y; or with `quant` the codes and, unless `scale` is given, each row's scale; then with
    `residual` the sum; then with `return_stats` rstd. One is returned bare, several as a tuple.

    Args:
        eps: None means f32's epsilon, as in PyTorch.
        residual: Is added to x first. The norm sees the sum as it is returned.
        residual_dtype: The sum's type. By default, that of `x + residual`.
        round_before_weight: The type to round the normalised value to before the weight, as Llama does.
        dtype: The type that y is rounded to. By default x's, or f32 with `quant`.
        quant: The format to quantise y to: `torch.int8`.
        smooth: Multiplies y's columns before they are quantised.
        scale: One f32 value to quantise by, in place of a scale for each row.
        out: A tensor, or None, for each result. It may be x or `residual`.
    """
    options = (False, eps, weight_offset, round_before_weight, dtype, residual_dtype, quant, return_stats)
    return _normalize(options, (x, residual, weight, bias, smooth, scale), out)


def layer_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: torch.Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    round_before_weight: torch.dtype | None = None,
    dtype: torch.dtype | None = None,
    quant: torch.dtype | None = None,
    smooth: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    return_stats: bool = False,
    out: _Out = None,
) -> Any:
    """Subtracts each row's mean, and then does what `rms_norm` does. `return_stats` gives mean and rstd."""
    options = (True, eps, weight_offset, round_before_weight, dtype, residual_dtype, quant, return_stats)
    return _normalize(options, (x, residual, weight, bias, smooth, scale), out)


def _normalize(options: tuple[Any, ...], tensors: tuple[Any, ...], out: Any) -> Any:
    outs = None if out is None else list(out) if isinstance(out, tuple | list) else [out]
    label = results = None
    if not is_compiling():
        inputs = [tensor for tensor in tensors if tensor is not None]
        if may_skip_dispatcher(inputs + outs if outs else inputs) and outs != []:
            x, residual, weight, bias, smooth, _ = tensors
            label = (options, x is None, residual is None, weight is None, bias is None, smooth is None)
            results = repeat(label, inputs, outs)
    if results is None:
        results = _checked_call(Options(*options), tensors, outs, label)
    return results[0] if len(results) == 1 else tuple(results)


def _checked_call(options: Options, tensors: tuple[Any, ...], outs: list[Any] | None, label: Any) -> Tensors:
    """Goes through the dispatcher unless there is a `label` to remember the call by."""
    given = {role: tensor for role, tensor in zip(ROLES, tensors) if tensor is not None}
    check(options, given)
    weight, bias = given.get("weight"), given.get("bias")
    if bias is not None and (weight is None or weight.dtype != bias.dtype or weight.shape != bias.shape):
        # The ops take a bias only beside a weight of its own type.
        pair = (torch.ones_like(bias), bias) if weight is None else (weight.float(), bias.float())
        weight, bias = torch.broadcast_tensors(*pair)  # type: ignore[no-untyped-call]
        results = _normalize(tuple(options), (*tensors[:2], weight, bias, *tensors[4:]), outs)
        return results if isinstance(results, tuple) else [results]
    text, inputs = kernel_for(options, given), list(given.values())
    if outs is not None:
        outs = _completed(outs, text, given["x"])
    if label is not None and not inputs[0].is_meta:
        return launch_and_remember(label, text, inputs, (), outs)
    if outs is None:
        return list(KERNEL(text, inputs, []))
    KERNEL_OUT(text, inputs, outs)
    return outs


def _completed(outs: Sequence[Any], text: str, x: torch.Tensor) -> list[torch.Tensor]:
    """`outs`, checked, with a new tensor for each None."""
    types = results_of(text)
    if len(outs) != len(types):
        raise NormError(
            f"out must have a tensor or None for each of {len(types)} results, but has {len(outs)}"
        )
    completed = []
    for position, (tensor, (columns, dtype)) in enumerate(zip(outs, types)):
        name, shape = f"out[{position}]", (*x.shape[:-1], columns)
        if tensor is None:
            tensor = x.new_empty(shape, dtype=dtype)
        check_tensor(name, tensor, x)
        if tensor.shape != shape or tensor.dtype != dtype:
            found = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
            raise NormError(f"{name} must be {dtype} of shape {shape}, but is {found}")
        completed.append(tensor)
    return completed
