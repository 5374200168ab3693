"""Input past a limit, damaged, or from the wrong stage gets one error; input at a limit works."""

import io
import os
import random

import numpy as np
import pytest
from harness import BF16, one_op, variant

import norm_mlir
from norm_mlir import NormError
from norm_mlir.dialect.context import parse, session, to_bytecode
from norm_mlir.dialect.limits import MAX_FILE_BYTES, MAX_KERNEL_OPS, MAX_NESTING, MAX_RANK
from norm_mlir.dialect.user_input import read_all
from norm_mlir.passes.fuse.clusters import MAX_OPS
from norm_mlir.runtime.call_graph import MAX_CALL_DEPTH
from norm_mlir.tools import norm_compile, norm_gen, norm_import, norm_opt, norm_run, norm_tune

ROWS = "tensor<?x8xbf16>"
PLAIN = variant("rmsnorm", 8)
COMPILERS = [(norm_compile,), (norm_run,), (norm_gen, "-l"), (norm_tune, "--list")]
READERS = [*COMPILERS, (norm_opt,), (norm_import,)]


def added(shape):
    return one_op("fused_add", [f"{shape}xf32"] * 2, [f"{shape}xf32"])


def aliases(count, form):
    return "#a0 = [1]\n" + "".join(f"#a{i + 1} = {form.format(f'#a{i}')}\n" for i in range(count))


def chain(count, attributes=""):
    lines = [
        f"func.func @f(%x: {ROWS}) -> {ROWS} {attributes} {{",
        f'%v0 = "norm.fused_add"(%x, %x) : ({ROWS}, {ROWS}) -> {ROWS}',
        *(f"%v{i + 1} = arith.addf %v{i}, %x : {ROWS}" for i in range(count - 1)),
    ]
    return "\n".join([*lines, f"return %v{count - 1} : {ROWS} }}"])


def calls(depth, each):
    """@f{depth} runs @f0 `each ** depth` times. Callers come first."""
    functions = [chain(1).replace("@f", "@f0")]
    for level in range(depth):
        body = " ".join(f"%v{i + 1} = call @f{level}(%v{i}) : ({ROWS}) -> {ROWS}" for i in range(each))
        functions.append(
            f"func.func @f{level + 1}(%v0: {ROWS}) -> {ROWS} {{{body} return %v{each} : {ROWS}}}"
        )
    return "\n".join(reversed(functions))


def bytecode(text):
    with session():
        module = parse(text)
        return to_bytecode(module.operation)


@pytest.fixture
def refused(command, tmp_path, monkeypatch):
    """Checks that each tool exits 1 with one short error."""
    monkeypatch.chdir(tmp_path)

    def check(content, message, tools=READERS):
        if content is not None:
            (tmp_path / "in.mlir").write_bytes(content.encode() if isinstance(content, str) else content)
        for tool, *flags in tools:
            status, out, err = command(tool, "in.mlir", *flags)
            assert (status, out, err.count("error:")) == (1, "", 1) and message in err and len(err) < 1000

    return check


BAD = {
    "modules": ("module {" * 200_000 + "}" * 200_000, f"nests more than {MAX_NESTING} deep"),
    "types": ("!t = " + "tuple<" * 200_000, "nests more than"),
    "negations": ("#m = affine_map<(d) -> (" + "- " * 200_000 + "d)>", "nests more than"),
    "a chain of aliases": (aliases(5000, "[{0}]"), "nests more than"),
    "doubling aliases": (aliases(60, "[{0}, {0}]"), "stands for over"),
    "rank": (added("1x" * MAX_RANK + "8"), f"has {MAX_RANK + 1} axes, but the limit is {MAX_RANK}"),
    "a name that is not text": (PLAIN.replace("@f", r'@"\FF"'), "must be UTF-8"),
}


@pytest.mark.parametrize(("text", "message"), BAD.values(), ids=BAD)
def test_past_a_limit(refused, text, message):
    refused(text, message)
    with pytest.raises(NormError, match=message):
        norm_mlir.compile(text)


def test_at_the_limits(command, tmp_path):
    depth = MAX_NESTING - 4
    noise = f'// {"(" * 999}\n#s = "{"[" * 999}\\C3\\A9\\""\n'
    (file := tmp_path / "in.mlir").write_text(noise + "module {" * depth + added("8") + "}" * depth)
    assert command(norm_compile, file, "--emit=scheduled")[0] == command(norm_import, file)[0] == 0
    file.write_text(added("1x" * (MAX_RANK - 2) + "?x8"))
    assert command(norm_run, file, "--target=cpu")[0] == 0


def test_a_large_file_is_not_read(refused, tmp_path):
    with open(tmp_path / "in.mlir", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    refused(None, f"in.mlir is too large: it may have at most {MAX_FILE_BYTES} bytes")


@pytest.mark.parametrize(("byte", "message"), [(b"y", "too large"), (b"\0", "nothing but zero bytes")])
def test_a_stream_with_no_end(byte, message):
    class Endless(io.RawIOBase):
        def read(self, size):
            return byte * size

    with pytest.raises(NormError, match=message):
        read_all(Endless(), "it", limit=1 << 22)


def test_ops_in_a_kernel(refused):
    refused(chain(MAX_KERNEL_OPS, "attributes {norm.kernel}"), "a kernel's limit is", COMPILERS)


def test_the_longest_chain_is_one_kernel():
    with norm_mlir.record_launches() as launches:
        y = norm_mlir.compile(chain(MAX_OPS), "cpu")["f"](np.ones((1, 8), BF16))
    assert len(launches) == 1 and (y == 256).all()  # In bf16, 256 + 1 is 256.


def test_sizes(refused):
    refused(
        added(f"?x{1 << 30}"),
        str(1 << 24),
        [(norm_compile,), (norm_run,), (norm_gen, "-g", "-j1"), (norm_tune,)],
    )
    refused(added(f"{1 << 50}x{1 << 20}"), "out of memory", [(norm_run,)])


@pytest.mark.parametrize(
    ("depth", "each", "fits", "message"),
    [(150, 1, MAX_CALL_DEPTH - 1, "calls nest more than"), (40, 2, 3, "more than 100 launches")],
)
def test_calls(monkeypatch, depth, each, fits, message):
    monkeypatch.setattr("norm_mlir.runtime.call_graph.MAX_LAUNCHES", 100)
    program = norm_mlir.compile(calls(depth, each), "cpu")
    with pytest.raises(NormError, match=message):
        program[f"f{depth}"]
    assert (program[f"f{fits}"](np.ones((1, 8), BF16)) == 2 ** (each**fits)).all()


@pytest.mark.parametrize(
    ("depth", "each", "message"), [(130, 1, "nest more than 128"), (4, 4, "100 launches")]
)
def test_norm_run_fails_if_some_functions_are_past_a_limit(
    command, monkeypatch, tmp_path, depth, each, message
):
    monkeypatch.setattr("norm_mlir.runtime.call_graph.MAX_LAUNCHES", 100)
    (file := tmp_path / "in.mlir").write_text(calls(depth, each))
    status, out, err = command(norm_run, file, "--target=cpu", "--rows=1")
    assert status == 1 and message in err and "ok  @f0" in out and "MISMATCH" not in out


@pytest.mark.parametrize(
    "before", ["", '// norm.quant\nmodule attributes {norm.kernel, a = "norm.rope"} {\n']
)
def test_an_op_without_quotes_is_pointed_at_anywhere_in_its_line(refused, before):
    line = f"func.func @f(%x: {ROWS}) -> {ROWS} {{ %y = norm.rmsnorm %x return %y : {ROWS} }}"
    place = f"in.mlir:{before.count(chr(10)) + 1}:{line.index('norm.') + 1}"
    refused(before + line, f'{place}: error: norm ops have only the generic syntax: write "norm.rmsnorm"')


def test_truncated_bytecode(refused):
    whole = bytecode(PLAIN)
    refused(whole[: len(whole) // 2], "cut short")
    for length in range(4, len(whole), len(whole) // 8):
        with pytest.raises(NormError, match="cut short"):
            norm_mlir.compile(whole[:length])
    assert list(norm_mlir.compile(whole, "cpu")) == ["f"]


def test_bytecode_that_nests_too_deeply(refused):
    refused(bytecode("module {" * 600 + "}" * 600), "nests more than", [(norm_opt,)])


def test_bytecode_that_crashes_the_reader(refused, monkeypatch):
    monkeypatch.setattr("norm_mlir.dialect.untrusted_ir.parse", lambda code: os.abort())
    refused(bytecode(PLAIN), "this bytecode is damaged", [(norm_opt,)])


@pytest.mark.slow
def test_any_wrong_byte_in_bytecode(command, tmp_path):
    whole, draw = bytecode(PLAIN), random.Random(0)
    for position in range(len(whole)):
        (file := tmp_path / "in").write_bytes(whole[:position] + draw.randbytes(1) + whole[position + 1 :])
        assert command(norm_compile, file, "--emit=fused")[0] in (0, 1)


@pytest.mark.parametrize(
    ("target", "stage", "message"),
    [
        ("gfx942", "gpu", "this IR is"),
        ("gfx942", "llvm", "but LLVM IR"),
        ("gfx942", "asm", "but assembly"),
        ("gfx942", "binary", "but a compiled binary"),
        ("gfx942", "manifest", "but JSON"),
        ("sm_90", "asm", "but assembly"),
    ],
)
def test_the_wrong_stage(command, refused, tmp_path, target, stage, message):
    (file := tmp_path / "in.mlir").write_text(PLAIN)
    assert command(norm_compile, file, "--target", target, "--emit", stage, "-o", file)[0] == 0
    refused(None, message, [*COMPILERS, (norm_import,)])


@pytest.mark.parametrize("op", ["rotate", "turn"])
def test_a_rotation_past_the_longest_row_is_refused_before_its_columns_are_listed(refused, op):
    rows = f"?x{1 << 40}xbf16"
    text = one_op(op, [rows] * (3 if op == "turn" else 1), [rows])
    refused(text, f"has rows of {1 << 40} elements, but the limit is", [(norm_compile,), (norm_gen, "-l")])
