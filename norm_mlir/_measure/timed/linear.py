"""The operands of linear layers on the device, the check of their results, and the BLAS library as a peer."""

from functools import partial
from typing import Any

import numpy as np
import torch

from norm_mlir._measure.checking import first_fault
from norm_mlir._measure.linear_cases import LinearCase
from norm_mlir._measure.timed.operands import PEER_ERROR, Binder, Tensors, as_sequence, to_numpy
from norm_mlir.dialect.reference.interval import Array
from norm_mlir.torch._execution.arrays import DTYPES

_SAMPLE_COLUMNS = 64


def linear_operands(case: LinearCase, device: torch.device) -> list[torch.Tensor]:
    def made(position: int) -> torch.Tensor:
        element, values = (
            case.program.inputs[position].element,
            torch.randn(case.shapes[position], device=device),
        )
        if element.size == 1:  # Codes fill their range.
            return (values * 20).to(DTYPES[element])
        return (values * case.shape[-1] ** -0.5 if position in case.program.weights else values).to(
            DTYPES[element]
        )

    return list(map(made, range(len(case.shapes))))


class LinearSample:
    """Checks the results. In the suite, it takes a few evenly spaced rows of the weight."""

    def __init__(self, case: LinearCase, operands: Tensors) -> None:
        self._case = case
        self._columns = slice(None)
        if case.suite == "linear":
            self._columns = slice(None, None, len(operands[1]) // _SAMPLE_COLUMNS | 1)
            operands = [operands[0], operands[1][self._columns]]
        self._arguments = list(map(to_numpy, operands))

    def _results(self, returned: Any) -> list[Array]:
        return [to_numpy(result[..., self._columns]) for result in as_sequence(returned)]

    def fault(self, returned: Any) -> str:
        return first_fault(self._case.reference, self._arguments, self._results(returned))

    def peer_fault(self, returned: Any) -> str:
        found, expected = self._results(returned)[0], self._case.reference(self._arguments)[0].value
        error = np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected)
        return "" if error <= PEER_ERROR else f"result 0 is wrong by {error:.0%}"


def blas(case: LinearCase) -> Binder | None:
    return (
        (lambda operands: partial(torch.nn.functional.linear, *operands)) if case.suite == "linear" else None
    )
