"""The commands, the cache, tuning files and dumping all work on kernels of linear layers."""

import json
import re
from pathlib import Path

import pytest
import transformers
from linear_cases import case

import norm_mlir
from norm_mlir.dialect.context import parse
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.pins import Entry, Tuning
from norm_mlir.tools import norm_bench, norm_compile, norm_gen, norm_run, norm_tune

LAYER = Path(__file__).parents[1] / "inputs" / "linear.mlir"
SLOW = pytest.mark.slow


def test_the_manifest_gives_each_row_program_its_tensors(command):
    status, output, _ = command(norm_compile, LAYER, "--target=gfx942", "--emit=manifest", "-o", "-")
    qkv, _, gated, down = json.loads(output)["kernels"]
    assert status == 0 and qkv["kind"] == "linear" and qkv["prologue"]["inputs"] == [0, 1]
    assert [each["weights"] for each in qkv["epilogues"]] == [[2], [3], [4]]
    assert gated["epilogues"] == [{"inputs": [], "outputs": [0], "weights": [2, 3]}]
    assert down["epilogues"] == [{"inputs": [2], "outputs": [0], "weights": [1]}]


@pytest.mark.parametrize(
    ("target", "name", "rows"),
    [
        pytest.param(target, name, rows, marks=[] if (name, rows) == quick else [SLOW])
        for target, quick in (
            ("gfx942", ("gate_up", 1)),
            ("gfx950", ("qkv", 2)),
            ("gfx1100", ("projection", 16)),
            ("gfx1201", ("fp8_weight", 1)),
        )
        for name in ("qkv", "projection", "gate_up", "fp8_weight", "int8_weight")
        for rows in (1, 2, 16)
    ],
)
def test_each_weight_is_read_once_by_wide_loads_and_nothing_spills(target, name, rows):
    text, arguments = case(name, rows, 4096, 60 if name == "qkv" else 32, dynamic=False)
    assembly = build(parse(text), ScheduleOptions(target), "asm").products["asm"]
    assert re.search(r"\.private_segment_fixed_size: +0\n", assembly)
    streamed = re.findall(r"global_load_(\w+) .* (?:nt|slc|th:TH_LOAD_NT)\b", assembly)
    assert streamed and set(streamed) <= {"dwordx4", "b128"}
    with norm_mlir.record_launches() as launches:
        norm_mlir.compile(text, target, simulate=True)["f"](*arguments)
    (launch,) = launches
    weights = [each for each in arguments if each.shape[1:] == (4096,) and each is not arguments[0]]
    padded = sum(-(-len(each) // 16) * 16 * each[0].nbytes for each in weights)
    # On RDNA 3, both halves of a wave ask for the same bytes, in one instruction.
    asked = padded * (2 if target == "gfx1100" else 1)
    of_rows = launch.grid * (rows * 4096 * (6 if name in ("qkv", "gate_up") else 2) + 2048)
    assert asked <= launch.counts.bytes_read <= asked + of_rows


@pytest.mark.parametrize("pins", [(), (("warm_steps", 2),)], ids=["default", "warm"])
def test_nvidia_prefetches_before_it_waits_if_asked_and_loads_after(pins):
    text, _ = case("gate_up", 1, 1024, 16, dynamic=False)
    ptx = build(parse(text), ScheduleOptions("sm_90", tuning=Tuning.of([Entry(pins)])), "asm").products["asm"]
    early, late = ptx.split("griddepcontrol.wait")
    assert ("prefetch.global.L2" in early) == bool(pins) and not re.search(r"\b(ld|st)\.global", early)
    assert "L1::no_allocate" in late and "mma.sync" in late
    assert re.search(r"\.extern \.shared \.align 16 \.b8 \w+\[\]", ptx)


def test_a_second_build_comes_from_the_cache():
    text, _ = case("int8", 1, 96, 5)
    first, second = (build(parse(text), ScheduleOptions("gfx942"), cached=True) for _ in range(2))
    assert first == second and list(second.seconds) == ["cache"]


def test_a_dumped_stage_can_be_edited_and_inserted(monkeypatch, tmp_path):
    text, arguments = case("gate_up", 1, 64, 16)
    monkeypatch.setenv("NORM_DUMP_DIR", str(tmp_path / "dumped"))
    expected = norm_mlir.compile(text, "gfx942", simulate=True)["f"](*arguments)
    monkeypatch.delenv("NORM_DUMP_DIR")
    (dumped,) = (tmp_path / "dumped").rglob("*.6-vector.mlir")
    dumped.write_text(dumped.read_text().replace("arith.negf", "math.absf"))
    monkeypatch.setenv("_NORM_INSERTION_LEDGER", str(tmp_path / "ledger"))
    monkeypatch.setenv("NORM_OVERRIDE_DIR", str(tmp_path / "dumped"))
    assert (norm_mlir.compile(text, "gfx942", simulate=True)["f"](*arguments) != expected).any()


def test_norm_run_and_statistics(command, tmp_path):
    (file := tmp_path / "f.mlir").write_text(case("fp8", 2, 128, 24)[0])
    status, output, _ = command(norm_run, file, "--target=cpu")
    assert status == 0 and "1 of 1 match the reference" in output
    status, output, _ = command(norm_compile, file, "--target=gfx950", "--stats", "-o", tmp_path / "f.hsaco")
    assert status == 0 and re.search(r"f_kernel +128 +64 ", output)


def test_the_c_library_refuses_them(command, tmp_path):
    status, _, errors = command(norm_gen, LAYER, "--target=gfx942", "-g", "-w", tmp_path)
    assert status == 1 and "no attention or linear layers" in errors


def test_a_tuning_is_found_and_applied(command, tmp_path):
    text, arguments = case("plain", 1, 512, 64)
    (file := tmp_path / "f.mlir").write_text(text)
    status, *_ = command(
        norm_tune, file, "--target=cpu", "--budget=2", "--rounds=1", "-o", tmp_path / "t.yaml"
    )
    tuning = (tmp_path / "t.yaml").read_text()
    assert status == 0 and "kernel: linear=bf16 weights=bf16 reductions=0" in tuning
    (tmp_path / "t.yaml").write_text(re.sub(r"tile_columns: \d+", "tile_columns: 64", tuning))
    with norm_mlir.record_launches() as launches:
        norm_mlir.compile(text, "cpu", tuning=tmp_path / "t.yaml")["f"](*arguments)
    assert [launch.rows for launch in launches] == [1]


@SLOW
def test_the_suite_is_timed_beside_the_blas_library(command):
    status, output, _ = command(norm_bench, "--suite=linear", "--target=cpu", "--rounds=1", "--time-limit=1")
    assert status == 0 and re.search(r"linear +1x1024x4096 bf16 blas +\d", output)


def bench_a_tiny_model(command, folder, peer):
    """Returns norm-bench's status and output, and the names of the kernels that ran."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    transformers.LlamaConfig(**sizes).save_pretrained(folder / "tiny")
    flags = "--target=cpu", "--layers=1", "--context=80", "--rounds=1", f"--peer={peer}"
    with norm_mlir.record_launches() as launches:
        status, output, _ = command(norm_bench, "--model", folder / "tiny", *flags)
    return status, output, {launch.kernel for launch in launches}


def test_a_model_s_step_is_checked_and_timed(command, tmp_path):
    status, output, kernels = bench_a_tiny_model(command, tmp_path, "eager")
    assert status == 0 and re.search(r"tiny +1x1x1x80 bf16 norm +\d.* error ", output)
    assert any("linear_add" in kernel for kernel in kernels)


@SLOW
def test_a_model_is_timed_under_a_narrower_take(command, tmp_path):
    status, output, kernels = bench_a_tiny_model(command, tmp_path, "take_norms")
    assert status == 0 and re.search(r"bf16 take_norms +\d", output)
    assert {"add_rmsnorm_kernel", "linear_add_kernel"} <= kernels


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch=2"], "are for --model"),
        (["--model=qwen3-8b", "--suite=decode"], "--model takes no file"),
        (["--model=qwen3-8b", "--target=gfx942"], "only on this machine's target"),
        (["--model=./no/such/model"], "is none of qwen3-0.6b"),
        (["--suite=linear", "--type=f32"], "takes only the types f16 and bf16"),
    ],
)
def test_bad_flags(command, flags, message):
    status, _, errors = command(norm_bench, *flags)
    assert status == 1 and message in errors
