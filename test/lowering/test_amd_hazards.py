"""The compiler's use of the hazard check, and the folds of LLVM's that it avoids.

`test/simulator/test_sim_faults.py` proves each rule with a kernel that breaks it.
"""

import re

import numpy as np
import pytest
from harness import CHIPS, Machine, assert_within_tolerance, inputs_for, variant

from norm_mlir import NormError
from norm_mlir._measure.variants import VARIANTS
from norm_mlir.dialect.context import parse
from norm_mlir.dialect.types import BF16
from norm_mlir.lowering.backends import backend_of, llvm_child
from norm_mlir.lowering.backends.amd.hazard_rules import WaitStates
from norm_mlir.lowering.backends.amd.hazards import checked_assembly, find_hazards
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.targets import find_target


def kernel(*lines):
    return "\n".join(["k:", *lines, "s_endpgm", ".amdhsa_kernel k"])


MFMA = "v_mfma_f32_16x16x16f16 v[0:3], v[8:9], v[8:9], v[4:7]"
WMMA = "v_wmma_f32_16x16x16_f16 v[{}], v[{}], v[24:27], 0".format


def code_of(text):
    return [line.strip() for line in text.splitlines()[1:-2]]


@pytest.mark.parametrize(
    ("chip", "name", "first"),
    [
        ("gfx942", "rmsnorm", "buffer_store"),
        ("gfx950", "rmsnorm_add", "buffer_store"),
        ("gfx1151", "rmsnorm_backward", "v_"),
    ],
)
def test_llvms_own_code_has_a_hazard_and_ours_has_none(chip, name, first):
    built = build(parse(VARIANTS[name].text(8192, BF16)), ScheduleOptions(chip)).products
    unchecked = llvm_child.assembly(built["llvm"].encode(), backend_of(find_target(chip)).processor).decode()
    assert any(hazard.rule.first.startswith(first) for hazard in find_hazards(unchecked, chip))
    assert find_hazards(built["asm"], chip) == []


@pytest.mark.parametrize(
    ("chip", "broken", "repaired"),
    [
        (
            "gfx942",
            ["buffer_store_dwordx4 v[6:9], v1, s[4:7], s9 offen", "v_pk_mul_f32 v[6:7], v[2:3], v[2:3]"],
            [
                "buffer_store_dwordx4 v[6:9], v1, s[4:7], s9 offen",
                "s_nop 0",
                "v_pk_mul_f32 v[6:7], v[2:3], v[2:3]",
            ],
        ),
        (  # The simulator cannot run a spill, but the check reads it.
            "gfx950",
            ["scratch_store_dwordx4 off, v[2:5], off", "v_mov_b32 v5, 0"],
            ["scratch_store_dwordx4 off, v[2:5], off", "s_nop 1", "v_mov_b32 v5, 0"],
        ),
        (
            "gfx1100",
            ["v_mov_b32 v2, 0", "v_dual_mov_b32 v4, v2 :: v_dual_cndmask_b32 v5, v4, v7"],
            ["v_mov_b32 v2, 0", "v_cndmask_b32 v5, v4, v7, vcc_lo", "v_mov_b32 v4, v2"],
        ),
        (
            "gfx1100",
            ["v_mov_b32 v2, 0", "v_dual_add_f32 v4, v2, v5 :: v_dual_add_f32 v5, v4, v6"],
            [
                "v_mov_b32 v2, 0",
                "s_waitcnt_depctr 0xfff",
                "v_dual_add_f32 v4, v2, v5 :: v_dual_add_f32 v5, v4, v6",
            ],
        ),
        (
            "gfx90a",
            [".L:", "s_barrier", "ds_write_b32 v0, v0", "s_cbranch_scc1 .L"],
            [".L:", "s_waitcnt lgkmcnt(0)", "s_barrier", "ds_write_b32 v0, v0", "s_cbranch_scc1 .L"],
        ),
        (
            "gfx1201",
            ["ds_store_b32 v0, v0", "s_wait_loadcnt 0x0", "s_barrier_signal -1"],
            ["ds_store_b32 v0, v0", "s_wait_loadcnt 0x0", "s_wait_dscnt 0x0", "s_barrier_signal -1"],
        ),
        (  # One repair serves both writes.
            "gfx90a",
            [MFMA, "s_nop 6", "v_mov_b32 v4, 0", "v_mov_b32 v5, 0"],
            [MFMA, "s_nop 6", "s_nop 3", "v_mov_b32 v4, 0", "v_mov_b32 v5, 0"],
        ),
        (  # The first repair is too short for the second hazard.
            "gfx942",
            [MFMA, "v_mov_b32 v4, 0", "v_mov_b32 v9, v0"],
            [MFMA, "s_nop 2", "v_mov_b32 v4, 0", "s_nop 2", "v_mov_b32 v9, v0"],
        ),
        (  # The chip reads four bits of the count.
            "gfx90a",
            [MFMA, "s_nop 16", "v_mov_b32 v9, v0"],
            [MFMA, "s_nop 16", "s_nop 9", "v_mov_b32 v9, v0"],
        ),
        (
            "gfx942",
            ["v_dot2_f32_f16 v4, v1, v1, v1", MFMA],
            ["v_dot2_f32_f16 v4, v1, v1, v1", "s_nop 2", MFMA],
        ),
        (
            "gfx1201",
            [WMMA("0:7", "8:11"), WMMA("8:15", "4:7")],
            [WMMA("0:7", "8:11"), "v_nop", WMMA("8:15", "4:7")],
        ),
    ],
)
def test_a_hazard_is_repaired(chip, broken, repaired):
    assert code_of(checked_assembly(lambda features: kernel(*broken), chip)) == repaired


def test_a_long_wait_is_made_of_several_nops(monkeypatch):
    rule = WaitStates("gfx", "v_", "v_", (lambda first: first.writes, lambda second: second.reads), 20)
    monkeypatch.setattr("norm_mlir.lowering.backends.amd.hazards.DEPENDENCES", [rule])
    text = checked_assembly(lambda features: kernel("v_mov_b32 v1, 0", "v_mov_b32 v2, v1"), "gfx950")
    assert code_of(text)[1:-1] == ["s_nop 15", "s_nop 3"]


def test_a_hazard_without_a_repair_is_refused():
    text = kernel("v_subrev_u32_dpp v1, v2, v3 row_mirror")
    with pytest.raises(NormError, match=r"refused: hazard in kernel k: DPP moves .*\n  line 2: v_subrev"):
        checked_assembly(lambda features: text, "gfx90a")


def test_a_packed_op_that_gfx950_gets_wrong_is_compiled_unpacked():
    text = """target triple = "amdgcn-amd-amdhsa"
    define amdgpu_kernel void @k(ptr addrspace(1) %p) {
      %i = call i32 @llvm.amdgcn.workitem.id.x()
      %at = getelementptr <4 x float>, ptr addrspace(1) %p, i32 %i
      %v = load <4 x float>, ptr addrspace(1) %at
      %a = shufflevector <4 x float> %v, <4 x float> poison, <2 x i32> <i32 0, i32 1>
      %b = shufflevector <4 x float> %v, <4 x float> poison, <2 x i32> <i32 3, i32 2>
      %r = fmul <2 x float> %a, %b
      store <2 x float> %r, ptr addrspace(1) %at
      ret void
    }"""
    assert re.search(r"v_pk_mul_f32.*op_sel:\[0,1\]", backend_of(find_target("gfx942")).assembly(text))
    unpacked = backend_of(find_target("gfx950")).assembly(text)
    assert "v_pk_mul" not in unpacked and unpacked.count("v_mul_f32") == 2


def guarded_store(factor, total, products):
    """LLVM IR that computes `%d` from `%a` and `%c` in every lane, and stores it in some."""
    return f"""target triple = "amdgcn-amd-amdhsa"
    define amdgpu_kernel void @k(ptr addrspace(1) %p, i32 %n) {{
      %i = call i32 @llvm.amdgcn.workitem.id.x()
      %at = getelementptr {total}, ptr addrspace(1) %p, i32 %i
      %a = load volatile {factor}, ptr addrspace(1) %at
      %c = load volatile {total}, ptr addrspace(1) %at
      {products}
      %inside = icmp ult i32 %i, %n
      br i1 %inside, label %store, label %end
    store:
      store {total} %d, ptr addrspace(1) %at
      br label %end
    end:
      ret void
    }}"""


def test_a_wmma_that_llvm_sinks_into_a_branch_is_refused_and_a_pinned_one_is_not():
    factor, total, backend = "<16 x half>", "<8 x float>", backend_of(find_target("gfx1100"))
    product = f"%d = call {total} @llvm.amdgcn.wmma.f32.16x16x16.f16({factor} %a, {factor} %a, {total} %c)"
    with pytest.raises(NormError, match=r"refused: .* needs every lane on.*\n  line \d+: v_wmma"):
        backend.assembly(guarded_store(factor, total, product))
    pinned = f'{product}\ncall void asm sideeffect "", "v"({total} %d)'
    assert "v_wmma" in backend.assembly(guarded_store(factor, total, pinned))


def test_llvm_does_not_wait_between_two_kinds_of_mfma_on_one_accumulator_and_we_do():
    call, rest = "call <4 x float> @llvm.amdgcn.mfma.f32.16x16x", "i32 0, i32 0, i32 0"
    products = f"""%h = shufflevector <8 x half> %a, <8 x half> poison, <4 x i32> <i32 0, i32 1, i32 2, i32 3>
      %e = {call}32.f16(<8 x half> %a, <8 x half> %a, <4 x float> %c, {rest})
      %d = {call}16f16(<4 x half> %h, <4 x half> %h, <4 x float> %e, {rest})"""
    text, backend = guarded_store("<8 x half>", "<4 x float>", products), backend_of(find_target("gfx950"))
    (hazard,) = find_hazards(llvm_child.assembly(text.encode(), backend.processor).decode(), "gfx950")
    assert "needs 6 wait states" in hazard.detail
    assert find_hazards(backend.assembly(text), "gfx950") == []


def elementwise(element, body, result=None):
    """A kernel that computes `%r` from `%a`, `%b` and `%c`, beside a norm for it to join."""
    body = re.sub(
        r"(%\w+) = splat (\S+)",
        rf'\1s = arith.constant \2 : {element}\n\1 = "norm.broadcast"(\1s) : ({element}) -> !t',
        body,
    )
    return f"""!t = tensor<?x64x{element}>
    !r = tensor<?x64x{result or element}>
    !f = tensor<?x64xf32>
    !b = tensor<?x64xi1>
    func.func @f(%a: !t, %b: !t, %c: !t, %x: !f) -> (!r, !f) {{
      {body}
      %zero = arith.{"cmpf oeq" if element[0] == "f" else "cmpi eq"}, %r, %r : !r
      %y = "norm.rmsnorm"(%x) {{eps = 1.0 : f32}} : (!f) -> !f
      %z = arith.select %zero, %y, %x : !b, !f
      return %r, %z : !r, !f
    }}"""


MISCOMPILED = {
    "select of a compared constant": elementwise(
        "f32",
        "%k = splat 3.5\n%differs = arith.cmpf one, %a, %k : !t\n%r = arith.select %differs, %b, %k : !b, !t",
    ),
    "subtraction from zero": elementwise(
        "f32", "%k = splat 0.0\n%d = arith.subf %k, %a : !t\n%r = arith.mulf %d, %b : !t"
    ),
    "negated median": elementwise(
        "f32",
        "%low = splat 2.0\n%high = splat 4.0\n%p = arith.mulf %a, %b : !t\n%m = arith.maxnumf %p, %low : !t\n"
        "%n = arith.minnumf %m, %high : !t\n%r = arith.negf %n : !t",
    ),
    "truth table": elementwise(
        "i32",
        "%t = arith.andi %a, %c : !t\n%u = arith.xori %b, %t : !t\n%v = arith.ori %u, %a : !t\n"
        "%w = arith.andi %v, %t : !t\n%r = arith.xori %w, %u : !t",
    ),
    "widened shift": elementwise(
        "i16", "%k = splat 8\n%s = arith.shrsi %a, %k : !t\n%r = arith.extui %s : !t to !r", "i32"
    ),
    "sign bytes": elementwise(
        "i32",
        "%k = splat 16\n%s = arith.shrsi %c, %k : !t\n%h = arith.shli %a, %k : !t\n"
        "%r = arith.ori %h, %s : !t",
    ),
    "24-bit division": elementwise(
        "i32",
        "%m = splat 16777215\n%k = splat 15\n%one = splat 1\n%n = arith.andi %a, %m : !t\n"
        "%e = arith.andi %b, %k : !t\n%d = arith.addi %e, %one : !t\n%r = arith.divui %n, %d : !t",
    ),
}


@pytest.mark.parametrize("chip", ["gfx950", "gfx1100"])
@pytest.mark.parametrize("name", MISCOMPILED)
def test_a_pattern_that_llvm_gets_wrong_gives_the_cpus_bits(name, chip):
    text = MISCOMPILED[name]
    arguments = inputs_for(text, rows=64)
    for seed, array in enumerate(arguments[:3]):
        array.view(np.uint8).flat = np.random.default_rng(seed).integers(0, 256, array.nbytes)
    if arguments[0].dtype.kind == "f":
        arguments[0][0, :3], arguments[1][...] = (np.nan, 0.0, -0.0), 1.5
    found, expected = (Machine(each).run(text, *arguments)[0] for each in (chip, "cpu"))
    numbers = expected == expected
    assert found[numbers].tobytes() == expected[numbers].tobytes() and (found != found)[~numbers].all()


def test_gfx950_gets_no_truth_table():
    assert (
        "v_bitop3" not in build(parse(MISCOMPILED["truth table"]), ScheduleOptions("gfx950")).products["asm"]
    )


def test_every_dpp_has_one_register_for_both_sources(simulated):
    """So it does no harm if LLVM exchanges them, which it can do by mistake."""
    text = build(parse(variant("layernorm_add_sq")), ScheduleOptions(simulated.name)).products["asm"]
    sources = re.findall(r"v_(?!mov)\w+_dpp v\d+, (v\d+), (v\d+)", text)
    assert sources and all(first == second for first, second in sources)


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("columns", [128, 1001, 4096, 5120, 7168, 8192, 16384, 32767, 65536])
def test_every_benchmarked_variant_passes_on_every_chip(chip, columns):
    for name, each in VARIANTS.items():
        if columns % each.column_multiple == 0:
            text = each.text(columns, BF16).replace(f"@{name}", "@f")
            arguments = inputs_for(text, rows=2)
            assert_within_tolerance(text, arguments, Machine(chip).run(text, *arguments))
