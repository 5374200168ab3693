"""How each of AITER's implementations rounds and quantises, as options of `norm_mlir.torch`."""

import functools
from typing import Any, Literal

import torch
from torch import Tensor

from norm_mlir.dialect.types import E4M3_FNUZ
from norm_mlir.passes.targets import find_target
from norm_mlir.runtime.machine import default_target
from norm_mlir.torch import Quant

_AMAX_FLOOR = 1e-10


class _ChipsFP8:
    """Stands for the chip's fp8 format as an argument's default, which is fixed before the chip is known."""

    def __repr__(self) -> str:
        return repr(resolved(self))


CHIPS_FP8: Any = _ChipsFP8()


def resolved(dtype: torch.dtype | _ChipsFP8) -> torch.dtype:
    if not isinstance(dtype, _ChipsFP8):
        return dtype
    return torch.float8_e4m3fnuz if _chip_has_fnuz() else torch.float8_e4m3fn


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _chip_has_fnuz() -> bool:
    return bool(torch.version.hip) and _converts_fnuz()


@functools.cache
def _converts_fnuz() -> bool:
    return E4M3_FNUZ in find_target(default_target()).native_codes


def _truncating(dtype: torch.dtype) -> Literal["toward_zero"] | None:
    return "toward_zero" if dtype == torch.int8 else None


def floored(dtype: torch.dtype, **options: Any) -> Quant:
    """Quantises as AITER's HIP kernel and Triton group quantiser do, with a lower bound on amax."""
    return Quant(dtype, rounding=_truncating(dtype), amax_min=_AMAX_FLOOR, **options)


def opus(dtype: torch.dtype) -> Quant:
    return Quant(dtype, zero_scale=0.0)


def ck(dtype: torch.dtype) -> Quant:
    return Quant(dtype, rounding=_truncating(dtype), zero_scale=0.0)


def triton(dtype: torch.dtype, clamped: bool = False, **options: Any) -> Quant:
    """Quantises as AITER's Triton kernels do. Their clamp is symmetric, so it leaves out int8's -128."""
    qmax = 127 if clamped and dtype == torch.int8 else None
    return Quant(dtype, rounding=_truncating(dtype), qmax=qmax, **options)


def picks_hip(x: Tensor, sensitive: int) -> bool:
    """Returns whether AITER runs a per-row quantiser on its HIP kernel, and not on the one it calls opus."""
    return not sensitive and x.ndim == 2 and x.element_size() == 2 and x.shape[-1] <= 8192


def roundings(x: Tensor, sensitive: int = 0) -> dict[str, Any]:
    """Returns the rounding options of AITER's C++ kernels, which round steps only for a sensitive model."""
    return {"round_sum": bool(sensitive), "round_before_weight": x.dtype if sensitive else None}


def adding(residual_in: Tensor, residual_out: Tensor) -> dict[str, Any]:
    return {"residual": residual_in, "residual_dtype": residual_out.dtype}
