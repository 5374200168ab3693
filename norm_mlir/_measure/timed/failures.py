"""Attributes each error or device fault in a benchmark to the contender that caused it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np

from norm_mlir._measure.timed.timing import Stopwatch, Timer, interleaved

_LONGEST_REASON = 160


class FailureLog:
    """Records which contenders failed on a case, and why.

    A kernel that faults leaves its GPU useless to the process, so that every later call fails too. Only the
    first to fail is then at fault.
    """

    def __init__(self, watch: Stopwatch) -> None:
        self._watch = watch
        self.failures: dict[str, str] = {}
        self.culprit: str | None = None
        """The contender that broke the device. Nothing more may run once there is one."""

    @contextmanager
    def attributed_to(self, name: str) -> Iterator[None]:
        """Records an error in the block as `name`'s failure, and waits for its kernels in case they fault."""
        try:
            yield
        except Exception as error:
            self.failures[name] = reason(error)
        try:
            self._watch.synchronize()
        except RuntimeError as error:
            self.failures[name], self.culprit = f"it broke the device: {reason(error)}", name

    def times(self, timers: Mapping[str, Timer], rounds: int) -> dict[str, tuple[float, float]]:
        """Times the contenders in turn, and returns each survivor's median and interquartile range."""
        taken = interleaved({name: partial(self._sample, name, timers[name]) for name in timers}, rounds)
        found = {}
        for name, times in taken.items():
            if name not in self.failures and (samples := [time for time in times if not math.isnan(time)]):
                low, median, high = map(float, np.percentile(samples, (25, 50, 75)))
                found[name] = median, high - low
        return found

    def _sample(self, name: str, timer: Timer) -> float:
        if not self.culprit and name not in self.failures:
            with self.attributed_to(name):
                return timer()
        return math.nan


def reason(error: Exception) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}..."
