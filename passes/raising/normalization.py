"""Matches the core of a norm: rows, perhaps centred, times the reciprocal root of their mean square."""

from dataclasses import dataclass

from norm_mlir.dialect.types import Shape
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import STORABLE, Kind, Node
from norm_mlir.passes.raising.statistics import Statistic, Statistics, is_close
from norm_mlir.passes.raising.tracing import Miss, conversions, copies, origin, require_unrounded

_F32_MAX = 3.4e38


@dataclass(frozen=True)
class Core:
    x: Node
    product: Node
    """The normalised rows, times `scale` and `weight`."""
    shape: Shape
    """The product's, with each row as one axis."""
    rstd: Statistic
    mean: Statistic | None
    weight: Node | None
    """A factor that the model multiplies in before both x and rstd are."""
    inner: tuple[Node, ...]
    """The nodes between x and the product."""

    @property
    def scale(self) -> float:
        return self.rstd.scale


@dataclass(frozen=True)
class _Rows:
    """x, or x less its mean."""

    x: Node
    mean: Statistic | None = None
    nodes: tuple[Node, ...] = ()

    def agrees_with(self, other: "_Rows") -> bool:
        lengths = [rows.mean.length if rows.mean else 0 for rows in (self, other)]
        return origin(self.x) is origin(other.x) and lengths[0] == lengths[1]


def match_core(node: Node, statistics: Statistics) -> Core | None:
    """The norm in which `node` applies the statistic. Raises `Miss` for one that no norm op computes."""
    if node.kind not in (Kind.MUL, Kind.DIV) or node in statistics:
        return None
    for factor in node.operands[node.kind is Kind.DIV :]:
        statistic = statistics.get(factor)
        if statistic and node.kind is Kind.DIV:
            statistic = statistic.raised_to(-1)
        if statistic and statistic.power < 0 and (squared := _squared(statistic, statistics)):
            statistic, rows, inner = squared
            for numerator, weight, product, between in _products(node, node.other(factor)):
                found = _rows(numerator, statistics)
                if found.agrees_with(rows):
                    shape = statistic.rows_of(numerator)
                    nodes = (*inner, *found.nodes, *statistic.nodes, *between)
                    core = Core(found.x, product, shape, statistic, found.mean, weight, nodes)
                    _check(core)
                    require_unrounded(between, "a product with the weight")
                    return core
                if origin(found.x) is origin(rows.x):
                    raise Miss(node, "it centres the rows for their statistic or for their result, not both")
    return None


def _check(core: Core) -> None:
    rstd, product = core.rstd, core.product
    if rstd.flaw:
        raise Miss(*rstd.flaw)
    if rstd.is_clamped or rstd.at_zero is not None:
        raise Miss(product, "it clamps its statistic instead of adding an epsilon")
    if not is_close(rstd.power, -0.5):
        raise Miss(product, f"it raises the mean square to the power {rstd.power:g}, not -0.5")
    if not 0 <= rstd.offset < _F32_MAX:
        raise Miss(product, f"its epsilon, {rstd.offset:g}, is not an f32 of at least 0")
    if core.mean and core.mean.length != rstd.length:
        raise Miss(product, "it takes its mean and its variance over different axes")
    if product.element not in STORABLE:
        raise Miss(product, f"it computes in {product.element}, and norm ops compute in f32")
    if not shapes.regroups(product.shape, core.shape):
        raise Miss(product, "it multiplies in a broadcast that is no weight")


def _products(node: Node, other: Node) -> list[tuple[Node, Node | None, Node, tuple[Node, ...]]]:
    """The ways to take `other` times rstd: as (x, weight, whole product, nodes in between)."""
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


def _squared(
    statistic: Statistic, statistics: Statistics
) -> tuple[Statistic, _Rows, tuple[Node, ...]] | None:
    """The rows whose squares `statistic` averages, and the nodes that square them."""
    if statistic.reduction.kind is Kind.AMAX:
        return None
    path = conversions(statistic.reduction.operands[0])
    if factor := _constant_factor(path[-1]):  # sum(x * x / N)
        path += conversions(factor[0])
        statistic = statistic.of_terms_times(factor[1])
    square = path[-1]
    if square.kind is Kind.POW and square.operands[1].number == 2:
        factors = square.operands[:1]
    elif square.kind is Kind.MUL:
        factors = square.operands
    else:
        return None
    found = []
    for each in factors:
        if (magnitude := copies(each))[-1].kind is Kind.ABS:
            path += magnitude
            each = magnitude[-1].operands[0]
        found.append(_rows(each, statistics))
    rows = found[0]
    if not rows.agrees_with(found[-1]):
        return None
    if statistic.less and not (_is_mean(statistic.less) and statistic.less.length == statistic.length):
        return None
    if statistic.less:  # E[x * x] - mean * mean
        if rows.mean or origin(statistic.less.reduction.operands[0]) is not origin(rows.x):
            return None
        rows = _Rows(rows.x, statistic.less)
    return statistic, rows, (*path, *found[0].nodes, *found[-1].nodes)


def _constant_factor(node: Node) -> tuple[Node, float] | None:
    if node.kind is Kind.DIV and (divisor := node.operands[1].number) and divisor > 0:
        return node.operands[0], 1 / divisor
    if node.kind is Kind.MUL and (found := node.with_constant()) and found[1] > 0:
        return found
    return None
