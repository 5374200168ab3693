"""Emits linear layers as the program of one wave, which streams its share of a few rows of each weight."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.values import Value, constant, f32, fma, integer, select, when
from norm_mlir.lowering.tiles.interface import LinearInterface
from norm_mlir.lowering.tiles.linear.epilogue import Epilogue
from norm_mlir.lowering.tiles.linear.prologue import Prologue
from norm_mlir.lowering.tiles.memory import EARLY, STABLE, Memory, Tensors, Workgroup
from norm_mlir.lowering.tiles.tile import (
    as_factor,
    contract,
    full,
    least,
    only_if,
    positions,
    repeat,
    wide,
    word,
)
from norm_mlir.passes.linear_program import LinearKernel, input_role
from norm_mlir.passes.schedule.record import SCHEDULE
from norm_mlir.passes.targets import find_target


def emit_linears(
    function: ir.OpView, interface: LinearInterface, tensors: Tensors, group: Workgroup, number: Value
) -> None:
    if not interface.schedule.panel_steps and not interface.program.has_plain_x:
        raise IRError.at(function, f"bad {SCHEDULE}: panel_steps is 0, but the kernel has to compute its x")
    _Emitter(LinearKernel(function, "norm-to-vector"), interface, tensors, group, number).emit()


class _Emitter:
    """An item is one tile of rows and of one epilogue's columns. Items that share weights are adjacent."""

    def __init__(
        self,
        kernel: LinearKernel,
        interface: LinearInterface,
        tensors: Tensors,
        group: Workgroup,
        item: Value,
    ) -> None:
        self._kernel, self._tensors, self._group = kernel, tensors, group
        self._schedule, self._program = schedule, program = interface.schedule, kernel.program
        sizes = (tensors.size("x", axis) for axis in range(len(program.x.shape) - 1))
        rows = functools.reduce(operator.mul, sizes, word(1))
        row_tiles = _tiles(rows, schedule.tile_rows)
        first_row, self._tile = item % row_tiles * schedule.tile_rows, item // row_tiles
        self._count = least(rows - first_row, schedule.tile_rows)
        self._prologue = Prologue(kernel, schedule, tensors, group, (first_row, self._count))
        self._widths = widths = [tensors.size(input_role(side.weights[0]), 0) for side in program.epilogues]
        tiles = (_tiles(width, schedule.tile_columns) for width in widths)
        self._bounds = list(itertools.accumulate(tiles, initial=word(0)))
        """The first tile of each epilogue, and the end of the last."""
        self._first = (self._tile - self._own(self._bounds[:-1])) * schedule.tile_columns
        self._width = self._own(widths)
        self._weights = [self._weight(slot) for slot in range(program.together)]
        size = group.waves * schedule.tile_rows * schedule.tile_columns
        self._sums = [group.buffer(slot * size * 4, size, f32()) for slot in range(program.together)]
        """Each wave's part of the product with each weight."""
        self._whole = schedule.row_length // schedule.wave_depth * schedule.wave_depth
        """The part of K that whole steps cover."""

    def _own(self, choices: Sequence[Value]) -> Value:
        """Picks the one that belongs to this item's epilogue."""
        pairs = zip(self._bounds[1:], choices[1:])
        return functools.reduce(
            lambda own, pair: select(self._tile < pair[0], own, pair[1]), pairs, choices[0]
        )

    def _weight(self, slot: int) -> tuple[Memory, Value]:
        """Returns one of this item's weights, and its stride. So all epilogues share the loop along K."""
        tensors, roles = self._tensors, [input_role(side.weights[slot]) for side in self._program.epilogues]
        memories = [tensors.memory(role, streams=self._schedule.cache_hint != "none") for role in roles]
        chosen = self._own([Value(memory.ref) for memory in memories])
        stride = self._own([tensors.offset(role, word(1)) for role in roles])
        return Memory(chosen.ir, memories[0].alignment, marks=memories[0].marks), stride

    def _starts(self, stride: Value, rows: Value, k: Value) -> Value:
        """Returns offsets in a weight. Rows past its end repeat the last, and are never stored."""
        return wide(least(self._first + rows, self._width - 1)) * stride + wide(k)

    def _load(self, k: Value, *marks: str) -> list[Value]:
        rows, depth = positions(self._schedule.tile_columns, 0), self._schedule.wave_depth
        return [
            memory.marked(*marks).load_rows(self._starts(stride, rows, k), depth)
            for memory, stride in self._weights
        ]

    def emit(self) -> None:
        schedule, group, prologue = self._schedule, self._group, self._prologue
        own, held = group.wave * schedule.wave_depth, []
        if group.lanes > 1 and self._whole:  # The first step is on its way while the rows are computed.
            self._warm(own)
            is_stable = schedule.dependent_launch and self._program.has_stable_weights
            held = self._load(least(own, self._whole - schedule.wave_depth), EARLY, *[STABLE] * is_stable)
        prologue.reduce()
        epilogues = [
            Epilogue(self._kernel, number, schedule, group, prologue, self._sums, (self._first, width))
            for number, width in enumerate(self._widths)
        ]
        state = [full(0, schedule.wave_rows, schedule.tile_columns) for _ in self._weights] + held

        def one_panel(start: Value, state: list[Value]) -> list[Value]:
            if schedule.panel_steps:
                prologue.stage(start, self._tile.equals(0))
                group.barrier()
            end = least(start + schedule.panel, self._whole)
            if self._whole:
                state = repeat(start + own, end, schedule.stride, state, functools.partial(self._step, start))
            if self._whole < schedule.row_length:
                end = least(start + schedule.panel, schedule.row_length)
                sums, rest = state[: len(self._weights)], state[len(self._weights) :]
                step = functools.partial(self._one_term, start)
                state = repeat(group.wave + self._whole, end, group.waves, sums, step) + rest
            if schedule.panel_steps:
                group.barrier()
            return state

        if schedule.panel == schedule.row_length:
            state = one_panel(word(0), state)
        else:
            state = repeat(word(0), word(schedule.row_length), schedule.panel, state, one_panel)
        self._finish(state[: len(self._weights)], epilogues)

    def _warm(self, own: Value) -> None:
        """Prefetches the wave's first steps, a line to a lane, which is safe before a launch's wait."""
        schedule, lanes = self._schedule, self._group.lanes
        line = find_target(schedule.target).heuristics.line_bytes // self._program.weight.size
        lines = max(schedule.wave_depth // line, 1)
        steps = min(schedule.warm_steps, math.ceil(self._whole / schedule.stride))
        for step, first in itertools.product(range(steps), range(0, schedule.tile_columns * lines, lanes)):
            number = self._group.lane() + first
            k = least(own + step * schedule.stride + number % lines * line, schedule.row_length - 1)
            for memory, stride in self._weights:
                memory.prefetch(self._starts(stride, number // lines % schedule.tile_columns, k))

    def _rows(self, start: Value, k: Value, width: int) -> Value:
        """Loads the wave's rows of x at `k`, in the panel from `start`. Spare rows repeat others."""
        schedule, prologue = self._schedule, self._prologue
        rows = least(positions(schedule.wave_rows, 0) % schedule.tile_rows, self._count - 1)
        if not schedule.panel_steps:
            return prologue.evaluator(rows, k.broadcast(rows.type), width).whole(self._kernel.x)
        return prologue.panel.load_rows(wide(rows * prologue.pitch + (k - start)), width)

    def _step(self, start: Value, k: Value, state: list[Value]) -> list[Value]:
        """Multiplies by the tiles that are held, and loads the next ones into their registers."""
        schedule, program = self._schedule, self._program
        sums, held = state[: len(self._weights)], state[len(self._weights) :]
        rows = self._rows(start, k, schedule.wave_depth)
        factors = (as_factor(tile, program.weight, program.factor) for tile in held or self._load(k))
        sums = [contract(rows, factor, total, transposed=True) for factor, total in zip(factors, sums)]
        if held:
            later = k + schedule.stride
            held = only_if(later < self._whole, lambda: self._load(later, EARLY), held)
        return sums + held

    def _one_term(self, start: Value, k: Value, sums: list[Value]) -> list[Value]:
        """Adds one term past the last whole step, without the matrix unit."""
        program, columns = self._program, positions(self._schedule.tile_columns, 1)
        rows = self._rows(start, k, 1).to(f32())
        tiles = (memory.load(self._starts(stride, columns, k)) for memory, stride in self._weights)
        factors = (as_factor(tile, program.weight, program.factor).to(f32()) for tile in tiles)
        return [fma(rows, factor, total) for factor, total in zip(factors, sums)]

    def _finish(self, sums: Sequence[Value], epilogues: Sequence[Epilogue]) -> None:
        """Leaves the wave's sums in the workgroup's memory, and runs the item's epilogue."""
        schedule, group = self._schedule, self._group
        size, rows = schedule.tile_rows * schedule.tile_columns, positions(schedule.wave_rows, 0)
        for buffer, total in zip(self._sums, sums):
            # Spare rows store what they repeat. Given a branch, LLVM would sink the last products into it.
            starts = wide(group.wave * size + rows % schedule.tile_rows * schedule.tile_columns)
            buffer.store_rows(starts, total, constant(-1, integer(1)))
        group.barrier()
        for epilogue, (first, end) in zip(epilogues, itertools.pairwise(self._bounds)):
            with when((self._tile >= first) & (self._tile < end)):
                epilogue.emit()


def _tiles(size: Value, tile: int) -> Value:
    return (size + (tile - 1)) // tile
