"""Recognises a rotary embedding, however its columns are moved, and restates it as one `TURN` node.

Each column of a candidate result is followed back through slices, concatenations and reshapes of the last
axes. The candidate is a rope if every column is either copied from one tensor x, or is the sum of two
products, one of that column of x and one of its partner. So no list of spellings is needed.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from norm_mlir.dialect import columns
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.reference.interval import Array
from norm_mlir.passes.raising.graph import LONGEST_ROTATION, STORABLE, Kind, Node, NodeGraph, holds
from norm_mlir.passes.raising.match.tracing import ancestors
from norm_mlir.passes.raising.read.moves import Read, Rows, Sources, moved, sources_of, whole_row

_MOST_NODES = 100
"""The most nodes that one rope may be spelt with."""


class _Product(NamedTuple):
    element: str
    factors: list[Sources]


class _Sum(NamedTuple):
    """Some columns of the result, and the two products that are added up for them."""

    columns: Array
    products: list[_Product]


def restate_rope(graph: NodeGraph, value: ir.Value) -> None:
    """Binds `value` to a new `TURN` node if the nodes that compute it are a rotary embedding."""
    root = graph.by_value.get(value)
    if root is None or not _is_candidate(root) or not (sums := _sums(root)):
        return
    candidates = [
        node
        for factor in sums[0].products[0].factors
        for node, axes in factor
        if axes == 1 and node.shape == root.shape and _is_stored(node)
    ]
    for x in sorted(candidates, key=lambda node: node.position):
        if found := _match(root, x, sums):
            root.value = None
            graph.bind(value, _turn(graph, root, x, *found))
            return


def _turn(graph: NodeGraph, root: Node, x: Node, tables: list[Rows], attributes: dict[str, Any]) -> Node:
    leaves = [x, *(node for node, _ in tables)]
    turn = graph.turn([x, *(graph.as_rows(*table) for table in tables)], root.element, attributes)
    behind = ancestors(root, lambda node: node not in leaves, _MOST_NODES)
    turn.spelling = [node for node in behind if node not in leaves]
    return turn


def _is_candidate(node: Node) -> bool:
    length = node.shape[-1] if node.shape else None
    if not length or length % 2 or length > LONGEST_ROTATION or node.element not in STORABLE:
        return False
    if node.kind is Kind.VIEW:
        return 2 in node.operands[0].shape[-2:] and node.operands[0].shape[-1] != length
    if node.kind in (Kind.ADD, Kind.SUB):  # With `norm.rotate` on whole rows, these are just neighbours.
        kinds = [each.kind for each in ancestors(node, lambda _: True, limit=24)]
        return Kind.ROTATE not in kinds[:9] and (Kind.JOIN in kinds or Kind.SLICE in kinds)
    return node.kind is Kind.JOIN


def _is_stored(node: Node) -> bool:
    return node.value is not None and node.element in STORABLE


def _sums(root: Node) -> list[_Sum]:
    """Returns the parts of `root` that are a sum of two products, rounded only to its own type."""
    found, pending = [], [whole_row(root)]
    for read in itertools.islice(pending, _MOST_NODES):
        node = read.node
        if node.element not in STORABLE or not holds(node.element, root.element) or read.sign < 0:
            continue
        if node.kind in (Kind.TURN, Kind.CAST):
            pending.append(read._replace(node=(node.spelling or node.operands)[0]))
        elif node.kind in (Kind.ADD, Kind.SUB):
            signs = (1, -1 if node.kind is Kind.SUB else 1)
            terms = (read.into(operand, sign) for operand, sign in zip(node.operands, signs))
            products = [product for term in terms if (product := _product(term, root))]
            found += [_Sum(read.columns, products)] if len(products) == 2 else []
        else:
            pending += moved(read)
    return found


def _product(read: Read, root: Node) -> _Product | None:
    for _ in range(_MOST_NODES):
        if len(before := moved(read)) != 1:
            break
        (read,) = before
    if read.node.kind is not Kind.MUL or read.node.element not in STORABLE:
        return None
    first, second = read.node.operands
    factors = (read.into(first), read.into(second, read.sign))  # The product's sign goes to one factor.
    return _Product(read.node.element, [sources_of(factor, root.shape[-1] or 0) for factor in factors])


def _match(root: Node, x: Node, sums: Sequence[_Sum]) -> tuple[list[Rows], dict[str, Any]] | None:
    """Returns the cosines, the sines and the attributes of the `norm.turn` of `x` that equals `root`."""
    length, turned = root.shape[-1] or 0, np.sort(np.concatenate([each.columns for each in sums]))
    start, width = int(turned[0]), len(turned)
    elements = {product.element for each in sums for product in each.products}
    if width % 2 or turned[-1] != start + width - 1 or len(elements) > 1:
        return None
    others = np.setdiff1d(np.arange(length), turned)
    if (sources_of(whole_row(root), length)[x, 1][others] != others + 1).any():
        return None
    if not (terms := _terms(x, sums, length)):
        return None
    read = np.stack([of_x[turned] for of_x, _ in terms])
    attributes: dict[str, Any] = {"start": start or None, "width": width if width < length else None}
    attributes["round_products"] = None if elements == {"f32"} else STORABLE[elements.pop()]
    for style in columns.PAIRINGS:
        own, partner, is_first = columns.pairs(style, width)
        is_own = np.abs(read) - 1 == start + own
        if not (is_own | (np.abs(read) - 1 == start + partner)).all() or (is_own[0] == is_own[1]).any():
            continue
        cosines, sines = (_tables(terms, turned, chosen) for chosen in (is_own[0], is_own[1]))
        cos = next((each for each in cosines if (each[2] > 0).all()), None)
        patterns = {"first": is_first, "second": ~is_first, "neither": np.zeros(width, bool)}
        for (sin, sin_columns, signs), negate in itertools.product(sines, patterns):
            if cos and ((signs < 0) == patterns[negate]).all():
                attributes |= {"style": style, "negate": None if negate == "first" else negate}
                return [cos[0], sin], attributes | {"cos_columns": cos[1], "sin_columns": sin_columns}
    return None


def _terms(x: Node, sums: Sequence[_Sum], length: int) -> list[tuple[Array, Sources]]:
    """Returns, for the first products and for the second, what they read of x and of their other factor."""
    terms = [
        (np.zeros(length, int), defaultdict[Rows, Array](lambda: np.zeros(length, int))) for _ in range(2)
    ]
    for each in sums:
        for (of_x, tables), product in zip(terms, each.products):
            ways = (product.factors, product.factors[::-1])
            if not (way := next((way for way in ways if way[0][x, 1][each.columns].all()), None)):
                return []
            of_x += way[0][x, 1]
            for rows, places in way[1].items():
                tables[rows] += places
    return [*terms]


def _tables(
    terms: Sequence[tuple[Array, Sources]], turned: Array, in_first: Array
) -> Iterator[tuple[Rows, ir.Attribute, Array]]:
    """Yields each tensor that could be the factor, earliest first, with its column map and each term's sign.

    For each turned column, `in_first` says whether the factor stands in the first product or in the second.
    """
    (first_x, first), (second_x, second) = terms
    signs = np.sign(np.where(in_first, first_x[turned], second_x[turned]))
    for rows in sorted(dict.fromkeys([*first, *second]), key=lambda rows: rows[0].position):
        places = np.where(in_first, first[rows][turned], second[rows][turned])
        if places.all() and _is_stored(rows[0]) and (fitted := columns.fit(np.abs(places) - 1)) is not None:
            yield rows, ir.AffineMapAttr.get(fitted), signs * np.sign(places)
