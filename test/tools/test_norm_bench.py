"""norm-bench, on the CPU and with tiny shapes. Nothing here depends on how fast anything is."""

import csv
import importlib
import io
import json
import math
import threading

import pytest
import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from norm_mlir import compile, record_launches
from norm_mlir._measure.cases import Selection, variant_case
from norm_mlir._measure.report import PEERS, BenchReport, Measurement, from_json, to_csv, to_json
from norm_mlir._measure.timed import backward_peers, peers, run, timing
from norm_mlir._measure.timed.operands import Sample, random_operands
from norm_mlir._measure.variants import VARIANTS
from norm_mlir.dialect.types import BF16
from norm_mlir.passes.schedule.pins import Tuning
from norm_mlir.passes.targets import find_target
from norm_mlir.tools import norm_bench, workload

QUICK = ("--target=cpu", "--rounds=2", "--shape=4x256")
MODEL = """
!t = tensor<1x?x96xf32>
func.func @model(%x: !t, %r: !t, %w: tensor<96xf32>) -> (!t, !t) {
  %sum = "norm.fused_add"(%x, %r) : (!t, !t) -> !t
  %y = "norm.rmsnorm"(%sum, %w) {eps = 1.0e-5 : f32} : (!t, tensor<96xf32>) -> !t
  return %sum, %y : !t, !t
}
func.func @gemma(%x: !t, %w: tensor<96xf32>) -> !t {
  %y = "norm.rmsnorm"(%x, %w) {eps = 1.0e-5 : f32, weight_offset = 1.0 : f32} : (!t, tensor<96xf32>) -> !t
  return %y : !t
}"""


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(timing, "_cpu_cache", lambda: 1 << 13)
    monkeypatch.setattr(timing, "_MOST_WALL_CALLS", 2)


def rows_of(command, *arguments):
    status, output, _ = command(norm_bench, *arguments, "--json=-")
    return status, {(row["variant"], row["contender"]): row for row in json.loads(output)["rows"]}


def test_one_run_writes_every_form_and_the_json_is_enough_to_redraw(command, tmp_path):
    files = [
        f"--{flag}={tmp_path}/run.{end}" for flag, end in (("csv", "csv"), ("json", "json"), ("plot", "svg"))
    ]
    suites = ("--suite", "widths", "decode", "--width=256", "--elements=1024", "--variant=rmsnorm_add_dq")
    status, table, _ = command(norm_bench, *QUICK, *suites, "--peer", "eager", "vllm", *files)
    assert status == 0 and "absent: vllm (it needs a GPU)" in table and "compiling one kernel" in table
    rows = list(csv.DictReader(io.StringIO((tmp_path / "run.csv").read_text())))
    assert [row["shape"] for row in rows[::4]] == ["4x256", "4x256", "1x256", "8x256", "64x256"]
    assert [row["contender"] for row in rows[:4]] == ["norm", "norm out=", "copy", "eager"]
    ours, _, copy, eager = json.loads((tmp_path / "run.json").read_text())["rows"][:4]
    moved = 4 * 256 * (2 + 2 + 1 + 2) + 256 * 2 + 4 * 4
    assert ours["gb_per_s"] == pytest.approx(moved / ours["device_us"] / 1e3)
    assert ours["percent_of_ceiling"] == pytest.approx(100 * copy["device_us"] / ours["device_us"])
    assert eager["speed_up"] == pytest.approx(eager["device_us"] / ours["device_us"])
    assert "row length" in (tmp_path / "run.svg").read_text()
    redrawn = command(norm_bench, "--from-json", tmp_path / "run.json", "--plot", tmp_path / "again.png")
    assert redrawn[:2] == (0, table) and (tmp_path / "again.png").read_bytes().startswith(b"\x89PNG")


def test_the_suites():
    standard = [case for case in Selection().cases("standard") if case.shape[0] == 32768]
    assert [case.name for case in standard] == list(VARIANTS)
    sweep = [case.shape for case in Selection(["rmsnorm"]).cases("widths")]
    assert {(2**28 // width, width) for width in (128, 160, 2880, 4097, 5120, 262144)} <= set(sweep)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_torch_formulas_compute_the_variant(name):
    case = variant_case("", VARIANTS[name], (5, 512), BF16)
    operands = random_operands(case, torch.device("cpu"))
    sample, formula = Sample(case, operands), peers.Formula.of(case.variant, native=False)
    assert sample.peer_fault(peers.LOADERS["eager"]()(case.variant)(operands)()) == ""
    if case.variant.backward:  # Of the GPU's ops, the CPU has only the decompositions that Inductor uses.
        with Decomposed():
            assert sample.peer_fault(backward_peers.by_aten(case.variant.centred, *operands)) == ""
    else:
        assert sample.peer_fault(peers._plain(case.variant, peers._in_pytorch(formula))(operands)()) == ""


@pytest.mark.parametrize("name", ["qk_norm_rope_store", "swiglu_fp8", "l2norm"])
def test_a_row_op_is_checked_and_timed(name):
    bench = run.Bench(find_target("cpu"), [], 1, Tuning(()), workload.step)
    case = variant_case("", VARIANTS[name], (20, 1024), BF16)
    assert bench.measure(case)[0].device_us > 0 and case.size == "20x1024"


def test_rope_in_place_does_not_wear_its_operand_down():
    case = variant_case("", VARIANTS["qk_norm_rope"], (2, 256), BF16)
    call = peers.LOADERS["eager"]()(case.variant)(random_operands(case, torch.device("cpu")))
    for _ in range(100):
        (x,) = call()
    assert x.abs().float().quantile(0.1) > 1e-3


class Decomposed(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return (decomposition_table[op] if "backward" in op.name() else op)(*args, **kwargs or {})


def test_a_backward_pass_counts_its_sums_once_and_reports_its_workspace(command):
    with record_launches() as launches:
        status, rows = rows_of(command, *QUICK, "--variant=layernorm_backward", "--peer=eager")
    ours = rows["layernorm_backward", "norm"]
    assert status == 0 and rows["layernorm_backward", "eager"]["speed_up"]
    assert {launch.kernel.rpartition("_")[2] for launch in launches} == {"rows", "sums"}
    moved = 4 * 256 * 3 * 2 + 4 * 2 * 4 + 256 * 3 * 2
    assert ours["gb_per_s"] == pytest.approx(moved / ours["device_us"] / 1e3)
    assert ours["workspace_percent"] == 100 * (2 * 256 * 4) / (4 * 256 * 2)


def test_a_backward_pass_is_held_to_the_ceiling_of_its_own_mix():
    bench = run.Bench(find_target("cpu"), [], 1, Tuning(()), workload.step)
    bench.report.streaming, bench.report.streaming_by_mix = {"best": 9.0}, {"2:1": 2.0, "3:1": 3.0}
    for name, ceiling in (("rmsnorm", 9), ("rmsnorm_backward", 2), ("rmsnorm_add_backward", 3)):
        ours = bench.measure(variant_case("", VARIANTS[name], (4, 256), BF16))[0]
        assert ours.percent_of_ceiling == pytest.approx(100 * ours.gb_per_s / ceiling)


def test_a_sum_that_misses_a_row_outside_the_sample_is_wrong(monkeypatch):
    monkeypatch.setattr("norm_mlir._measure.timed.operands._SUM_ELEMENTS", 1000)
    case = variant_case("", VARIANTS["rmsnorm_backward"], (50, 256), BF16)
    operands, function = random_operands(case, torch.device("cpu")), compile(case.text, "cpu")[case.name]
    sample = Sample(case, operands)
    assert sample.fault(function(*operands)) == ""
    operands[0][1] = 0
    assert sample.fault(function(*operands)).startswith("result 1 is wrong")


@pytest.mark.slow
def test_inductor_compiles_more_cases_than_dynamo_allows_one_function(command):
    variants = ("rmsnorm", "qk_norm_rope", "rmsnorm_add_backward")
    with torch._dynamo.config.patch(recompile_limit=1):
        _, rows = rows_of(command, *QUICK, "--variant", *variants, "--peer=inductor")
    assert [row["failure"] for (_, name), row in rows.items() if name == "inductor"] == [""] * 3


def test_the_sites_of_a_model_get_the_peers_that_compute_the_same(command, tmp_path):
    (path := tmp_path / "model.mlir").write_text(MODEL)
    status, rows = rows_of(command, path, *QUICK, "--peer=eager")
    assert status == 0 and rows["gemma_kernel", "norm"]["shape"] == "1x4x96"
    assert rows["model_kernel", "eager"]["failure"] == "" and ("gemma_kernel", "eager") not in rows


def test_a_peer_that_fails_is_reported_and_skipped(command, monkeypatch):
    def skips_the_norm(variant):
        return lambda operands: lambda: operands[0] * operands[1] if variant.name == "rmsnorm" else 1 / 0

    monkeypatch.setitem(peers.LOADERS, "eager", lambda: skips_the_norm)
    monkeypatch.setitem(peers.LOADERS, "inductor", lambda: importlib.import_module("not_installed"))
    status, table, _ = command(norm_bench, *QUICK, "--variant", "rmsnorm", "rmsnorm_add")
    assert status == 0 and "absent: inductor (ModuleNotFoundError" in table
    assert "failed: result 0 is wrong by" in table and "failed: ZeroDivisionError" in table
    assert tuple(peers.LOADERS) == PEERS


@pytest.mark.parametrize("good_calls", [0, 7], ids=["in its check", "while it is timed"])
def test_a_peer_that_breaks_the_device_is_named_and_the_rows_so_far_stay(command, monkeypatch, good_calls):
    calls = []

    def synchronize(_):  # As on a GPU: the faulty call itself returns, and all that follows fails.
        if len(calls) > good_calls:
            raise RuntimeError("an illegal memory access was encountered")

    def faulty(variant):
        def bind(operands):
            call = peers._eager(variant)(operands)
            return lambda: (calls.append(1), call())[1]

        return bind if variant.add else None

    monkeypatch.setattr(timing.Stopwatch, "synchronize", synchronize)
    monkeypatch.setitem(peers.LOADERS, "eager", lambda: faulty)
    variants = ("--variant", "rmsnorm", "rmsnorm_add", "rmsnorm_dq")
    status, output, errors = command(norm_bench, *QUICK, *variants, "--peer=eager", "--json=-")
    rows = {(row["variant"], row["contender"]): row for row in json.loads(output)["rows"]}
    assert status == 1 and "eager broke the device in case 2 of 3; leave it out with --peer" in errors
    assert [key for key, row in rows.items() if row["failure"]] == [("rmsnorm_add", "eager")]
    assert rows["rmsnorm", "norm"]["wall_us"] and ("rmsnorm_dq", "norm") not in rows
    assert (("rmsnorm_add", "norm") in rows) == bool(good_calls)


def test_tensors_that_do_not_fit_are_not_blamed_on_a_kernel(command, monkeypatch):
    monkeypatch.setattr(run, "inputs_of", lambda *_: torch.empty(1 << 60))
    status, rows = rows_of(command, *QUICK, "--variant=rmsnorm", "--peer=none")
    assert status == 1 and list(rows) == [("rmsnorm", "inputs")]


def test_a_slow_step_says_what_it_is_without_a_terminal(command, monkeypatch):
    def slow(variant):
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join()

    monkeypatch.setattr(workload, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setitem(peers.LOADERS, "eager", lambda: slow)
    _, _, errors = command(norm_bench, *QUICK, "--variant=rmsnorm", "--peer=eager")
    assert "still compiling and checking eager for rmsnorm 4x256" in errors


def test_our_own_wrong_result_is_not_timed(command, monkeypatch):
    monkeypatch.setattr(run, "rms_norm", lambda *given, out=None: norm_by_torch(*given) * 1.02)
    status, rows = rows_of(command, *QUICK, "--variant=rmsnorm", "--peer=none")
    assert status == 1 and rows["rmsnorm", "norm"]["device_us"] is None
    assert rows["rmsnorm", "norm"]["failure"].startswith("result 0 is wrong")


def norm_by_torch(x, weight, eps):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def test_a_tuning_file_reaches_the_kernel(command, tmp_path):
    (path := tmp_path / "pins.yaml").write_text("tuning: {threads_per_row: 2}")
    status, rows = rows_of(command, *QUICK, "--variant=rmsnorm", "--peer=none", "--tuning", path)
    assert status == 1 and "the tuning at" in rows["rmsnorm", "norm"]["failure"]


def test_rounds_take_the_contenders_in_turn_and_drop_the_first():
    clock = iter(range(6))
    assert timing.interleaved(dict.fromkeys("ab", clock.__next__), 2) == {"a": [3, 4], "b": [2, 5]}


def test_a_name_is_no_formula_in_a_spreadsheet():
    assert ",'=1+1," in to_csv(BenchReport("", {}, {}, [Measurement("sites", "=1+1", "1x1", "f32", "norm")]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--variant=rmsnrom"], "did you mean 'rmsnorm'?"),
        (["--peer=ligr"], "did you mean 'liger'?"),
        (["--type=fp64"], "unknown type 'fp64'"),
        (["--shape=0x8"], "a shape must be rows and columns above 0"),
        (["--shape=4,100", "--variant=rmsnorm_add_mxfp4"], "needs a multiple of 32 columns"),
        (["--width=64"], "--width is for --suite widths"),
        (["--plot=speed.docx"], "unknown extension 'docx'"),
        (["--csv", f"{__file__}/run.csv"], "test_norm_bench.py is not a folder"),
        (["--from-json", __file__], "is not a report from norm-bench --json"),
    ],
)
def test_bad_arguments_leave_the_output(command, tmp_path, arguments, message):
    (path := tmp_path / "run.json").write_text("kept")
    status, _, errors = command(norm_bench, *arguments, "--json", path)
    assert (status, path.read_text()) == (1, "kept") and message in errors


def saved_run():
    row = Measurement("shapes", "rmsnorm", "1x8", "f32", "norm", gb_per_s=1.0, percent_of_ceiling=math.nan)
    return to_json(BenchReport("cpu", {}, {}, [row]))


def test_a_saved_run_with_no_ceiling_reads_back():
    assert "NaN" in saved_run() and to_json(from_json(saved_run().encode(), "run.json")) == saved_run()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "its version is 2, not 1"),
        ('"gb_per_s": 1.0', '"gb_per_s": "fast"', "got `str` - at `$.rows[0].gb_per_s`"),
        ('"gb_per_s": 1.0', '"gb_per_s": null', "row 0 has neither figures nor a failure"),
        ('"machine"', '"host"', "unknown field `host`"),
    ],
)
def test_a_damaged_saved_run_names_the_fault(command, tmp_path, old, new, message):
    (path := tmp_path / "run.json").write_text(saved_run().replace(old, new))
    status, _, errors = command(norm_bench, "--from-json", path)
    assert status == 1 and f"{path} is not a report" in errors and message in errors
