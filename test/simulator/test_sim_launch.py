"""Loading, the initial state of a wave, control flow, and the counts."""

import numpy as np
import pytest
from sim_harness import CHIPS, build, launch, module, run

from norm_mlir import NormError
from norm_mlir._simulator import Counts, load
from norm_mlir.lowering.backends.toolchain import assemble

C = "gfx942"
STORE = "global_store_dword v30, v1, s[22:23]"
TEXT = module(C, {"k": f"v_mov_b32 v1, 7; {STORE}"})


@pytest.fixture(scope="module")
def binary():
    return assemble(TEXT, C)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("v1, 7", "v1, 8", "the code of kernel k differs"),
        ("float_denorm_mode_32 3", "float_denorm_mode_32 0", "the descriptor of kernel k differs"),
        ("workgroup_size: 256", "workgroup_size: 64", "the metadata of kernel k differs"),
        (TEXT, module(C, {"other": "s_nop 0"}), r"it has the kernels \['other'\], and not \['k'\]"),
        ("v_mov_b32", "v_mov_b33", "cannot assemble"),
        (
            "v_mov_b32 v1, 7",
            ".if 0\nv_mov_b32 v1, 8\n.else\nv_mov_b32 v1, 7\n.endif",
            "does not expand '.if 0'",
        ),
    ],
    ids=["code", "descriptor", "metadata", "kernels", "syntax", "conditional"],
)
def test_text_that_is_not_the_binary_is_refused(binary, old, new, message):
    with pytest.raises(NormError, match=message):
        load(binary, TEXT.replace(old, new))


def test_code_with_no_size_cannot_pass_for_other_code():
    text = TEXT.replace(".size k, .-k", "")
    with pytest.raises(NormError, match=r"it has no \.size"):
        load(assemble(text, C), text.replace("v1, 7", "v1, 8"))


def test_comments_and_spacing_are_free(binary):
    edited = (
        "/* v_mov_b32 v1, 1\nv_mov_b32 v1, 2 */ here:\tv_mov_b32_e32   v1 ,7 ; 3\n// s_endpgm\n# s_endpgm"
    )
    y = np.zeros(64, np.uint32)
    launch(load(binary, TEXT.replace("v_mov_b32 v1, 7", edited)), "k", y, y)
    assert y.tolist() == [7] * 64


@pytest.mark.parametrize(
    ("name", "grid", "block", "size", "message"),
    [
        ("j", (1, 1, 1), (64, 1, 1), 16, "unknown kernel 'j'"),
        ("k", (0, 1, 1), (64, 1, 1), 16, "three positive sizes"),
        ("k", (1, 1, 1), (32, 16, 1), 16, "at most 256 threads"),
        ("k", (2**26, 1, 1), (64, 1, 1), 16, r"fewer than 2\^32 threads"),
        ("k", (1, 1, 1), (64, 1, 1), 8, "takes 16 bytes of arguments, but got 8"),
        ("k", (1, 1, 1), (64, 1, 1), 24, "takes 16 bytes of arguments, but got 24"),
    ],
)
def test_a_bad_launch_is_refused(binary, name, grid, block, size, message):
    with pytest.raises(NormError, match=message):
        load(binary, TEXT).launch(name, grid, block, bytes(size), [])


def test_a_required_block_size_is_enforced():
    text = TEXT.replace(".sgpr_count", ".reqd_workgroup_size: [128, 1, 1], .sgpr_count")
    with pytest.raises(NormError, match=r"requires the block \(128, 1, 1\)"):
        load(assemble(text, C), text).launch("k", (1, 1, 1), (64, 1, 1), bytes(16), [])


@pytest.mark.parametrize(
    ("chip", "directives", "message"),
    [("gfx1031", {}, "unknown chip 'gfx1031'"), (C, {"float_round_mode_32": 3}, "float_round_mode")],
)
def test_a_chip_or_mode_that_is_not_modelled_is_refused(chip, directives, message):
    with pytest.raises(NormError, match=message):
        build(chip, {"k": "s_nop 0"}, **directives)


@pytest.mark.parametrize("chip", CHIPS)
def test_waves_start_with_their_three_dimensional_ids(chip):
    ids = (
        "s_mov_b32 s2, ttmp9; s_and_b32 s3, ttmp7, 0xffff; s_lshr_b32 s4, ttmp7, 16; "
        if chip == "gfx1201"
        else ""
    )
    if chip in ("gfx908", "gfx1030"):  # These give each axis a register of its own.
        ids = "v_lshl_or_b32 v0, v1, 10, v0; v_lshl_or_b32 v0, v2, 20, v0; "
    body = (
        f"{ids}v_mad_u32_u24 v1, s4, 3, 0; v_add3_u32 v1, v1, s3, 0; v_mad_u32_u24 v1, v1, 2, s2; "
        "v_bfe_u32 v2, v0, 20, 10; v_mad_u32_u24 v1, v1, 2, v2; v_bfe_u32 v2, v0, 10, 10; "
        "v_mad_u32_u24 v1, v1, 7, v2; v_bfe_u32 v2, v0, 0, 10; v_mad_u32_u24 v1, v1, 5, v2; "
        f"v_lshlrev_b32 v30, 2, v1; {STORE}"
    )
    axes = {"system_sgpr_workgroup_id_y": 1, "system_sgpr_workgroup_id_z": 1, "system_vgpr_workitem_id": 2}
    y, counts = run(chip, body, y=np.zeros(24 * 70, np.uint32), block=(5, 7, 2), grid=(2, 3, 4), **axes)
    assert y.tolist() == list(range(y.size))
    assert (counts.bytes_written, counts.workgroups) == (y.nbytes, 24)
    assert counts.waves == 24 * (2 if chip.startswith("gfx9") else 3)


def test_rdna_runs_in_wave64_when_the_descriptor_says_so():
    y, counts = run("gfx1100", f"v_permlane64_b32 v1, v0; {STORE}", lanes=64)
    assert (y[:64].tolist(), counts.waves) == ([*range(32, 64), *range(32)], 1)


def test_each_wave_takes_its_own_path_and_is_counted_on_it():
    # Wave w of workgroup g sums 1 to w + g in a loop, and then all meet at a barrier.
    body = (
        "v_readfirstlane_b32 s4, v0; s_lshr_b32 s4, s4, 6; s_add_u32 s4, s4, s2; v_mov_b32 v1, 0; "
        ".Ltest: s_cmp_eq_u32 s4, 0; s_cbranch_scc1 .Ldone; "
        "v_add_u32_e32 v1, s4, v1; s_sub_u32 s4, s4, 1; s_branch .Ltest; "
        f".Ldone: s_barrier; s_mul_i32 s2, s2, 768; v_add_u32_e64 v30, s2, v30; {STORE}"
    )
    y, counts = run(C, body, y=np.zeros((2, 3, 64), np.uint32), block=192, grid=2)
    assert (y == np.array([[0, 1, 3], [1, 3, 6]])[..., None]).all()
    trips = (0 + 1 + 2) + (1 + 2 + 3)
    assert counts.instructions == 6 * (3 + 4 + 2 + 4 + 1) + 5 * trips
    assert (counts.mnemonics["s_branch"], counts.mnemonics["v_add_u32"]) == (trips, trips + 6)
    assert (counts.barriers, counts.waves, counts.workgroups) == (2, 6, 2)


def test_lanes_leave_a_loop_one_by_one():
    body = (
        "v_mov_b32 v1, 0; .Lagain: v_dual_mov_b32 v2, 0 :: v_dual_add_nc_u32 v1, 3, v1; "
        f"v_cmpx_lt_u32 v1, v0; s_cbranch_execnz .Lagain; s_mov_b32 exec_lo, -1; {STORE}"
    )
    y, counts = run("gfx1100", body)
    assert y[:64].tolist() == [max(3, -(-lane // 3) * 3) for lane in range(64)]
    assert counts.mnemonics["v_dual_mov_b32 :: v_dual_add_nc_u32"] == 11 + 21


def test_workgroups_have_their_own_lds_and_barriers():
    body = (
        "s_cmp_eq_u32 s2, 1; s_cbranch_scc1 .Lend; v_add_u32 v1, s2, v0; ds_write_b32 v30, v1; s_waitcnt 0; "
        "s_barrier; v_xor_b32 v2, 0x100, v30; ds_read_b32 v1, v2; s_waitcnt 0; "
        f"v_lshl_add_u32 v30, s2, 9, v30; {STORE}; .Lend:"
    )
    y, counts = run(C, body, y=np.zeros((3, 128), np.uint32), block=128, grid=3)
    swapped = np.arange(128) ^ 64
    assert y.tolist() == [swapped.tolist(), [0] * 128, (swapped + 2).tolist()]
    assert counts.barriers == 2


def test_a_scalar_load_counts_once_for_each_wave():
    _, counts = run(C, "s_load_dwordx2 s[4:5], s[20:21], 0", block=192, grid=2)
    assert counts.read_by_region == {"x": 6 * 8}


def test_counts_add():
    first = Counts({"s_nop": 2}, {"x": 8}, {"y": 4}, barriers=1, waves=2, workgroups=1)
    second = Counts({"s_nop": 1, "s_endpgm": 4}, {"w": 2}, {"y": 1}, barriers=3, waves=4, workgroups=2)
    total = sum([first, second], Counts())
    assert total == Counts({"s_nop": 3, "s_endpgm": 4}, {"x": 8, "w": 2}, {"y": 5}, 4, 6, 3)
    assert (total.instructions, total.bytes_read, total.bytes_written) == (7, 10, 5)
