"""Mirrors `flashinfer.norm`. A sum is normalised before it is rounded.

`enable_pdl` lets FlashInfer's launch overlap the one before it. Ours always does, on sm_90 and later.
"""

import warnings
from typing import Any

import torch

from norm_mlir.compat._arguments import FP8, fp8_format, require
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.flashinfer._fp4 import fp4_format, fp4_norm
from norm_mlir.compat.flashinfer.cute_dsl import add_rmsnorm_fp4quant as add_rmsnorm_fp4quant
from norm_mlir.compat.flashinfer.cute_dsl import rmsnorm_fp4quant as rmsnorm_fp4quant
from norm_mlir.dialect.errors import NormError
from norm_mlir.torch import layer_norm, rms_norm
from norm_mlir.torch._execution.call import constant


def rmsnorm(
    input: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    out: torch.Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Any:
    return rms_norm(input, weight, eps, out=out)


def gemma_rmsnorm(
    input: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    out: torch.Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Any:
    """Multiplies by `1 + weight`."""
    return rms_norm(input, weight, eps, weight_offset=1.0, out=out)


def fused_add_rmsnorm(
    input: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Writes the sum to `residual`, and its norm to `input`."""
    _add_and_normalize(input, input, residual, weight, eps)


def gemma_fused_add_rmsnorm(
    input: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    _add_and_normalize(input, input, residual, weight, eps, weight_offset=1.0)


def rmsnorm_quant(
    out: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    scale: float | torch.Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Writes `y / scale` in the fp8 format of `out`."""
    rms_norm(input, weight, eps, quant=fp8_format("out", out), scale=_scale(scale, input), out=out)


def fused_add_rmsnorm_quant(
    out: torch.Tensor,
    input: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    scale: float | torch.Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    _add_and_normalize(
        out, input, residual, weight, eps, quant=fp8_format("out", out), scale=_scale(scale, input)
    )


def layernorm(input: torch.Tensor, gemma: torch.Tensor, beta: torch.Tensor, eps: float = 1e-6) -> Any:
    """`gemma` is a plain weight, despite its name."""
    return layer_norm(input, gemma, beta, eps)


def layernorm_quant(
    out: torch.Tensor,
    input: torch.Tensor,
    gemma: torch.Tensor,
    beta: torch.Tensor,
    scale: float | torch.Tensor,
    eps: float = 1e-6,
) -> None:
    """Unlike `rmsnorm_quant`, it rounds y to input's type first."""
    quant, scale = fp8_format("out", out), _scale(scale, input)
    layer_norm(input, gemma, beta, eps, dtype=input.dtype, quant=quant, scale=scale, out=out)


def fused_rmsnorm_silu(
    input: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    out: torch.Tensor | None = None,
    block_scale: torch.Tensor | None = None,
) -> Any:
    """`silu(rmsnorm(input))`. An fp8 `out` takes it unscaled, and an fp4 one comes with NVFP4 scales."""
    dtype = getattr(out, "dtype", None)
    if dtype == torch.float4_e2m1fn_x2:
        return fp4_norm(input, weight, eps, fp4_format(), out, block_scale, activation="silu")
    if block_scale is not None:
        raise NormError(f"block_scale is given, but it belongs to an fp4 out, and out's dtype is {dtype}")
    if dtype not in FP8:
        return rms_norm(input, weight, eps, activation="silu", out=out)
    require(input=input)
    return rms_norm(input, weight, eps, activation="silu", quant=dtype, scale=constant(input, _one), out=out)


def _add_and_normalize(
    out: torch.Tensor,
    input: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    **options: Any,
) -> None:
    require(residual=residual)
    rms_norm(input, weight, eps, residual=residual, round_sum=False, out=(out, residual), **options)


def _scale(scale: float | torch.Tensor, input: torch.Tensor) -> torch.Tensor:
    require(input=input)
    if isinstance(scale, int | float):
        warnings.warn(
            "FlashInfer deprecates a float scale; give a tensor of one f32", FutureWarning, stacklevel=3
        )
        return input.new_full((1,), scale, dtype=torch.float32)
    require(scale=scale)
    return scale.to(input.device, torch.float32)


def _one(device: torch.device) -> torch.Tensor:
    return torch.ones(1, dtype=torch.float32, device=device)


__getattr__ = lacking(__name__)
