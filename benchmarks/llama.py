"""Prefill and decode times of a Llama-shaped bf16 model under eager PyTorch, Inductor and backend="norm".

The weights are random, and the default sizes are Llama-3-8B's but for the number of layers. A time is the
wall time of one forward pass in a run of them that ends with a synchronisation. With CUDA graphs, the same
compiled code is captured once and replayed, which leaves the device's time alone.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import norm_mlir.torch

Call = Callable[[], object]
Cache = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Sizes:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    layers: int

    @property
    def head(self) -> int:
        return self.hidden // self.heads


class RMSNorm(nn.Module):
    """Plain PyTorch, with Llama's rounding points."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(hidden))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head, self.split = sizes.head, (sizes.heads, sizes.kv_heads, sizes.kv_heads)
        self.attention_norm, self.mlp_norm = RMSNorm(sizes.hidden), RMSNorm(sizes.hidden)
        self.qkv = nn.Linear(sizes.hidden, sum(self.split) * sizes.head, bias=False)
        self.project = nn.Linear(sizes.hidden, sizes.hidden, bias=False)
        self.gate_and_up = nn.Linear(sizes.hidden, 2 * sizes.intermediate, bias=False)
        self.down = nn.Linear(sizes.intermediate, sizes.hidden, bias=False)

    def forward(
        self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        packed = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head)).transpose(1, 2)
        q, k, v = packed.split(self.split, 1)
        keys.index_copy_(2, positions, rotated(k, cos, sin))
        values.index_copy_(2, positions, v)
        # A prefill fills the whole cache, and a decode step writes its last place and reads it all.
        mixed = F.scaled_dot_product_attention(
            rotated(q, cos, sin), keys, values, is_causal=x.shape[1] > 1, enable_gqa=True
        )
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embed = nn.Embedding(sizes.vocabulary, sizes.hidden)
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes.layers))
        self.norm = RMSNorm(sizes.hidden)
        self.logits = nn.Linear(sizes.hidden, sizes.vocabulary, bias=False)

    def forward(self, tokens: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, cache: Cache) -> Tensor:
        x = self.embed(tokens)
        for layer, (keys, values) in zip(self.layers, cache):
            x = layer(x, positions, cos, sin, keys, values)
        return self.logits(self.norm(x)[:, -1])


def inputs_for(sizes: Sizes, batch: int, new: int, context: int) -> tuple[object, ...]:
    positions = torch.arange(context - new, context)
    angles = positions[:, None] * 500_000.0 ** -(torch.arange(0, sizes.head, 2) / sizes.head)
    shape = (batch, sizes.kv_heads, context, sizes.head)
    cache = [tuple(torch.randn(shape).bfloat16() for _ in range(2)) for _ in range(sizes.layers)]
    tokens = torch.randint(sizes.vocabulary, (batch, new))
    return tokens, positions, angles.cos().bfloat16(), angles.sin().bfloat16(), cache


def variants(model: Llama, inputs: tuple[object, ...], take: str) -> dict[str, Call]:
    """Compiles the model, and checks each variant's result and that ours ran every norm."""
    expected = model(*inputs).float()
    calls: dict[str, Call] = {"eager": lambda: model(*inputs)}
    for backend, options in (("inductor", None), ("norm", {"norm.take": take})):
        start = time.perf_counter()
        compiled = torch.compile(model, backend=backend, options=options, dynamic=False, fullgraph=True)
        with norm_mlir.record_launches() as launches:
            error = ((compiled(*inputs) - expected).norm() / expected.norm()).item()
        seconds = time.perf_counter() - start
        report(
            f"  {backend}: compiled in {seconds:.0f} s, {len(launches)} launches of ours, error {error:.1e}"
        )
        if not error < 0.05 or (backend == "norm" and len(launches) < 2 * len(model.layers) + 1):
            raise SystemExit(f"{backend} gave a wrong result, or missed a norm")
        calls[backend] = lambda compiled=compiled: compiled(*inputs)
    return calls


def captured(call: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def milliseconds(call: Call, steps: int, wait: Call) -> float:
    call()
    wait()
    start = time.perf_counter()
    for _ in range(steps):
        call()
    wait()
    return (time.perf_counter() - start) / steps * 1e3


def compare(title: str, calls: dict[str, Call], options: argparse.Namespace, wait: Call) -> None:
    """The variants take turns in every order: a GPU near its power limit runs faster after a lighter load."""
    names = list(calls)
    estimate = min(milliseconds(call, 3, wait) for call in calls.values())
    steps = max(1, round(options.sample_ms / estimate))
    times: dict[str, list[float]] = {name: [] for name in names}
    for order in itertools.islice(itertools.cycle(itertools.permutations(names)), options.repeats):
        for name in order:
            times[name].append(milliseconds(calls[name], steps, wait))
    report(f"  {title}: median ms (quartiles) of {options.repeats} runs of {steps}")
    for name, samples in times.items():
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        ratio = median / statistics.median(times["inductor"])
        report(f"    {name:9}{median:9.4f} ({low:.4f} to {high:.4f})  {ratio:.3f} of Inductor's time")


def report(line: str) -> None:
    print(line, flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="the CPU has no graphs")
    parser.add_argument("--take", default="all", choices=["norms", "rows", "all"], help="as norm.take")
    for name, default, meaning in (
        ("layers", 4, "Llama-3-8B has 32"),
        ("hidden", 4096, "the row length"),
        ("intermediate", 14336, "the MLP's width"),
        ("heads", 32, "query heads"),
        ("kv-heads", 8, "key and value heads"),
        ("vocabulary", 128256, "only the last position's logits are computed"),
        ("batch", 1, "sequences"),
        ("context", 2048, "the tokens of a prefill, and those that a decode step attends to"),
        ("repeats", 48, "runs of each variant"),
        ("sample-ms", 50, "the length of a run"),
    ):
        parser.add_argument(f"--{name}", type=int, default=default, help=meaning)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --device cpu runs without one")
    if options.repeats < 2:
        parser.error(f"--repeats must be at least 2, but is {options.repeats}")
    return options


@torch.no_grad()
def main() -> None:
    options = parse_options()
    sizes = Sizes(**{name: getattr(options, name) for name in Sizes.__dataclass_fields__})
    on_gpu = options.device == "cuda"
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    report(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, PyTorch {torch.__version__}, {sizes}")
    torch.manual_seed(0)
    with torch.device(options.device):
        model = Llama(sizes).bfloat16().eval()
    for phase, new in (("decode", 1), ("prefill", options.context)):
        report(f"{phase}: {options.batch} x {new} tokens, in a context of {options.context}")
        torch.compiler.reset()  # Or each call would first fail the guards of the other phase.
        with torch.device(options.device):
            inputs = inputs_for(sizes, options.batch, new, options.context)
        calls = variants(model, inputs, options.take)
        compare("without CUDA graphs", calls, options, wait)
        if on_gpu:
            compare("with CUDA graphs", {name: captured(call) for name, call in calls.items()}, options, wait)


if __name__ == "__main__":
    main()
