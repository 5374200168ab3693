"""Files as people save them, and names as people type them."""

import codecs
import io

import pytest
from harness import variant

import norm_mlir
from norm_mlir import NormError
from norm_mlir import _pipeline as pipeline
from norm_mlir._aot.standard_set import choices
from norm_mlir.dialect.context import session
from norm_mlir.dialect.user_input import find_float, rows_and_columns
from norm_mlir.passes.targets import all_targets, find_target
from norm_mlir.tools import norm_compile, norm_gen, norm_import, norm_opt, norm_run, norm_tune

TEXT = f"// Größe, café\n{variant('rmsnorm', 64).strip()}\n"
SAVED = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "joined": "// first\n".encode("utf-8-sig") + TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16 with no mark": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "cp1252": TEXT.encode("cp1252"),
    "no final newline": TEXT.rstrip().encode(),
}


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "modèle d'été" / "mon réseau.mlir").parent.mkdir()
    path.write_text(TEXT)
    return path


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_ir_reads_the_same(command, file, data):
    readers = [(norm_opt,), (norm_import,), (norm_compile, "--emit=fused"), (norm_tune, "--list")]
    plain = [command(tool, file, *flags) for tool, *flags in readers]
    file.write_bytes(data)
    assert [command(tool, file, *flags) for tool, *flags in readers] == plain
    assert [status for status, _, _ in plain] == [0] * len(readers)
    assert list(norm_mlir.compile(data, "cpu")) == ["f"]


def test_text_that_python_read_with_its_mark():
    assert list(norm_mlir.compile("\ufeff" + TEXT.replace("\n", "\r"), "cpu")) == ["f"]


def test_a_path_that_is_not_utf_8(command, file):
    status, out, _ = command(norm_opt, file.rename(file.with_name("caf\udce9")), "--mlir-print-debuginfo")
    assert status == 0 and '/caf?"' in out


def test_a_quoted_path_as_a_pass_option(command, file):
    (tuning := file.with_name("réglage #1, final.yaml")).write_text("tuning: {rows_per_block: 0.2e1}")
    status, out, _ = command(
        norm_opt, file, "--norm-fuse", "--norm-decompose", f'--norm-schedule=tuning="{tuning}",target=gfx90a'
    )
    assert status == 0 and "rows_per_block = 2 " in out and "gfx90a" in out


def test_a_name_outside_the_locale(file, monkeypatch):
    file.write_text(TEXT.replace("@f", '@"é"'))
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(out := io.BytesIO(), "ascii"))
    assert norm_run.main([str(file), "--target=cpu"]) == 0 and rb"ok  @\xe9" in out.getvalue()


def test_a_path_is_not_taken_for_ir(file):
    with pytest.raises(NormError, match="looks like a path"):
        norm_mlir.compile(str(file))


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        *((name, name) for name in all_targets()),
        ("MI300X", "gfx942"),
        ("AMD Instinct MI300X VF", "gfx942"),
        ("GFX942", "gfx942"),
        ("gfx942:sramecc+:xnack-", "gfx942"),
        ("amdgcn-amd-amdhsa--gfx90a:xnack+", "gfx90a"),
        ("mi-355x", "gfx950"),
        ("Radeon RX 7900 XTX", "gfx1100"),
        ("NVIDIA H100 80GB HBM3", "sm_90"),
        ("NVIDIA A100-SXM4-40GB", "sm_80"),
        ("sm90a", "sm_90"),
        ("CPU", "cpu"),
    ],
)
def test_chips(name, chip):
    assert find_target(name).name == chip


@pytest.mark.parametrize("name", ["MI300X", "gfx942:sramecc+:xnack-"])
def test_everything_takes_a_chips_other_names(command, file, tmp_path, name):
    def results(chip):
        (tuning := tmp_path / "t.yaml").write_text(f"kernels:\n- target: {chip}\n  tuning: {{chunks: 2}}")
        return [
            command(norm_opt, file, f"--norm-lower=target={chip}"),
            command(norm_compile, file, "--emit=manifest", "--target", chip, "--tuning", tuning),
            command(norm_run, file, "--simulate", "--rows=1", "--target", chip),
            command(norm_tune, file, "--list", "--target", chip),
            command(norm_gen, file, "-l", "-w", tmp_path, "--target", f"gfx942,{chip}"),
            (0, (tmp_path / "norm_blobs.txt").read_text(), norm_mlir.compile(TEXT, chip).target),
        ]

    assert (found := results(name)) == results("gfx942") and not any(status for status, _, _ in found)


def test_types_and_shapes():
    assert {find_float(name).name for name in ("f16", "FP16", "float16", "half", "torch.half")} == {"f16"}
    shapes = ("32768x8192", "32768,8192", "32768 X 8192", "(32768, 8192)", "[32768, 8192]")
    assert set(map(rows_and_columns, shapes)) == {(32768, 8192)}


def test_the_standard_set_takes_a_types_other_names():
    assert choices("both", "type=half", 0)["type"] == ("fp16",)


@pytest.mark.parametrize(
    ("tool", "flags", "nearest"),
    [
        (norm_compile, ["--target=gfx924"], "gfx942"),
        (norm_compile, ["--target=mi325z"], "MI325"),
        (norm_compile, ["--taget=gfx942"], "--target"),
        (norm_compile, ["--emit=LLVM"], "llvm"),
        (norm_opt, ["--norm-fuze"], "--norm-fuse"),
        (norm_opt, ["--canonicalise"], "--canonicalize"),
        (norm_opt, ["--pass-pipeline=builtin.module(symbol-dec)"], "symbol-dce"),
        (norm_opt, ["--norm-lower=taget=cpu"], "target"),
        (norm_run, ["--simulated"], "--simulate"),
        (norm_import, ["--dtype=bflaot16"], "bfloat16"),
        (norm_tune, ["--type=flaot16"], "float16"),
        (norm_tune, ["--variant=rms_norm"], "rmsnorm"),
        (norm_gen, ["--list-blobs"], "--list_blobs"),
    ],
)
def test_a_misspelt_name_gets_the_nearest(command, file, tool, flags, nearest):
    status, out, err = command(tool, file, *flags)
    assert (status, out) == (1, "") and err.endswith(f"did you mean '{nearest}'?\n")


def test_the_passes_that_are_suggested_exist():
    with session():
        assert [name for name in pipeline.USUAL_UPSTREAM if not pipeline.is_pass(name)] == []
