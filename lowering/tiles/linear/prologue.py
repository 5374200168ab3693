"""Emits the row program before a product, which leaves its rows in the workgroup's memory."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import Tensor
from norm_mlir.dialect.values import Value, constant, f32, index, integer, select
from norm_mlir.lowering.tiles.linear.elementwise import Evaluator, Runs
from norm_mlir.lowering.tiles.memory import Tensors, Workgroup
from norm_mlir.lowering.tiles.tile import (
    Reduction,
    as_factor,
    full,
    least,
    positions,
    reduce,
    repeat,
    wide,
    word,
)
from norm_mlir.passes.linear_program import LinearKernel, ancestors
from norm_mlir.passes.schedule.linear import shared_layout
from norm_mlir.passes.schedule.linear_record import LinearSchedule

_RUN, _CPU_RUN = 8, 16
"""The most adjacent columns that a lane takes."""
_TOGETHER = 4
"""The most runs that a lane loads before it uses the first."""
_PRELOADED_BYTES = 64
"""The most that a lane holds of the inputs while the reductions run."""


class _PanelRuns(NamedTuple):
    """The runs of x that a wave computes together."""

    evaluator: Evaluator
    offsets: Value
    """Where each run lies in the panel."""
    is_wanted: Value


class _Reducer(NamedTuple):
    kind: Reduction
    combine: Callable[[Value, Value], Value]
    term: Callable[[Value], Value]
    """Turns an element into what is combined. Zero is the identity of each."""


def _bits(value: Value) -> Value:
    return value.bitcast(integer(32))


# Magnitudes order as their bits do, with NaN on top.
_LARGEST = _Reducer("maxui", Value.maximum, lambda x: _bits(abs(x)))
_REDUCERS = {
    "mean": _Reducer("add", operator.add, lambda x: x),
    "amax": _LARGEST,
    "amaxnum": _LARGEST,
    "or": _Reducer("or", operator.or_, _bits),
}


def run_width(length: int, lanes: int) -> int:
    """Returns how many adjacent columns a lane takes from rows of this length."""
    return math.gcd(length, _RUN if lanes > 1 else _CPU_RUN)


class Prologue:
    """All the waves share the work on each row, so one row costs a workgroup little more than its load."""

    def __init__(
        self,
        kernel: LinearKernel,
        schedule: LinearSchedule,
        tensors: Tensors,
        group: Workgroup,
        rows: tuple[Value, Value],
    ) -> None:
        """`rows` are the tile's first row, and its number of rows."""
        self._kernel, self._schedule, self._tensors, self._group = kernel, schedule, tensors, group
        self._first, self.row_count = rows
        self._width = run_width(schedule.row_length, group.lanes)
        layout = shared_layout(kernel.program, schedule)
        self.pitch = layout.pitch
        self.panel = group.buffer(0, schedule.tile_rows * layout.pitch, kernel.program.factor.type)
        """Holds some columns of the tile's rows."""
        self._preloaded: _PanelRuns | None = None
        self._partials = {
            op: group.buffer(
                layout.statistics + number * schedule.tile_rows * schedule.waves * 4,
                schedule.tile_rows * schedule.waves,
                f32() if op.option("kind") == "mean" else integer(32),
            )
            for number, op in enumerate(kernel.reductions)
        }

    def evaluator(
        self, rows: Value, columns: Value, width: int, product: Callable[[ir.OpView], Value] | None = None
    ) -> Evaluator:
        """Returns an evaluator for runs in these rows of the tile, which knows the finished reductions."""

        def given(op: ir.OpView) -> Value:
            return product(op) if product and op not in self._partials else self._statistic(op, rows)

        return Evaluator(self._kernel, self._tensors, Runs(self._first + rows, columns, width), given)

    def _statistic(self, op: ir.OpView, rows: Value) -> Value:
        waves, partials = self._schedule.waves, self._partials[op]
        parts = [partials.load(wide(rows * waves + wave)) for wave in range(waves)]
        total = functools.reduce(_REDUCERS[op.option("kind")].combine, parts)
        return total / self._schedule.row_length if total.is_float else total.bitcast(f32())

    def reduce(self) -> None:
        """Leaves each wave's part of each reduction in the workgroup's memory."""
        self._preload()
        for phase in self._kernel.phases():
            together = min(self._schedule.tile_rows, _TOGETHER if self._group.lanes > 1 else 1)
            repeat(
                word(0), self.row_count, together, [], functools.partial(self._reduce_rows, phase, together)
            )
            self._group.barrier()

    def _preload(self) -> None:
        """Loads the inputs of `stage`, such as a norm's weight, so that they arrive during the reductions."""
        schedule, group, kernel = self._schedule, self._group, self._kernel
        needed, height = ancestors([kernel.x]), self._panel_height
        sizes = (Tensor.of(each).element.size for each in kernel.inputs if each in needed)
        is_one_round = schedule.row_length * schedule.tile_rows <= group.waves * height * self._width
        is_light = height // group.lanes * self._width * sum(sizes) <= _PRELOADED_BYTES
        if (
            kernel.reductions
            and group.lanes > 1
            and schedule.panel == schedule.row_length
            and is_one_round
            and is_light
        ):
            self._preloaded = self._panel_runs(word(0), group.wave * height)
            self._preloaded.evaluator.load(needed)
            group.barrier()  # Without it, ptxas sinks the loads behind the reductions again.

    def _reduce_rows(
        self, phase: list[ir.OpView], together: int, first: Value, _: list[Value]
    ) -> list[Value]:
        """A lane's terms are the same whatever the tile, and are added in the same order."""
        group, width = self._group, self._width
        runs = self._schedule.row_length // width
        height = self._height(runs, 2)
        rows = [least(first + offset, self.row_count - 1) for offset in range(together)]
        reducers = [_REDUCERS[op.option("kind")] for op in phase]

        def step(start: Value, totals: list[Value]) -> list[Value]:
            numbers, terms = start + group.wave * height + positions(height, 0), []
            for row in rows:
                evaluator = self.evaluator(row, least(numbers, runs - 1) * width, width)
                terms += [each.term(evaluator.whole(op.operands[0])) for op, each in zip(phase, reducers)]
            if runs % (height * group.waves):
                terms = [select(numbers < runs, term, 0) for term in terms]
            return [each.combine(a, b) for each, a, b in zip(reducers * together, totals, terms)]

        zeros = [full(0, height, width, self._partials[op].element) for op in phase] * together
        if runs <= height * group.waves:
            totals = iter(step(word(0), zeros))
        else:
            totals = iter(repeat(word(0), word(runs), height * group.waves, zeros, step))
        for row in rows:
            for op, reducer in zip(phase, reducers):
                total = reduce(reducer.kind, reduce(reducer.kind, next(totals), 1), 0)
                place = wide(row * group.waves + group.wave).broadcast(total.type)
                self._partials[op].store(place, total, constant(-1, integer(1)))
        return []

    def _height(self, runs: int, deepest: int) -> int:
        """Returns how many of `runs` a wave takes at a time. A CPU takes as many as fill a vector."""
        if (lanes := self._group.lanes) == 1:
            return _CPU_RUN // self._width
        return lanes * min(1 << (ceil_div(runs, self._schedule.block) - 1).bit_length(), deepest)

    @property
    def _panel_height(self) -> int:
        runs = self._schedule.panel // self._width * self._schedule.tile_rows
        return self._height(runs, _TOGETHER) if self._group.lanes > 1 else 1

    def _panel_runs(self, start: Value, first: Value) -> _PanelRuns:
        """Returns a wave's runs from the number `first` on, in the panel from the column `start`."""
        width, runs = self._width, self._schedule.panel // self._width
        wanted, count = first + positions(self._panel_height, 0), self.row_count * runs
        numbers = least(wanted, count - 1)
        rows, places = numbers // runs, numbers % runs * width
        # Past the end of the last panel, a run repeats the last one.
        evaluator = self.evaluator(rows, least(start + places, self._schedule.row_length - width), width)
        return _PanelRuns(evaluator, wide(rows) * index(self.pitch) + wide(places), wanted < count)

    def stage(self, start: Value, stores: Value) -> None:
        """Computes the panel from the column `start` on. If `stores` holds, it stores the outputs too."""
        group, kernel, height = self._group, self._kernel, self._panel_height

        def step(first: Value, _: list[Value]) -> list[Value]:
            evaluator, offsets, wanted = self._preloaded or self._panel_runs(start, first)
            tile = as_factor(evaluator.whole(kernel.x), Tensor.of(kernel.x).element, kernel.program.factor)
            self.panel.store_rows(offsets, tile, wanted)
            evaluator.store(dict.fromkeys(kernel.program.prologue.outputs, wanted & stores))
            return []

        count = self.row_count * (self._schedule.panel // self._width)
        repeat(group.wave * height, count, group.waves * height, [], step)
