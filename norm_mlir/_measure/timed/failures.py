"""Tells which contender a failure belongs to."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from norm_mlir._measure.report import median_and_spread
from norm_mlir._measure.timed.timing import Clock, Timer, interleaved

_LONGEST_REASON = 160


class Blame:
    """A kernel that faults leaves its GPU useless to the process, so that every later call fails too."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.failures: dict[str, str] = {}
        self.culprit: str | None = None
        """The contender that broke the device. Nothing more may run once there is one."""

    @contextmanager
    def on(self, name: str) -> Iterator[None]:
        """Swallows an error in the block, and waits for its kernels, whose faults would surface later."""
        try:
            yield
        except Exception as error:
            self.failures[name] = reason(error)
        try:
            self._clock.synchronize()
        except RuntimeError as error:
            self.failures[name], self.culprit = f"it broke the device: {reason(error)}", name

    def times(self, timers: Mapping[str, Timer], rounds: int) -> dict[str, tuple[float, float]]:
        """The median and spread of each contender that got through its rounds."""
        taken = interleaved({name: partial(self._sample, name, timers[name]) for name in timers}, rounds)
        samples = {name: [time for time in times if time is not None] for name, times in taken.items()}
        return {
            name: median_and_spread(times)
            for name, times in samples.items()
            if times and name not in self.failures
        }

    def _sample(self, name: str, timer: Timer) -> float | None:
        if not self.culprit and name not in self.failures:
            with self.on(name):
                return timer()
        return None


def reason(error: Exception) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}..."
