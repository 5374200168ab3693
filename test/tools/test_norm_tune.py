"""norm-tune: the search, what it discards, and the file that it writes."""

import json
from dataclasses import replace

import pytest
import torch
import yaml
from harness import gpu_target, variant

from norm_mlir import NormError
from norm_mlir._measure.cases import variant_case
from norm_mlir._measure.timed import timing
from norm_mlir._measure.timed.timed_judge import TimedJudge
from norm_mlir._measure.tune.cost_model import SimulatedJudge
from norm_mlir._measure.tune.search import search
from norm_mlir._measure.tune.space import Space
from norm_mlir._measure.variants import VARIANTS
from norm_mlir.dialect.types import BF16
from norm_mlir.passes.targets import find_target
from norm_mlir.runtime.executable import BoundLaunch
from norm_mlir.tools import norm_compile, norm_tune

ABSENT = find_target("gfx90a" if gpu_target() == "gfx942" else "gfx942")


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(timing, "_cpu_cache", lambda: 1 << 13)


def case_of(name, rows, columns):
    return variant_case("", VARIANTS[name], (rows, columns), BF16)


class Landscape:
    """Cheapest at 1024 threads with streaming stores, but 1024 threads spill."""

    is_estimate, unit = False, "us"

    def __init__(self):
        self.tried = []

    def admit(self, schedule):
        self.tried.append(schedule)
        if schedule.threads_per_row == 1024:
            raise NormError("it spills")

    def costs(self, schedules):
        return [2048 - s.threads_per_row - 100 * (s.cache_hint == "stream_stores") for s in schedules]


def test_the_search_descends_past_what_is_discarded_and_keeps_to_its_budget():
    space, heard = Space(case_of("rmsnorm", 8, 8192), ABSENT), []
    outcome = search(space, judge := Landscape(), 100, lambda _, cost: heard.append(cost))
    assert (outcome.best.threads_per_row, outcome.best.cache_hint) == (512, "stream_stores")
    assert "it spills" in heard and outcome.tried == len(judge.tried) == len(set(judge.tried)) < 100
    assert search(space, judge := Landscape(), 3, lambda *_: None).tried == len(judge.tried) == 3


def test_an_estimate_is_labelled_and_its_file_changes_the_compiled_schedule(command, tmp_path):
    source, path = tmp_path / "any.mlir", tmp_path / "tuned.yaml"
    source.write_text(variant("rmsnorm", 2048, rows=1))
    path.write_text("kernels:\n- {target: cpu, note: mine, tuning: {chunks: 2}}")
    target = f"--target={ABSENT.name}"
    status, output, _ = command(
        norm_tune, target, "--variant=rmsnorm", "--shape=1x2048", "--budget=5", "-o", path
    )
    mine, tuned = yaml.safe_load(path.read_text())["kernels"]
    assert status == 0 and "an estimate" in output and "an estimate" in tuned["note"]
    assert mine == {"target": "cpu", "note": "mine", "tuning": {"chunks": 2}}

    def rows_per_block(*flags):
        _, manifest, _ = command(norm_compile, source, target, "--emit=manifest", *flags)
        return json.loads(manifest)["kernels"][0]["rows_per_block"]

    assert rows_per_block("--tuning", path) == tuned["tuning"]["rows_per_block"] != rows_per_block()


def test_a_spill_is_discarded():
    case = case_of("rmsnorm_add", 8, 4096)
    schedule = replace(Space(case, ABSENT).default, threads_per_row=64, chunks=8, waves_per_eu=8)
    with pytest.raises(NormError, match=r"it spills \d+ bytes"):
        SimulatedJudge(case, ABSENT).admit(schedule)


@pytest.mark.parametrize("name", ["cpu", ABSENT.name])
def test_a_candidate_that_writes_nothing_is_discarded(monkeypatch, name):
    case, target = case_of("rmsnorm_dq", 4, 128), find_target(name)
    judge = (
        SimulatedJudge(case, target)
        if target.is_gpu
        else TimedJudge(case, Space(case, target).key, target, timing.Stopwatch(target), 1)
    )
    judge.admit(schedule := Space(case, target).default)
    monkeypatch.setattr(BoundLaunch, "run", lambda *_: None)
    with pytest.raises(NormError, match="result 0 is wrong"):
        judge.admit(schedule)


def test_measuring_again_replaces_the_entry(command, tmp_path):
    target, path = (torch.cuda.is_available() and gpu_target()) or "cpu", tmp_path / "tuned.yaml"
    for budget in (1, 3):
        arguments = ("--variant=rmsnorm_add", "--shape=4x200", "--type=half", f"--budget={budget}", "-v")
        assert command(norm_tune, *arguments, f"--target={target}", "-o", path)[0] == 0
    (entry,) = yaml.safe_load(path.read_text())["kernels"]
    assert (entry["target"], entry["shape"]) == (target, "4x200")
    assert "measured on" in entry["note"] and entry["note"].endswith("best of 3")


def test_a_backward_kernel_is_timed_but_not_estimated(command):
    arguments = ("--variant=rmsnorm_backward", "--shape=4x256", "--budget=2", "--rounds=1")
    status, output, _ = command(norm_tune, *arguments, "--target=cpu")
    (entry,) = yaml.safe_load(output)["kernels"]
    assert status == 0 and "f32/batch" in entry["kernel"] and entry["note"].endswith("best of 2")
    status, output, errors = command(norm_tune, *arguments, f"--target={ABSENT.name}")
    assert (status, output) == (0, "") and "rmsnorm_backward 4x256: skipped" in errors


def test_an_interrupt_keeps_the_searches_that_ended(command, monkeypatch, tmp_path):
    def interrupted(space, *others):
        if space.default.row_length == 32:
            raise KeyboardInterrupt
        return search(space, *others)

    monkeypatch.setattr(norm_tune, "search", interrupted)
    arguments = ("--variant=rmsnorm", "--shape", "4x64", "4x32", "--target=cpu", "--budget=1", "--rounds=1")
    assert command(norm_tune, *arguments, "-o", path := tmp_path / "tuned.yaml")[0] == 130
    assert [entry["shape"] for entry in yaml.safe_load(path.read_text())["kernels"]] == ["4x64"]


def test_an_output_that_cannot_be_written_is_refused_before_the_search(command, monkeypatch, tmp_path):
    monkeypatch.setattr(norm_tune, "search", None)
    status, _, errors = command(norm_tune, "--shape=4x64", "--target=cpu", "-o", tmp_path)
    assert status == 1 and f"{tmp_path} is a folder" in errors


def test_list_gives_the_keys_of_a_file(command, tmp_path):
    (source := tmp_path / "any.mlir").write_text(variant("rmsnorm_sq", 512))
    _, output, _ = command(norm_tune, source, "--list", "--target=sm_90")
    assert "rows=bf16 shared=bf16+f32 reduce=amax+mean out=f32/row+i8" in output


def test_a_damaged_file_is_left_as_it_was(command, tmp_path):
    (path := tmp_path / "tuned.yaml").write_text("kernals: []")
    status, _, errors = command(norm_tune, "--shape=4x64", "--target=cpu", "-o", path)
    assert (status, path.read_text()) == (1, "kernals: []") and "did you mean 'kernels'?" in errors


_SCALED = """!x = tensor<4x64xf32>
func.func @f(%x: !x, %gain: f32) -> !x {
  %y = "norm.rmsnorm"(%x) {eps = 1.0e-6 : f32} : (!x) -> !x
  %gains = "norm.broadcast"(%gain) : (f32) -> !x
  %z = arith.mulf %y, %gains : !x
  return %z : !x
}"""
_JOINT = """!q = tensor<4x64xbf16>
!k = tensor<4x2x32xbf16>
!cache = tensor<?x2x32xbf16>
func.func @f(%q: !q, %k: !k, %cache: !cache, %slots: tensor<4x1x1xi64>) -> (!q, !k, !cache)
    attributes {norm.one_launch} {
  %y = "norm.rmsnorm"(%q) {eps = 1.0e-6 : f32} : (!q) -> !q
  %z = "norm.layernorm"(%k) {eps = 1.0e-6 : f32} : (!k) -> !k
  %new = "norm.store"(%z, %cache, %slots) : (!k, !cache, tensor<4x1x1xi64>) -> !cache
  return %y, %z, %new : !q, !k, !cache
}"""


@pytest.mark.parametrize("target", ["cpu", ABSENT.name])
@pytest.mark.parametrize("text", [_SCALED, _JOINT], ids=["an f32 argument", "a joint kernel"])
def test_what_can_be_tuned_in_a_file_is(command, tmp_path, target, text):
    (source := tmp_path / "in.mlir").write_text(text)
    status, output, errors = command(
        norm_tune, source, f"--target={target}", "--budget=1", "--rounds=1", "-o-"
    )
    assert status == 0 and [entry["shape"] for entry in yaml.safe_load(output)["kernels"]] == ["4x64"]
    assert ("skipped, since it stores into a cache" in errors) == (text is _JOINT)
