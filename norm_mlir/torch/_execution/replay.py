"""Repeats a launch that the runtime has checked and planned, on other tensors laid out alike.

At decode sizes the host's time is most of a call's cost, so this path does nothing that can be done ahead.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import _C

from norm_mlir.dialect.types import F32, PARTIAL_SUMS, TILINGS
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.runtime.arrays import HOST, Place, View
from norm_mlir.runtime.executable import BoundLaunch, recorders
from norm_mlir.runtime.function import CallGraph, KernelCall
from norm_mlir.runtime.kernel import Kernel
from norm_mlir.runtime.overlap import are_same_elements, near_distances, share_memory
from norm_mlir.torch._execution.arrays import LARGE, TORCH, on_huge_pages

Outs = Sequence[torch.Tensor | None] | None
"""The tensors that a caller gives for the results."""

# What Inductor's own code allocates with. They skip the dispatcher, and use the current device.
_allocators: Any = _C._dynamo.guards


def _empty_on_huge_pages(*layout: Any) -> torch.Tensor:
    return on_huge_pages(_allocators._empty_strided_cpu(*layout))


class _Hazard(NamedTuple):
    """A result and another tensor that it might overlap, by their positions among the pointer arguments."""

    result: int
    other: int
    low: int
    high: int
    """The two can overlap only if the distance between their addresses lies between `low` and `high`."""
    is_harmful: Callable[[int], bool]
    """Whether the launch would go wrong at such a distance."""


def _hazards(kernel: Kernel, views: Sequence[View]) -> list[_Hazard]:
    """Pairs each result with each tensor before it. `views` are those behind the pointer arguments."""

    def hazard(result: int, other: int) -> _Hazard:
        @functools.lru_cache(maxsize=64)
        def is_harmful(distance: int) -> bool:
            moved = views[result]._replace(address=views[other].address + distance)
            if other < len(kernel.used):
                return kernel.would_overwrite(
                    kernel.used[other], views[other], result - len(kernel.used), moved
                )
            return share_memory(views[other], moved)

        return _Hazard(result, other, *near_distances(views[result], views[other]), is_harmful)

    return [
        hazard(result, other) for result in range(len(kernel.used), len(views)) for other in range(result)
    ]


class Replay:
    """Allocates a kernel's results and starts its bound launch. It is not for sharing between threads."""

    def __init__(
        self,
        launch: BoundLaunch,
        place: Place,
        pointers: Sequence[int],
        inputs: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
        zeroed: Sequence[int] = (),
        hazards: Sequence[_Hazard] = (),
        caches: Sequence[tuple[int, int]] = (),
    ) -> None:
        """`pointers` gives each pointer argument's position among the inputs followed by the results.

        `zeroed` lists the results that have padding, which the kernel does not write. `caches` pairs the
        positions of each cache and of its result, which must be one tensor.
        """
        self._zeroed, self._hazards, self._caches = zeroed, hazards, caches
        self._start, self._record = launch.start, launch.record
        self._gpu = None if place == HOST else place.device
        self._pointers = [(i, (*inputs, *results)[i].data_ptr() % MAX_ACCESS) for i in pointers]
        self._layouts = [(tuple(result.shape), result.stride(), result.dtype) for result in results]
        if place != HOST:
            self._allocate = _allocators._empty_strided_cuda
        elif any(result.nbytes >= LARGE for result in results):
            self._allocate = _empty_on_huge_pages
        else:
            self._allocate = _allocators._empty_strided_cpu

    def __call__(self, inputs: Sequence[torch.Tensor], outs: Outs) -> Sequence[torch.Tensor] | None:
        """Returns the results, or None if nothing was launched and the call must take the general path."""
        allocate = self._allocate
        if outs:
            results = [allocate(*layout) if out is None else out for out, layout in zip(outs, self._layouts)]
        else:
            results = list(starmap(allocate, self._layouts))
        for position in self._zeroed:
            if not outs or outs[position] is None:
                results[position].zero_()
        tensors, addresses = (*inputs, *results), []
        for position, residue in self._pointers:
            address = tensors[position].data_ptr()
            if address % MAX_ACCESS != residue or not address:
                return None
            addresses.append(address)
        if outs:
            for cache, result in self._caches:
                if tensors[cache].data_ptr() != tensors[result].data_ptr():
                    return None
            for result, other, low, high, is_harmful in self._hazards:
                if low < (distance := addresses[result] - addresses[other]) < high and is_harmful(distance):
                    return None  # The general path goes through a copy, or refuses the call.
        if (gpu := self._gpu) is None:
            self._start(addresses, 0)
        elif _C._cuda_getDevice() != gpu or self._start(addresses, _C._cuda_getCurrentRawStream(gpu)):
            return None  # The general path switches device and tries again, or reports the driver's error.
        if recorders:
            self._record(addresses)
        if outs:
            torch.autograd.graph.increment_version(results)
        return results


class ReplayChain:
    """Repeats a launch that leaves partial sums or statistics in memory, and then those that read them."""

    def __init__(self, steps: Sequence[tuple[Replay, Sequence[int]]], returned: Sequence[int]) -> None:
        """Each step has the numbers of its operands: the inputs come first, then each step's results."""
        self._steps, self._returned = steps, returned

    def __call__(self, inputs: Sequence[torch.Tensor], outs: Outs) -> Sequence[torch.Tensor] | None:
        if outs:  # If a later step declined, the general path could find an input already overwritten.
            return None
        values = list(inputs)
        for replay, operands in self._steps:
            if (results := replay([values[value] for value in operands], None)) is None:
                return None
            values += results
        return [values[value] for value in self._returned]


def replay_of(
    graph: CallGraph, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor], place: Place
) -> Replay | ReplayChain | None:
    """Returns a replay of a call that has just succeeded, if it made only its results and workspaces."""
    count = len(inputs)
    views = [TORCH.view(tensor, "") for tensor in inputs]
    if any(0 in view.shape or view.needs_copy for view in views) or not all(map(torch.numel, results)):
        return None
    made = range(count, len(graph.names))
    pooled = {step.operands[position] for step in graph.steps for position in step.kernel.pooled}
    wanted = [value for value in made if graph.types[value].layout != PARTIAL_SUMS and value not in pooled]
    if not graph.writes_in_place or sorted(graph.returned) != wanted:
        return None
    if len(graph.steps) == 1:
        outputs = [graph.returned.index(value) for value in made]
        return _replay_step(graph.steps[0], inputs, results, outputs, place)
    shapes, given = graph.shapes(view.shape for view in views), dict(zip(graph.returned, results))
    values = [
        given[v] if v in given else TORCH.empty(shapes[v], F32, place, graph.types[v].layout) for v in made
    ]
    values, steps = [*inputs, *values], []
    for step in graph.steps:
        operands, outputs = [values[value] for value in step.operands], list(range(len(step.kernel.outputs)))
        if step.kernel.finished and step.kernel.is_idle([TORCH.view(each, "") for each in operands], []):
            continue
        own = KernelCall(step.kernel, tuple(range(len(operands))))
        replay = _replay_step(own, operands, values[count : count + len(outputs)], outputs, place)
        if replay is None:
            return None
        steps.append((replay, step.operands))
        count += len(outputs)
    return ReplayChain(steps, graph.returned)


def _replay_step(
    step: KernelCall,
    inputs: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    outputs: Sequence[int],
    place: Place,
) -> Replay | None:
    """Returns a replay of one kernel. `outputs` gives the position of each of its results in `results`."""
    kernel, views = step.kernel, [TORCH.view(tensor, "") for tensor in (*inputs, *results)]
    written = [len(inputs) + output for output in outputs]
    if not all(kernel.can_write(position, views[value]) for position, value in enumerate(written)):
        return None
    zeroed = [output for output, type_ in zip(outputs, kernel.outputs) if type_.layout in TILINGS]
    pointers = [*(step.operands[position] for position in kernel.used), *written]
    operands, stored, passed = ([views[i] for i in each] for each in (step.operands, written, pointers))
    caches = [(step.operands[position], written[output]) for output, position in kernel.caches.items()]
    if not all(are_same_elements(views[cache], views[result]) for cache, result in caches):
        return None
    launch, *more = kernel.plan(operands, stored, passed, place.device).launches
    return (
        None
        if more
        else Replay(launch, place, pointers, inputs, results, zeroed, _hazards(kernel, passed), caches)
    )
