import numpy as np
import pytest
from harness import BF16, VARIANTS_FILE, variant

from norm_mlir.dialect import ops
from norm_mlir.dialect.types import ELEMENTS, Tensor
from norm_mlir.passes import decompose
from norm_mlir.tools import norm_opt, norm_run


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.mlir").write_text(variant("rmsnorm", 4))
    return tmp_path / "in.mlir"


def test_every_function_is_checked(command):
    status, out, _ = command(norm_run, VARIANTS_FILE, "--target", "cpu", "--rows", "2")
    assert (status, out.count("ok  @"), out.splitlines()[-1]) == (0, 8, "8 of 8 match the reference on cpu")


def test_the_simulator_reports_its_counts(command, source):
    status, out, _ = command(norm_run, source, "--simulate", "--rows", "3")
    assert status == 0 and "24 bytes written, 0 barriers" in out and "gfx942 in the simulator" in out


def test_a_wrong_kernel_exits_1(command, source, monkeypatch):
    monkeypatch.setitem(decompose._RULES, ops.RMSNorm, lambda op, x, weight: [x * weight])
    status, out, _ = command(norm_run, source, "--target", "cpu")
    assert status == 1 and "MISMATCH  @f  16x4" in out and "elements are wrong; at [0, " in out


@pytest.mark.parametrize("dtype", [BF16, np.float64, ">f4", np.int32])
def test_npy_inputs(command, source, tmp_path, dtype):
    np.save(tmp_path / "x.npy", np.asfortranarray(np.arange(28).reshape(7, 4).astype(dtype)))
    np.save(tmp_path / "w.npy", np.ones(4, dtype))
    status, out, _ = command(
        norm_run, source, "--target=cpu", "--inputs", tmp_path / "x.npy", tmp_path / "w.npy"
    )
    assert status == 0 and "ok  @f  7x4" in out


@pytest.mark.parametrize(
    "dtype", [BF16, ">f4", np.dtype(BF16).newbyteorder(">")], ids=["bf16", ">f4", ">bf16"]
)
def test_npy_values_in_any_order(tmp_path, dtype):
    values = np.arange(28).reshape(7, 4).astype(BF16)
    np.save(tmp_path / "x.npy", np.asfortranarray(values.astype(dtype)))
    assert (norm_run._load(tmp_path / "x.npy", Tensor((7, 4), ELEMENTS["bf16"])) == values).all()


def test_bad_inputs(command, source, tmp_path):
    np.save(good := tmp_path / "good.npy", np.ones(4))
    np.save(pickled := tmp_path / "pickled.npy", np.array([None], object))
    np.save(words := tmp_path / "words.npy", np.array(["a"]))
    (damaged := tmp_path / "damaged.npy").write_bytes(good.read_bytes().replace(b",)", b",("))
    for file, flags, message in [
        (source, ["--inputs", damaged, good], "as a .npy file"),
        (source, ["--inputs", good], "@f takes 2 arguments, but --inputs names 1"),
        (source, ["--inputs", good, good], "argument 0 (x) must be tensor<?x4xbf16>, but is tensor<4xbf16>"),
        (source, ["--inputs", pickled, good], "cannot read"),
        (source, ["--inputs", source, good], "as a .npy file"),
        (source, ["--inputs", words, good], "cannot be read as bf16"),
        (source, ["--function", "g"], "unknown function 'g'"),
        (source, ["--rows", "-1"], "must be a whole number"),
        (VARIANTS_FILE, ["--inputs", good], "with --function"),
    ]:
        status, _, err = command(norm_run, file, "--target=cpu", *flags)
        assert status == 1 and message in err


def test_a_row_program_has_no_reference(command, source):
    command(norm_opt, source, "--norm-fuse", "--norm-decompose", "-o", source)
    status, _, err = command(norm_run, source)
    assert status == 1 and "give the IR from before --norm-decompose" in err


def test_what_cannot_run_is_named(command, source):
    source.write_text(variant("rmsnorm", 4).replace("return %y", "%z = math.sin %y : !rows\n  return %z"))
    status, out, _ = command(norm_run, source, "--target=cpu")
    assert status == 0 and "skipped  @f cannot run: 'math.sin'" in out and "ok  @f_kernel" in out
