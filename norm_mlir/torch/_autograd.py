"""A norm with its residual add, as autograd sees it: one kernel forward, and one backward."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._call import call
from norm_mlir.torch._dispatcher import may_skip_dispatcher
from norm_mlir.torch._gradients import backward_variant
from norm_mlir.torch._launch import Tensors, allocate, launch_and_remember, repeat, repeat_recent
from norm_mlir.torch._ops import KERNEL, LIBRARY
from norm_mlir.torch._request import request, types_of
from norm_mlir.torch._variant import Options

Gradients = tuple[torch.Tensor | None, ...]


class _Norm(torch.autograd.Function):
    """Returns y, the sum if there is a residual, and the statistics. Weight and bias have one type."""

    @staticmethod
    def forward(ctx: Any, x: Any, residual: Any, weight: Any, bias: Any, options: Options) -> Any:
        results = call(request, options, (x, residual, weight, bias), None)
        statistics = results[1 if residual is None else 2 :]
        ctx.options, ctx.dtypes = options, (x.dtype, None if residual is None else residual.dtype)
        if residual is not None and (options.round_sum or results[1].dtype == torch.float32):
            x, residual = results[1], None  # Otherwise the sum that the norm saw is stored nowhere.
        ctx.save_for_backward(x, residual, weight, *statistics)
        ctx.mark_non_differentiable(*(statistics if any(ctx.needs_input_grad[:2]) else results[1:]))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor | None, *others: torch.Tensor | None) -> Gradients:
        if torch.is_grad_enabled():
            raise NormError("create_graph is True, but a norm's kernels give no second derivative")
        needed, options = ctx.needs_input_grad, ctx.options
        dtotal = None if ctx.dtypes[1] is None else others[0]
        if dy is None:
            return dtotal if needed[0] else None, dtotal if needed[1] else None, None, None, None
        x, residual, weight, *mean, rstd = ctx.saved_tensors
        dtypes = [dtype if is_needed else None for dtype, is_needed in zip(ctx.dtypes, needed)]
        dx_dtypes = tuple(dict.fromkeys(dtype for dtype in dtypes if dtype))
        sums = tuple(role for role, is_needed in zip(("weight", "bias"), needed[2:]) if is_needed)
        roles = {
            "x": x,
            "residual": residual,
            "dy": dy,
            "dtotal": dtotal if dx_dtypes else None,
            "mean": mean[0] if mean else None,
            "rstd": rstd,
            "weight": weight,
        }
        given = {role: tensor for role, tensor in roles.items() if tensor is not None}
        results = _run(given, options.weight_offset, options.round_before_weight, dx_dtypes, sums)
        found = dict(zip((*dx_dtypes, *sums), results))
        return *map(found.get, (*dtypes, "weight", "bias")), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NormError("an argument has a tangent, which kernels do not carry forward")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _text(*arguments: Any) -> str:
    return backward_variant(*arguments)


def _run(given: Mapping[str, torch.Tensor], *settings: Any) -> Tensors:
    """`settings` are those of `backward_variant`. A repeated call does not describe its kernel again."""
    inputs, label = list(given.values()), (*given, settings)
    if is_compiling() or inputs[0].is_meta or not may_skip_dispatcher(inputs):
        return list(KERNEL(_text(types_of(given), *settings), inputs, []))
    if results := repeat_recent(label, inputs) or repeat(label, inputs, None):
        return results
    text = _text(types_of(given), *settings)
    return launch_and_remember(label, text, inputs, None, allocate(text, inputs))


def differentiable(x: Any, residual: Any, weight: Any, bias: Any, options: Options) -> Sequence[torch.Tensor]:
    """`options` asks for the statistics, and for nothing that the op below has no argument for."""
    if torch._C._are_functorch_transforms_active():
        raise NormError("an argument needs a gradient inside a torch.func transform; use torch.autograd")
    if bias is not None and not _are_alike(weight, bias):
        request(options, (x, residual, weight, bias), trains=True)
        # dweight and dbias have one type. Autograd narrows and sums these small tensors afterwards.
        weight = torch.ones_like(bias) if weight is None else weight
        weight, bias = torch.broadcast_tensors(weight.float(), bias.float())  # type: ignore[no-untyped-call]
    results: Sequence[torch.Tensor] = _Norm.apply(x, residual, weight, bias, options)  # type: ignore[no-untyped-call]
    return results


def _are_alike(weight: Any, bias: Any) -> bool:
    are_tensors = isinstance(weight, torch.Tensor) and isinstance(bias, torch.Tensor)
    return are_tensors and (weight.dtype, weight.shape) == (bias.dtype, bias.shape)


def _norm(x: Any, residual: Any, weight: Any, bias: Any, *options: Any) -> Tensors:
    *leading, dtype = options
    chosen = Options(*leading)._replace(dtype=dtype, return_stats=True)
    return list(differentiable(x, residual, weight, bias, chosen))


# Dynamo keeps this op whole, and AOTAutograd then traces it into two calls of `norm_mlir::kernel`.
LIBRARY.define(
    "norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, str kind, float? eps, "
    "ScalarType? residual_dtype, bool round_sum, float weight_offset, ScalarType? round_before_weight, "
    "ScalarType? dtype) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("norm", _norm, "CompositeImplicitAutograd")
NORM: Any = torch.ops.norm_mlir.norm.default
