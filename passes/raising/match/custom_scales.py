"""Matches a quantiser whose scale is any elementwise function of each row's or group's largest magnitude.

`norm.quant` has one formula, in f32. Libraries also round their scales to 16 bits or to powers of two, or
build them from bits. Such a quantiser becomes `norm.amax`, the model's arithmetic, and
`norm.quant_static`.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.building import Composite
from norm_mlir.dialect.rewriting import name_of, producer, users
from norm_mlir.dialect.types import E5M2, F32, I1, I8, Element, Shape
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import REACH, Kind, Node, NodeGraph, rounded
from norm_mlir.passes.raising.match import extrema
from norm_mlir.passes.raising.match.quantization import (
    FORMATS,
    QuantMatch,
    count_groups,
    norm_result,
    rows_with_groups,
)
from norm_mlir.passes.raising.match.tracing import (
    Miss,
    ancestors,
    constant_of,
    copies,
    in_order,
    require_private,
    unviewed,
)
from norm_mlir.passes.raising.match.transcription import Grain, Term, Transcription
from norm_mlir.passes.raising.read import ANNOTATIONS, SIZE_QUERIES
from norm_mlir.passes.raising.read.promotion import SATURATES


def match_custom_scales(codes: Node, graph: NodeGraph, norms: Mapping[Node, Shape]) -> QuantMatch | None:
    """Matches a quantisation that ends in `codes`. `norms` maps each norm's result to its shape."""
    if codes.kind is not Kind.CAST or codes.element not in FORMATS or codes.value is None:
        return None
    if codes.operands[0].element == codes.element or (reduction := _reduction_behind(codes)) is None:
        return None
    values, size = extrema.source_of(reduction), reduction.operands[0].shape[-1]
    source = norm_result(values, norms) or values
    rows = norms.get(source) or rows_with_groups(values, (size,))
    if not rows or not shapes.regroups(codes.shape, rows) or not (groups := count_groups(rows[-1], size)):
        return None
    program, format_ = Transcription(values, rows, size, groups), FORMATS[codes.element]
    encoded = _encode(codes, format_, program)
    _extend(program)
    site = {*program.nodes, codes}
    scales = [node for node in in_order(program.terms) if program.terms[node].grain is Grain.GROUP]
    for node in scales:
        node.readers += _borrowing_shape(node, site, graph)
    kept = [node for node in scales if node.value is not None and (node.readers or set(node.users) - site)]
    # Another kernel reads the narrowest copy of a scale, so that must be among the results too.
    sources = {copy for node in kept for copy in copies(node, [Kind.VIEW]) if copy.value is not None}
    kept = [node for node in scales if node in kept or node in sources]
    require_private(site - {codes, *kept}, site)
    first = in_order([codes, *kept])[0].op
    for operand in program.operands:
        maker = producer(operand.source)
        if maker and maker.operation.block == first.operation.block and not maker.is_before_in_block(first):
            raise Miss(codes, "it reads a number that is computed after its scale")
    results: dict[Term, list[Node]] = {encoded: [codes]}
    for node in kept:
        results.setdefault(program.stored(node), []).append(node)
    composite = Composite(ops.Quant, tuple(program.parts), tuple(term.number for term in results))
    scale_nodes = tuple(map(tuple, results.values()))[1:]
    operands = tuple(program.operands)
    return QuantMatch(source, rows, codes, format_, operands, {}, tuple(site), scale_nodes, groups, composite)


def _reduction_behind(codes: Node) -> Node | None:
    """Returns the last reduction before `codes`, if it measures the rows of a tensor that is then scaled."""
    nodes = ancestors(codes, lambda node: not node.axes, limit=8 * REACH)
    reductions = [node for node in in_order(nodes) if node.axes]
    if not reductions or (last := reductions[-1]).kind not in (Kind.AMAX, Kind.AMIN):
        return None
    x, whole = unviewed(extrema.source_of(last)), last.operands[0].shape
    if last.axes != (len(whole) - 1,) or not any(extrema.match(node) for node in nodes):
        return None
    products = (node for node in nodes if node.kind in (Kind.MUL, Kind.DIV))
    return last if any(unviewed(each) is x for node in products for each in node.operands) else None


def _encode(codes: Node, format_: Element, program: Transcription) -> Term:
    """Translates the scaled values and their conversion, which does the last clamp and rounding if it can."""
    assert format_.limits is not None
    low, high = format_.limits
    scaled, least, greatest, is_nearest = codes.operands[0], -math.inf, math.inf, False
    passed: list[Node] = []
    while scaled.is_float and scaled.element != "f64" and len(passed) < REACH:
        *views, node = copies(scaled, [Kind.VIEW])
        operand, number = node.operands[0] if node.operands else node, None
        if len(node.operands) == 2:
            number = constant_of(node.operands[1])
        if node.kind in (Kind.MAX, Kind.MIN) and number is not None and number % 1 == 0:
            limit = min(max(rounded(number, node.element), least), greatest)
            least, greatest = (limit, greatest) if node.kind is Kind.MAX else (least, limit)
        elif format_ is not I8 or not (node.kind is Kind.ROUND or (node.kind is Kind.ADD and number == 0)):
            break
        if operand.shape != node.shape or node.element == "f64":
            break
        is_nearest |= node.kind is Kind.ROUND
        scaled, passed = operand, [*passed, *views, node]
    attributes: dict[str, Any] = {"qmax": greatest} if 1 <= greatest == -least <= high else {}
    is_bounded = low <= least and greatest <= high
    # An integer beyond its range is undefined in PyTorch, so the conversion may saturate.
    saturates = is_bounded or format_ is I8 or SATURATES in codes.op.attributes
    if saturates and (attributes or (least <= low and high <= greatest)):
        program.nodes.update(passed)
    else:
        scaled, attributes, is_nearest = codes.operands[0], {}, False
    term = program.term(scaled)
    if term.grain is not Grain.COLUMN:
        raise Miss(codes, "its codes do not follow from the values that give its scale")
    if term.element is not F32:
        term = program.converted(program.converted(term, "i8" if format_ is I8 else "f32"), "f32")
    if format_ is I8 and not is_nearest:
        attributes["rounding"] = "toward_zero"
    return program.encode(term if saturates else _overflowing(term, codes, program), format_, attributes)


def _overflowing(scaled: Term, codes: Node, program: Transcription) -> Term:
    """Returns `scaled` with a NaN wherever PyTorch's cast to fp8 gives one. A kernel's cast saturates."""
    format_ = FORMATS[codes.element]
    assert format_.limits is not None and format_.minifloat is not None
    largest = format_.limits[1]
    # Infinity has no saturating conversion. A scale cut from amax's bits counts on a compiler that saturates.
    if format_ is E5M2 or any(node.kind is Kind.BITCAST for node in program.nodes):
        raise Miss(codes, f"its cast to {format_} may overflow; clamp to {-largest:g} and {largest:g}")
    tie = largest + 2.0 ** (math.frexp(largest)[1] - format_.minifloat.mantissa - 2)
    is_tie_finite = np.isfinite(np.float32(tie).astype(format_.dtype))
    predicate = arith.CmpFPredicate.OGT if is_tie_finite else arith.CmpFPredicate.OGE
    is_over = program.add("arith.cmpf", I1, program.add("math.absf", F32, scaled), tie, predicate=predicate)
    return program.add("arith.select", F32, is_over, math.nan, scaled)


def _extend(program: Transcription) -> None:
    """Adds what the model computes from the scales and constants alone, such as a stored inverse."""
    pending = [node for node in in_order(program.terms) if program.terms[node].grain is Grain.GROUP]
    for scale in pending:
        for user in _results_of_users(scale):
            if user in program.nodes or not all(node in pending for node in _inputs_of_op(user)):
                continue
            before = list(program.parts), dict(program.terms), set(program.nodes), list(program.operands)
            try:
                is_taken = program.term(user).grain is Grain.GROUP and program.operands == before[3]
            except Miss:
                is_taken = False
            if is_taken and len(pending) < 4 * REACH:
                pending.append(user)
            else:
                program.parts, program.terms, program.nodes, program.operands = before


def _inputs_of_op(result: Node) -> list[Node]:
    """Returns the nodes, other than constants, that the op which gives `result` reads."""
    reached = ancestors(result, lambda node: node is result or (node.op is result.op and node.value is None))
    return [node for node in reached[1:] if node.value is not None and constant_of(node) is None]


def _results_of_users(node: Node) -> Iterator[Node]:
    for user in node.users[:REACH]:
        yield from _results_of_users(user) if user.value is None else [user]


def _borrowing_shape(node: Node, site: Collection[Node], graph: NodeGraph) -> list[ir.OpView]:
    """Returns the ops like `zeros_like` that take the shape of `node` for a tensor that is used outside.

    Unless the kernel stores `node`, they keep the whole of the model's computation of it alive.
    """
    inside = {each.op.operation for each in site}

    def is_constant(op: ir.OpView) -> bool:
        found = graph.by_value.get(op.results[0]) if len(op.results) == 1 else None
        return found is not None and constant_of(found) is not None

    def is_needed(op: ir.OpView) -> bool:
        if is_constant(op):
            return any(map(is_needed, users(op.result)))
        return op.operation not in inside and name_of(op) not in (*ANNOTATIONS, *SIZE_QUERIES)

    return [] if node.value is None else [op for op in users(node.value) if is_constant(op) and is_needed(op)]
