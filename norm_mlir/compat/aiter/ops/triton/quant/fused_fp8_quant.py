"""AITER's Triton rmsnorm to fp8, by a given scale or by groups."""

from typing import Any

import torch
from torch import Tensor

from norm_mlir.compat.aiter._arguments import drop_in, matrix_shape
from norm_mlir.compat.aiter._conventions import CHIPS_FP8, floored, resolved, triton
from norm_mlir.compat.aiter.ops.triton.quant._pair import first_norm, second_norm


@drop_in
def fused_rms_fp8_per_tensor_static_quant(
    inp1: Tensor,
    inp1_weight: Tensor,
    inp1_epsilon: float,
    inp1_scale: Tensor,
    inp2: Tensor | None = None,
    inp2_weight: Tensor | None = None,
    inp2_epsilon: float | None = None,
    dtype_quant: torch.dtype = CHIPS_FP8,
    res1: Tensor | None = None,
    output_unquantized_inp1: bool = False,
    rmsnorm_convert_to_inp1_type: bool = False,
) -> tuple[Any, ...]:
    """Returns `(q, y1, y2, sum)`, with None for each that was not asked for."""
    quant = triton(resolved(dtype_quant), clamped=True)
    dtype = inp1.dtype if rmsnorm_convert_to_inp1_type else None
    options: dict[str, Any] = {"quant": quant, "scale": inp1_scale, "dtype": dtype}
    q, y1, total = first_norm(inp1, inp1_weight, inp1_epsilon, res1, output_unquantized_inp1, **options)
    return q, y1, second_norm("inp2", inp2, inp2_weight, inp2_epsilon, inp1), total


@drop_in
def fused_rms_fp8_group_quant(
    inp1: Tensor,
    inp1_weight: Tensor,
    inp1_epsilon: float,
    inp2: Tensor | None = None,
    inp2_weight: Tensor | None = None,
    inp2_epsilon: float | None = None,
    group_size: int = 128,
    dtype_quant: torch.dtype = CHIPS_FP8,
    res1: Tensor | None = None,
    output_unquantized_inp1: bool = False,
    transpose_scale: bool = False,
    is_x_scale_strided: bool = False,
) -> tuple[Any, ...]:
    """Returns `((q, scales), y1, y2, sum)`, with None for each that was not asked for.

    `transpose_scale` stores the scales by columns. Their strides say so only with `is_x_scale_strided`.
    """
    matrix_shape(inp1)
    layout = "column_major" if transpose_scale else "row_major"
    quant = floored(resolved(dtype_quant), group_size=group_size, scale_layout=layout)
    (q, scales), y1, total = first_norm(
        inp1, inp1_weight, inp1_epsilon, res1, output_unquantized_inp1, quant=quant
    )
    if transpose_scale and not is_x_scale_strided:
        scales = scales.T.view(scales.shape)
    return (q, scales), y1, second_norm("inp2", inp2, inp2_weight, inp2_epsilon, inp1), total
