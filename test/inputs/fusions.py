"""Fusions written in plain PyTorch, each with the norm ops of the one kernel that it must become."""

import inspect
from typing import NamedTuple

import torch
import torch.nn.functional as F

BATCH, SEQ, HEADS, N = 2, 5, 3, 64
BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
ROWS = (BATCH, SEQ, N)
INPUTS = {
    **dict.fromkeys(("x", "z", "r"), (ROWS, BF16)),
    **dict.fromkeys(("w", "b"), ((N,), BF16)),
    **dict.fromkeys(("cos", "sin"), (ROWS, BF16)),
    "stream": (ROWS, F32),
    "packed": ((BATCH, SEQ, 2 * N), BF16),
    "modulation": ((BATCH, 2 * N), BF16),
    "q": ((BATCH, SEQ, HEADS, N), BF16),
    "matrix": ((N, N), BF16),
    "gain": ((), BF16),
}
"""By the name of a function's parameter."""


class Fusion(NamedTuple):
    function: object
    kernel: str

    def inputs(self):
        generator = torch.Generator().manual_seed(0)
        described = [INPUTS[name] for name in inspect.signature(self.function).parameters]
        return tuple(torch.randn(shape, generator=generator).to(dtype) for shape, dtype in described)


def rms(x):
    wide = x.float()
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)


def llama(x, w):
    return w * rms(x).to(w.dtype)


def gemma(x, w):
    return (rms(x) * (1 + w.float())).type_as(x)


def to_fp8(v, group=N):
    groups = v.float().unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return (groups / scale).to(FP8).flatten(-2), scale.squeeze(-1)


def adaln(x, modulation):
    scale, shift = modulation[:, None].chunk(2, -1)
    return F.layer_norm(x, (N,)) * (1 + scale) + shift


def scaled_residual(x, r, w):
    total = r + x * 0.22
    return llama(total, w), total


def sandwich(x, r, w, b):
    total = r + gemma(x, w)
    return gemma(total, b), total


def swiglu_of_halves(packed):
    gate, up = packed.chunk(2, -1)
    return to_fp8(F.silu(gate) * up, 32)


def f32_residual(x, stream, w):
    total = x + stream
    return llama(total.to(x.dtype), w), total


def unrounded_sum(x, r, w):
    total = x.float() + r.float()
    return llama(total, w), total.to(x.dtype)


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def rotate_pairs(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def rope(q, cos, sin, rotate, axis):
    return q * cos.unsqueeze(axis) + rotate(q) * sin.unsqueeze(axis)


def grouped_gate(x, z, w):
    groups = (x.float() * F.silu(z.float())).view(BATCH, SEQ, 4, -1)
    return w * rms(groups).view(ROWS).to(x.dtype)


FUSIONS = {
    "gate_before": Fusion(lambda x, z, w: llama(x.float() * F.silu(z.float()), w), "rmsnorm"),
    "gate_after": Fusion(lambda x, z, w: llama(x, w) * F.silu(z), "rmsnorm"),
    "grouped_gate": Fusion(grouped_gate, "rmsnorm"),
    "adaln": Fusion(adaln, "layernorm"),
    "scaled_residual": Fusion(scaled_residual, "add_rmsnorm"),
    "norm_add_norm": Fusion(sandwich, "rmsnorm_add_rmsnorm"),
    "swiglu_quant": Fusion(lambda x, z: to_fp8(F.silu(z) * x), "quant"),
    "swiglu_of_halves": Fusion(swiglu_of_halves, "quant"),
    "gate_between": Fusion(lambda x, z, w: to_fp8(llama(x, w) * z.sigmoid(), 16), "rmsnorm_quant"),
    "bias_before": Fusion(lambda x, b, r, w: llama(x + b + r, w), "add_rmsnorm"),
    "f32_residual": Fusion(f32_residual, "add_rmsnorm"),
    "unrounded_sum": Fusion(unrounded_sum, "add_rmsnorm"),
    "gelu": Fusion(lambda x, z, w: F.gelu(llama(F.gelu(x, approximate="tanh"), w).relu()) * z, "rmsnorm"),
    "functions": Fusion(lambda x, gain: (rms(x.exp() - gain).abs() + 1).log().sqrt().tanh() / 3, "rmsnorm"),
    "rope": Fusion(lambda q, w, cos, sin: rope(llama(q, w), cos, sin, rotate_half, 2), "rmsnorm_rotate"),
    "rope_interleaved": Fusion(
        lambda q, w, cos, sin: rope(llama(q, w), cos, sin, rotate_pairs, 2), "rmsnorm_rotate"
    ),
    "rope_after_transpose": Fusion(
        lambda q, w, cos, sin: rope(llama(q, w).transpose(1, 2), cos, sin, rotate_half, 1), "rmsnorm_rotate"
    ),
    "three_axes_move": Fusion(lambda q, w, z: llama(q, w).permute(2, 0, 1, 3) * z, "rmsnorm"),
}


def agreement(found, expected):
    """The least share, over the results, of elements that differ by f32 noise at most."""
    found, expected = ([each] if torch.is_tensor(each) else each for each in (found, expected))
    assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
    close = (torch.isclose(a.double(), b.double(), rtol=2e-5, atol=2e-6) for a, b in zip(found, expected))
    return min(each.double().mean().item() for each in close)
