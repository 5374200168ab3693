"""The functions, the modules and the backends under `torch.func`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch_harness import gradients, kernels_run, on_each_device, randn, spelt_out, with_each_backend_slowly

from norm_mlir import NormError
from norm_mlir.torch import LeftToPyTorchWarning, Quant, RMSNorm, layer_norm, qk_norm_rope, rms_norm

close = functools.partial(assert_close, rtol=1e-4, atol=1e-4)


def looped(function, *inputs):
    results = [function(*sample) for sample in zip(*inputs)]
    return tuple(map(torch.stack, zip(*results))) if isinstance(results[0], tuple) else torch.stack(results)


@on_each_device
@pytest.mark.parametrize("shape", [(3, 64), (3, 5, 64), (0, 64)], ids=str)
def test_a_mapped_module_is_one_launch(shape, device):
    module, x = RMSNorm(64, device=device), randn(*shape, device=device)
    with torch.no_grad(), kernels_run() as kernels:
        assert_close(torch.vmap(module)(x), F.rms_norm(x, (64,)))
    assert kernels == ["rmsnorm"] * bool(len(x))


@on_each_device
@pytest.mark.parametrize(
    "options",
    [
        {"return_stats": True, "activation": "silu"},
        {"quant": Quant(torch.int8, group_size=32, scale_layout="column_major")},
        {"quant": Quant(torch.float4_e2m1fn_x2, mx=True, scale_layout="shuffled")},
    ],
    ids=["statistics", "groups", "shuffled"],
)
def test_each_operand_may_be_mapped_on_any_axis(options, device):
    def norm(x, weight):
        return layer_norm(x, weight, shared[0], residual=shared, **options)

    x, weight, shared = (randn(*shape, 64, device=device) for shape in ((5, 3), (3,), (5,)))
    found = torch.vmap(norm, (1, 0))(x, weight)
    for ours, expected in zip(found, looped(norm, x.transpose(0, 1), weight), strict=True):
        assert torch.equal(ours.contiguous().view(torch.uint8), expected.view(torch.uint8))


def test_a_table_a_static_scale_and_out_are_mapped():
    x, weight, table, positions = randn(3, 2, 4, 16), randn(16), randn(9, 16), torch.randint(9, (3, 2))

    def turned(x, positions):
        return qk_norm_rope(x, 2, weight, weight, table, positions, 1e-6)

    def quantized(x, scale):
        return rms_norm(x, quant=torch.int8, scale=scale)

    assert torch.equal(torch.vmap(turned)(x, positions), turned(x, positions))
    scales = torch.tensor([0.1, 0.2, 0.3])
    assert torch.equal(torch.vmap(quantized)(x, scales), looped(quantized, x, scales))
    expected = rms_norm(x)
    with pytest.raises(NormError, match=r"out\[0\] must be mapped"):
        torch.vmap(lambda row: rms_norm(row, out=expected[0]))(x)
    torch.vmap(torch.vmap(lambda row: rms_norm(row, out=row)))(x)
    assert torch.equal(x, expected)


def ours(x, weight):
    y, total = layer_norm(x, weight, weight.flip(0), residual=x.sin())
    return rms_norm(y, weight, 1e-6, gate=total)


def theirs(x, weight):
    total = x + x.sin()
    return F.rms_norm(F.layer_norm(total, (16,), weight, weight.flip(0)), (16,), weight, 1e-6) * F.silu(total)


def mapped(function):
    return torch.vmap(function, (0, None))


def grad_of(function):
    return func.grad(lambda *inputs: function(*inputs).sin().sum(), (0, 1))


TRANSFORMS = {
    "grad": lambda f, x, w: grad_of(f)(x, w),
    "vjp": lambda f, x, w: func.vjp(f, x, w)[1](x),
    "jacrev": lambda f, x, w: func.jacrev(f, (0, 1))(x, w),
    "per sample": lambda f, x, w: torch.vmap(grad_of(f), (0, None))(x, w),
    "per row": lambda f, x, w: torch.vmap(grad_of(f), (0, None))(x[0], w),
    "grad of vmap": lambda f, x, w: grad_of(torch.vmap(f, (0, None)))(x, w),
    "autograd of vmap": lambda f, x, w: gradients(torch.vmap(f, (0, None)), [x.requires_grad_(), w]),
}


@on_each_device
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_gradients_under_a_transform(transform, device):
    inputs = randn(3, 2, 16, device=device), randn(16, device=device)
    with kernels_run() as kernels:
        close(TRANSFORMS[transform](ours, *inputs), TRANSFORMS[transform](theirs, *inputs))
    assert any("backward" in name for name in kernels)


def test_functionalize():
    x, weight = randn(3, 16), randn(16)
    close(func.functionalize(ours)(x, weight), theirs(x, weight))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (func.jacfwd, "has a tangent"),
        (func.hessian, "has a tangent"),
        (lambda f: func.jacrev(func.jacrev(f)), "no second derivative"),
    ],
)
def test_what_the_kernels_cannot_differentiate_raises(transform, message):
    with pytest.raises(NormError, match=message):
        transform(rms_norm)(randn(16))


@pytest.mark.filterwarnings("ignore::norm_mlir.torch.LeftToPyTorchWarning")
@with_each_backend_slowly
@pytest.mark.parametrize("function", [ours, theirs])
@pytest.mark.parametrize(
    ("transform", "trained"),
    [(mapped, None), (mapped, 0), (mapped, 1), (grad_of, None)],
    ids=["vmap", "vmap trains x", "vmap trains the weight", "grad"],
)
def test_a_transform_inside_a_compiled_function(transform, trained, function, backend):
    inputs = randn(3, 2, 16).requires_grad_(trained == 0), randn(16).requires_grad_(trained == 1)
    compiled = torch.compile(transform(function), backend=backend)
    close(compiled(*inputs), transform(theirs)(*inputs))
    if trained is not None:
        close(gradients(compiled, inputs), gradients(transform(theirs), inputs))


def test_a_mapped_quantiser_compiles():
    x, function = randn(3, 2, 16), torch.vmap(lambda x: rms_norm(x, quant=torch.int8))
    assert_close(torch.compile(function, backend="norm_eager", fullgraph=True)(x), function(x))


def test_a_compiled_graph_with_tangents_keeps_pytorchs_norms():
    def tangent(x, weight):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(spelt_out(forward_ad.make_dual(x, x.cos()), weight)).tangent

    inputs = randn(3, 16), randn(16).requires_grad_()
    with pytest.warns(LeftToPyTorchWarning, match="forward-mode"):
        close(torch.compile(tangent, backend="norm_eager")(*inputs), tangent(*inputs))
