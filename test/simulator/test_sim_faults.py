"""Each check, proved by a broken kernel, beside the nearest kernel that must not be reported."""

import pickle
from functools import cache

import numpy as np
import pytest
from sim_harness import build, launch, module, run

from norm_mlir._simulator import FaultKind, SimulatorFault

C, R3, R4 = "gfx942", "gfx1100", "gfx1201"
LOAD_1, LOAD_2 = (f"global_load_dword v{index}, v30, s[20:21]" for index in (1, 2))
STORE_0, STORE_1 = (f"global_store_dword v30, v{index}, s[22:23]" for index in (0, 1))
STORE_SHORT = "global_store_short v30, v1, s[22:23]"
STORE_WIDE = "global_store_dwordx4 v30, v[2:5], s[22:23]"
DPP = "v_mov_b32_dpp v2, v1 row_mirror"
USE_1 = "v_mov_b32 v9, v1"
LDS_STORE, LDS_WAIT = "ds_write_b32 v30, v0", "s_waitcnt lgkmcnt(0)"
READ_OTHER_WAVE = "v_xor_b32 v3, 0x100, v30; ds_read_b32 v1, v3"
SIGNAL, WAIT = "s_barrier_signal -1", "s_barrier_wait -1"
WAVE_1_SKIPS = "v_readfirstlane_b32 s4, v0; s_cmp_eq_u32 s4, 64; s_cbranch_scc1 {label}"
RESOURCE = "s_mov_b64 s[4:5], s[20:21]; s_mov_b32 s6, 2048; s_mov_b32 s7, 0x27000"
BUFFER_STORE = (
    f"{RESOURCE}; s_mov_b64 s[4:5], s[22:23]; s_mov_b32 s9, 0; buffer_store_dwordx4 v[2:5], v30, s[4:7]"
)
ONLY_LANE_0 = "v_mov_b32 v2, 0; v_mov_b32 v3, 0; v_mov_b32 v4, 0; v_mov_b32 v5, 0; s_mov_b64 exec, 1"
FIVE_OTHERS = "; ".join(["v_mov_b32 v8, 0"] * 5)
CROSS_ROWS = "v_permlanex16_b32 v1, v0, 0, 0"
MFMA = "v_mfma_f32_16x16x16_f16 v[4:7], v[8:9], v[10:11], v[12:15]"
WMMA3 = "v_wmma_f32_16x16x16_f16 v[16:23], v[8:15], v[8:15], 0"
WMMA4 = "v_wmma_f32_16x16x16_f16 v[16:23], v[8:11], v[12:15], 0"
WMMA3_OF_RESULT = "v_wmma_f32_16x16x16_f16 v[0:7], v[16:23], v[8:15], 0"
TRANSPOSE = "v_lshlrev_b32 v1, 3, v0; ds_read_b64_tr_b16 v[2:3], v1"

# The wait states before a result is another C, before any other use, and before VALU or a load overwrites C.
MFMA_WAITS = {
    ("gfx90a", "16f16"): (8, 11, 11, 7),
    ("gfx90a", "16bf16_1k"): (8, 11, 11, 7),
    (C, "16_bf16"): (5, 7, 3, 3),
    ("gfx950", "16_f16"): (6, 8, 3, 3),
    ("gfx950", "32_bf16"): (6, 8, 3, 3),
}


def mfma(shape, d="v[4:7]", a=8, b=8, c="v[12:15]"):
    last = 3 if shape.startswith("32") else 1
    return f"v_mfma_f32_16x16x{shape} {d}, v[{a}:{a + last}], v[{b}:{b + last}], {c}"


def mfma_dependences():
    """Yields a chip, two instructions, their register, and the wait states that they need."""
    for (chip, shape), (addend, result, valu_overwrite, load_overwrite) in MFMA_WAITS.items():
        first = mfma(shape)
        for one, two, register, count in (
            ("v_mov_b32 v9, 0", first, "v9", 2),
            ("v_accvgpr_write_b32 a5, 0", mfma(shape, "a[0:3]", c="a[4:7]"), "a5", 2),
            ("v_cmpx_le_u32 vcc, 0, v0", f"s_mov_b64 exec, -1; {first}", "exec_lo", 4),
            (first, mfma(shape, "v[16:19]", c="v[6:9]"), "v6", addend),
            (first, mfma(shape, "v[16:19]", a=4), "v4", result),
            (first, mfma(shape, "v[16:19]", b=6), "v6", result),
            (first, "v_mov_b32 v1, v7", "v7", result),
            (first, "v_mov_b32 v7, 0", "v7", result),
            (mfma(shape, "a[0:3]", c="0"), "v_accvgpr_read_b32 v1, a2", "a2", result),
            (first, "ds_write_b32 v30, v5", "v5", result),
            (first, "global_load_dword v5, v30, s[20:21]", "v5", result),
            (first, "v_mov_b32 v15, 0", "v15", valu_overwrite),
            (first, "ds_read_b32 v12, v30", "v12", load_overwrite),
        ):
            yield chip, one, two, register, count
    yield C, mfma("16_f16"), mfma("16_bf16", c="v[4:7]"), "v4", 5
    yield "gfx950", mfma("32_f16"), mfma("16_f16", c="v[4:7]"), "v4", 6


def apart(first, second, wait_states):
    return "; ".join([first, *["s_nop 0"] * (wait_states - second.count("; ")), second])


# Each kernel runs as 128 threads. x holds 129 dwords and two more bytes, and y holds 128 dwords.
BROKEN = {
    FaultKind.OUT_OF_BOUNDS: [
        (C, f"{LOAD_1} offset:8", "lane 63: a 4-byte load .* at byte 516 of 'x'"),
        (R4, f"{STORE_0} offset:-4", "wave 0, lane 0: a 4-byte store .* at byte -4 of 'y'"),
        (C, "s_load_dword s4, s[20:21], 0x208", "at byte 520 of 'x'"),
        (C, "s_load_dwordx4 s[4:7], s[20:21], 0x1fc", "a 16-byte load"),
        (C, "s_load_dword s4, s[0:1], 0x10", "at byte 16 of 'kernarg_segment'"),
        (C, f"{RESOURCE}; buffer_load_dword v1, v30, s[4:7], 8 offen", "at byte 516 of 'x'"),
        (C, f"{LDS_STORE} offset:516", "wave 1, lane 63: 4 bytes at LDS address 1024"),
        (R3, "ds_load_b64 v[2:3], v30 offset:512", "wave 3, lane 31: 8 bytes at LDS address 1020"),
        (
            C,
            f"{RESOURCE}; s_mov_b32 s6, 256; buffer_load_dword v1, v30, s[4:7], 4 offen",
            "lane 63: .*disagree",
        ),
        ("gfx950", f"{TRANSPOSE} offset:8", "wave 1, lane 63: 8 bytes at LDS address 1024"),
        ("gfx908", "v_mov_b32 v40, 0", "allocates 40 vector registers, and not v40"),
        (R3, "v_mov_b32 v40, 0", "allocates 40 vector registers, and not v40"),
    ],
    FaultKind.READ_ONLY: [(C, "global_store_dword v30, v0, s[20:21]", "is in 'x'")],
    FaultKind.MISALIGNED: [
        (C, "s_load_dword s4, s[20:21], 0x2", "not a multiple of 4"),
        (R4, "s_load_u16 s4, s[20:21], 0x1", "not a multiple of 2"),
        (C, f"{RESOURCE}; buffer_load_dword v1, v30, s[4:7], 2 offen", "low two bits"),
        ("gfx950", "ds_read_b64_tr_b16 v[2:3], v30", "lane 1: .* a multiple of 8"),
        ("gfx950", f"{TRANSPOSE} offset:4", "lane 0: .* a multiple of 8"),
    ],
    FaultKind.MATRIX: [
        (C, f"s_bitset0_b32 exec_hi, 1; {MFMA}", "lane 33: this lane is off"),
        (R3, f"s_mov_b32 exec_lo, 0xffff; {WMMA3}", "lane 16: this lane is off"),
        (R4, f"s_mov_b32 exec_lo, 0; {WMMA4}", "lane 0: this lane is off"),
        ("gfx950", f"s_mov_b32 exec_hi, 0; {TRANSPOSE}", "lane 32: .* needs every lane on"),
    ],
    FaultKind.UNDEFINED: [
        (C, f"v_add_f32 v1, v5, v0; {STORE_1}", "the stored value"),
        (C, f"v_mov_b32 v1, s9; {STORE_1}", "the stored value"),
        (C, f"s_mov_b64 exec, -3; v_mov_b32 v1, 0; s_mov_b64 exec, -1; {STORE_1}", "wave 0, lane 1:"),
        (R3, f"v_mov_b16 v1.l, 0; {STORE_1}", "the stored value"),
        (C, f"v_and_b32 v1, 0x100, v5; {STORE_1}", "the stored value"),
        (C, f"v_lshlrev_b32 v1, v5, 1; {STORE_SHORT}", "the stored value"),
        (C, f"v_and_b32 v1, 1, v5; v_add_u32 v1, v0, v1; v_lshrrev_b32 v1, 9, v1; {STORE_1}", "stored"),
        (
            C,
            f"v_cmp_eq_u32 vcc, v5, v0; s_nop 1; v_cndmask_b32 v1, 0, v30, vcc; {STORE_1}",
            "wave 0, lane 1:",
        ),
        ("gfx950", f"v_cvt_pk_bf16_f32 v1, v5, v0; {STORE_SHORT}", "the stored value"),
        (C, f"v_mov_b32 v1, 0; global_load_short_d16 v1, v30, s[20:21]; s_waitcnt 0; {STORE_1}", "stored"),
        (C, f"v_mov_b32_dpp v1, v0 row_bcast:15 bound_ctrl:1; {STORE_1}", "lane 0:"),
        (C, f"v_readlane_b32 s4, v0, s9; s_nop 1; v_mov_b32 v1, s4; {STORE_1}", "the stored value"),
        (C, f"ds_read_b32 v1, v30; {LDS_WAIT}; {STORE_1}", "the stored value"),
        (C, f"ds_write_b32 v30, v5; ds_read_b32 v1, v30; {LDS_WAIT}; {STORE_1}", "the stored value"),
        (C, f"s_load_dword s4, s[20:21], 0x204; {LDS_WAIT}; v_mov_b32 v1, s4; {STORE_1}", "stored"),
        (R4, f"v_mov_b32 v1, s2; {STORE_1}", "the stored value"),
        (C, "global_load_dword v1, v5, s[20:21]", "the address"),
        (C, "ds_read_b32 v1, v5", "the address"),
        ("gfx950", "ds_read_b64_tr_b16 v[2:3], v5", "the address"),
        (C, "s_load_dword s4, s[8:9], 0", "the address"),
        (C, "s_cmp_eq_u32 s9, 0; s_cbranch_scc1 {label}", "the branch"),
        (C, "v_cmp_eq_u32 vcc, v5, v0; s_cbranch_vccz {label}", "the branch"),
        (R3, "v_cmpx_eq_u32 v5, v0", "EXEC depends"),
    ],
    FaultKind.MISSING_WAIT: [
        (C, f"{LOAD_1}; {USE_1}", r"v1 is read while the load of line \d+"),
        (C, f"{LOAD_1}; v_mov_b32 v1, 0", "v1 is overwritten"),
        (C, f"{LOAD_2}; {LOAD_1}; s_waitcnt vmcnt(1); {USE_1}", "v1 is read"),
        (C, f"{LOAD_1}; {LDS_WAIT}; {USE_1}", "v1 is read"),
        (C, f"{LOAD_1}; s_waitcnt 0x4070; {USE_1}", "v1 is read"),
        (R3, f"{LOAD_1}; {STORE_0}; s_waitcnt vmcnt(1); {USE_1}", "v1 is read"),
        (R3, f"{LOAD_1}; s_waitcnt_vscnt null, 0; {USE_1}", "v1 is read"),
        (R3, f"{LOAD_1}; s_waitcnt 0x0400; {USE_1}", "v1 is read"),
        (R4, f"{LOAD_1}; s_wait_storecnt_dscnt 0; {USE_1}", "v1 is read"),
        (R4, f"{LOAD_1}; s_wait_loadcnt_dscnt 0x100; {USE_1}", "v1 is read"),
        (R4, f"{LOAD_1}; {LOAD_1}", "v1 is overwritten"),
        (C, f"{LOAD_1}; ds_read_b32 v1, v30", "v1 is overwritten"),
        (
            C,
            "s_load_dword s4, s[0:1], 0; s_load_dword s5, s[0:1], 4; s_waitcnt lgkmcnt(1); s_mov_b32 s6, s4",
            "s4 is read",
        ),
        (C, f"ds_read_b32 v1, v30; s_load_dword s4, s[0:1], 0; s_waitcnt lgkmcnt(1); {USE_1}", "v1 is read"),
        (R4, "s_load_b32 s4, s[0:1], 0; s_wait_dscnt 0; s_mov_b32 s6, s4", "s4 is read"),
        (R4, f"ds_load_b32 v1, v30; s_wait_kmcnt 0; {USE_1}", "v1 is read"),
        (C, f"ds_bpermute_b32 v1, v30, v0; {USE_1}", "v1 is read"),
        ("gfx950", f"{TRANSPOSE}; v_mov_b32 v9, v3", "v3 is read"),
        (C, f"ds_read_b32 v15, v30; {MFMA}", "v15 is read"),
        (C, f"ds_read_b32 v7, v30; {MFMA}", "v7 is overwritten"),
        (C, f"{LDS_STORE}; s_barrier", r"the LDS store of line \d+ may land after this barrier"),
        (R4, f"{LDS_STORE}; {SIGNAL}; s_wait_dscnt 0; {WAIT}", "may land after this barrier"),
        (C, f"{LOAD_1}; {WAVE_1_SKIPS}; s_waitcnt vmcnt(0); {{label}}: {USE_1}", "wave 1: v1 is read"),
        (C, f"{WAVE_1_SKIPS}; {LOAD_1}; {{label}}: {USE_1}", "wave 0: v1 is read"),
    ],
    FaultKind.HAZARD: [
        ("gfx90a", f"v_mov_b32 v1, 0; s_nop 0; {DPP}", r"v1 needs 2 wait states .* has 1; add s_nop 0"),
        (C, f"v_mov_b32 v1, 0; s_branch {{label}}; s_nop 7; {{label}}: {DPP}", "v1 needs 2"),
        (C, f"v_cmpx_eq_u32 vcc, 0, v0; s_nop 3; {DPP}", "exec_lo needs 5"),
        (C, "v_cmp_eq_u32 vcc, 0, v0; s_nop 2; v_div_fmas_f32 v1, v0, v0, v0", "vcc_lo needs 4"),
        (C, "v_readfirstlane_b32 s4, v0; s_nop 2; v_readlane_b32 s5, v0, s4", "s4 needs 4"),
        (C, f"v_readfirstlane_b32 s20, v0; s_nop 3; {LOAD_1}", "s20 needs 5"),
        ("gfx90a", f"{STORE_WIDE}; v_mov_b32 v5, 0", "v5 needs 1"),
        (C, f"{STORE_WIDE}; s_nop 0; v_mov_b32 v5, 0", "v5 needs 2"),
        (C, "v_readfirstlane_b32 s4, v0; s_nop 0; v_mov_b32 v1, s4", "s4 needs 2"),
        (C, "v_mov_b32 v1, 0; v_readlane_b32 s4, v1, 0", "v1 needs 1"),
        ("gfx950", "v_mov_b32 v1, 0; s_nop 0; v_permlane32_swap_b32 v1, v0", "v1 needs 2"),
        (C, f"v_rsq_f32 v1, v0; {USE_1}", "v1 needs 1"),
        (C, f"v_mov_b32_sdwa v1, v0 dst_sel:WORD_1 dst_unused:UNUSED_PAD; {USE_1}", "v1 needs 1"),
        *((chip, f"{BUFFER_STORE}, s9 offen; v_mov_b32 v3, 0", "v3 needs 1") for chip in (C, "gfx950")),
        (C, f"{BUFFER_STORE}, 0 offen; s_nop 0; v_pk_mul_f32 v[4:5], v[0:1], v[0:1]", "v4 needs 2"),
        (C, f"{BUFFER_STORE}, s9 offen; {{label}}: v_mov_b32 v3, 0; s_cbranch_scc1 {{label}}", "v3 needs 1"),
        ("gfx908", f"{BUFFER_STORE}, 0 offen; v_mov_b32 v3, 0", "v3 needs 1"),
        (C, "v_cmp_eq_u32 vcc, 0, v0; s_nop 0; v_cndmask_b32 v1, 0, v0, vcc", "vcc_lo needs 2"),
        (C, "v_cmpx_eq_u32 vcc, 0, v0; s_nop 2; v_readfirstlane_b32 s4, v0", "exec_lo needs 4"),
        (C, "v_mov_b32_sdwa v1, v0 dst_sel:BYTE_0 dst_unused:UNUSED_PAD; v_mov_b32 v1, 0", "v1 needs 1"),
        (C, f"v_cvt_pk_fp8_f32 v1, v0, v0 op_sel:[0,0,1]; {USE_1}", "v1 needs 1"),
        (C, "v_cvt_pk_fp8_f32 v1, v0, v0; v_cvt_pk_fp8_f32 v1, v0, v0 op_sel:[0,0,1]", "v1 needs 1"),
        (C, f"v_fma_mixlo_f16 v1, v0, v0, v0; {USE_1}", "v1 needs 1"),
        ("gfx950", f"v_cvt_scalef32_pk_fp4_f32 v1, v0, v0, 1.0; {USE_1}", "v1 needs 1"),
        ("gfx950", "v_pk_add_f32 v[2:3], v[0:1], v[0:1] op_sel:[0,1]", "can lose its low half"),
        ("gfx950", "v_pk_fma_f32 v[2:3], v[0:1], v[0:1], v[0:1] op_sel:[0,0,1]", "can lose its low half"),
        ("gfx908", "v_mov_b32 v1, 0; s_nop 0; v_accvgpr_write_b32 a0, v1", "v1 needs 2"),
        ("gfx908", "v_cmpx_eq_u32 vcc, 0, v0; s_nop 2; v_accvgpr_write_b32 a0, v0", "exec_lo needs 4"),
        ("gfx908", "v_accvgpr_write_b32 a0, v0; s_nop 1; v_accvgpr_read_b32 v1, a0", "a0 needs 3"),
        (R4, "v_subrev_nc_u32_dpp v1, v0, v0 row_mirror", "reversed subtraction"),
        ("gfx1030", "v_lshlrev_b32_dpp v1, v0, v0 row_mirror", "reversed shift"),
        (R3, f"v_rsq_f32 v1, v0; s_nop 7; {FIVE_OTHERS}; {USE_1}", "v1 is not waited for"),
        (
            "gfx1151",
            "v_mov_b32 v2, 0; v_dual_mov_b32 v8, v0 :: v_dual_mov_b32 v9, v2",
            "v2 is not waited for",
        ),
        (R4, f"v_cmpx_le_u32 0, v0; v_nop; {CROSS_ROWS}", "exec_lo is not waited for"),
        *(
            (chip, apart(first, second, count - 1), f"{register} needs {count} wait states")
            for chip, first, second, register, count in mfma_dependences()
        ),
        (C, f"{{label}}: v_mov_b32 v1, v4; s_nop 7; {MFMA}; s_cbranch_scc1 {{label}}", "v4 needs 7 .* has 1"),
        (R3, f"{WMMA3}; s_nop 7; {WMMA3_OF_RESULT}", "v16 is not waited for .* add v_nop"),
        (R4, f"{WMMA4}; v_wmma_f32_16x16x16_f16 v[0:7], v[8:11], v[20:23], 0", "v20 is not waited for"),
        (R3, "v_wmma_f32_16x16x16_f16 v[8:15], v[8:15], v[16:23], 0", "overwrites a source"),
        (R4, "v_wmma_f32_16x16x16_f16 v[0:7], v[16:19], v[16:19], v[4:11]", "overwrites a source"),
        (C, f"s_and_saveexec_b64 s[4:5], -1; {MFMA}", r"needs every lane on, and line \d+ may switch"),
        (R3, f"v_cmpx_le_u32 0, v0; s_cbranch_execz {{label}}; {WMMA3}", "needs every lane on"),
        (
            R4,
            f"{{label}}: {WMMA4}; s_and_not1_b32 exec_lo, exec_lo, -1; s_cbranch_execnz {{label}}",
            "every lane",
        ),
        ("gfx950", f"s_xor_b64 exec, exec, 0; {TRANSPOSE}", "needs every lane on"),
    ],
    FaultKind.LDS_RACE: [
        (C, f"{LDS_STORE}; {LDS_WAIT}; {READ_OTHER_WAVE}", "LDS byte 256: wave 1 wrote it with no barrier"),
        (C, f"{READ_OTHER_WAVE}; {LDS_WAIT}; {LDS_STORE}", "LDS byte 0: wave 1 read it"),
        (C, f"v_mov_b32 v3, 0; ds_read_b32 v1, v3; {LDS_STORE}", "LDS byte 0: another wave read it"),
        (
            C,
            f"v_mov_b32 v3, 0; {WAVE_1_SKIPS}; ds_read_b32 v1, v3; s_endpgm; "
            "{label}: ds_read_b32 v1, v3; ds_write_b32 v3, v3",
            "wave 1, lane 0: LDS byte 0: another wave read it",
        ),
        ("gfx950", f"{LDS_STORE}; {LDS_WAIT}; {TRANSPOSE}", "LDS byte 256: wave 1 wrote it"),
        (C, f"{LDS_STORE}; v_xor_b32 v3, 0x103, v30; ds_read_u8 v1, v3", "LDS byte 259: wave 1 wrote it"),
        (C, f"{LDS_STORE}; ds_read_b32 v1, v30 offset:1", "wave 0, lane 63: LDS byte 256: wave 1 wrote it"),
        (C, f"{READ_OTHER_WAVE}; ds_write_b16 v30, v0 offset:2", "LDS byte 2: wave 1 read it"),
        (C, "v_and_b32 v3, 0xff, v30; ds_write_b32 v3, v3", "another wave wrote it"),
        (C, "v_and_b32 v3, 0x100, v30; ds_write_b32 v3, v0", "lanes of this wave store different values"),
        (R4, f"{LDS_STORE}; s_wait_dscnt 0; {SIGNAL}; {READ_OTHER_WAVE}; {WAIT}", "wave 2 wrote it"),
        (R4, f"{SIGNAL}; {LDS_STORE}; s_wait_dscnt 0; {WAIT}; {READ_OTHER_WAVE}", "wave 2 wrote it"),
    ],
    FaultKind.BARRIER: [
        (C, f"{WAVE_1_SKIPS}; s_barrier", "wave 0: wave 1 ended without reaching this barrier"),
        (R4, f"{WAVE_1_SKIPS}; {SIGNAL}; {WAIT}", "wave 2 ended without"),
        (R4, WAIT, "has not signalled"),
        (R4, SIGNAL, "has not waited"),
        (R4, f"{SIGNAL}; {SIGNAL}; {WAIT}", "has not waited"),
    ],
    FaultKind.RUNAWAY: [(C, "{label}: s_branch {label}", "more than 1000 instructions")],
    FaultKind.UNSUPPORTED: [
        (C, "v_sin_f32 v1, v0", "unknown instruction 'v_sin_f32'"),
        (C, "global_atomic_add v30, v0, s[22:23]", "unknown instruction 'global_atomic_add'"),
        (C, "v_pk_fmac_f16 v1, v0, v0", "unknown instruction 'v_pk_fmac_f16'"),
        (R3, "v_dual_mov_b32 v1, v0 :: v_dual_mul_dx9_zero_f32 v2, v5, v6", "'v_dual_mul_dx9_zero_f32'"),
        (C, ".long 0xbf800000", "unknown instruction '.long'"),
        (C, "v_add_f32 v1, v0, v0 mul:2", "unknown modifier 'mul'"),
        (C, "v_add_co_u32 v1, vcc, v0, v0 clamp", "unknown modifier 'clamp'"),
        (C, f"{RESOURCE}; buffer_load_dword v1, v0, s[4:7], 0 idxen", "unknown modifier 'idxen'"),
        (C, f"{RESOURCE}; s_bitset1_b32 s5, 18; buffer_load_dword v1, off, s[4:7], 0", "only raw buffers"),
        (C, "v_mov_b32 v1, 1+2", r"'1\+2' is not a register or a plain number"),
        (C, "v_mov_b32 v1 v0", "expected 2 operands"),
        (C, "v_pk_add_f32 v[2:3], v[2:3], 1.0", "high dword of a packed constant"),
        (C, "ds_swizzle_b32 v1, v0 offset:0xc020", "unknown swizzle"),
        *((C, f"{MFMA} {name}:1", f"unknown modifier '{name}'") for name in ("cbsz", "abid", "blgp")),
        (R3, f"{WMMA3} neg_lo:[1,0,0]", "unknown modifier 'neg_lo'"),
        (R4, f"{WMMA4} neg_hi:[0,1,0]", "unknown modifier 'neg_hi'"),
        (C, "v_mfma_f32_4x4x4_16b_f16 v[4:7], v[8:9], v[8:9], 0", "unknown instruction"),
        ("gfx908", "v_mfma_f32_16x16x16f16 a[0:3], v[8:9], v[8:9], a[0:3]", "unknown instruction"),
        (C, "v_cvt_pk_f32_fp8_sdwa v[2:3], v0 src0_sel:BYTE_1", "must choose a word"),
        (C, "s_branch 1", "'1' is not a label"),
        (C, "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3", "only the denormal fields"),
        (R4, "s_barrier_signal -2", "only the workgroup's barrier"),
    ],
}

SOUND = [
    (C, f"{LOAD_1} offset:6"),
    (C, f"s_mov_b64 exec, 0; {LOAD_1} offset:4000; s_waitcnt 0; {STORE_1} offset:4000"),
    (C, f"s_load_dword s4, s[20:21], 0x204; {LDS_WAIT}; v_mov_b32 v1, s4; {STORE_SHORT}"),
    (C, "v_add_f32 v1, v5, v0; ds_write_b32 v30, v1"),
    (C, f"s_mov_b64 exec, 5; v_mov_b32 v2, 0; v_add_f32 v1, v2, v2; {STORE_1}"),
    (R3, f"v_mov_b16 v1.l, 0; {STORE_SHORT}"),
    (R3, f"v_mov_b16 v2.l, 0; v_cvt_f32_f16 v1, v2.l; {STORE_1}"),
    (R3, f"v_mov_b16 v2.l, 0; v_lshlrev_b32 v1, 16, v2; {STORE_1}"),
    (R3, f"v_mov_b16 v2.l, 0; v_and_b32 v1, 0xffff, v2; {STORE_1}"),
    (R3, f"v_mov_b16 v2.l, 0; v_add_nc_u32 v1, v0, v2; {STORE_SHORT}"),
    (R3, f"v_perm_b32 v1, v5, v0, 0x03020100; {STORE_1}"),
    ("gfx950", f"v_cvt_pk_bf16_f32 v1, v0, v5; {STORE_SHORT}"),
    (C, f"v_mov_b32 v2, 0; v_mad_u64_u32 v[4:5], vcc, v0, v0, v[2:3]; v_mov_b32 v1, v4; {STORE_1}"),
    (C, f"s_mov_b64 vcc, -1; v_cndmask_b32 v1, v5, v0, vcc; {STORE_1}"),
    (C, "s_andn2_b64 s[8:9], s[8:9], exec; s_cbranch_scc1 {label}"),
    (C, f"v_lshlrev_b32 v2, 8, v5; v_cvt_pk_f32_fp8 v[2:3], v2; v_mov_b32 v1, v2; {STORE_1}"),
    *((C, MFMA), (R3, WMMA3), (R4, WMMA4), ("gfx950", TRANSPOSE)),
    *((chip, apart(first, second, count)) for chip, first, second, _, count in mfma_dependences()),
    *((chip, f"{mfma(shape)}; {mfma(shape, 'v[16:19]', c='v[4:7]')}") for chip, shape in MFMA_WAITS),
    ("gfx90a", f"{mfma('16f16')}; {mfma('16bf16_1k', c='v[4:7]')}"),
    (C, f"{MFMA}; v_mov_b32 v8, v12"),
    (R3, f"{WMMA3}; v_nop; {WMMA3_OF_RESULT}"),
    (R4, f"{WMMA4}; v_wmma_f32_16x16x16_f16 v[16:23], v[8:11], v[8:11], v[16:23]; v_mov_b32 v1, v16"),
    (C, f"s_and_saveexec_b64 s[4:5], 1; s_or_b64 exec, exec, s[4:5]; {MFMA}"),
    (C, "s_or_b32 s8, s8, 1; s_cbranch_scc1 {label}"),
    (C, f"{LOAD_1}; {LOAD_2}; s_waitcnt vmcnt(1); {USE_1}"),
    (C, f"{LOAD_1}; {STORE_0}; s_waitcnt vmcnt(1); {USE_1}"),
    (C, f"{LOAD_1}; s_waitcnt 0x0f70; {USE_1}"),
    (C, f"{LOAD_1}; {LOAD_1}"),
    (R3, f"{LOAD_1}; s_waitcnt 0x03f7; {USE_1}"),
    (R3, "global_load_d16_hi_b16 v1, v30, s[20:21]; v_mov_b16 v1.l, 0"),
    (R4, f"{LOAD_1}; {LOAD_2}; s_wait_loadcnt_dscnt 0x100; {USE_1}"),
    (R4, f"{LOAD_1}; global_inv scope:SCOPE_SE; s_wait_loadcnt 1; {USE_1}"),
    (C, f"ds_read_b32 v1, v30; ds_read_b32 v2, v30; s_waitcnt lgkmcnt(1); {USE_1}"),
    (C, f"{LOAD_1}; s_barrier"),
    (C, f"v_mov_b32 v1, 0; s_nop 1; {DPP}"),
    (R3, f"v_mov_b32 v1, 0; {DPP}"),
    ("gfx90a", f"v_rsq_f32 v1, v0; {USE_1}"),
    (C, f"{ONLY_LANE_0}; {BUFFER_STORE}, s9 offen; s_nop 0; v_mov_b32 v3, 0"),
    (C, f"{ONLY_LANE_0}; {BUFFER_STORE}, s9 offen; v_mov_b32 v6, 0"),
    ("gfx90a", f"{ONLY_LANE_0}; {BUFFER_STORE}, s9 offen; v_mov_b32 v3, 0"),
    (C, "v_pk_add_f32 v[2:3], v[0:1], v[0:1] op_sel:[0,1]"),
    ("gfx950", "v_pk_add_f32 v[2:3], v[0:1], v[0:1] op_sel:[1,0]"),
    (
        "gfx908",
        f"v_accvgpr_write_b32 a39, v0; v_mov_b32 v39, v5; s_nop 2; "
        f"v_accvgpr_read_b32 v1, a39; s_nop 2; {STORE_1}",
    ),
    (R3, "v_lshlrev_b32_dpp v1, v0, v0 row_mirror"),
    (R3, f"v_rsq_f32 v1, v0; v_mov_b32 v8, 0; {FIVE_OTHERS}; {USE_1}"),
    (R3, f"v_rsq_f32 v1, v0; s_waitcnt_depctr 0xfff; {USE_1}"),
    ("gfx1151", f"v_rsq_f32 v1, v0; {USE_1}"),
    ("gfx1151", "v_mov_b32 v1, 0; v_dual_mov_b32 v8, v0 :: v_dual_mov_b32 v9, v1"),
    (R4, "v_mov_b32 v2, 0; v_dual_mov_b32 v8, v0 :: v_dual_mov_b32 v9, v2"),
    (R4, f"v_cmpx_le_u32 0, v0; v_mov_b32 v8, 0; {CROSS_ROWS}"),
    (C, f"{LDS_STORE}; ds_read_b32 v1, v30; {LDS_WAIT}; {STORE_1}"),
    (C, "v_and_b32 v3, 0x100, v30; ds_write_b32 v3, v3"),
    (C, "v_lshrrev_b32 v3, 6, v0; ds_write_b8 v3, v3"),
    (
        C,
        f"{LDS_STORE}; {LDS_WAIT}; s_barrier; ds_write_b16 v30, v0 offset:2; "
        "v_xor_b32 v3, 0x100, v30; ds_read_u16 v1, v3",
    ),
    (C, f"{LDS_STORE}; {LDS_WAIT}; s_barrier; {READ_OTHER_WAVE}; {LDS_WAIT}; s_barrier; {LDS_STORE}"),
    (R4, f"{LDS_STORE}; s_wait_dscnt 0; {SIGNAL}; {WAIT}; {READ_OTHER_WAVE}; s_wait_dscnt 0; {STORE_1}"),
    (C, f"{WAVE_1_SKIPS}; s_barrier; s_endpgm; {{label}}: s_barrier"),
]

FAULTS = [(kind, *row) for kind, rows in BROKEN.items() for row in rows]
KERNELS = [(chip, body) for _, chip, body, _ in FAULTS] + SOUND


@cache
def code_object(chip):
    """`{label}` is the end of a kernel that does not place it."""
    bodies = {
        f"k{index}": (body if "{label}:" in body else f"{body}; {{label}}:").format(label=f".L{index}")
        for index, (its_chip, body) in enumerate(KERNELS)
        if its_chip == chip
    }
    return build(chip, bodies)


def execute(chip, body):
    # The space around the tensors keeps an access that misses one from landing in the other.
    space = np.zeros(16384, np.uint8)
    space = space[-space.ctypes.data % 64 :]
    x, y = space[1024:][:518], space[8192:][:512]
    return launch(code_object(chip), f"k{KERNELS.index((chip, body))}", x, y, 128, instruction_limit=1000)


@pytest.mark.parametrize(("kind", "chip", "body", "message"), FAULTS)
def test_a_broken_kernel_is_reported(kind, chip, body, message):
    with pytest.raises(SimulatorFault, match=message) as raised:
        execute(chip, body)
    assert raised.value.kind is kind


@pytest.mark.parametrize(("chip", "body"), SOUND)
def test_a_sound_kernel_runs_to_its_end(chip, body):
    counts = execute(chip, body)
    assert counts.mnemonics["s_endpgm"] == counts.waves


def test_a_fault_says_where_it_happened():
    body = f"s_mul_i32 s2, s2, 0x200; v_add_u32 v30, s2, v30; v_cmpx_lt_u32 vcc, 2, v0; {STORE_0}"
    with pytest.raises(SimulatorFault) as raised:
        run(C, body, y=np.zeros(300 * 128 + 70, np.uint32), block=128, grid=301)
    fault = pickle.loads(pickle.dumps(raised.value))
    line = module(C, {"k": body}).splitlines().index(STORE_0) + 1
    assert (fault.kernel, fault.workgroup, fault.wave, fault.lane) == ("k", (300, 0, 0), 1, 6)
    assert str(fault).startswith("out-of-bounds access in kernel k, workgroup (300, 0, 0), wave 1, lane 6: ")
    assert str(fault).endswith(f"\n  line {line}: {STORE_0}")


def test_an_endless_loop_ends_by_default():
    with pytest.raises(SimulatorFault, match="this loop may never end"):
        run(C, ".Lagain: " + "s_nop 0; " * 50 + "s_branch .Lagain")


def test_a_wave_may_not_run_past_the_end_of_its_kernel():
    with pytest.raises(SimulatorFault, match="runs past the end"):
        run(C, "s_branch .Lend; s_endpgm; .Lend: s_nop 0; .size k, .-k")
