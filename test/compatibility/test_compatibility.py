"""What was released keeps working. The samples are as release 0.1 wrote them, and are never regenerated."""

import json
from pathlib import Path

import pytest
from harness import assert_within_tolerance, inputs_for
from surface import surface

import norm_mlir
from norm_mlir.tools import norm_bench, norm_compile, norm_opt

SAMPLES = Path(__file__).parent / "samples"
SOURCE = (SAMPLES / "source.mlir").read_text()


def test_the_public_surface_is_the_recorded_one():
    recorded, found = set((SAMPLES.parent / "surface.txt").read_text().splitlines()), set(surface())
    assert sorted(recorded - found) == [], "these were released"
    assert sorted(found - recorded) == [], "make these private, or record them"


@pytest.mark.parametrize("name", ["source.mlir", "source.mlirbc", "scheduled.mlir"])
def test_stored_ir_runs(name):
    function = norm_mlir.compile((SAMPLES / name).read_bytes(), "gfx942", simulate=True)["f"]
    arguments = inputs_for(SOURCE)
    assert_within_tolerance(SOURCE, arguments, function(*arguments))


def test_stored_ir_of_a_late_stage_lowers(command):
    status, output, _ = command(norm_opt, SAMPLES / "vector.mlir", "--norm-to-gpu", "--norm-to-rocdl")
    assert status == 0 and "llvm.func @f_kernel" in output


def test_a_stored_tuning_file_applies():
    function = norm_mlir.compile(SOURCE, "gfx942", simulate=True, tuning=SAMPLES / "tuning.yaml")["f"]
    with norm_mlir.record_launches() as launches:
        function(*inputs_for(SOURCE))
    assert [launch.block for launch in launches] == [128]


def test_the_manifest_keeps_every_stored_key_and_argument(command):
    flags = "--target=gfx942", "--emit=manifest", "-o", "-", "--tuning", SAMPLES / "tuning.yaml"
    today = json.loads(command(norm_compile, SAMPLES / "source.mlirbc", *flags)[1])
    stored = json.loads((SAMPLES / "manifest.json").read_text())
    ((kernel,), (stored_kernel,)) = today.pop("kernels"), stored.pop("kernels")
    assert stored.items() <= today.items() and stored_kernel.items() <= kernel.items()


def test_a_stored_benchmark_is_reported(command):
    status, output, _ = command(norm_bench, "--from-json", SAMPLES / "bench.json")
    assert status == 0 and "rmsnorm" in output and "4x64" in output
