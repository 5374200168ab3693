"""Gradients of `rms_norm`, `layer_norm` and the modules, against PyTorch's autograd in float64."""

import functools
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_harness import (
    GPU,
    assert_gradients_match,
    gradients,
    in_float64,
    kernels_run,
    on_each_device,
    passes_in,
    randn,
)
from torch_oracle import rms

from norm_mlir import NormError, record_launches
from norm_mlir.torch import LayerNorm, RMSNorm, layer_norm, quantize, rms_norm

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
ROLES = ("x", "residual", "weight", "bias", "x_bias", "gate")
ROWS, ROW, EPS = (3, 5, 40), (40,), 1e-3

with_each_norm = pytest.mark.parametrize("norm", [rms_norm, layer_norm], ids=["rms", "layer"])


def trained(*shape, **options):
    return randn(*shape, **options).requires_grad_()


def rounded(value, dtype):
    """A gradient passes through a rounding unchanged."""
    return value if dtype is None else value + (value.to(dtype) - value).detach()


def exact(norm, options, stored, x, residual, weight, bias, x_bias, gate):
    total = x = x + (0 if x_bias is None else x_bias) + (0 if residual is None else residual)
    if residual is not None and options.get("round_sum", True):
        x = rounded(total, stored)
    if options.get("gate_first"):
        x, gate = x * F.silu(gate), None
    y = rms(x - x.mean(-1, keepdim=True) if norm is layer_norm else x, EPS)
    y = rounded(y, options.get("round_before_weight"))
    y = y * (1 if weight is None else weight + options.get("weight_offset", 0)) + (
        0 if bias is None else bias
    )
    y = F.silu(y) if options.get("activation") else y
    y = y if gate is None else y * F.silu(gate)
    return y if residual is None else (y, total)


def called(norm, options, *tensors):
    return norm(**dict(zip(ROLES, tensors)), eps=EPS, **options)


def check(norm, options, compiled=lambda function: function, **given):
    """Gives the backward kernels that ran."""
    tensors = [given.get(role) for role in ROLES]
    stored = options.get("residual_dtype", torch.result_type(given["x"], given.get("residual", given["x"])))
    ours = compiled(functools.partial(called, norm, options))
    with kernels_run() as kernels:
        found = gradients(ours, tensors)
    assert_gradients_match(
        found, gradients(functools.partial(exact, norm, options, stored), in_float64(tensors))
    )
    with torch.no_grad():
        inferred = called(norm, options, *tensors)
    assert_close(ours(*tensors), inferred, **EQUAL)
    forward, backward = passes_in(kernels)
    # What PyTorch differentiates is computed twice: for autograd, and in one kernel for its bits.
    is_composed = bool({"x_bias", "gate", "activation"} & {*given, *options})
    is_composed |= (
        len({(t.dtype, t.shape) if t is not None else None for t in tensors[2:4]}) > 1 and "bias" in given
    )
    assert (len(forward), len(backward)) == (1 + is_composed, 1)
    return kernels[len(forward) :]


EQUAL = {"rtol": 0, "atol": 0}
AFFINE = {"x": (ROWS, F32), "weight": (ROW, F32), "bias": (ROW, F32)}
NARROW = {role: (shape, BF16) for role, (shape, _) in AFFINE.items()}
ADDED = {**NARROW, "residual": (ROWS, BF16)}
CASES = {
    "bare": ({"x": (ROWS, F32)}, {}),
    "affine": (AFFINE, {}),
    "one row": ({**AFFINE, "x": (ROW, F32)}, {}),
    "f16 with f32 parameters": ({**AFFINE, "x": (ROWS, F16)}, {"dtype": F32}),
    "llama": ({"x": (ROWS, BF16), "weight": (ROW, F32)}, {"round_before_weight": BF16}),
    "gemma": (NARROW, {"weight_offset": 1.0}),
    "a bias alone": ({"x": (ROWS, F32), "bias": (ROW, BF16)}, {}),
    "unlike parameters": ({**AFFINE, "weight": ((5, 40), F16)}, {}),
    "for each head": ({**AFFINE, "weight": ((5, 40), F32), "bias": ((5, 40), F32)}, {}),
    "for each sample": ({"x": (ROWS, F32), "weight": ((3, 1, 40), F32)}, {}),
    "for each row": ({"x": (ROWS, F32), "weight": (ROWS, F32)}, {}),
    "residual": (ADDED, {}),
    "f32 residual": ({**ADDED, "residual": (ROWS, F32)}, {}),
    "f32 sum": (ADDED, {"residual_dtype": F32}),
    "unrounded sum": (ADDED, {"round_sum": False}),
    "statistics": (ADDED, {"return_stats": True}),
    "x_bias": ({**ADDED, "x_bias": (ROW, BF16)}, {}),
    "activation": (NARROW, {"activation": "silu"}),
    "gate": ({**ADDED, "gate": (ROWS, BF16)}, {"activation": "silu"}),
    "gate first": ({**AFFINE, "gate": (ROWS, F32), "residual": (ROWS, F32)}, {"gate_first": True}),
}


def tensors_of(case, device="cpu"):
    return {
        role: trained(*shape, dtype=dtype, device=device) for role, (shape, dtype) in CASES[case][0].items()
    }


def each_case():
    """The quick tests give each case to one norm, in turn."""
    for (number, case), (turn, norm) in itertools.product(
        enumerate(CASES), enumerate((rms_norm, layer_norm))
    ):
        marks = pytest.mark.slow if (number + turn) % 2 else ()
        yield pytest.param(case, norm, marks=marks, id=f"{case}-{norm.__name__}")


@on_each_device
@pytest.mark.parametrize(("case", "norm"), list(each_case()))
def test_each_option(case, norm, device):
    check(norm, CASES[case][1], **tensors_of(case, device))


@on_each_device
@pytest.mark.parametrize("needed", ["x", "residual", "weight", "bias", "x residual"])
def test_frozen_tensors_cost_nothing(needed, device):
    tensors = {
        role: t.requires_grad_(role in needed.split()) for role, t in tensors_of("residual", device).items()
    }
    launches = check(layer_norm, {}, **tensors)
    assert len(launches) == (2 if needed in ("weight", "bias") else 1)


@on_each_device
def test_strided_tensors(device):
    packed, weight = trained(4, 3, 96, device=device), trained(32, device=device)
    incoming = randn(3, 4, 64, device=device).transpose(0, 1)
    for dy in (incoming[..., :32], incoming[..., ::2], incoming[:1, :, :32].expand(4, 3, 32)):
        wide = in_float64([packed, weight])
        expected = torch.autograd.grad(rms(wide[0][..., 32:64]) * wide[1], wide, dy)
        found = torch.autograd.grad(rms_norm(packed[..., 32:64], weight, 1e-6), (packed, weight), dy)
        assert_gradients_match(found, expected)


@on_each_device
def test_a_stride_0_gradient(device):
    x = torch.tensor([[1.0, 2, 3, 4]], device=device, requires_grad=True)
    rms_norm(x, torch.ones(4, device=device), 1e-6).sum().backward()
    assert x.grad[0].tolist() == pytest.approx([0.2434, 0.1217, 0, -0.1217], abs=1e-4)


@on_each_device
def test_the_stored_sums_gradient(device):
    x = torch.tensor([[1.0, 2, 3, 4]], device=device, requires_grad=True)
    residual = torch.zeros_like(x, requires_grad=True)
    y, total = rms_norm(x, torch.ones(4, device=device), 1e-6, residual=residual)
    with kernels_run() as kernels:
        (y.sum() + total.sum()).backward()
    assert kernels == ["rmsnorm_backward_add"]
    for gradient in (x.grad, residual.grad):
        assert gradient[0].tolist() == pytest.approx([1.2434, 1.1217, 1, 0.8783], abs=1e-4)
    assert x.grad.data_ptr() != residual.grad.data_ptr()


@on_each_device
@pytest.mark.parametrize("width", [128, 5120])
def test_dweight_counts_every_row(width, device):
    row, weight = (
        torch.arange(width, device=device) % 4 + 1.0,
        torch.ones(width, device=device).requires_grad_(),
    )
    rms_norm(row.repeat(300, 1), weight, 1e-6).sum().backward()
    assert_gradients_match([weight.grad], [300 * rms(row)])


def test_a_result_that_is_not_used():
    x, residual, weight = trained(*ROWS), trained(*ROWS), trained(*ROW)
    for used, launched in ((0, ["rmsnorm_backward"]), (1, [])):
        with kernels_run() as kernels:
            found = gradients(lambda x, r: rms_norm(x, weight, 1e-6, residual=r)[used], [x, residual])  # noqa: B023
        expected = gradients(lambda x, r: (rms(x + r) * weight, x + r)[used], in_float64([x, residual]))  # noqa: B023
        assert_gradients_match(found, expected)
        assert passes_in(kernels)[1] == launched


@on_each_device
def test_an_empty_batch(device):
    x, weight, bias = trained(0, 7, 40, device=device), trained(40, device=device), trained(40, device=device)
    dx, *sums = gradients(layer_norm, [x, weight, bias])
    assert dx.shape == x.shape
    assert_close(sums, [torch.zeros_like(weight)] * 2)


@on_each_device
def test_two_runs_give_the_same_bits(device):
    tensors = [trained(3000, 40, device=device), trained(40, device=device), trained(40, device=device)]
    assert_close(gradients(layer_norm, tensors), gradients(layer_norm, tensors), **EQUAL)


@on_each_device
def test_a_repeated_step_describes_no_kernel(device, monkeypatch):
    def step():
        tensors = [trained(*shape, device=device) for shape in (ROWS, ROW)]
        expected = gradients(lambda x, weight: rms(x, EPS) * weight, in_float64(tensors))
        assert_gradients_match(gradients(functools.partial(rms_norm, eps=EPS), tensors), expected)

    step()
    monkeypatch.setattr("norm_mlir.torch._api.autograd.types_of", None)
    monkeypatch.setattr("norm_mlir.torch._api.autograd.request", None)
    for _ in range(2):
        step()


def test_only_the_sum_the_weight_and_the_statistics_are_saved():
    saved, tensors = [], tensors_of("residual")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), lambda _: None):
        _, total, mean, rstd = layer_norm(**tensors, return_stats=True)
    assert saved == [each.data_ptr() for each in (total, tensors["weight"], mean, rstd)]
    assert not (mean.requires_grad or rstd.requires_grad)


@on_each_device
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_under_autocast(use_reentrant, device):
    model = torch.nn.Sequential(torch.nn.Linear(40, 40), LayerNorm(40), torch.nn.Linear(40, 8)).to(device)
    x, found = trained(*ROWS, device=device), []
    for run in (model, functools.partial(checkpoint, model, use_reentrant=use_reentrant)):
        model.zero_grad()
        with kernels_run() as kernels:
            with torch.autocast(device, BF16):
                y = run(x)
            y.square().sum().backward()
        found.append([parameter.grad for parameter in model.parameters()])
    assert passes_in(kernels) == (["layernorm"] * 2, ["layernorm_backward"])
    assert_close(*found, **EQUAL)


@pytest.mark.parametrize(("ours", "theirs"), [(RMSNorm, torch.nn.RMSNorm), (LayerNorm, torch.nn.LayerNorm)])
def test_modules(ours, theirs):
    module, original, x = ours((5, 8), eps=EPS), theirs((5, 8), eps=EPS).double(), trained(3, 5, 8)
    found = gradients(lambda x, *_: module(x), [x, *module.parameters()])
    assert_gradients_match(
        found, gradients(lambda x, *_: original(x), [*in_float64([x]), *original.parameters()])
    )


@on_each_device
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_functions_train_inside_compiled_code(backend, device):
    compiled = functools.partial(torch.compile, backend=backend, fullgraph=True, dynamic=True)
    check(layer_norm, {}, compiled, **tensors_of("residual", device))


def test_an_exported_module_trains():
    torch.export.save(torch.export.export(module := RMSNorm(40), (randn(*ROWS),)), file := io.BytesIO())
    file.seek(0)
    loaded, x = torch.export.load(file).module(), trained(*ROWS)
    with kernels_run() as kernels:
        found = gradients(lambda x, _: loaded(x), [x, loaded.weight])
    assert passes_in(kernels) == (["rmsnorm"], ["rmsnorm_backward"])
    assert_close(found, gradients(lambda x, _: module(x), [x, module.weight]))


def test_opcheck():
    tensors = [trained(*shape) for shape in (ROWS, ROWS, ROW, ROW)]
    options = ("layernorm", EPS, None, True, 0.0, None, None)
    assert set(torch.library.opcheck(torch.ops.norm_mlir.norm, (*tensors, *options)).values()) == {"SUCCESS"}


def test_meta_tensors():
    x, weight = (torch.empty(shape, device="meta", requires_grad=True) for shape in (ROWS, ROW))
    rms_norm(x, weight).sum().backward()
    assert (x.grad.shape, weight.grad.shape, weight.grad.is_meta) == (ROWS, ROW, True)


@on_each_device
@with_each_norm
@pytest.mark.parametrize("length", [1000, pytest.param(8192, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", ["gate", "activation", "gate first", "x_bias", "unlike parameters", "gemma"])
def test_the_bits_do_not_depend_on_the_gradient_mode(case, length, norm, device):
    given, options = CASES[case]
    tensors = {
        role: trained(*shape[:-1], length, dtype=dtype, device=device)
        for role, (shape, dtype) in given.items()
    }
    found = norm(**tensors, **options, dtype=F32)
    with torch.no_grad():
        assert_close(found, norm(**tensors, **options, dtype=F32), **EQUAL)


@on_each_device
def test_unlike_parameters_train_with_the_kernel_of_inference(device):
    x, residual = (trained(8, 4096, dtype=BF16, device=device) for _ in range(2))
    weight, bias = trained(4096, dtype=BF16, device=device), trained(4096, device=device)
    results = []
    for trains in (True, False):
        with torch.set_grad_enabled(trains), record_launches() as launches:
            results.append(layer_norm(x, weight, bias, residual=residual))
        assert {weight.data_ptr(), results[-1][0].data_ptr()} <= set(launches[-1].arguments)
    assert_close(*results, **EQUAL)


def test_a_gated_result_may_be_written_in_place():
    x, gate = trained(*ROWS), trained(*ROWS)
    found = gradients(lambda x, gate: rms_norm(x, gate=gate).mul_(2), [x, gate])
    assert_close(found, gradients(lambda x, gate: rms_norm(x, gate=gate) * 2, [x, gate]))


def with_tangent(x):
    with forward_ad.dual_level():
        return rms_norm(forward_ad.make_dual(x.detach(), x.detach()), x[0, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: rms_norm(x, quant=torch.int8),
            "x needs a gradient, which a quantised result cannot carry",
        ),
        (lambda x: quantize(x, torch.int8), "x needs a gradient"),
        (
            lambda x: rms_norm(x.detach(), x[0], out=x.detach()),
            "weight needs a gradient, which a tensor in out",
        ),
        (lambda x: torch.autograd.grad(rms_norm(x).sum(), x, create_graph=True), "no second derivative"),
        (with_tangent, "has a tangent"),
        (lambda x: rms_norm(x, x[0, 0, :8]), "weight must have x's row length"),
        (lambda x: rms_norm(x, bias=3), "bias must be a torch tensor, but is int"),
        (lambda x: rms_norm(x, gate=x[0]), "gate must have x's shape"),
        (lambda x: rms_norm(x, return_stats="yes"), "return_stats must be False or True"),
        (lambda x: rms_norm(x.double()), "x's dtype must be"),
    ],
)
def test_what_has_no_gradient_raises(call, message):
    with pytest.raises(NormError, match=message):
        call(trained(*ROWS))


class TestOnGPU:
    pytestmark = GPU

    @with_each_norm
    @pytest.mark.parametrize("shape", [(4099, 4096), (515, 769), (33, 40000)], ids=str)
    def test_large_tensors(self, norm, shape):
        shapes = {"x": shape, "residual": shape, "weight": shape[1:], "bias": shape[1:]}
        check(norm, {}, **{role: trained(*each, device="cuda") for role, each in shapes.items()})

    def test_both_passes_in_a_cuda_graph(self):
        x, module = trained(64, 40, device="cuda"), LayerNorm(40, device="cuda")
        expected = LayerNorm(40, device="cuda")
        graphed = torch.cuda.make_graphed_callables(module, (trained(64, 40, device="cuda"),))
        found = gradients(lambda x, *_: graphed(x), [x, *module.parameters()])
        assert_close(found, gradients(lambda x, *_: expected(x), [x, *expected.parameters()]))
