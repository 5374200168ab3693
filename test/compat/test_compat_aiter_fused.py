"""AITER's Triton functions that allocate their results, against their convention in plain PyTorch."""

import inspect

import pytest
import torch
from compat_harness import BF16, FP8, launched
from pytorch.torch_harness import on_each_device
from test_compat_aiter import FNUZ, I8, shuffled_place
from torch_oracle import FP4, assert_matches, codes_of, encoded, mx_quantized, quantized, rms

import norm_mlir
from norm_mlir import NormError
from norm_mlir.compat.aiter import dtypes
from norm_mlir.compat.aiter.ops.triton.normalization.fused_add_rmsnorm_pad import fused_add_rmsnorm_pad
from norm_mlir.compat.aiter.ops.triton.normalization.fused_rmsnorm_add import fused_rmsnorm_add
from norm_mlir.compat.aiter.ops.triton.quant import (
    fused_rms_fp8_group_quant,
    fused_rms_fp8_per_tensor_static_quant,
    fused_rms_mxfp4_quant,
    fused_rms_mxfp8_quant,
)

EPS = 1e-3
_FIRST, _SECOND = "inp1 inp1_weight inp1_epsilon", "inp2=None inp2_weight=None inp2_epsilon=None"
_EXTRAS = f"dtype_quant={dtypes.fp8} res1=None output_unquantized_inp1=False"
SIGNATURES = {
    fused_rmsnorm_add: "x weight epsilon res1=None",
    fused_add_rmsnorm_pad: "x weight epsilon res=None x_pad_to_multiple=0",
    fused_rms_fp8_per_tensor_static_quant: f"{_FIRST} inp1_scale {_SECOND} {_EXTRAS} "
    "rmsnorm_convert_to_inp1_type=False",
    fused_rms_fp8_group_quant: f"{_FIRST} {_SECOND} group_size=128 {_EXTRAS} "
    "transpose_scale=False is_x_scale_strided=False",
    fused_rms_mxfp4_quant: "x1 x1_weight x1_epsilon x2=None x2_weight=None x2_epsilon=0.0 res1=None "
    "shuffle=False scale_shuffle_padding=False output_unquantized_inp1=False inargs='auto'",
    fused_rms_mxfp8_quant: "x weight eps y=None scale=None",
}


class Case:
    """Random arguments whose first row is zeros, and the norms that they should give."""

    def __init__(self, device, length=384, extras=True):
        generator = torch.Generator().manual_seed(0)
        shapes = [(40, length), (40, length), (length,), (40, 72), (72,)]
        x, residual, weight, other, gain = (torch.randn(s, generator=generator).to(BF16) for s in shapes)
        x[0], residual[0] = 0, 0
        total = x.double() + residual.double() * extras
        self.first, self.y = (x.to(device), weight.to(device), EPS), rms(total, EPS) * weight
        self.second = (other.to(device), gain.to(device), 0.5) if extras else ()
        self.residual = residual.to(device) if extras else None
        self.options = {"res1": self.residual, "output_unquantized_inp1": extras}
        self.extras = (self.y.to(BF16), (rms(other, 0.5) * gain).to(BF16), total.to(BF16))

    def run(self, function, *arguments, **options):
        """The quantised result, after checking the three others."""
        with norm_mlir.record_launches() as launches:
            main, *extras = function(*self.first, *arguments, *self.second, **self.options, **options)
        assert len(launches) == 1 + bool(self.second)
        if self.second:
            assert_matches(tuple(extras), self.extras)
        else:
            assert extras == [None] * 3
        return main


@pytest.mark.parametrize("function", SIGNATURES)
def test_signature(function):
    parameters = inspect.signature(function).parameters.values()
    found = [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]
    assert found == SIGNATURES[function].split()


@on_each_device
@pytest.mark.parametrize("adds", [False, True])
def test_add_and_pad(device, adds):
    case = Case(device, extras=adds)
    y, _, total = case.extras
    wide = torch.nn.functional.pad(y, (0, 128))
    for function, options, expected in [
        (fused_rmsnorm_add, (), y),
        (fused_add_rmsnorm_pad, (), y),
        (fused_add_rmsnorm_pad, (256,), wide),
    ]:
        found = launched(function, *case.first, case.residual, *options)
        assert_matches(found, (expected, total) if adds else expected)


@on_each_device
@pytest.mark.parametrize(
    ("codes", "extras", "rounds"),
    [(FP8, False, False), (FNUZ, True, False), (FP8, True, True), (I8, True, False)],
)
def test_a_static_scale(device, codes, extras, rounds):
    case, scale = Case(device, extras=extras), torch.tensor([0.011], device=device)
    options = {"dtype_quant": codes, "rmsnorm_convert_to_inp1_type": rounds}
    q = case.run(fused_rms_fp8_per_tensor_static_quant, scale, **options)
    y = case.y.to(BF16).double() if rounds else case.y
    expected = encoded(y / scale.item(), codes, 127 if codes is I8 else None, truncate=True)
    assert_matches(q, expected)
    # A rounding to bf16 moves about one fp8 code in a hundred, which `assert_matches` might let by.
    assert (q.cpu().float() != expected.float()).sum() <= 5


@on_each_device
@pytest.mark.parametrize(
    ("extras", "transposed", "strided"), [(False, False, False), (True, True, False), (True, True, True)]
)
def test_groups(device, extras, transposed, strided):
    case = Case(device, extras=extras)
    q, scales = case.run(fused_rms_fp8_group_quant, transpose_scale=transposed, is_x_scale_strided=strided)
    assert scales.shape == (40, 3) and scales.stride() == ((1, 40) if strided else (3, 1))
    scales = scales.as_strided((40, 3), (1, 40)) if transposed else scales
    assert_matches((q, scales), quantized(case.y, dtypes.fp8, 128, amax_min=1e-10))


@on_each_device
@pytest.mark.parametrize(
    ("extras", "shuffle", "padding"),
    [(False, False, False), (True, True, False), (True, False, True), (True, True, True)],
)
def test_mxfp4(device, extras, shuffle, padding):
    case = Case(device, extras=extras)
    q, scales = case.run(fused_rms_mxfp4_quant, shuffle=shuffle, scale_shuffle_padding=padding)
    assert q.dtype == scales.dtype == torch.uint8
    assert scales.shape == ((256, 16) if shuffle or padding else (40, 12))
    found = scales.cpu().view(-1)[shuffled_place(40, 12, 16)] if shuffle else scales.cpu()[:40, :12]
    expected_codes, expected = mx_quantized(case.y, FP4, "even")
    assert torch.equal(found, expected) and scales.sum() == expected.sum()
    assert_matches(codes_of(q), expected_codes)


@on_each_device
def test_mxfp8(device):
    case = Case(device, extras=False)
    assert_matches(launched(fused_rms_mxfp8_quant, *case.first), mx_quantized(case.y, FP8, "even"))
    y = torch.empty(40, 384, dtype=FP8, device=device)
    scale = torch.empty(12, 40, dtype=torch.uint8, device=device).T
    found = launched(fused_rms_mxfp8_quant, *case.first, y, scale)
    assert found[0] is y and found[1] is scale
    assert_matches(found, mx_quantized(case.y, FP8, "even"))


@on_each_device
def test_inputs_that_tell_the_conventions_apart(device):
    def blocks(*amax):
        return torch.ones(1, 64, device=device), torch.tensor(amax, device=device).repeat_interleave(32), 0.0

    assert launched(fused_rms_mxfp4_quant, *blocks(6.5, 7))[0][1].tolist() == [[127, 128]]
    assert launched(fused_rms_mxfp8_quant, *blocks(1.75, 1.8))[1].tolist() == [[120, 120]]
    x, weight, residual = torch.tensor([[1, 2, 3, 4], [1] * 4, [2**-8, 0, 0, 0]], dtype=BF16, device=device)
    assert launched(fused_rmsnorm_add, x[None], weight, 1e-6, residual[None])[0][0, 0] == 0.3671875


@pytest.mark.parametrize(
    ("function", "length", "wrong", "message"),
    [
        (fused_rms_mxfp8_quant, 200, {}, "group_size 32 does not divide x's row length 200"),
        (fused_rms_mxfp4_quant, 64, {"inargs": "gluon"}, "inargs must be 'auto' or 'triton', but is 'gluon'"),
        (fused_rms_mxfp4_quant, 64, {"x2": torch.ones(2, 4)}, "x2 is given, but x2_weight is None"),
        (
            fused_rms_mxfp4_quant,
            64,
            {"x2": torch.ones(2, 4), "x2_weight": torch.ones(3)},
            "x2_weight must have x2's",
        ),
        (
            fused_rms_fp8_group_quant,
            128,
            {"dtype_quant": BF16},
            "dtype_quant must be .* but is torch.bfloat16",
        ),
        (fused_rms_mxfp8_quant, 64, {"scale": torch.ones(3).byte()}, r"scale must hold 80 scales, .*\(3,\)"),
        (fused_add_rmsnorm_pad, 64, {"x_pad_to_multiple": -8}, "x_pad_to_multiple must be .* but is -8"),
    ],
)
def test_an_error_uses_aiters_names(function, length, wrong, message):
    with pytest.raises(NormError, match=f"^{message}"):
        function(*Case("cpu", length).first, **wrong)


def test_a_row_may_end_in_part_of_a_group():
    x, weight = torch.randn(3, 200, dtype=BF16), torch.ones(200, dtype=BF16)
    y = torch.nn.functional.pad(torch.nn.functional.rms_norm(x.float(), (200,), None, 1e-6), (0, 56))
    (_, scales), *_ = launched(fused_rms_fp8_group_quant, x, weight, 1e-6, dtype_quant=torch.float8_e4m3fn)
    torch.testing.assert_close(scales, y.view(3, 2, 128).abs().amax(-1) / 448)
    (q, scales), *_ = launched(fused_rms_mxfp4_quant, x, weight, 1e-6, scale_shuffle_padding=True)
    codes, expected = mx_quantized(y, torch.float4_e2m1fn_x2, "even")
    assert_matches((codes_of(q), scales[:3, :7]), (codes[:, :200], expected[:, :7]))
