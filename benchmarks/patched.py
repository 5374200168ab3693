"""Eager times of Hugging Face models with and without `patch`, in bf16 and with random weights.

It times a decode step of Qwen3-0.6B's shape, and a forward and backward pass of Llama-3.2-1B's, for which it
also gives the peak of the GPU's memory. The variants take turns on one set of weights.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import transformers as tf

import norm_mlir.torch

QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "vocab_size": 151936}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}


@contextmanager
def variant(name: str, model: torch.nn.Module) -> Iterator[None]:
    """Makes the norms of `model` those of one variant for the length of the block."""
    if name == "patched":
        norm_mlir.torch.patch(model)
    elif name == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model, rope=False, fused_linear_cross_entropy=False, swiglu=False)
    yield
    norm_mlir.torch.unpatch(model)
    for module in model.modules():  # Liger has no way to undo its patch.
        vars(module).pop("forward", None)


def compare(
    model: torch.nn.Module, step: Callable[[], None], names: list[str], options: argparse.Namespace
) -> None:
    on_gpu = options.device == "cuda"
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    times: dict[str, list[float]] = {name: [] for name in names}
    notes = {}
    for turn in range(options.repeats):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            with variant(name, model):
                with norm_mlir.record_launches() as launches:
                    step()
                if on_gpu:
                    torch.cuda.reset_peak_memory_stats()
                wait()
                start = time.perf_counter()
                for _ in range(options.steps):
                    step()
                wait()
                times[name].append((time.perf_counter() - start) / options.steps * 1e3)
            peak = f"peak {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB, " if on_gpu else ""
            notes[name] = f"{peak}{len(launches)} launches of ours"
    for name, samples in times.items():
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        speed = statistics.median(times["stock"]) / median
        print(f"  {name:8}{median:9.3f} ms ({low:.3f} to {high:.3f}), {speed:.3f} x stock, {notes[name]}")


def build(family: str, sizes: dict[str, int], options: argparse.Namespace) -> torch.nn.Module:
    chosen = {"num_hidden_layers": options.layers, "vocab_size": options.vocabulary}
    sizes = sizes | {name: size for name, size in chosen.items() if size}
    config = tf.AutoConfig.for_model(family, tie_word_embeddings=True, **sizes)
    with torch.device(options.device):
        return tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@torch.no_grad()
def decode(options: argparse.Namespace) -> None:
    model = build("qwen3", QWEN3, options).eval()
    tokens = torch.randint(model.config.vocab_size, (1, options.tokens), device=options.device)
    cache = model(tokens, logits_to_keep=1).past_key_values

    def step() -> None:
        model(tokens[:, :1], past_key_values=cache)
        cache.crop(-1)

    print(f"Qwen3: one token after {options.tokens}, median (quartiles)")
    compare(model, step, ["stock", "patched"], options)


def train(options: argparse.Namespace) -> None:
    model = build("llama", LLAMA, options).train()
    tokens = torch.randint(model.config.vocab_size, (options.batch, options.tokens), device=options.device)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()

    print(f"Llama: forward and backward on {options.batch} x {options.tokens} tokens, median (quartiles)")
    compare(model, step, [*dict.fromkeys(["stock", options.peer, "patched"])], options)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="where the models run")
    parser.add_argument(
        "--peer", default="liger", choices=["liger", "stock"], help="liger needs liger-kernel"
    )
    for name, default, meaning in (
        ("layers", 0, "0 is the model's own number"),
        ("vocabulary", 0, "0 is the model's own size"),
        ("batch", 4, "the sequences of a training step"),
        ("tokens", 1024, "the length of a sequence"),
        ("repeats", 12, "runs of each variant"),
        ("steps", 10, "the steps of a run"),
    ):
        parser.add_argument(f"--{name}", type=int, default=default, help=meaning)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --device cpu --peer stock runs without one")
    if options.repeats < 2:
        parser.error(f"--repeats must be at least 2, but is {options.repeats}")
    print(
        f"{torch.cuda.get_device_name() if options.device == 'cuda' else 'CPU'}, PyTorch {torch.__version__}"
    )
    decode(options)
    train(options)


if __name__ == "__main__":
    main()
