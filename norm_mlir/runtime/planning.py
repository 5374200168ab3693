"""Turns the layout of a call's tensors into launches."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import round_up
from norm_mlir.dialect.types import PARTIAL_SUMS
from norm_mlir.lowering.abi import MAX_ROWS, Argument, Geometry, Interface, packer
from norm_mlir.lowering.tiles.interface import TileInterface
from norm_mlir.runtime.arrays import View


class PlannedLaunch(NamedTuple):
    """All of one launch but the tensors' addresses."""

    rows: int
    geometry: Geometry
    offsets: tuple[int, ...]
    """What to add to each value that a call supplies: the bytes from a tensor's start to these rows."""
    scalars: tuple[int, ...]
    """The other arguments, which follow from the tensors' layouts."""

    def moved(self, values: Sequence[int]) -> list[int]:
        return list(map(operator.add, values, self.offsets))

    def packed(self, arguments: Sequence[Argument]) -> bytes:
        """Returns the arguments' slots, for tensors at address 0."""
        return packer(arguments).pack(*self.offsets, *self.scalars)


def plan_launches(
    interface: Interface, inputs: Sequence[View], outputs: Sequence[View], max_rows: int
) -> list[PlannedLaunch]:
    """Returns launches of at most `max_rows` rows each that together cover the tensors."""
    shape = inputs[interface.x].shape

    def launch(start: tuple[int, ...], rows: int, **counts: int) -> PlannedLaunch:
        offsets, scalars = [], []
        for argument in interface.arguments:
            if argument.is_pointer:
                view = _view_of(argument, inputs, outputs)
                strides, axes = strides_of(view), interface.followed_axes(argument)
                skipped = sum(at * strides[axes[axis]] for axis, at in enumerate(start) if axis in axes)
                offsets.append(skipped * view.element.size)
            elif argument.kind == "scalar":
                offsets.append(0)
            else:
                scalars.append(_scalar(argument, inputs, outputs, counts | {"rows": rows}))
        return PlannedLaunch(rows, interface.geometry(rows), tuple(offsets), tuple(scalars))

    if interface.summed is not None:
        rows, slices = count_rows(interface, inputs, outputs), _workspace(interface, outputs).shape[-1]
        starts = range(0, rows, max_rows)
        return [launch((), rows=min(max_rows, rows - at), first_row=at, slices=slices) for at in starts]
    max_rows = round_up(max_rows, interface.row_multiple)
    return [launch(start, rows=rows, first_block=0) for start, rows in _split(shape[:-1], max_rows)]


def join_launches(
    parts: Sequence[Interface], launches: Sequence[Sequence[PlannedLaunch]]
) -> list[PlannedLaunch]:
    """Returns a joint kernel's launches, given each part's own. A part that has run out gets no rows."""
    joined = []
    for number in range(max(map(len, launches))):
        values: list[tuple[int, int]] = []
        rows = blocks = 0
        for part, own in zip(parts, launches):
            launch = own[min(number, len(own) - 1)]
            counts = {"rows": launch.rows if number < len(own) else 0, "first_block": blocks}
            given = zip(part.arguments, (*launch.offsets, *launch.scalars))
            values += [(argument.rank, counts.get(argument.kind, value)) for argument, value in given]
            rows, blocks = rows + counts["rows"], blocks + part.grid(counts["rows"])[0]
        ordered = tuple(value for _, value in sorted(values, key=operator.itemgetter(0)))
        supplied = sum(len(own[0].offsets) for own in launches)
        geometry = parts[0].geometry(0)._replace(grid=(blocks, 1, 1))
        joined.append(PlannedLaunch(rows, geometry, ordered[:supplied], ordered[supplied:]))
    return joined


def count_rows(interface: Interface, inputs: Sequence[View], outputs: Sequence[View]) -> int:
    """Returns the rows that a kernel's launches cover: x's, or its workspace's if it sums over rows."""
    shape = inputs[interface.x].shape
    if interface.summed is None:
        return math.prod(shape[:-1])
    return math.prod(_workspace(interface, outputs).shape) // shape[-1]


def _workspace(interface: Interface, outputs: Sequence[View]) -> View:
    return next(view for view, type_ in zip(outputs, interface.outputs) if type_.layout == PARTIAL_SUMS)


def strides_of(view: View) -> tuple[int, ...]:
    """Returns the view's strides, with 0 for an axis of one element, so that it broadcasts."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides))


def _split(sizes: tuple[int, ...], max_rows: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Cuts the leading axes into parts, and yields each part's first index and its number of rows.

    A part is cut along one axis and has all of each later one, so a kernel can count its indices from 0.
    """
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


def plan_items(
    interface: TileInterface, inputs: Sequence[View], outputs: Sequence[View], most: Callable[[int], int]
) -> list[PlannedLaunch]:
    """Returns a tile kernel's launches. `most` maps the number of items to the most in one launch."""
    views = interface.program.by_role(inputs) | dict(zip(interface.program.results, outputs))
    slices = views["workspace"].shape[-1] if interface.is_split else 1
    items = interface.items({role: view.shape for role, view in views.items()}, slices)
    if items > MAX_ROWS:
        raise NormError(f"@{interface.name} would need {items} workgroups, but the limit is {MAX_ROWS}")
    offsets, step = (0,) * len(interface.pointers(inputs, outputs)), most(items)

    def launch(first: int) -> PlannedLaunch:
        counts = {"rows": min(step, items - first), "first_row": first, "slices": slices}
        scalars = (_scalar(each, inputs, outputs, counts) for each in interface.arguments[len(offsets) :])
        return PlannedLaunch(counts["rows"], interface.geometry(counts["rows"]), offsets, tuple(scalars))

    return list(map(launch, range(0, items, step)))


def _view_of(argument: Argument, inputs: Sequence[View], outputs: Sequence[View]) -> View:
    return (outputs if argument.kind.startswith("output") else inputs)[argument.index or 0]


def _scalar(
    argument: Argument, inputs: Sequence[View], outputs: Sequence[View], counts: Mapping[str, int]
) -> int:
    """Returns the value of an argument that is a count, a size or a stride."""
    if argument.axis is None:
        return counts[argument.kind]
    view = _view_of(argument, inputs, outputs)
    return (view.shape if argument.kind == "size" else strides_of(view))[argument.axis]
