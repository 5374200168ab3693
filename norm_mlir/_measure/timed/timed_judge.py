"""Judges norm-tune's candidates by running them on this machine."""

import statistics
from collections.abc import Sequence
from functools import partial

import torch

from norm_mlir._measure.cases import AnyCase
from norm_mlir._measure.timed.inputs import inputs_of
from norm_mlir._measure.timed.operands import as_sequence
from norm_mlir._measure.timed.timing import Stopwatch, Timer, interleaved
from norm_mlir._measure.tune.search import refuse_spills
from norm_mlir._measure.tune.space import pinning
from norm_mlir._program import compile
from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.schedule.record import KernelSchedule
from norm_mlir.passes.targets import Target
from norm_mlir.runtime.function import graph_of


class TimedJudge:
    """A `Judge` whose costs are device times. Every candidate reads and writes the same buffers."""

    is_estimate = False
    unit = "us"

    def __init__(self, case: AnyCase, key: str, target: Target, watch: Stopwatch, rounds: int) -> None:
        self._case, self._target, self._watch, self._rounds = case, target, watch, rounds
        self._key = key
        self._timers: dict[KernelSchedule, Timer] = {}
        function = compile(case.text, target.name)[case.name]
        try:
            self._sets, self._sample = inputs_of(case, watch)
            returned = [function(*operands) for operands in self._sets]
        except RuntimeError as error:
            raise NormError(f"cannot make the tensors of {case.name}: {str(error).splitlines()[0]}") from None
        self._outs = list(map(as_sequence, returned))

    def admit(self, schedule: KernelSchedule) -> None:
        case = self._case
        function = compile(case.text, self._target.name, tuning=pinning(schedule, self._key))[case.name]
        calls = [partial(function, *operands, out=outs) for operands, outs in zip(self._sets, self._outs)]
        for out in self._outs[0]:  # It holds the last candidate's right answer.
            torch.empty(0, dtype=torch.uint8, device=out.device).set_(out.untyped_storage()).fill_(0xFF)
        if fault := self._sample.fault(calls[0]()):
            raise NormError(fault)
        kernel = graph_of(function).steps[0].kernel
        (plan,) = kernel.plans.values()
        refuse_spills(plan.executable, kernel.machine, self._watch.device.index or 0)
        self._timers[schedule] = self._watch.device_timer(calls, case.bytes_moved)

    def costs(self, schedules: Sequence[KernelSchedule]) -> list[float]:
        samples = interleaved({schedule: self._timers[schedule] for schedule in schedules}, self._rounds)
        return [statistics.median(samples[schedule]) for schedule in schedules]
