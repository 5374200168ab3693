"""The public functions `rms_norm`, `layer_norm` and `quantize`, and their variants for the drop-ins."""

from typing import Any, Literal

import torch

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._api.checks import no_tensor
from norm_mlir.torch._api.request import Options, request
from norm_mlir.torch._api.training import train
from norm_mlir.torch._execution.call import Out, call, constant
from norm_mlir.torch._quant import Quant


def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    eps: float | None = None,
    *,
    bias: torch.Tensor | None = None,
    x_bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    round_sum: bool = True,
    weight_offset: float = 0.0,
    round_before_weight: torch.dtype | None = None,
    gate: torch.Tensor | None = None,
    gate_first: bool = False,
    activation: Literal["silu"] | None = None,
    dtype: torch.dtype | None = None,
    quant: torch.dtype | Quant | None = None,
    smooth: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
    return_unquantized: bool | Literal["smoothed"] = False,
    return_stats: bool = False,
    out: Out = None,
) -> Any:
    """`x * rsqrt(mean(x * x) + eps) * (weight + weight_offset) + bias` over the last axis, in one kernel.

    The results are y, or with `quant` the codes and, unless `scale` is given, the scales; then with
    `return_unquantized` y; then with `residual` the sum; then with `return_stats` rstd. One is returned bare,
    several as a tuple. A call without `quant` and `out` has gradients.

    Args:
        eps: None means f32's epsilon, as in PyTorch.
        x_bias: Is added to x's columns first, in f32.
        residual: Is added next.
        residual_dtype: The sum's type. By default, that of `x + residual`.
        round_sum: Whether the norm sees the sum as it is returned, or else in f32.
        round_before_weight: The type to round the normalised value to before the weight, as Llama does.
        gate: `silu(gate)` multiplies the norm's result, or with `gate_first` its input.
        activation: Is applied to the norm's result, before a gate.
        dtype: The type that y is rounded to. By default x's, but then `quant` sees y unrounded. Autocast
            does not change it.
        quant: The format to quantise y to with a scale for each row, or a `Quant`.
        smooth: Multiplies y's columns before they are quantised.
        scale: One f32 value to quantise by, in place of computed scales.
        global_scale: One f32 value that multiplies y before it is quantised with e4m3 scales.
        return_unquantized: With `"smoothed"`, gives `y * smooth` in y's place.
        return_stats: Also returns the statistics, as one f32 for each row.
        out: A tensor, or None, for each result. It may be x or `residual`. Group scales may have any strides.
    """
    # This tuple is the key that finds a repeated call, and any other call turns it into `Options` at once.
    # Building `Options` here would add 5% to a small call, whose cost is mostly host time.
    options = (
        "rmsnorm", eps, residual_dtype, round_sum, weight_offset, round_before_weight,
        gate_first, activation, dtype, return_unquantized, return_stats, quant,
    )  # fmt: skip
    tensors = (x, residual, weight, bias, smooth, scale, x_bias, gate, global_scale)
    return call(request, options, tensors, out, train)


def layer_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    *,
    x_bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    round_sum: bool = True,
    weight_offset: float = 0.0,
    round_before_weight: torch.dtype | None = None,
    gate: torch.Tensor | None = None,
    gate_first: bool = False,
    activation: Literal["silu"] | None = None,
    dtype: torch.dtype | None = None,
    quant: torch.dtype | Quant | None = None,
    smooth: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
    return_unquantized: bool | Literal["smoothed"] = False,
    return_stats: bool = False,
    out: Out = None,
) -> Any:
    """Subtracts each row's mean, and then does what `rms_norm` does. `return_stats` gives mean and rstd."""
    options = (
        "layernorm", eps, residual_dtype, round_sum, weight_offset, round_before_weight,
        gate_first, activation, dtype, return_unquantized, return_stats, quant,
    )  # fmt: skip
    tensors = (x, residual, weight, bias, smooth, scale, x_bias, gate, global_scale)
    return call(request, options, tensors, out, train)


def quantize(
    x: torch.Tensor,
    quant: torch.dtype | Quant,
    *,
    gate: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    smooth: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
    out: Out = None,
) -> Any:
    """Quantises x, or `x * silu(gate)`, and returns the codes and scales. See `rms_norm` for the keywords."""
    options = Options(None, dtype=dtype, quant=quant)
    return call(request, options, (x, None, None, None, smooth, scale, None, gate, global_scale), out)


def partial_rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    *,
    columns: int,
    residual: torch.Tensor | None = None,
    **options: Any,
) -> Any:
    """Does `rms_norm` with the statistics of the first `columns` only. `options` may only set roundings."""
    counted = constant(x, _counted, x.shape[-1], columns)
    tensors = (x, residual, weight, *[None] * 6, counted)
    return call(request, Options("rmsnorm", eps, **options), tensors, None)


def bounded_rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    scale_ub: torch.Tensor | None,
    residual: torch.Tensor | None = None,
    out: Out = None,
    **options: Any,
) -> Any:
    """Quantises `rms_norm`'s result. The kernel itself reads `scale_ub`, an upper bound on each amax."""
    tensors = (x, residual, weight, *[None] * 7, _bound(scale_ub, x))
    return call(request, Options("rmsnorm", eps, **options), tensors, out, train)


def bounded_quantize(
    x: torch.Tensor,
    quant: Quant,
    scale_ub: torch.Tensor | None,
    gate: torch.Tensor | None = None,
    out: Out = None,
) -> Any:
    """Does `quantize`, with `scale_ub` as in `bounded_rms_norm`."""
    tensors = (x, *[None] * 6, gate, None, None, _bound(scale_ub, x))
    return call(request, Options(None, quant=quant), tensors, out)


def _bound(scale_ub: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor | None:
    if scale_ub is None:
        return None
    if not isinstance(scale_ub, torch.Tensor):
        raise no_tensor("scale_ub", scale_ub)
    if scale_ub.numel() != 1:
        raise NormError(f"scale_ub must hold one value, but has shape {tuple(scale_ub.shape)}")
    return scale_ub.detach().reshape(()).to(x.device, torch.float32)


def _counted(device: torch.device, length: int, columns: int) -> torch.Tensor:
    gain: float = (length / columns) ** 0.5
    return (torch.arange(length, device=device) < columns).float() * gain
