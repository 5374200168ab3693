"""Measures device and wall time, in rounds that take the contenders in turn so that drift hits all alike."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.targets import Target

Call = Callable[..., Any]
Timer = Callable[[], float]
"""Takes one sample, in microseconds for a call."""
_Key = TypeVar("_Key")

_GPU_CACHE = 256 << 20
"""The largest GPU cache to flush, in bytes: MI300's last level, which PyTorch does not report."""
_USUAL_CPU_CACHE = 32 << 20
_FEWEST_CALLS, _MOST_CALLS = 8, 64
_WALL_MICROSECONDS, _MOST_WALL_CALLS = 2000, 200


class Stopwatch:
    """Times bursts of calls. A burst starts with a flushed cache, and rotates through sets of buffers."""

    def __init__(self, target: Target) -> None:
        self.is_gpu = target.is_gpu
        if self.is_gpu and not torch.cuda.is_available():
            raise NormError(
                f"timing {target.name} code needs a GPU that PyTorch can use; the target cpu does not"
            )
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if self.is_gpu else "cpu")
        self._span = 2 * (_GPU_CACHE if self.is_gpu else _cpu_cache())
        self._ballast = torch.ones(self._span // 4, device=self.device)

    @property
    def name(self) -> str:
        if self.is_gpu:
            return torch.cuda.get_device_name(self.device)
        return f"CPU, {torch.get_num_threads()} threads"

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()

    def sets(self, bytes_moved: int) -> int:
        """Returns how many sets of buffers it takes to exceed the cache, up to one for each call."""
        return min(math.ceil(self._span / bytes_moved), _MOST_CALLS)

    def device_timer(self, calls: Sequence[Call], bytes_moved: int) -> Timer:
        """Returns a timer of the device's time for a call.

        `calls` has one call for each set of buffers. One of them must have run, so that nothing compiles now.
        """
        # On a GPU, what is still in the cache when the burst ends must be a small part of all that it wrote.
        wanted = min(max(16 * self._span // bytes_moved, _FEWEST_CALLS), _MOST_CALLS) if self.is_gpu else 1
        count = max(wanted, len(calls))
        results: list[Any] = [None] * len(calls)

        def burst() -> None:
            for number in range(count):
                slot = number % len(calls)
                results[slot] = None  # Results stay alive for a whole turn, so that their memory rotates too.
                results[slot] = calls[slot]()

        elapsed = _graph_timer(burst) if self.is_gpu else functools.partial(_host_microseconds, burst)

        def sample() -> float:
            # Reading leaves nothing to write back. A GPU is still at it while the host enqueues the graph.
            self._ballast.sum()
            return elapsed() / count

        return sample

    def wall_timer(self, call: Call, device_microseconds: float) -> Timer:
        """Returns a timer of back-to-back calls on one set of buffers, until the device finishes them."""
        count = min(math.ceil(_WALL_MICROSECONDS / device_microseconds), _MOST_WALL_CALLS)

        def burst() -> None:
            for _ in range(count):
                call()
            self.synchronize()

        return lambda: _host_microseconds(burst) / count


def interleaved(timers: Mapping[_Key, Timer], rounds: int) -> dict[_Key, list[float]]:
    """Returns the samples of each timer, after a warm-up round. Each round starts with another timer."""
    keys = list(timers)
    samples: dict[_Key, list[float]] = {key: [] for key in keys}
    for number in range(1 + rounds):
        for place in range(len(keys)):
            key = keys[(number + place) % len(keys)]
            samples[key].append(timers[key]())
    return {key: found[1:] for key, found in samples.items()}


def _host_microseconds(burst: Call) -> float:
    start = time.perf_counter()
    burst()
    return (time.perf_counter() - start) * 1e6


def _graph_timer(burst: Call) -> Timer:
    cuda: Any = torch.cuda
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        burst()
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)

    def elapsed(_owner_of_the_buffers: Call = burst) -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000

    return elapsed


def _cpu_cache() -> int:
    paths = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = [path.read_text().strip() for path in paths]
    return max((int(size[:-1]) << 10 for size in sizes if size.endswith("K")), default=_USUAL_CPU_CACHE)
