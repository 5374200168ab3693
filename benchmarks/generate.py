"""Tokens a second through transformers' `generate` at full depth, for eager PyTorch and two backends.

The weights are random. The cache is static, and only decode steps are compiled, with CUDA graphs on a GPU.
The rate leaves out the prompt: it comes from the difference between generating many tokens and two.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import transformers

import norm_mlir.torch  # noqa: F401  (It registers the backend.)
from norm_mlir._measure.timed.model import config_of


def seconds(model: torch.nn.Module, prompt: torch.Tensor, tokens: int, length: int) -> float:
    settings = {"cache_implementation": "static", "max_cache_len": length, "disable_compile": True}
    start = time.perf_counter()
    model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, **settings).cpu()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="llama-3.2-1b", help="as norm-bench --model takes it")
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", help="cuda or cpu"
    )
    parser.add_argument("--prompt", type=int, default=128, help="its tokens")
    parser.add_argument("--tokens", type=int, default=256, help="to generate")
    parser.add_argument("--repeats", type=int, default=3, help="of which the median is given")
    options = parser.parse_args()
    if options.tokens < 3:
        parser.error(f"--tokens must be at least 3, but is {options.tokens}")
    config, length = config_of(options.model), options.prompt + options.tokens
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, options.prompt))
    eager, graphs = model.forward, {"triton.cudagraphs": options.device == "cuda"}
    steps = {
        "eager": eager,
        "inductor": torch.compile(eager, options=graphs, dynamic=False),
        "norm": torch.compile(eager, backend="norm", options=graphs | {"norm.take": "all"}, dynamic=False),
    }
    print(f"{options.model}, {config.num_hidden_layers} layers, {options.device}, torch {torch.__version__}")

    def timer(step: Callable[..., object]) -> Callable[[int], float]:
        def forward(input_ids: torch.Tensor, **others: object) -> object:
            return (step if input_ids.shape[1] == 1 else eager)(input_ids, **others)

        def timed(tokens: int) -> float:
            model.forward = forward
            return seconds(model, prompt, tokens, length)

        return timed

    timers = {name: timer(step) for name, step in steps.items()}
    compare(timers, {name: timed(4) for name, timed in timers.items()}, options)


def compare(
    timers: dict[str, Callable[[int], float]], firsts: dict[str, float], options: argparse.Namespace
) -> None:
    turns = [
        {name: timed(options.tokens) - timed(2) for name, timed in timers.items()}
        for _ in range(options.repeats)
    ]
    for name, first in firsts.items():
        rate = (options.tokens - 2) / statistics.median(turn[name] for turn in turns)
        print(f"  {name:9} {rate:8.1f} tokens a second; the first call took {first:.0f} s", flush=True)


if __name__ == "__main__":
    main()
