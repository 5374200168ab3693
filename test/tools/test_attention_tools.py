"""The commands, the cache, tuning files and dumping all work on attention's kernels."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from attention_cases import program, qkv

import norm_mlir
from norm_mlir.dialect.context import parse
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.tools import norm_bench, norm_compile, norm_run, norm_tune

DECODE = Path(__file__).parents[1] / "inputs" / "attention.mlir"
SLOW = pytest.mark.slow


def manifest(command, *arguments):
    status, output, _ = command(norm_compile, *arguments, "--emit=manifest", "-o", "-")
    assert status == 0
    return json.loads(output)["kernels"]


def test_the_manifest_names_each_operand(command):
    splits, merge = manifest(command, DECODE, "--target=gfx942")
    assert (splits["kind"], merge["kind"]) == ("attention", "merge")
    assert splits["operands"] == {"q": 0, "k": 1, "v": 2, "pages": 3, "lengths": 4}
    assert splits["results"] == {"workspace": 0, "out": 1}
    assert {"kind": "slices", "index": None, "axis": None} in merge["args"]


@pytest.mark.parametrize(
    ("target", "queries", "size"),
    [
        pytest.param(target, queries, size, marks=[] if (queries, size) == quick else [SLOW])
        for target, quick in (
            ("gfx90a", None),
            ("gfx942", (1, 128)),
            ("gfx950", (1, 96)),
            ("gfx1100", (32, 80)),
            ("gfx1201", (1, 160)),
        )
        for queries in (1, 32)
        for size in (64, 80, 96, 128, 160, 256)
    ],
)
def test_default_schedules_need_no_scratch_memory(target, queries, size):
    text = program(qkv(queries=queries, keys=64, heads=8, size=size), "causal", static=True)
    assembly = build(parse(text), ScheduleOptions(target), "asm").products["asm"]
    assert set(re.findall(r"\.amdhsa_private_segment_fixed_size (\d+)", assembly)) == {"0"}
    assert ("ds_read_b64_tr_b16" in assembly) == (target == "gfx950")


def test_statistics(command):
    _, output, _ = command(norm_compile, DECODE, "--target=gfx942", "--stats")
    name, columns, threads, *_, read, written, _ = output.splitlines()[2].split()
    assert (name, columns, threads) == ("decode_kernel_splits", "128", "256")
    assert int(written) == 4 * 128 * 2 < int(read)


def test_norm_run(command):
    status, output, _ = command(norm_run, DECODE, "--target=cpu")
    assert status == 0 and "1 of 1 match" in output


def test_the_cache_gives_the_same_build(tmp_path, monkeypatch):
    monkeypatch.setenv("NORM_CACHE_DIR", str(tmp_path))
    text = program(qkv(size=16))
    first, second = (build(parse(text), ScheduleOptions("sm_90"), cached=True) for _ in range(2))
    assert first == second and list(second.seconds) == ["cache"]


def test_an_edited_stage_runs_in_place_of_the_kernel(tmp_path, monkeypatch):
    arrays = qkv(size=16)
    text, other = (program(arrays, f"scale = {scale} : f32") for scale in (0.5, 0.125))
    monkeypatch.setenv("_NORM_INSERTION_LEDGER", str(tmp_path / "ledger"))
    expected = norm_mlir.compile(other, "cpu")["f"](*arrays.values())
    with monkeypatch.context() as dumping:
        dumping.setenv("NORM_DUMP_DIR", str(tmp_path / "dump"))
        assert not np.array_equal(norm_mlir.compile(text, "cpu")["f"](*arrays.values()), expected)
    (file,) = tmp_path.glob("dump/*/f_kernel_splits*scheduled.mlir")
    (edited := tmp_path / "edits" / file.parent.name / file.name).parent.mkdir(parents=True)
    edited.write_text(file.read_text().replace("5.000000e-01", "1.250000e-01"))
    monkeypatch.setenv("NORM_OVERRIDE_DIR", str(tmp_path / "edits"))
    assert np.array_equal(norm_mlir.compile(text, "cpu")["f"](*arrays.values()), expected)


@pytest.mark.parametrize("target", ["cpu", "gfx942"])
def test_a_tuned_file_applies(command, tmp_path, target):
    (source := tmp_path / "in.mlir").write_text(program(qkv(size=16), static=True))
    tuned, flags = tmp_path / "tuned.yaml", (f"--target={target}", "--budget=2", "--rounds=1")
    assert command(norm_tune, source, *flags, "-o", tuned)[0] == 0
    assert "kernel: attention=bf16 cache=bf16 rows=2" in tuned.read_text()
    tuned.write_text(tuned.read_text().replace("split_keys: 0", "split_keys: 512"))
    splits, _ = manifest(command, source, flags[0], "--tuning", tuned)
    assert splits["schedule"]["split_keys"] == 512


def test_the_benchmark_checks_and_times_it(command):
    flags = "--suite=attention", "--target=cpu", "--rounds=1", "--peer=flash_packed", "--json=-"
    status, output, _ = command(norm_bench, *flags)
    rows = [row for row in json.loads(output)["rows"] if row["contender"] != "copy"]
    assert status == 0 and {row["contender"] for row in rows} >= {"norm", "flash_packed"}
    assert all(row["device_us"] > 0 and row["error"] < 4e-3 for row in rows)
