"""Rewrites the ops on tiles for which the upstream conversions would generate poor code for a CPU."""

import functools
from collections.abc import Iterable, Sequence

from norm_mlir.dialect.bindings import ir, memref, ub, vector
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import ERASE, body_of, name_of, pattern, producer, retype
from norm_mlir.dialect.values import Value, constant, fma, from_elements, index, loop, when, with_element
from norm_mlir.lowering.threads.reduce import by_halves
from norm_mlir.lowering.tiles.elements import combiner_of
from norm_mlir.lowering.tiles.layouts import CASTS
from norm_mlir.lowering.tiles.memory import ROWS
from norm_mlir.lowering.tiles.tile import is_transposed
from norm_mlir.passes.base import run_upstream

_PIECE = 16
"""A tile's rows are cut into pieces of this length, since LLVM would take a row of 96 apart by element."""


def lower_tiles(kernel: ir.OpView) -> None:
    retype(kernel, _in_pieces)
    _extract(kernel)
    _contract(kernel, kernel)
    _reduce(kernel)
    _scatter(kernel)
    run_upstream("trivial-dce", kernel)
    _gather(kernel)
    # With a frame pointer LLVM can align the stack, and so the vectors that it spills.
    kernel.attributes["llvm.frame_pointer"] = ir.Attribute.parse("#llvm.framePointerKind<all>")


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
def _contract(op: ir.OpView, kernel: ir.OpView) -> Value:
    """Multiplies along whichever axis of the right operand is adjacent in memory, so that none is moved.

    The operand is loaded where it is used. Both forms are loops, since a whole tile's instructions would
    not fit the cache of decoded ones, which ran three times as slowly.
    """
    wide, casts, source = op.result.type.element_type, list[ir.OpView](), op.rhs
    while cast := producer(source, *CASTS):
        casts.insert(0, cast)
        source = cast.operands[0]
    if (load := producer(source, "vector.gather")) is None or ROWS not in load.attributes:
        raise IRError.at(op, "on the CPU, a contraction's right operand must be rows that it gathers")
    count, pieces, _ = source.type.shape
    starts = [_at(load.indices, row, 0, 0) + Value(load.offsets[0]) for row in range(count)]
    left = [[piece.to(wide) for piece in row] for row in _pieces(op.lhs)]

    def fetch(offset: Value) -> Value:
        piece = vector.load(ir.VectorType.get([_PIECE], source.type.element_type), load.base, [offset.ir])
        for each in casts:
            type_ = with_element(piece.type, each.result.type.element_type)
            piece = ir.Operation.create(name_of(each), [type_], [piece]).result
        return Value(piece).to(wide)

    if is_transposed(op):
        offsets = _Stack(kernel, starts)
        dots = [
            _Stack(kernel, [constant(0, ir.VectorType.get([_PIECE // 2], wide))] * count, False) for _ in left
        ]

        def one_column(column: Value, state: list[Value]) -> list[Value]:
            start = offsets.load(column)
            for own, dot in zip(dots, _dots(left, (fetch(start + at * _PIECE) for at in range(pieces)))):
                own.store(column, dot)
            return state

        loop(index(0), index(count), 1, [], one_column)
        sums = [[_sums(own.values()[at : at + _PIECE]) for at in range(0, count, _PIECE)] for own in dots]
        return _assembled(op.result.type, sums) + Value(op.acc)
    totals = [_Stack(kernel, row) for row in _pieces(op.acc)]
    factors = [[element for piece in row for element in piece.elements()] for row in left]

    def one_piece(position: Value, state: list[Value]) -> list[Value]:
        sums = [own.load(position) for own in totals]
        for k, start in enumerate(starts):
            piece = fetch(start + position * _PIECE)
            sums = [fma(own[k], piece, total) for own, total in zip(factors, sums)]
        for own, total in zip(totals, sums):
            own.store(position, total)
        return state

    loop(index(0), index(pieces), 1, [], one_piece)
    return _assembled(op.result.type, [own.values() for own in totals])


class _Stack:
    """An array on the stack, through which a loop can index values."""

    def __init__(self, kernel: ir.OpView, values: Sequence[Value], are_stored: bool = True) -> None:
        with ir.InsertionPoint.at_block_begin(body_of(kernel)):
            self._array = memref.alloca(
                ir.MemRefType.get([len(values)], values[0].type), [], [], alignment=64
            )
        for position, value in enumerate(values if are_stored else ()):
            self.store(index(position), value)

    def load(self, position: Value) -> Value:
        return Value(memref.load(self._array, [position.ir]))

    def store(self, position: Value, value: Value) -> None:
        memref.store(value.ir, self._array, [position.ir])

    def values(self) -> list[Value]:
        return [self.load(index(position)) for position in range(self._array.type.shape[0])]


def _dots(left: Sequence[Sequence[Value]], right: Iterable[Value]) -> list[Value]:
    """Returns, for each row of `left`, a vector whose sum is its dot product with `right`."""
    totals: list[Value] = []
    for position, piece in enumerate(right):
        if totals:
            totals = [fma(row[position], piece, total) for row, total in zip(left, totals)]
        else:
            totals = [row[0] * piece for row in left]
    return [total.pick(range(_PIECE // 2)) + total.pick(range(_PIECE // 2, _PIECE)) for total in totals]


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
