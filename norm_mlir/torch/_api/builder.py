"""Writes a kernel on rows of one shape, op by op."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from norm_mlir.dialect import ops
from norm_mlir.dialect.building import OpKind
from norm_mlir.dialect.types import F32, Element, Shape, Tensor
from norm_mlir.torch._execution.arrays import ELEMENT_OF
from norm_mlir.torch._execution.description import Op, describe

Input = tuple[str, Shape, torch.dtype]
"""A role and its type, in the plain values that Dynamo takes for constants. The first input is x."""


class Builder:
    """A value is its number."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.given: Mapping[str, int] = {role: value for value, (role, _, _) in enumerate(inputs)}
        self.types = [Tensor(shape, ELEMENT_OF[dtype]) for _, shape, dtype in inputs]
        self.rows = self.types[0].shape
        self._body: list[Op] = []

    def append(
        self,
        kind: OpKind,
        operands: Sequence[int | None],
        results: Sequence[Tensor],
        **attributes: Any,
    ) -> list[int]:
        self._body.append(Op(kind, [value for value in operands if value is not None], results, attributes))
        self.types += results
        return list(range(len(self.types) - len(results), len(self.types)))

    def apply(self, kind: OpKind, *operands: int, element: Element = F32, **attributes: Any) -> int:
        """An op whose one result has x's shape."""
        return self.append(kind, operands, [Tensor(self.rows, element)], **attributes)[0]

    def spread(self, value: int) -> int:
        type_ = self.types[value]
        return value if type_.shape == self.rows else self.apply(ops.Broadcast, value, element=type_.element)

    def converted(self, value: int, element: Element = F32) -> int:
        """`value` in x's shape, widened or rounded to `element`."""
        value = self.spread(value)
        if self.types[value].element is element:
            return value
        if element is F32:
            return self.apply("arith.extf", value)
        return self.apply("arith.truncf", self.converted(value), element=element)

    def ones(self) -> int:
        return self.apply("arith.constant", value=1.0)

    def silu(self, value: int) -> int:
        value = self.converted(value)
        exponential = self.apply("math.exp", self.apply("arith.negf", value))
        return self.apply("arith.divf", value, self.apply("arith.addf", exponential, self.ones()))

    def text(self, returned: Sequence[int]) -> str:
        return describe(self.types[: len(self.given)], self._body, returned)
