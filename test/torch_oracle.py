"""Norms, quantisers and rope in plain PyTorch and float64, for the functions and the drop-ins to match."""

import torch

FP4 = torch.float4_e2m1fn_x2
_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def rms(x, eps=1e-6):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def rope(x, angles, interleaved):
    """`x` is (..., heads, size), and `angles` (..., cosines and sines)."""
    cos, sin = angles.double()[..., None, :].chunk(2, -1)
    half, y = cos.shape[-1], x.double().clone()
    a, b = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if interleaved
        else (slice(half), slice(half, 2 * half))
    )
    y[..., a], y[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return y


def largest(dtype):
    return 6 if dtype is FP4 else 127 if dtype is torch.int8 else torch.finfo(dtype).max


def encoded(scaled, dtype, qmax=None, truncate=False):
    """fp4 codes are given as their values in bf16."""
    scaled, top = scaled.double().cpu(), qmax or largest(dtype)
    scaled = scaled.clamp(-128 if dtype is torch.int8 and not qmax else -top, top)
    if dtype is FP4:
        step = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1, 2))
        return ((scaled / step).round() * step).bfloat16()
    if dtype is torch.int8:
        scaled = (scaled * (1 + 1e-12)).trunc() if truncate else scaled.round()
    return scaled.to(dtype)


def quantized(
    y,
    dtype,
    group=None,
    qmax=None,
    amax_min=0.0,
    amax_max=None,
    scale_min=0.0,
    zero_scale=1.0,
    truncate=False,
):
    groups = y.double().cpu().unflatten(-1, (-1, group or y.shape[-1]))
    amax = groups.abs().amax(-1, keepdim=True).clamp(amax_min, amax_max)
    scale = (amax / (qmax or largest(dtype))).clamp(min=scale_min)
    codes = encoded((groups / scale).nan_to_num(), dtype, qmax, truncate)
    return codes.flatten(-2), scale.where(scale > 0, zero_scale)[..., 0].float()


def mx_quantized(y, dtype, rule):
    """The codes, and the scales as bytes."""
    blocks = y.double().cpu().unflatten(-1, (-1, 32))
    amax, top = blocks.abs().amax(-1, keepdim=True), torch.tensor(float(largest(dtype)))
    if rule == "round_up":
        exponent = (amax / top).log2().ceil()
    else:
        exponent = (amax / 0.875 if rule == "even" else amax).log2().floor() - top.log2().floor()
    exponent = exponent.clamp(min=-127)
    return encoded(blocks / 2**exponent, dtype).flatten(-2), (exponent[..., 0] + 127).to(torch.uint8)


def codes_of(codes):
    """Unpacks fp4 to the form that `encoded` gives."""
    if codes.dtype not in (torch.uint8, FP4):
        return codes
    packed = codes.view(torch.uint8).cpu().long()
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return torch.cat([_FP4_VALUES, -_FP4_VALUES])[nibbles].bfloat16()


def assert_matches(found, expected):
    """f32 to 1e-5 of the largest. Narrower results are 99% equal, which a misplaced rounding is not."""
    if isinstance(expected, tuple):
        assert isinstance(found, tuple) and len(found) == len(expected)
        for pair in zip(found, expected):
            assert_matches(*pair)
        return
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    dtype, found, expected = found.dtype, found.cpu().double(), expected.cpu().double()
    difference, size = (found - expected).abs(), expected.abs()
    if dtype is torch.float32:
        assert (difference <= 1e-5 * size.amax(-1, keepdim=True)).all()
    else:
        step = torch.finfo(dtype).eps * size.amax(-1, keepdim=True) if dtype.is_floating_point else 1
        assert (difference <= step).all() and (found == expected).double().mean() >= 0.99
