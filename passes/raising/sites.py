"""What the matcher finds, as plain records."""

from collections.abc import Mapping
from dataclasses import dataclass

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.ops import Normalization, NormOp
from norm_mlir.dialect.types import Element, Tensor


@dataclass(frozen=True, eq=False)
class Result:
    type: Tensor
    replaces: tuple[ir.Value, ...]
    """The model's values that hold the same elements in the same order. Their shapes may differ."""
    used: bool
    """Whether anything outside the site reads it."""


@dataclass(frozen=True)
class Operand:
    source: ir.Value | Result | float
    """A value of the model, the result of an earlier step of the site, or a number to fill it with."""
    type: Tensor
    """What the op takes. A value of another shape must be reshaped, and a narrower one widened."""


@dataclass(frozen=True, eq=False)
class Step:
    """One norm op to be built."""

    op: type[NormOp]
    operands: tuple[Operand, ...]
    results: tuple[Result, ...]
    attributes: Mapping[str, float | Element]
    covers: tuple[ir.OpView, ...]
    """The ops whose work it does, in order. A cast or an add among them may be needed by others too."""
    anchor: ir.OpView
    """Where it goes: in front of this op every operand exists, and nothing has used a result."""
    location: ir.Location


@dataclass(frozen=True)
class Site:
    """A norm and what fuses with it, in order. Two norms fed by one add hold the same step for it."""

    steps: tuple[Step, ...]

    @property
    def norm(self) -> Step:
        return next(step for step in self.steps if issubclass(step.op, Normalization))


@dataclass(frozen=True)
class NearMiss:
    """Something much like a norm or its quantisation, which is left as it is."""

    op: ir.OpView
    message: str


@dataclass(frozen=True)
class Findings:
    sites: tuple[Site, ...]
    near_misses: tuple[NearMiss, ...]
