"""Reduces a row on a GPU in three steps: within a thread, across a wave, then across the workgroup."""

import itertools
from collections.abc import Callable

from norm_mlir.dialect.bindings import gpu, ir, memref, vector
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import before, body_of, name_of, pattern, replace, walk
from norm_mlir.dialect.sizes import power_of_two
from norm_mlir.dialect.values import Value, index, integer, integer_attribute, select, when
from norm_mlir.lowering.threads.thread_reduce import (
    FLOAT_MAXIMA,
    MAXUI,
    Combiner,
    by_halves,
    combiner_of,
    in_thread,
)

_DIRECT_WAVES = 8
"""Up to this many waves, each thread reads all their results. Beyond it, reducing again is less work."""


def address_space(name: str) -> ir.Attribute:
    return ir.Attribute.parse(f"#gpu.address_space<{name}>")


def lower_reductions(kernel: ir.OpView, threads: int, wave: int, thread: Value) -> None:
    for group in _groups(kernel):
        combiners = [combiner_of(op, "kind") for op in group]
        with before(group[0]):
            totals = [in_thread(Value(op.vector), combiner) for op, combiner in zip(group, combiners)]
            totals = [
                _in_wave(total, combiner, min(threads, wave)) for total, combiner in zip(totals, combiners)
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
    kind = str(op.attributes["kind"]).rstrip(">").rpartition("<")[2]
    if kind not in (FLOAT_MAXIMA if magnitudes.is_float else [MAXUI.name]):
        raise IRError.at(op, f"cannot reduce groups by {op.attributes['kind']}")
    if not magnitudes.is_float:
        return _in_wave(by_halves(magnitudes, Value.maximum), MAXUI, threads)
    largest = by_halves(magnitudes, FLOAT_MAXIMA[kind]).bitcast(integer(32))
    return _in_wave(largest, MAXUI, threads).bitcast(magnitudes.element)


def _groups(kernel: ir.OpView) -> list[list[ir.OpView]]:
    """Returns the runs of adjacent reductions. None needs another's result, as no op lies between."""
    runs = itertools.groupby(walk(kernel), name_of)
    return [list(run) for name, run in runs if name == "vector.reduction"]


def _in_wave(value: Value, combiner: Combiner, lanes: int) -> Value:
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
        return _in_wave(select(slot < waves, loaded, 0), combiner, lanes)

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
