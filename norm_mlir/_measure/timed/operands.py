"""Makes random arguments on the device, and checks results on a sample of their rows or columns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from norm_mlir._measure.cases import Case
from norm_mlir._measure.checking import check
from norm_mlir._measure.timed.timing import Call
from norm_mlir._measure.variants import POSITIONS, Variant, key_heads
from norm_mlir.dialect.reference.interval import Array
from norm_mlir.dialect.reference.tolerance import unpack
from norm_mlir.dialect.types import I1, I64, INTEGERS, SCALAR, TILINGS, Element
from norm_mlir.torch._execution.arrays import DTYPES, ELEMENT_OF

Tensors = Sequence[torch.Tensor]
Binder = Callable[[Tensors], Call]
"""Makes the call for one set of arguments. The call leaves those unchanged, and returns our results."""

_SAMPLE_ELEMENTS, _SAMPLE_ROWS = 1 << 16, 16
_SUM_ELEMENTS = 1 << 19
PEER_ERROR = 0.12
"""The relative error allowed to a peer. vLLM's fnuz codes alone are 7% off, as it scales them to 224."""
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def random_operands(case: Case, device: torch.device) -> list[torch.Tensor]:
    tensors = []
    for type_, shape in zip(case.types, case.shapes):
        # An f32 argument is passed by value, so reading it must not wait for the GPU.
        tensor = torch.empty(shape, dtype=DTYPES[type_.element], device="cpu" if type_ == SCALAR else device)
        if type_.element in INTEGERS:
            tensor.random_(*{I1: (0, 2), I64: (1, POSITIONS)}.get(type_.element, (1, 8)))
        elif all(size == 1 for size in type_.shape):  # Most likely a static scale.
            tensor.uniform_(0.02, 0.04)
        else:
            tensor.normal_(0.5, 2)  # With mean 0 and variance 1, a kernel that skipped the norm would pass.
        tensors.append(tensor)
    if case.variant and case.variant.rope and not case.variant.stores:
        _make_rope_stable(*(tensors[case.variant.roles.index(role)] for role in ("weight", "table")))
    if case.variant and case.variant.backward:
        _fill_statistics(case.variant, dict(zip(case.variant.roles, tensors)))
    return tensors


def _make_rope_stable(weight: torch.Tensor, table: torch.Tensor) -> None:
    """Sets the weight and the table so that repeated calls in place keep every column's magnitude.

    Otherwise some columns shrink to subnormals, which take a CPU ten times as long.
    """
    keys = key_heads(len(weight))  # Models have one weight for Q's heads and one for K's.
    queries, key = (torch.where(row < 0, -size, size) for row, size in ((weight[0], 1.5), (weight[-1], 0.75)))
    weight[:-keys], weight[-keys:] = queries, key
    angles = table.chunk(2, -1)[0].float()
    table.copy_(torch.cat([angles.cos(), angles.sin()], -1))


def _fill_statistics(variant: Variant, given: dict[str, torch.Tensor]) -> None:
    """Sets mean and rstd to what the forward pass would save, since a peer may recompute them."""
    x = given["x"].float()
    if variant.centred:
        x = x - given["mean"].copy_(x.mean(-1, keepdim=True))
    given["rstd"].copy_((x.square().mean(-1, keepdim=True) + variant.eps).rsqrt())
    given["dy"].add_(given["x"])  # Or dx's term along x would be too small for its absence to show.


def packed_qkv(x: torch.Tensor) -> torch.Tensor:
    """Returns a new tensor that holds the Q and K heads `x`, with V's heads behind them."""
    heads = x.shape[1]
    return torch.cat([x, x[:, : key_heads(heads)]], 1)


@dataclass(frozen=True)
class Stored:
    """A result whose rows lie in a paged cache. They are gathered only to be checked."""

    cache: torch.Tensor
    slots: torch.Tensor


def as_sequence(returned: Any) -> Tensors:
    results = returned if isinstance(returned, tuple | list) else [returned]
    return [each.cache.flatten(0, 1)[each.slots] if isinstance(each, Stored) else each for each in results]


def to_numpy(tensor: torch.Tensor) -> Array:
    array: Array = tensor.view(_BITS[tensor.itemsize]).cpu().numpy().copy()
    return array.view(ELEMENT_OF[tensor.dtype].dtype)


class _Subset:
    """The operands at a few evenly spaced indices of one axis, or whole if `axis` is None."""

    def __init__(self, case: Case, operands: Tensors, axis: int | None, elements: int, most: int) -> None:
        self._axis, self._types = axis, case.reference.results
        if axis is not None:
            self._size = case.shape[axis]
            count = min(max(elements * self._size // math.prod(case.shape), 2), most, self._size)
            self._picks = torch.from_numpy(np.linspace(0, self._size - 1, count).astype(np.int64))
        self.arguments = [
            self._to_numpy(tensor, type_.element, i not in case.reference.tables)
            for i, (tensor, type_) in enumerate(zip(operands, case.types))
        ]

    def _to_numpy(self, tensor: torch.Tensor, element: Element, has_rows: bool = True) -> Array:
        bits, axis = tensor.view(_BITS[tensor.itemsize]), self._axis
        if has_rows and axis is not None and -axis <= bits.ndim and bits.shape[axis] == self._size:
            bits = bits.index_select(axis, self._picks.to(bits.device))
        if tensor.itemsize > 1:  # A peer may keep its statistics in another type than ours.
            element = ELEMENT_OF[tensor.dtype]
        return to_numpy(bits).view(element.dtype)

    def results(self, returned: Any) -> list[Array]:
        pairs = zip(as_sequence(returned), self._types, strict=True)
        return [self._to_numpy(tensor, type_.stored_element) for tensor, type_ in pairs]


class Sample:
    """Checks results on a few rows, or for a sum over rows a few columns, to keep the reference quick."""

    def __init__(self, case: Case, operands: Tensors) -> None:
        self._case, self._reference, shape = case, case.reference, case.shape
        axis = max(range(-len(shape), -case.reference.joint_axes), key=shape.__getitem__, default=None)
        if any(result.layout in TILINGS for result in case.reference.results):
            axis = None
        by_row = [position for position in range(len(case.reference.results)) if position not in case.sums]
        self._subsets = {_Subset(case, operands, axis, _SAMPLE_ELEMENTS, _SAMPLE_ROWS): by_row}
        """The positions of the results that each subset can check."""
        if case.sums:
            columns = _Subset(case, operands, -1 if case.sums_by_column else None, _SUM_ELEMENTS, shape[-1])
            self._subsets[columns] = list(case.sums)

    def fault(self, returned: Any) -> str:
        """Returns how our results exceed our own tolerance, or an empty string if they are right."""
        for subset, positions in self._subsets.items():
            verdicts = check(self._reference, subset.arguments, subset.results(returned))
            for position in positions:
                if not verdicts[position].passed:
                    return f"result {position} is wrong: {verdicts[position]}"
        return ""

    def peer_fault(self, returned: Any) -> str:
        """Does the same for a peer's results, with a loose tolerance because peers round differently."""
        if (match := self._case.match) and not self._case.sums and not match.variant.stores:
            returned = [as_sequence(returned)[i].reshape(*self._case.shape[:-1], -1) for i in match.order]
        for subset, positions in self._subsets.items():
            results, estimates = subset.results(returned), self._reference(subset.arguments)
            for position in positions:
                stored, expected = results[position], estimates[position].value
                found = unpack(stored, self._reference.results[position], len(stored)).astype(np.float64)
                error = np.linalg.norm(found.reshape(expected.shape) - expected)
                size = np.linalg.norm(expected)
                if not error <= PEER_ERROR * size:
                    return f"result {position} is wrong by {error / size if size else math.inf:.0%}"
        return ""
