"""The stock torch-mlir-opt loads what `norm-opt --print-irdl` writes, and checks norm IR with it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from op_reference import as_function, examples

from norm_mlir.dialect.ops import NormDialect
from norm_mlir.tools import norm_opt

T, OTHER = "tensor<4x8xf32>", "tensor<4x8xf16>"
INVALID = {
    f'"norm.rmsnorm"(%a) : ({T}) -> {T}': 'attribute "eps" is expected',
    f'"norm.rmsnorm"(%a) {{eps = 1}} : ({T}) -> {T}': "expected base attribute 'builtin.float'",
    f'"norm.rmsnorm"(%a) {{eps = 1.0}} : (memref<8xf32>) -> {T}': "expected base type 'builtin.tensor'",
    f'"norm.rmsnorm"(%a) {{eps = 1.0}} : ({T}) -> tensor<*xf32>': "expected base type 'builtin.tensor'",
    f'"norm.rmsnorm"(%a, %b, %c) {{eps = 1.0}} : ({T}, {T}, {OTHER}) -> {T}': f"expected '{T}'",
    f'"norm.rotate"(%a) : ({T}) -> {OTHER}': f"expected '{T}'",
    f'"norm.store"(%a, %b, %c) : ({T}, {OTHER}, {T}) -> {T}': f"expected '{OTHER}'",
    f'"norm.fused_add"(%a) : ({T}) -> {T}': "expects exactly 2 operands",
    f'"norm.reduce"(%a) {{kind = "median"}} : ({T}) -> {T}': "does not satisfy",
    f'"norm.attention"(%a, %b, %c, %d) : ({T}, {T}, {T}, {T}) -> {T}': "expected base type 'norm.modifier'",
    f'"norm.mask"(%a) : ({T}) -> {T}': "expected base type 'norm.modifier'",
    f'"norm.rms_norm"(%a) : ({T}) -> {T}': "unregistered operation",
}


@pytest.fixture
def stock_opt(command, tmp_path):
    irdl = tmp_path / "norm.irdl.mlir"
    assert command(norm_opt, "--print-irdl", "-o", irdl) == (0, "", "")

    def run(chunks, *flags):
        tool = Path(sys.executable).with_name("torch-mlir-opt")
        line = [tool, f"--irdl-file={irdl}", *flags]
        return subprocess.run(line, input="\n".join(chunks), capture_output=True, text=True)

    return run


def test_it_takes_every_op_and_writes_what_we_read_back(stock_opt, command, tmp_path):
    functions = [as_function(text, f"f{n}") for n, text in enumerate(examples())]
    done = stock_opt(functions)
    assert (done.returncode, done.stderr) == (0, "")
    assert set(re.findall(r'"(norm\.\w+)"', done.stdout)) == {
        op.OPERATION_NAME for op in NormDialect.operations
    }
    (tmp_path / "back.mlir").write_text(done.stdout)
    assert command(norm_opt, tmp_path / "back.mlir")[0] == 0


def test_it_takes_optional_operands_and_results(stock_opt):
    done = stock_opt([Path(__file__).with_name("ops.mlir").read_text()])
    assert (done.returncode, done.stderr) == (0, "") and ':3 = "norm.layernorm"' in done.stdout


@pytest.mark.parametrize(("op", "message"), INVALID.items())
def test_it_refuses(stock_opt, op, message):
    done = stock_opt([as_function(f"%r = {op}")])
    assert done.returncode == 1 and message in done.stderr
