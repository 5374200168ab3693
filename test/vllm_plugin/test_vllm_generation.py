"""Real vLLM gives the same logits with the plugin as without it, and runs our kernels."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers as tf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FP8 = {"quantization": "fp8_per_channel"}
ENVIRONMENT = {
    **{
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    },
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # `record_launches` sees one process.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "NORM_NUM_THREADS": "1",  # Each thread's share of a call would count as a launch.
}


class Run(NamedTuple):
    logits: dict
    """The logits that follow each text."""
    steps: int
    launches: dict
    log: str

    def per_step(self, pattern):
        return sum(n for name, n in self.launches.items() if re.search(pattern, name)) / self.steps


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm")


@functools.cache
def generate(folder, is_on, **options):
    path = folder / f"{len(list(folder.glob('*.pt')))}.pt"
    variables = (
        os.environ | ENVIRONMENT | {"NORM_VLLM": str(int(is_on)), "VLLM_CACHE_ROOT": str(folder / "cache")}
    )
    command = [sys.executable, Path(__file__).with_name("generate.py"), path, json.dumps(options)]
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
    return Run(**torch.load(path), log=done.stdout)


def compare(folder, model, shared=None, **options):
    """Returns the plugin's run and what it logged, after checking its logits against stock eager vLLM's.

    The yardstick is how far stock vLLM's roundings take it from the model in f32. Two runs that round
    independently lie about 1.4 such distances apart.
    """
    stock = generate(folder, False, model=model, enforce_eager=True, **shared or {})
    assert not stock.launches and "norm-mlir" not in stock.log
    ours = generate(folder, True, model=model, **shared or {}, **options)
    assert ours.logits.keys() == stock.logits.keys() and len(ours.logits) >= 12
    found, expected = (
        torch.stack([run.logits[text] for text in stock.logits]).float() for run in (ours, stock)
    )
    wide = tf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    exact = torch.stack([wide(torch.tensor([text])).logits[0, -1] for text in stock.logits])
    distance, noise = ((each - expected).norm() / exact.norm() for each in (found, exact))
    (line,) = re.findall(r"norm-mlir in \w+: (.*)", ours.log)
    print(f"\n{distance:.4f} from stock vLLM, which is {noise:.4f} from f32; {line}; {ours.launches}")
    assert distance < 2 * noise and noise < (0.3 if shared else 0.05)
    return ours, line.split("; ")


@functools.cache
def tiny(folder, family, **extra):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(
        family, vocab_size=8192, initializer_range=0.05, **sizes, **heads, **extra
    )
    model = tf.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) / 4
    model.save_pretrained(folder / family)
    return str(folder / family)


def test_the_variable_alone_takes_smollm2s_norms(folder):
    ours, took = compare(folder, SMOL, enforce_eager=True)
    assert took == ["61 x norm"] and ours.per_step("") == ours.per_step("rmsnorm") == 61


def test_smollm2_compiled_with_our_attention(folder):
    ours, took = compare(folder, SMOL, attention_backend="NORM_MLIR")
    assert took == ["30 x attention", "an Inductor pass for the other norms"]
    assert [ours.per_step(each) for each in ("add_rmsnorm", "rmsnorm", "store", "attention.*splits")] == [
        60,
        61,
        30,
        30,
    ]


def test_smollm2_in_fp8(folder):
    ours, took = compare(folder, SMOL, FP8, enforce_eager=True)
    assert sorted(took) == ["1 x norm", "30 x SwiGLU to per-token fp8", "60 x norm to per-token fp8"]
    assert (ours.per_step("rmsnorm_quant"), ours.per_step("quant")) == (60, 90)


@pytest.mark.parametrize("is_eager", [True, False], ids=["eager", "compiled"])
def test_qwen3_in_fp8_with_one_launch_before_attention(folder, is_eager):
    ours, took = compare(
        folder, tiny(folder, "qwen3"), FP8, enforce_eager=is_eager, attention_backend="NORM_MLIR"
    )
    assert "2 x attention after one launch for QK-norm, rope and the cache store" in took
    assert (ours.per_step("rmsnorm_rope.*rmsnorm_rope_store.*store"), ours.per_step("rope|store")) == (2, 2)
    # The Inductor pass also takes the quantiser in front of each output projection.
    assert (ours.per_step("rmsnorm_quant"), ours.per_step("quant")) == (4, 6 if is_eager else 8)


def test_gemma3_with_its_offset_and_its_window(folder):
    model = tiny(folder, "gemma3_text", sliding_window=8)
    ours, took = compare(folder, model, enforce_eager=True, attention_backend="NORM_MLIR")
    assert took == ["2 x attention after one launch for QK-norm, rope and the cache store", "9 x norm"]
    assert ours.per_step("rope") == ours.per_step("attention.*splits") == 2


def test_the_command_line_with_vllms_own_processes_and_an_fp8_cache(folder):
    options = f"""
        --model {tiny(folder, "qwen3")} --dtype bfloat16 --skip-tokenizer-init --max-model-len 64
        --kv-cache-memory-bytes {2**25} --gpu-memory-utilization 0.05 --kernel-config.enable_jit_warmup false
        --enforce-eager -cc.custom_ops ["none"] --attention-backend NORM_MLIR --kv-cache-dtype fp8
    """
    script = """import vllm
from vllm.utils.argparse_utils import FlexibleArgumentParser
arguments = vllm.EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args()
engine = vllm.LLM.from_engine_args(vllm.EngineArgs.from_cli_args(arguments))
(result,) = engine.generate({"prompt_token_ids": [5, 6, 7]}, vllm.SamplingParams(temperature=0, max_tokens=3))
print("generated", len(result.outputs[0].token_ids))"""
    variables = os.environ | ENVIRONMENT | {"NORM_VLLM": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    command = [sys.executable, "-c", script, *options.split()]
    log = subprocess.check_output(command, env=variables, text=True)
    assert (
        "generated 3" in log
        and len(re.findall("norm-mlir in .* QK-norm, rope and the cache store", log)) == 1
    )
