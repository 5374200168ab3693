"""Computes the variants in plain PyTorch, for the eager and Inductor peers."""

from typing import NamedTuple

import torch
from torch.nn import functional

from norm_mlir._measure.variants import GROUPS, Variant
from norm_mlir.dialect.types import E2M1, I8
from norm_mlir.torch._execution.arrays import DTYPES

_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_E8M0_BIAS = 127


class Formula(NamedTuple):
    """A variant's settings as plain values, which Dynamo can trace."""

    variant: Variant
    roles: tuple[str, ...]
    native: bool
    """Whether to call PyTorch's own RMSNorm kernel. Inductor does best with the arithmetic spelt out."""
    codes: torch.dtype | None
    qmax: float

    @staticmethod
    def of(variant: Variant, native: bool) -> "Formula":
        codes = variant.codes
        qmax = codes.limits[1] if codes and codes.limits else 0
        dtype = None if codes is None else torch.uint8 if codes is E2M1 else DTYPES[codes]
        return Formula(variant, tuple(variant.roles), native, dtype, qmax)


def evaluate(formula: Formula, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    variant, given = formula.variant, dict(zip(formula.roles, tensors))
    x, weight = given["x"], given.get("weight", given["x"])
    total = x + given["residual"] if variant.add else x
    saved: list[torch.Tensor] = []
    if variant.swiglu:
        y = functional.silu(given["gate"]) * x
    elif variant.l2:
        y = functional.normalize(x if formula.native else x.float(), dim=-1, eps=variant.eps)
    elif variant.channels:
        image, bias = x.view(len(x), variant.channels, -1), given["bias"].flatten()
        y = functional.silu(functional.group_norm(image, GROUPS, weight.flatten(), bias, variant.eps))
        y = y.view(x.shape)
    elif variant.centred:
        y, *saved = torch.native_layer_norm(total, x.shape[-1:], weight, given["bias"], variant.eps)
    elif not formula.native:
        wide = total.float()
        y = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + variant.eps) * weight
    elif variant.rope:
        y = functional.rms_norm(total, x.shape[-1:], None, variant.eps) * weight
    else:
        y = functional.rms_norm(total, x.shape[-1:], weight, variant.eps)
    if variant.rope:
        cos, sin = given["table"][given["positions"][..., 0]].chunk(2, -1)
        if not formula.native:  # Inductor does far better out of place, and with no `cat`.
            halves, sign = torch.unflatten(y, -1, (2, -1)), torch.arange(-1, 2, 2, device=y.device)[:, None]
            turned = halves * cos.unsqueeze(-2) + halves.flip(-2) * sign * sin.unsqueeze(-2)
            return (turned.flatten(-2).to(x.dtype),)
        first, second = y.chunk(2, -1)
        turned = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        return (turned if variant.stores else x.copy_(turned),)
    results = [y.to(x.dtype)] if formula.codes is None else _quantise(formula, y.float(), given)
    return (*results, *([total] if variant.stores_sum else []), *(saved if variant.statistics else []))


def _quantise(formula: Formula, y: torch.Tensor, given: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    variant = formula.variant
    if variant.static:
        return [_encode(formula, (y * given["scale"].reciprocal()).clamp(-formula.qmax, formula.qmax))]
    if variant.smooth:
        y = y * given["smooth"]
    if variant.group:
        y = y.reshape(len(y), -1, variant.group)
    scale = stored = y.abs().amax(-1, keepdim=True) / formula.qmax
    if variant.mx:
        exponent = scale.log2().ceil()
        scale, stored = exponent.exp2(), (exponent + _E8M0_BIAS).to(torch.uint8)
    codes = _encode(formula, y * scale.reciprocal())  # No element exceeds qmax, so nothing is clamped.
    return [codes.flatten(-2), stored.squeeze(-1)] if variant.group else [codes, stored]


def _encode(formula: Formula, scaled: torch.Tensor) -> torch.Tensor:
    if formula.variant.codes is E2M1:
        magnitude, nibbles = scaled.abs(), (scaled < 0).to(torch.uint8) * 8
        for midpoint in _E2M1_MIDPOINTS:
            nibbles = nibbles + (magnitude > midpoint)
        return nibbles[..., ::2] + nibbles[..., 1::2] * 16
    if formula.variant.codes is I8:
        scaled = scaled.round()
    return scaled.to(formula.codes)
