"""A compiled function: a list of kernel launches, and the checks on what callers pass to it."""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import F32, SCALAR, Tensor
from norm_mlir.runtime.arrays import HOST, NUMPY, Arrays, Place, View, library_of
from norm_mlir.runtime.kernel import Kernel
from norm_mlir.runtime.machine import Machine
from norm_mlir.runtime.overlap import are_same_elements, check_result
from norm_mlir.runtime.shapes import Sizes
from norm_mlir.runtime.staging import Staging

_REMEMBERED_SHAPES = 1024


class KernelCall(NamedTuple):
    """One step of a `CallGraph`: a kernel, and the numbers of the values that it takes."""

    kernel: Kernel
    operands: tuple[int, ...]


@dataclass(frozen=True)
class CallGraph:
    """The kernels that a function calls. Values are numbered: its arguments, then each step's results."""

    arguments: tuple[Tensor, ...]
    steps: tuple[KernelCall, ...]
    returned: tuple[int, ...]
    names: tuple[str, ...]
    """What errors call each value."""

    @functools.cached_property
    def types(self) -> list[Tensor]:
        return [*self.arguments, *(output for step in self.steps for output in step.kernel.outputs)]

    @functools.cached_property
    def writes_in_place(self) -> bool:
        """Whether kernels may write straight to `out`, which needs later steps to read only workspaces."""
        return self.writer == len(self.steps) - 1 or all(step.kernel.adds_slices for step in self.steps[1:])

    @functools.cached_property
    def writer(self) -> int:
        """The first step whose results are returned. A GroupNorm's statistics come before it."""
        ends = itertools.accumulate(len(step.kernel.outputs) for step in self.steps)
        first = min(self.returned, default=0) - len(self.arguments)
        return next((number for number, end in enumerate(ends) if first < end), 0)

    def shapes(self, arguments: Iterable[Sizes], workspaces: bool = True) -> list[Sizes]:
        """Checks the arguments' shapes against each other, and returns the stored shape of every value.

        Without `workspaces` it gives each of those one slice and compiles nothing, so sizes may be symbolic.
        """
        shapes = list(arguments)
        for kernel, operands in self.steps:
            kernel.check(inputs := [shapes[i] for i in operands], [self.names[i] for i in operands])
            shapes += kernel.result_shapes(inputs, kernel.slices(inputs) if workspaces else 1)
        return shapes

    def returned_shapes(self, arguments: Iterable[Sizes]) -> list[Sizes]:
        """Returns the results' shapes on any target. It checks nothing, so the sizes may be symbolic."""
        shapes = list(arguments)
        for kernel, operands in self.steps:
            shapes += kernel.result_shapes([shapes[value] for value in operands], slices=1)
        return [shapes[value] for value in self.returned]


class CompiledFunction:
    """Takes NumPy arrays or torch tensors, and returns the same kind: one result bare, several as a tuple.

    An argument of the type `f32` takes a number.
    `out` takes a tensor for each result, or None in the place of one to allocate. A tensor there may overlap
    the arguments in any way, but must not share memory with another result or between its own elements.
    A cache is updated in place if it is given there for its own result, and is copied otherwise.
    """

    def __init__(self, name: str, graph: CallGraph, machine: Machine) -> None:
        self.name = name
        self._graph, self._machine = graph, machine
        self._types = graph.types
        self._scalars = [position for position, type_ in enumerate(graph.arguments) if type_ == SCALAR]
        self._shapes_by_arguments: dict[tuple[Any, ...], list[Sizes]] = {}

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        graph = self._graph
        if len(arguments) != len(graph.arguments):
            raise NormError(f"@{self.name} takes {len(graph.arguments)} arguments, but got {len(arguments)}")
        scalars = {position: _bits(arguments[position], graph.names[position]) for position in self._scalars}
        if scalars:  # A tensor stands in for each, so that the rest decide the library and the device.
            tensor = next((each for i, each in enumerate(arguments) if i not in scalars), np.empty((), "f"))
            arguments = tuple(tensor if i in scalars else each for i, each in enumerate(arguments))
        arrays = library_of(arguments[0], graph.names[0]) if arguments else NUMPY
        place = arrays.place(arguments, graph.names)
        views = list(map(arrays.view, arguments, graph.names))
        for position, bits in scalars.items():
            views[position] = View(bits, (), (), F32)
        shapes = self._shapes(views)
        outs = self._check_out(out, arrays, arguments, shapes)
        if place.memory == self._machine.memory:
            results = self._run_in_place(arrays, place, list(arguments), views, shapes, outs)
        elif arrays is NUMPY:
            results = self._run_staged(arguments, views, shapes)
        else:
            if place == HOST:
                _ = self._machine.driver  # That there is no such GPU at all is the better message.
            raise NormError(
                f"{graph.names[0]} is on {place}, but @{self.name} is compiled for {self._machine}"
            )
        for position, wanted in enumerate(outs):
            if wanted is not None and wanted is not results[position]:
                arrays.copy(results[position], wanted)
                results[position] = wanted
        return results[0] if len(results) == 1 else tuple(results)

    def _shapes(self, views: Sequence[View]) -> list[Sizes]:
        """Checks the arguments, and returns the shape of every value."""
        key = tuple((view.shape, view.element) for view in views)
        if (shapes := self._shapes_by_arguments.get(key)) is None:
            for view, declared, name in zip(views, self._types, self._graph.names):
                _check_type(view, declared, name)
            if len(self._shapes_by_arguments) >= _REMEMBERED_SHAPES:
                self._shapes_by_arguments.clear()
            shapes = self._shapes_by_arguments[key] = self._graph.shapes(view.shape for view in views)
        return shapes

    def _check_out(
        self, out: Any, arrays: Arrays, arguments: Sequence[Any], shapes: Sequence[Sizes]
    ) -> list[Any]:
        if out is None:
            return [None] * len(self._graph.returned)
        outs, returned = list(out) if isinstance(out, tuple | list) else [out], self._graph.returned
        if len(outs) != len(returned):
            raise NormError(
                f"out must have a tensor or None for each of {len(returned)} results, but has {len(outs)}"
            )
        taken: dict[str, View] = {}
        for position, (array, value) in enumerate(zip(outs, returned)):
            if array is None:
                continue
            name = f"out[{position}]"
            arrays.place([arguments[0], array], [self._graph.names[0], name])
            view = arrays.view(array, name)
            _check_type(view, Tensor(shapes[value], self._types[value].stored_element), name)
            check_result(name, view, taken)
            taken[name] = view
            arrays.will_write(array, name)
        return outs

    def _run_in_place(
        self,
        arrays: Arrays,
        place: Place,
        values: list[Any],
        views: list[View],
        shapes: Sequence[Sizes],
        outs: Sequence[Any],
    ) -> list[Any]:
        def fresh(value: int) -> Any:
            type_ = self._types[value]
            return arrays.empty(shapes[value], type_.stored_element, place, type_.layout)

        def copy_of(value: int) -> Any:
            arrays.copy(values[value], copy := fresh(value))
            return copy

        returned, count = self._graph.returned, len(values)
        passed_through = {
            position: copy_of(value) for position, value in enumerate(returned) if value < count
        }
        for value in range(count):
            if views[value].needs_copy and value not in self._scalars:
                values[value] = copy_of(value)
                views[value] = arrays.view(values[value], "")
        wanted = dict(zip(returned, outs)) if self._graph.writes_in_place else {}
        for value in range(count, len(shapes)):
            array = wanted.get(value)
            if array is None or not self._can_write(value, view := arrays.view(array, ""), views):
                view = arrays.view(array := fresh(value), "")
            values.append(array)
            views.append(view)

        def fill(cache: int, source: int) -> None:
            if views[cache].address != views[source].address:
                arrays.copy(values[source], values[cache])

        self._launch(views, place, fill)
        # A value that is returned twice gets two arrays, of which the last was written.
        return [
            passed_through[position]
            if value < count
            else (copy_of(value) if value in returned[position + 1 :] else values[value])
            for position, value in enumerate(returned)
        ]

    def _can_write(self, value: int, view: View, views: Sequence[View]) -> bool:
        """Returns whether a kernel can store `value` straight into `view`, and not through a copy."""
        *earlier, (kernel, operands) = self._graph.steps[: self._graph.writer + 1]
        first = len(self._graph.arguments) + sum(len(step.kernel.outputs) for step in earlier)
        if (position := value - first) >= len(kernel.outputs):
            return not view.needs_copy  # The first launch has read all the arguments by then.
        if position in kernel.caches and not are_same_elements(
            views[operands[kernel.caches[position]]], view
        ):
            return False  # Filling it with the old cache could overwrite an argument.
        return kernel.can_write(position, view) and not any(
            kernel.would_overwrite(i, views[operands[i]], position, view) for i in kernel.used
        )

    def _run_staged(self, arguments: Sequence[Any], views: list[View], shapes: Sequence[Sizes]) -> list[Any]:
        with Staging(self._machine.driver) as staging:
            inputs = zip(arguments, views, self._types)
            views = [view if type_ == SCALAR else staging.upload(a, type_) for a, view, type_ in inputs]
            views += map(staging.empty, shapes[len(views) :], self._types[len(views) :])
            self._launch(
                views, staging.place, lambda cache, source: staging.copy(views[source], views[cache])
            )
            return [staging.download(views[value], self._types[value]) for value in self._graph.returned]

    def _launch(self, views: Sequence[View], place: Place, fill: Callable[[int, int], None]) -> None:
        """Runs the steps. `fill(cache, source)` gives a result that is written at slots its old elements."""
        first = len(self._graph.arguments)
        for step in self._graph.steps:
            for output, position in step.kernel.caches.items():
                fill(first + output, step.operands[position])
            end = first + len(step.kernel.outputs)
            step.kernel.run([views[value] for value in step.operands], views[first:end], place)
            first = end

    def __repr__(self) -> str:
        return f"<norm_mlir function @{self.name} for {self._machine}>"


def graph_of(function: CompiledFunction) -> CallGraph:
    """Returns a function's graph, which is kept out of the public API of `CompiledFunction`."""
    return function._graph


def _bits(number: Any, name: str) -> int:
    """Returns the bits of an f32 argument, which take the place of an address."""
    value = number.item() if getattr(number, "shape", None) == () else number
    if not isinstance(value, numbers.Real) or float(np.finfo(np.float32).max) < abs(float(value)) < math.inf:
        raise NormError(f"{name} must be a number within f32's range, but is {number!r}")
    return int(np.float32(float(value)).view(np.uint32))


def _check_type(view: View, declared: Tensor, name: str) -> None:
    fits = len(view.shape) == len(declared.shape) and all(
        size in (None, found) for size, found in zip(declared.shape, view.shape)
    )
    if not fits or view.element is not declared.element:
        raise NormError(f"{name} must be {declared}, but is {Tensor(view.shape, view.element)}")
