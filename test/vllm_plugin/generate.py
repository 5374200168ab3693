"""Generates with vLLM in a process of its own, and saves each step's logits and our launches.

Usage: generate.py RESULT.pt OPTIONS. OPTIONS is JSON for `vllm.LLM`, and may add `follow`: the result of
another run, whose tokens this one is made to choose, so that the two see the same text at every step.
"""

import json
import sys
from collections import Counter

import torch
import vllm

import norm_mlir

STEPS = 4
PROMPTS = [list(range(300, 321)), [504, 3575, 282, 4649, 314], [57, 1]]
"""The first is longer than a page and than a step's budget of tokens, so steps mix prefill and decode."""


def main(path, follow=None, **options):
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
    logits, theirs = [], follow and torch.load(follow)["logits"]

    def watch(model):
        compute = model.compute_logits

        def compute_logits(*arguments, **keywords):
            logits.append(compute(*arguments, **keywords).clone())
            return (theirs or logits)[len(logits) - 1].clone()

        model.compute_logits = compute_logits

    engine.apply_model(watch)
    prompts = [{"prompt_token_ids": each} for each in PROMPTS]
    with norm_mlir.record_launches() as launches:
        engine.generate(
            prompts, vllm.SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True), use_tqdm=False
        )
    torch.save({"logits": logits, "launches": dict(Counter(each.kernel for each in launches))}, path)


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
