"""The --norm-to-rocdl pass, with AMD's wave reductions, conversions and packing."""

from norm_mlir.dialect.bindings import ir, rocdl, ub
from norm_mlir.dialect.rewriting import body_of, pattern, producer, walk
from norm_mlir.dialect.types import E4M3, E4M3_FNUZ, Element
from norm_mlir.dialect.values import Value, constant, f32, integer, integer_attribute, number_of, select
from norm_mlir.lowering.backends.amd import memory
from norm_mlir.lowering.backends.amd.miscompiles import avoid_miscompiles
from norm_mlir.lowering.backends.to_llvm_dialect import convert_to_llvm, expand_arithmetic
from norm_mlir.lowering.expand import packing
from norm_mlir.lowering.expand.bf16 import emulate_bf16, high_halves
from norm_mlir.lowering.expand.gpu_math import intrinsic, lower_math
from norm_mlir.lowering.expand.logistic import lower_approximate, lower_logistic
from norm_mlir.lowering.kernel_module import expect, functions_of
from norm_mlir.lowering.kinds import schedule_of
from norm_mlir.lowering.threads.reduce import Combiner, lower_wave_reductions
from norm_mlir.passes.base import Pass
from norm_mlir.passes.schedule.record import Schedule

# DPP controls. A row is 16 lanes.
_SWAP_NEIGHBOURS = 0xB1  # quad_perm:[1,0,3,2]
_SWAP_PAIRS = 0x4E  # quad_perm:[2,3,0,1]
_ROW_HALF_MIRROR = 0x141
_ROW_MIRROR = 0x140
_ROW_BROADCAST_15 = 0x142
_ROW_BROADCAST_31 = 0x143

_SWIZZLE_XOR_16 = 0x401F


class ToROCDL(Pass):
    """Lower the kernels to the ROCDL and LLVM dialects, with DPP reductions and the chip's converts.

    Needs the output of --norm-to-gpu for an AMD target.
    """

    name = "norm-to-rocdl"

    def rewrite(self, op: ir.OpView) -> None:
        for module, target in expect(op, self.name, "gpu.func", lambda target: target.vendor == "amd"):
            for kernel in functions_of(module):
                schedule = schedule_of(kernel, self.name)
                if schedule.waves_per_eu:
                    kernel.attributes["rocdl.waves_per_eu"] = integer_attribute(schedule.waves_per_eu, 32)
                if isinstance(schedule, Schedule) and schedule.resident:
                    memory.keep_order(kernel, schedule)
                if isinstance(schedule, Schedule) and schedule.rows_per_block == 1:
                    memory.use_buffers(kernel, target)
            lower_logistic(module, "llvm.amdgcn.exp2", "llvm.amdgcn.rcp")
            lower_approximate(module, "llvm.amdgcn.exp2")
            expand_arithmetic(module, _low_bytes, target.native_codes, _to_minifloats, _from_fp8)
            if not target.native_maximum:
                _clamp_by_median(module)
            if not target.native_bf16:
                emulate_bf16(module, _high_halves)
            avoid_miscompiles(module)
            reduce = _reduce_wave64 if target.wave == 64 else _reduce_wave32
            lower_wave_reductions(module, target.wave, reduce)
            lower_math(module, rsqrt="llvm.amdgcn.rsq", reciprocal="llvm.amdgcn.rcp")
            options = f"chipset={target.name} use-bare-ptr-memref-call-conv=true"
            convert_to_llvm(module, f"convert-gpu-to-rocdl{{{options}}}")
            if target.preloads_arguments:
                _preload_arguments(module)


def _preload_arguments(module: ir.OpView) -> None:
    """Has the chip put the first arguments in SGPRs, which spares each wave a load before its first address.

    LLVM preloads as many as fit, and adds a second entry that loads them for firmware that does not.
    """
    in_register = ir.DictAttr.get({"llvm.inreg": ir.UnitAttr.get()})
    for kernel in walk(module, "llvm.func"):
        if "rocdl.kernel" in kernel.attributes:
            kernel.attributes["arg_attrs"] = ir.ArrayAttr.get([in_register] * len(body_of(kernel).arguments))


@pattern("arith.minimumf")
def _clamp_by_median(op: ir.OpView) -> Value | None:
    """Rewrites a clamp that keeps NaN as `v_med3` and one test for NaN, where LLVM would test twice."""
    inner = producer(op.lhs, "arith.maximumf")
    # A bound must be neither NaN nor a zero, whose sign `maxnum` may ignore.
    if inner is None or not all(abs(number_of(bound) or 0) > 0 for bound in (inner.rhs, op.rhs)):
        return None
    x = Value(inner.lhs)
    return select(x.equals(x), x.maxnum(Value(inner.rhs)).minnum(Value(op.rhs)), x)


def _dpp(value: Value, control: int) -> Value:
    """Returns another lane's value, or 0 where `control` names none. LLVM folds this into its user."""
    return Value(rocdl.update_dpp(value.type, constant(0, value.type).ir, value.ir, control, 0xF, 0xF, True))


def _reduce_row(value: Value, combiner: Combiner, lanes: int) -> Value:
    for control in (_SWAP_NEIGHBOURS, _SWAP_PAIRS, _ROW_HALF_MIRROR, _ROW_MIRROR)[: lanes.bit_length() - 1]:
        value = combiner.combine(_dpp(value, control), value)
    return value


def _reduce_wave64(value: Value, combiner: Combiner, lanes: int) -> Value:
    value = _reduce_row(value, combiner, lanes)
    if lanes == 32:  # No DPP control of these chips exchanges two rows.
        swizzled = intrinsic("llvm.amdgcn.ds.swizzle", [value.bitcast(integer(32)), _word(_SWIZZLE_XOR_16)])
        return combiner.combine(swizzled.bitcast(value.type), value)
    if lanes == 64:
        for control in (_ROW_BROADCAST_15, _ROW_BROADCAST_31):
            value = combiner.combine(_dpp(value, control), value)
        return Value(rocdl.readlane(value.type, value.ir, _word(63).ir))
    return value


def _reduce_wave32(value: Value, combiner: Combiner, lanes: int) -> Value:
    value = _reduce_row(value, combiner, lanes)
    if lanes < 32:
        return value
    # All the lanes of a row agree by now, so each may read lane 0 of the other row.
    other = rocdl.permlanex16(value.type, value.ir, value.ir, _word(0).ir, _word(0).ir, False, False)
    return combiner.combine(Value(other), value)


def _word(number: int) -> Value:
    return constant(number, integer(32))


def _pack(words: list[Value], selector: int) -> list[Value]:
    """Packs each pair of words with a `v_perm_b32`. In `selector`, bytes 0 to 3 are the first word's."""
    return packing.in_pairs(words, lambda a, b: intrinsic("llvm.amdgcn.perm", [b, a, _word(selector)]))


def _to_minifloats(values: list[Value], codes: Element) -> Value:
    """Converts f32 values to one word of fp8 or fp4 codes. Each instruction converts a pair."""
    word = Value(ub.poison(integer(32)))
    for part, pair in enumerate(zip(values[::2], values[1::2])):
        if codes.per_byte > 1:
            operands = [word, *pair, constant(1, values[0].type), _word(part)]
            word = intrinsic("llvm.amdgcn.cvt.scalef32.pk.fp4.f32", operands)
        else:
            name = f"llvm.amdgcn.cvt.pk.{'fp8' if codes in (E4M3, E4M3_FNUZ) else 'bf8'}.f32"
            word = intrinsic(name, [*pair, word, constant(part, integer(1))], word.type)
    return word


def _from_fp8(word: Value, codes: Element) -> list[Value]:
    name, pair = (
        f"llvm.amdgcn.cvt.pk.f32.{'fp8' if codes in (E4M3, E4M3_FNUZ) else 'bf8'}",
        ir.VectorType.get([2], f32()),
    )
    halves = (intrinsic(name, [word, constant(part, integer(1))], pair) for part in (0, 1))
    return [value for half in halves for value in half.elements()]


def _high_halves(words: Value) -> Value:
    if not packing.packs(words, 2):
        return high_halves(words)
    return packing.reinterpret(_pack(words.elements(), 0x07060302), words.lanes)


def _low_bytes(words: Value) -> Value:
    if not packing.packs(words, 4):
        return packing.low_bytes(words)
    return packing.reinterpret(_pack(_pack(words.elements(), 0x04000400), 0x05040100), words.lanes)
