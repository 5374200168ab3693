"""AITER's Triton attention of ragged queries on a paged cache."""

from typing import Any

from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir import NormError
from norm_mlir.compat._arguments import refuse
from norm_mlir.compat._caches import as_scale
from norm_mlir.compat._lacking import lacking
from norm_mlir.compat.aiter._arguments import drop_in


@drop_in
def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int],
    block_table: Tensor,
    softcap: float,
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    q_scales: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    output_scale: Tensor | None = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
) -> Tensor:
    """Writes the result to `out`, and returns it. With `output_scale`, a further launch quantises it."""
    refuse(q_scales=q_scales, alibi_slopes=alibi_slopes, qq_bias=qq_bias)
    refuse(shuffled_kv_cache=shuffled_kv_cache, skip_reduce=skip_reduce)
    if not causal:
        raise NormError("causal must be True, as in AITER")
    is_scaled = k.element_size() == 1
    result = norm.attention(
        q,
        k,
        v,
        scale=softmax_scale,
        causal=True,
        window=window_size[0] + 1 if window_size[0] >= 0 else None,
        softcap=softcap or None,
        lengths=seqused_k,
        pages=block_table,
        query_starts=cu_seqlens_q,
        sinks=sinks,
        key_scale=_first(k_descale, q) if is_scaled else None,
        value_scale=_first(v_descale, q) if is_scaled else None,
        out=out if output_scale is None else None,
    )
    if output_scale is not None:
        norm.quantize(result, out.dtype, scale=output_scale, out=out)
    return out


def _first(scale: Tensor | None, q: Tensor) -> Tensor:
    """Returns the one element that AITER reads of a scale, which vLLM expands to every sequence and head."""
    return as_scale(1.0 if scale is None else scale[(0,) * scale.ndim], q).view(1)


__getattr__ = lacking(__name__)
