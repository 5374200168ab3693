"""The tile kernels of a program, compiled on demand for each row length, tile and alignment."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from norm_mlir.dialect.attention_sizes import STATISTICS, check_call_sizes, most_keys
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import Source
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import power_of_two
from norm_mlir.dialect.types import PARTIAL_SUMS, format_shape
from norm_mlir.lowering.tiles.interface import AttentionInterface, TileInterface
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.attention import choose_tile_rows, count_splits
from norm_mlir.passes.schedule.merge import MOST_TOGETHER
from norm_mlir.passes.schedule.pins import Tuning
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.passes.tile_program import TileProgram
from norm_mlir.runtime.arrays import View
from norm_mlir.runtime.kernel import Kernel, Plan, alignment_of
from norm_mlir.runtime.machine import Machine
from norm_mlir.runtime.overlap import share_memory
from norm_mlir.runtime.planning import plan_items
from norm_mlir.runtime.shapes import Sizes

_SHARES_A_THREAD = 4
"""Sequences differ in length, so a CPU's threads take their items in several smaller shares."""


class TileKernel(Kernel):
    _read = staticmethod(TileProgram.of)

    def __init__(self, function: ir.OpView, machine: Machine, source: Source, tuning: Tuning) -> None:
        super().__init__(function, machine, source, tuning)
        self.program = program = self._read(function, "norm-schedule")
        self.name, self.inputs, self.outputs = program.name, program.inputs, program.outputs
        self.used, self.x = list(program.read), program.operands.get("q", program.operands.get("x", 0))

    def can_write(self, position: int, view: View) -> bool:
        return self.outputs[position].layout == PARTIAL_SUMS or not view.needs_copy

    def would_overwrite(self, position: int, operand: View, output: int, result: View) -> bool:
        return share_memory(operand, result)

    def _options(self, shapes: Sequence[Sizes]) -> ScheduleOptions:
        raise NotImplementedError

    def _work(self, shapes: Sequence[Sizes]) -> int:
        """Returns about how many elements the whole call reads."""
        raise NotImplementedError

    def _plan(
        self, inputs: Sequence[View], outputs: Sequence[View], views: Sequence[View], device: int
    ) -> Plan:
        shapes = [view.shape for view in inputs]
        executable = self._load(options := self._options(shapes))
        if (alignment := alignment_of(views, executable.interface.parts[0])) < MAX_ACCESS:
            executable = self._load(replace(options, alignment=alignment))

        def most(items: int) -> int:
            share = executable.rows_per_launch(items, self._work(shapes) // items)
            return (
                share
                if share >= min(items, executable.interface.max_rows)
                else max(share // _SHARES_A_THREAD, 1)
            )

        results = outputs or [inputs[position] for position in self.finished]
        planned = plan_items(cast(TileInterface, executable.interface), inputs, results, most)
        return Plan(executable, executable.bind(planned, views, device))


class AttentionKernel(TileKernel):
    def check(self, shapes: Sequence[Sizes], names: Sequence[str]) -> None:
        given = self.program.by_role(shapes)
        check_call_sizes(given)
        for role in given.keys() & {"mask"}:  # Only a size of 1 in the type broadcasts.
            full = (*given["q"][:1], given["q"][2], given["q"][1], most_keys(given))
            if any(a is None and b != c for a, b, c in zip(self.program.shapes[role], given[role], full)):
                wanted = tuple(1 if a == 1 else c for a, c in zip(self.program.shapes[role], full))
                found = format_shape(given[role])
                raise NormError(f"in attention, mask must have shape {format_shape(wanted)}, but has {found}")

    def slices(self, shapes: Sequence[Sizes]) -> int:
        if 0 in self.program.by_role(shapes)["q"]:
            return 1
        schedule = cast(AttentionInterface, self._load(self._options(shapes)).interface).schedule
        return count_splits(self.program, schedule, self.program.by_role(shapes), self.machine.tile_units)

    def result_shapes(self, shapes: Sequence[Sizes], slices: int) -> list[Sizes]:
        """With one split the workspace is not touched, so it gets a single row."""
        *rows, size = q = self.program.by_role(shapes)["q"]
        workspace = (*(rows if slices > 1 else (1, 1, 1)), size + STATISTICS, slices)
        return [workspace, q, *((*rows, 1)[: len(lse.shape)] for lse in self.outputs[2:])]

    def is_idle(self, inputs: Sequence[View], outputs: Sequence[View]) -> bool:
        return 0 in outputs[1].shape

    def _options(self, shapes: Sequence[Sizes]) -> ScheduleOptions:
        given, target = self.program.by_role(shapes), self.machine.target
        *leading, size = given["q"]
        tuning = self._tuning.narrowed(target.name, math.prod(leading), size)
        rows = choose_tile_rows(self.program, given, target, self.machine.tile_units, tuning)
        return ScheduleOptions(target.name, MAX_ACCESS, size, tuning, rows)

    def _work(self, shapes: Sequence[Sizes]) -> int:
        given = self.program.by_role(shapes)
        return math.prod(given["q"]) * (most_keys(given) or 1)


class MergeKernel(TileKernel):
    """It writes into the results of the launch before it, and is skipped if that was not split."""

    adds_slices = True

    def __init__(self, function: ir.OpView, machine: Machine, source: Source, tuning: Tuning) -> None:
        super().__init__(function, machine, source, tuning)
        self.finished = tuple(self.program.operands[role] for role in self.program.results)
        self.outputs, self.used = (), [*self.used, *self.finished]

    def check(self, shapes: Sequence[Sizes], names: Sequence[str]) -> None:
        pass  # Its tensors come from the runtime.

    def slices(self, shapes: Sequence[Sizes]) -> int:
        return 0

    def result_shapes(self, shapes: Sequence[Sizes], slices: int) -> list[Sizes]:
        return []

    def is_idle(self, inputs: Sequence[View], outputs: Sequence[View]) -> bool:
        return self.program.by_role(inputs)["workspace"].shape[-1] == 1

    def _options(self, shapes: Sequence[Sizes]) -> ScheduleOptions:
        given, target = self.program.by_role(shapes), self.machine.target
        splits = min(power_of_two(given["workspace"][-1]), MOST_TOGETHER) * target.is_gpu
        return ScheduleOptions(target.name, row_length=given["out"][-1], splits=splits)

    def _work(self, shapes: Sequence[Sizes]) -> int:
        return math.prod(self.program.by_role(shapes)["workspace"])
