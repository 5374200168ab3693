"""Rewrites an AMD kernel's loads and stores as buffer instructions, and fixes their order."""

import itertools
import math

from norm_mlir.dialect.bindings import arith, ir, llvm, memref, rocdl, vector
from norm_mlir.dialect.rewriting import ERASE, before, name_of, pattern, producer, walk
from norm_mlir.dialect.values import Value, constant, from_elements, integer, integer_attribute
from norm_mlir.lowering.rows.memory import RUN
from norm_mlir.passes.schedule.record import MAX_ACCESS, Schedule
from norm_mlir.passes.targets import Target

_RAW_BUFFER = 7 << 12 | 4 << 15
"""A descriptor's last word: a format of 32-bit floats, which raw accesses ignore but must have."""
_EXACT_RANGE_CHECK = 1 << 24 | 3 << 28
"""The bits that RDNA adds to it: RESOURCE_LEVEL, and the OOB_SELECT that checks offsets in bytes."""
_ONLY_SCALAR_OPS_CROSS = 0x4
_DWORD = 4
_IMMEDIATE_RANGE = 4096
"""The bytes that a buffer instruction's own offset field spans on every chip."""


@pattern("vector.load", "vector.store")
def use_buffers(op: ir.OpView, target: Target) -> object:
    """Addresses each row through a buffer descriptor, which has to be the same for all lanes.

    The base then stays in scalar registers, and all operands share the lanes' 32-bit offsets. A descriptor
    covers one row, so the 4 GiB that it can span is no limit on a tensor. These are ROCDL ops, because the
    amdgpu dialect's cannot carry a cache hint.
    """
    stores, row = name_of(op) == "vector.store", producer(op.base, "memref.reinterpret_cast")
    type_ = (op.valueToStore if stores else op.result).type
    lanes, size = type_.shape[0], type_.element_type.width // 8
    step = math.gcd(lanes, MAX_ACCESS // size)
    # CDNA's buffer instructions ignore the low two bits of a dword's address.
    if row is None or op.alignment is None or op.alignment.value < min(step * size, _DWORD):
        return None
    if RUN in op.attributes:  # The runs of a cache's row may lie further apart than a descriptor spans.
        return None
    hint = integer_attribute(target.streaming_bits if _streams(op) else 0, 32)
    descriptor = _descriptor(row, size, target)
    places = {start: _offsets(op.indices[0], start, size) for start in range(0, lanes, step)}
    if stores:
        for start, place in places.items():
            words = _as_words(Value(op.valueToStore).pick(range(start, start + step)))
            rocdl.raw_ptr_buffer_store(words, descriptor, *place, aux=hint)
        return ERASE
    part = ir.VectorType.get([step], type_.element_type)
    parts = [_load(part, descriptor, place, hint) for place in places.values()]
    return from_elements([element for part in parts for element in part.elements()])


def _streams(access: ir.OpView) -> bool:
    return bool(access.nontemporal and access.nontemporal.value)


def _load(
    type_: ir.Type, descriptor: ir.Value, place: tuple[ir.Value, ir.Value], hint: ir.Attribute
) -> Value:
    """Loads a vector as the integers that the intrinsic takes."""
    bits = type_.shape[0] * type_.element_type.width
    words = ir.VectorType.get([bits // 32], integer(32)) if bits > 32 else integer(bits)
    loaded = Value(rocdl.raw_ptr_buffer_load(words, descriptor, *place, aux=hint))
    return Value(vector.bitcast(type_, (loaded if bits > 32 else from_elements([loaded])).ir))


def _as_words(data: Value) -> ir.Value:
    words = data.as_lanes(max(data.lanes * data.element.width // 32, 1))
    return (words if words.lanes > 1 else words.elements()[0]).ir


def _descriptor(row: ir.OpView, size: int, target: Target) -> ir.Value:
    """Builds the descriptor of the memref that `row` makes, whose elements have `size` bytes."""
    metadata = memref.ExtractStridedMetadataOp(row.result)
    base = Value(memref.extract_aligned_pointer_as_index(row.result)) + Value(metadata.offset) * size
    length = Value(metadata.sizes[0]) * size
    start, records = (each.apply(arith.index_castui, integer(64)).ir for each in (base, length))
    flags = constant(_RAW_BUFFER | (_EXACT_RANGE_CHECK if target.wave == 32 else 0), integer(32))
    pointer = llvm.inttoptr(llvm.PointerType.get(1), start)
    stride = constant(0, integer(16))
    return rocdl.make_buffer_rsrc(llvm.PointerType.get(8), pointer, stride.ir, records, flags.ir)


def _offsets(column: ir.Value, shift: int, size: int) -> tuple[ir.Value, ir.Value]:
    """Returns an access's vector and scalar offset in bytes.

    The constant part goes into the scalar one and the instruction, so every chunk uses the same VGPR.
    """
    if (total := producer(column, "arith.addi")) and (fixed := producer(total.lhs, "arith.constant")):
        column, shift = total.rhs, shift + fixed.value.value
    near = shift * size % _IMMEDIATE_RANGE
    lane = Value(column).apply(arith.index_castui, integer(32)) * size + near
    return lane.ir, constant(shift * size - near, integer(32)).ir


def keep_order(kernel: ir.OpView, schedule: Schedule) -> None:
    """Holds LLVM's scheduler to the emitter's order of chunks, which takes up to a third fewer registers.

    A chunk starts where x's vector is first used, and ends with its store.
    """
    loads = walk(kernel, "vector.load")
    for load, following in itertools.pairwise(loads) if schedule.prefetch else ():
        if _streams(load) and not _streams(following):  # The row goes out before the weights that run ahead.
            with ir.InsertionPoint.after(load), load.location:
                _fence()
    unused = {load.result for load in loads if load.base == loads[0].base}
    for op in walk(kernel):
        if used := unused.intersection(op.operands):
            unused -= used
            with before(op):
                _fence()
        if name_of(op) == "vector.store":
            with ir.InsertionPoint.after(op), op.location:
                _fence()


def _fence() -> None:
    mask = constant(_ONLY_SCALAR_OPS_CROSS, integer(32))
    llvm.call_intrinsic(None, "llvm.amdgcn.sched.barrier", [mask.ir], [], [])
