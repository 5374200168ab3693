"""The bandwidth of code that only moves data."""

import itertools
import statistics
from functools import partial

import torch

from norm_mlir.torch._bench.timing import Call, Clock, interleaved

_ELEMENTS = 1 << 28
_BLOCKS = (1024, 2048, 4096)


def streaming_rates(clock: Clock, rounds: int, with_triton: bool) -> dict[str, float]:
    """GB/s on a GPU, for several mixes of reads and writes. No one of them is the fastest on every chip."""
    first, second, wide = torch.randn(3, _ELEMENTS, device=clock.device, dtype=torch.bfloat16)
    narrow = torch.empty_like(wide, dtype=torch.int8)
    kernels: dict[str, tuple[Call, int]] = {
        "torch.neg": (partial(torch.neg, first, out=wide), 4 * _ELEMENTS),
        "torch.add": (partial(torch.add, first, second, out=wide), 6 * _ELEMENTS),
    }
    if with_triton:
        from norm_mlir.torch._bench.triton_stream import stream

        for sources, out, block in itertools.product((1, 2), (wide, narrow), _BLOCKS):
            name = f"Triton, reading {2 * sources} B and writing {out.itemsize} B, in blocks of {block}"
            call = partial(stream[(_ELEMENTS // block,)], first, second, out, sources, block)
            kernels[name] = call, (2 * sources + out.itemsize) * _ELEMENTS
    timers = {}
    for name, (launch, moved) in kernels.items():
        launch()
        timers[name] = clock.device_timer([launch], moved)
    samples = interleaved(timers, rounds)
    return {name: moved / statistics.median(samples[name]) / 1e3 for name, (_, moved) in kernels.items()}


def copy_of(bytes_moved: int) -> Call:
    """On the CPU: a copy that moves as many bytes, into memory whose pages are already there."""
    source = torch.ones(-(-bytes_moved // 8))
    return partial(source.clone().copy_, source)
