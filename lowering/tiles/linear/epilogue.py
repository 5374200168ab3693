"""Emits the row program after a product, which starts by adding up the waves' sums in order."""

import functools
import operator
from collections.abc import Sequence

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.values import Value, index
from norm_mlir.lowering.tiles.linear.elementwise import Evaluator
from norm_mlir.lowering.tiles.linear.prologue import Prologue, run_width
from norm_mlir.lowering.tiles.memory import Memory, Workgroup
from norm_mlir.lowering.tiles.tile import least, positions, repeat, wide
from norm_mlir.passes.linear_program import LinearKernel
from norm_mlir.passes.schedule.linear_record import LinearSchedule


class Epilogue:
    """Emits one of a kernel's epilogues.

    Construct it before the loop along K. If a thread has one element at most, that loads its inputs early.
    """

    def __init__(
        self,
        kernel: LinearKernel,
        number: int,
        schedule: LinearSchedule,
        group: Workgroup,
        prologue: Prologue,
        sums: Sequence[Memory],
        columns: tuple[Value, Value],
    ) -> None:
        """`columns` are the tile's first column, and the number of columns in this epilogue's results."""
        self._schedule, self._group, self._prologue = schedule, group, prologue
        self._side, self._sums = kernel.program.epilogues[number], dict(zip(kernel.groups[number], sums))
        self._first, self._end = columns
        length = kernel.program.inputs[self._side.weights[0]].shape[0]
        self._width = run_width(length, 1) if length and group.lanes == 1 else 1
        self._runs = schedule.tile_columns // self._width
        self._size = schedule.tile_rows * schedule.tile_columns
        self._count = prologue.row_count * self._runs
        self._preloaded: tuple[Evaluator, Value] | None = None
        if group.lanes > 1 and self._size <= schedule.block:
            self._preloaded = self._runs_from(group.wave * group.lanes)
            self._preloaded[0].load([kernel.inputs[position] for position in self._side.inputs])

    def emit(self) -> None:
        def step(first: Value, _: list[Value]) -> list[Value]:
            evaluator, is_wanted = self._preloaded or self._runs_from(first)
            evaluator.store(dict.fromkeys(self._side.outputs, is_wanted))
            return []

        repeat(self._group.wave * self._group.lanes, self._count, self._schedule.block, [], step)

    def _runs_from(self, first: Value) -> tuple[Evaluator, Value]:
        """Returns an evaluator for a wave's runs from the number `first` on, and whether to store each."""
        group, width = self._group, self._width
        wanted = first + positions(group.lanes, 0)
        numbers = least(wanted, self._count - 1)
        rows, columns = numbers // self._runs, self._first + numbers % self._runs * width

        def product(op: ir.OpView) -> Value:
            starts = (wide(numbers * width) + index(wave * self._size) for wave in range(group.waves))
            return functools.reduce(operator.add, (self._sums[op].load_rows(at, width) for at in starts))

        evaluator = self._prologue.evaluator(rows, least(columns, self._end - width), width, product)
        return evaluator, (wanted < self._count) & (columns < self._end)
