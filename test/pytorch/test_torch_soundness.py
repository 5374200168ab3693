"""Programs that are nearly a norm or a quantiser, and scalars: compiled results are eager PyTorch's."""

import inspect
import math
import warnings

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch_harness import GPU, kernels_run, on_each_device, randn

import norm_mlir
from norm_mlir.torch import LeftToPyTorchWarning, import_model

N, EPS, FP8 = 32, 1e-6, torch.float8_e4m3fn


def for_each(cases, with_inductor):
    """Inductor compiles C++ for each case, so only those `with_inductor` use it in the quick run."""
    return pytest.mark.parametrize(
        ("name", "backend"),
        [
            pytest.param(name, backend, marks=() if is_quick else pytest.mark.slow)
            for name in cases
            for backend, is_quick in (("norm_eager", True), ("norm", name in with_inductor))
        ],
    )


def compiled(function, backend, *inputs, **options):
    """Returns the results, the names of the kernels that ran, and the reasons for what was left."""
    with warnings.catch_warnings(record=True) as caught, norm_mlir.record_launches() as launches:
        warnings.simplefilter("always", LeftToPyTorchWarning)
        with torch._inductor.config.patch(fx_graph_cache=False):  # A cached graph is not matched again.
            found = torch.compile(function, backend=backend, fullgraph=True, **options)(*inputs)
    reasons = [str(each.message) for each in caught if each.category is LeftToPyTorchWarning]
    return found, [launch.kernel.removesuffix("_kernel") for launch in launches], reasons


def assert_close(found, expected):
    found, expected = (each if isinstance(each, tuple) else (each,) for each in (found, expected))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=1e-4, atol=1e-5, equal_nan=True)


def mean(x, axes=-1):
    return x.mean(axes, keepdim=True)


def amax(x):
    return x.abs().amax(-1, keepdim=True)


def rms(x):
    return F.rms_norm(x, (N,))


def int8(scaled):
    return scaled.round().clamp(-128, 127).to(torch.int8)


SCALARS = {
    "sum": lambda x, r, s: r + (x + 0.2217),
    "difference": lambda x, r, s: r + (0.2217 - x),
    "alpha": lambda x, r, s: torch.add(r, x, alpha=0.2217),
    "product": lambda x, r, s: r + x * 0.2217,
    "quotient": lambda x, r, s: r + x / 0.3,
    "addcmul": lambda x, r, s: torch.addcmul(r, x, x, value=0.2217),
    "times_tensor": lambda x, r, s: r + x * s,
    "tensor_times": lambda x, r, s: r + s * x,
    "over_tensor": lambda x, r, s: r + x / s,
    "tensor_over": lambda x, r, s: r + s / x,
    "plus_tensor": lambda x, r, s: r + (x + s),
}


@pytest.mark.parametrize(
    ("device", "scalar_device"),
    [("cpu", "cpu"), pytest.param("cuda", "cpu", marks=GPU), pytest.param("cuda", "cuda", marks=GPU)],
)
@for_each(SCALARS, with_inductor=["sum", "alpha", "times_tensor"])
def test_a_scalar_is_rounded_where_eager_rounds_it(name, backend, device, scalar_device):
    def function(x, r, s):
        total = SCALARS[name](x, r, s)
        return rms(total), total

    x, r = (randn(128, N, dtype=torch.bfloat16, device=device) for _ in range(2))
    s = torch.tensor(0.2217, device=scalar_device)
    (_, total), kernels, reasons = compiled(function, backend, x, r, s)
    assert (len(kernels), reasons) == (1, [])
    assert torch.equal(total, function(x, r, s)[1])


@on_each_device
@pytest.mark.parametrize("backend", ["norm_eager", "norm"])
def test_a_host_scalar_beyond_f16(backend, device):
    x, s = randn(4, N, dtype=torch.float16, device=device) / 100, torch.tensor(1e5)
    with kernels_run() as kernels:
        found = torch.compile(lambda x, s: rms(x * s), backend=backend)(x, s)
    assert kernels == ["rmsnorm"]
    torch.testing.assert_close(found, rms(x * s))


def centred_by(centre):
    return lambda x: (x - centre(x)) * torch.rsqrt(mean((x - centre(x)) ** 2) + EPS)


def unless_greater(x):
    floor = torch.full_like(scale := amax(x) / 127, 1e-3)
    scale = torch.where(scale > floor, scale, floor)
    return int8(x.nan_to_num() / scale), scale


NO_NORMS = {
    "relu_of_the_mean": centred_by(lambda x: mean(x).relu()),
    "mean_clamped_below_zero": centred_by(lambda x: mean(x).clamp(min=-0.5)),
    "square_of_the_root_of_the_mean": centred_by(lambda x: mean(x).sqrt().square()),
    "mean_bounded_by_nan": centred_by(lambda x: mean(x).clamp(max=math.nan)),
    "mean_that_loses_its_bits": centred_by(lambda x: mean(x) + 1e7 - 1e7),
    "one_factor_without_its_sign": lambda x: x * torch.rsqrt(mean(x.abs() * x) + EPS),
    "one_pass_variance_of_scaled_terms": lambda x: (
        (x - mean(x)) * torch.rsqrt(mean(x * x * 2) - mean(x) ** 2 + EPS) * 2**0.5
    ),
    "terms_over_infinity": lambda x: x * torch.rsqrt(mean(x * x / math.inf) + 1),
    "sum_of_integers": lambda x: x * torch.rsqrt((x * x).sum(-1, True, dtype=torch.int32).float() / N + 1),
    "choice_that_drops_nan": unless_greater,
}


@for_each(NO_NORMS, with_inductor=["relu_of_the_mean"])
def test_no_op_is_dropped_on_an_assumption(name, backend):
    x = randn(4, N) - 1
    x[0, 0] = math.nan if name == "choice_that_drops_nan" else 0
    found, kernels, _ = compiled(NO_NORMS[name], backend, x)
    assert kernels == []
    if (name, backend) != ("mean_that_loses_its_bits", "norm"):  # Inductor's own result may differ there.
        assert_close(found, NO_NORMS[name](x))


@pytest.mark.parametrize(
    ("statistic", "is_raised"),
    [
        (lambda x: mean(x * x).sqrt().square(), False),
        (lambda x: mean(x * x).square().sqrt(), False),
        (lambda x: torch.linalg.vector_norm(x, 2, -1, True).square() / N, True),
    ],
    ids=["square_of_root", "root_of_square", "square_of_norm"],
)
def test_a_gradient_is_nan_where_autograds_is(statistic, is_raised):
    def function(x):
        return x * torch.rsqrt(statistic(x) + 1e-3)

    x = randn(4, N).index_fill(0, torch.tensor(0), 0).requires_grad_()
    found, kernels, reasons = compiled(function, "norm_eager", x)
    assert (len(kernels), len(reasons)) == (is_raised, not is_raised)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, function(x))))


WIDE = {
    "squares": lambda x: x * torch.rsqrt(mean(x.double() ** 2) + EPS).float(),
    "mean": lambda x: x * torch.rsqrt((x * x).mean(-1, True, dtype=torch.float64) + EPS).float(),
    "norm": lambda x: x / (torch.linalg.vector_norm(x, 2, -1, True, dtype=torch.float64) / N**0.5).float(),
    "variance": lambda x: (x - mean(x)) * (x.double().var(-1, False, True) + EPS).rsqrt().float(),
    "centre": lambda x: rms((x.double() - mean(x.double())).float()),
    "scale": lambda x: int8(x / (amax(x.double()) / 127).float()),
}


@for_each(WIDE, with_inductor=["squares"])
def test_statistics_in_f64_are_a_near_miss(name, backend):
    x = randn(4, N) * 1e25
    found, kernels, (reason,) = compiled(WIDE[name], backend, x)
    assert kernels == [] and "in f64" in reason
    assert_close(found, WIDE[name](x))


def quantised(x, others, guard=lambda largest: largest / 127):
    scale = guard(amax(x))
    return int8(x / scale), scale, *others(x, scale)


TWO_RESULTS = {
    "scale_and_its_copy": lambda x: quantised(x, lambda x, scale: [scale.clone()]),
    "scale_and_its_view": lambda x: quantised(x, lambda x, scale: [scale.squeeze(-1)]),
    "scale_twice": lambda x: ((x / ((a := amax(x)) / 127)).round().to(torch.int8), a / 127, a / 127),
    "scale_and_a_guarded_one": lambda x: quantised(x, lambda x, s: [torch.where(s == 0, 1.0, s)]),
    "scale_and_a_floored_one": lambda x: quantised(x, lambda x, scale: [scale.clamp(min=1e-8)]),
    "norm_and_its_copy": lambda x: ((y := rms(x)), y.clone()),
    "product_twice": lambda x: ((y := rms(x)) * x, y * x),
    "norm_twice": lambda x: (rms(x), rms(x)),
}


@on_each_device
@for_each(TWO_RESULTS, with_inductor=["scale_and_its_copy", "scale_and_a_guarded_one"])
def test_two_results_stay_two(name, backend, device):
    def sharing(tensors):
        return [[a.data_ptr() == b.data_ptr() for a in tensors] for b in tensors]

    x = randn(4, N, device=device)
    x[0] = 0
    (found, kernels, _), expected = compiled(TWO_RESULTS[name], backend, x), TWO_RESULTS[name](x)
    assert kernels and sharing(found) == sharing(expected)
    assert_close(found[-2:], expected[-2:])


GUARDS = {
    "none": lambda largest: largest / 448,
    "equal": lambda largest: torch.where(largest == 0, 2.0, largest / 448),
    "greater": lambda largest: torch.where(largest > 0, largest / 448, 1.0),
    "floor": lambda largest: largest.clamp(min=1e-4) / 448,
}


@on_each_device
@for_each(GUARDS, with_inductor=[])
def test_a_guard_holds_on_special_rows(name, backend, device):
    def function(x):
        scale = GUARDS[name](amax(x))
        return (x / scale).clamp(-448, 448).to(FP8), scale

    x = randn(4, N, device=device) * 300
    x[0], x[1, 5], x[2, 5] = 0, math.nan, math.inf
    found, kernels, _ = compiled(function, backend, x)
    assert kernels == ["quant"]
    assert_close(found, function(x))


DYNAMIC_MEANS = {
    "sum": lambda x: x * torch.rsqrt((x * x).sum(-1, keepdim=True) / x.size(-1) + EPS),
    "terms": lambda x: x * torch.rsqrt((x * x / x.size(-1)).sum(-1).unsqueeze(-1) + EPS),
    "centred": lambda x: (
        (c := x - x.sum(-1, True) / x.size(-1)) / ((c * c).sum(-1, True) / x.size(-1) + EPS).sqrt()
    ),
}


@pytest.mark.parametrize("trains", [False, True])
@for_each(DYNAMIC_MEANS, with_inductor=["sum"])
def test_a_sum_over_a_dynamic_row_length_is_a_mean(name, backend, trains):
    function = torch.compile(DYNAMIC_MEANS[name], backend=backend, dynamic=True)
    # The op that trains is compiled for one row length.
    for stance, shape in (("default", (4, N)), ("default" if trains else "fail_on_recompile", (3, 40))):
        x = randn(*shape).requires_grad_(trains)
        with kernels_run() as kernels, torch.compiler.set_stance(stance):
            found = function(x)
        assert kernels == ["layernorm" if name == "centred" else "rmsnorm"]
        assert_close(found, DYNAMIC_MEANS[name](x))


def test_a_sum_over_another_dynamic_size_is_no_mean():
    def function(x):
        return x * torch.rsqrt((x * x).sum(-1, keepdim=True) / x.size(0) + EPS)

    found, kernels, (reason,) = compiled(function, "norm_eager", x := randn(4, N), dynamic=True)
    assert kernels == [] and "its divisor is not a constant" in reason
    assert_close(found, function(x))


def channels_first(image):
    centre = mean(image, 1)
    return (image - centre) / torch.sqrt(mean((image - centre).pow(2), 1) + EPS)


LEFT = {
    "channels_first": (channels_first, "reduces axis 1 of a rank-4 tensor, not the last"),
    "l2_by_columns": (lambda x: F.normalize(x, dim=0), "reduces axis 0"),
    "l2_with_ceiling": (lambda x: x / x.norm(2, -1, keepdim=True).clamp(max=2), "clamps its statistic"),
    "l1": (lambda x: x / x.norm(1, -1, keepdim=True), "neither the mean square"),
    "unknown_step": (lambda x: x / mean(x * x).sqrt().tanh(), "passes through torch.aten.tanh"),
    "huge_epsilon": (lambda x: x * torch.rsqrt(mean(x * x) + 1e39), "epsilon, 1e+39, is not a finite f32"),
    "two_tensors": (lambda x: x * torch.rsqrt(mean((x + 1) ** 2)), "are two tensors"),
    "used_elsewhere": (lambda x: (x * (r := mean(x * x).rsqrt()), r.cos()), "elsewhere in the model"),
    "signed_ends": (lambda x: int8(x / (x.amax(-1, True) - x.amin(-1, True))), "its scale from a minimum"),
    "zero_point": (lambda x: int8(x / 0.1 + 3), "adds a zero point"),
    "per_tensor": (lambda x: int8(x / (x.abs().max() / 127)), "one scale serves several axes"),
    "unsigned": (lambda x: (x.abs() / (amax(x) / 255)).round().to(torch.uint8), "codes are uint8"),
    "static_in_bf16": (lambda x: (x.bfloat16() / 0.3).clamp(-448, 448).to(FP8), "scaled values to bf16"),
}


@for_each(LEFT, with_inductor=["channels_first", "signed_ends"])
def test_what_is_left_gets_its_reason(name, backend):
    function, reason = LEFT[name]
    x = randn(2, 4, 3, 5) if "image" in inspect.signature(function).parameters else randn(4, N)
    _, kernels, reasons = compiled(function, backend, x)
    assert (kernels, [reason in each for each in reasons]) == ([], [True]), reasons


def test_a_use_of_a_raised_norms_statistics_is_no_near_miss():
    def restored(x):
        y, centre, rstd = torch.native_layer_norm(x, (N,), None, None, EPS)
        return y * rstd + centre

    x = randn(4, N)
    found, kernels, reasons = compiled(restored, "norm_eager", x)
    assert (kernels, reasons) == (["layernorm"], [])
    assert_close(found, restored(x))


def test_what_is_left_in_training_gets_its_reason():
    function, reason = LEFT["channels_first"]
    _, kernels, reasons = compiled(function, "norm_eager", randn(2, 4, 3, 5).requires_grad_())
    assert (kernels, [reason in each for each in reasons]) == ([], [True]), reasons


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.exp() / x.exp().sum(-1, True),
        lambda x: (x * 255).round().clamp(0, 255).to(torch.uint8),
        lambda x: F.batch_norm(x, x[0], x[1].abs()),
        lambda x: x * mean(x * x),
        lambda x: (x * x.sigmoid()).to(FP8),
        lambda x: F.rms_norm(x, (N,), x[0]).clamp(-448, 448).to(FP8),
    ],
    ids=["softmax", "image", "frozen_batch_norm", "growth", "cast_of_a_product", "cast_of_a_norm"],
)
def test_what_is_no_norm_gets_no_word(function):
    assert compiled(function, "norm_eager", randn(4, N))[2] == []


@pytest.mark.parametrize(("device", "number"), [("cuda", "2.217"), ("cpu", "2.216")])
def test_a_number_in_first_place_is_a_scalar_on_the_host(device, number):
    """Inductor writes `0.2217 - x` so. A GPU keeps the number in f32, and the CPU rounds it to bf16."""

    class Difference(torch.nn.Module):
        def forward(self, x):
            return rms(torch.ops.aten.sub.Tensor(0.2217, x))

    with FakeTensorMode():
        program = torch.export.export(Difference(), (torch.empty(4, N, dtype=torch.bfloat16, device=device),))
    assert f"arith.constant {number}" in str(import_model(program))
