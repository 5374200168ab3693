"""The FlashInfer drop-ins against FlashInfer's conventions, stated in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from compat_harness import BF16, FP8, launched, operands, row
from pytorch.torch_harness import on_each_device
from torch_oracle import FP4, assert_matches, codes_of, encoded, mx_quantized, rms

from norm_mlir import NormError
from norm_mlir.compat import flashinfer


@pytest.mark.parametrize(
    ("function", "offset"), [(flashinfer.rmsnorm, 0), (flashinfer.norm.gemma_rmsnorm, 1)]
)
@on_each_device
def test_rmsnorm(function, offset, device):
    x, out, weight = operands(device)
    x *= 1e-3  # So that the default eps matters.
    assert_matches(launched(function, x, weight), (rms(x) * (weight.double() + offset)).to(BF16))
    assert launched(function, x, weight, 0.5, out, True) is out
    assert_matches(out, (rms(x, 0.5) * (weight.double() + offset)).to(BF16))


@pytest.mark.parametrize(
    ("function", "offset"), [(flashinfer.fused_add_rmsnorm, 0), (flashinfer.gemma_fused_add_rmsnorm, 1)]
)
@on_each_device
def test_fused_add_rmsnorm(function, offset, device):
    x, residual, weight = operands(device)
    total = x.float() + residual
    assert launched(function, x, residual, weight) is None
    assert_matches((x, residual), ((rms(total) * (weight.double() + offset)).to(BF16), total.to(BF16)))


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2], ids=str)
@on_each_device
def test_static_fp8(dtype, device):
    x, residual, weight = operands(device)
    out, scale = torch.empty_like(x, dtype=dtype), torch.tensor([0.009], device=device)
    total, expected = x.float() + residual, encoded(rms(x) * weight / scale, dtype)
    launched(flashinfer.rmsnorm_quant, out, x, weight, scale)
    assert torch.equal(out.cpu().float(), expected.float())
    with pytest.warns(FutureWarning, match="float scale"):
        launched(flashinfer.fused_add_rmsnorm_quant, out, x, residual, weight, 0.009)
    assert_matches((out, residual), (encoded(rms(total) * weight / scale, dtype), total.to(BF16)))


@on_each_device
def test_layernorm(device):
    x, residual, weight = operands(device)
    gamma, beta, scale = weight.float() / 3, residual[0, 0].float(), torch.tensor([0.009], device=device)
    y = F.layer_norm(x.double(), (128,), gamma.double(), beta.double(), 1e-6).to(BF16)
    assert_matches(launched(flashinfer.layernorm, x, gamma, beta), y)
    launched(flashinfer.layernorm_quant, out := torch.empty_like(x, dtype=FP8), x, gamma, beta, scale)
    assert torch.equal(out.cpu().float(), encoded(y.double() / scale, FP8).float())


@on_each_device
def test_fused_rmsnorm_silu(device):
    x, _, weight = operands(device)
    y, out = F.silu(rms(x) * weight), torch.empty_like(x, dtype=FP8)
    assert_matches(launched(flashinfer.fused_rmsnorm_silu, x, weight), y.to(BF16))
    assert launched(flashinfer.fused_rmsnorm_silu, x, weight, out=out) is out
    assert_matches(out, encoded(y, FP8))


@on_each_device
def test_rmsnorm_fp4quant(device):
    x, _, weight = operands(device)
    x[1, 2, :32] = 0
    codes, scales = launched(flashinfer.rmsnorm_fp4quant, x, weight, block_size=32)
    assert (codes.dtype, scales[1, 2, 0]) == (FP4, 0)
    assert_matches((codes_of(codes), scales), mx_quantized(rms(x) * weight, FP4, "round_up"))


@pytest.mark.parametrize("keeps_y", [False, True])
@on_each_device
def test_add_rmsnorm_fp4quant(keeps_y, device):
    x, residual, weight = operands(device)
    codes, scales = (x.new_zeros((2, 7, columns), dtype=torch.uint8) for columns in (64, 4))
    total, y_out = x + residual, torch.empty_like(x) if keeps_y else None
    found = launched(
        flashinfer.add_rmsnorm_fp4quant, x, residual, weight, codes, scales, block_size=32, y_out=y_out
    )
    assert found[0] is codes and found[1] is scales
    y = rms(total) * weight
    assert_matches((codes_of(codes), scales, residual), (*mx_quantized(y, FP4, "round_up"), total))
    if keeps_y:
        assert_matches(y_out, y.to(BF16))


def nvfp4(y, global_scale=1.0):
    blocks = y.double().cpu().unflatten(-1, (-1, 16)) * global_scale
    scales = encoded(blocks.abs().amax(-1, keepdim=True) / 6, FP8)
    return encoded((blocks / scales.double()).nan_to_num(0, 0, 0), FP4).flatten(-2), scales[..., 0]


@pytest.mark.parametrize("global_scale", [None, 2688 / 5])
@on_each_device
def test_nvfp4(global_scale, device):
    x, _, weight = operands(device)
    x[1, 2, :16] = 0
    given = global_scale and torch.tensor([global_scale], device=device)
    codes, scales = launched(flashinfer.rmsnorm_fp4quant, x, weight, global_scale=given)
    assert_matches((codes_of(codes), scales), nvfp4(rms(x) * weight, global_scale or 1))


@on_each_device
def test_silu_to_nvfp4(device):
    x, _, weight = operands(device)
    out = x.new_empty((2, 7, 64), dtype=torch.uint8).view(FP4)
    codes, scales = launched(flashinfer.fused_rmsnorm_silu, x, weight, out=out)
    assert codes is out
    assert_matches((codes_of(codes), scales), nvfp4(F.silu(rms(x) * weight)))


@pytest.mark.parametrize("block_size", [16, 32])
@on_each_device
def test_swizzled_scales(block_size, device):
    x, residual, weight = operands(device, (2, 70, 160))
    total, groups = x + residual, 160 // block_size
    expected = flashinfer.rmsnorm_fp4quant(total, weight, block_size=block_size)
    codes, tiles, plain = launched(
        flashinfer.add_rmsnorm_fp4quant,
        x,
        residual,
        weight,
        block_size=block_size,
        output_both_sf_layouts=True,
    )
    assert_matches((codes_of(codes), plain, residual), (codes_of(expected[0]), expected[1], total))
    i, j, width = torch.arange(140)[:, None], torch.arange(groups), -(-groups // 4) * 4
    places = i // 128 * 128 * width + j // 4 * 512 + i % 32 * 16 + i % 128 // 32 * 4 + j % 4
    assert tiles.shape == (256 * width,)
    assert torch.equal(tiles.view(torch.uint8).cpu()[places], plain.view(torch.uint8).cpu().flatten(0, 1))


@on_each_device
def test_inputs_that_tell_conventions_apart(device):
    x, residual, ones = row(device, 1, 2, 3, 4), row(device, 2**-8, 0, 0, 0), row(device, 1, 1, 1, 1)[0]
    assert launched(flashinfer.rmsnorm, row(device, 1, 2, 3, 5), 7 * ones)[0, :2].tolist() == [
        2.234375,
        4.46875,
    ]
    launched(flashinfer.fused_add_rmsnorm, x, residual, ones)
    assert x[0, 0] == 0.3671875
    launched(flashinfer.fused_add_rmsnorm, x.fill_(1), residual.fill_(3 / 512), ones)
    assert residual[0, 0] == 1.0078125
    amax = row(device, 5.5, 6.5, 7).repeat_interleave(32)
    _, scales = launched(flashinfer.rmsnorm_fp4quant, torch.ones_like(amax)[None], amax, block_size=32)
    assert scales.tolist() == [[127, 128, 128]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"block_size": 8}, "block_size must be"),
        ({"scale_format": "e5m2"}, "scale_format must be"),
        ({"block_size": 16, "global_scale": torch.ones(2)}, "global_scale must hold one value"),
        (
            {"is_sf_swizzled_layout": True, "block_scale": torch.ones(14, 4).byte()},
            "hold 512 swizzled scales",
        ),
        ({"output_both_sf_layouts": True, "block_scale_unswizzled": torch.ones(1)}, "must be bytes of shape"),
    ],
)
def test_bad_fp4_arguments(arguments, message):
    with pytest.raises(NormError, match=message):
        flashinfer.add_rmsnorm_fp4quant(*operands("cpu"), **{"block_size": 32} | arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: flashinfer.rmsnorm_fp4quant(x[..., :72], w[:72]), "block_size 16 does not divide"),
        (lambda x, w: flashinfer.fused_rmsnorm_silu(x, w, block_scale=w), "it belongs to an fp4 out"),
        (
            lambda x, w: flashinfer.rmsnorm_quant(x, x, w, w[0]),
            "out must have an fp8 dtype, but has torch.bfloat16",
        ),
        (
            lambda x, w: flashinfer.rmsnorm_quant(x.to(FP8), x, w, None),
            "scale must be a torch tensor, but is None",
        ),
        (
            lambda x, w: flashinfer.fused_add_rmsnorm(x, None, w),
            "residual must be a torch tensor, but is None",
        ),
    ],
)
def test_bad_arguments(call, message):
    x, _, weight = operands("cpu")
    with pytest.raises(NormError, match=message):
        call(x, weight)


def test_only_a_new_result_has_a_gradient():
    x, residual, weight = operands("cpu")
    assert flashinfer.gemma_rmsnorm(x, weight.requires_grad_()).requires_grad
    with pytest.raises(NormError, match="weight needs a gradient"):
        flashinfer.fused_add_rmsnorm(x, residual, weight)
