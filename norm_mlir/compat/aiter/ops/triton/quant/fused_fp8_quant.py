"""AITER's Triton quantisers to fp8, most of them after an rmsnorm."""

from typing import Any

import torch
from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir import NormError
from norm_mlir.compat._arguments import FP8, refuse, require_whole_groups
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter._arguments import drop_in, matrix_shape
from norm_mlir.compat.aiter._conventions import CHIPS_FP8, floored, resolved, triton
from norm_mlir.compat.aiter.ops.triton.quant._flatten import flattened
from norm_mlir.compat.aiter.ops.triton.quant._pair import first_norm, second_norm
from norm_mlir.torch._api.checks import check_choice, check_count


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


@drop_in
def fused_flatten_fp8_group_quant(
    x: Tensor, group_size: int, dtype_quant: torch.dtype = CHIPS_FP8, transpose_scale: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantises x with its last two axes joined. With `transpose_scale` the scales are stored by columns."""
    return flattened(x, floored(resolved(dtype_quant), group_size=group_size), group_size, transpose_scale)


@drop_in
def fused_rms_gated_fp8_group_quant(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor,
    eps: float,
    *,
    norm_before_gate: bool = True,
    use_ue8m0: bool = False,
    activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    fp8_min: float | None = None,
    fp8_max: float | None = None,
    fp8_min_scaling_factor: float | None = None,
    group_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the codes and scales of a norm with the gate `silu(z)`. A row's only scale has no axis."""
    check_choice("activation", activation, ("silu", "swish"))
    refuse(use_ue8m0=use_ue8m0)
    if fp8_min != (None if fp8_max is None else -fp8_max):
        raise NormError(f"fp8_min must be minus fp8_max, or both None, but they are {fp8_min} and {fp8_max}")
    if group_size is not None:
        check_count("group_size", group_size, 2)
        require_whole_groups(x, group_size, "group_size")
    dtype = resolved(out_dtype or CHIPS_FP8)
    check_choice("out_dtype", dtype, FP8)
    qmax = fp8_max or get_fp8_min_max_bounds(dtype)[1]
    least = 1 / (512 * qmax) if fp8_min_scaling_factor is None else fp8_min_scaling_factor
    quant = norm.Quant(dtype, group_size=group_size, qmax=qmax, scale_min=least)
    codes, scales = norm.rms_norm(
        x, weight, eps, bias=bias, gate=z, gate_first=not norm_before_gate, quant=quant
    )
    return codes, scales if group_size else scales.squeeze(-1)


def get_fp8_min_max_bounds(fp8_dtype: torch.dtype) -> tuple[float, float]:
    """Returns the range of codes that vLLM uses."""
    largest = 224.0 if fp8_dtype == torch.float8_e4m3fnuz else torch.finfo(fp8_dtype).max
    return -largest, largest


__getattr__ = lacking(__name__)
