"""Norms, quantisers and rotary embeddings as models write them, for the mutation test to start from.

A parameter's name gives its tensor: x, r and z are activations, w and b have one value for each column,
cos and sin one for each position and column, s is an f32 tensor with no axes, and m and u are square weights.
"""

import torch
import torch.nn.functional as F

N, EPS, FP8 = 32, 1e-5, torch.float8_e4m3fn


def mean(x):
    return x.mean(-1, keepdim=True)


def amax(v):
    return v.abs().amax(-1, keepdim=True)


def rms(x):
    wide = x.float()
    return wide * torch.rsqrt(mean(wide.pow(2)) + EPS)


def int8(scaled):
    return scaled.round().clamp(-128, 127).to(torch.int8)


def fp8(scaled):
    return scaled.clamp(-448, 448).to(FP8)


def llama(x, w):
    return w * rms(x).to(x.dtype)


def gemma(x, w):
    return (rms(x) * (1 + w.float())).type_as(x)


def pre_norm(x, r, w):
    total = x + r
    return llama(total, w), total


def scaled_residual(x, r, w, s):
    total = torch.add(r * 0.2217, x * s + 0.3, alpha=0.7)
    return F.rms_norm(total, (N,), w, EPS), total


def sum_of_squares(x, w):
    wide = x.float()
    return (wide / torch.sqrt((wide * wide).sum(-1, keepdim=True) / x.size(-1) + EPS) * w).type_as(x)


def scaled_terms(x, w):
    wide = x.float()
    return wide * w * ((wide.abs() * wide.abs() / N).sum(-1).unsqueeze(-1) + EPS).pow(-0.5)


def two_norm(x, w):
    wide = x.float()
    return w * (wide / (torch.linalg.vector_norm(wide, 2, -1, keepdim=True) * N**-0.5))


def built_in_layer_norm(x, r, w, b):
    return F.layer_norm(x + r, (N,), w, b, EPS)


def cohere(x, w):
    wide = x.float()
    centre = mean(wide)
    variance = mean((wide - centre).pow(2))
    return (w.float() * ((wide - centre) * torch.rsqrt(variance + EPS))).to(x.dtype)


def bert(x, w, b):
    centred = x.float() - mean(x.float())
    return centred / torch.sqrt(mean(centred * centred) + EPS) * w + b


def from_variance(x, w, b):
    wide = x.float()
    return (wide - mean(wide)) * (wide.var(-1, correction=0, keepdim=True) + EPS).rsqrt() * w + b


def one_pass_variance(x, w):
    wide = x.float()
    centre = mean(wide)
    return (wide - centre) * (((mean(wide * wide) - centre * centre).clamp(min=0) + EPS).rsqrt() * w)


def gated(x, z, w):
    return llama(x * F.silu(z), w) * torch.sigmoid(z)


def adaln(x, w, b):
    return F.layer_norm(x, (N,)) * (1 + w) + b


def int8_per_token(x, w):
    v = llama(x, w).float()
    scale = amax(v) / 127
    return int8(v / scale), scale


def int8_by_inverse(x):
    v = x.float()
    largest = amax(v).clamp(min=1e-5)
    return int8(v * (127 / largest)), (largest / 127).squeeze(-1)


def int8_smoothed(x, w, b):
    v = llama(x, w).float() * b.float()
    scale = amax(v) / 127
    scale = torch.where(scale == 0, 1.0, scale)
    return int8(v / scale), scale


def int8_unless_positive(x):
    v = x.float()
    largest = amax(v)
    scale = torch.where(largest > 0, largest / 127, 1.0)
    return int8(v / scale), scale


def int8_static(x, s):
    return int8(rms(x) * (1 / s))


def fp8_per_token(x):
    v = rms(x)
    scale = amax(v) / 448
    return fp8(v / scale), scale


def fp8_bounded(x, w):
    v = llama(x, w).float()
    scale = (v.abs().max(-1, keepdim=True)[0].clamp(max=2) / 448).clamp(min=1 / (448 * 512))
    return fp8(v / scale), scale


def fp8_groups(x, z):
    groups = (F.silu(z) * x).float().unflatten(-1, (-1, 16))
    scale = amax(groups).clamp(min=1e-4) / 448
    return (groups / scale).to(FP8).flatten(-2), scale.squeeze(-1)


def fp8_static(x, r, w, s):
    total = x + r
    return fp8(llama(total, w).float() / s), total


def int8_from_both_ends(x, w):
    y = llama(x, w)
    low, high = y.amin(-1, keepdim=True).clamp(max=0), y.amax(-1, keepdim=True).clamp(min=0)
    scale = (torch.maximum(-low, high) / 127.5).clamp(min=1e-4)
    return int8(y * (1 / scale.float())), scale


def fp8_power_of_two(x):
    groups = x.unflatten(-1, (-1, 16))
    scale = torch.exp2(torch.log2(amax(groups).float().clamp(min=1e-4) / 448).ceil())
    return fp8(groups / scale).flatten(-2), scale.squeeze(-1)


def rope(x, w, cos, sin):
    q = llama(x, w)
    return q * cos + torch.cat((-q[..., N // 2 :], q[..., : N // 2]), -1) * sin


def rope_interleaved(x, w, cos, sin):
    q = llama(x, w)
    return q * cos + torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2) * sin


def l2_with_floor(x, w):
    return F.normalize(x.float(), dim=-1, eps=0.01) * N**0.5 * w


def l2_under_root(x):
    wide = x.float()
    return wide * torch.rsqrt((wide * wide).sum(-1, keepdim=True) + EPS)


def clamped_swiglu(x):
    gate, up = x[..., ::2].clamp(max=1.5), x[..., 1::2].clamp(-1.5, 1.5)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def leaky_gate(x, z):
    return torch.where(z >= 0.3, z, z * 0.1) * x


def rope_of_halves(x, cos, sin):
    a, b, c, s = x[..., : N // 2], x[..., N // 2 :], cos[..., : N // 2], sin[..., : N // 2]
    return torch.cat((a * c - b * s, b * c + a * s), -1)


def rope_on_a_part(x, w, cos, sin):
    q, c, s = llama(x, w), cos[..., :4], sin[..., :4]
    a, b = q[..., 0:8:2], q[..., 1:8:2]
    return torch.cat((torch.stack((a * c - b * s, b * c + a * s), -1).flatten(-2), q[..., 8:]), -1)


def projected(x, r, w, m, u, b):
    total = r + F.linear(x, m, b)
    return F.linear(llama(total, w), u), total


def gated_mlp(x, w, m, u):
    y = llama(x, w)
    return F.silu(y @ m.t()) * F.linear(y, u)


def packed_gate(x, m, b):
    both = F.linear(x, m, b)
    return F.gelu(both[..., : N // 2]) * both[..., N // 2 :]


def int8_weight(x, m, w):
    return F.linear(x, int8(m * 30).to(x.dtype)) * w


def fp8_product(x, m, s):
    return torch._scaled_mm(fp8(x).flatten(0, 1), fp8(m).t(), s, s * 2, out_dtype=torch.bfloat16)


PRODUCTS = (projected, gated_mlp, packed_gate, int8_weight, fp8_product)
"""These are raised only under `norm.take = "all"`, in 16 bits."""
WITHOUT_NORM = (clamped_swiglu, leaky_gate, rope_of_halves)
"""These are raised only under `norm.take = "rows"`."""
SPELLINGS = [
    *(l2_with_floor, l2_under_root, rope_on_a_part, *WITHOUT_NORM, *PRODUCTS),
    *(llama, gemma, pre_norm, scaled_residual, sum_of_squares, scaled_terms, two_norm, gated, adaln),
    *(built_in_layer_norm, cohere, bert, from_variance, one_pass_variance, rope, rope_interleaved),
    *(int8_per_token, int8_by_inverse, int8_smoothed, int8_unless_positive, int8_static),
    *(fp8_per_token, fp8_bounded, fp8_groups, fp8_static, fp8_power_of_two, int8_from_both_ends),
]
OVERFLOW_TO_NAN = (one_pass_variance, built_in_layer_norm, adaln)
"""PyTorch's variance is NaN in these if it overflows f32, and a kernel's is infinite, as documented."""
