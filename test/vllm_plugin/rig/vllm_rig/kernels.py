"""The compiled ops that vLLM's model runner needs for greedy decoding, written in Python."""

import torch


def spans(requests, starts):
    """Yields each request's number, and the slice of the batch's tokens that are its own."""
    edges = starts.tolist()
    return zip(requests.tolist(), map(slice, edges, edges[1:]))


def init_cpu_memory_env(nodes):
    """Would bind the process to its NUMA nodes."""


def gather_block_table_cpu(table, output, requests, counts, padded):
    output[:padded] = 0
    output[: len(requests)] = table[requests.long()]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, size, is_enabled, padding):
    slots.fill_(padding)
    for request, span in spans(requests, starts):
        if is_enabled and request >= 0:
            slots[span] = table[request, positions[span] // size].long() * size + positions[span] % size


def prepare_prefill_inputs_cpu(ids, next_tokens, requests, starts, all_ids, prompt_lengths, computed):
    for request, span in spans(requests, starts):
        if computed[request] < prompt_lengths[request]:
            ids[span] = all_ids[request, computed[request] :][: span.stop - span.start]


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for number, (request, span) in enumerate(spans(requests, starts)):
        lengths[number] = computed[request] + span.stop - span.start
        positions[span] = torch.arange(computed[request], lengths[number])


def combine_sampled_and_draft_tokens_cpu(ids, requests, sampled, starts, lengths, prompt_lengths, *drafts):
    last = starts[1 : len(requests) + 1].long() - 1
    is_decoding = lengths[: len(requests)] > prompt_lengths[requests.long()]
    ids[last[is_decoding]] = sampled.flatten()[requests.long()][is_decoding].to(ids.dtype)
    return last


def post_update_cpu(requests, computed, last, bins, tokens, counts, rejected, starts, all_ids, totals):
    for number, (request, span) in enumerate(spans(requests, starts)):
        if counts[number]:
            last[request] = all_ids[request, totals[request]] = tokens[number, 0]
            totals[request] += 1
        computed[request] += span.stop - span.start


def gumbel_sample_cpu(logits, *sampling):
    return logits.argmax(-1)


def dynamic_per_token_scaled_fp8_quant(output, x, scales, bound):
    largest = torch.finfo(output.dtype).max
    scales[: len(x)] = x.float().abs().amax(-1, keepdim=True).clamp(min=1 / 512) / largest
    static_scaled_fp8_quant(output, x, scales[: len(x)], None)


def static_scaled_fp8_quant(output, x, scale, groups):
    largest = torch.finfo(output.dtype).max
    output[: len(x)] = (x.float() / scale).clamp(-largest, largest)


_WRITTEN = (
    *(init_cpu_memory_env, gather_block_table_cpu, compute_slot_mapping_cpu, prepare_prefill_inputs_cpu),
    *(prepare_pos_seq_lens_cpu, combine_sampled_and_draft_tokens_cpu, post_update_cpu, gumbel_sample_cpu),
    *(dynamic_per_token_scaled_fp8_quant, static_scaled_fp8_quant),
)
_ONLY_NAMED = (
    *("rms_norm", "fused_add_rms_norm", "rms_norm_static_fp8_quant", "fused_add_rms_norm_static_fp8_quant"),
    *("rms_norm_dynamic_per_token_quant", "fused_qk_norm_rope", "rotary_embedding"),
    *("silu_and_mul", "silu_and_mul_quant"),
)
"""The ops that vLLM's passes look for in a graph. None of them runs."""
_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def install():
    for function in _WRITTEN:
        setattr(torch.ops._C, function.__name__, function)
    for name in _ONLY_NAMED:
        if not hasattr(torch.ops._C, name):
            _LIBRARY.define(f"{name}() -> ()")
