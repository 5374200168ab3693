"""Runs norm-bench: checks and times every contender on one case after another."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from norm_mlir._measure.cases import AnyCase, Case
from norm_mlir._measure.linear_cases import LinearCase
from norm_mlir._measure.model_cases import ModelCase
from norm_mlir._measure.report import COPY, INPUTS, LINEAR_PEERS, OURS, PREALLOCATED, BenchReport, Measurement
from norm_mlir._measure.timed import attention, linear, paged_cache
from norm_mlir._measure.timed.ceiling import copy_of, streaming_rates
from norm_mlir._measure.timed.failures import FailureLog, reason
from norm_mlir._measure.timed.inputs import AnySample, inputs_of
from norm_mlir._measure.timed.operands import Binder, Tensors
from norm_mlir._measure.timed.peers import LOADERS, ON_CPU, Peer, in_place_on_qkv
from norm_mlir._measure.timed.timing import Call, Stopwatch, Timer
from norm_mlir._measure.variants import Variant
from norm_mlir._program import compile
from norm_mlir.dialect.context import parse
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import PARTIAL_SUMS
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.pins import Tuning
from norm_mlir.passes.targets import Target
from norm_mlir.runtime.function import graph_of
from norm_mlir.runtime.machine import default_target
from norm_mlir.torch._api.functional import layer_norm, rms_norm
from norm_mlir.torch._api.gating import gated_activation
from norm_mlir.torch._api.l2_norm import l2_norm
from norm_mlir.torch._execution.arrays import DTYPES
from norm_mlir.torch._execution.launch import launch

_COMPILES = 3

_Contender = tuple[Callable[[], Binder | None], Callable[[Any], str]]
"""A function that compiles a contender, and one that says what is wrong with its results."""


class Bench:
    def __init__(
        self,
        target: Target,
        peers: Sequence[str],
        rounds: int,
        tuning: Tuning,
        step: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        """`step` is entered, with a description, around each part of a case that can take long."""
        self._target, self._rounds, self._tuning, self.step = target, rounds, tuning, step
        self.culprit: str | None = None
        """The contender that broke the device, after which no case can run."""
        self.watch = watch = Stopwatch(target)
        self._peers: dict[str, Peer] = {}
        self._attention_peers = {
            name: peer
            for name, peer in attention.PEERS.items()
            if name in peers and (watch.is_gpu or name != "cudnn")
        }
        self._linear_peers = [name for name in LINEAR_PEERS if name in peers]
        absent = {}
        for name in (name for name in peers if name in LOADERS):
            if not (watch.is_gpu or name in ON_CPU):
                absent[name] = "it needs a GPU"
                continue
            try:
                self._peers[name] = LOADERS[name]()
            except Exception as error:  # Importing a library built for other hardware can raise anything.
                absent[name] = reason(error)
        tuned = ", tuned" if tuning.entries else ""
        machine = f"{watch.name}, target {target.name}, torch {torch.__version__}{tuned}"
        streaming = {}
        if watch.is_gpu:
            try:
                streaming = streaming_rates(watch, rounds, with_triton=True)
            except Exception as error:  # Triton may be installed and yet lack a C compiler.
                absent["Triton's streaming kernels"] = reason(error)
            streaming = streaming or streaming_rates(watch, rounds, with_triton=False)
        self.report = BenchReport(machine, {name: rate for name, (rate, _) in streaming.items()}, absent)
        self.report.streaming_by_mix = {mix: rate for rate, mix in sorted(streaming.values())}

    def measure(self, case: AnyCase) -> list[Measurement]:
        """Measures each contender that has this kernel, adds the rows to the report, and returns them."""
        log = FailureLog(self.watch)
        return self.time(case, log, *self._prepare(case, log))

    def time(
        self,
        case: AnyCase | ModelCase,
        log: FailureLog,
        timers: dict[str, Timer],
        firsts: dict[str, Call],
        errors: dict[str, float],
    ) -> list[Measurement]:
        """Times the contenders that have been checked, given the device timer and one call of each."""
        row = partial(Measurement, case.suite, case.name, case.size, case.element.name)
        with self.step(f"timing {case.title}"):
            device = log.times(timers, self._rounds)
            timers = {name: self.watch.wall_timer(firsts[name], time) for name, (time, _) in device.items()}
            wall = log.times(timers, self._rounds)
        device = {name: figures for name, figures in device.items() if name not in log.failures}
        rates = {name: case.bytes_moved / time / 1e3 for name, (time, _) in device.items()}
        ceiling = max(self.report.streaming.values(), default=rates.get(COPY, float("nan")))
        if isinstance(case, Case) and case.variant and case.variant.backward:
            # It reads dy, x and maybe dtotal, and writes dx.
            ceiling = self.report.streaming_by_mix.get(f"{2 + case.variant.add}:1", ceiling)
        rows = []
        for name, rate in rates.items():
            speed_up = rates[OURS] / rate if OURS in rates and name != OURS else None
            wall_us, wall_spread = wall.get(name, (None, None))
            times = (*device[name], wall_us, wall_spread)
            workspace = (
                self._workspace_percent(case)
                if name == OURS and isinstance(case, Case) and case.sums
                else None
            )
            rows.append(
                row(
                    name,
                    *times,
                    rate,
                    100 * rate / ceiling,
                    speed_up,
                    workspace_percent=workspace,
                    error=errors.get(name),
                )
            )
        rows += [row(name, failure=failure) for name, failure in log.failures.items()]
        self.report.rows += rows
        self.culprit = log.culprit
        return rows

    def _prepare(
        self, case: AnyCase, log: FailureLog
    ) -> tuple[dict[str, Timer], dict[str, Call], dict[str, float]]:
        """Checks each contender. Returns a device timer, one call and perhaps the error of each right one."""
        watch, moved = self.watch, case.bytes_moved
        timers: dict[str, Timer] = {}
        firsts: dict[str, Call] = {}
        contenders, errors = {}, {}
        with self.step(f"making the inputs of {case.title}"), log.attributed_to(INPUTS):
            sets, sample = inputs_of(case, watch)
            contenders = self._contenders(case, sample)
        for name, (prepare, fault) in contenders.items():
            if log.culprit:
                break
            with self.step(f"compiling and checking {name} for {case.title}"), log.attributed_to(name):
                if bind := prepare():
                    calls = list(map(bind, sets))
                    if found := fault(calls[0]()):
                        log.failures[name] = found
                    else:
                        timers[name], firsts[name] = watch.device_timer(calls, moved), calls[0]
                        if isinstance(sample, attention.AttentionSample) and name != COPY:
                            errors[name] = sample.error(calls[0]())
        return timers, firsts, errors

    def _contenders(self, case: AnyCase, sample: AnySample) -> dict[str, _Contender]:
        found: dict[str, _Contender] = {OURS: (partial(self._ours, case), sample.fault)}
        if not self.watch.is_gpu:  # There, the page faults of a fresh result can outweigh the kernel.
            if isinstance(case, Case) and not (case.variant and case.variant.rope):
                found[PREALLOCATED] = partial(self._preallocated, case), sample.fault
            found[COPY] = lambda: lambda _: copy_of(case.bytes_moved), lambda _: ""
        if isinstance(case, Case):
            return found | {
                n: (partial(_peer, peer, case), sample.peer_fault) for n, peer in self._peers.items()
            }
        if isinstance(case, LinearCase):
            return found | {n: (partial(linear.blas, case), sample.peer_fault) for n in self._linear_peers}
        return found | {
            n: (partial(peer, case), sample.peer_fault) for n, peer in self._attention_peers.items()
        }

    def _preallocated(self, case: Case) -> Binder:
        bind = self._ours(case, takes_out=True)
        return lambda operands: partial(call := bind(operands), out=call())

    def _ours(self, case: AnyCase, takes_out: bool = False) -> Binder:
        """Binds our kernel by the path that a user's call takes: `rms_norm`, `layer_norm` or autograd's."""
        variant, target = case.variant if isinstance(case, Case) else None, self._target.name
        is_usual = not self._tuning.entries and target in ("cpu", default_target())
        if variant and variant.stores:
            if not is_usual:
                raise NormError(
                    "it runs only on this machine's target, and takes a tuning by NORM_TUNING_FILE"
                )
            return partial(paged_cache.with_cache, partial(paged_cache.ours, variant))
        if not isinstance(case, Case) and is_usual:
            return lambda operands: partial(launch, case.text, operands)
        if variant and is_usual:
            is_other = variant.group or variant.rope or variant.post_norm or variant.backward
            if variant.has_weight and not is_other:
                return partial(_functional, variant)
            if (variant.backward or not variant.has_weight) and not takes_out:
                return lambda operands: partial(launch, case.text, operands)
        function = compile(case.text, target, tuning=self._tuning)[case.name]
        if variant and variant.rope:
            return partial(in_place_on_qkv, lambda x, *others: function(x, *others, out=x))
        return lambda operands: partial(function, *operands)

    def _workspace_percent(self, case: Case) -> float:
        graph = graph_of(compile(case.text, self._target.name, tuning=self._tuning)[case.name])
        shapes = graph.shapes(case.shapes)
        sizes = [math.prod(shape) * type_.element.size for type_, shape in zip(graph.types, shapes)]
        return 100 * sum(n for n, t in zip(sizes, graph.types) if t.layout == PARTIAL_SUMS) / sizes[case.x]

    def time_compiler(self, cases: Sequence[AnyCase]) -> None:
        """Times the compiler from IR text to a binary on a few of `cases`, and reports the median."""
        seconds = []
        for case in cases[:: ceil_div(len(cases), _COMPILES)]:
            start = time.perf_counter()
            build(parse(case.text), ScheduleOptions(self._target.name, row_length=case.shape[-1]))
            seconds.append(time.perf_counter() - start)
        self.report.compile_seconds = statistics.median(seconds)


def _peer(peer: Peer, case: Case) -> Binder | None:
    if not (case.match and (bind := peer(case.match.variant))):
        return None
    if case.variant:
        return bind
    streamed = 1 + case.match.variant.add
    return lambda given: bind([*(t.reshape(case.rows, -1) for t in given[:streamed]), *given[streamed:]])


def _functional(variant: Variant, operands: Tensors) -> Call:
    keywords: dict[str, Any] = dict(zip(variant.roles, operands))
    if variant.codes:
        keywords["quant"] = DTYPES[variant.codes]
    if variant.statistics:
        keywords["return_stats"] = True
    x, weight = keywords.pop("x"), keywords.pop("weight", None)
    if variant.swiglu:
        return partial(gated_activation, keywords.pop("gate"), x, **keywords)
    if variant.l2:
        return partial(l2_norm, x, eps=variant.eps, **keywords)
    if variant.centred:
        return partial(layer_norm, x, weight, eps=variant.eps, **keywords)
    return partial(rms_norm, x, weight, variant.eps, **keywords)
