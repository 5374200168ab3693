"""Reduces a row: within a thread, and on a GPU then across a wave and across the workgroup."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from norm_mlir.dialect.bindings import arith, gpu, ir, memref, vector
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import before, body_of, name_of, pattern, producer, replace, walk
from norm_mlir.dialect.sizes import power_of_two
from norm_mlir.dialect.values import (
    Value,
    fma,
    from_elements,
    index,
    integer,
    integer_attribute,
    number_of,
    select,
    when,
)

_PAIR = 2
_NARROW = 8
_DIRECT_WAVES = 8
"""Up to this many waves, each thread reads all their results. Beyond it, reducing again is less work."""


@dataclass(frozen=True)
class Combiner:
    """A commutative operation whose identity is 0."""

    name: str
    op: str
    combine: Callable[[Value, Value], Value]


_ADD = Combiner("add", "arith.addf", operator.add)
MAXUI = Combiner("maxui", "arith.maxui", Value.maximum)
COMBINERS = {each.name: each for each in (_ADD, MAXUI, Combiner("or", "arith.ori", operator.or_))}
"""The operations that each back end can reduce a wave by."""

FLOAT_MAXIMA = {"maxnumf": Value.maxnum, "maximumf": Value.maximum}


def combining_kind(reduction: ir.OpView) -> str:
    """Returns the name of the operation that a vector reduction combines by, such as `add`."""
    return str(reduction.attributes["kind"]).rstrip(">").rpartition("<")[2]


def combiner_of(op: ir.OpView, attribute: str) -> Combiner:
    spelling = str(op.attributes[attribute]).rstrip(">")
    for combiner in COMBINERS.values():
        if spelling.endswith((f"<{combiner.name}", f" {combiner.name}")):
            return combiner
    raise IRError.at(op, f"cannot reduce by {op.attributes[attribute]}; only by add, maxui and or")


def in_thread(values: Value, combiner: Combiner) -> Value:
    if values.lanes > _PAIR and values.lanes % _PAIR == 0:
        if combiner is MAXUI and _is_maximum_of_magnitudes(values.ir):
            return _SignedNarrower(combiner).reduce(values.ir)
        values = _Narrower(combiner).narrow(values.ir)
    return functools.reduce(combiner.combine, values.elements())


def by_halves(values: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Folds a vector onto itself while it is wide, which suits a CPU's registers."""
    while values.lanes > _NARROW and values.lanes % 2 == 0:
        half = values.lanes // 2
        values = combine(values.pick(range(half)), values.pick(range(half, 2 * half)))
    return functools.reduce(combine, values.elements())


class _Narrower:
    """Rebuilds the chain of ops that accumulated a vector so that it accumulates a pair instead.

    That frees all but two of the accumulator's registers, and a pair is what packed instructions take.
    """

    def __init__(self, combiner: Combiner) -> None:
        self._combiner = combiner
        self._done: dict[ir.Value, Value] = {}

    def narrow(self, wide: ir.Value) -> Value:
        """Returns a pair with the same reduction as `wide`."""
        if wide not in self._done:
            op = producer(wide)
            narrowed = None
            if op is not None:
                with before(op):
                    narrowed = self._follow(op)
            if narrowed is None:
                with _after(wide):
                    narrowed = functools.reduce(self._combine, _pairs(wide))
            self._done[wide] = narrowed
        return self._done[wide]

    def _follow(self, op: ir.OpView) -> Value | None:
        name, adds = name_of(op), self._combiner is _ADD
        if _is_zeros(op):
            return Value(op.source).broadcast(ir.VectorType.get([_PAIR], op.source.type))
        if name == "arith.select" and (mask := producer(op.condition, "vector.broadcast")):
            return select(Value(mask.source), self.narrow(op.true_value), self.narrow(op.false_value))
        if adds and name == "math.fma":
            total = self.narrow(op.c)
            for a, b in zip(_pairs(op.a), _pairs(op.b)):
                total = fma(a, b, total)
            return total
        if not adds and name == "arith.bitcast":
            return self.narrow(op.operands[0]).bitcast(op.result.type.element_type)
        maximum = FLOAT_MAXIMA.get(name.removeprefix("arith."))
        if maximum and self._combiner is MAXUI and producer(op.rhs, "math.absf"):
            return functools.reduce(maximum, _pairs(op.rhs), self.narrow(op.lhs))
        if name == self._combiner.op:
            return self._accumulate(self.narrow(op.lhs), op.rhs)
        return None

    def _accumulate(self, pair: Value, wide: ir.Value) -> Value:
        return functools.reduce(self._combiner.combine, _pairs(wide), pair)

    def _combine(self, a: Value, b: Value) -> Value:
        if self._combiner is not _ADD and a.is_float:  # Inside a bitcast; the reduction is still on the bits.
            return self._combiner.combine(a.bitcast(integer(32)), b.bitcast(integer(32))).bitcast(a.element)
        return self._combiner.combine(a, b)


class _SignedNarrower(_Narrower):
    """Narrows an integer maximum of float magnitudes, and drops its absolute values.

    The pair holds the signed and the unsigned maximum of the floats' own bits. Those are the largest positive
    and the largest negative value, NaN included. A chip with three-operand maxima then spends one instruction
    on an element, and not one and a half.
    """

    def reduce(self, wide: ir.Value) -> Value:
        positive, negative = self.narrow(wide).elements()
        return positive.maximum(negative & 0x7FFFFFFF)

    def _accumulate(self, pair: Value, wide: ir.Value) -> Value:
        positive, negative = pair.elements()
        for bits in Value(_signed_source(wide)).bitcast(integer(32)).elements():
            positive, negative = Value(arith.maxsi(positive.ir, bits.ir)), negative.maximum(bits)
        return from_elements([positive, negative])


def _is_maximum_of_magnitudes(wide: ir.Value) -> bool:
    """Returns whether `wide` is a chain of integer maxima of float magnitudes, perhaps masked, from 0."""
    masked_off: set[ir.Value] = set()
    while (op := producer(wide)) is not None and not _is_zeros(op):
        if name_of(op) == "arith.select" and producer(op.condition, "vector.broadcast"):
            masked_off.add(op.false_value)
            wide = op.true_value
        elif name_of(op) == "arith.bitcast" or (
            name_of(op) == "arith.maxui" and _signed_source(op.rhs) is not None
        ):
            wide = op.operands[0]
        else:
            return False
        masked_off.discard(wide)
    return op is not None and not masked_off


def _signed_source(bits: ir.Value) -> ir.Value | None:
    """Returns x if `bits` is the bits of `abs(x)`."""
    cast = producer(bits, "arith.bitcast")
    absolute = None if cast is None else producer(cast.operands[0], "math.absf")
    return None if absolute is None else absolute.operands[0]


def _is_zeros(op: ir.OpView) -> bool:
    return name_of(op) == "vector.broadcast" and number_of(op.result) == 0


def _after(value: ir.Value) -> ir.InsertionPoint:
    op = producer(value)
    return ir.InsertionPoint.at_block_begin(value.owner) if op is None else ir.InsertionPoint.after(op)


def _pairs(wide: ir.Value) -> list[Value]:
    return [Value(wide).pick([start, start + 1]) for start in range(0, Value(wide).lanes, _PAIR)]


def address_space(name: str) -> ir.Attribute:
    return ir.Attribute.parse(f"#gpu.address_space<{name}>")


def lower_reductions(kernel: ir.OpView, threads: int, wave: int, thread: Value) -> None:
    for group in _groups(kernel):
        combiners = [combiner_of(op, "kind") for op in group]
        with before(group[0]):
            totals = [in_thread(Value(op.vector), combiner) for op, combiner in zip(group, combiners)]
            totals = [
                in_wave(total, combiner, min(threads, wave)) for total, combiner in zip(totals, combiners)
            ]
            if threads > wave:
                totals = _in_workgroup(kernel, totals, combiners, threads // wave, wave, thread)
                if repeats(group[0]):  # The next row must not write the buffers before all have read them.
                    _barrier()
        for op, total in zip(group, totals):
            replace(op, [total.ir])


def repeats(op: ir.OpView) -> bool:
    """Returns whether `op` is in a loop of its kernel."""
    while name_of(op := op.parent) not in ("gpu.func", "scf.for"):
        pass
    return name_of(op) == "scf.for"


def _barrier() -> None:
    gpu.barrier(address_spaces=ir.ArrayAttr.get([address_space("workgroup")]))


def in_group(op: ir.OpView, magnitudes: Value, threads: int) -> Value:
    """Returns a group's largest magnitude, given this thread's. Lanes compare them as integers."""
    kind = combining_kind(op)
    if kind not in (FLOAT_MAXIMA if magnitudes.is_float else [MAXUI.name]):
        raise IRError.at(op, f"cannot reduce groups by {op.attributes['kind']}")
    if not magnitudes.is_float:
        return in_wave(by_halves(magnitudes, Value.maximum), MAXUI, threads)
    largest = by_halves(magnitudes, FLOAT_MAXIMA[kind]).bitcast(integer(32))
    return in_wave(largest, MAXUI, threads).bitcast(magnitudes.element)


def _groups(kernel: ir.OpView) -> list[list[ir.OpView]]:
    """Returns the runs of adjacent reductions. None needs another's result, as no op lies between."""
    runs = itertools.groupby(walk(kernel), name_of)
    return [list(run) for name, run in runs if name == "vector.reduction"]


def in_wave(value: Value, combiner: Combiner, lanes: int) -> Value:
    """Reduces `value` across each cluster of this many adjacent lanes."""
    if lanes == 1:
        return value
    return Value(
        gpu.subgroup_reduce(value.ir, gpu.AllReduceOperation[combiner.name.upper()], cluster_size=lanes)
    )


def _in_workgroup(
    kernel: ir.OpView, totals: list[Value], combiners: list[Combiner], waves: int, wave: int, thread: Value
) -> list[Value]:
    """Combines the waves' totals in shared memory. Each has its own buffer, so one barrier serves all."""
    buffers = [_workgroup_buffer(kernel, total.type, waves) for total in totals]
    lane = thread % wave
    with when(lane.equals(0)):
        for total, buffer in zip(totals, buffers):
            memref.store(total.ir, buffer, [(thread // wave).ir])
    _barrier()

    def gather(buffer: ir.Value, combiner: Combiner) -> Value:
        if waves <= _DIRECT_WAVES:
            type_ = ir.VectorType.get([waves], buffer.type.element_type)
            return in_thread(Value(vector.load(type_, buffer, [index(0).ir])), combiner)
        lanes = power_of_two(waves)
        slot = lane % lanes
        loaded = Value(memref.load(buffer, [select(slot < waves, slot, 0).ir]))
        return in_wave(select(slot < waves, loaded, 0), combiner, lanes)

    return list(map(gather, buffers, combiners))


def _workgroup_buffer(kernel: ir.OpView, element: ir.Type, size: int) -> ir.Value:
    type_ = ir.MemRefType.get([size], element, memory_space=address_space("workgroup"))
    buffer = body_of(kernel).add_argument(type_, kernel.location)
    count = len(body_of(kernel).arguments) - len(kernel.function_type.value.inputs)
    kernel.attributes["workgroup_attributions"] = integer_attribute(count)
    aligned = ir.DictAttr.get({"llvm.align": integer_attribute(16)})
    kernel.attributes["workgroup_attrib_attrs"] = ir.ArrayAttr.get([aligned] * count)
    return buffer


@pattern("gpu.subgroup_reduce")
def lower_wave_reductions(op: ir.OpView, wave: int, reduce: Callable[[Value, Combiner, int], Value]) -> Value:
    """Lowers a subgroup reduction by `reduce`, which must leave equal bits in all lanes of a cluster."""
    lanes = wave if op.cluster_size is None else op.cluster_size.value
    if lanes > wave or op.cluster_stride.value != 1 or str(op.result.type) not in ("f32", "i32"):
        raise IRError.at(op, f"can reduce only f32 or i32, across at most {wave} adjacent lanes")
    return reduce(Value(op.operands[0]), combiner_of(op, "op"), lanes)
