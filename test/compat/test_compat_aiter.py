"""AITER's functions that take buffers, against each implementation's convention in plain PyTorch."""

import inspect
from typing import NamedTuple

import pytest
import torch
from compat_harness import BF16, FP8, launched
from pytorch.torch_harness import (
    assert_gradients_match,
    gradients,
    in_float64,
    kernels_run,
    on_each_device,
    passes_in,
)
from torch_oracle import FP4, assert_matches, codes_of, mx_quantized, quantized, rms

from norm_mlir import NormError
from norm_mlir.compat import aiter
from norm_mlir.compat.aiter.ops.triton.normalization import norm as triton_norm
from norm_mlir.compat.aiter.ops.triton.normalization import rmsnorm as triton_rms

F32, I8, FNUZ = torch.float32, torch.int8, torch.float8_e4m3fnuz


class Convention(NamedTuple):
    rounds_sum: bool = False
    rounds_before_weight: bool = False
    truncate: bool = True
    amax_min: float = 0.0
    zero_scale: float = 0.0


HIP, OPUS, CK = Convention(amax_min=1e-10), Convention(truncate=False), Convention()
SENSITIVE, TRITON = Convention(True, True, truncate=False), Convention(rounds_sum=True, zero_scale=1.0)

_ADD, _MODEL = "input residual_in residual_out", "use_model_sensitive_rmsnorm=0"
_GROUPS, _AFFINE = "group_size=0 shuffle_scale=False", "weight bias epsilon=1e-05 x_bias=None"
FUNCTIONS = {
    "rms_norm": (HIP, f"input weight epsilon {_MODEL}"),
    "rmsnorm2d_fwd": (HIP, f"input weight epsilon {_MODEL}"),
    "rms_norm_cu": (OPUS, "out input weight epsilon"),
    "fused_add_rms_norm_cu": (OPUS, "input residual_in weight epsilon"),
    "rmsnorm2d_fwd_with_add": (HIP, f"out {_ADD} weight epsilon gemma_norm=False {_MODEL}"),
    "rmsnorm2d_fwd_with_smoothquant": (OPUS, f"out input xscale yscale weight epsilon {_MODEL}"),
    "rmsnorm2d_fwd_with_add_smoothquant": (
        OPUS, f"out {_ADD} xscale yscale weight epsilon out_before_quant=None {_MODEL}"),
    "rmsnorm2d_fwd_with_dynamicquant": (HIP, f"out input yscale weight epsilon {_MODEL} {_GROUPS}"),
    "rmsnorm2d_fwd_with_add_dynamicquant": (HIP, f"out {_ADD} yscale weight epsilon {_MODEL} {_GROUPS}"),
    "rmsnorm": (HIP, "out input weight epsilon gemma_norm=False"),
    "add_rmsnorm": (HIP, f"out {_ADD} weight epsilon gemma_norm=False"),
    "rmsnorm_quant": (HIP, f"out input scale weight epsilon {_GROUPS} gemma_norm=False"),
    "add_rmsnorm_quant": (HIP, f"out {_ADD} scale weight epsilon {_GROUPS} gemma_norm=False"),
    "layer_norm": (CK, "input weight=None bias=None epsilon=1e-05 x_bias=None"),
    "layernorm2d_fwd": (CK, f"input {_AFFINE}"),
    "layernorm2d_fwd_with_add": (CK, f"out {_ADD} weight bias epsilon x_bias=None"),
    "layernorm2d_fwd_with_smoothquant": (CK, "out input xscale yscale weight bias epsilon x_bias=None"),
    "layernorm2d_fwd_with_add_smoothquant": (CK, f"out {_ADD} xscale yscale weight bias epsilon x_bias=None"),
    "triton.rms_norm": (TRITON, "input weight epsilon"),
    "triton.rmsnorm_forward_inference": (TRITON, "x weight eps"),
    "triton.rmsnorm2d_fwd_with_add": (TRITON, f"out {_ADD} weight epsilon"),
    "triton.rmsnorm2d_fwd_with_smoothquant": (TRITON, "out input xscale yscale weight epsilon"),
    "triton.rmsnorm2d_fwd_with_dynamicquant": (
        TRITON, "out input yscale weight epsilon scale_ub=None clamp_out=False dump_rms_norm=False"),
    "triton.rmsnorm2d_fwd_with_add_smoothquant": (TRITON, f"out {_ADD} xscale yscale weight epsilon"),
    "triton.rmsnorm2d_fwd_with_add_dynamicquant": (TRITON, f"out {_ADD} yscale weight epsilon"),
    "triton.layer_norm": (TRITON, "input weight bias eps=1e-05 x_bias=None"),
    "triton.layernorm2d_fwd_with_add": (TRITON, f"out {_ADD} weight bias epsilon x_bias=None"),
    "triton.layernorm2d_fwd_with_dynamicquant": (TRITON, f"out input yscale {_AFFINE}"),
    "triton.layernorm2d_fwd_with_smoothquant": (TRITON, f"out input xscale yscale {_AFFINE}"),
    "triton.layernorm2d_fwd_with_add_dynamicquant": (TRITON, f"out {_ADD} yscale {_AFFINE}"),
    "triton.layernorm2d_fwd_with_add_smoothquant": (TRITON, f"out {_ADD} xscale yscale {_AFFINE}"),
}  # fmt: skip
AUTOGRAD = [
    "triton.rms_norm",
    "triton.rmsnorm2d_fwd_with_add",
    "triton.layer_norm",
    "triton.layernorm2d_fwd_with_add",
]
SYNONYMS = {"x": "input", "eps": "epsilon", "scale": "yscale"}


def function_of(name):
    module = (triton_norm if "layer" in name else triton_rms) if "." in name else aiter
    return getattr(module, name.removeprefix("triton."))


def parameters_of(name):
    return [word.split("=")[0] for word in FUNCTIONS[name][1].split()]


def taking(parameter):
    return [name for name in FUNCTIONS if parameter in parameters_of(name)]


def arguments_for(name, device="cpu", dtype=BF16, codes=I8, shape=(16, 128), **given):
    """Random ones. x is a slice of wider rows, and its first row normalises to zeros."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    length = shape[-1]
    x, residual = randn(*shape[:-1], 2 * length)[..., :length], randn(*shape)
    x[0], residual[0] = 0, 0
    pool = {
        "out": torch.empty(shape, dtype=codes if "quant" in name else dtype, device=device),
        "input": x, "residual_in": residual, "residual_out": randn(*shape),
        "weight": randn(length), "bias": randn(length), "epsilon": 1e-3,
        "xscale": randn(length, dtype=F32), "yscale": randn(*shape[:-1], 1, dtype=F32),
    } | given  # fmt: skip
    roles = {parameter: SYNONYMS.get(parameter, parameter) for parameter in parameters_of(name)}
    return {role: pool[role] for role in roles.values() if role in pool}


def call(name, arguments):
    names = {SYNONYMS.get(parameter, parameter): parameter for parameter in parameters_of(name)}
    return launched(function_of(name), **{names[role]: value for role, value in arguments.items()})


def unquantized(arguments, convention):
    """What the quantiser sees, or the result before its rounding; and the sum."""
    x, dtype = arguments["input"].cpu().double(), arguments["input"].dtype

    def value(role):
        return arguments[role].detach().cpu().double() if role in arguments else 0.0

    total = x + value("x_bias") + value("residual_in")
    seen = total.to(dtype).double() if convention.rounds_sum and "residual_in" in arguments else total
    y = rms(seen - seen.mean(-1, keepdim=True) if "bias" in arguments else seen, arguments["epsilon"])
    y = y.to(dtype).double() if convention.rounds_before_weight else y
    y = y * (value("weight") + arguments.get("gemma_norm", 0)) + value("bias")
    return y * value("xscale") if "xscale" in arguments else y, total.to(dtype)


def check(name, arguments, convention=None):
    convention = convention or FUNCTIONS[name][0]
    y, total = unquantized(arguments, convention)
    returned, x = call(name, arguments), arguments["input"]
    out = arguments.get("out", x if name == "fused_add_rms_norm_cu" else returned)
    assert returned is (out if ("out" not in arguments and out is not x) or name in AUTOGRAD else None)
    if "residual_in" in arguments:
        assert_matches(arguments.get("residual_out", arguments["residual_in"]), total)
    if "yscale" in arguments:
        _, _, truncate, amax_min, zero_scale = convention
        expected = quantized(y, out.dtype, amax_min=amax_min, zero_scale=zero_scale, truncate=truncate)
        assert_matches((out, arguments["yscale"].view(expected[1].shape)), expected)
    else:
        assert_matches(out, y.to(x.dtype))
    return y


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature(name):
    parameters = inspect.signature(function_of(name)).parameters.values()
    found = [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]
    assert found == FUNCTIONS[name][1].split()


@on_each_device
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_follows_its_implementation(device, name):
    check(name, arguments_for(name, device))


@on_each_device
@pytest.mark.parametrize("name", taking("use_model_sensitive_rmsnorm"))
def test_a_sensitive_model_rounds_the_sum_and_before_the_weight(device, name):
    check(name, arguments_for(name, device, use_model_sensitive_rmsnorm=1), SENSITIVE)


@on_each_device
@pytest.mark.parametrize("name", taking("gemma_norm"))
def test_gemma_adds_one_to_the_weight(device, name):
    check(name, arguments_for(name, device, codes=FNUZ, gemma_norm=True))


@on_each_device
@pytest.mark.parametrize("name", taking("x_bias"))
def test_a_bias_before_the_norm(device, name):
    check(name, arguments_for(name, device, x_bias=torch.linspace(-2, 2, 128).to(device, BF16)))


@on_each_device
@pytest.mark.parametrize("name", [name for name in taking("x_bias") if "smoothquant" in name])
def test_a_layernorm_row_of_zeros(device, name):
    arguments = arguments_for(name, device, bias=torch.zeros(128, dtype=BF16, device=device))
    check(name, arguments)
    assert arguments["yscale"][0] == ("triton" in name) and not arguments["out"][0].any()


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "shape", "convention"),
    [(BF16, (4, 8192), HIP), (BF16, (4, 8200), OPUS), (BF16, (2, 8, 128), OPUS), (F32, (16, 128), OPUS)],
)
def test_dispatch_picks_the_convention(device, dtype, shape, convention):
    name = "rmsnorm2d_fwd_with_dynamicquant"
    flat = torch.empty(shape[:-1], device=device).view(-1)
    check(name, arguments_for(name, device, dtype, shape=shape, yscale=flat), convention)


@on_each_device
@pytest.mark.parametrize("name", ["add_rmsnorm", "layernorm2d_fwd_with_add", "triton.rmsnorm2d_fwd_with_add"])
def test_outputs_may_be_the_inputs(device, name):
    arguments = arguments_for(name, device)
    y, total = unquantized(arguments, FUNCTIONS[name][0])
    call(name, arguments | {"out": arguments["input"], "residual_out": arguments["residual_in"]})
    assert_matches((arguments["input"], arguments["residual_in"]), (y.to(BF16), total))


@on_each_device
def test_the_value_before_the_quantiser_is_smoothed(device):
    name, before = "rmsnorm2d_fwd_with_add_smoothquant", torch.empty(16, 128, dtype=BF16, device=device)
    y = check(name, arguments_for(name, device, codes=FP8, out_before_quant=before))
    assert_matches(before, y.to(BF16))


@on_each_device
@pytest.mark.parametrize("clamp_out", [False, True])
def test_an_amax_bound_and_the_dumped_norm(device, clamp_out):
    name, bound = "triton.rmsnorm2d_fwd_with_dynamicquant", torch.tensor([1.5], device=device)
    arguments = arguments_for(name, device, scale_ub=bound, clamp_out=clamp_out, dump_rms_norm=True)
    y, _ = unquantized(arguments, TRITON)
    assert_matches(call(name, arguments), y.to(BF16))
    expected = quantized(y, I8, qmax=127 if clamp_out else None, amax_min=1e-12, amax_max=1.5, truncate=True)
    assert_matches((arguments["out"], arguments["yscale"]), expected)
    assert arguments["out"].min() == (-127 if clamp_out else -128)


@on_each_device
@pytest.mark.parametrize("name", taking("group_size"))
@pytest.mark.parametrize(("shuffle", "strided"), [(False, False), (True, False), (True, True)])
def test_groups_with_f32_scales(device, name, shuffle, strided):
    scales = torch.empty(4, 16, device=device).T if strided else torch.empty(16, 4, device=device)
    arguments = arguments_for(name, device, codes=FP8, yscale=scales, group_size=32, shuffle_scale=shuffle)
    y, _ = unquantized(arguments, HIP)
    call(name, arguments)
    found = scales.view(4, 16).T if shuffle and not strided else scales
    assert_matches((arguments["out"], found), quantized(y, FP8, 32, amax_min=1e-10))


def shuffled_place(rows, groups, padded_groups):
    """Where AITER's kernels put each scale."""
    row, group = torch.arange(rows)[:, None], torch.arange(groups)
    tile = row // 32 * 32 * padded_groups + group // 8 * 256
    return tile + group % 4 * 64 + row % 16 * 4 + group % 8 // 4 * 2 + row % 32 // 16


@on_each_device
@pytest.mark.parametrize(
    ("codes", "buffer", "dtype", "shuffle"),
    [
        (FP8, (40, 10), torch.float8_e8m0fnu, False),
        (FP4, (40, 4), F32, False),
        (FP4, (256, 16), torch.uint8, True),
        (FP4, (64, 16), torch.uint8, True),
    ],
)
def test_mx_scales_round_up(device, codes, buffer, dtype, shuffle):
    name, scales = "rmsnorm2d_fwd_with_add_dynamicquant", torch.empty(buffer, dtype=dtype, device=device)
    out = torch.empty(40, 160 if codes is FP4 else 320, dtype=codes, device=device)
    weight = (2.0 ** torch.linspace(-5, 5, 320)).to(device, BF16)
    options = {"out": out, "yscale": scales, "weight": weight, "group_size": 32, "shuffle_scale": shuffle}
    arguments = arguments_for(name, device, shape=(40, 320), **options)
    expected_codes, expected = mx_quantized(unquantized(arguments, HIP)[0], codes, "round_up")
    expected[0] = 92 if codes is FP4 else 85  # The floor of 1e-10 under a zero row's amax.
    call(name, arguments)
    places = shuffled_place(40, 10, 16) if shuffle else torch.arange(400).view(40, 10)
    assert torch.equal(scales.view(torch.uint8).cpu().view(-1)[places], expected)
    assert_matches(codes_of(out), expected_codes)


def one_row(name, device, x, weight=1.0, dtype=BF16, residual_in=0, **options):
    def row(values):
        return (torch.zeros(1, len(x)) + torch.tensor(values)).to(device, dtype)

    tensors = {"input": row(x), "residual_in": row(residual_in), "weight": row(weight)[0], "epsilon": 1e-6}
    arguments = arguments_for(name, device, dtype, shape=(1, len(x)), **(tensors | options))
    call(name, arguments)
    return {role: value[0] for role, value in arguments.items() if torch.is_tensor(value)}


@on_each_device
@pytest.mark.parametrize(
    ("name", "sensitive", "first", "weighted"),
    [
        ("rmsnorm2d_fwd_with_add", 0, 0.3671875, [2.234375, 4.46875]),
        ("rmsnorm2d_fwd_with_add", 1, 0.365234375, [2.25, 4.5]),
        ("triton.rmsnorm2d_fwd_with_add", 0, 0.365234375, [2.234375, 4.46875]),
    ],
)
def test_inputs_that_tell_the_roundings_apart(device, name, sensitive, first, weighted):
    def run(x, **options):
        return one_row(name, device, x, use_model_sensitive_rmsnorm=sensitive, **options)

    assert run([1, 2, 3, 4], residual_in=[2**-8, 0, 0, 0])["out"][0] == first
    assert run([1, 2, 3, 5], weight=7)["out"][:2].tolist() == weighted
    assert run([1, 1, 1, 1], residual_in=3 / 512)["residual_out"][0] == 1.0078125


@on_each_device
@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("rmsnorm2d_fwd_with_dynamicquant", 51),
        ("rmsnorm_quant", 50),
        ("triton.rmsnorm2d_fwd_with_dynamicquant", 50),
    ],
)
def test_an_input_that_tells_int8_roundings_apart(device, name, code):
    assert one_row(name, device, [1, 2, 3, 5], dtype=F32)["out"][1] == code


@on_each_device
@pytest.mark.parametrize(
    ("codes", "amax", "expected"), [(FP4, [6.5, 7], [128, 128]), (FP8, [1.75, 1.8], [119, 120])]
)
def test_inputs_that_tell_mx_rules_apart(device, codes, amax, expected):
    out = torch.empty(1, 32 if codes is FP4 else 64, dtype=codes, device=device)
    options = {"out": out, "yscale": torch.empty(1, 2, dtype=torch.uint8, device=device), "group_size": 32}
    weight = [amax[0]] * 32 + [amax[1]] * 32
    found = one_row("rmsnorm_quant", device, [1] * 64, weight, F32, epsilon=0.0, **options)
    assert found["yscale"].tolist() == expected


@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_a_function_with_autograd_heeds_a_parameter(name):
    arguments = arguments_for(name)
    arguments["weight"].requires_grad_()
    check(name, arguments)
    assert getattr(call(name, arguments), "requires_grad", False) == (name in AUTOGRAD)


@on_each_device
@pytest.mark.parametrize("name", AUTOGRAD)
def test_gradients_with_the_same_buffers_in_each_step(name, device):
    arguments = arguments_for(name, device, F32)
    roles = [role for role in ("input", "residual_in", "weight", "bias") if role in arguments]
    tensors = [arguments[role].requires_grad_() for role in roles]

    def ours(*_):
        y = call(name, arguments)
        return (y, arguments["residual_out"]) if "add" in name else y

    def exact(*wide):
        given = dict(zip(roles, wide))
        x = given["input"] + given.get("residual_in", 0)
        y = rms(x - x.mean(-1, keepdim=True) if "bias" in given else x, 1e-3) * given["weight"]
        return (y + given.get("bias", 0), x) if "add" in name else y + given.get("bias", 0)

    for _ in range(2):
        with kernels_run() as kernels:
            assert_gradients_match(gradients(ours, tensors), gradients(exact, in_float64(tensors)))
        assert len(passes_in(kernels)[1]) == 1


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (torch.zeros(2, 16, 128, dtype=BF16), r"residual_out must have shape \(16, 128\) on cpu"),
        (
            torch.zeros(16, 128, dtype=BF16, requires_grad=True),
            "residual_out is a leaf that needs a gradient",
        ),
    ],
)
def test_a_bad_buffer_in_training(buffer, message):
    arguments = arguments_for(name := "triton.rmsnorm2d_fwd_with_add", residual_out=buffer)
    arguments["weight"].requires_grad_()
    with pytest.raises(NormError, match=message):
        call(name, arguments)


def test_a_drop_in_compiles_into_one_graph():
    arguments = arguments_for("add_rmsnorm_quant")
    y, total = unquantized(arguments, HIP)
    launched(torch.compile(aiter.add_rmsnorm_quant, backend="aot_eager", fullgraph=True), *arguments.values())
    found = tuple(arguments[role] for role in ("out", "yscale", "residual_out"))
    assert_matches(found, (*quantized(y, I8, amax_min=1e-10, truncate=True), total))


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("rmsnorm", {"out": None}, "out must be a torch tensor, but is None"),
        ("rmsnorm", {"out": torch.empty(16, 64)}, r"out must be torch.float32 of shape \(16, 128\), but is"),
        ("rmsnorm", {"out": torch.empty(16, 128, dtype=I8)}, "out's dtype must be .* but is torch.int8"),
        ("rms_norm", {"epsilon": -1.0}, "epsilon must be a number .* but is -1.0"),
        (
            "add_rmsnorm",
            {"residual_in": torch.empty(3)},
            r"residual_in must have input's shape .* has \(3,\)",
        ),
        (
            "rmsnorm2d_fwd_with_add_smoothquant",
            {"residual_out": torch.empty(3)},
            r"residual_out must .*\(3,\)",
        ),
        ("rmsnorm2d_fwd_with_smoothquant", {"xscale": torch.empty(3)}, r"xscale must have .* has \(3,\)"),
        (
            "rmsnorm2d_fwd_with_smoothquant",
            {"yscale": torch.empty(3)},
            r"yscale must hold 16 scales, .*\(3,\)",
        ),
        (
            "rmsnorm_quant",
            {"yscale": torch.empty(32)[::2]},
            r"scale must be contiguous, but has strides \(2,\)",
        ),
        ("rmsnorm_quant", {"codes": F32}, "out's dtype must be torch.int8 or .* but is torch.float32"),
        ("rmsnorm_quant", {"group_size": 100}, "group_size 100 does not divide input's row length 128"),
        ("rmsnorm_quant", {"group_size": -1}, "group_size must be a whole number of at least 0, but is -1"),
        (
            "rmsnorm_quant",
            {"group_size": 32, "shape": (2, 2, 64)},
            r"input must have two axes, .*\(2, 2, 64\)",
        ),
        ("rmsnorm_quant", {"codes": FP4}, "group_size is 0, but torch.float4_e2m1fn_x2 codes"),
        (
            "triton.rmsnorm2d_fwd_with_dynamicquant",
            {"scale_ub": torch.ones(2)},
            r"scale_ub must hold .*\(2,\)",
        ),
    ],
)
def test_an_error_uses_aiters_names(name, wrong, message):
    with pytest.raises(NormError, match=f"^{message}"):
        call(name, arguments_for(name, **wrong))
