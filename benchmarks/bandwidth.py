"""Times the RMSNorm and LayerNorm variants on a GPU, beside its streaming bandwidth in the same run.

    python benchmarks/bandwidth.py [--shape 32768x8192 ...] [--variant rmsnorm ...]

Needs PyTorch and Triton for that GPU. Triton only supplies the streaming kernels that set the ceiling.
"""

import argparse
import statistics
from pathlib import Path

import torch
import triton
import triton.language as tl
from tabulate import tabulate

import norm_mlir
from norm_mlir._checking import check
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.reference import reference
from norm_mlir.dialect.types import Tensor
from norm_mlir.torch._arrays import DTYPES

VARIANTS = Path(__file__).parents[1] / "test" / "inputs" / "variants.mlir"
LAUNCHES, REPLAYS = 10, 9


@triton.jit
def stream(first, second, out, SOURCES: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(first + offsets)
    if SOURCES == 2:
        values += tl.load(second + offsets)
    tl.store(out + offsets, values.to(out.dtype.element_ty))


def microseconds(launch):
    """The median and the spread of one launch, from replays of a graph of several."""
    launch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(LAUNCHES):
            launch()
    times = []
    for _ in range(1 + REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / LAUNCHES)
    return statistics.median(times[1:]), max(times[1:]) - min(times[1:])


def streaming_rates():
    """GB/s of kernels that only move data, for each mix of reads and writes at its best block size."""
    count = 1 << 28
    first, second = torch.randn(2, count, device="cuda", dtype=torch.bfloat16)
    rates = {}
    for sources in (1, 2):
        for dtype in (torch.bfloat16, torch.int8):
            out = torch.empty(count, device="cuda", dtype=dtype)
            best = min(
                microseconds(lambda b=block, s=sources, o=out: stream[(count // b,)](first, second, o, s, b))[
                    0
                ]
                for block in (1024, 2048, 4096)
            )
            rates[f"read {2 * sources} B, write {out.itemsize} B"] = (
                count * (2 * sources + out.itemsize) / best / 1e3
            )
    return rates


def to_numpy(tensor, type_):
    return tensor.cpu().view(torch.uint8).numpy().view(type_.element.dtype)


def measure(text, name, rows):
    """Checks the first and last rows against the reference, and gives the bytes moved and the time."""
    with session():
        module = parse(text)
        function = next(op for op in module.body.operations if op.name.value == name)
        inputs = [Tensor.of(argument) for argument in function.arguments]
        types = inputs + [Tensor.of(value) for value in list(function.entry_block.operations)[-1].operands]
        expected = reference(function)
    arguments = [
        torch.randn([size or rows for size in type_.shape], device="cuda").to(DTYPES[type_.element])
        for type_ in inputs
    ]
    kernel = norm_mlir.compile(text)[name]
    results = kernel(*arguments)
    tensors = [*arguments, *(results if isinstance(results, tuple) else [results])]
    ends = [to_numpy(t[[0, 1, -2, -1]] if t.ndim > 1 else t, type_) for t, type_ in zip(tensors, types)]
    for verdict in check(expected, ends[: len(inputs)], ends[len(inputs) :]):
        if not verdict.passed:
            raise SystemExit(f"{name} is wrong: {verdict}")
    return sum(tensor.nbytes for tensor in tensors), *microseconds(lambda: kernel(*arguments, out=results))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shape", nargs="+", default=["32768x8192"], metavar="ROWSxCOLUMNS")
    parser.add_argument("--variant", nargs="+", metavar="NAME", help="default: all eight")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU that PyTorch can use")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16\n")
    rates = streaming_rates()
    print(tabulate(rates.items(), ["streaming kernel", "GB/s"], floatfmt=".0f"), end="\n\n")
    table = []
    for shape in options.shape:
        rows, columns = map(int, shape.split("x"))
        text = VARIANTS.read_text().replace("8192", str(columns))
        for name in options.variant or norm_mlir.compile(text):
            moved, time, spread = measure(text, name, rows)
            rate = moved / time / 1e3
            table.append([shape, name, time, spread, rate, 100 * rate / max(rates.values())])
    print(tabulate(table, ["shape", "variant", "us", "spread", "GB/s", "% of streaming"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
