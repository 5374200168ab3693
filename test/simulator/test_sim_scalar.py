"""The scalar ALU, on worked values."""

import pytest
from sim_harness import Case, checker, op

C, R3, R4 = "gfx942", "gfx1100", "gfx1201"


def with_scc(chip, mnemonic, a, b, result, scc, scc_before=None):
    before = {"s1": a, "s2": b, "scc": 1 - scc if scc_before is None else scc_before}
    return Case(chip, f"{mnemonic} s10, s1, s2", before, {"s10": result, "scc": scc})


def wide(chip, code, a, b, result):
    before = {"s2": a, "s3": a >> 32, "s4": b, "s5": b >> 32}
    return Case(chip, code, before, {"s10": result, "s11": result >> 32})


def compare(chip, code, a, b, scc):
    return Case(chip, code, {"s1": a, "s2": b, "scc": 1 - scc}, {"scc": scc})


CASES = [
    with_scc(C, "s_add_u32", 0xFFFFFFFF, 2, 1, 1),
    with_scc(C, "s_add_i32", -1, 2, 1, 0),
    with_scc(R4, "s_add_co_i32", 0x7FFFFFFF, 1, 0x80000000, 1),
    with_scc(C, "s_addc_u32", 5, 6, 12, 0),
    with_scc(C, "s_sub_u32", 1, 2, -1, 1),
    with_scc(C, "s_sub_i32", 0x80000000, 1, 0x7FFFFFFF, 1),
    with_scc(R4, "s_sub_co_ci_u32", 5, 5, -1, 1, scc_before=1),
    with_scc(C, "s_and_b32", 0b1100, 0b0011, 0, 0),
    with_scc(C, "s_or_b32", 0b1100, 0b0110, 0b1110, 1),
    with_scc(C, "s_xor_b32", 0b1100, 0b0110, 0b1010, 1),
    with_scc(C, "s_andn2_b32", 0b1100, 0b0110, 0b1000, 1),
    with_scc(R3, "s_or_not1_b32", 0b0100, 0b0110, ~0b0010, 1),
    with_scc(C, "s_nand_b32", 0b1100, 0b0110, ~0b0100, 1),
    with_scc(C, "s_nor_b32", 0b1100, 0b0110, ~0b1110, 1),
    with_scc(C, "s_xnor_b32", 0b1100, 0b0110, ~0b1010, 1),
    with_scc(C, "s_lshl_b32", 3, 33, 6, 1),
    with_scc(C, "s_lshr_b32", 0x80000000, 31, 1, 1),
    with_scc(C, "s_ashr_i32", -8, 2, -2, 1),
    with_scc(C, "s_bfe_u32", 0x12345678, 0x00080004, 0x67, 1),
    with_scc(C, "s_bfe_i32", 0x00000F00, 0x00040008, -1, 1),
    with_scc(C, "s_min_i32", -1, 1, -1, 1),
    with_scc(C, "s_min_u32", -1, 1, 1, 0),
    with_scc(C, "s_max_i32", -1, 1, 1, 0),
    with_scc(C, "s_lshl2_add_u32", 0x40000001, 1, 5, 1),
    with_scc(C, "s_cselect_b32", 7, 8, 7, 1, scc_before=1),
    with_scc(C, "s_cselect_b32", 7, 8, 8, 0, scc_before=0),
    with_scc(C, "s_mul_i32", -3, 5, -15, 0, scc_before=0),
    op(C, "s_mul_hi_u32", 0xFFFFFFFF, 4, 3),
    op(C, "s_mul_hi_i32", -1, 4, -1),
    op(C, "s_not_b32", 5, ~5),
    op(C, "s_abs_i32", -5, 5),
    op(C, "s_brev_b32", 0b110, 0x60000000),
    op(C, "s_bfm_b32", 4, 8, 0xF00),
    op(C, "s_bcnt1_i32_b32", 0xF1, 5),
    op(C, "s_ff1_i32_b32", 0x30, 4),
    op(C, "s_flbit_i32_b32", 0x30, 26),
    op(R3, "s_clz_i32_u32", 0, -1),
    op(R3, "s_cls_i32", -4, 30),
    op(C, "s_sext_i32_i8", 0x180, -128),
    op(C, "s_sext_i32_i16", 0x18000, -0x8000),
    op(C, "s_bitset1_b32", 2, 0xAAAABBBF),
    op(C, "s_bitset0_b32", 31, 0x2AAABBBB),
    op(C, "s_pack_ll_b32_b16", 0x11112222, 0x33334444, 0x44442222),
    op(C, "s_pack_lh_b32_b16", 0x11112222, 0x33334444, 0x33332222),
    op(R3, "s_pack_hl_b32_b16", 0x11112222, 0x33334444, 0x44441111),
    op(C, "s_pack_hh_b32_b16", 0x11112222, 0x33334444, 0x33331111),
    Case(C, "s_movk_i32 s10, 0x8000", {}, {"s10": -0x8000}),
    Case(C, "s_addk_i32 s10, 0xffff; s_mulk_i32 s10, 0xfffe", {"s10": 4}, {"s10": -6}),
    Case(C, "s_mov_b32 s10, -0.5", {}, {"s10": 0xBF000000}),
    wide(C, "s_mov_b64 s[10:11], -2", 0, 0, -2),
    wide(C, "s_mov_b64 s[10:11], 0x80000000", 0, 0, 0x80000000),
    wide(C, "s_lshl_b64 s[10:11], s[2:3], s4", 0x80000001, 33, 2 << 32),
    wide(C, "s_ashr_i64 s[10:11], s[2:3], 36", -(2**40), 0, -16),
    wide(C, "s_bfe_i64 s[10:11], s[2:3], 0x200000", 0x180000000, 0, -(2**31)),
    wide(R4, "s_add_nc_u64 s[10:11], s[2:3], s[4:5]", 0xFFFFFFFF, 2**32 + 1, 2**33),
    wide(R4, "s_sub_nc_u64 s[10:11], s[2:3], s[4:5]", 2**32, 1, 0xFFFFFFFF),
    wide(R4, "s_mul_u64 s[10:11], s[2:3], s[4:5]", 2**32 + 3, -2, -(2**33) - 6),
    compare(C, "s_cmp_lt_i32 s1, s2", -1, 0, 1),
    compare(C, "s_cmp_lt_u32 s1, s2", -1, 0, 0),
    compare(C, "s_cmp_lg_u32 s1, s2", 3, 3, 0),
    compare(C, "s_cmp_ge_u32 s1, s2", 3, 3, 1),
    compare(C, "s_cmpk_gt_i32 s1, 0xffff", 0, 0, 1),
    compare(C, "s_cmpk_gt_u32 s1, 0xffff", 0x10000, 0, 1),
    compare(C, "s_bitcmp1_b32 s1, s2", 4, 2, 1),
    compare(C, "s_bitcmp0_b32 s1, s2", 4, 2, 0),
    compare(R4, "s_cmp_lt_f32 s1, s2", -2.0, -1.0, 1),
    compare(R4, "s_cmp_nge_f32 s1, s2", float("nan"), 1.0, 1),
    op(R4, "s_mul_f32", 1.5, -2.0, -3.0),
    op(R4, "s_max_num_f32", float("nan"), 2.0, 2.0),
    op(R4, "s_cvt_f32_u32", 0xFFFFFFFF, 2.0**32),
    op(R4, "s_cvt_u32_f32", 7.9, 7),
    op(R4, "s_cvt_f16_f32", 1.5, 0x3E00),
    op(R4, "s_cvt_hi_f32_f16", 0x3E000000, 1.5),
    Case(R4, "s_fmac_f32 s10, s1, s2", {"s1": 2.0, "s2": 3.0, "s10": 1.0}, {"s10": 7.0}),
    Case(R4, "s_fmamk_f32 s10, s1, 0x41200000, s2", {"s1": 2.0, "s2": 3.0}, {"s10": 23.0}),
    Case(R4, "s_mov_b32 exec_lo, 0; v_s_rsq_f32 s10, s1", {"s1": 16.0}, {"s10": 0.25}),
    Case(
        C,
        "s_and_saveexec_b64 s[10:11], s[2:3]; v_mov_b32 v1, 1",
        {"v1": 0, "s2": 0b110, "s3": 1},
        {"s10": -1, "s11": -1, "scc": 1, "v1": lambda lane: int(lane in (1, 2, 32))},
    ),
    Case(
        R3,
        "s_mov_b32 exec_lo, 0b0011; s_and_not1_saveexec_b32 s10, s2; s_mov_b32 s11, exec_lo",
        {"s2": 0b0110},
        {"s10": 0b0011, "s11": 0b0100},
    ),
]
check = checker(CASES)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_worked_value(case):
    check(case)
