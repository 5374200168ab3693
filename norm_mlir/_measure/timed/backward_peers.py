"""Calls the peers' backward passes in the way that their autograd nodes do.

No forward pass is timed. Nor, on a GPU, is autograd's engine, which would launch on another stream than the
one that a graph is recording.
"""

import importlib
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch.nn import functional

from norm_mlir._measure.timed.operands import Binder, Tensors
from norm_mlir._measure.timed.timing import Call
from norm_mlir._measure.variants import Variant


def by_aten(centred: bool, dy: torch.Tensor, x: torch.Tensor, *others: torch.Tensor) -> Tensors:
    """Runs the ATen ops that autograd runs on a GPU, and that it gives Inductor to compile."""
    aten, columns = torch.ops.aten, [x.shape[-1]]
    if centred:
        mean, rstd, weight, *dtotal = others
        # The op reads only the bias's shape and type, so the weight can stand in for it.
        dx, *sums = aten.native_layer_norm_backward(dy, x, columns, mean, rstd, weight, weight, [True] * 3)
    else:
        rstd, weight, *dtotal = others
        dx, *sums = aten._fused_rms_norm_backward(dy, x, columns, rstd, weight, [True] * 2)
    return (dx + dtotal[0] if dtotal else dx, *sums)


def eager(variant: Variant, operands: Tensors) -> Call:
    if operands[0].is_cuda:
        return partial(by_aten, variant.centred, *operands)
    # The CPU has no one op for RMSNorm's backward pass, so the engine has to walk a graph.
    given = dict(zip(variant.roles, operands))
    roles = ("x", "weight", "weight")[: 2 + variant.centred]
    x, *affine = leaves = [given[role].detach().requires_grad_() for role in roles]
    norm: Callable[..., torch.Tensor] = functional.layer_norm if variant.centred else functional.rms_norm
    outputs = [norm(x, x.shape[-1:], *affine, eps=variant.eps), *[x] * variant.add]
    gradients = [given[role] for role in ("dy", "dtotal") if role in given]
    return partial(torch.autograd.grad, outputs, leaves, gradients, retain_graph=True)


def liger(ops: ModuleType, variant: Variant) -> Binder:
    """Binds Liger's backward pass. A forward pass over one row gives it its launch settings.

    dx gets new memory, as ours does.
    """

    def rmsnorm(operands: Tensors) -> Call:
        dy, x, rstd, weight = operands
        *_, block, warps, mode = ops.rms_norm_forward(x[:1], weight, variant.eps, 0.0, "gemma", None)
        settings = (0.0, mode, block, warps, False, None)
        return partial(ops.rms_norm_backward, dy, x, weight, rstd.flatten(), *settings)

    def rmsnorm_add(operands: Tensors) -> Call:
        dy, total, rstd, weight, dtotal = operands
        forward = ops.fused_add_rms_norm_forward(total[:1], total[:1], weight, variant.eps, 0.0, "gemma")
        *_, block, warps, stages, mode = forward
        arguments = (dy, dtotal, total, weight, rstd.flatten(), 0.0, mode, block, warps, stages, False)
        return lambda: ops.fused_add_rms_norm_backward(*arguments)[1:]  # It returns dx twice.

    def layernorm(operands: Tensors) -> Call:
        dy, x, mean, rstd, weight = operands
        return partial(ops.layer_norm_backward, dy, x, weight, weight, mean.flatten(), rstd.flatten())

    return layernorm if variant.centred else rmsnorm_add if variant.add else rmsnorm


def aiter(variant: Variant) -> Binder | None:
    """Binds AITER's backward pass. Only its Triton kernels have one, and it ignores the sum's gradient."""
    if variant.centred or variant.add:
        return None
    backward = importlib.import_module("aiter.ops.triton.normalization.rmsnorm")._rmsnorm_backward

    def bind(operands: Tensors) -> Call:
        dy, x, rstd, weight = operands
        return partial(backward, dy, x, weight, rstd.flatten())

    return bind
