"""How each of AITER's implementations rounds and quantises, as options of `norm_mlir.torch`."""

from typing import Any, Literal

import torch
from torch import Tensor

from norm_mlir.torch import Quant

_AMAX_FLOOR = 1e-10


def _truncating(dtype: torch.dtype) -> Literal["toward_zero"] | None:
    return "toward_zero" if dtype == torch.int8 else None


def floored(dtype: torch.dtype, **options: Any) -> Quant:
    """The HIP kernel, and Triton's group quantiser."""
    return Quant(dtype, rounding=_truncating(dtype), amax_min=_AMAX_FLOOR, **options)


def opus(dtype: torch.dtype) -> Quant:
    return Quant(dtype, zero_scale=0.0)


def ck(dtype: torch.dtype) -> Quant:
    return Quant(dtype, rounding=_truncating(dtype), zero_scale=0.0)


def triton(dtype: torch.dtype, clamped: bool = False, **options: Any) -> Quant:
    """A clamp is symmetric, so it leaves out int8's -128."""
    qmax = 127 if clamped and dtype == torch.int8 else None
    return Quant(dtype, rounding=_truncating(dtype), qmax=qmax, **options)


def picks_hip(x: Tensor, sensitive: int) -> bool:
    """Whether AITER gives a call with one f32 scale a row to its HIP kernel, and not to opus."""
    return not sensitive and x.ndim == 2 and x.element_size() == 2 and x.shape[-1] <= 8192


def roundings(x: Tensor, sensitive: int = 0) -> dict[str, Any]:
    """The C++ kernels round nothing on the way, unless the model is said to be sensitive."""
    return {"round_sum": bool(sensitive), "round_before_weight": x.dtype if sensitive else None}


def adding(residual_in: Tensor, residual_out: Tensor) -> dict[str, Any]:
    return {"residual": residual_in, "residual_dtype": residual_out.dtype}
