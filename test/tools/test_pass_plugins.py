"""norm-opt --load-pass-plugin. The example's own lit test is in pass_plugin/."""

from pathlib import Path

import pytest
from harness import one_op

from norm_mlir.tools import norm_opt

EXAMPLE = Path(__file__).parent / "pass_plugin" / "drop_mean.py"
HEAD = """from dataclasses import dataclass
from norm_mlir import norm
@dataclass(frozen=True)
class P(norm.Pass):
"""


@pytest.fixture
def opt(command, tmp_path):
    (source := tmp_path / "in.mlir").write_text(one_op("layernorm", ["8xf32"], ["8xf32"], "eps = 0.5 : f32"))
    return lambda *flags: command(norm_opt, source, *flags)


def test_a_pass_may_come_before_its_plugin_and_lasts_one_run(opt):
    status, out, err = opt(
        "--drop-mean=least-eps=2", f"-load-pass-plugin={EXAMPLE}", "--mlir-print-ir-before=drop-mean"
    )
    assert status == 0 and '"norm.rmsnorm"(%arg0) {eps = 2.0' in out and "norm.layernorm" in err
    assert "unknown flag or pass '--drop-mean'" in opt("--drop-mean")[2]


def test_a_plugin_is_listed_and_may_be_given_twice(opt):
    status, out, _ = opt("--load-pass-plugin", EXAMPLE, "--load-pass-plugin", EXAMPLE, "--list-passes")
    assert status == 0 and "Replace each LayerNorm" in out and "least-eps=0.0" in out


@pytest.mark.parametrize(
    ("source", "flag", "message"),
    [
        (None, "--p", "there is no such file"),
        ("def (", "--p", "must be Python source: invalid syntax"),
        ("\x7fELF\0", "--p", "must be Python source"),
        ("\nimport no_such_module", "--p", "p.py:2: ModuleNotFoundError: No module named 'no_such_module'"),
        ("int('x')", "--p", "p.py:1: ValueError"),
        ("from norm_mlir.passes.fuse import Fuse", "--p", "defines no pass"),
        (f"{HEAD} name = 'p'", "--p", "needs a method `rewrite(self, op)`"),
        (f"{HEAD} name = 'my pass'", "--cse", "must be a word such as 'my-pass', but is 'my pass'"),
        (f"{HEAD} name = 'cse'", "--cse", "the name 'cse' is taken"),
        (f"{HEAD} name = 'norm-fuse'", "--cse", "the name 'norm-fuse' is taken"),
        (f"{HEAD} name = 'o'", "--cse", "the name 'o' is taken"),
        (f"{HEAD} name = 'p'\n def rewrite(self, op): 1 / 0", "--p", "p.py:6: ZeroDivisionError"),
        (f"{HEAD} name = 'p'\n def rewrite(self, op): norm.Rows(1)", "--p", "p.py:6: 'norm.rows' op takes x"),
        (f"{HEAD} name = 'p'\n by: float\n def rewrite(self, op): ...", "--p", "--p needs the option 'by'"),
        (f"{HEAD} name = 'p'\n by: float\n def rewrite(self, op): ...", "--p=by=x", "'by' must be a number"),
    ],
)
def test_a_bad_plugin_gets_one_line(opt, tmp_path, source, flag, message):
    if source:
        (tmp_path / "p.py").write_text(source)
    status, out, err = opt("--load-pass-plugin", tmp_path / "p.py", flag)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


def test_what_a_pass_leaves_is_verified(opt, tmp_path):
    body = "del norm.walk(op, 'norm.layernorm')[0].attributes['eps']"
    (tmp_path / "p.py").write_text(f"{HEAD} name = 'p'\n def rewrite(self, op): {body}")
    status, _, err = opt("--load-pass-plugin", tmp_path / "p.py", "--p")
    assert status == 1 and "in.mlir:3:13: error: 'norm.layernorm' op needs the attribute 'eps'" in err
