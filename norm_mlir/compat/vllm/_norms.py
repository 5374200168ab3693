"""The norm ops of `vllm._custom_ops` and `torch.ops._C`, which round as vLLM 0.35.0's C++ does."""

from collections.abc import Sequence
from typing import Any

import torch

import norm_mlir.torch as norm
from norm_mlir.compat._arguments import fp8_format, require, require_whole_groups
from norm_mlir.compat.vllm._formats import STATIC, dynamic
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import round_up
from norm_mlir.torch._api.functional import bounded_rms_norm


def rms_norm(out: torch.Tensor, input: torch.Tensor, weight: torch.Tensor | None, epsilon: float) -> None:
    """Writes the norm to `out`. A weight with two axes has a row for each index of input's first axis."""
    require(out=out, input=input)
    if isinstance(weight, torch.Tensor) and weight.ndim == 2 < input.ndim:
        weight = weight.unflatten(0, (-1, *[1] * (input.ndim - 2)))  # type: ignore[no-untyped-call]
    norm.rms_norm(input, weight, epsilon, out=out)


def fused_add_rms_norm(
    input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None, epsilon: float
) -> None:
    """Writes the sum to `residual`, and its norm to `input`."""
    require(residual=residual)
    norm.rms_norm(input, weight, epsilon, residual=residual, out=(input, residual))


def rms_norm_static_fp8_quant(
    result: torch.Tensor, input: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, epsilon: float
) -> None:
    require(input=input, scale=scale)
    quant = STATIC[fp8_format("result", result)]
    norm.rms_norm(input, weight, epsilon, dtype=input.dtype, quant=quant, scale=scale, out=result)


def fused_add_rms_norm_static_fp8_quant(
    result: torch.Tensor,
    input: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    epsilon: float,
) -> None:
    require(input=input, residual=residual, scale=scale)
    quant, out = STATIC[fp8_format("result", result)], (result, residual)
    norm.rms_norm(
        input, weight, epsilon, residual=residual, dtype=input.dtype, quant=quant, scale=scale, out=out
    )


def rms_norm_dynamic_per_token_quant(
    input: torch.Tensor,
    weight: torch.Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    scale_ub: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes, and scales of shape `(tokens, 1)`. Writes the sum to `residual`."""
    codes, scales = _quantized(input, weight, epsilon, dynamic(quant_dtype), scale_ub, residual)
    return codes, _by_token(scales)


def rms_norm_per_block_quant(
    input: torch.Tensor,
    weight: torch.Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    group_size: list[int],
    scale_ub: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    is_scale_transposed: bool = False,
    tma_alignment: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises groups of `group_size`, which is `[1, columns]`. `tma_alignment` pads transposed scales."""
    columns = group_size[1] if isinstance(group_size, Sequence) and len(group_size) == 2 else None
    if not isinstance(columns, int) or columns < 2 or group_size[0] != 1:
        raise NormError(f"group_size must be [1, columns], with two or more columns, but is {group_size!r}")
    if tma_alignment not in (0, 4):
        raise NormError(f"tma_alignment must be 0 or 4, but is {tma_alignment!r}")
    require(input=input)
    require_whole_groups(input, columns, "group_size")
    layout = "column_major" if is_scale_transposed else "row_major"
    quant = dynamic(quant_dtype, group_size=columns, scale_layout=layout)
    if is_scale_transposed and tma_alignment:
        padded = _tma_scales(input, columns, tma_alignment)
        return _quantized(input, weight, epsilon, quant, scale_ub, residual, padded)
    codes, scales = _quantized(input, weight, epsilon, quant, scale_ub, residual)
    return codes, _by_token(scales)


def fused_qk_norm_rope(
    qkv: torch.Tensor,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
    position_ids: torch.Tensor,
    forced_token_heads_per_warp: int = -1,
) -> None:
    """Normalises and rotates the queries and keys in place. It ignores `forced_token_heads_per_warp`."""
    require(qkv=qkv)
    counts = (num_heads_q, num_heads_k, num_heads_v)
    if min(counts) < 0 or head_dim < 1 or qkv.shape[-1:] != (sum(counts) * head_dim,):
        raise NormError(
            f"qkv must have rows of {counts} heads of {head_dim}, but has shape {tuple(qkv.shape)}"
        )
    qk = qkv.view(*qkv.shape[:-1], sum(counts), head_dim).narrow(-2, 0, num_heads_q + num_heads_k)
    norm.qk_norm_rope(
        qk, num_heads_q, q_weight, k_weight, cos_sin_cache, position_ids, eps, interleaved=not is_neox, out=qk
    )


def _quantized(
    input: torch.Tensor,
    weight: torch.Tensor,
    epsilon: float,
    quant: norm.Quant,
    scale_ub: torch.Tensor | None,
    residual: torch.Tensor | None,
    scales: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs a dynamic quantiser. Only these ops normalise the unrounded sum and round before the weight."""
    require(input=input)
    roundings: dict[str, Any] = {"round_sum": False, "round_before_weight": input.dtype, "dtype": input.dtype}
    out = (None, scales) if residual is None else (None, scales, residual)
    results = bounded_rms_norm(input, weight, epsilon, scale_ub, residual, out, quant=quant, **roundings)
    return results[0], results[1]


def _by_token(scales: torch.Tensor) -> torch.Tensor:
    return scales if scales.ndim == 2 else scales.view(-1, scales.shape[-1])


def _tma_scales(input: torch.Tensor, columns: int, alignment: int) -> torch.Tensor:
    """Allocates scales in which each matrix of the batch is column-major, with padded columns."""
    require(input=input)
    if input.ndim < 2:
        raise NormError(
            f"input must have two or more axes with tma_alignment, but has shape {tuple(input.shape)}"
        )
    *batch, rows, length = input.shape
    padded = round_up(rows, alignment)
    return input.new_empty((*batch, length // columns, padded), dtype=torch.float32).mT[..., :rows, :]
