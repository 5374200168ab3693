"""The fp4 norms of `flashinfer.cute_dsl`, for MXFP4 with row-major scales: `block_size=32`."""

from typing import Any

import torch

from norm_mlir.compat._arguments import require
from norm_mlir.dialect.errors import NormError
from norm_mlir.torch import Quant, rms_norm

_MXFP4 = Quant(torch.float4_e2m1fn_x2, mx=True)


def rmsnorm_fp4quant(
    input: torch.Tensor,
    weight: torch.Tensor,
    y_fp4: torch.Tensor | None = None,
    block_scale: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    enable_pdl: bool | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the packed codes, and their scales as uint8."""
    _refuse_nvfp4(block_size, scale_format, global_scale)
    _refuse_swizzling(is_sf_swizzled_layout=is_sf_swizzled_layout)
    return _mxfp4(input, weight, eps, y_fp4, block_scale, [])


def add_rmsnorm_fp4quant(
    input: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    y_fp4: torch.Tensor | None = None,
    block_scale: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    output_both_sf_layouts: bool = False,
    block_scale_unswizzled: torch.Tensor | None = None,
    enable_pdl: bool | None = None,
    y_out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Writes the sum to `residual` and normalises it as stored. `y_out` takes the unquantised result."""
    require(residual=residual)
    _refuse_nvfp4(block_size, scale_format, global_scale)
    _refuse_swizzling(
        is_sf_swizzled_layout=is_sf_swizzled_layout,
        output_both_sf_layouts=output_both_sf_layouts,
        block_scale_unswizzled=block_scale_unswizzled is not None,
    )
    others = [residual] if y_out is None else [y_out, residual]
    return _mxfp4(
        input,
        weight,
        eps,
        y_fp4,
        block_scale,
        others,
        residual=residual,
        return_unquantized=y_out is not None,
    )


def _mxfp4(
    input: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    y_fp4: torch.Tensor | None,
    block_scale: torch.Tensor | None,
    others: list[torch.Tensor],
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    scales = block_scale
    if isinstance(scales, torch.Tensor) and scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    codes, computed, *_ = rms_norm(input, weight, eps, quant=_MXFP4, out=(y_fp4, scales, *others), **options)
    return (
        codes.view(_MXFP4.dtype) if y_fp4 is None else y_fp4,
        computed.view(torch.uint8) if block_scale is None else block_scale,
    )


def _refuse_nvfp4(block_size: int, scale_format: str | None, global_scale: torch.Tensor | None) -> None:
    if block_size != 32 or scale_format not in (None, "ue8m0"):
        raise NormError(
            f"block_size is {block_size!r} and scale_format is {scale_format!r}, but NVFP4 is not supported; "
            "for MXFP4 give block_size=32, and scale_format None or 'ue8m0'"
        )
    if global_scale is not None:
        raise NormError("global_scale is given, but it belongs to NVFP4, which is not supported")


def _refuse_swizzling(**asked: bool) -> None:
    for name, is_set in asked.items():
        if is_set:
            raise NormError(f"{name} is set, but swizzled scales are not supported; scales are row-major")
