"""Rewrites the ops on tiles for which the upstream conversions would generate poor code for a CPU."""

from collections.abc import Sequence

from norm_mlir.dialect.bindings import ir, ub, vector
from norm_mlir.dialect.rewriting import ERASE, pattern
from norm_mlir.dialect.values import Value, fma, from_elements, when
from norm_mlir.lowering.threads.reduce import by_halves
from norm_mlir.lowering.tiles.elements import combiner_of
from norm_mlir.lowering.tiles.memory import ROWS
from norm_mlir.lowering.tiles.tile import is_transposed


def lower_tiles(kernel: ir.OpView, lanes: int) -> None:
    """`lanes` is the number of f32 in a register."""
    _contract(kernel, lanes)
    _reduce(kernel)
    _gather(kernel)
    _scatter(kernel)


def _at(tile: ir.Value, *position: int) -> Value:
    return Value(vector.extract(tile, [], list(position)))


def _rows(tile: ir.Value) -> list[Value]:
    return [_at(tile, row) for row in range(tile.type.shape[0])]


def _stacked(rows: Sequence[Value]) -> Value:
    tile = ub.poison(ir.VectorType.get([len(rows), rows[0].lanes], rows[0].element))
    for number, row in enumerate(rows):
        tile = vector.insert(row.ir, tile, [], [number])
    return Value(tile)


@pattern("vector.contract")
def _contract(op: ir.OpView, lanes: int) -> Value:
    """Multiplies along whichever axis of the right operand is adjacent in memory, so that none is moved."""
    wide = op.result.type.element_type
    left, right = ([row.to(wide) for row in _rows(each)] for each in (op.lhs, op.rhs))
    totals = _rows(op.acc)
    if not is_transposed(op):
        for k, row in enumerate(right):
            totals = [fma(_at(own.ir, k), row, total) for own, total in zip(left, totals)]
        return _stacked(totals)
    starts = range(0, left[0].lanes, lanes)
    lefts, rights = (
        [[row.pick(range(at, at + lanes)) for at in starts] for row in each] for each in (left, right)
    )

    def dot(first: Sequence[Value], second: Sequence[Value]) -> Value:
        total = first[0] * second[0]
        for a, b in zip(first[1:], second[1:]):
            total = fma(a, b, total)
        return total

    dots = [[dot(own, column) for own in lefts] for column in rights]
    return _stacked([total + _sums(own) for total, own in zip(totals, zip(*dots))])


def _sums(vectors: Sequence[Value]) -> Value:
    """Returns a vector of each vector's sum. Their number is a power of two."""
    count = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2])
        vectors = [Value(vector.shuffle(a.ir, b.ir, list(range(2 * a.lanes)))) for a, b in pairs]
        vectors = [_add_neighbours(each) if each.lanes > count else each for each in vectors]
    (total,) = vectors
    while total.lanes > count:
        total = _add_neighbours(total)
    return total


def _add_neighbours(values: Value) -> Value:
    return values.pick(range(0, values.lanes, 2)) + values.pick(range(1, values.lanes, 2))


@pattern("vector.multi_reduction")
def _reduce(op: ir.OpView) -> Value:
    combine, rows = combiner_of(op), _rows(op.source)
    if list(op.reduction_dims) == [1]:
        rows = [from_elements([by_halves(row, combine) for row in rows])]
    total = Value(op.acc)
    for row in rows:
        total = combine(total, row)
    return total


@pattern("vector.gather")
def _gather(op: ir.OpView) -> Value:
    rows, columns = op.result.type.shape
    width = columns if ROWS in op.attributes else 1
    type_ = ir.VectorType.get([width], op.result.type.element_type)

    def load(row: int, column: int) -> Value:
        offset = _at(op.indices, row, column) + Value(op.offsets[0])
        return Value(vector.load(type_, op.base, [offset.ir]))

    if width == columns:
        return _stacked([load(row, 0) for row in range(rows)])
    return _stacked([from_elements([_at(load(r, c).ir, 0) for c in range(columns)]) for r in range(rows)])


@pattern("vector.scatter")
def _scatter(op: ir.OpView) -> object:
    for number, row in enumerate(_rows(op.valueToStore)):
        width = row.lanes if ROWS in op.attributes else 1
        for column in range(0, row.lanes, width):
            with when(_at(op.mask, number, column)):
                offset = _at(op.indices, number, column) + Value(op.offsets[0])
                vector.store(row.pick(range(column, column + width)).ir, op.base, [offset.ir])
    return ERASE
