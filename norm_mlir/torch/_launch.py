"""Runs a described kernel on the device of its tensors."""

import functools
from collections.abc import Hashable, Sequence
from threading import get_ident

import torch

from norm_mlir._program import compile
from norm_mlir.dialect.errors import NormError
from norm_mlir.runtime.devices import target_of
from norm_mlir.runtime.function import Function
from norm_mlir.torch._arrays import DTYPES, TORCH
from norm_mlir.torch._description import signature
from norm_mlir.torch._replay import Replay, replay_of

Tensors = Sequence[torch.Tensor]

_REMEMBERED_CALLS = 4096
_replays: dict[Hashable, Replay] = {}


def allocate(text: str, inputs: Tensors, order: Sequence[int] = ()) -> list[torch.Tensor]:
    """The kernel's results, unwritten. `order` lists their axes from the outermost in memory."""
    declared = signature(text)
    if len(inputs) != len(declared.inputs):
        raise NormError(f"@{declared.name} takes {len(declared.inputs)} inputs, but got {len(inputs)}")
    x, axes = inputs[0], list(range(len(declared.inputs[0].shape)))
    if x.ndim != len(axes):
        raise NormError(f"inputs[0] must be {declared.inputs[0]}, but has {x.ndim} axes")
    if order and sorted(order) != axes:
        raise NormError(f"order must be empty or a permutation of {axes}, but is {list(order)}")
    return [
        torch.empty_permuted(
            [found if size is None else size for size, found in zip(result.shape, x.shape)],
            list(order or axes),
            dtype=DTYPES[result.element],
            device=x.device,
        )
        for result in declared.results
    ]


def launch(text: str, inputs: Tensors, order: Sequence[int] = (), outs: Tensors | None = None) -> Tensors:
    label = (text, *order)
    return repeat(label, inputs, outs) or launch_and_remember(label, text, inputs, order, outs)


def repeat(label: Hashable, inputs: Tensors, outs: Tensors | None) -> Tensors | None:
    """The results, if a call with this label and these layouts has been remembered."""
    try:
        replay = _replays.get(_key(label, inputs, outs))
        return replay(inputs, outs) if replay else None
    except (RuntimeError, TypeError):  # A tensor with no strides or storage, or an unhashable option.
        return None


def launch_and_remember(
    label: Hashable, text: str, inputs: Tensors, order: Sequence[int], outs: Tensors | None
) -> Tensors:
    """`label` and the tensors' layouts must together determine `text` and `order`."""
    results = allocate(text, inputs, order) if outs is None else outs
    place = TORCH.place(inputs, [f"inputs[{position}]" for position in range(len(inputs))])
    function = _function(text, place.vendor, place.device)
    function(*inputs, out=results)
    if replay := replay_of(function, inputs, results, place):
        if len(_replays) >= _REMEMBERED_CALLS:
            _replays.clear()
        _replays[_key(label, inputs, outs)] = replay
    return results


def _key(label: Hashable, inputs: Tensors, outs: Tensors | None) -> Hashable:
    tensors = (*inputs, *outs) if outs else inputs
    return label, get_ident(), len(inputs), *[(t.shape, t.stride(), t.dtype, t.device) for t in tensors]


@functools.lru_cache(maxsize=1024)
def _function(text: str, vendor: str, device: int) -> Function:
    return compile(text, "cpu" if vendor == "cpu" else target_of(vendor, device))[signature(text).name]
