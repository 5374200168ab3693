"""Runs a kernel, given as IR, on the device of its tensors, and remembers the call so as to repeat it."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from threading import get_ident
from typing import Any

import torch

from norm_mlir._program import compile
from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.environment import tuning_file
from norm_mlir.passes.schedule.tuning_file import as_tuning
from norm_mlir.runtime.function import CompiledFunction, graph_of
from norm_mlir.runtime.machine import target_of
from norm_mlir.torch._execution.arrays import DTYPES, TORCH, new_result
from norm_mlir.torch._execution.description import Signature, signature
from norm_mlir.torch._execution.replay import Outs, Replay, ReplayChain, replay_of

Tensors = Sequence[torch.Tensor]

_REMEMBERED_CALLS = 4096
_replays: dict[Hashable, Replay | ReplayChain] = {}

# Dynamo's guards compare types, layouts and dispatch keys in a tenth of the time that building a key takes.
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards
_RECENT_CALLS = 4
_recent: dict[Hashable, tuple[tuple[Callable[..., bool], Replay | ReplayChain], ...]] = {}


def orders_of(declared: Signature, order: Sequence[int]) -> list[Sequence[int]]:
    """Returns each result's axes, from the outermost in memory.

    `order` is empty, or lists them once for all results of the first one's rank, or for each result in turn.
    """
    plain = [range(len(result.shape)) for result in declared.results]
    if len(order) == sum(map(len, plain)):
        remaining = iter(order)
        orders = [list(itertools.islice(remaining, len(axes))) for axes in plain]
    else:
        orders = [list(order if order and len(axes) == len(plain[0]) else axes) for axes in plain]
    if any(sorted(own) != list(axes) for own, axes in zip(orders, plain)):
        raise NormError(f"order must be empty or a permutation of {list(plain[0])}, but is {list(order)}")
    return list(orders)


def allocate(
    text: str, inputs: Tensors, order: Sequence[int] = (), in_place: bool = False
) -> list[torch.Tensor]:
    """Allocates the kernel's results in the `order` of `orders_of`. `in_place` takes each cache as it is."""
    declared = signature(text)
    if len(inputs) != len(declared.inputs):
        raise NormError(f"@{declared.name} takes {len(declared.inputs)} inputs, but got {len(inputs)}")
    for position, (tensor, type_) in enumerate(zip(inputs, declared.inputs)):
        if tensor.ndim != len(type_.shape):
            raise NormError(f"inputs[{position}] must be {type_}, but has {tensor.ndim} axes")
    orders = orders_of(declared, order)
    shapes = graph_of(_function(text, "cpu", 0)).returned_shapes(tuple(tensor.shape) for tensor in inputs)
    return [
        inputs[declared.caches[position]]
        if in_place and position in declared.caches
        else new_result(shape, DTYPES[type_.stored_element], type_.layout, inputs[0].device, orders[position])
        for position, (shape, type_) in enumerate(zip(shapes, declared.results))
    ]


def launch_in_place(text: str, inputs: Tensors, order: Sequence[int]) -> Tensors:
    """Runs the kernel as `launch` does, but stores into its caches, and returns them among its results."""
    declared, label = signature(text), (text, *order)
    outs: list[Any] = [None] * len(declared.results)
    for position, cache in declared.caches.items():
        outs[position] = inputs[cache]
    return repeat(label, inputs, outs) or launch_and_remember(
        label, text, inputs, outs, allocate(text, inputs, order, in_place=True)
    )


def launch(text: str, inputs: Tensors, order: Sequence[int] = (), outs: Tensors | None = None) -> Tensors:
    """Runs the kernel from below the dispatcher, as the custom ops do."""
    label = (text, *order)
    return repeat(label, inputs, outs) or launch_and_remember(
        label, text, inputs, outs, outs or allocate(text, inputs, order)
    )


def repeat(
    label: Hashable, inputs: Tensors, outs: Outs, is_allowed: Callable[[Sequence[Any]], bool] = bool
) -> Tensors | None:
    """Repeats a remembered call with this label and these layouts. Returns None if there is none.

    `is_allowed` is asked about the tensors, unless it has lately passed such ones with PyTorch's dispatcher
    in the same state.
    """
    try:
        if not outs:
            caller = label, get_ident(), torch.is_grad_enabled()
            for fits, recent in _recent.get(caller, ()):
                if fits(*inputs) and (results := recent(inputs, None)):
                    return results
        if not is_allowed((*inputs, *outs) if outs else inputs):
            return None
        replay = _replays.get(_key(label, inputs, outs))
        results = replay(inputs, outs) if replay else None
    except (RuntimeError, TypeError):  # No strides or storage, an unhashable option, or too many inputs.
        return None
    if replay and results and not outs:
        guards = _TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        _recent[caller] = ((guards.check, replay), *_recent.get(caller, ())[: _RECENT_CALLS - 1])
    return results


def launch_and_remember(label: Hashable, text: str, inputs: Tensors, outs: Outs, results: Tensors) -> Tensors:
    """Runs the kernel `text` through the runtime's checks, and keeps a replay for `repeat`.

    `label` and the layouts of `inputs` and `outs` must determine `text` and the layouts of `results`.
    """
    place = TORCH.place(inputs, [f"inputs[{position}]" for position in range(len(inputs))])
    function = _function(text, place.memory, place.device)
    function(*inputs, out=results)
    if replay := replay_of(graph_of(function), inputs, results, place):
        if len(_replays) >= _REMEMBERED_CALLS:
            _replays.clear()
            _recent.clear()
        _replays[_key(label, inputs, outs)] = replay
    return results


def _key(label: Hashable, inputs: Tensors, outs: Outs) -> Hashable:
    tensors = (*inputs, *outs) if outs else inputs
    layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors]
    return label, get_ident(), len(inputs), *layouts


@functools.lru_cache(maxsize=1024)
def _function(text: str, vendor: str, device: int) -> CompiledFunction:
    target = "cpu" if vendor == "cpu" else target_of(vendor, device)
    return compile(text, target, tuning=_read_once(tuning_file()))[signature(text).name]


_read_once = functools.cache(as_tuning)
