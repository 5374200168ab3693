"""GroupNorm and InstanceNorm from PyTorch: the two functions, both backends, and importing."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_harness import (
    error,
    kernels_run,
    on_each_device,
    randn,
    with_each_backend,
    with_each_backend_slowly,
)

import norm_mlir
from norm_mlir import NormError
from norm_mlir.torch import LeftToPyTorchWarning, group_norm, import_model, instance_norm

ONE, TWO = ["groupnorm"], ["groupnorm_kernel_moments", "groupnorm_kernel_apply"]
SHORT, LONG = (2, 12, 5, 7), (2, 12, 64, 72)
"""With 3 groups, the first takes one launch and the second two."""
ACTIVATIONS = {
    None: lambda y: y,
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def image(shape, dtype=torch.float32, device="cpu"):
    """x, whose channels differ in mean and spread, and a weight and a bias."""
    by_channel = (shape[1], *[1] * len(shape[2:]))
    tensors = (
        randn(*shape) * (1 + torch.rand(by_channel)) + randn(*by_channel),
        randn(shape[1]),
        randn(shape[1]),
    )
    return [tensor.to(device, dtype) for tensor in tensors]


def exactly(function, *tensors):
    return function(*(tensor if tensor is None else tensor.double() for tensor in tensors))


def assert_close(found, expected, dtype=torch.float32):
    assert (found.shape, found.dtype) == (expected.shape, dtype)
    assert error(found, expected) < (1e-6 if dtype is torch.float32 else torch.finfo(dtype).eps)


def distinct(names):
    """On the CPU, each thread's share of a kernel is a launch."""
    return list(dict.fromkeys(names))


@on_each_device
@pytest.mark.parametrize(
    ("shape", "groups", "dtype", "activation", "kernels"),
    [
        (SHORT, 3, torch.float32, None, ONE),
        (LONG, 3, torch.bfloat16, "silu", TWO),
        ((1, 2, 131, 127), 1, torch.float16, "relu", TWO),
        ((3, 8), 2, torch.float32, "gelu", ONE),
        ((1, 4, 2, 3, 8), 4, torch.float32, "gelu_tanh", ONE),
    ],
)
def test_group_norm(shape, groups, dtype, activation, kernels, device):
    tensors = image(shape, dtype, device)
    expected = exactly(lambda x, w, b: ACTIVATIONS[activation](F.group_norm(x, groups, w, b, 0.1)), *tensors)
    for _ in range(2):  # The second call is a replay.
        with kernels_run() as names:
            found = group_norm(tensors[0], groups, *tensors[1:], 0.1, activation=activation)
        assert distinct(names) == kernels
        assert_close(found, expected, dtype)


@pytest.mark.parametrize("given", ["", "w", "b", "wb"])
def test_either_parameter_may_be_missing_or_of_another_type(given):
    x, w, b = image(SHORT)
    w, b = w.bfloat16() if "w" in given else None, b.half() if "b" in given else None
    plain = exactly(lambda x: F.group_norm(x, 3), x)
    expected = plain * (1 if w is None else w[:, None, None]) + (0 if b is None else b[:, None, None])
    assert_close(group_norm(x, 3, w, b), expected)


def test_instance_norm():
    x, w, b = image((2, 3, 20000))
    with kernels_run() as names:
        found = instance_norm(x, weight=w, bias=b, activation="relu")
    assert distinct(names) == TWO
    assert_close(found, exactly(lambda x, w, b: F.instance_norm(x, weight=w, bias=b).relu(), x, w, b))


@pytest.mark.parametrize("shape", [SHORT, LONG])
def test_out_and_other_layouts(shape):
    x, w, b = image(shape)
    expected, turned = group_norm(x, 3, w, b), x.contiguous(memory_format=torch.channels_last)
    assert torch.equal(group_norm(turned, 3, w, b), expected)
    assert group_norm(turned, 3, w, b, out=turned) is turned and torch.equal(turned, expected)
    with norm_mlir.record_launches() as launches:
        assert group_norm(x, 3, w, b, out=x) is x and torch.equal(x, expected)
    assert launches[-1].arguments.count(launches[-1].arguments[0]) == 2  # It wrote in place, with no copy.


@pytest.mark.parametrize("shape", [(0, 6, 5), (2, 6, 0)])
def test_an_empty_input(shape):
    assert group_norm(randn(*shape), 3).shape == shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: group_norm(x, 5), "num_groups must divide input's 12 channels, but is 5"),
        (lambda x: group_norm(x, 0), "num_groups must be a whole number of at least 1"),
        (lambda x: group_norm(x[0, 0, 0], 1), "input must start with a batch and channels"),
        (lambda x: group_norm(x.double(), 3), "input's dtype must be"),
        (lambda x: group_norm(x, 3, randn(4)), r"weight must have shape \(12,\) to match input"),
        (lambda x: group_norm(x, 3, None, 1.0), "bias must be a torch tensor"),
        (lambda x: group_norm(x, 3, eps=-1), "eps must be a number from 0"),
        (lambda x: group_norm(x, 3, activation="mish"), "activation must be .* but is 'mish'"),
        (lambda x: group_norm(x, 3, out=x[:1]), "out must have shape"),
        (lambda x: group_norm(x, 3, out=x.half()), "out's dtype must be torch.float32"),
        (lambda x: group_norm(x.requires_grad_(), 3), "input needs a gradient"),
        (lambda x: instance_norm(x, randn(12), randn(12)), "running_mean must be None"),
        (lambda x: instance_norm(x, use_input_stats=False), "use_input_stats must be True"),
        (lambda x: instance_norm(x[:, :, 0, 0]), "input must have a spatial axis"),
    ],
)
def test_bad_arguments(call, message):
    with torch.enable_grad(), pytest.raises(NormError, match=message):
        call(randn(*SHORT))


def test_the_function_compiles_with_a_dynamic_batch_and_maps():
    x, w, b = image(LONG)
    function = torch.compile(
        lambda x: group_norm(x, 3, w, b), backend="aot_eager", fullgraph=True, dynamic=True
    )
    expected = group_norm(x, 3, w, b)
    assert torch.equal(function(x), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(function(torch.cat([x, x]))[2:], expected)
    assert torch.equal(torch.vmap(lambda x: group_norm(x, 3, w, b))(x[:, None])[:, 0], expected)


def written_out(x, w, b):
    """As PyTorch decomposes it for a GPU."""
    rows = x.float().reshape(len(x), 3, 4, -1)
    variance, mean = torch.var_mean(rows, (2, 3), correction=0, keepdim=True)
    y = ((rows - mean) * torch.rsqrt(variance + 1e-5)).view(x.shape)
    return (y * w[None, :, None, None] + b[None, :, None, None]).to(x.dtype)


def modulated(x, w, b, embedding):
    """As in a diffusion model's residual block."""
    scale, shift = embedding[:, :, None, None].chunk(2, 1)
    return F.silu(F.group_norm(x + shift, 3, w, b) * (1 + scale) + shift)


SPELLINGS = {
    "silu": lambda x, w, b, _: F.silu(F.group_norm(x, 3, w, b)),
    "plain": lambda x, w, b, _: F.gelu(F.group_norm(x, 3)),
    "weight_alone": lambda x, w, b, _: F.group_norm(x, 3, w).relu(),
    "bias_alone": lambda x, w, b, _: F.group_norm(x, 3, None, b),
    "native": lambda x, w, b, _: torch.native_group_norm(x, w, b, len(x), 12, x[0, 0].numel(), 3, 1e-5)[0],
    "instance": lambda x, w, b, _: F.instance_norm(x, weight=w, bias=b).relu(),
    "plain_instance": lambda x, w, b, _: F.silu(F.instance_norm(x.flatten(2))),
    "written_out": lambda x, w, b, _: F.silu(written_out(x, w, b)),
    "modulated": modulated,
}


def compiled(function, backend, *tensors, **options):
    """The result, the kernels that ran, the ATen ops that computed beside them, and the warnings."""
    torch._dynamo.reset()
    function = torch.compile(function, backend=backend, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*tensors)
    with norm_mlir.record_launches() as launches:
        found = function(*tensors)
    reasons = [str(each.message) for each in caught if each.category is LeftToPyTorchWarning]
    return found, distinct(launch.kernel.removesuffix("_kernel") for launch in launches), reasons


@with_each_backend
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_one_kernel_with_its_neighbours(name, backend, capsys):
    is_long = list(SPELLINGS).index(name) % 2 == (backend == "norm") and "instance" not in name
    tensors = *image(LONG if is_long else SHORT), randn(2, 24)
    if name != "native":
        for tensor in (tensors[0], tensors[-1]):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    found, kernels, reasons = compiled(SPELLINGS[name], backend, *tensors, options={"norm.explain": True})
    assert (kernels, reasons) == (TWO if is_long else ONE, [])
    assert_close(found, exactly(SPELLINGS[name], *tensors))
    last = {"silu": "div", "gelu": "erf"} if backend == "norm" else {}
    fused = capsys.readouterr().err.partition("groupnorm: ")[2].split("\n")[0].split(", ")
    for activation in {"silu", "gelu", "relu"} & {*SPELLINGS[name].__code__.co_names}:
        assert last.get(activation, activation) in fused


@pytest.mark.parametrize("shape", [SHORT, LONG])
def test_a_sample_has_the_same_bits_in_any_batch(shape):
    x, w, b = image(shape, torch.bfloat16)
    embedding = randn(2, 24, dtype=torch.bfloat16)
    both, *_ = compiled(modulated, "norm_eager", x, w, b, embedding)
    one, kernels, _ = compiled(modulated, "norm_eager", x[1:], w, b, embedding[1:])
    assert kernels and torch.equal(one, both[1:])
    assert error(both, modulated(x, w, b, embedding)) < 2e-3


def with_random_parameters(module):
    for parameter in module.parameters():
        parameter.normal_()
    return module


MODULES = {
    "group": (lambda: nn.GroupNorm(3, 12), LONG),
    "group_of_columns": (lambda: nn.GroupNorm(3, 12), (5, 12)),
    "instance_1d": (lambda: nn.InstanceNorm1d(12, affine=True), (1, 12, 33)),
    "instance_2d_unbatched": (lambda: nn.InstanceNorm2d(12), (12, 5, 7)),
    "instance_3d": (lambda: nn.InstanceNorm3d(12, affine=True), (2, 12, 3, 4, 5)),
}


@with_each_backend_slowly
@pytest.mark.parametrize("name", MODULES)
def test_modules_under_autocast(name, backend):
    make, shape = MODULES[name]
    model, x = nn.Sequential(with_random_parameters(make()), nn.SiLU()), randn(*shape, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        (found, kernels, reasons), expected = compiled(model, backend, x), model(x)
    assert kernels and not reasons
    assert_close(found, expected, expected.dtype)


@pytest.mark.parametrize("name", ["group", "instance_3d"])
def test_importing_with_a_dynamic_batch(name):
    make, shape = MODULES[name]
    model, x = nn.Sequential(with_random_parameters(make()), nn.SiLU()), randn(*shape)
    module = import_model(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert "norm.groupnorm" in str(module) and "torch.aten" not in str(module).replace("torch.aten.size", "")
    (kernel,) = norm_mlir.compile(module, "cpu").values()
    rows, channels, _ = (type_.shape for type_ in norm_mlir.runtime.function.graph_of(kernel).arguments)
    found = kernel(x.view(-1, *rows[1:]), *(each.view(channels) for each in model.parameters()))
    assert rows[0] is None
    assert_close(found.view(shape), model.double()(x.double()))


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


LEFT = {
    "channels_last": (lambda x: F.group_norm(x, 3, x[0, :, 0, 0]), channels_last, "is channels-last"),
    "transposed": (lambda x: F.group_norm(x[0].mT, 1), None, "is channels-last"),
    "instance_channels_last": (F.instance_norm, channels_last, "is channels-last"),
    "gradient": (lambda x: F.group_norm(x, 3), torch.Tensor.requires_grad_, "have no backward kernel"),
    "dynamic_image": (
        lambda x: F.group_norm(x, 3),
        lambda x: torch._dynamo.mark_dynamic(x, 2) or x,
        "dynamic",
    ),
    "f64": (lambda x: F.group_norm(x, 3), torch.Tensor.double, "f64"),
    "statistics": (lambda x: torch.native_group_norm(x, None, None, 2, 12, 35, 3, 0.1)[:2], None, "use"),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), None, "span the batch|reduces axes"),
}


@with_each_backend_slowly
@pytest.mark.parametrize("name", LEFT)
def test_what_is_left_gets_its_reason(name, backend):
    function, prepare, reason = LEFT[name]
    x = (prepare or torch.clone)(randn(*SHORT))
    with torch.enable_grad():
        found, kernels, reasons = compiled(function, backend, x)
    assert kernels == [] and len(reasons) == 1 and re.search(reason, reasons[0]), reasons
    torch.testing.assert_close(found, function(x))


def test_running_statistics_are_still_kept():
    ours, theirs = (nn.InstanceNorm2d(12, track_running_stats=True) for _ in range(2))
    _, kernels, (reason,) = compiled(ours, "norm_eager", x := randn(*SHORT))
    assert kernels == [] and "it keeps running statistics" in reason
    theirs(x), theirs(x)
    torch.testing.assert_close(ours.running_var, theirs.running_var)


def test_one_that_is_written_out_still_trains_as_a_layer_norm():
    x, w, b = image(SHORT)
    with torch.enable_grad():
        _, kernels, reasons = compiled(written_out, "norm_eager", x.requires_grad_(), w, b)
    assert (kernels, reasons) == (["layernorm"], [])
