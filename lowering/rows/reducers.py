"""Emits each kind of `norm.reduce`, which accumulates over a row's chunks and then across one vector."""

from collections.abc import Callable

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import arith, ir, vector
from norm_mlir.dialect.rewriting import producer
from norm_mlir.dialect.values import Value, constant, f32, fma, integer, select
from norm_mlir.lowering.rows.chunks import Chunk, ChunkedRow
from norm_mlir.passes.targets import find_target

Evaluate = Callable[[ir.Value, Chunk], Value]


def add_terms(total: Value, terms: ir.Value, chunk: Chunk, evaluate: Evaluate) -> Value:
    if (product := producer(terms, "arith.mulf")) is None:
        return total + evaluate(terms, chunk)
    return fma(evaluate(product.lhs, chunk), evaluate(product.rhs, chunk), total)


class Reducer:
    combiner = vector.CombiningKind.ADD

    def __init__(self, op: ops.Reduce, row: ChunkedRow, evaluate: Evaluate) -> None:
        self.op, self._row, self._evaluate = op, row, evaluate
        self._x = op.operands[0]

    def start(self) -> list[Value]:
        """Returns the state that runs through the pass, if the reduction has any."""
        return []

    def step(self, chunks: list[Chunk], state: list[Value]) -> list[Value]:
        return state

    def partial(self, state: list[Value], centre: Value | None) -> Value:
        """Returns the vector that is left for `combiner` to reduce."""
        return state[0].to(f32())

    def finish(self, total: Value) -> Value:
        return total / _to_float(self._row.length)

    def _zero(self, running: bool = False) -> Value:
        """Returns a vector of -0, the identity of addition. A `running` sum is f64 under `wide_sums`."""
        element = ir.F64Type.get() if running and self._row.schedule.wide_sums else f32()
        return constant(-0.0, self._row.vector_of(element))


class _Mean(Reducer):
    def start(self) -> list[Value]:
        return [self._zero(running=True)]

    def step(self, chunks: list[Chunk], state: list[Value]) -> list[Value]:
        # Summing a step's chunks apart from the running sum keeps a long row's rounding error small.
        apart = not self._row.schedule.resident
        total = self._zero() if apart else state[0]
        for chunk in chunks:
            total = _inside(chunk, add_terms(total, self._x, chunk, self._evaluate), total)
        return [state[0] + total.to(state[0].element) if apart else total]


class _Sum(_Mean):
    def finish(self, total: Value) -> Value:
        return total


class _OfBits(Reducer):
    """A reduction whose partial results are combined as integers."""

    def start(self) -> list[Value]:
        return [constant(0, self._row.vector_of(f32()))]

    def step(self, chunks: list[Chunk], state: list[Value]) -> list[Value]:
        (total,) = state
        for chunk in chunks:
            total = _inside(chunk, self._update(total, self._evaluate(self._x, chunk)), total)
        return [total]

    def _update(self, total: Value, values: Value) -> Value:
        raise NotImplementedError

    def partial(self, state: list[Value], centre: Value | None) -> Value:
        return state[0].bitcast(integer(32))

    def finish(self, total: Value) -> Value:
        return total.bitcast(f32())


class _Or(_OfBits):
    combiner = vector.CombiningKind.OR

    def _update(self, total: Value, values: Value) -> Value:
        return (total.bitcast(integer(32)) | values.bitcast(integer(32))).bitcast(f32())


class _Amax(_OfBits):
    """The largest magnitude, as a cheap integer maximum: magnitudes order as their bits, with NaN on top."""

    combiner = vector.CombiningKind.MAXUI

    def _update(self, total: Value, values: Value) -> Value:
        magnitudes, kind = abs(values), _maximum_for(self.op, self._row)
        if kind == vector.CombiningKind.MAXUI:
            return total.bitcast(integer(32)).maximum(magnitudes.bitcast(integer(32))).bitcast(f32())
        return total.maxnum(magnitudes) if kind == vector.CombiningKind.MAXNUMF else total.maximum(magnitudes)


def _maximum_for(op: ops.Reduce, row: ChunkedRow) -> vector.CombiningKind:
    """Picks a float maximum where one serves, because that takes the absolute value for free."""
    if op.option("kind") == "amaxnum":
        return vector.CombiningKind.MAXNUMF
    is_native = find_target(row.schedule.target).native_maximum
    return vector.CombiningKind.MAXIMUMF if is_native else vector.CombiningKind.MAXUI


class _CentredVariance(Reducer):
    """The variance of a row in registers, which waits for the mean and then subtracts it."""

    def partial(self, state: list[Value], centre: Value | None) -> Value:
        assert centre is not None

        def add_squares(chunks: list[Chunk], state: list[Value]) -> list[Value]:
            (total,) = state
            for chunk in chunks:
                centred = self._evaluate(self._x, chunk) - centre
                total = _inside(chunk, fma(centred, centred, total), total)
            return [total]

        return self._row.sweep([self._zero()], add_squares)[0]


class _WelfordVariance(Reducer):
    """The variance in a loop, where each position in a chunk keeps its own mean and squared deviations.

    This is Welford's update, taking a step's chunks as one batch by the formula of Chan, Golub and LeVeque.
    """

    def start(self) -> list[Value]:
        return [self._zero(), self._zero(running=True)]

    def step(self, chunks: list[Chunk], state: list[Value]) -> list[Value]:
        mean, squares = state
        values = [self._evaluate(self._x, chunk) for chunk in chunks]
        batch_mean = _pairwise_sum(values) / len(values)
        seen = _to_float(chunks[0].column // self._row.schedule.chunk_length)
        share = len(values) / (seen + len(values))
        delta = batch_mean - mean
        added = delta * (seen * share) * delta
        for value in values if len(values) > 1 else []:
            deviation = value - batch_mean
            added = fma(deviation, deviation, added)
        # Only a step of one chunk is ever masked.
        updated = fma(delta, share, mean), squares + added.to(squares.element)
        return [_inside(chunks[0], new, old) for new, old in zip(updated, state)]

    def partial(self, state: list[Value], centre: Value | None) -> Value:
        assert centre is not None
        mean, squares = state
        row, size = self._row, self._row.schedule.chunk_length
        whole = _to_float(row.length // size).broadcast(mean.type)
        count = select(row.mask(row.length % size), whole + 1, whole)
        offset = mean - centre
        return fma(count * offset, offset, squares.to(f32()))


def reducer_for(op: ops.Reduce, row: ChunkedRow, evaluate: Evaluate) -> Reducer:
    variance = _CentredVariance if row.schedule.resident else _WelfordVariance
    kinds = {"mean": _Mean, "sum": _Sum, "amax": _Amax, "amaxnum": _Amax, "or": _Or, "variance": variance}
    return kinds[op.option("kind")](op, row, evaluate)


def reduce_groups(op: ops.Reduce, row: ChunkedRow, chunk: Chunk, values: Value) -> Value:
    """Returns the amax of each group in a chunk."""
    size, magnitudes, kind = op.option("group_size"), abs(values), _maximum_for(op, row)
    if row.ends_inside(size):  # Any other group lies wholly inside the row or wholly outside it.
        magnitudes = _inside(chunk, magnitudes, constant(0, magnitudes.type))
    if kind == vector.CombiningKind.MAXUI:
        magnitudes = magnitudes.bitcast(integer(32))
    groups = values.lanes // size
    by_group = vector.shape_cast(ir.VectorType.get([groups, size], magnitudes.element), magnitudes.ir)
    zeros = constant(0, ir.VectorType.get([groups], magnitudes.element))
    amax = Value(vector.multi_reduction(kind, by_group, zeros.ir, [1]))
    return amax if amax.is_float else amax.bitcast(f32())


def spread_groups(values: Value, size: int) -> Value:
    """Repeats each group's value for each of its columns."""
    upright = vector.shape_cast(ir.VectorType.get([values.lanes, 1], values.element), values.ir)
    repeated = vector.broadcast(ir.VectorType.get([values.lanes, size], values.element), upright)
    return Value(vector.shape_cast(ir.VectorType.get([values.lanes * size], values.element), repeated))


def _pairwise_sum(values: list[Value]) -> Value:
    """Adds as a tree, which is exact for a power of two of equal values."""
    half = len(values) // 2
    return _pairwise_sum(values[:half]) + _pairwise_sum(values[half:]) if half else values[0]


def _inside(chunk: Chunk, new: Value, old: Value) -> Value:
    return new if chunk.mask is None else select(chunk.mask, new, old)


def _to_float(count: Value) -> Value:
    return count.apply(arith.index_castui, integer(32)).apply(arith.uitofp, f32())
