"""Under the backends, each fusion written in plain PyTorch is one launch and nothing else."""

import pytest
import torch
from fusions import FUSIONS, Fusion, agreement, llama
from torch._inductor.utils import run_and_get_code
from torch_harness import kernels_run, on_each_device

import norm_mlir

ARITHMETIC = {"add", "mul", "div", "silu", "cat", "copy_", "clone", "_to_copy", "neg", "full", "amax"}


def for_each_fusion(quick):
    cases = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in FUSIONS]
    return pytest.mark.parametrize("name", cases)


@on_each_device
@for_each_fusion(quick=["gate_before", "adaln", "norm_add_norm", "f32_residual", "rope_after_transpose"])
def test_one_launch_with_the_rest_eager(name, device):
    function, kernel = FUSIONS[name]
    inputs = [tensor.to(device) for tensor in FUSIONS[name].inputs()]
    compiled = torch.compile(function, backend="norm_eager", fullgraph=True)
    compiled(*inputs)
    with kernels_run() as kernels, torch.autograd.profiler.profile() as profile:
        found = compiled(*inputs)
    assert kernels == [kernel]
    assert not ARITHMETIC & {event.name.removeprefix("aten::") for event in profile.function_events}
    assert agreement(found, function(*inputs)) >= 0.99


@on_each_device
@for_each_fusion(quick=["swiglu_of_halves"])
def test_one_launch_with_inductor(name, device):
    function, kernel = FUSIONS[name]
    inputs = [tensor.to(device) for tensor in FUSIONS[name].inputs()]
    with kernels_run() as kernels:
        found, (code,) = run_and_get_code(torch.compile(function, backend="norm", fullgraph=True), *inputs)
    assert kernels == [kernel]
    assert "cpp_fused" not in code and "@triton.jit" not in code
    if name in ("f32_residual", "gelu") and torch.__version__ < "2.12":
        pytest.xfail("this Inductor deletes a rounding that is widened again, before any custom pass")
    assert agreement(found, function(*inputs)) >= 0.99


def test_halves_are_read_where_they_are():
    fusion = FUSIONS["swiglu_of_halves"]
    (packed,) = fusion.inputs()
    with norm_mlir.record_launches() as launches:
        torch.compile(fusion.function, backend="norm_eager")(packed)
    assert {half.data_ptr() for half in packed.chunk(2, -1)} <= set(launches[0].arguments)


@pytest.mark.parametrize("name", ["adaln", "swiglu_of_halves", "rope_interleaved", "rope_after_transpose"])
def test_dynamic_batch_and_sequence(name):
    function, kernel = FUSIONS[name]
    inputs = FUSIONS[name].inputs()
    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, list(range(min(tensor.ndim - 1, 2))))
    with kernels_run() as kernels:
        found = torch.compile(function, backend="norm_eager", fullgraph=True)(*inputs)
    assert kernels == [kernel]
    assert agreement(found, function(*inputs)) >= 0.99


def test_a_dependence_through_an_op_that_the_matcher_cannot_see():
    def block(x, r, w, matrix):
        y = llama(x + r, w)
        return llama(y + y @ matrix, w)

    inputs = Fusion(block, "").inputs()
    with kernels_run() as kernels:
        found = torch.compile(block, backend="norm_eager")(*inputs)
    assert kernels == ["add_rmsnorm", "add_rmsnorm"]
    assert agreement(found, block(*inputs)) >= 0.98


def test_an_operand_with_an_effect_is_not_moved():
    def noisy(x, w):
        total = x + x.flip(0)
        first = total.cos() * torch.rand_like(x)
        return llama(total, w) * torch.rand_like(x), first

    inputs = Fusion(noisy, "").inputs()
    compiled = torch.compile(noisy, backend="norm_eager")
    compiled(*inputs)
    torch.manual_seed(1)
    with kernels_run() as kernels:
        found = compiled(*inputs)
    torch.manual_seed(1)
    assert kernels == ["add_rmsnorm"]
    assert agreement(found, noisy(*inputs)) >= 0.99
