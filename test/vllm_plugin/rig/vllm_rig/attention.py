"""The attention that stands for vLLM's own: PyTorch's, on one sequence at a time."""

import torch.nn.functional as F
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = False
    get_name = staticmethod(lambda: "CPU_ATTN")
    get_impl_cls = staticmethod(lambda: Implementation)
    get_builder_cls = staticmethod(lambda: Builder)


class Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Implementation(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window, *others):
        self.scale, self.window = scale, sliding_window

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        (tokens,) = (slot_mapping[: len(key)] >= 0).nonzero(as_tuple=True)
        slots, size = slot_mapping[tokens], kv_cache.shape[2]
        for half, rows in zip(kv_cache.chunk(2, -1), (key, value)):
            half[slots // size, :, slots % size] = rows[tokens]

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **scales):
        output.zero_()
        batch = attn_metadata
        for number in range(batch.num_reqs if batch else 0):
            (start, end), length = (
                batch.query_start_loc[number : number + 2].tolist(),
                int(batch.seq_lens[number]),
            )
            pages = batch.block_table_tensor[number, : -(-length // kv_cache.shape[2])]
            k, v = kv_cache[pages].transpose(0, 1).flatten(1, 2)[:, :length].float().chunk(2, -1)
            seen = k.new_ones(end - start, length).tril(length - end + start)
            seen = seen.triu(length - end + start - self.window + 1) if self.window else seen
            q = query[start:end].transpose(0, 1).float()
            mixed = F.scaled_dot_product_attention(q, k, v, seen.bool(), scale=self.scale, enable_gqa=True)
            output[start:end] = mixed.transpose(0, 1)
        return output
