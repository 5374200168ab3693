"""The records in which the matcher returns its findings: the ops to build, and what they replace."""

from collections.abc import Mapping
from dataclasses import dataclass

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.building import Composite, OpKind
from norm_mlir.dialect.ops import Normalization, NormOp
from norm_mlir.dialect.types import Element, Shape, Tensor
from norm_mlir.passes.raising.graph import Node

Order = tuple[int, ...]
"""The kernel's axis for each axis of one of the model's tensors. Empty if that is not transposed."""


@dataclass(frozen=True, eq=False)
class Result:
    type: Tensor
    replaces: tuple[ir.Value, ...]
    """The model's values that hold the same elements in the same order. Their shapes may differ."""
    used: bool
    """Whether anything outside the site reads it."""
    order: Order = ()


@dataclass(frozen=True)
class Operand:
    source: ir.Value | Result | float
    """A value of the model, the result of an earlier step of the site, or a number to fill it with."""
    type: Tensor
    """The type that the op takes. A source of another shape is reshaped, and a narrower one widened."""
    order: Order = ()


@dataclass(frozen=True, eq=False)
class Step:
    """One op to build, with the model's ops that it replaces."""

    op: OpKind
    operands: tuple[Operand, ...]
    results: tuple[Result, ...]
    attributes: Mapping[str, float | str | Element]
    covers: tuple[ir.OpView, ...]
    """The ops whose work it does, in order. A cast or an add among them may be needed by others too."""
    anchor: ir.OpView
    """The op to insert in front of. There, every operand exists and nothing has used a result yet."""
    location: ir.Location
    nodes: frozenset[Node] = frozenset()

    def is_a(self, kind: type[NormOp] | tuple[type[NormOp], ...]) -> bool:
        op = self.op.like if isinstance(self.op, Composite) else self.op
        return isinstance(op, type) and issubclass(op, kind)


@dataclass(frozen=True)
class Site:
    """A norm with its add and its quantisers. Two norms fed by one add hold the same step for it."""

    steps: tuple[Step, ...]
    gradient_differs: str | None = None
    """Why the model's gradient is not that of the norm op for every input, if it is not."""

    @property
    def norm(self) -> Step:
        return next(step for step in self.steps if step.is_a(Normalization))


@dataclass(frozen=True)
class Fusion:
    """The ops of one kernel: sites, or a row op with no norm, and their elementwise neighbours."""

    steps: tuple[Step, ...]
    """The ops in the model's order. They read another fusion's result through the value it replaces."""
    stored: tuple[Result, ...]
    parts: tuple[Step, ...]
    """The norms, adds and quantisers as they were found, each of which can also run alone."""
    rows: Shape


@dataclass(frozen=True)
class NearMiss:
    """An op in code that resembles a norm or a quantiser but was not raised, and the reason."""

    op: ir.OpView
    message: str


@dataclass(frozen=True)
class Findings:
    sites: tuple[Site, ...]
    fusions: tuple[Fusion, ...]
    near_misses: tuple[NearMiss, ...]
