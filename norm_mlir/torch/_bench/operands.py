"""Random arguments made on the device, and checks of results on a sample of their rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from norm_mlir._bench.cases import Case
from norm_mlir._bench.variants import POSITIONS, key_heads
from norm_mlir._checking import check
from norm_mlir.dialect.estimate import Array
from norm_mlir.dialect.storage import unpack
from norm_mlir.dialect.types import I1, I64, INTEGERS, SHUFFLED, Element
from norm_mlir.torch._arrays import DTYPES, ELEMENT_OF

Tensors = Sequence[torch.Tensor]

_SAMPLE_ELEMENTS, _SAMPLE_ROWS = 1 << 16, 16
_PEER_ERROR = 0.12
"""The relative error allowed to a peer. vLLM's fnuz codes alone are 7% off, as it scales them to 224."""
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def random_operands(case: Case, device: torch.device) -> list[torch.Tensor]:
    tensors = []
    for type_, shape in zip(case.types, case.shapes):
        tensor = torch.empty(shape, dtype=DTYPES[type_.element], device=device)
        if type_.element in INTEGERS:
            tensor.random_(*{I1: (0, 2), I64: (1, POSITIONS)}.get(type_.element, (1, 8)))
        elif all(size == 1 for size in type_.shape):  # Most likely a static scale.
            tensor.uniform_(0.02, 0.04)
        else:
            tensor.normal_(0.5, 2)  # With mean 0 and variance 1, a kernel that skipped the norm would pass.
        tensors.append(tensor)
    if case.variant and case.variant.rope:  # Models have one weight for Q's heads and one for K's.
        weight = tensors[case.variant.roles.index("weight")]
        keys = key_heads(len(weight))
        weight[:-keys], weight[-keys:] = weight[0].clone(), weight[-1].clone()
    return tensors


def packed_qkv(x: torch.Tensor) -> torch.Tensor:
    """A new tensor of the Q and K heads `x`, with V's behind them."""
    heads = x.shape[1]
    return torch.cat([x, x[:, : key_heads(heads)]], 1)


def _listed(returned: Any) -> Tensors:
    return returned if isinstance(returned, tuple | list) else [returned]


class Sample:
    """Rows from the first to the last, few enough that the float64 reference is quick."""

    def __init__(self, case: Case, operands: Tensors) -> None:
        self._case, self._reference, shape = case, case.reference, case.shape
        self._axis = max(range(-len(shape), -1), key=shape.__getitem__, default=None)
        if any(result.layout == SHUFFLED for result in case.reference.results):
            self._axis = None
        if self._axis is not None:
            self._size = shape[self._axis]
            count = min(max(_SAMPLE_ELEMENTS * self._size // math.prod(shape), 2), _SAMPLE_ROWS, self._size)
            self._picks = torch.from_numpy(np.linspace(0, self._size - 1, count).astype(np.int64))
        self._arguments = [
            self._to_numpy(tensor, type_.element, i not in case.reference.tables)
            for i, (tensor, type_) in enumerate(zip(operands, case.types))
        ]

    def _to_numpy(self, tensor: torch.Tensor, element: Element, has_rows: bool = True) -> Array:
        bits, axis = tensor.view(_BITS[tensor.itemsize]), self._axis
        if has_rows and axis is not None and -axis <= bits.ndim and bits.shape[axis] == self._size:
            bits = bits.index_select(axis, self._picks.to(bits.device))
        if tensor.itemsize > 1:  # A peer may keep its statistics in another type than ours.
            element = ELEMENT_OF[tensor.dtype]
        array: Array = bits.cpu().numpy().copy().view(element.dtype)
        return array

    def _results(self, returned: Any) -> list[Array]:
        tensors, types = _listed(returned), self._reference.results
        return [self._to_numpy(t, type_.stored_element) for t, type_ in zip(tensors, types, strict=True)]

    def fault(self, returned: Any) -> str:
        """How results break our own tolerance; empty if they do not."""
        verdicts = enumerate(check(self._reference, self._arguments, self._results(returned)))
        return next((f"result {i} is wrong: {verdict}" for i, verdict in verdicts if not verdict.passed), "")

    def gross_fault(self, returned: Any) -> str:
        """The same for a peer, which rounds in its own way, and has the results of the case's likeness."""
        if likeness := self._case.likeness:
            returned = [_listed(returned)[i].reshape(*self._case.shape[:-1], -1) for i in likeness.order]
        results = zip(self._results(returned), self._reference.results, self._reference(self._arguments))
        for position, (stored, type_, expected) in enumerate(results):
            found = unpack(stored, type_, len(stored)).astype(np.float64).reshape(expected.value.shape)
            error, size = np.linalg.norm(found - expected.value), np.linalg.norm(expected.value)
            if not error <= _PEER_ERROR * size:
                return f"result {position} is wrong by {error / size:.0%}"
        return ""
