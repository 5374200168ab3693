"""Quantisers with their own formula for the scales become one kernel that gives eager PyTorch's bits."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_within_tolerance
from quantizers import FP8, QUANTIZERS, amax, assert_same_bits, awkward_rows, fp8, in_groups
from raised_ir import Function

import norm_mlir
from norm_mlir.dialect.context import session
from norm_mlir.dialect.rewriting import walk
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.kernels import is_kernel
from norm_mlir.torch import LeftToPyTorchWarning, import_model
from norm_mlir.torch._execution.arrays import ELEMENT_OF
from norm_mlir.torch._import import devices

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
pytestmark = pytest.mark.filterwarnings("error::norm_mlir.torch.LeftToPyTorchWarning")


def each_quantizer(*quick):
    cases = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in QUANTIZERS]
    return pytest.mark.parametrize("name", cases)


def run(function, *inputs, backend="norm_eager", **options):
    """Returns the compiled function's results, and the name of each kernel that it launched."""
    torch._dynamo.reset()
    with norm_mlir.record_launches() as launches:
        results = torch.compile(function, backend=backend, fullgraph=True, **options)(*inputs)
    return results, [launch.kernel.removesuffix("_kernel") for launch in launches]


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", QUANTIZERS)
def test_the_bits_are_those_of_eager(name, dtype, device):
    x = awkward_rows(dtype).to(device)
    found, kernels = run(QUANTIZERS[name], x)
    assert len(kernels) == 1 and "quant" in kernels[0]
    assert_same_bits(found, QUANTIZERS[name](x), x)


@on_each_device
@pytest.mark.parametrize("backend", ["norm_eager", pytest.param("norm", marks=pytest.mark.slow)])
@each_quantizer("int8_groups", "fp8_groups")
def test_it_shares_the_kernel_of_the_norm(name, backend, device):
    def layer(x, residual, weight):
        return QUANTIZERS[name](F.rms_norm(x + residual, (256,), weight, 1e-6))

    inputs = [
        torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in ((3, 5, 256), (3, 5, 256), 256)
    ]
    for tensor in inputs[:2]:
        torch._dynamo.mark_dynamic(tensor, [0, 1])
    found, (kernel,) = run(layer, *inputs, backend=backend)
    assert re.fullmatch("add_rmsnorm_(amax_)+quant_static", kernel)
    for ours, theirs in zip(found, layer(*inputs), strict=True):
        assert (ours.float() == theirs.float()).float().mean() > 0.97


@each_quantizer("int8_with_zero_point", "fp8_groups", "mx_rounded_up")
def test_the_imported_kernel_on_each_machine(machine, name):
    x = awkward_rows(torch.bfloat16)
    module = import_model(Function(QUANTIZERS[name]), (x,))
    Fuse().run(module.operation)
    with session():
        (kernel,) = filter(is_kernel, walk(module.operation, "func.func"))
        text = re.sub(r"(private )?@\w+", "@f", str(kernel), count=1).replace("attributes {norm.kernel}", "")
    array = x.float().numpy().astype(ELEMENT_OF[x.dtype].dtype)
    results = machine.run(text, array)
    *scales, codes = (torch.from_numpy(each.astype("float32")) for each in sorted(results, key=np.size))
    expected = QUANTIZERS[name](x)
    assert_same_bits([codes.to(expected[0].dtype)], expected[:1], x)
    assert len(scales) == len(expected) - 1
    assert_within_tolerance(text, [array[:-3]], [each[:-3] for each in results])


def test_a_bound_in_a_tensor():
    def bounded(y, bound):
        scale = (torch.minimum(amax(in_groups(y)).float(), bound) / 448).clamp(min=1e-6)
        return fp8(in_groups(y) / scale), scale

    x, bound = awkward_rows(torch.bfloat16), torch.tensor([1.5])
    found, kernels = run(bounded, x, bound)
    assert kernels == ["amax_quant_static"]
    assert_same_bits(found, bounded(x, bound), x)


def test_a_zero_point_in_the_shape_of_the_scale_keeps_no_reduction_alive():
    def with_zeros(y):
        scale = amax(y) / 127
        return (y / scale.float()).round().to(torch.int8), torch.zeros_like(scale)

    x = awkward_rows(torch.bfloat16)
    compiled = torch.compile(with_zeros, backend="norm_eager")
    compiled(x)
    with torch.autograd.profiler.profile() as profile:
        compiled(x)
    assert "aten::amax" not in {event.name for event in profile.function_events}


@pytest.mark.parametrize(("dtype", "tie"), [(FP8, 464), (torch.float8_e4m3fnuz, 248)])
def test_a_cast_that_does_not_saturate_shows_its_nan(dtype, tie, monkeypatch):
    def unclamped(y):
        return (y / amax(y).clamp(max=1).sqrt()).to(dtype)

    monkeypatch.setattr(devices, "_casts_saturate", lambda: False)
    found, kernels = run(unclamped, torch.tensor([[tie - 1.0, tie, tie + 1, -torch.inf]]))
    assert kernels == ["amax_quant_static"]
    assert found.float().isnan().tolist() == [[False, dtype is not FP8, True, True]]


def wrong_axis(y):
    return fp8(y / (y.abs().amax(-1) / 448))


def two_tensors(y):
    return fp8(y / (torch.maximum(amax(y * 2), amax(y)) / 448))


def shared_values(y):
    scaled = y / (amax(y) / 448)
    return fp8(scaled), scaled


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (wrong_axis, "broadcast along another axis"),
        (two_tensors, "two tensors"),
        (shared_values, "another user"),
        (lambda y: (y / (amax(y) / 57344)).to(torch.float8_e5m2), "may overflow; clamp to -57344 and 57344"),
        (lambda y: fp8(y / (amax(y) / 448).trunc()), "trunc"),
        (lambda y: fp8(y / (amax(y).double() / 448).sqrt().float()), "in f64"),
        (
            lambda y: fp8(y / torch.where(amax(y) < amax(y).int(), 1.0, amax(y))),
            "compares values of two types",
        ),
    ],
)
def test_what_is_left_gets_its_reason(function, reason):
    with pytest.warns(LeftToPyTorchWarning, match=reason):
        _, kernels = run(function, torch.randn(32, 32, dtype=torch.bfloat16))
    assert not any("quant" in kernel for kernel in kernels)
