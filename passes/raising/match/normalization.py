"""Matches the core of a norm: rows, perhaps centred, times the reciprocal root of their mean square."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from norm_mlir.dialect.ops import SMALLEST_FLOOR
from norm_mlir.dialect.types import Shape
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import STORABLE, Kind, Node
from norm_mlir.passes.raising.match import facts
from norm_mlir.passes.raising.match.statistics import Statistic, Statistics, is_close
from norm_mlir.passes.raising.match.tracing import (
    Miss,
    conversions,
    copies,
    origin,
    require_f32,
    require_unrounded,
)


@dataclass(frozen=True)
class Core:
    """A matched norm without its weight and bias: `x`, centred if there is a `mean`, times `rstd`."""

    x: Node
    product: Node
    """The node that holds the normalised rows, multiplied by `scale` and `weight`."""
    shape: Shape
    """The shape of `product`, with each row flattened to one axis."""
    rstd: Statistic
    mean: Statistic | None
    weight: Node | None
    """A weight that the model applies early, as in `(x * weight) * rstd` or `x * (weight * rstd)`."""
    inner: tuple[Node, ...]
    """The nodes between x and the product."""

    @property
    def scale(self) -> float:
        return self.rstd.scale

    @property
    def may_be_l2(self) -> bool:
        """Whether `norm.l2norm` can compute the core, which lets it have a floor and any positive factor."""
        if self.mean or not (length := self.rstd.length) or not facts.is_finite(self.rstd.offset * length):
            return False
        return self.floor is None or (self.floor >= SMALLEST_FLOOR and facts.is_finite(self.floor))

    @property
    def floor(self) -> float | None:
        """The least value of the root of the sum of squares and eps, if the model clamps it."""
        least = (self.rstd.floor + self.rstd.offset) * (self.rstd.length or 0)
        return math.sqrt(max(least, 0)) if self.rstd.floor > 0 else None


@dataclass(frozen=True)
class _Rows:
    """The rows being normalised: `x`, minus `mean` if there is one."""

    x: Node
    mean: Statistic | None = None
    nodes: tuple[Node, ...] = ()

    def agrees_with(self, other: "_Rows") -> bool:
        lengths = [rows.mean.length if rows.mean else 0 for rows in (self, other)]
        return origin(self.x) is origin(other.x) and lengths[0] == lengths[1]


@dataclass(frozen=True)
class Squares:
    """A statistic, the rows whose squares it averages, and the nodes that square them."""

    statistic: Statistic
    rows: _Rows
    nodes: tuple[Node, ...]


def match_core(node: Node, statistics: Statistics) -> Core | None:
    """Matches a norm in which `node` applies the rstd. Raises `Miss` for one that no norm op computes."""
    if node.kind not in (Kind.MUL, Kind.DIV) or node in statistics:
        return None
    for factor in node.operands[node.kind is Kind.DIV :]:
        statistic = statistics.get(factor)
        if statistic and node.kind is Kind.DIV:
            statistic = statistic.raised_to(-1)
        if statistic and statistic.power < 0:
            ways = squared_rows(statistic, statistics)
            for squares, way in itertools.product(ways, _products(node, node.other(factor))):
                if core := _core(squares, *way, statistics):
                    return core
    return None


def _core(
    squares: Squares,
    numerator: Node,
    weight: Node | None,
    product: Node,
    between: tuple[Node, ...],
    statistics: Statistics,
) -> Core | None:
    found, rstd = _rows(numerator, statistics), squares.statistic
    if not found.agrees_with(squares.rows):
        if origin(found.x) is not origin(squares.rows.x):
            return None
        rstd.require_rows()
        if found.mean and squares.rows.mean:
            raise Miss(product, "it centres the rows by two means, over different axes")
        raise Miss(product, "it centres the rows for their statistic or for their result, not both")
    nodes = (*squares.nodes, *found.nodes, *rstd.nodes, *between)
    core = Core(found.x, product, rstd.rows_of(numerator), rstd, found.mean, weight, nodes)
    check_core(core)
    require_f32(set(nodes) - _inside_variance(squares, found, statistics), "its statistics")
    require_unrounded(between, "a product with the weight")
    return core


def _inside_variance(squares: Squares, centred: _Rows, statistics: Statistics) -> set[Node]:
    """Returns the nodes that compute a variance, which may be f64 as they are inside `torch.var`."""
    if not centred.mean or squares.statistic.less:
        return set()
    plain = [
        node for node in squares.statistic.nodes if node in statistics and statistics[node].is_proportional
    ]
    return {*squares.nodes, *plain} - {*centred.nodes}


def check_core(core: Core) -> None:
    rstd, product = core.rstd, core.product
    rstd.require_formula(may_have_floor=core.may_be_l2)
    if not is_close(rstd.power, -0.5):
        raise Miss(product, f"it raises the mean square to the power {rstd.power:g}, not -0.5")
    if rstd.offset < 0 or not facts.is_finite(rstd.offset):
        raise Miss(product, f"its epsilon, {rstd.offset:g}, is not an f32 of at least 0")
    if core.mean and core.mean.length != rstd.length:
        raise Miss(product, "it takes its mean and its variance over different axes")
    if product.element not in STORABLE:
        raise Miss(product, f"it computes in {product.element}, and norm ops compute in f32")
    if not shapes.regroups(product.shape, core.shape):
        raise Miss(product, "its result is broadcast to more elements than its input has")


def _products(node: Node, other: Node) -> list[tuple[Node, Node | None, Node, tuple[Node, ...]]]:
    """Lists each reading of `other * rstd` as a tuple (x, weight, whole product, nodes in between)."""
    ways: list[tuple[Node, Node | None, Node, tuple[Node, ...]]] = [(other, None, node, ())]
    if (path := conversions(other, ()))[-1].kind is Kind.MUL:  # (x * weight) * rstd
        ways += [(x, path[-1].other(x), node, tuple(path)) for x in path[-1].operands]
    if len(node.users) == 1 and (user := node.users[0]).kind is Kind.MUL:  # x * (weight * rstd)
        ways.append((user.other(node), other, user, (node,)))
    return ways


def _rows(node: Node, statistics: Statistics) -> _Rows:
    path = conversions(node, [Kind.VIEW])
    if (difference := path[-1]).kind in (Kind.SUB, Kind.ADD):
        sign = 1 if difference.kind is Kind.SUB else -1
        for operand in difference.operands[sign == 1 :]:
            x, mean = difference.other(operand), statistics.get(operand)
            if mean and _is_mean(mean.times(sign)) and origin(mean.reduction.operands[0]) is origin(x):
                try:
                    mean.rows_of(x)
                except Miss:  # Then the difference is just some tensor.
                    break
                return _Rows(x, mean, (*path, *mean.nodes))
    return _Rows(node)


def _is_mean(statistic: Statistic) -> bool:
    return statistic.reduction.kind is not Kind.AMAX and statistic.is_proportional and statistic.scale == 1


def squared_rows(statistic: Statistic, statistics: Statistics) -> list[Squares]:
    """Lists the readings of `statistic` as a mean of squares: `|x| ** 2` squares both x and `|x|`."""
    if statistic.reduction.kind is Kind.AMAX:
        return []
    path = conversions(statistic.reduction.operands[0])
    if factor := _constant_factor(path[-1]):  # sum(x * x / N)
        path += conversions(factor[0])
        statistic = statistic.of_terms_times(factor[1])
    elif statistic.is_sum and path[-1].kind is Kind.DIV:
        terms, divisor = path[-1].operands
        if facts.is_row_length(divisor, statistic.reduction):
            path += conversions(terms)
            statistic = replace(statistic, is_sum=False)
    square = path[-1]
    factors = square.operands if square.kind is Kind.MUL else square.operands[:1] * facts.is_square(square)
    if not factors or any(shapes.trimmed(each.shape) != shapes.trimmed(square.shape) for each in factors):
        return []
    ways = [_squares(statistic, factors, path, statistics)]
    magnitudes = [copies(each) for each in factors]
    if all(each[-1].kind is Kind.ABS for each in magnitudes):  # With one alone, the product has a sign.
        signed = [each[-1].operands[0] for each in magnitudes]
        ways.append(_squares(statistic, signed, [*path, *itertools.chain(*magnitudes)], statistics))
    return [way for way in ways if way]


def _squares(
    statistic: Statistic, factors: Sequence[Node], path: Sequence[Node], statistics: Statistics
) -> Squares | None:
    found = [_rows(each, statistics) for each in factors]
    rows, less = found[0], statistic.less
    if not rows.agrees_with(found[-1]):
        return None
    if less:  # E[x * x] - mean * mean
        if not _is_mean(less) or less.length != statistic.length:
            return None
        if rows.mean or origin(less.reduction.operands[0]) is not origin(rows.x):
            return None
        rows = _Rows(rows.x, less)
    return Squares(statistic, rows, (*path, *found[0].nodes, *found[-1].nodes))


def _constant_factor(node: Node) -> tuple[Node, float] | None:
    found = node.with_constant() if node.kind is Kind.MUL else None
    if node.kind is Kind.DIV and (divisor := node.operands[1].number):
        found = node.operands[0], 1 / divisor
    return found if found and 2.0**-40 < found[1] < 2.0**40 else None
