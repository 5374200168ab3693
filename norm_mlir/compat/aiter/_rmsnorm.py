"""AITER's top-level rmsnorm functions with no quantiser, on which its HIP and opus kernels agree."""

from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir.compat.aiter._arguments import drop_in
from norm_mlir.compat.aiter._conventions import adding, roundings


@drop_in
def rms_norm(input: Tensor, weight: Tensor, epsilon: float, use_model_sensitive_rmsnorm: int = 0) -> Tensor:
    out: Tensor = norm.rms_norm(input, weight, epsilon, **roundings(input, use_model_sensitive_rmsnorm))
    return out


rmsnorm2d_fwd = rms_norm


@drop_in
def rmsnorm(out: Tensor, input: Tensor, weight: Tensor, epsilon: float, gemma_norm: bool = False) -> None:
    norm.rms_norm(input, weight, epsilon, weight_offset=float(gemma_norm), dtype=out.dtype, out=out)


@drop_in
def rms_norm_cu(out: Tensor, input: Tensor, weight: Tensor, epsilon: float) -> None:
    norm.rms_norm(input, weight, epsilon, dtype=out.dtype, out=out)


@drop_in
def fused_add_rms_norm_cu(input: Tensor, residual_in: Tensor, weight: Tensor, epsilon: float) -> None:
    """Overwrites `input` with the result, and `residual_in` with the sum."""
    norm.rms_norm(
        input, weight, epsilon, **adding(residual_in, residual_in), round_sum=False, out=(input, residual_in)
    )


@drop_in
def rmsnorm2d_fwd_with_add(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    epsilon: float,
    gemma_norm: bool = False,
    use_model_sensitive_rmsnorm: int = 0,
) -> None:
    options = adding(residual_in, residual_out) | roundings(input, use_model_sensitive_rmsnorm)
    offset, outs = float(gemma_norm), (out, residual_out)
    norm.rms_norm(input, weight, epsilon, weight_offset=offset, dtype=out.dtype, out=outs, **options)


@drop_in
def add_rmsnorm(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    epsilon: float,
    gemma_norm: bool = False,
) -> None:
    rmsnorm2d_fwd_with_add(out, input, residual_in, residual_out, weight, epsilon, gemma_norm)
