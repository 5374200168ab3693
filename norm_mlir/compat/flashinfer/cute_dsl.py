"""The fp4 norms of `flashinfer.cute_dsl`, which give NVFP4 or MXFP4."""

import torch

from norm_mlir.compat._arguments import require
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.flashinfer._fp4 import fp4_format, fp4_norm, unswizzled
from norm_mlir.dialect.errors import NormError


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
    """Returns the packed codes and their scales, which are e4m3, or uint8 for MXFP4."""
    quant = fp4_format(block_size, scale_format, is_sf_swizzled_layout)
    return fp4_norm(input, weight, eps, quant, y_fp4, block_scale, global_scale)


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
) -> tuple[torch.Tensor, ...]:
    """Writes the sum to `residual` and normalises it as stored. `y_out` takes the unquantised result."""
    require(residual=residual)
    quant = fp4_format(block_size, scale_format, is_sf_swizzled_layout or output_both_sf_layouts)
    others = [residual] if y_out is None else [y_out, residual]
    options = {"residual": residual, "return_unquantized": y_out is not None}
    plain = block_scale_unswizzled
    if output_both_sf_layouts and plain is not None:  # It is checked before anything is written.
        require(input=input, block_scale_unswizzled=plain)
        shape = (*input.shape[:-1], input.shape[-1] // block_size)
        if plain.shape != shape or plain.element_size() != 1:
            found = f"{plain.dtype} of shape {tuple(plain.shape)}"
            raise NormError(f"block_scale_unswizzled must be bytes of shape {shape}, but is {found}")
    codes, scales = fp4_norm(input, weight, eps, quant, y_fp4, block_scale, global_scale, others, **options)
    if not output_both_sf_layouts:
        return codes, scales
    copied = unswizzled(scales.view(torch.uint8), input, input.shape[-1] // block_size)
    if plain is None:
        return codes, scales, copied.view(scales.dtype)
    plain.view(torch.uint8).copy_(copied)
    return codes, scales, plain


__getattr__ = lacking(__name__)
