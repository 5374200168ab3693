"""Emits `norm.pool`: a row's threads share out the statistics of its group's rows, and combine them."""

import math
from collections.abc import Callable, Sequence

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import arith, ir, vector
from norm_mlir.dialect.values import Value, constant, f32, fma, index, integer, loop, select
from norm_mlir.lowering.abi import Argument
from norm_mlir.lowering.rows.addresses import Addresses

_LONE_THREAD_LANES = 16
"""The statistics that a thread with a row to itself, as on the CPU, takes at once."""
_HELD_STEPS = 4
"""Up to so many loads for each thread, the statistics are read once and stay in registers."""

_Step = Callable[[Value, Value, Value, list[Value]], Sequence[Value]]
"""A function from a mask, some rows' means, their variances and the running sums to the next sums."""


def pool(addresses: Addresses, means: int, variances: int) -> dict[str, Value]:
    """Returns the mean and the variance of the current row's group, given the positions of two inputs.

    This is the corrected two-pass algorithm. The deviations from a first mean also give that mean's rounding
    error, so a constant group has an exact mean. Every row of a group adds in one order, and so all agree.
    """
    rows = _GroupRows(addresses, [Argument("input", position) for position in (means, variances)])

    def add_means(mask: Value, mean: Value, _: Value, sums: list[Value]) -> list[Value]:
        return [sums[0] + select(mask, mean, 0)]

    (rough,) = rows.average(1, add_means)

    def add_deviations(mask: Value, mean: Value, variance: Value, sums: list[Value]) -> list[Value]:
        deviation = mean - rough
        terms = deviation, fma(deviation, deviation, variance)
        return [total + select(mask, term, 0) for total, term in zip(sums, terms)]

    error, square = rows.average(2, add_deviations)
    return {"mean": rough + error, "variance": (square - error * error).maximum(0)}


class _GroupRows:
    """The means and variances of one group's rows, which are walked a vector at a time."""

    def __init__(self, addresses: Addresses, pointers: Sequence[Argument]) -> None:
        schedule = addresses.interface.schedule
        threads, shape = schedule.threads_per_row, addresses.interface.tensor(pointers[0]).shape
        self._addresses, self._count = addresses, ops.rows_in_group(shape)
        self._lanes = threads if threads > 1 else math.gcd(schedule.chunk_length, _LONE_THREAD_LANES)
        self._views = {pointer: addresses.group(pointer) for pointer in pointers}
        starts = range(0, self._count, self._lanes)
        self._held = [self._load(index(start)) for start in starts] if len(starts) <= _HELD_STEPS else []

    def average(self, sums: int, step: _Step) -> list[Value]:
        """Runs `step` over all rows with so many running sums, and divides each by the number of rows."""
        state = [constant(0, self._vector_of(f32()))] * sums
        for loaded in self._held:
            state = list(step(*loaded, state))
        if not self._held:
            end = index(self._count)
            state = loop(index(0), end, self._lanes, state, lambda at, state: step(*self._load(at), state))
        totals = [Value(vector.reduction(f32(), vector.CombiningKind.ADD, each.ir)) for each in state]
        return [total / self._count for total in totals]

    def _load(self, start: Value) -> tuple[Value, Value, Value]:
        rows = Value(vector.step(self._vector_of(start.type))) + start
        mask = (rows.apply(arith.index_castui, integer(32)) < self._count).ir
        type_, zeros = self._vector_of(f32()), constant(0, self._vector_of(f32())).ir
        means, variances = (
            vector.gather(type_, view, [index(0).ir], self._addresses.place_in_group(p, rows).ir, mask, zeros)
            for p, view in self._views.items()
        )
        return Value(mask), Value(means), Value(variances)

    def _vector_of(self, element: ir.Type) -> ir.Type:
        return ir.VectorType.get([self._lanes], element)
