"""Kernels that start while the previous one runs, on sm_90 and later."""

import json
import re

import numpy as np
import pytest
from attention_cases import paged, program, qkv
from harness import backward, gpu_target, one_op, variant
from linear_cases import case

import norm_mlir
from norm_mlir.dialect.context import parse
from norm_mlir.lowering.backends.nvidia.cache_hints import TILE_HINT
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.pins import Entry, Tuning
from norm_mlir.passes.targets import find_target

OFF = Tuning.of([Entry((("dependent_launch", False),))])
ON_HOPPER = pytest.mark.skipif(
    not find_target(gpu_target() or "cpu").dependent_launch, reason="needs sm_90 or later"
)


def products(text, target, tuning=""):
    return build(parse(text), ScheduleOptions(target, tuning=tuning), "asm", keep=["manifest"]).products


def before_the_wait(text):
    """Returns each kernel's accesses to memory before its wait, and its signal if that comes first too."""
    kernels = [
        code.split("griddepcontrol.wait") for code in products(text, "sm_90")["asm"].split(".entry")[1:]
    ]
    assert all(
        "ld.global" in after and "launch_dependents" in before + after for before, after, *_ in kernels
    )
    return [re.findall(r"launch_dependents|(?:ld|st|prefetch)\.global\S*", code[0]) for code in kernels]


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
    assert before_the_wait(text) == [
        ["launch_dependents", *[f"ld.global.{TILE_HINT}.v4.b32"] * 16] * is_stable
    ]


def test_a_product_with_one_weight_that_is_not_stable_holds_the_next_kernel_back():
    text = re.sub(
        r'"norm.linear"\([^)]*\)', r"\g<0> {stable_weight}", case("gate_up", 1, 2048, 32)[0], count=1
    )
    assert before_the_wait(text) == [[]]


def test_a_joint_kernel_starts_the_next_one_at_once():
    text = """
    !x = tensor<?x64xbf16>
    func.func @f(%a: !x, %b: !x) -> (!x, !x) attributes {norm.one_launch} {
      %x = "norm.rmsnorm"(%a) {eps = 1.0e-6 : f32} : (!x) -> !x
      %y = "norm.rmsnorm"(%b) {eps = 1.0e-6 : f32} : (!x) -> !x
      return %x, %y : !x, !x
    }"""
    assert before_the_wait(text) == [["launch_dependents"]]


@pytest.mark.parametrize("is_paged", [False, True])
def test_attention_prefetches_a_dense_cache_and_its_merge_starts_the_next_kernel_at_once(is_paged):
    arrays = qkv(keys=2048, size=128) | {"mask": np.ones((1, 1, 1, 2048), bool)}
    text = program(paged(arrays, 16, np.random.default_rng(0)) if is_paged else arrays, static=True)
    assert before_the_wait(text) == [["prefetch.global.L2"] * 2 * (not is_paged), ["launch_dependents"]]
    assert "prefetch" not in products(text, "sm_89")["asm"]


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
@ON_HOPPER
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


@pytest.mark.gpu
@ON_HOPPER
def test_a_stable_weight_may_be_written_just_before_the_product_in_front():
    import torch

    types = ["1x65536xbf16", "16x65536xbf16"], ["1x16xbf16"]

    def chain(tuning):
        write, first, second = (
            norm_mlir.compile(text, tuning=tuning)["f"]
            for text in (
                variant("rmsnorm", 65536),
                one_op("linear", *types),
                one_op("linear", *types, "stable_weight"),
            )
        )
        generator = torch.Generator("cuda").manual_seed(0)
        x, other, weight, *sources = torch.randn(9, 16, 65536, device="cuda", generator=generator).bfloat16()
        y = torch.zeros(len(sources), 2, 1, 16, device="cuda", dtype=torch.bfloat16)

        def steps():
            for source, (unused, out) in zip(sources, y):
                write(source, x[1], out=weight)
                first(x[:1], other, out=unused)
                second(x[:1], weight, out=out)

        steps()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            steps()
        graph.replay()
        return y

    expected = chain(OFF)
    assert expected.isfinite().all() and all(torch.equal(chain(None), expected) for _ in range(20))
