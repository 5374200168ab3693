"""Runs `rms_norm` and `layer_norm` when the call needs a gradient.

The backward kernels cover the residual add, the norm, the weight and the bias. Any other step is recorded for
autograd as PyTorch's own ops. The values still come from the kernel that a call without gradients launches,
so both calls give the same bits.
"""

from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn.functional import silu

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._api.autograd import NORM, are_alike, differentiable
from norm_mlir.torch._api.checks import check_choice
from norm_mlir.torch._api.request import ROLES, Options, request, specialized
from norm_mlir.torch._execution.call import call
from norm_mlir.torch._execution.custom_ops import define_with_autograd
from norm_mlir.torch._execution.dispatcher import needs_gradient


def train(values: tuple[Any, ...], tensors: tuple[Any, ...], out: Any) -> Any:
    """Runs a call under autograd. `values` and `tensors` are the same as for `request`."""
    options = Options(*values)
    x, residual, weight, bias, smooth, scale, x_bias, gate, *_ = tensors
    if options.quant is not None or out is not None:
        names = [role for role, each in zip(ROLES, tensors) if needs_gradient(each)]
        if not names:  # Dynamo could not tell. The op itself refuses a gradient.
            return call(request, values, tensors, out)
        name = names[0]
        obstacle = "a tensor in out" if options.quant is None else "a quantised result"
        raise NormError(f"{name} needs a gradient, which {obstacle} cannot carry; call under torch.no_grad()")
    check_choice("return_stats", options.return_stats, (False, True))
    is_bare = smooth is scale is x_bias is gate is options.activation is None
    # A weight and bias of different types are widened, which can change a GPU's schedule and order of sums.
    is_bare = is_bare and (bias is None or are_alike(weight, bias))
    if is_bare and not is_compiling():  # The forward kernel's first call checks the arguments.
        results = differentiable(x, residual, weight, bias, options._replace(return_stats=True))
    else:
        request(values, tensors, trains=True)
        results = _composed(options, x, residual, weight, bias, x_bias, gate)
        if not is_bare:
            results = _with_values_of_one_kernel(results, options, tensors)
    if options.return_stats:
        return tuple(results)
    return results[0] if residual is None else (results[0], results[1])


class _Substitute(torch.autograd.Function):
    """Returns the values of its second argument, and passes their gradient to its first."""

    generate_vmap_rule = True

    @staticmethod
    def forward(carrier: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return value.detach()  # A new tensor on the same memory, which unlike a view the caller may write.

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


# Dynamo keeps an op whole, but under vmap it would inline the function and lose the gradient.
_SUBSTITUTE = define_with_autograd("substitute(Tensor carrier, Tensor value) -> Tensor", _Substitute.apply)


def _with_values_of_one_kernel(
    composed: list[torch.Tensor], options: Options, tensors: tuple[Any, ...]
) -> list[torch.Tensor]:
    """Gives y and the statistics the values of the fused kernel, and keeps the gradients of `composed`.

    The values differ because PyTorch's silu, and a row that is read in f32, round differently.
    """
    detached = tuple([None if each is None else each.detach() for each in tensors])
    results = call(request, options, detached, None)
    y, *others = results if isinstance(results, tuple) else [results]
    totals = composed[1 : 1 if tensors[1] is None else 2]
    return [_SUBSTITUTE(composed[0], y), *totals, *others[len(totals) :]]


def _composed(
    options: Options, x: Any, residual: Any, weight: Any, bias: Any, x_bias: Any, gate: Any
) -> list[torch.Tensor]:
    """Computes the results with `NORM` for the norm itself, and PyTorch's ops for the steps around it."""
    dtype, stored, totals = options.dtype or x.dtype, options.residual_dtype, []
    if residual is not None:
        stored = stored or torch.promote_types(x.dtype, residual.dtype)
    if x_bias is not None:
        x = x.float() + x_bias.float()
    if options.gate_first:
        if residual is not None:
            x = x.float() + residual.float()
            totals = [x.to(stored)]
            x, residual, stored = totals[0] if options.round_sum else x, None, None
        x, gate = x.float() * silu(gate.float()), None
    eps, offset = specialized(options.eps), specialized(options.weight_offset)
    y_dtype = dtype if gate is None and not options.activation else torch.float32
    settings = options.norm, eps, stored, options.round_sum, offset, options.round_before_weight, y_dtype
    y, *others = NORM(x, residual, weight, bias, *settings)
    if options.activation:
        y = silu(y)
    if gate is not None:
        y = y * silu(gate.float())
    return [y.to(dtype), *totals, *others]
