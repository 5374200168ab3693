"""Turns the layout of a call's tensors into launches."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from norm_mlir.dialect.sizes import round_up
from norm_mlir.dialect.types import PARTIAL_SUMS
from norm_mlir.lowering.abi import Argument, Interface
from norm_mlir.runtime.arrays import View


class Piece(NamedTuple):
    """One launch, short of the tensors' addresses."""

    rows: int
    offsets: tuple[int, ...]
    """The bytes to add to each pointer argument."""
    scalars: tuple[int, ...]

    def values(self, addresses: Sequence[int]) -> list[int]:
        return [*map(int.__add__, addresses, self.offsets), *self.scalars]


def pieces(
    interface: Interface, inputs: Sequence[View], outputs: Sequence[View], max_rows: int
) -> list[Piece]:
    """Launches of at most `max_rows` rows each that together cover the tensors."""
    shape = inputs[interface.x].shape

    def view_of(argument: Argument) -> View:
        return (outputs if argument.kind.startswith("output") else inputs)[argument.index or 0]

    def piece(start: tuple[int, ...], **counts: int) -> Piece:
        offsets, scalars = [], []
        for argument in interface.arguments:
            view = view_of(argument)
            if argument.is_pointer:
                strides = (0,) * interface.missing_axes(argument) + strides_of(view)
                skipped = 0 if interface.is_table(argument) else sum(map(int.__mul__, start, strides))
                offsets.append(skipped * view.element.size)
            elif argument.axis is None:
                scalars.append(counts[argument.kind])
            else:
                scalars.append((view.shape if argument.kind == "size" else strides_of(view))[argument.axis])
        return Piece(counts["rows"], tuple(offsets), tuple(scalars))

    if interface.summed is not None:
        rows, slices = count_rows(interface, inputs, outputs), _workspace(interface, outputs).shape[-1]
        starts = range(0, rows, max_rows)
        return [piece((), rows=min(max_rows, rows - at), first_row=at, slices=slices) for at in starts]
    max_rows = round_up(max_rows, interface.row_multiple)
    return [piece(start, rows=rows) for start, rows in _split(shape[:-1], max_rows)]


def count_rows(interface: Interface, inputs: Sequence[View], outputs: Sequence[View]) -> int:
    """The rows that a kernel's launches cover: x's, or its workspace's if it sums over rows."""
    shape = inputs[interface.x].shape
    if interface.summed is None:
        return math.prod(shape[:-1])
    return math.prod(_workspace(interface, outputs).shape) // shape[-1]


def _workspace(interface: Interface, outputs: Sequence[View]) -> View:
    return next(view for view, type_ in zip(outputs, interface.outputs) if type_.layout == PARTIAL_SUMS)


def strides_of(view: View) -> tuple[int, ...]:
    """An axis of one element may claim any stride; here it has 0, so that it broadcasts."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides))


def _split(sizes: tuple[int, ...], max_rows: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Each part's first index and its rows. A part is a run of whole slices, so its indices start from 0."""
    rows, inner = math.prod(sizes), math.prod(sizes[1:])
    if rows <= max_rows:
        yield (), rows
    elif inner <= max_rows:
        step = max_rows // inner
        for first in range(0, sizes[0], step):
            yield (first,), min(step, sizes[0] - first) * inner
    else:
        for first in range(sizes[0]):
            yield from (((first, *start), count) for start, count in _split(sizes[1:], max_rows))
