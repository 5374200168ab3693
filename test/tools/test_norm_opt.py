import re

import pytest
from harness import VARIANTS_FILE

from norm_mlir.tools import norm_opt

GOOD = "func.func @good() { return }\n"
BAD = """func.func @bad(%x: tensor<8xf32>) {
  %y = "norm.rmsnorm"(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return
}
"""


@pytest.fixture
def opt(command, tmp_path):
    def run(content, *flags):
        (tmp_path / "in.mlir").write_bytes(content.encode() if isinstance(content, str) else content)
        return command(norm_opt, tmp_path / "in.mlir", *flags)

    return run


def test_an_error_has_a_place_a_line_and_a_caret(opt, tmp_path):
    status, out, err = opt(BAD)
    assert (status, out) == (1, "")
    assert err.splitlines() == [
        f"{tmp_path}/in.mlir:2:8: error: 'norm.rmsnorm' op needs the attribute 'eps'",
        BAD.splitlines()[1],
        "       ^",
    ]


def test_splitting_goes_on_after_a_failure_with_whole_file_lines(opt):
    status, out, err = opt(f"{GOOD}// -----\n{BAD}// -----\n{GOOD}", "--split-input-file")
    assert (status, out.count("@good"), out.count("// -----")) == (1, 2, 2)
    assert "in.mlir:4:8: error" in err


def test_a_failure_leaves_the_output_file(opt, tmp_path):
    (output := tmp_path / "out.mlir").write_text("kept")
    assert opt(f"{GOOD}// -----\n{BAD}", "--split-input-file", "-o", output)[0] == 1
    assert output.read_text() == "kept" and len(list(tmp_path.iterdir())) == 2


def test_bytecode_goes_out_and_comes_back(command, tmp_path):
    bytecode = tmp_path / "new folder" / "v.mlirbc"
    assert command(norm_opt, VARIANTS_FILE, "--emit-bytecode", "-o", bytecode)[0] == 0
    assert command(norm_opt, bytecode) == command(norm_opt, VARIANTS_FILE)
    bytecode.write_bytes(bytecode.read_bytes()[:200])
    status, _, err = command(norm_opt, bytecode)
    assert status == 1 and "error:" in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_as_windows_saves_it(opt, encoding):
    assert opt(f"// café\n{GOOD}".replace("\n", "\r\n").encode(encoding)) == opt(GOOD)


def expecting(comment, where="above"):
    first, second, *rest = BAD.splitlines()
    middle = {"above": [comment, second], "on": [f"{second} {comment}"], "below": [second, comment]}[where]
    return "\n".join([first, *middle, *rest])


@pytest.mark.parametrize(
    ("text", "problems"),
    [
        (expecting("// expected-error @+1 {{needs the}}"), []),
        (expecting("// expected-error @below {{needs the}}"), []),
        (expecting("// expected-error @above {{needs the}}", "below"), []),
        (expecting("// expected-error@-1 {{needs the}}", "below"), []),
        (expecting("// expected-error {{needs the}}", "on"), []),
        (expecting("// expected-error-re {{attribute '{{e.s}}'}}", "on"), []),
        (BAD, ["unexpected error: 'norm.rmsnorm' op needs"]),
        (expecting("// expected-error @+1 {{other}}"), ["unexpected error", '"other" was not produced']),
        (expecting("// expected-error @+2 {{needs}}"), ["unexpected error", '"needs" was not produced']),
        (expecting("// expected-warning @+1 {{needs}}"), ["unexpected error", "expected warning"]),
        (f"// expected-remark @+1 {{{{hello}}}}\n{GOOD}", ['expected remark "hello" was not produced']),
        (f"// expected-note @+1 {{{{existing}}}}\n{GOOD}// expected-error @+1 {{{{redef}}}}\n{GOOD}", []),
        (f"// expected-error-re {{{{{{{{(}}}}}}}}\n{GOOD}", ["bad regular expression"]),
    ],
)
def test_verify_diagnostics(opt, text, problems):
    status, _, err = opt(text, "--verify-diagnostics")
    errors = [line for line in err.splitlines() if ": error: " in line]
    assert status == bool(problems) and len(errors) == len(problems)
    assert all(problem in error for problem, error in zip(problems, errors))


def test_unregistered_dialects(opt):
    text = '"other.op"() : () -> ()'
    assert (opt(text, "--allow-unregistered-dialect")[0], opt(text)[0]) == (0, 1)


def test_a_pass_on_functions_is_nested_for_the_user(opt):
    assert opt(GOOD, "--convert-torch-to-linalg")[:2] == opt(GOOD)[:2]


def test_show_dialects(command):
    status, out, _ = command(norm_opt, "--show-dialects")
    label, names = out.strip().split(": ")
    assert (status, label) == (0, "Available Dialects")
    assert {"acc", "norm", "nvgpu", "rocdl", "torch", "xevm"} <= set(names.split(","))
    assert all(map(str.isidentifier, names.split(",")))


def test_the_ir_is_printed_at_the_named_passes_only(opt):
    flags = (
        "--mlir-print-ir-before=norm-lower,cse",
        "-mlir-print-ir-after=norm-fuse",
        "--mlir-print-ir-after=cse",
    )
    status, _, err = opt(GOOD, "--symbol-dce", "--cse", "--norm-lower", *flags, "--mlir-disable-threading")
    dumps = re.findall(r"IR Dump (\w+ \S+)", err)
    assert (status, dumps) == (0, ["Before cse", "After cse", "Before norm-lower", "After norm-fuse"])


def test_local_scope_and_elided_elements(opt):
    text = (
        "module attributes {a.map = affine_map<(c) -> (c + 1)>, a.list = dense<[1, 2, 3]> : tensor<3xi8>} {}"
    )
    usual = opt(text, "--mlir-elide-elementsattrs-if-larger=3")[1]
    assert "#map" in usual and "[1, 2, 3]" in usual
    short = opt(text, "--mlir-print-local-scope", "--mlir-elide-elementsattrs-if-larger", 2)[1]
    assert "a.map = affine_map" in short and "__elided__" in short


def test_canonicalize_alternates_with_our_patterns(opt):
    text = """!t = tensor<8xf16>
    func.func @f(%x: !t) -> !t {
      %half = arith.constant dense<0.5> : !t
      %same = "norm.broadcast"(%half) : (!t) -> !t
      %ones = arith.addf %same, %same : !t
      %y = "norm.rmsnorm"(%x, %ones) {eps = 1.0 : f32} : (!t, !t) -> !t
      return %y : !t
    }"""
    for flag in ("--canonicalize", "--pass-pipeline=builtin.module(func.func(canonicalize{top-down=false}))"):
        out = opt(text, flag)[1]
        assert '"norm.rmsnorm"(%arg0)' in out and "arith" not in out
    assert "arith.addf" in opt(text, "--norm-canonicalize")[1]
    assert "norm.broadcast" in opt(text, "--inline=default-pipeline=cse")[1]


def test_list_passes(command):
    status, out, _ = command(norm_opt, "--list-passes")
    assert status == 0 and "--norm-merge-reductions" in out and "target=gfx942" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--norm-fuze"], "unknown flag or pass '--norm-fuze'; did you mean '--norm-fuse'?"),
        (["--norm-schedule=targt=cpu"], "unknown option 'targt'; did you mean 'target'?"),
        (["--norm-schedule=alignment=big"], "'alignment' must be a whole number, but is 'big'"),
        (["--norm-raise=explain=maybe"], "'explain' must be true or false"),
        (["--canonicalize=nonsense=1"], "nonsense"),
        (["--pass-pipeline=cse"], "must have the form 'builtin.module(...)'"),
        (["--pass-pipeline=builtin.module(func.func(cse)"], "lacks a ')'"),
        (["--pass-pipeline=builtin.module(cse,,cse)"], "expected a pass or a nested pipeline"),
        (
            ["--pass-pipeline=builtin.module(func.func(norm-fuse))"],
            "runs on builtin.module, not on func.func",
        ),
        (["--pass-pipeline=builtin.module(func.fun(cse))"], "cannot nest under 'func.fun'"),
        (["--pass-pipeline=builtin.module(norm-fus)"], "unknown pass 'norm-fus'"),
        (["--pass-pipeline=builtin.module(cse)", "--cse"], "cannot be combined"),
        (["--mlir-print-ir-after=cse,norm-fuze"], "unknown pass 'norm-fuze'; did you mean 'norm-fuse'?"),
        (["--mlir-elide-elementsattrs-if-larger=-1"], "must be a whole number"),
        (["--load-pass-plugin"], "expected one argument"),
        (["another.mlir"], "unexpected argument 'another.mlir'"),
        (["-o"], "expected one argument"),
        (["-o", "/"], "cannot write /"),
    ],
)
def test_bad_flags(opt, flags, message):
    status, out, err = opt(GOOD, *flags)
    assert (status, out) == (1, "") and err.startswith("norm-opt: error: ") and message in err


def test_unreadable_input(command, opt, tmp_path):
    assert "cannot read" in command(norm_opt, tmp_path / "absent.mlir")[2]
    assert "neither MLIR text nor MLIR bytecode" in opt(b"\x7fELF\0\0")[2]
