"""Tuning files: how they are read, which entry applies, and what follows from its pins."""

import json
import re

import pytest
import torch
from harness import assert_within_tolerance, inputs_for, variant

import norm_mlir
from norm_mlir import NormError
from norm_mlir.passes.schedule.pins import PINNABLE
from norm_mlir.passes.schedule.tuning_file import MAX_BYTES, as_tuning, to_yaml
from norm_mlir.tools import norm_compile, norm_run

ADD = variant("rmsnorm_add", 1024)
ADD_KEY = "rows=bf16+bf16 shared=bf16 reduce=mean out=bf16+bf16"
PLAIN = "# caf\xe9\nversion: 1\nkernels:\n- shape: 8x1024\n  tuning:\n    prefetch: 10\n    resident: true\n"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "r\xe9glage fin.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def block(tuning, rows=3, text=ADD):
    arguments = inputs_for(text, rows)
    with norm_mlir.record_launches() as launches:
        results = norm_mlir.compile(text, "gfx942", simulate=True, tuning=tuning)["f"](*arguments)
    assert_within_tolerance(text, arguments, results)
    return launches[0].block


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\n", "\r\n"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("cp1252"),
        PLAIN.rstrip(),
        PLAIN.replace("10\n", "1e1\n").replace("true", "Yes"),
        PLAIN.replace("10\n", "010\n").replace("8x1024", "8, 1024"),
        PLAIN.replace("10\n", "'10.0'\n"),
    ],
)
def test_files_as_people_save_them(saved, content):
    (entry,) = as_tuning(saved(content)).entries
    assert (entry.rows, entry.columns, dict(entry.pins)) == (8, 1024, {"prefetch": 10, "resident": True})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "tuning:\n  thread_per_row: 64",
            ":2: unknown key 'thread_per_row'; did you mean 'threads_per_row'?",
        ),
        ("tunning: {}", "did you mean 'tuning'?"),
        ("version: 2", "reads version 1, not 2"),
        ("tuning: {chunks: 1.5}", "chunks must be a whole number of at least 1, but is '1.5'"),
        ("tuning: {vector_width: 0}", "vector_width must be a whole number of at least 1"),
        ("tuning: {chunks: .inf}", "chunks must be a whole number"),
        ("tuning: {chunks: [1]}", "chunks must be a single value"),
        ("tuning: {chunks: 1, chunks: 2}", "'chunks' is given twice"),
        ("tuning: {resident: maybe}", "resident must be true or false"),
        ("tuning: {cache_hint: streem}", "did you mean 'stream'?"),
        ("tuning: !!python/object/apply:print [ran]", "tuning must be lines of 'key: value'"),
        ("kernels: {target: cpu}", "kernels must be a list"),
        ("kernels:\n- target: cpu", ":2: an entry needs a 'tuning' block"),
        ("kernels:\n- {target: gfx943, tuning: {}}", ":2: unknown target 'gfx943'"),
        ("kernels:\n- {shape: 8192, tuning: {}}", "a shape must be rows and columns"),
        ("kernels:\n- {kernel: rmsnorm, tuning: {}}", "as norm-tune --list prints it"),
        ("kernels:\n- {shape: 7x8, tuning: {}}\n- {shape: 8x8, tuning: {}}", "the same kernels and shapes"),
        ("tuning:\n\tchunks: 1", ":2: bad YAML"),
        ("\0", "bad YAML"),
        pytest.param("- " * 5000, "nests too deeply", id="deep"),
        pytest.param("#" * (MAX_BYTES + 1), "may have at most", id="large"),
    ],
)
def test_bad_files(saved, content, message):
    with pytest.raises(NormError, match=re.escape(message)):
        norm_mlir.compile(ADD, "cpu", tuning=saved(content))


def test_a_missing_file_and_a_wrong_type(tmp_path):
    with pytest.raises(NormError, match=r"cannot read the tuning file .*gone\.yaml: No such file"):
        norm_mlir.compile(ADD, "cpu", tuning=tmp_path / "gone.yaml")
    with pytest.raises(NormError, match="tuning must be the path of a file, but is dict"):
        norm_mlir.compile(ADD, "cpu", tuning={"chunks": 1})


def test_writing_keeps_what_was_read(saved, request):
    sample = as_tuning(request.path.with_name("tuning.yaml"))
    again = as_tuning(saved(to_yaml(sample)))
    assert again == sample and [entry.note for entry in again.entries] == ["", "", "decode"]


def test_the_manual_shows_a_file_that_applies_and_lists_every_field(saved, request):
    page = (request.config.rootpath / "docs" / "tuning.md").read_text()
    sample = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1].replace("32768x8192", "2x8192")
    assert block(saved(sample), rows=2, text=variant("rmsnorm_add_dq")) == 512
    assert set(re.findall(r"^\| `(\w+)`", page.partition("### Fields")[2], re.MULTILINE)) == set(PINNABLE)


def test_the_most_specific_entry_for_the_batch_applies(saved):
    path = saved(f"""
    kernels:
    - {{target: gfx942, kernel: {ADD_KEY}, shape: 4x1024, tuning: {{threads_per_row: 128}}}}
    - {{target: gfx950, shape: 8x1024, tuning: {{threads_per_row: 256}}}}
    - {{shape: 8x2048, tuning: {{threads_per_row: 256}}}}
    tuning: {{threads_per_row: 32, rows_per_block: 3}}
    """)
    assert (block(path, rows=3), block(path, rows=5)) == (128, 96)


@pytest.mark.parametrize(
    ("pins", "threads"),
    [("chunks: 1", 128), ("vector_width: 2, chunks: 1", 512), ("threads_per_row: 4, rows_per_block: 1", 4)],
)
def test_the_rest_is_derived(saved, pins, threads):
    assert block(saved(f"tuning: {{{pins}}}")) == threads


@pytest.mark.parametrize(
    ("pins", "limit"),
    [
        ("threads_per_row: 2048", "threads_per_row must be from 1 to 1024, but is 2048"),
        (
            "threads_per_row: 64, rows_per_block: 32",
            "rows_per_block * threads_per_row must be from 1 to 1024",
        ),
        ("threads_per_row: 1, resident: true", "chunks must be from 1 to 64, but is 128"),
        ("passes: 3", "passes must be 1 if the row is resident and 2 if not, but is 3"),
    ],
)
def test_an_impossible_schedule_names_the_limit(saved, pins, limit):
    with pytest.raises(NormError, match=rf"the tuning at .*\.yaml:1 is impossible here: {re.escape(limit)}"):
        block(saved(f"tuning: {{{pins}}}"))


def test_commands_take_the_file(saved, command, tmp_path):
    (source := tmp_path / "add.mlir").write_text(ADD)
    path = saved("tuning: {threads_per_row: 128}")
    _, manifest, _ = command(norm_compile, source, "--emit=manifest", "--tuning", path)
    assert json.loads(manifest)["kernels"][0]["block"] == [128, 1, 1]
    status, _, errors = command(norm_run, source, "--target=cpu", "--tuning", path)
    assert status == 1 and "threads_per_row must be from 1 to 1, but is 128" in errors


def test_the_torch_api_reads_the_environment_and_finds_the_same_key(saved, monkeypatch):
    # An entry that is impossible on the CPU shows that it was found. No other test has this width.
    entry = f"kernels:\n- {{kernel: {ADD_KEY}, shape: 6x232, tuning: {{threads_per_row: 64}}}}"
    monkeypatch.setenv("NORM_TUNING_FILE", str(saved(entry)))
    x, weight = torch.ones(2, 3, 232, dtype=torch.bfloat16), torch.ones(232, dtype=torch.bfloat16)

    def layer(x, residual):
        total = x + residual
        wide = total.float()
        return total, (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * weight

    assert norm_mlir.torch.rms_norm(x, weight).shape == x.shape
    with pytest.raises(NormError, match="is impossible here"):
        norm_mlir.torch.rms_norm(x, weight, residual=x)
    with pytest.raises(NormError, match="is impossible here"):
        torch.compile(layer, backend="norm_eager")(x, x + 1)
