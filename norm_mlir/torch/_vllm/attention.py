"""vLLM's attention backend `NORM_MLIR`, which runs our paged kernel and stores into its cache."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

from norm_mlir.compat._caches import store_tokens
from norm_mlir.compat.vllm._caches import typed
from norm_mlir.dialect.errors import NormError
from norm_mlir.torch import KVCache, attention, qk_rope

NAME = "NORM_MLIR"


class Backend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        "auto",
        "float16",
        "bfloat16",
        "fp8",
        "fp8_e4m3",
        "fp8_e5m2",
    ]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type["Implementation"]:
        return Implementation

    @staticmethod
    def get_builder_cls() -> type["Builder"]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(16, 257, 16))

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


@dataclass
class Batch:
    tokens: int
    query_starts: Tensor
    lengths: Tensor
    pages: Tensor


class Builder(AttentionMetadataBuilder):
    # A launch depends only on the tensors' shapes, and vLLM keeps these tensors at fixed addresses.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        common, count = common_attn_metadata, common_attn_metadata.num_reqs
        if common.causal is not True:
            raise NormError(f"the attention backend {NAME} is causal, but this model's attention is not")
        tables = (
            common.query_start_loc[: count + 1],
            common.seq_lens[:count],
            common.block_table_tensor[:count],
        )
        return Batch(common.num_actual_tokens, *tables)


class Implementation(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None or attn_type != AttentionType.DECODER:
            lacking = "ALiBi" if alibi_slopes is not None else f"{attn_type} attention"
            raise NormError(f"the attention backend {NAME} has no {lacking}, which this model needs")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.window, self.softcap = float(scale), sliding_window, logits_soft_cap or None
        self.kv_cache_dtype, self.sinks = kv_cache_dtype, sinks

    def cache(self, layer: Any, kv_cache: Tensor) -> KVCache:
        """Views vLLM's cache, whose axes are page, head, token, and the key followed by the value."""
        keys, values = kv_cache.transpose(1, 2).chunk(2, -1)
        return typed(KVCache(keys, values), self.kv_cache_dtype, layer._k_scale, layer._v_scale)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if (batch := attn_metadata) is None:  # vLLM is measuring its memory, and has no cache yet.
            return output.zero_()
        cache = self.cache(layer, kv_cache)
        attention(
            query[: batch.tokens],
            cache.keys,
            cache.values,
            scale=self.scale,
            causal=True,
            window=self.window,
            softcap=self.softcap,
            lengths=batch.lengths,
            pages=batch.pages,
            query_starts=batch.query_starts,
            sinks=self.sinks,
            key_scale=None if cache.key_scale is None else cache.key_scale.view(1),
            value_scale=None if cache.value_scale is None else cache.value_scale.view(1),
            out=output[: batch.tokens],
        )
        return output

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        store_tokens(key, value, self.cache(layer, kv_cache), slot_mapping)

    def turn_and_store(
        self,
        layer: Any,
        qkv: list[Tensor],
        positions: Tensor,
        kv_cache: Tensor,
        slots: Tensor,
        **options: Any,
    ) -> Tensor:
        """Returns the queries after `qk_rope` with `options`, whose launch also fills the cache."""
        q, k, v = (each.view(len(each), -1, self.head_size) for each in qkv)
        if len(slots) < len(q):  # The tokens are padded, and the slots are not.
            slots = torch.nn.functional.pad(slots, (0, len(q) - len(slots)), value=-1)
        stores: dict[str, Any] = {"v": v, "cache": self.cache(layer, kv_cache), "slots": slots[: len(q)]}
        turned: Tensor = qk_rope(q, k, positions=positions[: len(q)], **stores, **options)
        return turned.view(qkv[0].shape)
