"""The vector ALU and its operand modifiers, on worked values."""

import pytest
from sim_harness import INF, NAN, Case, checker, op

C, C4, R3, R4 = "gfx942", "gfx950", "gfx1100", "gfx1201"
SNAN, DENORMAL = 0x7F800001, 0x00000100


def compare(mnemonic, a, b, holds):
    return Case(R3, f"{mnemonic} s10, v1, v2", {"v1": a, "v2": b}, {"s10": -holds})


def wide(chip, code, before, result, **more):
    return Case(chip, code, before, {"v10": result, "v11": result >> 32, **more})


INTEGERS = [
    op(C, "v_add_u32", -1, 3, 2),
    op(R3, "v_sub_nc_u32", 1, 3, -2),
    op(C, "v_subrev_u32", 1, 3, 2),
    op(C, "v_sub_u32 clamp", 1, 3, 0),
    op(C, "v_add_i32 clamp", 0x7FFFFFFF, 3, 0x7FFFFFFF),
    op(C, "v_mul_lo_u32", 0x10001, 0x10001, 0x20001),
    op(C, "v_mul_hi_u32", 0x80000000, 6, 3),
    op(C, "v_mul_hi_i32", 0x80000000, 6, -3),
    op(C, "v_mul_u32_u24", 0xFF800000, 2, 0x1000000),
    op(C, "v_mul_hi_u32_u24", 0xFF800000, 0x400, 2),
    op(C, "v_mad_i32_i24", 0x00FFFFFF, 5, 1, -4),
    op(C, "v_mad_u32_u16 op_sel:[1,0,0,0]", 0xFFFF0002, 0x10003, 3, 0x30000),
    op(C, "v_add3_u32", 1, 2, -4, -1),
    op(C, "v_xad_u32", 6, 3, 1, 6),
    op(C, "v_lshl_add_u32", 3, 4, 1, 49),
    op(C, "v_add_lshl_u32", 3, 4, 1, 14),
    op(C, "v_min_i32", -1, 1, -1),
    op(C, "v_max_u32", -1, 1, -1),
    op(C, "v_max3_i32", -1, 1, 7, 7),
    op(C, "v_med3_i32", 200, -128, 127, 127),
    op(C, "v_med3_i32", 5, -128, 127, 5),
    op(R3, "v_maxmin_i32", 1, 9, 5, 5),
    op(R3, "v_minmax_u32", 1, 9, 5, 5),
    op(C, "v_lshlrev_b32", 33, 3, 6),
    op(C, "v_lshrrev_b32", 4, -1, 0x0FFFFFFF),
    op(C, "v_ashrrev_i32", 4, -32, -2),
    op(C, "v_and_or_b32", 0b1100, 0b0110, 1, 0b0101),
    op(C, "v_lshl_or_b32", 3, 4, 0x11, 0x31),
    op(C, "v_or3_b32", 1, 3, 8, 11),
    op(R3, "v_xor3_b32", 1, 3, 8, 10),
    op(C, "v_bfi_b32", 0xFFFF0000, 0x11112222, 0x33334444, 0x11114444),
    op(C, "v_bfe_u32", 0x12345678, 16, 4, 4),
    op(C, "v_bfe_u32", 0x12345678, 4, 32, 0),
    op(C, "v_bfe_i32", 0x00008000, 8, 8, -128),
    op(C, "v_bfm_b32", 4, 8, 0xF00),
    op(C, "v_bfrev_b32", 1, 0x80000000),
    op(C, "v_ffbh_u32", 0x100, 23),
    op(R3, "v_ctz_i32_b32", 0, -1),
    op(C, "v_bcnt_u32_b32", 0xFF, 300, 308),
    op(C, "v_alignbit_b32", 0x11112222, 0x33334444, 16, 0x22223333),
    op(C, "v_alignbyte_b32", 0x11112222, 0x33334444, 1, 0x22333344),
    op(C, "v_perm_b32", 0x77665544, 0x33221100, 0x07060302, 0x77663322),
    op(C, "v_perm_b32", 0x00008000, 0x00007F00, 0x0D0C0A08, 0xFF00FF00),
    Case(
        C, "v_perm_b32 v10, v1, v2, s1", {"v1": 0x80665544, "v2": 0x11, "s1": 0x0B0C0400}, {"v10": 0xFF004411}
    ),
    op(C4, "v_bitop3_b32 bitop3:0xea", 0b1100, 0b0110, 1, 0b0101),
    op(C4, "v_bitop3_b32 bitop3:0x6c", 0xF0, 0xCC, 0xAA, 0x6C),
    op(C4, "v_ashr_pk_i8_i32", 1000, -6, 1, 0xAAAAFD7F),
    op(C, "v_cvt_pk_i16_i32", 70000, -70000, 0x80007FFF),
    Case(
        C,
        "v_add_co_u32 v10, vcc, v1, v2; s_nop 1; v_addc_co_u32 v11, vcc, 0, v1, vcc",
        {"v1": lambda lane: lane, "v2": -40},
        {"v10": lambda lane: lane - 40, "v11": lambda lane: lane + (lane >= 40), "vcc_hi": 0},
    ),
    Case(
        R3,
        "v_sub_co_u32 v10, s4, v1, v2; v_subrev_co_ci_u32 v11, null, 1, v2, s4",
        {"v1": lambda lane: lane, "v2": 3},
        {"s4": 0b111, "v11": lambda lane: 1 if lane < 3 else 2},
    ),
    wide(C, "v_mad_u64_u32 v[10:11], s[4:5], v1, v1, -1", {"v1": 2**31}, 2**62 - 1, s4=-1),
    wide(R4, "v_mad_co_i64_i32 v[10:11], s4, v1, v2, 1", {"v1": -2, "v2": 2**30}, 1 - 2**31, s4=-1),
    wide(C, "v_lshl_add_u64 v[10:11], v[2:3], 4, v[2:3]", {"v2": 2**31, "v3": 1}, 17 * 3 * 2**31),
    wide(C, "v_lshl_add_u64 v[10:11], v[2:3], 5, 0", {"v2": 3, "v3": 0}, 3),
    wide(C, "v_lshlrev_b64 v[10:11], 33, v[2:3]", {"v2": 3, "v3": 0}, 6 << 32),
    wide(C, "v_ashrrev_i64 v[10:11], 33, v[2:3]", {"v2": 0, "v3": -4}, -2),
]

FLOATS = [
    op(C, "v_add_f32", 1.0, 2.0**-24, 1.0),
    op(C, "v_sub_f32", 1.0, 3.0, -2.0),
    op(C, "v_subrev_f32", 1.0, 3.0, 2.0),
    op(C, "v_mul_f32", DENORMAL, 2.0, 2 * DENORMAL),
    op(C, "v_mul_f32", DENORMAL, 2.0**100, 0.0, float_denorm_mode_32=0),
    op(C, "v_mul_f32", -(2.0**-100), 2.0**-30, -0.0, float_denorm_mode_32=0),
    Case(R3, "s_denorm_mode 12; v_add_f32 v10, v1, v1", {"v1": DENORMAL}, {"v10": 0}),
    Case(C, "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 0; v_add_f32 v10, v1, v1", {"v1": 1}, {"v10": 0}),
    op(C, "v_mul_f32 clamp", 3.0, 0.5, 1.0),
    op(C, "v_mul_f32 clamp", NAN, 0.5, 0.0),
    op(C, "v_fma_f32", 1 + 2.0**-12, 1 + 2.0**-12, -1.0, 2.0**-11 + 2.0**-24),
    # The product is a tie, which an addend too small for float64 has to break.
    op(C, "v_fma_f32", 1 + 2.0**-12, 1 + 2.0**-12, 2.0**-80, 1 + 2.0**-11 + 2.0**-23),
    op(C, "v_fma_f32", 1.5, 1 + 2.0**-23, -(2.0**-80), 1.5 + 2.0**-23),
    op("gfx90a", "v_mad_f32", 1 + 2.0**-12, 1 + 2.0**-12, -1.0, 2.0**-11),
    op(C, "v_fma_f32", INF, 1.0, 1.0, INF),
    Case(C, "v_fmac_f32 v10, v1, v2", {"v1": 2.0, "v2": 3.0, "v10": 1.0}, {"v10": 7.0}),
    Case(C, "v_fmaak_f32 v10, v1, v2, 0x41200000", {"v1": 2.0, "v2": 3.0}, {"v10": 16.0}),
    Case(C, "v_fmamk_f32 v10, v1, 0x41200000, v2", {"v1": 2.0, "v2": 3.0}, {"v10": 23.0}),
    Case(C, "v_fma_f32 v10, -|v1|, neg(2.0), -v2", {"v1": -3.0, "v2": 1.0}, {"v10": 5.0}),
    op(C, "v_max_f32", NAN, -1.0, -1.0),
    op(C, "v_max_f32", 1.0, SNAN, 0x7FC00001),
    op(C, "v_max_f32", 1.0, SNAN, 1.0, ieee_mode=0),
    op(R4, "v_max_num_f32", 1.0, SNAN, 1.0),
    op(C, "v_max_f32", 0.0, -0.0, 0.0),
    op(C, "v_min_f32", -0.0, 0.0, -0.0),
    op(C, "v_max3_f32", 1.0, NAN, 3.0, 3.0),
    op(C, "v_min3_f32", 1.0, -2.0, 3.0, -2.0),
    op(C, "v_med3_f32", -500.0, -448.0, 448.0, -448.0),
    op(R4, "v_med3_num_f32", 3.0, 9.0, 1.0, 3.0),
    op(C, "v_med3_f32", NAN, -448.0, 448.0, -448.0),
    op(R4, "v_maximum_f32", 1.0, NAN, NAN),
    op(C4, "v_maximum3_f32", 1.0, 5.0, 2.0, 5.0),
    op(C4, "v_minimum3_f32", 1.0, 5.0, NAN, NAN),
    op(R3, "v_maxmin_f32", 1.0, 9.0, 5.0, 5.0),
    op(R4, "v_minmax_num_f32", 1.0, 9.0, 5.0, 5.0),
    op(R4, "v_maximumminimum_f32", 1.0, 9.0, 5.0, 5.0),
    op(C, "v_rcp_f32", -2.0, -0.5),
    op(C, "v_rcp_f32", 2.0**127, 0.0),
    op(C, "v_rsq_f32", 4.0, 0.5),
    op(C, "v_rsq_f32", DENORMAL, INF),
    op(C, "v_sqrt_f32", 2.0, 0x3FB504F3),
    op(C, "v_exp_f32", -3.0, 0.125),
    op(C, "v_log_f32", 8.0, 3.0),
    op(C, "v_ldexp_f32", 3.0, -2, 0.75),
    op(C, "v_frexp_mant_f32", 12.0, 0.75),
    op(C, "v_frexp_exp_i32_f32", 12.0, 4),
    op(C, "v_rndne_f32", 2.5, 2.0),
    op(C, "v_floor_f32", -2.5, -3.0),
    op(C, "v_ceil_f32", 2.25, 3.0),
    op(C, "v_trunc_f32", -2.75, -2.0),
]

CONVERSIONS = [
    op(C, "v_cvt_f32_i32", -(2**24) - 1, -(2.0**24)),
    op(C, "v_cvt_f32_u32", 2**31, 2.0**31),
    op(C, "v_cvt_i32_f32", -2.9, -2),
    op(C, "v_cvt_i32_f32", 3e9, 0x7FFFFFFF),
    op(C, "v_cvt_i32_f32", NAN, 0),
    op(C, "v_cvt_u32_f32", -1.0, 0),
    op(C, "v_cvt_f32_ubyte2", 0x00FF0102, 255.0),
    op(C, "v_cvt_f32_ubyte1_sdwa src0_sel:WORD_1", 0x04030201, 4.0),
    op(C, "v_cvt_f32_f16", 0x1234C100, -2.5),
    op(C, "v_cvt_f16_f32", 65520.0, 0x00007C00),
    op(R3, "v_cvt_f16_f32", 1 + 2.0**-11, 0xAAAA3C00),
    op(C, "v_cvt_pkrtz_f16_f32", 1e6, -1.9999, 0xBFFF7BFF),
    op("gfx1201", "v_cvt_pk_i16_f32", -2.9, 1e6, 0x7FFFFFFE),
    op("gfx1201", "v_cvt_pk_u16_f32", -2.9, 3.9, 0x00030000),
    op(C4, "v_cvt_pk_f16_f32", 1.0, -1.9999, 0xC0003C00),
    op(C4, "v_cvt_pk_bf16_f32", 0x3F808000, 0x3F818000, 0x3F823F80),
    op(C4, "v_cvt_pk_bf16_f32", 0x7FFFFFFF, 0x7F7FFFFF, 0x7F807FFF),
    op(C4, "v_cvt_f32_bf16", 0x1234BFC0, -1.5),
    op(C, "v_cvt_pk_fp8_f32", 1.0, -0.0, 0xAAAA0040),
    op(C, "v_cvt_pk_fp8_f32 op_sel:[0,0,1]", 240.0, 300.0, 0x807FBBBB),
    op(C4, "v_cvt_pk_fp8_f32", 448.0, -1.0, 0xAAAAB87E),
    op(R4, "v_cvt_pk_bf8_f32", 1.0, 1e6, 0xAAAA7C3C),
    op(R4, "v_cvt_f32_fp8_e64 byte_sel:1", 0x7E00, 448.0),
    *(
        Case(chip, f"v_cvt_pk_f32_{form} v[2:3], v2 {select}", {"v2": 0xC448B840}, {"v2": low, "v3": high})
        for chip, form, select, low, high in (
            (C, "fp8", "", 1.0, -0.5),
            (C, "bf8_sdwa", "src0_sel:WORD_1", 4.0, -2.0),
            (C4, "fp8_sdwa", "src0_sel:WORD_0", 2.0, -1.0),
            (C4, "fp8_sdwa", "src0_sel:WORD_1", 4.0, -3.0),
            (R4, "bf8", "", 2.0, -0.5),
            (R4, "fp8_e64", "op_sel:[1,0]", 4.0, -3.0),
        )
    ),
    op(C4, "v_cvt_scalef32_pk_fp8_f32 op_sel:[0,0,0,1]", 4.0, 8.0, 4.0, 0x4038BBBB),
    op(C4, "v_cvt_scalef32_pk_fp4_f32 op_sel:[0,0,1,0]", 5.0, -100.0, 2.0, 0xAAAAF4BB),
]

HALVES = [
    op(C, "v_add_f16", 0x3C00, 0x4000, 0x00004200),
    op(C, "v_fma_f16 op_sel:[1,0,0,1]", 0x40000000, 0x4200, 0x3C00, 0x4700BBBB),
    op(C, "v_lshlrev_b16", 8, 0x11223344, 0x00004400),
    op(R3, "v_lshlrev_b16", 8, 0x11223344, 0xAAAA4400),
    op(C, "v_pack_b32_f16 op_sel:[1,0,0]", 0x11112222, 0x33334444, 0x44441111),
    Case(C, "v_mul_f16 v10, 0.5, v1", {"v1": 0x4400}, {"v10": 0x4000}),
    Case(R3, "v_mov_b16 v10.h, v1.l", {"v1": 0x11112222, "v10": 0xAAAABBBB}, {"v10": 0x2222BBBB}),
    Case(R3, "v_or_b16 v10.l, v1.h, v1.l", {"v1": 0x11112222, "v10": 0xAAAABBBB}, {"v10": 0xAAAA3333}),
    Case(R3, "v_cvt_f32_f16 v10, v1.h", {"v1": 0xC1000000}, {"v10": -2.5}),
    Case(R3, "v_swap_b16 v1.h, v2.l", {"v1": 0x11112222, "v2": 0x3333}, {"v1": 0x33332222, "v2": 0x1111}),
    op(C, "v_cvt_f32_f16_sdwa src0_sel:WORD_1", 0xC1000000, -2.5),
    op(C, "v_or_b32_sdwa dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:BYTE_1", 0x123456, 0x100, 0x01340000),
    op(C, "v_mov_b32_sdwa dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE", 0x1234, 0xAAAA34BB),
    op(C, "v_mov_b32_sdwa dst_sel:BYTE_1 dst_unused:UNUSED_SEXT", 0x80, 0xFFFF8000),
    Case(C, "v_cvt_f32_i32_sdwa v10, sext(v1) src0_sel:BYTE_2", {"v1": 0xFE0000}, {"v10": -2.0}),
    op(C, "v_pk_add_f16", 0x40003C00, 0x44004200, 0x46004400),
    op(C, "v_pk_mul_f16 op_sel:[1,0] op_sel_hi:[0,1] neg_hi:[1,0]", 0x40003C00, 0x44004200, 0xC4004600),
    op(C, "v_pk_max_i16", 0xFFFF0005, 0x00010002, 0x00010005),
    op(C, "v_pk_add_u16", 0x0001FFFF, 0x00010002, 0x00020001),
    Case(C, "v_pk_lshlrev_b16 v10, 8, v1 op_sel_hi:[0,1]", {"v1": 0x11223344}, {"v10": 0x22004400}),
    op(C, "v_fma_mix_f32 op_sel:[1,0,0] op_sel_hi:[1,0,1]", 0x40000000, 1.5, 0x3C00, 4.0),
    op(C, "v_fma_mixlo_f16", 2.0, 1.5, 1.0, 0xAAAA4400),
    # 1 + 2^-11 + 2^-30 is rounded to f32 first, and is then a tie.
    op(R3, "v_fma_mixhi_f16", 1 + 2.0**-11, 1.0, 2.0**-30, 0x3C00BBBB),
    Case(C, "v_fma_mix_f32 v10, -|v1|, 1.0, 0 op_sel_hi:[1,1,0]", {"v1": 0x4000}, {"v10": -2.0}),
]

_PAIRS = {"v2": 1.0, "v3": 2.0, "v4": 10.0, "v5": 20.0}
PAIRS = [
    Case(C, "v_pk_add_f32 v[10:11], v[2:3], v[4:5] neg_lo:[0,1]", _PAIRS, {"v10": -9.0, "v11": 22.0}),
    Case(
        C,
        "v_pk_mul_f32 v[2:3], v[2:3], v[4:5] op_sel:[1,0] op_sel_hi:[0,1]",
        _PAIRS,
        {"v2": 20.0, "v3": 20.0},
    ),
    Case(
        C, "v_pk_fma_f32 v[10:11], v[2:3], 2.0, v[4:5] op_sel_hi:[1,0,1]", _PAIRS, {"v10": 12.0, "v11": 24.0}
    ),
    Case(C, "v_pk_mov_b32 v[10:11], v[2:3], v[4:5] op_sel:[1,0]", _PAIRS, {"v10": 2.0, "v11": 10.0}),
    Case(C, "v_swap_b32 v2, v3", _PAIRS, {"v2": 2.0, "v3": 1.0}),
    Case(C, "v_accvgpr_write_b32 a2, v3; v_accvgpr_read_b32 v10, a2", _PAIRS, {"v2": 1.0, "v10": 2.0}),
    Case(R3, "v_dual_mov_b32 v2, v3 :: v_dual_add_f32 v3, v2, v4", _PAIRS, {"v2": 2.0, "v3": 11.0}),
    Case(
        R4,
        "v_dual_cndmask_b32 v10, v2, v3 :: v_dual_fmac_f32 v5, v3, v4",
        {**_PAIRS, "vcc_lo": 0b10},
        {"v10": lambda lane: 2.0 if lane == 1 else 1.0, "v5": 40.0},
    ),
]

COMPARISONS = [
    compare("v_cmp_lt_i32", -1, 0, True),
    compare("v_cmp_lt_u32", -1, 0, False),
    compare("v_cmp_ne_u16", 0x10005, 0x20005, False),
    compare("v_cmp_le_f32", 0.0, -0.0, True),
    compare("v_cmp_lg_f32", NAN, 1.0, False),
    compare("v_cmp_neq_f32", NAN, 1.0, True),
    compare("v_cmp_ngt_f32", NAN, 1.0, True),
    compare("v_cmp_u_f32", 1.0, NAN, True),
    compare("v_cmp_o_f32", 1.0, NAN, False),
    *(
        Case(R3, "v_cmp_class_f32 s10, v1, v2", {"v1": x, "v2": lambda lane: 1 << lane}, {"s10": 1 << bit})
        for bit, x in enumerate([SNAN, NAN, -INF, -1.0, 0x80000001, -0.0, 0.0, 1, 1.0, INF])
    ),
    Case(
        C, "v_cmp_gt_i64 vcc, 0, v[2:3]", {"v2": 1, "v3": lambda lane: 32 - lane}, {"vcc_lo": 0, "vcc_hi": ~1}
    ),
    Case(R3, "s_mov_b32 exec_lo, 0xf0; v_cmp_gt_u32 s10, 6, v0", {"s10": -1}, {"s10": 0x30}),
    Case(R3, "v_cmpx_gt_u32 2, v0; s_mov_b32 s10, exec_lo", {"vcc_lo": 8}, {"s10": 3, "vcc_lo": 8}),
    Case(C, "v_cmpx_gt_u32 vcc, 2, v0; s_mov_b32 s10, exec_lo", {}, {"s10": 3, "vcc_lo": 3}),
    Case(
        C,
        "v_cndmask_b32 v10, v1, -v1, s[4:5]",
        {"v1": 1.0, "s4": 1, "s5": 2},
        {"v10": lambda lane: -1.0 if lane in (0, 33) else 1.0},
    ),
]

CASES = [*INTEGERS, *FLOATS, *CONVERSIONS, *HALVES, *PAIRS, *COMPARISONS]
check = checker(CASES)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_worked_value(case):
    check(case)
