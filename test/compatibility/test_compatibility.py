"""What was released keeps working.

The samples are as release 0.1 wrote them, and those in a folder as the release of that name did. They are
never regenerated.
"""

import json
from pathlib import Path

import pytest
import yaml
from harness import assert_within_tolerance, inputs_for
from surface import surface

import norm_mlir
from norm_mlir.tools import norm_bench, norm_compile, norm_opt

SAMPLES = Path(__file__).parent / "samples"
SOURCE = (SAMPLES / "source.mlir").read_text()
SECOND = SAMPLES / "0.2"


def test_the_public_surface_is_the_recorded_one():
    recorded, found = set((SAMPLES.parent / "surface.txt").read_text().splitlines()), set(surface())
    assert sorted(recorded - found) == [], "these were released"
    assert sorted(found - recorded) == [], "make these private, or record them"


@pytest.mark.parametrize("name", ["source.mlir", "source.mlirbc", "scheduled.mlir"])
def test_stored_ir_runs(name):
    function = norm_mlir.compile((SAMPLES / name).read_bytes(), "gfx942", simulate=True)["f"]
    arguments = inputs_for(SOURCE)
    assert_within_tolerance(SOURCE, arguments, function(*arguments))


@pytest.mark.parametrize("name", ["source.mlir", "source.mlirbc", "scheduled.mlir"])
def test_stored_ir_of_the_second_release_runs(name):
    program = norm_mlir.compile((SECOND / name).read_bytes(), "gfx942", simulate=True)
    for function in ("linear", "attention", "l2norm"):
        text = (SECOND / "source.mlir").read_text().replace(f"@{function}", "@f")
        arguments = inputs_for(text)
        assert_within_tolerance(text, arguments, [program[function](*arguments)])


def test_stored_ir_of_a_late_stage_lowers(command):
    status, output, _ = command(norm_opt, SAMPLES / "vector.mlir", "--norm-to-gpu", "--norm-to-rocdl")
    assert status == 0 and "llvm.func @f_kernel" in output


def test_a_stored_tuning_file_applies():
    function = norm_mlir.compile(SOURCE, "gfx942", simulate=True, tuning=SAMPLES / "tuning.yaml")["f"]
    with norm_mlir.record_launches() as launches:
        function(*inputs_for(SOURCE))
    assert [launch.block for launch in launches] == [128]


def manifest_of(command, samples):
    flags = "--target=gfx942", "--emit=manifest", "-o", "-", "--tuning", samples / "tuning.yaml"
    return json.loads(command(norm_compile, samples / "source.mlirbc", *flags)[1])


def test_a_stored_tuning_file_applies_to_tile_kernels(command):
    linear, attention, *_ = manifest_of(command, SECOND)["kernels"]
    entries = yaml.safe_load((SECOND / "tuning.yaml").read_text())["kernels"]
    pins = {entry["kernel"].split("=")[0]: entry["tuning"] for entry in entries}
    assert pins["linear"].items() <= linear["schedule"].items()
    assert pins["attention"].items() <= attention["schedule"].items()


@pytest.mark.parametrize("samples", [SAMPLES, SECOND], ids=["0.1", "0.2"])
def test_the_manifest_keeps_every_stored_key_and_argument(command, samples):
    today, stored = manifest_of(command, samples), json.loads((samples / "manifest.json").read_text())
    for kernel, stored_kernel in zip(today.pop("kernels"), stored.pop("kernels"), strict=True):
        assert stored_kernel.items() <= kernel.items()
    assert stored.items() <= today.items()


@pytest.mark.parametrize(
    ("samples", "variant", "shape"),
    [(SAMPLES, "rmsnorm", "4x64"), (SECOND, "attention_kernel", "2x1x64x64")],
    ids=["0.1", "0.2"],
)
def test_a_stored_benchmark_is_reported(command, samples, variant, shape):
    status, output, _ = command(norm_bench, "--from-json", samples / "bench.json")
    assert status == 0 and variant in output and shape in output
