"""Quantisers with the arithmetic of torchao's and DeepSeek's, which no single `norm.quant` equals.

Each takes rows of any float type whose length is a multiple of 32, and returns its codes first.
"""

import torch

FP8 = torch.float8_e4m3fn


def in_groups(y, size=32):
    return y.unflatten(-1, (-1, size))


def amax(y):
    return y.abs().amax(-1, keepdim=True)


def ends(y):
    """The minimum and the maximum, each extended to include 0."""
    low, high = y.amin(-1, keepdim=True), y.amax(-1, keepdim=True)
    return torch.minimum(low, torch.zeros_like(low)), torch.maximum(high, torch.zeros_like(high))


def fp8(scaled):
    return scaled.clamp(-448, 448).to(FP8)


def int8_rows(y):
    """Everything is in y's own type."""
    low, high = ends(y)
    scale = (torch.maximum(-low, high) / 127).clamp(min=1e-4)
    return (y * (1 / scale)).round().clamp(-127, 127).to(torch.int8), scale.squeeze(-1)


def int8_groups(y):
    groups = in_groups(y)
    low, high = ends(groups)
    scale = (torch.maximum(-low, high) / 127.5).clamp(min=2**-23).float()
    offset = torch.full_like(scale, 0).to(torch.int8)
    codes = ((groups * (1 / scale)).round() + offset).clamp(-128, 127)
    return codes.flatten(-2).to(torch.int8), scale.squeeze(-1)


def int8_with_zero_point(y):
    low, high = ends(y)
    scale = ((high - low) / 255).clamp(min=1e-5)
    zero = (-128 - (low / scale).round()).clamp(-128, 127).to(torch.int8)
    return ((y * (1 / scale.float())).round() + zero).clamp(-128, 127).to(torch.int8), scale, zero


def int8_truncated(y):
    scale = amax(y).float().clamp(min=1e-5) / 100
    return (y / scale).to(torch.int8), scale


def int4_in_int8(y):
    groups = in_groups(y, 16)
    scale = amax(groups).clamp(min=1e-4) / 7.5
    return (groups / scale).round().clamp(-8, 7).to(torch.int8).flatten(-2), scale.squeeze(-1)


def fp8_rows(y):
    scale = (amax(y) / 448).float()
    return fp8(y.float() / scale), scale


def fp8_groups(y):
    """The scales are repeated to the rows' shape."""
    scale = (amax(in_groups(y)).clamp(1e-4, 2) / 448).squeeze(-1).float()
    return fp8(y.float() / scale.repeat_interleave(32, -1)), scale


def fp8_for_training(y):
    """The scale multiplies, and is computed in f64. Its inverse is returned."""
    factor = (448 / amax(y).double().clamp(min=2.0**-40)).float()
    factor = torch.exp2(torch.log2(factor).floor())
    return fp8(y.float() * factor), factor.reciprocal()


def power_of_two(y):
    groups = in_groups(y)
    scale = groups.abs().float().amax(-1).clamp(1e-4) / 448
    scale = torch.pow(2.0, torch.log2(scale.abs()).ceil())
    return (groups * (1 / scale.unsqueeze(-1))).to(FP8).flatten(-2), scale


def power_of_two_in_own_type(y):
    scale = torch.exp2(torch.ceil(torch.log2(amax(y) / 240)))
    return (y / scale).to(torch.float8_e4m3fnuz), scale


def power_of_two_from_bits(y):
    groups = in_groups(y)
    bits = (amax(groups).float().clamp(min=1e-4) / 448).view(torch.int32)
    exponent = ((bits >> 23) & 0xFF) + (bits & 0x7FFFFF).bool().int()
    scale = (exponent.clamp(1, 254) << 23).view(torch.float32)
    return fp8(groups / scale).flatten(-2), scale.squeeze(-1)


def mx(y):
    """The OCP rule, with the scale as its byte."""
    groups = in_groups(y)
    largest = amax(groups).float()
    exponent = (((largest.view(torch.int32) >> 23) & 255) - 135).clamp(-127, 128)
    byte = torch.where(largest.isnan(), 255, (exponent + 127).to(torch.uint8))
    scale = (byte.int() << 23).view(torch.float32).clamp(min=2.0**-126)
    return fp8(groups.float() / scale).flatten(-2), byte.squeeze(-1)


def mx_rounded_up(y):
    groups = in_groups(y)
    ratio = amax(groups).float() / 448
    byte = (torch.log2(ratio).ceil().clamp(-127, 127) + 127).to(torch.uint8)
    byte = torch.where(ratio.isnan(), 255, torch.where(ratio.isinf(), 254, byte))
    factor = torch.where(byte == 255, ratio, torch.where(byte <= 0, 1.0, torch.exp2(127 - byte.float())))
    return fp8(groups * factor).flatten(-2), byte.squeeze(-1)


QUANTIZERS = {
    each.__name__: each
    for each in (
        *(int8_rows, int8_groups, int8_with_zero_point, int8_truncated, int4_in_int8),
        *(fp8_rows, fp8_groups, fp8_for_training, mx, mx_rounded_up),
        *(power_of_two, power_of_two_in_own_type, power_of_two_from_bits),
    )
}


def awkward_rows(dtype, columns=128):
    """Rows of many magnitudes, and then rows of zeros, of one sign, and with an infinity or a NaN."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(16, columns, generator=generator) * torch.logspace(-6, 3, 16).unsqueeze(-1)
    special = torch.randn(6, columns, generator=generator)
    special[0], special[1], special[2] = 0, special[1].abs(), -special[2].abs()
    special[3, 5], special[4, 40], special[5, 0] = torch.inf, torch.nan, 448
    return torch.cat([x, special]).to(dtype)


def assert_same_bits(found, expected, x):
    """Integers are compared only for finite rows of `x`, since PyTorch's cast of a NaN is undefined."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        rows = x.isfinite().all(-1) if theirs.dtype is torch.int8 else ...
        torch.testing.assert_close(ours.float()[rows], theirs.float()[rows], rtol=0, atol=0, equal_nan=True)
