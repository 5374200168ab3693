"""Generates with vLLM in a process of its own, and saves each step's logits and our launches.

Usage: generate.py RESULT.pt OPTIONS, where OPTIONS is JSON for `vllm.LLM`. Every run is made to choose the
same tokens, since a near tie would otherwise give two runs different texts.
"""

import json
import sys
from collections import Counter

import torch
import vllm

import norm_mlir

PROMPTS = [list(range(300, 321)), [504, 3575, 282, 4649, 314], [57, 1]]
"""Their lengths tell them apart. The first is longer than a page and than a step's budget of tokens."""
CONTINUATION = [260, 655, 30, 198]


def main(path, **options):
    compilation = {"cudagraph_mode": "NONE", "compile_sizes": [], "custom_ops": ["none"]}
    compilation["pass_config"] = {"fuse_norm_quant": False, "fuse_act_quant": False}
    engine = vllm.LLM(
        dtype="bfloat16",
        max_model_len=64,
        max_num_seqs=4,
        max_num_batched_tokens=16,
        block_size=16,
        kv_cache_memory_bytes=2**25,
        gpu_memory_utilization=0.05,
        skip_tokenizer_init=True,
        kernel_config={"enable_jit_warmup": False},
        compilation_config=compilation,
        **options,
    )
    steps, logits = [], {}
    prepare = torch.ops._C.combine_sampled_and_draft_tokens_cpu

    def note_requests(ids, requests, sampled, starts, lengths, prompt_lengths, *drafts):
        steps.append(list(zip(prompt_lengths[requests.long()].tolist(), lengths.tolist())))
        return prepare(ids, requests, sampled, starts, lengths, prompt_lengths, *drafts)

    def watch(model):
        compute = model.compute_logits

        def compute_logits(*arguments, **keywords):
            found = compute(*arguments, **keywords)
            chosen = torch.zeros_like(found)
            for row, (prompt_length, length) in enumerate(steps[-1]):
                logits[prompt_length, length] = found[row]
                chosen[row, CONTINUATION[max(length - prompt_length, 0)]] = 1
            return chosen

        model.compute_logits = compute_logits

    torch.ops._C.combine_sampled_and_draft_tokens_cpu = note_requests
    engine.apply_model(watch)
    sampling = vllm.SamplingParams(temperature=0, max_tokens=len(CONTINUATION), ignore_eos=True)
    with norm_mlir.record_launches() as launches:
        engine.generate([{"prompt_token_ids": each} for each in PROMPTS], sampling, use_tqdm=False)
    texts = {len(prompt): prompt + CONTINUATION for prompt in PROMPTS}
    by_text = {tuple(texts[prompt][:length]): row for (prompt, length), row in logits.items()}
    counts = dict(Counter(each.kernel for each in launches))
    torch.save({"logits": by_text, "steps": len(steps), "launches": counts}, path)


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
