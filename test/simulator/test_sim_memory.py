"""Loads and stores: their widths, their addressing, and the tensors that they reach."""

import mmap
import struct

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from sim_harness import Case, build, checker, launch, run

from norm_mlir import NormError
from norm_mlir._simulator import FaultKind, Region, SimulatorFault

C, R3, R4 = "gfx942", "gfx1100", "gfx1201"
# The harness loads v1 from the start of x, so these are also x's first dwords.
WORDS = {"v1": lambda lane: 0x8483F2F1 + lane, "v2": 0, "v10": 0xAAAABBBB}
FIRST = 0x8483F2F1


def loads(chip, code, *results, bank="v"):
    return Case(
        chip, code, WORDS, {f"{bank}{10 + 2 * (bank == 's') + i}": each for i, each in enumerate(results)}
    )


def resource(records, flags):
    return f"s_mov_b64 s[4:5], s[20:21]; s_mov_b32 s6, {records}; s_mov_b32 s7, {flags:#x}"


RAW_CDNA, RAW_RDNA = 0x00027000, 0x30027000
CASES = [
    loads(C, "global_load_ubyte v10, v2, s[20:21] offset:1", 0xF2),
    loads(C, "global_load_sbyte v10, v2, s[20:21] offset:1", 0xFFFFFFF2),
    loads(R3, "global_load_u16 v10, v2, s[20:21] offset:2 glc slc dlc", 0x8483),
    loads(R4, "global_load_i16 v10, v2, s[20:21] th:TH_LOAD_NT scope:SCOPE_SYS", 0xFFFFF2F1),
    loads(R3, "global_load_d16_hi_b16 v10, v2, s[20:21]", 0xF2F1BBBB),
    loads(R3, "global_load_d16_i8 v10, v2, s[20:21]", 0xAAAAFFF1),
    loads(C, "global_load_dword v10, v2, s[20:21] offset:1 nt sc1", 0xF28483F2),
    loads(C, "global_load_dwordx3 v[10:12], v2, s[20:21] offset:4", FIRST + 1, FIRST + 2, FIRST + 3),
    loads(
        C,
        "v_lshl_add_u64 v[4:5], 4, 2, s[20:21]; global_load_dwordx2 v[10:11], v[4:5], off offset:-12",
        FIRST + 1,
        FIRST + 2,
    ),
    loads(C, "s_load_dwordx2 s[12:13], s[20:21], 0x8", FIRST + 2, FIRST + 3, bank="s"),
    loads(C, "s_mov_b32 s4, 8; s_load_dword s12, s[20:21], s4 offset:0x4", FIRST + 3, bank="s"),
    loads(R4, "s_load_i16 s12, s[20:21], 0x2", 0xFFFF8483, bank="s"),
    loads(
        C,
        f"{resource(12, RAW_CDNA)}; buffer_load_dwordx4 v[10:13], v2, s[4:7], 0 offen offset:4",
        *(FIRST + 1, FIRST + 2, 0, 0),
    ),
    loads(
        C,
        f"{resource(20, RAW_CDNA)}; buffer_load_dwordx2 v[10:11], v2, s[4:7], 8 offen offset:4",
        *(FIRST + 3, FIRST + 4),
    ),
    loads(
        R3,
        f"{resource(14, RAW_RDNA)}; buffer_load_b32 v10, v30, s[4:7], 4 offen",
        lambda lane: FIRST + 1 + lane if lane < 2 else 0,
    ),
    loads(R4, f"{resource(1, 0x20027000)}; buffer_load_b32 v10, off, s[4:7], null offset:8", FIRST + 2),
    loads(
        C,
        "ds_write_b32 v30, v1 offset:16; ds_read_b128 v[10:13], v2 offset:16",
        *(FIRST + index for index in range(4)),
    ),
    loads(C, "ds_write_b32 v30, v1; ds_read2_b32 v[10:11], v2 offset0:3 offset1:1", FIRST + 3, FIRST + 1),
    loads(
        R3,
        "ds_store_2addr_stride64_b32 v30, v1, v10 offset1:2; "
        "ds_load_2addr_b32 v[10:11], v2 offset0:128 offset1:1",
        *(0xAAAABBBB, FIRST + 1),
    ),
    loads(C, "ds_write_b16_d16_hi v30, v1; ds_read_i8 v10, v30 offset:1", 0xFFFFFF84),
]
check = checker(CASES)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_worked_value(case):
    check(case)


def test_stores_write_their_own_bytes_only():
    y, counts = run(
        C,
        "v_mov_b32 v1, 0; v_mov_b32 v2, 0x44332211; v_mov_b32 v3, 0x88776655; "
        "global_store_byte v1, v2, s[22:23]; global_store_short_d16_hi v1, v2, s[22:23] offset:2; "
        "global_store_byte_d16_hi v1, v3, s[22:23] offset:5; "
        "global_store_dwordx2 v1, v[2:3], s[22:23] offset:7",
        y=np.zeros(16, np.uint8),
        block=1,
    )
    assert y.tobytes().hex(" ") == "11 00 33 44 00 77 00 11 22 33 44 55 66 77 88 00"
    assert counts.written_by_region == {"y": 12}


def test_a_buffer_store_drops_the_dwords_that_are_out_of_range():
    y, counts = run(
        R4,
        "s_mov_b64 s[4:5], s[22:23]; s_mov_b32 s6, 12; s_mov_b32 s7, 0x30027000; v_lshlrev_b32 v1, 3, v0; "
        "v_add_nc_u32 v2, 10, v0; v_add_nc_u32 v3, 20, v0; buffer_store_b64 v[2:3], v1, s[4:7], null offen",
        y=np.zeros(4, np.uint32),
    )
    assert (y.tolist(), counts.bytes_written) == ([10, 20, 11, 0], 12)


@pytest.fixture(scope="module")
def gather():
    """Copies to y[lane] the dword at the address that y[lane] holds."""
    body = (
        "v_lshlrev_b32 v1, 3, v0; global_load_dwordx2 v[2:3], v1, s[22:23]; s_waitcnt vmcnt(0); "
        "global_load_dword v2, v[2:3], off; v_mov_b32 v3, 0; s_waitcnt vmcnt(0); "
        "global_store_dwordx2 v1, v[2:3], s[22:23]"
    )
    code = build(C, {"k": body})

    def gather(x, offsets):
        y = x.ctypes.data + np.array(offsets)
        launch(code, "k", x, y, block=len(y))
        return y.tolist()

    return gather


GRID = np.arange(48, dtype=np.uint32).reshape(2, 4, 6)
VIEWS = {
    "contiguous": GRID[1],
    "sliced": GRID[:, 1:3, 2:5],
    "reversed": GRID[::-1, ::-2, ::-1],
    "transposed": GRID[0, :3, :2].T,
    "broadcast": np.broadcast_to(GRID[0, 1, :4], (1 << 40, 4)),
    "interleaved": as_strided(GRID, (3, 3), (20, 12)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_exactly_the_elements_of_a_view_can_be_read(gather, name):
    view = VIEWS[name]
    elements, origin = sorted(set(view[:4].ravel().tolist())), int(view.flat[0])
    assert gather(view, [4 * (each - origin) for each in elements]) == elements
    for outside in set(range(GRID.size)) - set(elements):
        with pytest.raises(SimulatorFault, match=f"at byte {4 * (outside - origin)} of 'x'"):
            gather(view, [0, 4 * (outside - origin)])


def test_an_access_may_not_straddle_the_end_of_a_row(gather):
    with pytest.raises(SimulatorFault) as raised:
        gather(GRID[0, :, :2], [0, 4, 6])
    assert (raised.value.kind, raised.value.lane) == (FaultKind.OUT_OF_BOUNDS, 2)


def test_rows_may_lie_more_than_4_gib_apart(gather):
    stride = 2**32 + 4096
    rows = np.ndarray((2, 2), np.uint32, mmap.mmap(-1, stride + 8), strides=(stride, 4))
    rows[:] = [[1, 2], [3, 4]]
    assert gather(rows, [0, 4, stride, stride + 4]) == [1, 2, 3, 4]


def test_in_place_reads_count_against_the_input_and_writes_against_the_output():
    x = np.arange(64, dtype=np.uint32)
    body = "global_load_dword v1, v30, s[20:21]; s_waitcnt vmcnt(0); v_not_b32 v1, v1; "
    _, counts = run(C, body + "global_store_dword v30, v1, s[22:23]", x, x)
    assert (~x).tolist() == list(range(64))
    assert (counts.read_by_region, counts.written_by_region) == ({"x": 256}, {"y": 256})


def test_lanes_of_one_load_may_read_different_tensors():
    a, b, y = np.array([5], np.uint32), np.array([6], np.uint32), np.zeros(2, np.uint32)
    pointers = np.array([b.ctypes.data, a.ctypes.data])
    body = (
        "v_lshlrev_b32 v1, 3, v0; global_load_dwordx2 v[2:3], v1, s[20:21]; s_waitcnt vmcnt(0); "
        "global_load_dword v2, v[2:3], off; s_waitcnt vmcnt(0); global_store_dword v30, v2, s[22:23]"
    )
    regions = [Region.of(name, array, True) for name, array in zip("abpy", (a, b, pointers, y))]
    arguments = struct.pack("<QQ", pointers.ctypes.data, y.ctypes.data)
    counts = build(C, {"k": body}).launch("k", (1, 1, 1), (2, 1, 1), arguments, regions)
    assert (y.tolist(), counts.read_by_region) == ([6, 5], {"a": 4, "b": 4, "p": 16})


@pytest.mark.parametrize(("shape", "itemsize"), [((2, 3), 4), ((-1,), 4), ((2,), 0)])
def test_a_region_must_describe_a_tensor(shape, itemsize):
    with pytest.raises(NormError, match=rf"region 'x' is not a tensor: .* itemsize {itemsize}"):
        Region("x", 4096, shape, (4,), itemsize, writable=False)
