"""The example and the benchmark run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

ROOT = Path(__file__).parents[2]


def output_of(script, *arguments):
    command = [sys.executable, ROOT / script, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.slow
def test_benchmark():
    sizes = "--layers 1 --hidden 64 --intermediate 96 --heads 4 --kv-heads 2 --vocabulary 128 --context 8"
    output = output_of("benchmarks/llama.py", "--device=cpu", "--repeats=3", "--sample-ms=5", *sizes.split())
    assert re.findall(r"(\w+) +[\d.]+ \(.* of Inductor's time", output) == 2 * ["eager", "inductor", "norm"]
    # The prefill is short enough to be ours too, but its last norm has more rows than the output head.
    assert re.findall(r"(\d+) launches of ours", output) == ["0", "7", "0", "8"]


@pytest.mark.slow
def test_generation_benchmark(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 99}
    transformers.LlamaConfig(**sizes, num_hidden_layers=1).save_pretrained(tmp_path)
    output = output_of("benchmarks/generate.py", tmp_path, "--device=cpu", "--tokens=40", "--repeats=1")
    assert re.findall(r"(\w+) +-?[\d.]+ tokens a second", output) == ["eager", "inductor", "norm"]


@pytest.mark.slow
def test_patch_benchmark():
    options = "--device=cpu --peer=stock --layers=1 --vocabulary=128 --tokens=8 --repeats=2 --steps=1"
    output = output_of("benchmarks/patched.py", *options.split())
    assert re.findall(r"(\w+) +[\d.]+ ms .* (\d+) launches of ours", output) == [
        *(("stock", "0"), ("patched", "5")),
        *(("stock", "0"), ("patched", "9")),
    ]


@pytest.mark.slow
@pytest.mark.hub
def test_example():
    output = output_of("examples/generate.py")
    print(output)
    assert "blue" in output
    assert re.search(r"\d+ launches of add_layernorm_kernel", output)
