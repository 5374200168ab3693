"""Runs the matchers over a graph, and assembles their matches into sites, fusions and near misses."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import filterfalse

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.types import F32, Element, Shape, Tensor, per_row
from norm_mlir.passes.raising.explain.lookalikes import explain_norm, explain_quantization
from norm_mlir.passes.raising.graph import STORABLE, Node, NodeGraph
from norm_mlir.passes.raising.grow.fusions import to_fusions
from norm_mlir.passes.raising.grow.regions import find_regions
from norm_mlir.passes.raising.grow.seeds import find_followers, find_seeds
from norm_mlir.passes.raising.match.affine import Affine, left_outside, match_affine
from norm_mlir.passes.raising.match.custom_scales import match_custom_scales
from norm_mlir.passes.raising.match.folded_groups import match_folded_groups
from norm_mlir.passes.raising.match.groups import GroupMatch, match_groups, require_adjacent_positions
from norm_mlir.passes.raising.match.normalization import Core, match_core
from norm_mlir.passes.raising.match.quantization import QuantMatch, match_quantization
from norm_mlir.passes.raising.match.residual import Residual, match_residual
from norm_mlir.passes.raising.match.statistics import Statistic, Statistics, find_statistics, is_close
from norm_mlir.passes.raising.match.tracing import (
    Miss,
    Unseen,
    as_operand,
    covered_ops,
    depends_on,
    in_order,
    is_used,
    origin,
    require_private,
    require_unrounded,
)
from norm_mlir.passes.raising.sites import Findings, NearMiss, Operand, Result, Site, Step
from norm_mlir.passes.raising.take import NORMS

F32_STATISTICS = "f32-statistics"
"""The spelling of the `f32_statistics` option in near-miss messages."""

_SINGULAR = "it needs a gradient, and squares a square root, whose gradient is NaN where the statistic is 0"
_NO_BACKWARD = "it needs a gradient, and an L2 norm has no backward kernel"
_NO_GROUP_BACKWARD = "it needs a gradient, and GroupNorm and InstanceNorm have no backward kernel"

_Saved = tuple[Node | None, ...]


@dataclass
class _NormMatch:
    core: Core
    affine: Affine
    x: Operand
    saved: _Saved
    """The nodes for the op's statistics, if the model uses those of an op such as `native_layer_norm`."""
    quantizations: list[QuantMatch] = field(default_factory=list)

    @property
    def nodes(self) -> set[Node]:
        return {*self.core.inner, *self.affine.nodes}

    @property
    def parameters(self) -> list[Operand]:
        return [operand for operand in (self.affine.weight, self.affine.bias) if operand]


def find_in_graph(
    graph: NodeGraph,
    f32_statistics: bool,
    take: str,
    unseen: Unseen | None = None,
    trains: bool = False,
    products: Collection[ir.Value] = (),
) -> Findings:
    misses = [NearMiss(*refused) for refused in graph.refused]

    @contextmanager
    def explaining(what: str) -> Iterator[None]:
        try:
            yield
        except Miss as miss:
            misses.append(NearMiss(miss.node.op, f"{what} not raised: {miss}"))

    live = [node for node in graph.nodes if node.users or node.readers]
    statistics = find_statistics(live)
    norms: dict[Node, _NormMatch] = {}
    groups: list[Site] = []
    explained: set[Node] = set()
    returned: set[Node | None] = set()

    def reads_returned(node: Node) -> bool:
        """Returns whether `node` uses a statistic that a matched norm returns, which is no second norm."""
        read = (statistics[each] for each in node.operands if each in statistics)
        return any(returned.intersection(each.nodes) for each in read)

    for node in filterfalse(reads_returned, live):
        said = len(misses)
        with explaining("norm"):
            core = match_core(node, statistics)
            if group := match_groups(core, trains) if core else match_folded_groups(node, statistics):
                explained.add(group.core.rstd.reduction)
                groups.append(_group_site(group, f32_statistics))
                explained.update(group.nodes)
            elif core:
                for norm in _norms(core, f32_statistics):
                    norms[norm.affine.last] = norm
                    returned.update(norm.saved)
                explained.add(core.rstd.reduction)
        if len(misses) > said:
            explained.update(statistics[each].reduction for each in node.operands if each in statistics)
    for node in live:
        with explaining("norm"):
            explain_norm(node, statistics, explained)
    explained.update(*(norm.nodes for norm in norms.values()))
    rows = {result: norm.core.shape for result, norm in norms.items()}
    quantisers: list[Step] = []
    quantised: set[Node] = set()
    said = len(misses)
    for node in reversed(live):  # The codes come first, since a zero point is a cast to int8 too.
        if node in quantised:
            continue
        with explaining("quantisation"):
            if quantization := _quantization(node, graph, statistics, rows):
                quantised.update(quantization.nodes)
                if quantization.source not in norms:
                    if operand := as_operand(quantization.source, quantization.rows):
                        quantisers.insert(0, _quant_step(quantization, operand))
                elif depends_on(quantization.operands, [quantization.source]):
                    raise Miss(node, "its scale is computed from the norm's result")
                else:
                    norms[quantization.source].quantizations.insert(0, quantization)
            else:
                explain_quantization(node, statistics, explained)
    misses[said:] = reversed(misses[said:])
    sites = (*_sites(list(norms.values())), *groups)
    steps = [*dict.fromkeys(step for site in sites for step in site.steps), *quantisers]
    seeds = [*find_seeds(live), *find_followers(live, products)] if take != NORMS else []
    regions = find_regions(steps, seeds, graph, unseen)
    fused = {node for region in regions for node in region.nodes}
    for norm in norms.values():
        miss = None if norm.quantizations else left_outside(norm.affine, norm.core)
        if miss and miss.node not in fused and not reads_returned(miss.node):
            misses.append(NearMiss(miss.node.op, f"left outside the norm: {miss}"))
    return Findings(sites, to_fusions(regions), tuple(misses))


def _quantization(
    codes: Node, graph: NodeGraph, statistics: Statistics, norms: Mapping[Node, Shape]
) -> QuantMatch | None:
    """Prefers one op, whose kernel is faster, to a translation of the model's own arithmetic."""
    try:
        found = match_quantization(codes, statistics, norms)
    except Miss:
        if found := match_custom_scales(codes, graph, norms):
            return found
        raise
    return found or match_custom_scales(codes, graph, norms)


def _norms(core: Core, f32_statistics: bool) -> list[_NormMatch]:
    affines = match_affine(core)
    if (x := as_operand(core.x, core.shape)) is None:
        is_stored = origin(core.x).element in STORABLE and core.x.value is not None
        reason = "cannot be viewed as its rows" if is_stored else "is not a tensor of f32, f16 or bf16"
        raise Miss(core.product, f"its input {reason}")
    saved = tuple(_saved(statistic, core) for statistic in (core.mean, core.rstd) if statistic)
    site = {*core.inner, *(node for affine in affines for node in affine.nodes)}
    is_saved = len(affines) == 1 and any(node and is_used(node, site) for node in saved)
    require_private((node for node in core.inner if not (is_saved and node in saved)), site)
    _require_wide_statistics(core, f32_statistics)
    return [_NormMatch(core, affine, x, saved if is_saved else ()) for affine in affines]


def _require_wide_statistics(core: Core, f32_statistics: bool) -> None:
    """Is a norm's last check, so that the option is offered only where it would help."""
    if not f32_statistics:
        require_unrounded(core.inner, "its statistics", f" (the option {F32_STATISTICS} allows f32 instead)")


def _group_site(group: GroupMatch, f32_statistics: bool) -> Site:
    core, y, operands, nodes = group.core, group.last, group.operands, frozenset(group.nodes)
    require_adjacent_positions(core)
    require_private(core.inner, nodes)
    _require_wide_statistics(core, f32_statistics)
    results = (_result([y], group.image.rows, STORABLE[y.element], nodes),)
    attributes, covers = {"eps": core.rstd.offset}, covered_ops(nodes, operands)
    step = Step(ops.GroupNorm, operands, results, attributes, covers, y.op, core.product.op.location, nodes)
    return Site((step,), _NO_GROUP_BACKWARD)


def _saved(statistic: Statistic, core: Core) -> Node | None:
    node = statistic.nodes[-1]
    return node if node.op is core.product.op and node.value is not None and node.element == "f32" else None


def _add_steps(norms: Sequence[_NormMatch]) -> dict[Node, tuple[Step, Operand]]:
    """Maps the result of each norm that follows a residual add to the add's step and the norm's input."""
    taken = {node for norm in norms for node in norm.affine.nodes}
    adds: dict[Node, tuple[Residual, list[_NormMatch]]] = {}
    indirect: set[Node] = set()
    for norm in norms:
        residual = match_residual(norm.core.x, norm.core.shape, taken)
        others = [*norm.parameters, *(operand for each in norm.quantizations for operand in each.operands)]
        if residual and not depends_on(others, [residual.add]):
            if not residual.is_direct:
                indirect.add(norm.affine.last)
            fed = adds.setdefault(residual.total, (residual, []))[1]
            if not fed or fed[0].core.shape == norm.core.shape:  # One add has one shape.
                fed.append(norm)
    steps = [(_add_step(residual, fed), fed) for residual, fed in adds.values()]
    return {
        norm.affine.last: (step, norm.x if norm.affine.last in indirect else _chained(step))
        for step, fed in steps
        for norm in fed
    }


def _sites(norms: Sequence[_NormMatch]) -> Iterator[Site]:
    add_steps = _add_steps(norms)
    for norm in norms:
        add, x = add_steps.get(norm.affine.last, (None, norm.x))
        step = _norm_step(norm, x)
        quants = [_quant_step(quantization, _chained(step)) for quantization in norm.quantizations]
        steps = (*([add] if add else []), step, *quants)
        singular = _SINGULAR if norm.core.rstd.is_singular else None
        yield Site(steps, _NO_BACKWARD if norm.affine.has_gain else singular)


def _chained(step: Step) -> Operand:
    return Operand(step.results[0], step.results[0].type)


def _result(nodes: Sequence[Node], shape: Shape, element: Element, site: Collection[Node]) -> Result:
    values = tuple(node.value for node in nodes if node.value is not None)
    return Result(Tensor(shape, element), values, any(is_used(node, site) for node in nodes))


def _add_step(residual: Residual, norms: Sequence[_NormMatch]) -> Step:
    total, site = residual.total, {node for norm in norms for node in norm.nodes}
    result = _result([total], norms[0].core.shape, STORABLE[total.element], site)
    covers, location = covered_ops(residual.nodes, residual.operands), residual.add.op.location
    return Step(
        ops.FusedAdd, residual.operands, (result,), {}, covers, total.op, location, frozenset(residual.nodes)
    )


def _norm_step(norm: _NormMatch, x: Operand) -> Step:
    core, affine, y = norm.core, norm.affine, norm.affine.last
    site = norm.nodes.union(*(quantization.nodes for quantization in norm.quantizations))
    results = [_result([y], core.shape, STORABLE[y.element], site)]
    results += [_result([node] if node else [], per_row(core.shape), F32, site) for node in norm.saved]
    attributes: dict[str, float | Element] = {"eps": core.rstd.offset}
    if affine.has_gain:
        attributes = {**_l2_attributes(core, affine)}
    if affine.weight_offset:
        attributes["weight_offset"] = affine.weight_offset
    if affine.round_before_weight:
        attributes["round_before_weight"] = STORABLE[affine.round_before_weight]
    op = ops.L2Norm if affine.has_gain else ops.LayerNorm if core.mean else ops.RMSNorm
    operands = (x, *norm.parameters)
    covers = covered_ops(norm.nodes, operands)
    location = core.product.op.location
    return Step(op, operands, tuple(results), attributes, covers, y.op, location, frozenset(norm.nodes))


def _l2_attributes(core: Core, affine: Affine) -> dict[str, float]:
    """Restates a factor and an eps that go with the mean of squares for their sum."""
    length = core.rstd.length or 0
    gain = affine.scale * math.sqrt(length)
    attributes = {
        "eps": core.rstd.offset * length,
        "floor": core.floor,
        "gain": not is_close(gain, 1) and gain,
    }
    return {name: value for name, value in attributes.items() if value}


def _quant_step(quantization: QuantMatch, x: Operand) -> Step:
    codes, scales, site = quantization.codes, quantization.scales, set(quantization.nodes)
    results = [_result([codes], x.type.shape, quantization.format, site)]
    composite, scale_shape = quantization.composite, (*x.type.shape[:-1], quantization.groups)
    for position, nodes in enumerate(scales or (), 1):
        element = composite.parts[composite.results[position]].element if composite else F32
        results.append(_result(nodes, scale_shape, element, site))
    op = composite or (ops.QuantStatic if scales is None else ops.Quant)
    anchor = in_order([codes, *(node for nodes in scales or () for node in nodes)])[0].op
    operands = (x, *quantization.operands)
    return Step(
        op,
        operands,
        tuple(results),
        quantization.attributes,
        covered_ops(site, operands),
        anchor,
        codes.op.location,
        frozenset(site),
    )
