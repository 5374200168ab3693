"""The --norm-to-nvvm pass, with NVIDIA's warp reductions, conversions and packing."""

from norm_mlir.dialect.bindings import gpu, ir, llvm
from norm_mlir.dialect.rewriting import pattern, symbol_of
from norm_mlir.dialect.types import BF16, E4M3, F16, Element
from norm_mlir.dialect.values import (
    Value,
    constant,
    elementwise,
    f32,
    from_elements,
    integer,
    integer_attribute,
)
from norm_mlir.lowering.backends.nvidia.cache_hints import ROW_HINT, TILE_HINT, lower_cache_hints
from norm_mlir.lowering.backends.nvidia.dependent_launch import wait_for_previous_kernel
from norm_mlir.lowering.backends.to_llvm_dialect import convert_to_llvm, expand_arithmetic
from norm_mlir.lowering.expand import packing
from norm_mlir.lowering.expand.bf16 import HIGH_HALF, emulate_bf16
from norm_mlir.lowering.expand.gpu_math import intrinsic, lower_math
from norm_mlir.lowering.expand.logistic import lower_approximate, lower_logistic
from norm_mlir.lowering.kernel_module import expect, functions_of
from norm_mlir.lowering.kinds import schedule_of
from norm_mlir.lowering.threads.reduce import Combiner, lower_wave_reductions, repeats
from norm_mlir.passes.base import Pass
from norm_mlir.passes.schedule.record import TileSchedule

_EXP2, _RECIPROCAL = "llvm.nvvm.ex2.approx.ftz.f32", "llvm.nvvm.rcp.approx.ftz.f"
_WARP = 32
_REDUX = {"maxui": "umax", "or": "or"}


class ToNVVM(Pass):
    """Lower the kernels to the NVVM and LLVM dialects.

    Needs the output of --norm-to-gpu for an NVIDIA target.
    """

    name = "norm-to-nvvm"

    def rewrite(self, op: ir.OpView) -> None:
        for module, target in expect(op, self.name, "gpu.func", lambda target: target.vendor == "nvidia"):
            tiled = set()
            for kernel in functions_of(module):
                if isinstance(schedule := schedule_of(kernel, self.name), TileSchedule):
                    tiled.add(symbol_of(kernel))
                if schedule.dependent_launch:
                    wait_for_previous_kernel(kernel, schedule)
                if blocks := schedule.blocks_per_unit:
                    kernel.attributes["nvvm.minctasm"] = integer_attribute(blocks, 32)
            lower_logistic(module, _EXP2, _RECIPROCAL)
            lower_approximate(module, _EXP2)
            expand_arithmetic(module, _low_bytes, target.native_codes, _to_fp8, _from_fp8)
            if not target.native_bf16:
                emulate_bf16(module)
            _widen_pairs(module)
            lower_wave_reductions(module, _WARP, _reduce if target.reduces_integers else _butterfly)
            lower_math(module, rsqrt="llvm.nvvm.rsqrt.approx.ftz.f", reciprocal=_RECIPROCAL)
            convert_to_llvm(
                module, "convert-nvgpu-to-nvvm", "convert-gpu-to-nvvm{use-bare-ptr-memref-call-conv=true}"
            )
            for kernel in functions_of(module):
                lower_cache_hints(kernel, TILE_HINT if symbol_of(kernel) in tiled else ROW_HINT)


def _low_bytes(words: Value) -> Value:
    """Packs the low byte of each word, through a `prmt` in inline assembly that LLVM cannot remove.

    CUDA 13's ptxas miscompiles a byte store of a register that a float op wrote.
    """

    def permute(first: Value, second: Value, selector: int) -> Value:
        text = f"prmt.b32 $0, $1, $2, {selector:#06x};"
        return Value(llvm.inline_asm(first.type, [first.ir, second.ir], text, "=r,r,r"))

    if not packing.packs(words, 4):
        return packing.low_bytes(elementwise(lambda word: permute(word, word, 0), words))
    halves = packing.in_pairs(words.elements(), lambda a, b: permute(a, b, 0x4040))
    return packing.reinterpret(packing.in_pairs(halves, lambda a, b: permute(a, b, 0x5410)), words.lanes)


def _to_fp8(values: list[Value], codes: Element) -> Value:
    name = f"llvm.nvvm.ff.to.{'e4m3' if codes is E4M3 else 'e5m2'}x2.rn"
    halves = packing.in_pairs(values, lambda low, high: intrinsic(name, [high, low], integer(16)))
    return packing.reinterpret(halves, 1).elements()[0]


def _from_fp8(word: Value, codes: Element) -> list[Value]:
    name, pair = (
        f"llvm.nvvm.{'e4m3' if codes is E4M3 else 'e5m2'}x2.to.f16x2.rn",
        ir.VectorType.get([2], F16.type),
    )
    halves = from_elements([word]).as_lanes(2).elements()
    return [value for half in halves for value in intrinsic(name, [half], pair).elements()]


@pattern("arith.extf")
def _widen_pairs(op: ir.OpView) -> Value | None:
    """Widens each pair of bf16 by a shift and a mask. LLVM would first move the odd one down, and then up."""
    halves = Value(op.operands[0])
    if not isinstance(halves.type, ir.VectorType) or halves.element != BF16.type or halves.lanes % 2:
        return None
    words = halves.as_lanes(halves.lanes // 2).elements()
    return from_elements([part for word in words for part in (word << 16, word & HIGH_HALF)]).bitcast(f32())


def _reduce(value: Value, combiner: Combiner, lanes: int) -> Value:
    """Reduces a whole warp's integers by one `redux`, in the place of five shuffles."""
    if lanes < _WARP or value.is_float or combiner.name not in _REDUX:
        return _butterfly(value, combiner, lanes)
    return intrinsic(f"llvm.nvvm.redux.sync.{_REDUX[combiner.name]}", [value, constant(-1, value.type)])


def _butterfly(value: Value, combiner: Combiner, lanes: int) -> Value:
    word = integer(32)
    # Rows that share a warp may leave a loop at different times, so there each names only its own lanes.
    if apart := lanes < _WARP and repeats(ir.InsertionPoint.current.ref_operation):
        lane = intrinsic("llvm.nvvm.read.ptx.sreg.laneid", [], word)
        members = constant((1 << lanes) - 1, word) << (lane & -lanes)
    for bit in range(lanes.bit_length() - 1):
        distance = constant(1 << bit, word)
        if apart:
            operands = [members, value, distance, constant(_WARP - 1, word)]
            other = intrinsic(f"llvm.nvvm.shfl.sync.bfly.{value.type}", operands, value.type).ir
        else:
            other, _ = gpu.shuffle(value.ir, distance.ir, constant(_WARP, word).ir, gpu.ShuffleMode.XOR)
        value = combiner.combine(value, Value(other))
    return value
