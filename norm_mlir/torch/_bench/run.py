"""Checks and times one case after another."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from norm_mlir._bench.cases import Case
from norm_mlir._bench.report import COPY, OURS, PREALLOCATED, Report, Row, median_and_spread
from norm_mlir._bench.variants import Variant
from norm_mlir._program import compile
from norm_mlir.dialect.context import parse
from norm_mlir.lowering.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.targets import Target
from norm_mlir.passes.tuning import Tuning
from norm_mlir.runtime.devices import default_target
from norm_mlir.torch._arrays import DTYPES
from norm_mlir.torch._bench.ceiling import copy_of, streaming_rates
from norm_mlir.torch._bench.operands import Sample, Tensors, random_operands
from norm_mlir.torch._bench.peers import LOADERS, ON_CPU, Binder, Peer, in_place_on_qkv
from norm_mlir.torch._bench.timing import Call, Clock, Timer, interleaved
from norm_mlir.torch._functional import layer_norm, rms_norm

_COMPILES = 3
_LONGEST_REASON = 160


class Bench:
    def __init__(self, target: Target, peers: Sequence[str], rounds: int, tuning: Tuning) -> None:
        self._target, self._rounds, self._tuning = target, rounds, tuning
        self._clock = clock = Clock(target)
        self._peers: dict[str, Peer] = {}
        absent = {}
        for name in peers:
            if not (clock.is_gpu or name in ON_CPU):
                absent[name] = "it needs a GPU"
                continue
            try:
                self._peers[name] = LOADERS[name]()
            except Exception as error:  # Importing a library built for other hardware can raise anything.
                absent[name] = _reason(error)
        machine = (
            f"{clock.name}, target {target.name}, torch {torch.__version__}{', tuned' * bool(tuning.entries)}"
        )
        streaming = {}
        if clock.is_gpu:
            try:
                streaming = streaming_rates(clock, rounds, with_triton=True)
            except Exception as error:  # Triton may be installed and yet lack a C compiler.
                absent["Triton's streaming kernels"] = _reason(error)
            streaming = streaming or streaming_rates(clock, rounds, with_triton=False)
        self.report = Report(machine, streaming, absent)

    def measure(self, case: Case) -> list[Row]:
        """A row for each contender that has this kernel. They join the report."""
        row = partial(Row, case.suite, case.name, case.size, case.types[case.x].element.name)
        try:
            rows = self._measure(case, row)
        except RuntimeError as error:  # The tensors do not fit, or a kernel has faulted.
            rows = [row(OURS, failure=_reason(error))]
        self.report.rows += rows
        return rows

    def _measure(self, case: Case, row: Callable[..., Row]) -> list[Row]:
        clock, moved = self._clock, case.bytes_moved
        sets = [random_operands(case, clock.device) for _ in range(clock.sets(moved))]
        sample = Sample(case, sets[0])
        timers: dict[str, Timer] = {}
        firsts: dict[str, Call] = {}
        failures: dict[str, str] = {}
        for name, (prepare, fault) in self._contenders(case, sample).items():
            try:
                if bind := prepare():
                    calls = list(map(bind, sets))
                    if found := fault(calls[0]()):
                        failures[name] = found
                    else:
                        timers[name], firsts[name] = clock.device_timer(calls, moved), calls[0]
            except Exception as error:
                failures[name] = _reason(error)
        device = {name: median_and_spread(t) for name, t in interleaved(timers, self._rounds).items()}
        timers = {name: clock.wall_timer(call, device[name][0]) for name, call in firsts.items()}
        wall = {name: median_and_spread(t) for name, t in interleaved(timers, self._rounds).items()}
        rates = {name: moved / microseconds / 1e3 for name, (microseconds, _) in device.items()}
        ceiling = max(self.report.streaming.values(), default=rates.get(COPY, float("nan")))
        rows = []
        for name, rate in rates.items():
            speed_up = rates[OURS] / rate if OURS in rates and name != OURS else None
            rows.append(row(name, *device[name], *wall[name], rate, 100 * rate / ceiling, speed_up))
        return rows + [row(name, failure=failure) for name, failure in failures.items()]

    def _contenders(
        self, case: Case, sample: Sample
    ) -> dict[str, tuple[Callable[[], Binder | None], Callable[[Any], str]]]:
        """How to prepare each, and how to check it."""
        found: dict[str, tuple[Callable[[], Binder | None], Callable[[Any], str]]] = {
            OURS: (partial(self._ours, case), sample.fault)
        }
        if not self._clock.is_gpu:  # There, the page faults of a fresh result can outweigh the kernel.
            if not (case.variant and case.variant.rope):
                found[PREALLOCATED] = lambda: partial(_preallocated, self._ours(case)), sample.fault
            found[COPY] = lambda: lambda _: copy_of(case.bytes_moved), lambda _: ""
        for name, peer in self._peers.items():
            found[name] = partial(_peer, peer, case), sample.gross_fault
        return found

    def _ours(self, case: Case) -> Binder:
        """Through `rms_norm` or `layer_norm` if they reach this kernel, as a user's call would go."""
        variant, target = case.variant, self._target.name
        is_usual = not self._tuning.entries and target in ("cpu", default_target())
        if variant and is_usual and not (variant.group or variant.rope or variant.post_norm):
            return partial(_functional, variant)
        function = compile(case.text, target, tuning=self._tuning)[case.name]
        if variant and variant.rope:
            return partial(in_place_on_qkv, lambda x, *others: function(x, *others, out=x))
        return lambda operands: partial(function, *operands)

    def time_compiler(self, cases: Sequence[Case]) -> None:
        """From IR text to a binary, for a few of the cases that have run."""
        seconds = []
        for case in cases[:: -(-len(cases) // _COMPILES)]:
            start = time.perf_counter()
            build(parse(case.text), ScheduleOptions(self._target.name, row_length=case.shape[-1]))
            seconds.append(time.perf_counter() - start)
        self.report.compile_seconds = statistics.median(seconds)


def _peer(peer: Peer, case: Case) -> Binder | None:
    if not (case.likeness and (bind := peer(case.likeness.variant))):
        return None
    if case.variant:
        return bind
    streamed = 1 + case.likeness.variant.add
    return lambda given: bind([*(t.reshape(case.rows, -1) for t in given[:streamed]), *given[streamed:]])


def _functional(variant: Variant, operands: Tensors) -> Call:
    keywords: dict[str, Any] = dict(zip(variant.roles, operands))
    if variant.codes:
        keywords["quant"] = DTYPES[variant.codes]
    if variant.statistics:
        keywords["return_stats"] = True
    x, weight = keywords.pop("x"), keywords.pop("weight")
    if variant.centred:
        return partial(layer_norm, x, weight, eps=variant.eps, **keywords)
    return partial(rms_norm, x, weight, variant.eps, **keywords)


def _preallocated(bind: Callable[[Tensors], Callable[..., Any]], operands: Tensors) -> Call:
    call = bind(operands)
    return partial(call, out=call())


def _reason(error: Exception) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}..."
