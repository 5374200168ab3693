"""AITER's norms of DeepSeek's two latents, of which the first is quantised. The second is a second launch."""

from typing import Any

from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir import NormError
from norm_mlir.compat._arguments import require, require_whole_groups
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter import _scales, dtypes
from norm_mlir.compat.aiter._arguments import drop_in, matrix_shape
from norm_mlir.compat.aiter._conventions import adding, floored
from norm_mlir.compat.aiter._enums import QuantType
from norm_mlir.compat.aiter.ops.fused_qk_norm_rope_cache_quant import _fused_qk_rmsnorm
from norm_mlir.torch._api.checks import check_count


@drop_in
def fused_qk_rmsnorm_group_quant(
    q_out_quantized: Tensor | None = None,
    q_out_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_weight: Tensor | None = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    group_size: int = 128,
    transpose_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """Quantises q to fp8 or MXFP4. Without `q_out_scale` it writes only `q_out_unquantized`."""
    require(q=q)
    quant, outs = None, [q_out_unquantized]
    if q_out_scale is None:
        require(q_out_unquantized=q_out_unquantized)
    else:
        require(q_out_quantized=q_out_quantized)
        quant, scales = _groups(q, q_out_quantized, q_out_scale, group_size, transpose_scale)
        outs = [q_out_quantized, scales, *[each for each in outs if each is not None]]
    _normalize_q(q, q_weight, q_epsilon, q_residual, q_res_out, gemma_norm, quant, outs)
    _normalize_k(k, k_weight, q_epsilon if k_epsilon is None else k_epsilon, gemma_norm, k_out)


@drop_in
def fused_qk_rmsnorm_per_token_quant(
    q_out_quantized: Tensor,
    q_out_scale: Tensor,
    q: Tensor,
    q_weight: Tensor,
    q_epsilon: float,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    gemma_norm: bool = False,
) -> None:
    outs = [each for each in (q_out_quantized, q_out_scale, q_out_unquantized) if each is not None]
    _normalize_q(q, q_weight, q_epsilon, q_residual, q_res_out, gemma_norm, floored(outs[0].dtype), outs)
    _normalize_k(k, k_weight, q_epsilon if k_epsilon is None else k_epsilon, gemma_norm, k_out)


def fused_qk_rmsnorm(
    q_out_quantized: Any = None,
    q_out_scale: Any = None,
    q: Any = None,
    q_weight: Any = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Any = None,
    k_weight: Any = None,
    k_epsilon: Any = None,
    q_residual: Tensor | None = None,
    gemma_norm: bool = False,
    quant_type: QuantType | None = QuantType.No,
    group_size: int | None = None,
    transpose_scale: bool = False,
) -> None:
    """Calls the function for `quant_type`. With `QuantType.No`, q's norm goes to `q_out_quantized`."""
    first = q_out_quantized, q_out_scale, q, q_weight, q_epsilon, q_out_unquantized
    second = k_out, q_res_out, k, k_weight, k_epsilon, q_residual
    kind = getattr(quant_type, "name", None)  # It may be a member of the real AITER's enumeration.
    if kind == "No":
        _fused_qk_rmsnorm(q_out_quantized, q, q_weight, q_epsilon, k_out, k, k_weight, k_epsilon)
    elif kind == "per_Tensor":
        raise NormError("quant_type must not be per_Tensor, which AITER refuses too")
    elif kind == "per_Token":
        fused_qk_rmsnorm_per_token_quant(*first, *second, gemma_norm)
    else:
        size = (32 if kind == "per_1x32" else 128) if group_size is None else group_size
        fused_qk_rmsnorm_group_quant(*first, *second, size, transpose_scale, gemma_norm)


def _groups(q: Any, codes: Any, buffer: Tensor, size: int, by_columns: bool) -> tuple[norm.Quant, Tensor]:
    """Returns the quantiser, and the view of `buffer` that takes its scales."""
    check_count("group_size", size, 2)
    require_whole_groups(q, size, "group_size")
    groups, is_mx = matrix_shape(q)[1] // size, codes.dtype == dtypes.fp4x2
    scales = (_scales.column_major if by_columns else _scales.row_major)(buffer, q, groups, is_mx)
    return floored(codes.dtype, group_size=size, mx=is_mx), scales


def _normalize_q(
    q: Any, weight: Any, eps: float, residual: Any, total: Any, gemma: bool, quant: Any, outs: list[Any]
) -> None:
    require(q_weight=weight)
    options: dict[str, Any] = {"quant": quant, "return_unquantized": len(outs) == 3}
    if residual is not None:
        require(q_res_out=total)
        options |= adding(residual, total) | {"round_sum": False}
        outs = [*outs, total]
    norm.rms_norm(q, weight, eps, weight_offset=float(gemma), out=outs, **options)


def _normalize_k(k: Tensor | None, weight: Any, eps: float, gemma: bool, out: Any) -> None:
    if k is not None:
        require(k_weight=weight, k_out=out)
        norm.rms_norm(k, weight, eps, weight_offset=float(gemma), out=out)


__getattr__ = lacking(__name__)
