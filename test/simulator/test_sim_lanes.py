"""Moves between lanes. v1 holds 100 plus the lane, and v2 holds 200 plus the lane."""

import pytest
from sim_harness import Case, checker

C, C4, R3 = "gfx942", "gfx950", "gfx1100"
OLD = 7
BEFORE = {"v1": lambda lane: 100 + lane, "v2": lambda lane: 200 + lane, "v10": OLD}
KEPT, ZERO = "kept", "zero"


def moves(chip, code, pattern):
    """v10 takes v1 of the lanes in `pattern`, which repeats over the wave."""

    def expected(lane):
        source = pattern[lane % len(pattern)]
        return (
            {KEPT: OLD, ZERO: 0}[source]
            if source in (KEPT, ZERO)
            else 100 + lane - lane % len(pattern) + source
        )

    return Case(chip, code, BEFORE, {"v10": expected})


def dpp(chip, control, pattern, setup="s_nop 1"):
    return moves(chip, f"{setup}; v_mov_b32_dpp v10, v1 {control}", pattern)


EVEN_LANES = "s_mov_b32 exec_lo, 0x55555555"
CASES = [
    dpp(C, "quad_perm:[1,0,3,3]", [1, 0, 3, 3]),
    dpp(C, "row_half_mirror", [7, 6, 5, 4, 3, 2, 1, 0]),
    dpp(R3, "row_mirror", range(15, -1, -1)),
    dpp(C, "row_shr:2", [KEPT, KEPT, *range(14)]),
    dpp(C, "row_shr:2 bound_ctrl:1", [ZERO, ZERO, *range(14)]),
    dpp(C, "row_shl:1 bound_ctrl:0", [*range(1, 16), ZERO]),
    dpp(C, "row_ror:3", [13, 14, 15, *range(13)]),
    dpp(C, "row_bcast:15 row_mask:0xa", [KEPT] * 16 + [15] * 16),
    dpp(C, "row_bcast:31 row_mask:0xc", [KEPT] * 32 + [31] * 32),
    dpp(C, "row_newbcast:3 bank_mask:0x5", ([3] * 4 + [KEPT] * 4) * 2),
    dpp(C, "wave_shr:1", [KEPT, *range(63)]),
    dpp(C, "wave_shl:1", [*range(1, 64), KEPT]),
    dpp(C, "wave_ror:1", [63, *range(63)]),
    dpp(C, "wave_rol:1", [*range(1, 64), 0]),
    dpp(R3, "row_xmask:5", [5, 4, 7, 6, 1, 0, 3, 2]),
    dpp(R3, "row_share:9", [9] * 16),
    dpp(R3, "dpp8:[7,0,1,1,2,2,3,3]", [7, 0, 1, 1, 2, 2, 3, 3]),
    dpp(R3, "row_xmask:1", [KEPT], EVEN_LANES),
    dpp(R3, "row_xmask:1 bound_ctrl:1", [ZERO, KEPT], EVEN_LANES),
    dpp(R3, "row_xmask:1 fi:1", [1, KEPT], EVEN_LANES),
    Case(C, "v_sub_u32_dpp v10, v2, v1 quad_perm:[0,0,0,0]", BEFORE, {"v10": lambda lane: 100 - lane % 4}),
    Case(
        R3,
        "v_max_f32_e64_dpp v10, |v1|, v1 quad_perm:[1,1,1,1]",
        {"v1": lambda lane: -1.0 * (lane % 4)},
        {"v10": 1.0},
    ),
    moves(
        R3,
        "s_mov_b32 s1, 0x87654321; s_mov_b32 s2, 0x0fedcba9; v_permlane16_b32 v10, v1, s1, s2",
        [*range(1, 16), 0],
    ),
    moves(R3, "v_permlanex16_b32 v10, v1, -1, 0", [31] * 8 + [16] * 8 + [15] * 8 + [0] * 8),
    moves(R3, f"{EVEN_LANES}; v_permlanex16_b32 v10, v1, -1, -1", [KEPT]),
    moves(R3, f"{EVEN_LANES}; v_permlanex16_b32 v10, v1, -1, -1 op_sel:[0,1]", [ZERO, KEPT]),
    moves(
        R3, f"{EVEN_LANES}; v_permlanex16_b32 v10, v1, -1, -1 op_sel:[1,0]", [31, KEPT] * 8 + [15, KEPT] * 8
    ),
    moves(R3, "v_permlane64_b32 v10, v1", [KEPT]),
    *(
        Case(
            C4,
            f"v_permlane{n}_swap_b32 v1, v2",
            BEFORE,
            {
                "v1": lambda lane, n=n: 200 + lane - n if lane & n else 100 + lane,
                "v2": lambda lane, n=n: 200 + lane if lane & n else 100 + lane + n,
            },
        )
        for n in (16, 32)
    ),
    Case(C, "s_mov_b64 exec, 1; v_readlane_b32 s10, v1, 63", BEFORE, {"s10": 163}),
    Case(R3, "v_readlane_b32 s10, v1, 33", BEFORE, {"s10": 101}),
    Case(C, "s_mov_b64 exec, 0x30; v_readfirstlane_b32 s10, v1", BEFORE, {"s10": 104}),
    Case(C, "s_mov_b64 exec, 0; v_readfirstlane_b32 s10, v1", BEFORE, {"s10": 100}),
    Case(
        C, "s_mov_b64 exec, 0; v_writelane_b32 v10, 9, 40", BEFORE, {"v10": lambda i: 9 if i == 40 else OLD}
    ),
    Case(C, "v_mbcnt_lo_u32_b32 v3, -1, 0; v_mbcnt_hi_u32_b32 v10, -1, v3", {}, {"v10": lambda lane: lane}),
    moves(C, "ds_swizzle_b32 v10, v1 offset:swizzle(SWAP,16)", [*range(16, 32), *range(16)]),
    moves(C, "ds_swizzle_b32 v10, v1 offset:swizzle(REVERSE,4)", [3, 2, 1, 0]),
    moves(C, "ds_swizzle_b32 v10, v1 offset:swizzle(BROADCAST,4,2)", [2, 2, 2, 2]),
    moves(C, "ds_swizzle_b32 v10, v1 offset:swizzle(QUAD_PERM,3,0,0,1)", [3, 0, 0, 1]),
    moves(C, 'ds_swizzle_b32 v10, v1 offset:swizzle(BITMASK_PERM,"pp01i")', [3, 2] * 4),
    moves(C, "ds_swizzle_b32 v10, v1 offset:0x081f", [2, 3, 0, 1]),
    moves(C, "ds_swizzle_b32 v10, v1 offset:0x8043", [3, 0, 0, 1]),
    moves(C, "ds_bpermute_b32 v10, v30, v1 offset:8", [*range(2, 64), 0, 1]),
    moves(R3, f"{EVEN_LANES}; ds_bpermute_b32 v10, v30, v1 offset:4", [ZERO, KEPT]),
]
check = checker(CASES)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_worked_value(case):
    check(case)
