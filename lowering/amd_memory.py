"""How an AMD kernel addresses memory, and in what order."""

import math
from typing import Any

from norm_mlir.dialect.bindings import amdgpu, arith, ir, llvm
from norm_mlir.dialect.rewriting import before, name_of, producer, replace, walk
from norm_mlir.dialect.values import Value, constant, from_elements, integer
from norm_mlir.passes.schedule_config import MAX_ACCESS

_ONLY_SCALAR_OPS_CROSS = 0x4
_DWORD = 4
_IMMEDIATE_RANGE = 4096
"""The bytes that a buffer instruction's own offset field spans on every chip."""


def use_buffers(kernel: ir.OpView) -> None:
    """Addresses each row through a buffer descriptor, which has to be the same for all lanes.

    The base then stays in scalar registers, and all operands share the lanes' 32-bit offsets. A descriptor
    covers one row, so the 4 GiB that it can span is no limit on a tensor.
    """
    for op in walk(kernel, "vector.load", "vector.store"):
        if producer(op.base, "memref.reinterpret_cast") is None or (op.nontemporal and op.nontemporal.value):
            continue  # Upstream's buffer ops cannot carry a cache hint.
        stores = name_of(op) == "vector.store"
        type_ = (op.valueToStore if stores else op.result).type
        lanes, size = type_.shape[0], type_.element_type.width // 8
        step = math.gcd(lanes, MAX_ACCESS // size)
        if op.alignment is None or op.alignment.value < min(step * size, _DWORD):
            continue  # CDNA's buffer instructions ignore the low two bits of a dword's address.
        with before(op):
            places = [_place(op.indices[0], start, size) for start in range(0, lanes, step)]
            if stores:
                for start, place in zip(range(0, lanes, step), places):
                    part = Value(op.valueToStore).pick(range(start, start + step))
                    amdgpu.raw_buffer_store(part.ir, op.base, **place)
            else:
                part_type = ir.VectorType.get([step], type_.element_type)
                parts = [Value(amdgpu.raw_buffer_load(part_type, op.base, **place)) for place in places]
                loaded = from_elements([element for part in parts for element in part.elements()])
        replace(op, [] if stores else [loaded.ir])


def _place(column: ir.Value, shift: int, size: int) -> dict[str, Any]:
    """Takes the constant out of an address, so that every chunk uses the same vector register."""
    if (total := producer(column, "arith.addi")) and (fixed := producer(total.lhs, "arith.constant")):
        column, shift = total.rhs, shift + fixed.value.value
    near = shift % (_IMMEDIATE_RANGE // size)
    return {
        "indices": [Value(column).apply(arith.index_castui, integer(32)).ir],
        "index_offset": near,
        "sgpr_offset": constant(shift - near, integer(32)).ir,
    }


def keep_order(kernel: ir.OpView) -> None:
    """Holds LLVM's scheduler to the emitter's order of chunks, which takes up to a third fewer registers.

    A chunk starts where x's vector is first used, and ends with its store.
    """
    loads = walk(kernel, "vector.load")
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
