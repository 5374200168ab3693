import json
import struct

import numpy as np
import pytest
from harness import VARIANTS, VARIANTS_FILE, assert_within_tolerance, inputs_for, variant

from norm_mlir import _simulator
from norm_mlir.tools import norm_compile, norm_opt


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.mlir").write_text(variant("rmsnorm", 64))
    return tmp_path / "in.mlir"


@pytest.mark.parametrize(
    ("target", "stage", "sign"),
    [
        ("gfx942", "vector", "vector.load"),
        ("gfx942", "gpu", "gpu.func"),
        ("gfx942", "rocdl", "rocdl.kernel"),
        ("gfx942", "llvm", "define amdgpu_kernel void @f_kernel"),
        ("gfx1100", "asm", "amdgcn-amd-amdhsa--gfx1100"),
        ("sm_90", "nvvm", "nvvm.kernel"),
        ("sm_80", "asm", ".target sm_80"),
        ("sm_90", "binary", ".entry f_kernel"),
        ("cpu", "asm", "f_kernel:"),
    ],
)
def test_stages(command, source, target, stage, sign):
    status, out, err = command(norm_compile, source, "--target", target, "--emit", stage)
    assert (status, err) == (0, "") and sign in out


def test_each_variant_is_one_kernel(command):
    kernels = json.loads(command(norm_compile, VARIANTS_FILE, "--emit", "manifest")[1])["kernels"]
    assert [kernel["name"] for kernel in kernels] == [f"{name}_kernel" for name in VARIANTS]


@pytest.mark.parametrize(("rows", "columns"), [("?", 8192), ("?x?", 96), ("?", "?")])
def test_the_manifest_is_enough_to_launch_the_binary(command, tmp_path, rows, columns):
    text = variant("rmsnorm_add_dq", columns, rows=rows)
    (tmp_path / "in.mlir").write_text(text)
    for stage in ("manifest", "asm", "binary"):
        assert command(norm_compile, tmp_path / "in.mlir", "--emit", stage, "-o", tmp_path / stage)[0] == 0
    (kernel,) = json.loads((tmp_path / "manifest").read_text())["kernels"]
    inputs = inputs_for(text, rows=3, columns=1000)
    x = inputs[0]
    outputs = [np.zeros(x.shape, np.int8), np.zeros((*x.shape[:-1], 1), np.float32), np.zeros_like(x)]
    count = x.size // x.shape[-1]

    def value(kind, index, axis):
        array = (outputs if kind.startswith("output") else inputs)[index or 0]
        if kind.endswith("stride"):
            return array.strides[axis] // array.itemsize
        return {"rows": count, "size": x.shape[axis or 0]}.get(kind, array.ctypes.data)

    packed = b"".join(struct.pack("<q", value(**argument)) for argument in kernel["args"])
    regions = [_simulator.Region.of(str(i), array, i >= 3) for i, array in enumerate([*inputs, *outputs])]
    code = _simulator.load((tmp_path / "binary").read_bytes(), (tmp_path / "asm").read_text())
    code.launch(
        kernel["name"], (-(-count // kernel["rows_per_block"]), 1, 1), tuple(kernel["block"]), packed, regions
    )
    assert_within_tolerance(text, inputs, outputs)


def test_stats(command, source, tmp_path):
    status, out, _ = command(norm_compile, source, "--stats", "-o", tmp_path / "k.hsaco")
    name, columns, threads, *_, read, written, barriers = out.splitlines()[2].split()
    assert (status, name, columns, threads, read, written, barriers) == (
        0,
        "f_kernel",
        "64",
        "256",
        "256",
        "128",
        "0",
    )
    assert (tmp_path / "k.hsaco").read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "gfx803"], "gfx803 is unsupported"),
        (["--emit", "assembly"], "unknown stage 'assembly'"),
        (["--target", "cpu", "--emit", "rocdl"], "for cpu, unknown stage 'rocdl'"),
        (["--target", "sm_90", "--stats"], "cannot run sm_90"),
        (["--alignment", "3"], "alignment must be 1, 2, 4, 8 or 16"),
        (["--row-length", "-1"], "row-length must be from 0"),
        (["--taget", "cpu"], "did you mean '--target'"),
    ],
)
def test_bad_flags_leave_the_output(command, source, tmp_path, flags, message):
    (output := tmp_path / "out").write_text("kept")
    status, _, err = command(norm_compile, source, *flags, "-o", output)
    assert (status, output.read_text()) == (1, "kept") and message in err


def test_ir_from_the_wrong_stage(command, source):
    command(norm_opt, source, "--norm-lower", "-o", source)
    assert "already lowered" in command(norm_compile, source)[2]
    source.write_text("func.func @f() {\n  %0 = torch.constant.int 1\n  return\n}")
    assert "run --norm-raise or norm-import first" in command(norm_compile, source)[2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("threads_per_row = 8", "threads_per_row = 6", "must divide or be a multiple of 64, but is 6"),
        ("threads_per_row = 8", "threads_per_row = 4", "a resident row needs a row_length from 1 to 32"),
        ("rows_per_block = 32", "rows_per_block = 256", "must be from 1 to 1024, but is 2048"),
        ("alignment = 16", "alignment = 12", "alignment must be a power of two"),
        ("row_length = 64", "row_length = 63", "row_length must be 64 here"),
        ("chunks", "chunk", "unknown key 'chunk'; did you mean 'chunks'?"),
        ("resident = true", "resident = 1", "resident must be of type bool"),
        ("arith.addf", "math.atan2", "a row program cannot hold 'math.atan2'"),
    ],
)
def test_a_badly_edited_kernel(command, source, old, new, message):
    scheduled = command(norm_compile, source, "--emit", "scheduled")[1]
    source.write_text(scheduled.replace(old, new))
    status, _, err = command(norm_compile, source, "--emit", "asm")
    assert status == 1 and message in err


def test_a_value_may_be_the_letter_of_a_flag(command, source, monkeypatch):
    monkeypatch.chdir(source.parent)
    assert command(norm_compile, source, "-emit", "fused", "-o", "o")[0] == 0
    assert "@f_kernel" in (source.parent / "o").read_text()
