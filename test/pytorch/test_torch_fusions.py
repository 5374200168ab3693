"""The quantiser's options, the fusions that the functions offer, and the results that they allocate."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch_harness import kernels_run, on_each_device, randn
from torch_oracle import assert_matches, codes_of, mx_quantized, quantized, rms, rope

from norm_mlir import NormError
from norm_mlir.torch import Quant, layer_norm, qk_norm_rope, quantize, rms_norm
from norm_mlir.torch._execution import launch

BF16, FP8, FP4 = torch.bfloat16, torch.float8_e4m3fn, torch.float4_e2m1fn_x2


def twice(function, *arguments, **keywords):
    """One launch. The second call must repeat it by the short path, with the same bits and strides."""
    with kernels_run() as kernels, pytest.MonkeyPatch.context() as patch:
        first = function(*arguments, **keywords)
        patch.setattr(launch, "_function", None)
        second = function(*arguments, **keywords)
    assert len(kernels) == 2
    assert_close(second, first, rtol=0, atol=0, check_stride=True)
    return second


@on_each_device
@pytest.mark.parametrize(
    "quant",
    [
        Quant(torch.float8_e5m2),
        Quant(torch.float8_e5m2fnuz, group_size=64, amax_min=2.0),
        Quant(torch.float8_e4m3fnuz, qmax=224, amax_max=2.0, scale_min=1e-3),
        Quant(torch.int8, group_size=32, rounding="toward_zero", zero_scale=0.0),
    ],
    ids=lambda quant: str(quant.dtype),
)
def test_quantize(quant, device):
    x = randn(2, 5, 128, device=device)
    x[1, 2] = 0
    settings = {name: value for name, value in vars(quant).items() if isinstance(value, float)}
    settings.update(group=quant.group_size, qmax=quant.qmax, truncate=bool(quant.rounding))
    assert_matches(twice(quantize, x, quant), quantized(x, quant.dtype, **settings))


@on_each_device
@pytest.mark.parametrize(("dtype", "rule"), [(FP4, None), (FP4, "even"), (FP8, "floor")], ids=str)
def test_mx(dtype, rule, device):
    x = randn(9, 96, device=device)
    codes, scales = twice(rms_norm, x, None, 1e-6, quant=Quant(dtype, mx=True, scale_rule=rule))
    assert (codes.dtype, scales.dtype) == (torch.uint8 if dtype is FP4 else dtype, torch.float8_e8m0fnu)
    expected = mx_quantized(rms(x), dtype, rule or "round_up")
    assert_matches((codes_of(codes), scales.view(torch.uint8)), expected)


def test_out_takes_packed_fp4():
    x, quant = randn(9, 96), Quant(FP4, mx=True)
    out = torch.zeros(9, 48, dtype=torch.uint8).view(FP4)
    assert rms_norm(x, None, 1e-6, quant=quant, out=(out, None))[0] is out
    assert torch.equal(out.view(torch.uint8), rms_norm(x, None, 1e-6, quant=quant)[0])


@on_each_device
@pytest.mark.parametrize(
    ("layout", "alignment", "strides"),
    [("column_major", 1, (5, 1, 10)), ("column_major", 4, (5, 1, 12)), ("row_major", 8, (40, 8, 1))],
)
def test_scale_layouts(layout, alignment, strides, device):
    x = randn(2, 5, 96, device=device)
    results = twice(quantize, x, Quant(FP8, group_size=32, scale_layout=layout, scale_alignment=alignment))
    assert results[1].stride() == strides
    assert_matches(results, quantized(x, FP8, group=32))


@on_each_device
def test_shuffled_scales(device):
    x = randn(40, 96, device=device) * 2.0 ** torch.randint(20, (40, 96), device=device)
    _, scales = twice(quantize, x, Quant(FP4, mx=True, scale_layout="shuffled"))
    padded = F.pad(mx_quantized(x, FP4, "round_up")[1], (0, 5, 0, 216))
    tiles = padded.view(8, 2, 16, 1, 2, 4).permute(0, 3, 5, 2, 4, 1)
    assert torch.equal(scales.view(torch.uint8).cpu(), tiles.reshape(256, 8))


@on_each_device
@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
def test_the_unquantised_result_and_an_unrounded_sum(dtype, device):
    x, residual = (randn(16, 64, dtype=BF16, device=device) for _ in range(2))
    options = {"residual": residual, "round_sum": False, "quant": FP8, "return_unquantized": True}
    found = twice(rms_norm, x, None, 1e-6, dtype=dtype, **options)
    y = rms(x.float() + residual.float())
    assert_matches(found, (*quantized(y.to(dtype or y.dtype), FP8), y.to(BF16), x + residual))


@on_each_device
def test_a_bias_before_the_norm_and_an_f32_residual(device):
    x, x_bias, bias = (randn(*shape, dtype=BF16, device=device) for shape in ((16, 64), (64,), (64,)))
    residual = randn(16, 64, device=device)
    total = x.float() + x_bias.float() + residual
    y = F.layer_norm(total, (64,)) + bias
    assert_matches(twice(layer_norm, x, None, bias, x_bias=x_bias, residual=residual), (y.to(BF16), total))


@on_each_device
def test_gates_and_activation(device):
    x, z = (randn(16, 64, dtype=BF16, device=device) for _ in range(2))
    gate = F.silu(z.double())
    assert_matches(twice(rms_norm, x, None, 1e-6, gate=z), (rms(x) * gate).to(BF16))
    assert_matches(twice(rms_norm, x, None, 1e-6, gate=z, gate_first=True), rms(x * gate).to(BF16))
    assert_matches(twice(rms_norm, x, None, 1e-6, activation="silu"), F.silu(rms(x)).to(BF16))
    assert_matches(twice(quantize, x, FP8, gate=z, dtype=BF16), quantized((x * gate).to(BF16), FP8))


def rope_arguments(device="cpu", tokens=(2, 3)):
    x, q_weight, k_weight = (randn(*s, dtype=BF16, device=device) for s in ((*tokens, 5, 96), (96,), (96,)))
    table, positions = randn(20, 64, device=device), torch.randint(20, tokens, device=device)
    return {
        "x": x,
        "q_heads": 3,
        "q_weight": q_weight,
        "k_weight": k_weight,
        "table": table,
        "positions": positions,
    }


@on_each_device
def test_qk_norm_rope(device):
    x, _, q_weight, k_weight, table, positions = (arguments := rope_arguments(device)).values()
    found = twice(qk_norm_rope, **arguments, eps=1e-6, weight_offset=1.0, round_before_rope=BF16)
    y = (rms(x) * (torch.stack(3 * [q_weight] + 2 * [k_weight]).double() + 1)).to(BF16)
    assert_matches(found, rope(y, table[positions], interleaved=False).to(BF16))


@on_each_device
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_dynamic_graph(backend, device):
    padded = Quant(FP8, group_size=32, amax_max=2.0, scale_layout="column_major", scale_alignment=4)

    def block(arguments):
        y = qk_norm_rope(**arguments, eps=1e-6).flatten(1)
        return rms_norm(y, quant=padded), quantize(y, Quant(FP4, mx=True, scale_layout="shuffled"))

    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    for tokens, stance in ((7, "default"), (9, "fail_on_recompile")):
        expected = block(arguments := rope_arguments(device, (tokens,)))
        with kernels_run() as kernels, torch.compiler.set_stance(stance):
            assert_close(compiled(arguments), expected, rtol=0, atol=0, check_stride=True)
        assert sorted(kernels) == ["quant", "rmsnorm_quant", "rmsnorm_rope"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quant": None}, "quant must be torch.int8 .* but is None"),
        ({"quant": Quant(BF16)}, "quant.dtype must be .* but is torch.bfloat16"),
        ({"quant": Quant(FP8, group_size=[1, 4])}, r"quant.group_size must be a whole .* \[1, 4\]"),
        ({"quant": Quant(FP8, mx="even")}, "quant.mx must be False or True, but is 'even'"),
        ({"quant": Quant(FP8, scale_rule="even")}, "'scale_rule', which does not apply"),
        ({"quant": Quant(FP8, rounding="up")}, "quant.rounding must be .* but is 'up'"),
        ({"quant": Quant(FP8, qmax=500)}, "'qmax' must be a number from 1 to 448, but is 500"),
        ({"quant": Quant(FP8, amax_max=-1)}, "quant.amax_max must be a number .* but is -1"),
        ({"quant": Quant(FP8, scale_layout="tiled")}, "quant.scale_layout must be .* but is 'tiled'"),
        ({"quant": Quant(FP8, scale_layout="shuffled", scale_alignment=4)}, "scale_alignment is 4, but"),
        ({"quant": Quant(FP8, group_size=4), "scale": torch.ones(1)}, "group_size is 4, but scale is given"),
        ({"quant": FP8, "gate": torch.ones(8)}, r"gate must have x's shape \(2, 8\), but has \(8,\)"),
        ({"quant": FP8, "out": (None, torch.ones(2))}, r"out\[1\] must be .* \(2, 1\), but .* \(2,\)"),
    ],
)
def test_bad_arguments_to_quantize(arguments, message):
    with pytest.raises(NormError, match=message):
        quantize(torch.ones(2, 8), **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q_heads": 6}, r"x must end in 6 or more heads .* \(2, 3, 5, 96\)"),
        ({"k_weight": None}, "k_weight must be a torch tensor, but is None"),
        ({"q_weight": torch.ones(64)}, r"q_weight must have shape \(96,\) to match x, but has \(64,\)"),
        ({"table": torch.ones(20, 128)}, r"table must have rows .* to 96, but has shape \(20, 128\)"),
        ({"positions": torch.ones(2, 3)}, "positions' dtype must be .* but is torch.float32"),
        ({"positions": torch.arange(6)}, r"positions must have shape \(2, 3\) to match x, but has \(6,\)"),
    ],
)
def test_bad_arguments_to_qk_norm_rope(arguments, message):
    with pytest.raises(NormError, match=message):
        qk_norm_rope(**rope_arguments() | arguments, eps=1e-6)
