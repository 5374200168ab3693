"""`rms_norm` and `layer_norm` for a call that needs a gradient.

The kernels take the residual add, the norm, the weight and the bias. PyTorch's own ops do the rest, with the
same roundings.
"""

from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn.functional import silu

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._autograd import NORM, differentiable
from norm_mlir.torch._checks import check_choice
from norm_mlir.torch._request import ROLES, request, specialized
from norm_mlir.torch._variant import Options


def train(values: tuple[Any, ...], tensors: tuple[Any, ...], out: Any) -> Any:
    """Takes what `request` does."""
    options = Options(*values)
    x, residual, weight, bias, smooth, scale, x_bias, gate = tensors
    if options.quant is not None or out is not None:
        name = next(role for role, each in zip(ROLES, tensors) if getattr(each, "requires_grad", False))
        obstacle = "a tensor in out" if options.quant is None else "a quantised result"
        raise NormError(f"{name} needs a gradient, which {obstacle} cannot carry; call under torch.no_grad()")
    check_choice("return_stats", options.return_stats, (False, True))
    is_bare = smooth is scale is x_bias is gate is options.activation is None
    if is_bare and not is_compiling():  # The forward kernel's first call checks the arguments.
        results = differentiable(x, residual, weight, bias, options._replace(return_stats=True))
    else:
        request(values, tensors, trains=True)
        results = _composed(options, x, residual, weight, bias, x_bias, gate)
    if options.return_stats:
        return tuple(results)
    return results[0] if residual is None else (results[0], results[1])


def _composed(
    options: Options, x: Any, residual: Any, weight: Any, bias: Any, x_bias: Any, gate: Any
) -> list[torch.Tensor]:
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
    y, *others = NORM(
        x,
        residual,
        weight,
        bias,
        options.norm,
        specialized(options.eps),
        stored,
        options.round_sum,
        specialized(options.weight_offset),
        options.round_before_weight,
        dtype if gate is None and not options.activation else torch.float32,
    )
    if options.activation:
        y = silu(y)
    if gate is not None:
        y = y * silu(gate.float())
    return [y.to(dtype), *totals, *others]
