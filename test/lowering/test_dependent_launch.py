"""Kernels that start while the previous one runs, on sm_90 and later."""

import json
import re

import pytest
from harness import backward, gpu_target, variant
from linear_cases import case

import norm_mlir
from norm_mlir.dialect.context import parse
from norm_mlir.lowering.backends.nvidia.cache_hints import TILE_HINT
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.pins import Entry, Tuning
from norm_mlir.passes.targets import find_target

OFF = Tuning.of([Entry((("dependent_launch", False),))])


def products(text, target, tuning=""):
    return build(parse(text), ScheduleOptions(target, tuning=tuning), "asm", keep=["manifest"]).products


@pytest.mark.parametrize(
    "text", [variant("rmsnorm_add_sq"), variant("rmsnorm", 64), backward("layernorm", "?x512xf16", "512xf16")]
)
def test_each_kernel_waits_before_it_touches_memory_or_lets_the_next_start(text):
    built = products(text, "sm_90")
    kernels = json.loads(built["manifest"])["kernels"]
    for kernel, code in zip(kernels, built["asm"].split(".entry")[1:], strict=True):
        steps = re.findall(r"griddepcontrol\.\w+|(?:ld|st)\.global", code)
        assert steps[:2] == ["griddepcontrol.wait", "griddepcontrol.launch_dependents"] and steps[2:]
        assert kernel["attributes"] == ["programmatic_dependent_launch"]


@pytest.mark.parametrize("is_stable", [False, True])
def test_only_a_stable_weight_is_loaded_before_the_wait(is_stable):
    text, _ = case("gate_up", 1, 2048, 32)
    if is_stable:
        text = re.sub(r'"norm.linear"\([^)]*\)', r"\g<0> {stable_weight}", text)
    before, after = products(text, "sm_90")["asm"].split("griddepcontrol.wait")
    assert re.findall(r"(?:ld|st)\.global\S*", before) == [f"ld.global.{TILE_HINT}.v4.b32"] * 16 * is_stable
    assert "launch_dependents" not in before and "ld.global" in after


@pytest.mark.parametrize(("target", "tuning"), [("sm_89", ""), ("sm_90", OFF)])
def test_an_older_chip_or_a_tuning_file_gets_a_plain_launch(target, tuning):
    built = products(variant("rmsnorm"), target, tuning)
    assert "griddepcontrol" not in built["asm"] and "attributes" not in built["manifest"]


def test_inserted_ptx_must_keep_the_wait(tmp_path, monkeypatch):
    monkeypatch.setenv("_NORM_INSERTION_LEDGER", str(tmp_path / "ledger"))
    with monkeypatch.context() as patch:
        patch.setenv("NORM_DUMP_DIR", str(tmp_path / "dump"))
        products(variant("rmsnorm", 64), "sm_90")
    (file,) = tmp_path.glob("dump/*/*.ptx")
    file.write_text(file.read_text().replace("griddepcontrol.wait;", ""))
    monkeypatch.setenv("NORM_OVERRIDE_DIR", str(tmp_path / "dump"))
    with pytest.raises(norm_mlir.NormError, match=r"lacks the griddepcontrol\.wait"):
        products(variant("rmsnorm", 64), "sm_90")


@pytest.mark.gpu
@pytest.mark.skipif(not find_target(gpu_target() or "cpu").dependent_launch, reason="needs sm_90 or later")
def test_a_chain_in_which_each_kernel_writes_the_next_ones_x_and_weight():
    import torch

    def chain(tuning):
        function = norm_mlir.compile(variant("rmsnorm", 4096, "f32"), tuning=tuning)["f"]
        x = torch.randn(2, 600, 4096, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
        function(x[0], x[0, -1], out=x[1])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for step in range(6):
                function(x[step % 2], x[step % 2, -1], out=x[1 - step % 2])
        graph.replay()
        return x

    expected = chain(OFF)
    assert expected.isfinite().all() and all(torch.equal(chain(None), expected) for _ in range(20))
