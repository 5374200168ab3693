"""Algebra on per-row values, so that every spelling of an rstd or of a scale has one form."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from norm_mlir.dialect.types import Shape
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import REACH, RESHAPES, Kind, Node, rounded
from norm_mlir.passes.raising.tracing import Miss


def is_close(number: float, other: float) -> bool:
    """Equal but for the rounding of a constant, such as 1/N, to f32."""
    return math.isclose(number, other, rel_tol=2.0**-22)


@dataclass(frozen=True)
class Statistic:
    """`scale * (clamp(r, floor, ceiling) + offset) ** power`, where r is each row's mean or maximum."""

    reduction: Node
    shape: Shape
    """The shape of its distinct values, before any broadcast."""
    nodes: tuple[Node, ...]
    scale: float = 1.0
    offset: float = 0.0
    power: float = 1.0
    floor: float = 0.0
    floor_is_scaled: bool = False
    """Whether the model applies the floor after scaling r."""
    ceiling: float = math.inf
    at_zero: float | None = None
    """The value that the model substitutes where r is 0."""
    less: "Statistic | None" = None
    """A mean whose square is taken from r: the one-pass spelling of a variance."""
    flaw: tuple[Node, str] | None = None
    """A step that the formula leaves out. It is carried along to explain a near miss."""

    @property
    def length(self) -> int | None:
        return shapes.count(tuple(self.reduction.operands[0].shape[axis] for axis in self.reduction.axes))

    @property
    def is_clamped(self) -> bool:
        return bool(self.floor) or self.ceiling < math.inf

    @property
    def is_proportional(self) -> bool:
        """Whether it is just `scale * r`."""
        return self.power == 1 and not any((self.offset, self.is_clamped, self.at_zero, self.less, self.flaw))

    def of_terms_times(self, factor: float) -> "Statistic":
        """The same value, restated for an r that is `factor` times smaller."""
        return replace(self, offset=self.offset / factor).times(factor**self.power)

    def times(self, factor: float) -> "Statistic":
        scale = self.scale * factor
        at_zero = self.at_zero and self.at_zero * factor
        return replace(self, scale=1.0 if is_close(scale, 1) else scale, at_zero=at_zero)

    def raised_to(self, exponent: float) -> "Statistic | None":
        if self.scale <= 0 or abs(self.power * exponent) > 2:
            return None
        at_zero = self.at_zero and self.at_zero**exponent
        return replace(self, scale=self.scale**exponent, power=self.power * exponent, at_zero=at_zero)

    def flawed(self, node: Node, reason: str) -> "Statistic":
        return replace(self, flaw=self.flaw or (node, reason))

    def rows_of(self, node: Node) -> Shape:
        """The shape of `node` with each row as one axis. Raises `Miss` unless these are its rows' values."""
        whole, axes = self.reduction.operands[0].shape, self.reduction.axes
        if not _reduces_rows(self.reduction):
            names = f"ax{'i' if len(axes) == 1 else 'e'}s {', '.join(map(str, axes))}"
            raise Miss(self.reduction, f"it reduces {names} of a rank-{len(whole)} tensor, not the last")
        if self.length == 0:
            raise Miss(self.reduction, "its rows are empty")
        if self.length is None and (len(axes) > 1 or whole != node.shape):
            raise Miss(self.reduction, "its rows have a dynamic length and are not one axis")
        if (rows := shapes.as_rows(node.shape, self.shape, self.length)) is None:
            raise Miss(node, "its statistic is broadcast along another axis than the one it reduces")
        return rows


Statistics = Mapping[Node, Statistic]


def find_statistics(nodes: Iterable[Node]) -> Statistics:
    found: dict[Node, Statistic] = {}
    for node in nodes:
        statistic = _reduced(node) if node.axes else _derived(node, found)
        if statistic and len(statistic.nodes) < REACH and 2.0**-100 < abs(statistic.scale) < 2.0**100:
            found[node] = replace(statistic, nodes=(*statistic.nodes, node))
    return found


def _reduced(node: Node) -> Statistic:
    statistic = Statistic(node, node.shape, ())
    if node.kind is not Kind.SUM:
        return statistic
    if statistic.length is None:
        return statistic.flawed(node, "it takes a sum, not a mean, over rows of dynamic length")
    return statistic.times(statistic.length or 1)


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
        return _with_constant(statistic, node, node.kind, other.number, source is node.operands[0])
    if other is source and node.kind is Kind.MUL:
        return statistic.raised_to(2)
    if other in found and node.kind is Kind.SUB:
        return _less_square(statistic, found[other])
    if other not in found and shapes.count(other.shape) == 1 and shapes.count(node.shape) != 1:
        reason = {Kind.ADD: "its epsilon is not a constant", Kind.DIV: "its divisor is not a constant"}
        return statistic.flawed(node, reason[node.kind]) if node.kind in reason else None
    return None


def _with_constant(
    statistic: Statistic, node: Node, kind: Kind, number: float, is_first: bool
) -> Statistic | None:
    match kind:
        case Kind.MUL:
            return statistic.times(number)
        case Kind.DIV if is_first:
            return statistic.times(1 / number) if number else None
        case Kind.DIV:
            inverse = statistic.raised_to(-1)
            return inverse and inverse.times(number)
        case Kind.POW if is_first and abs(statistic.power) < 2:  # The root of a square has lost its sign.
            return statistic.raised_to(number)
        case Kind.SUB if is_first:
            return _with_constant(statistic, node, Kind.ADD, -number, is_first)
        case Kind.ADD if number and (statistic.power != 1 or statistic.at_zero is not None):
            return statistic.flawed(node, "it adds its epsilon outside the square root")
        case Kind.ADD:
            return replace(statistic, offset=statistic.offset + number / statistic.scale)
        case Kind.MAX | Kind.MIN if (
            statistic.power != 1 or statistic.offset or statistic.scale < 0 or statistic.at_zero
        ):
            return statistic.flawed(node, "it clamps its statistic instead of adding an epsilon")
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


def _less_square(statistic: Statistic, square: Statistic) -> Statistic | None:
    if not statistic.is_proportional or square.power != 2 or statistic.shape != square.shape:
        return None
    mean = square.times(1 / statistic.scale).raised_to(0.5)
    if mean is None or not _reduces_rows(mean.reduction):
        return None
    return replace(statistic, less=mean.times(1), nodes=(*statistic.nodes, *square.nodes))


def _reduces_rows(reduction: Node) -> bool:
    """Whether only axes of size 1 follow the first one that `reduction` shortens."""
    whole = reduction.operands[0].shape
    first = min((axis for axis in reduction.axes if whole[axis] != 1), default=len(whole))
    return all(size == 1 for size in reduction.shape[first:]) and (first < len(whole) or whole[-1] == 1)


def _guarded(node: Node, found: Statistics) -> Statistic | None:
    """`where(s == 0, c, s)` or `where(s > 0, s, c)`, which keep a row of zeros from dividing by zero."""
    condition, chosen, otherwise = node.operands
    if condition.kind not in (Kind.EQUAL, Kind.LESS) or not (compared := condition.with_constant()):
        return None
    tested, zero = compared
    if condition.kind is Kind.LESS:
        chosen, otherwise = otherwise, chosen
    test, statistic = found.get(tested), found.get(otherwise)
    if statistic is None or statistic.is_clamped or statistic.offset:
        return None
    if zero != 0 or test is None or chosen.number is None or chosen.number <= 0:
        return None
    if test.reduction is not statistic.reduction or test.shape != statistic.shape:
        return None
    is_below_zero = condition.kind is Kind.LESS and tested is condition.operands[0]
    if not test.is_proportional or test.scale < 0 or is_below_zero:
        return None
    return replace(statistic, at_zero=chosen.number, nodes=(*statistic.nodes, *test.nodes, condition))
