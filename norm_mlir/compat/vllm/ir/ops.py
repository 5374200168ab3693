"""The functional norms of `vllm.ir.ops`, which round as their Python definitions do."""

from typing import Any

import torch

import norm_mlir.torch as norm
from norm_mlir.compat._arguments import require
from norm_mlir.compat._lacking import lacking
from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._api.functional import partial_rms_norm


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, epsilon: float, variance_size: int | None = None
) -> torch.Tensor:
    y: torch.Tensor = _normalize(x, weight, epsilon, variance_size)
    return y.to(x.dtype)


def fused_add_rms_norm(
    x: torch.Tensor,
    x_residual: torch.Tensor,
    weight: torch.Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns y and the sum. The sum is normalised before it is rounded."""
    require(x=x, x_residual=x_residual)
    adding = {"residual": x_residual, "residual_dtype": x.dtype, "round_sum": False}
    y, total = _normalize(x, weight, epsilon, variance_size, **adding)
    return y.to(x.dtype), total


def _normalize(
    x: torch.Tensor, weight: torch.Tensor | None, epsilon: float, variance_size: int | None, **options: Any
) -> Any:
    """Runs the norm, and multiplies by the weight in the weight's dtype. The caller casts to x's."""
    if isinstance(weight, torch.Tensor) and weight.dtype != torch.float32:
        options |= {"round_before_weight": weight.dtype, "dtype": weight.dtype}
    if variance_size is None:
        return norm.rms_norm(x, weight, epsilon, **options)
    require(x=x)
    if not (isinstance(variance_size, int) and x.ndim and 0 < variance_size <= x.shape[-1]):
        raise NormError(
            f"variance_size must be from 1 to the row length of x {tuple(x.shape)}, but is {variance_size!r}"
        )
    return partial_rms_norm(x, weight, epsilon, columns=variance_size, **options)


__getattr__ = lacking(__name__)
