"""Reduces per-row arithmetic to one canonical form, however a model writes its rstd or its scale."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from norm_mlir.dialect.types import Shape
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import REACH, RESHAPES, Kind, Node, rounded
from norm_mlir.passes.raising.match import facts
from norm_mlir.passes.raising.match.tracing import Miss

_SUM = "it takes a sum, not a mean, over rows of dynamic length"
_DYNAMIC = "its rows have a dynamic length and are not one axis"
_CLAMPS = "it clamps its statistic instead of adding an epsilon"


def is_close(number: float, other: float) -> bool:
    """Returns whether two numbers are equal up to the rounding of a constant, such as 1/N, to f32."""
    return math.isclose(number, other, rel_tol=2.0**-22)


@dataclass(frozen=True)
class Statistic:
    """The value `scale * (clamp(r, floor, ceiling) + offset) ** power`, with r a row's mean or maximum."""

    reduction: Node
    shape: Shape
    """The shape of its distinct values, before any broadcast."""
    nodes: tuple[Node, ...]
    may_be_negative: bool
    """Whether r may be negative."""
    is_sum: bool = False
    """Whether r is the sum of a dynamic number of terms, which no constant turns into a mean."""
    scale: float = 1.0
    offset: float = 0.0
    power: float = 1.0
    floor: float = -math.inf
    floor_is_scaled: bool = False
    """Whether the model applies the floor after scaling r."""
    ceiling: float = math.inf
    at_zero: float | None = None
    """The value that the model substitutes where r is 0."""
    guards_nan: bool = False
    """Whether it substitutes that value where r is NaN too."""
    is_singular: bool = False
    """Whether the model squares a root of r, which makes autograd's gradient NaN where r is 0."""
    less: "Statistic | None" = None
    """A mean whose square is subtracted from r, as in the one-pass variance `E[x*x] - E[x]**2`."""
    flaw: tuple[Node, str] | None = None
    """A node that the formula cannot express, and the reason. It is kept to explain a near miss."""

    @property
    def length(self) -> int | None:
        return shapes.count(tuple(self.reduction.operands[0].shape[axis] for axis in self.reduction.axes))

    @property
    def is_clamped(self) -> bool:
        return self.floor > -math.inf or self.ceiling < math.inf

    @property
    def is_proportional(self) -> bool:
        """Whether it is just `scale * r`."""
        others = (self.offset, self.is_clamped, self.at_zero, self.less, self.flaw, self.is_sum)
        return self.power == 1 and not any(others)

    @property
    def has_signed_base(self) -> bool:
        """Whether what is raised to `power` may be negative. A variance is not, however it is spelt."""
        return self.may_be_negative or self.offset < 0 or self.ceiling < 0

    def of_terms_times(self, factor: float) -> "Statistic":
        """Returns the same value, restated for an r that is `factor` times smaller."""
        less = self.less and self.less.times(factor**-0.5)
        return replace(self, offset=self.offset / factor, floor=self.floor / factor, less=less).times(
            factor**self.power
        )

    def times(self, factor: float) -> "Statistic":
        scale = self.scale * factor
        at_zero = self.at_zero and self.at_zero * factor
        return replace(self, scale=1.0 if is_close(scale, 1) else scale, at_zero=at_zero)

    def raised_to(self, exponent: float) -> "Statistic | None":
        if self.scale <= 0 or abs(exponent) > 4 or not 0 < abs(self.power * exponent) <= 2:
            return None
        if self.power % 2 == 0 and exponent % 1 != 0:  # A square has lost its sign, and may overflow.
            return None
        undoes_root = self.power % 1 != 0 and (self.power * exponent) % 1 == 0
        if undoes_root and self.has_signed_base:  # The root of a negative number is NaN.
            return None
        # PyTorch gives a gradient at 0 only to a root that is part of the reduction's op, as in `std`.
        is_bare = any(node.kind is Kind.POW and node.op is not self.reduction.op for node in self.nodes)
        is_singular = self.is_singular or (undoes_root and is_bare and not self.offset)
        at_zero = self.at_zero and self.at_zero**exponent
        return replace(
            self,
            scale=self.scale**exponent,
            power=self.power * exponent,
            at_zero=at_zero,
            is_singular=is_singular,
        )

    def flawed(self, node: Node, reason: str) -> "Statistic":
        return replace(self, flaw=self.flaw or (node, reason))

    def require_rows(self) -> None:
        """Raises `Miss` unless the reduction is over the last axes, and they have elements."""
        whole, axes = self.reduction.operands[0].shape, self.reduction.axes
        if not _reduces_rows(self.reduction):
            names = f"ax{'i' if len(axes) == 1 else 'e'}s {', '.join(map(str, axes))}"
            last = "the last" if len(axes) == 1 else f"the last {len(axes)}"
            raise Miss(
                self.reduction,
                f"it reduces {names} of a rank-{len(whole)} tensor, not {last}; permute the tensor first",
            )
        if self.length == 0:
            raise Miss(self.reduction, "its rows are empty")

    def require_static_axes(self) -> None:
        """Raises `Miss` if the reduction is over several axes, of which one is dynamic."""
        if self.length is None and len(self.reduction.axes) > 1:
            raise Miss(self.reduction, _DYNAMIC)

    def require_formula(self, may_have_floor: bool = False) -> None:
        """Raises `Miss` unless this is a power of a mean plus a constant, times a constant."""
        if self.flaw:
            raise Miss(*self.flaw)
        if self.is_sum:
            raise Miss(self.reduction, _SUM)
        if self.ceiling < math.inf or (self.is_clamped and not may_have_floor):
            raise Miss(self.nodes[-1], _CLAMPS)
        if self.at_zero is not None:
            raise Miss(self.nodes[-1], "it replaces a statistic of 0 instead of adding an epsilon")

    def rows_of(self, node: Node) -> Shape:
        """Returns the shape of `node` with each row as one axis. Raises `Miss` if it has other rows."""
        self.require_rows()
        whole, axes = self.reduction.operands[0].shape, self.reduction.axes
        if self.length is None and (len(axes) > 1 or whole != node.shape):
            raise Miss(self.reduction, _DYNAMIC)
        if (rows := shapes.as_rows(node.shape, self.shape, self.length)) is None:
            raise Miss(node, "its statistic is broadcast along another axis than the one it reduces")
        return rows


Statistics = Mapping[Node, Statistic]


def find_statistics(nodes: Sequence[Node]) -> Statistics:
    found: dict[Node, Statistic] = {}
    unsigned = facts.never_negative(nodes)
    for node in nodes:
        statistic = _reduced(node, node not in unsigned) if node.axes else _derived(node, found)
        if statistic and len(statistic.nodes) < REACH and 2.0**-100 < abs(statistic.scale) < 2.0**100:
            found[node] = replace(statistic, nodes=(*statistic.nodes, node))
    return found


def _reduced(node: Node, may_be_negative: bool) -> Statistic | None:
    if node.kind is Kind.AMIN or not node.is_float:
        return None
    statistic = Statistic(node, node.shape, (), may_be_negative)
    if node.kind is not Kind.SUM:
        return statistic
    length = statistic.length
    return replace(statistic, is_sum=True) if length is None else statistic.times(length or 1)


def _derived(node: Node, found: Statistics) -> Statistic | None:
    if node.kind is Kind.SELECT:
        return _guarded(node, found)
    source = next((operand for operand in node.operands if operand in found), None)
    if source is None or not node.is_float:
        return None
    statistic = found[source]
    if node.kind in (Kind.CAST, Kind.BROADCAST):
        return statistic
    if node.kind in RESHAPES:
        is_repeated = shapes.trimmed(source.shape) != shapes.trimmed(statistic.shape)
        return None if is_repeated else replace(statistic, shape=node.shape)
    if len(node.operands) != 2:
        return None
    other = node.other(source)
    if other.number is not None:
        # A statistic in 16 bits is raised only on request, and then has the epsilon that the model wrote.
        number = other.number if other.written is None else other.written
        return _with_constant(statistic, node, node.kind, number, source is node.operands[0])
    if other is source and node.kind is Kind.MUL:
        return statistic.raised_to(2)
    if other in found and node.kind is Kind.SUB:
        return _less_square(statistic, found[other])
    if (
        node.kind is Kind.DIV
        and other is node.operands[1]
        and facts.is_row_length(other, statistic.reduction)
    ):
        mean = replace(statistic, is_sum=False)
        if statistic.is_sum and mean.is_proportional:
            return mean
    is_scale = statistic.reduction.kind is Kind.AMAX and shapes.count(node.shape) == 1  # A static one.
    if other not in found and shapes.count(other.shape) == 1 and not is_scale:
        if node.kind is Kind.ADD and statistic.power == 1:
            return statistic.flawed(node, "its epsilon is not a constant")
        if node.kind is Kind.DIV and other is node.operands[1]:
            return statistic.flawed(node, "its divisor is not a constant")
    return None


def _with_constant(
    statistic: Statistic, node: Node, kind: Kind, number: float, is_first: bool
) -> Statistic | None:
    if (kind, number) in ((Kind.MAX, -math.inf), (Kind.MIN, math.inf), (Kind.ADD, 0)):
        return statistic
    if not facts.is_finite(number):
        reason = f"its epsilon, {number:g}, is not a finite f32"
        return statistic.flawed(node, reason) if kind is Kind.ADD else None
    match kind:
        case Kind.MUL:
            return statistic.times(number)
        case Kind.DIV if is_first:
            return statistic.times(1 / number) if number else None
        case Kind.DIV:
            inverse = statistic.raised_to(-1)
            return inverse and inverse.times(number)
        case Kind.POW if is_first:
            return statistic.raised_to(number)
        case Kind.SUB if is_first:
            return _with_constant(statistic, node, Kind.ADD, -number, is_first)
        case Kind.ADD:
            return _with_offset(statistic, node, number / statistic.scale)
        case Kind.MAX if number <= 0 < statistic.scale and not statistic.has_signed_base:
            return statistic
        case Kind.MAX if _is_plain_root(statistic):  # As in `F.normalize`.
            return replace(statistic, floor=max(statistic.floor, (number / statistic.scale) ** 2))
        case Kind.MAX | Kind.MIN if (
            statistic.power != 1 or statistic.offset or statistic.scale < 0 or statistic.at_zero
        ):
            return statistic.flawed(node, _CLAMPS)
        case Kind.MAX:
            floor = rounded(number, node.element) / statistic.scale
            if floor <= statistic.floor:
                return statistic
            return replace(statistic, floor=floor, floor_is_scaled=statistic.scale != 1)
        case Kind.MIN:
            return replace(
                statistic, ceiling=min(statistic.ceiling, rounded(number, node.element) / statistic.scale)
            )
    return None


def _is_plain_root(statistic: Statistic) -> bool:
    """Returns whether it is a positive multiple of the square root of a mean that is never negative."""
    is_mean = statistic.reduction.kind is not Kind.AMAX and not statistic.has_signed_base
    is_plain = not statistic.offset and statistic.at_zero is None and statistic.ceiling == math.inf
    return is_mean and is_plain and statistic.power == 0.5 and statistic.scale > 0


def _with_offset(statistic: Statistic, node: Node, offset: float) -> Statistic:
    if statistic.power == 0.5:
        return statistic.flawed(node, "it adds its epsilon outside the square root")
    if statistic.power != 1:
        return statistic.flawed(node, f"it adds a constant to its statistic's power {statistic.power:g}")
    if statistic.at_zero is not None:
        return statistic.flawed(node, "it replaces a statistic of 0 before it adds its epsilon")
    if statistic.offset * offset < 0:  # The model has lost the bits that the first constant pushed out.
        return statistic.flawed(node, "it adds one constant to its statistic and subtracts another")
    return replace(statistic, offset=statistic.offset + offset)


def _less_square(statistic: Statistic, square: Statistic) -> Statistic | None:
    if not statistic.is_proportional or square.power != 2 or statistic.shape != square.shape:
        return None
    ratio = square.scale / statistic.scale
    if ratio <= 0 or square.at_zero is not None or not _reduces_rows(square.reduction):
        return None
    mean = replace(square, power=1, scale=1).times(math.sqrt(ratio))
    # Only `normalization` takes a statistic with `less`, and it checks that this is a variance.
    return replace(statistic, less=mean, nodes=(*statistic.nodes, *square.nodes))


def _reduces_rows(reduction: Node) -> bool:
    """Returns whether only axes of size 1 follow the first one that `reduction` shortens."""
    whole = reduction.operands[0].shape
    first = min((axis for axis in reduction.axes if whole[axis] != 1), default=len(whole))
    return all(size == 1 for size in reduction.shape[first:]) and (first < len(whole) or whole[-1] == 1)


def _guarded(node: Node, found: Statistics) -> Statistic | None:
    """Matches `where(s == 0, c, s)` or `where(s > 0, s, c)`, which avoid dividing a zero row by zero."""
    condition, chosen, otherwise = node.operands
    if condition.kind not in (Kind.EQUAL, Kind.LESS) or not (compared := condition.with_constant()):
        return None
    tested, zero = compared
    if condition.kind is Kind.LESS:
        chosen, otherwise = otherwise, chosen
    test, statistic = found.get(tested), found.get(otherwise)
    if statistic is None or statistic.is_clamped or statistic.offset or statistic.at_zero is not None:
        return None
    if zero != 0 or test is None or chosen.number is None or not 2.0**-100 < chosen.number < 2.0**100:
        return None
    if test.reduction is not statistic.reduction or test.shape != statistic.shape:
        return None
    is_ordering = condition.kind is Kind.LESS
    if not test.is_proportional or test.scale < 0:
        return None
    if is_ordering and (tested is condition.operands[0] or test.may_be_negative):
        return None
    nodes = (*statistic.nodes, *test.nodes, condition)
    guards_nan = is_ordering != condition.holds_for_nan
    return replace(statistic, at_zero=chosen.number, guards_nan=guards_nan, nodes=nodes)
