"""What FlashInfer's fp4 norms share: their formats, and the views of their buffers."""

from collections.abc import Sequence
from typing import Any

import torch

from norm_mlir.compat._arguments import require, require_whole_groups
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import round_up
from norm_mlir.dialect.types import SWIZZLED, TILINGS
from norm_mlir.torch import Quant, rms_norm
from norm_mlir.torch._api.checks import check_choice

_FP4, _E4M3, _E8M0 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e8m0fnu


def fp4_format(block_size: int = 16, scale_format: str | None = None, is_swizzled: bool = False) -> Quant:
    if block_size not in (16, 32):
        raise NormError(f"block_size must be 16 or 32, but is {block_size!r}")
    check_choice("scale_format", scale_format, (None, "e4m3", "ue8m0"))
    is_mx = scale_format == "ue8m0" if scale_format else block_size == 32
    return Quant(
        _FP4,
        group_size=block_size,
        mx=is_mx,
        scale_dtype=None if is_mx else _E4M3,
        scale_layout="swizzled" if is_swizzled else "row_major",
    )


def fp4_norm(
    input: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    quant: Quant,
    y_fp4: torch.Tensor | None,
    block_scale: torch.Tensor | None,
    global_scale: torch.Tensor | None = None,
    others: Sequence[torch.Tensor] = (),
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs `rms_norm` with `options`, and returns the codes and scales. `others` take its other results."""
    require(input=input)
    require_whole_groups(input, size := quant.group_size or 1, "block_size")
    x, scales, outs = input, block_scale, [y_fp4, *others]
    if isinstance(scales, torch.Tensor) and scales.dtype == torch.uint8:
        scales = scales.view(_E8M0 if quant.mx else _E4M3)
    if is_swizzled := quant.scale_layout == SWIZZLED:  # Tiles count the rows as one axis.
        x, outs = input.flatten(0, -2) if input.ndim > 2 else input, [_as_matrix(out, input) for out in outs]
        options = {name: outs[-1] if name == "residual" else value for name, value in options.items()}
        if scales is not None:
            scales = _as_tiles(scales, len(x), x.shape[-1] // size)
    if not quant.mx:
        options["global_scale"] = global_scale
    codes, computed, *_ = rms_norm(x, weight, eps, quant=quant, out=(outs[0], scales, *outs[1:]), **options)
    if y_fp4 is None:
        y_fp4 = codes.view(*input.shape[:-1], codes.shape[-1]).view(_FP4)
    if block_scale is None:
        block_scale = computed.view(torch.uint8) if quant.mx else computed
        block_scale = block_scale.view(-1) if is_swizzled else block_scale
    return y_fp4, block_scale


def _as_matrix(out: torch.Tensor | None, input: torch.Tensor) -> torch.Tensor | None:
    """Returns a view of `out` with its leading axes joined. `rms_norm` refuses a wrong shape."""
    if not isinstance(out, torch.Tensor) or out.ndim <= 2 or out.shape[:-1] != input.shape[:-1]:
        return out
    if any(
        out.stride(axis) != out.stride(axis + 1) * out.shape[axis + 1] and out.shape[axis] > 1
        for axis in range(out.ndim - 2)
    ):
        raise NormError(
            f"swizzled scales need outputs with evenly spaced rows, but one has strides {out.stride()}"
        )
    return out.flatten(0, -2)


def _as_tiles(scales: torch.Tensor, rows: int, groups: int) -> torch.Tensor:
    """Returns the start of a buffer for swizzled scales, as the padded matrix."""
    require(block_scale=scales)
    height, width = map(round_up, (rows, groups), TILINGS[SWIZZLED].padding)
    if not scales.is_contiguous() or scales.numel() < height * width:
        raise NormError(
            f"block_scale must be contiguous and hold {height * width} swizzled scales, "
            f"but has shape {tuple(scales.shape)} and strides {scales.stride()}"
        )
    return scales.view(-1)[: height * width].view(height, width)


def unswizzled(scales: torch.Tensor, input: torch.Tensor, groups: int) -> torch.Tensor:
    """Returns a row-major copy of swizzled scales."""
    rows = input.shape[:-1].numel()
    height, width = (tiles := _as_tiles(scales, rows, groups)).shape
    matrix = tiles.view(height // 128, width // 4, 32, 4, 4).transpose(1, 3).reshape(height, width)
    return matrix[:rows, :groups].contiguous().view(*input.shape[:-1], groups)
