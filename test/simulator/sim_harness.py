"""Builds real code objects from a few lines of assembly, and runs them in the simulator."""

import struct
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from norm_mlir._simulator import Region, load
from norm_mlir.lowering.backends.toolchain import assemble

CHIPS = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201")
"""One of each instruction set."""
NAN = float("nan")
INF = float("inf")


def is_cdna(chip):
    return chip.startswith("gfx9")


def wait_all(chip):
    return "s_wait_loadcnt_dscnt 0; s_wait_kmcnt 0" if chip == "gfx1201" else "s_waitcnt vmcnt(0) lgkmcnt(0)"


def module(chip, bodies, lanes=None, **directives):
    """A kernel for each of `bodies`, in which "; " separates lines.

    Each starts with its two pointer arguments in s[20:21] and s[22:23], and 4 * v0 in v30.
    """
    lanes = lanes or (64 if is_cdna(chip) else 32)
    settings = {
        "user_sgpr_kernarg_segment_ptr": 1,
        "group_segment_fixed_size": 1024,
        "next_free_vgpr": 40,
        "next_free_sgpr": 32,
        "float_denorm_mode_32": 3,
        **({} if is_cdna(chip) else {"wavefront_size32": int(lanes == 32)}),
        **({"accum_offset": 32} if is_cdna(chip) and chip != "gfx908" else {}),
        **directives,
    }
    prologue = f"s_load_dwordx4 s[20:23], s[0:1], 0; v_lshlrev_b32 v30, 2, v0; {wait_all(chip)}"
    lines, entries = [], []
    for name, body in bodies.items():
        code = f"{prologue}; {body}; s_endpgm"
        lines += [".text", f".globl {name}", ".p2align 8", f".type {name},@function", f"{name}:"]
        lines += [
            *code.split("; "),
            f".size {name}, .-{name}",
            ".rodata",
            ".p2align 6",
            f".amdhsa_kernel {name}",
        ]
        lines += [*(f".amdhsa_{key} {value}" for key, value in settings.items()), ".end_amdhsa_kernel"]
        entries.append(
            f"  - {{.name: {name}, .symbol: {name}.kd, .kernarg_segment_size: 16, .kernarg_segment_align: 8,"
            f" .group_segment_fixed_size: 1024, .private_segment_fixed_size: 0, .wavefront_size: {lanes},"
            " .sgpr_count: 32, .vgpr_count: 40, .max_flat_workgroup_size: 256,"
            " .args: [{.offset: 0, .size: 8, .value_kind: global_buffer},"
            " {.offset: 8, .size: 8, .value_kind: global_buffer}]}"
        )
    target = f"amdhsa.target: amdgcn-amd-amdhsa--{chip}"
    lines += [".amdgpu_metadata", "---", "amdhsa.version: [1, 2]", target, "amdhsa.kernels:", *entries]
    return "\n".join([".amdhsa_code_object_version 5", *lines, "...", ".end_amdgpu_metadata", ""])


def build(chip, bodies, **options):
    text = module(chip, bodies, **options)
    return load(assemble(text, chip), text)


def launch(code, name, x, y, block=64, grid=1, **options):
    """Runs a kernel whose first pointer is the read-only array `x` and whose second is `y`."""
    grid, block = ((size, 1, 1) if isinstance(size, int) else size for size in (grid, block))
    arguments = struct.pack("<QQ", x.ctypes.data, y.ctypes.data)
    return code.launch(
        name, grid, block, arguments, [Region.of("x", x, False), Region.of("y", y, True)], **options
    )


def run(chip, body, x=None, y=None, block=64, grid=1, **directives):
    """Builds and runs one kernel, and returns its `y` and its counts."""
    x = np.arange(256, dtype=np.uint32) if x is None else x
    y = np.zeros(256, np.uint32) if y is None else y
    return y, launch(build(chip, {"k": body}, **directives), "k", x, y, block, grid)


def bits(value):
    """The dword of an integer or a float."""
    return struct.unpack("<I", struct.pack("<f", value))[0] if isinstance(value, float) else value % 2**32


@dataclass(eq=False)
class Case:
    """Code, the registers before it, and those after it. A function gives a value for each lane."""

    chip: str
    code: str
    before: dict
    after: dict
    directives: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.chip} {self.code[:70]}"

    @property
    def lanes(self):
        return 64 if is_cdna(self.chip) else 32

    def rows(self, registers):
        per_lane = [each if callable(each) else lambda _, each=each: each for each in registers.values()]
        return np.array([[bits(value(lane)) for lane in range(self.lanes)] for value in per_lane], np.uint32)

    def body(self):
        lines = []
        for row, (register, value) in enumerate(self.before.items()):
            if register.startswith("v") and register[1].isdigit():
                lines.append(f"global_load_dword {register}, v30, s[20:21] offset:{4 * self.lanes * row}")
            elif register == "scc":
                lines.append(f"s_cmp_eq_u32 1, {value}")
            else:
                lines.append(f"s_mov_b32 {register}, {bits(value):#x}")
        lines += [wait_all(self.chip), self.code, wait_all(self.chip)]
        lines.append("s_mov_b64 exec, -1" if self.lanes == 64 else "s_mov_b32 exec_lo, -1")
        for row, register in enumerate(self.after):
            lines.append(f"v_mov_b32 v31, {register}")
            lines.append(f"global_store_dword v30, v31, s[22:23] offset:{4 * self.lanes * row}")
        return "; ".join(lines)


def checker(cases):
    """A function that checks one of `cases`. They share code objects, since assembling is the slow part."""

    @cache
    def code_object(chip, directives):
        mine = (chip, dict(directives))
        bodies = {
            f"k{i}": case.body() for i, case in enumerate(cases) if (case.chip, case.directives) == mine
        }
        return build(chip, bodies, **dict(directives))

    def check(case):
        expected = case.rows(case.after)
        actual = np.zeros_like(expected)
        code = code_object(case.chip, tuple(case.directives.items()))
        launch(code, f"k{cases.index(case)}", case.rows(case.before), actual, block=case.lanes)
        for register, value, got, wanted in zip(case.after, case.after.values(), actual, expected):
            if value is NAN:
                assert np.isnan(got.view(np.float32)).all(), register
            else:
                assert [hex(each) for each in got] == [hex(each) for each in wanted], register

    return check


def op(chip, instruction, *values, **directives):
    """The case `instruction` of v1, v2, ... giving v10; or of s1, s2, ... giving s10. The result is last.

    Text after the mnemonic is added as modifiers.
    """
    (mnemonic, _, modifiers), bank = instruction.partition(" "), instruction[0]
    before = {f"{bank}{index + 1}": value for index, value in enumerate(values[:-1])}
    code = f"{mnemonic} {bank}10, {', '.join(before)} {modifiers}".strip()
    return Case(chip, code, {**before, f"{bank}10": 0xAAAABBBB}, {f"{bank}10": values[-1]}, directives)
