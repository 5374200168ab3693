"""Rewrites the ops on tiles for which the upstream conversions would generate poor code for a CPU."""

import functools
from collections.abc import Sequence

from norm_mlir.dialect.bindings import ir, ub, vector
from norm_mlir.dialect.rewriting import ERASE, pattern, retype
from norm_mlir.dialect.values import Value, fma, from_elements, when
from norm_mlir.lowering.threads.reduce import by_halves
from norm_mlir.lowering.tiles.elements import combiner_of
from norm_mlir.lowering.tiles.memory import ROWS
from norm_mlir.lowering.tiles.tile import is_transposed

_PIECE = 16
"""A tile's rows are cut into pieces of this length, since LLVM would take a row of 96 apart by element."""


def lower_tiles(kernel: ir.OpView) -> None:
    retype(kernel, _in_pieces)
    for rewrite in (_extract, _contract, _reduce, _gather, _scatter):
        rewrite(kernel)


def _in_pieces(type_: ir.Type) -> ir.Type:
    if not isinstance(type_, ir.VectorType) or type_.rank != 2:
        return type_
    rows, columns = type_.shape
    return ir.VectorType.get([rows, max(columns // _PIECE, 1), min(columns, _PIECE)], type_.element_type)


def _at(tile: ir.Value, *position: int) -> Value:
    return Value(vector.extract(tile, [], list(position)))


def _pieces(tile: ir.Value) -> list[list[Value]]:
    rows, pieces, _ = tile.type.shape
    return [[_at(tile, row, piece) for piece in range(pieces)] for row in range(rows)]


def _assembled(type_: ir.Type, rows: Sequence[Sequence[Value]]) -> Value:
    tile = ub.poison(type_)
    for number, row in enumerate(rows):
        for position, piece in enumerate(row):
            tile = vector.insert(piece.ir, tile, [], [number, position])
    return Value(tile)


@pattern("vector.extract")
def _extract(op: ir.OpView) -> Value:
    row, column = op.static_position
    return _at(op.source, row, *divmod(column, _PIECE))


@pattern("vector.contract")
def _contract(op: ir.OpView) -> Value:
    """Multiplies along whichever axis of the right operand is adjacent in memory, so that none is moved."""
    wide, totals = op.result.type.element_type, _pieces(op.acc)
    left, right = ([[piece.to(wide) for piece in row] for row in _pieces(each)] for each in (op.lhs, op.rhs))
    if is_transposed(op):
        dots = zip(*([_dot(own, column) for own in left] for column in right))
        sums = [[_sums(own[at : at + _PIECE]) for at in range(0, len(own), _PIECE)] for own in dots]
        return _assembled(op.result.type, sums) + Value(op.acc)
    factors = [[element for piece in row for element in piece.elements()] for row in left]
    for position in range(len(right[0])):
        for k, row in enumerate(right):
            for total, own in zip(totals, factors):
                total[position] = fma(own[k], row[position], total[position])
    return _assembled(op.result.type, totals)


def _dot(first: Sequence[Value], second: Sequence[Value]) -> Value:
    total = first[0] * second[0]
    for a, b in zip(first[1:], second[1:]):
        total = fma(a, b, total)
    return total.pick(range(_PIECE // 2)) + total.pick(range(_PIECE // 2, _PIECE))


def _sums(vectors: Sequence[Value]) -> Value:
    """Returns a vector of each vector's sum. They are at least as many as their lanes, and a power of two."""
    count = len(vectors)
    while len(vectors) > 1:
        halves = len(vectors) * vectors[0].lanes > count
        joined = (
            vector.shuffle(a.ir, b.ir, list(range(2 * a.lanes))) for a, b in zip(vectors[::2], vectors[1::2])
        )
        vectors = [_add_neighbours(Value(each)) if halves else Value(each) for each in joined]
    return vectors[0]


def _add_neighbours(values: Value) -> Value:
    return values.pick(range(0, values.lanes, 2)) + values.pick(range(1, values.lanes, 2))


@pattern("vector.multi_reduction")
def _reduce(op: ir.OpView) -> Value:
    combine, rows = combiner_of(op), _pieces(op.source)
    if list(op.reduction_dims) == [1]:
        rows = [[from_elements([by_halves(functools.reduce(combine, row), combine) for row in rows])]]
    return functools.reduce(combine, (piece for (piece,) in rows), Value(op.acc))


@pattern("vector.gather")
def _gather(op: ir.OpView) -> Value:
    rows, pieces, width = op.result.type.shape

    def load(offset: Value, count: int) -> Value:
        type_ = ir.VectorType.get([count], op.result.type.element_type)
        return Value(vector.load(type_, op.base, [(offset + Value(op.offsets[0])).ir]))

    def piece(row: int, position: int) -> Value:
        if ROWS in op.attributes:
            return load(_at(op.indices, row, 0, 0) + position * width, width)
        return from_elements([load(at, 1).elements()[0] for at in _at(op.indices, row, position).elements()])

    return _assembled(op.result.type, [[piece(row, at) for at in range(pieces)] for row in range(rows)])


@pattern("vector.scatter")
def _scatter(op: ir.OpView) -> object:
    """A CPU has one wave, so the mask of a scatter of rows is the same along a whole row."""
    for number, row in enumerate(_pieces(op.valueToStore)):
        if ROWS not in op.attributes and (len(row), row[0].lanes) != (1, 1):
            return None
        with when(_at(op.mask, number, 0, 0)):
            start = _at(op.indices, number, 0, 0) + Value(op.offsets[0])
            for position, piece in enumerate(row):
                vector.store(piece.ir, op.base, [(start + position * _PIECE).ir])
    return ERASE
