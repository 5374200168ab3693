"""Measures the ceiling: the bandwidth of code that only moves data."""

import itertools
import statistics
from functools import partial

import torch

from norm_mlir._measure.timed.timing import Call, Stopwatch, interleaved
from norm_mlir.dialect.sizes import ceil_div

_ELEMENTS = 1 << 28
_BLOCKS = (1024, 2048, 4096)
_HINTS = {"": ("", ""), ", streaming its loads": (".cg", ""), ", streaming both": (".cg", ".cs")}
"""Triton's cache modifiers for a load and a store. On AMD these two make an access non-temporal."""


def streaming_rates(watch: Stopwatch, rounds: int, with_triton: bool) -> dict[str, tuple[float, str]]:
    """Times several mixes of reads and writes on a GPU, since no one mix is the fastest on every chip.

    Returns each kernel's GB/s, and its ratio of bytes read to bytes written, as in "2:1".
    """
    first, second, third, wide = torch.randn(4, _ELEMENTS, device=watch.device, dtype=torch.bfloat16)
    narrow = torch.empty_like(wide, dtype=torch.int8)
    kernels: dict[str, tuple[Call, int, int]] = {
        "torch.neg": (partial(torch.neg, first, out=wide), 2, 2),
        "torch.add": (partial(torch.add, first, second, out=wide), 4, 2),
        "torch.addcmul": (partial(torch.addcmul, first, second, third, out=wide), 6, 2),
    }
    if with_triton:
        from norm_mlir._measure.timed.triton_stream import stream

        mixes = [*itertools.product((1, 2), (wide, narrow)), (3, wide)]
        for (sources, out), block, hint in itertools.product(mixes, _BLOCKS, _HINTS):
            name = f"Triton, reading {2 * sources} B and writing {out.itemsize} B, in blocks of {block}{hint}"
            kernel = stream[(_ELEMENTS // block,)]
            call = partial(kernel, first, second, third, out, sources, block, *_HINTS[hint])
            kernels[name] = call, 2 * sources, out.itemsize
    timers = {}
    for name, (launch, read, written) in kernels.items():
        launch()
        timers[name] = watch.device_timer([launch], (read + written) * _ELEMENTS)
    samples = interleaved(timers, rounds)
    return {
        name: ((read + written) * _ELEMENTS / statistics.median(samples[name]) / 1e3, f"{read // written}:1")
        for name, (_, read, written) in kernels.items()
    }


def copy_of(bytes_moved: int) -> Call:
    """Returns a CPU copy that moves `bytes_moved` bytes, into memory whose pages are already mapped."""
    source = torch.ones(ceil_div(bytes_moved, 8))
    return partial(source.clone().copy_, source)
