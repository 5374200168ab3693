"""The autograd functions of a norm and its residual add: one kernel forward, and one backward."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._api.request import Options, request, types_of
from norm_mlir.torch._execution.call import call
from norm_mlir.torch._execution.custom_ops import KERNEL, define_with_autograd
from norm_mlir.torch._execution.description import describe_layer
from norm_mlir.torch._execution.dispatcher import may_skip_dispatcher
from norm_mlir.torch._execution.launch import Tensors, allocate, launch_and_remember, repeat

Gradients = tuple[torch.Tensor | None, ...]

_OP_OPTIONS = ("norm", "eps", "residual_dtype", "round_sum", "weight_offset", "round_before_weight", "dtype")
"""The field of `Options` behind each argument of `NORM` that follows its tensors."""


def _save_for_backward(ctx: Any, inputs: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
    """Saves the tensors and options that the backward kernel needs."""
    x, residual, weight, _, options = inputs
    statistics = results[1 if residual is None else 2 :]
    ctx.options, ctx.dtypes = options, (x.dtype, None if residual is None else residual.dtype)
    if residual is not None and (options.round_sum or results[1].dtype == torch.float32):
        x, residual = results[1], None  # Otherwise the sum that the norm saw is stored nowhere.
    ctx.save_for_backward(x, residual, weight, *statistics)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, run: Callable[..., Tensors], dy: Any, others: Sequence[Any]) -> Gradients:
    """Returns a gradient for each of a norm's arguments. `run` launches the backward kernel."""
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
    layer = {
        "norm": options.norm,
        "weight_offset": options.weight_offset,
        "round_before_weight": options.round_before_weight,
        "dx_dtypes": dx_dtypes,
        "sums": sums,
    }
    found = dict(zip((*dx_dtypes, *sums), run(given, layer)))
    return *map(found.get, (*dtypes, "weight", "bias")), None


def _refuse_tangents(ctx: Any, *tangents: Any) -> Any:
    raise NormError("an argument has a tangent, which kernels do not carry forward")


class _Norm(torch.autograd.Function):
    """Returns y, the sum if there is a residual, and the statistics. Weight and bias have one type."""

    jvp = staticmethod(_refuse_tangents)

    @staticmethod
    def forward(ctx: Any, x: Any, residual: Any, weight: Any, bias: Any, options: Options) -> Any:
        results = call(request, options, (x, residual, weight, bias), None)
        _save_for_backward(ctx, (x, residual, weight, bias, options), results)
        trains_sum = residual is not None and any(ctx.needs_input_grad[:2])
        ctx.mark_non_differentiable(*results[2 if trains_sum else 1 :])
        return results

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor | None, *others: torch.Tensor | None) -> Gradients:
        if torch.is_grad_enabled():
            raise NormError("create_graph is True, but a norm's kernels give no second derivative")
        return _gradients(ctx, _run, dy, others)


class _TransformedNorm(torch.autograd.Function):
    """Does what `_Norm` does, in the form that `torch.func` needs. This form costs more host time."""

    generate_vmap_rule = True
    jvp = staticmethod(_refuse_tangents)

    @staticmethod
    def forward(x: Any, residual: Any, weight: Any, bias: Any, options: Callable[[], Options]) -> Any:
        """Takes the options as a function, because a transform would flatten a tuple into its items."""
        return call(request, options(), (x, residual, weight, bias), None)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _save_for_backward(ctx, (*inputs[:-1], inputs[-1]()), output)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor | None, *others: torch.Tensor | None) -> Gradients:
        def run(given: Mapping[str, torch.Tensor], layer: Mapping[str, Any]) -> Any:
            return _LastDerivative.apply(describe_layer(types_of(given), **layer), *given.values())  # type: ignore[no-untyped-call]

        return _gradients(ctx, run, dy, others)


class _LastDerivative(torch.autograd.Function):
    """Runs a backward kernel under `torch.func`, and raises only if its result is differentiated.

    `torch.func` records a graph of the backward pass whether or not a second derivative is wanted.
    """

    generate_vmap_rule = True
    jvp = staticmethod(_refuse_tangents)

    @staticmethod
    def forward(text: str, *inputs: torch.Tensor) -> Any:
        return tuple(KERNEL(text, list(inputs), []))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NormError("a norm's gradient is differentiated, but its kernels give no second derivative")


def _run(given: Mapping[str, torch.Tensor], layer: Mapping[str, Any]) -> Tensors:
    """Launches the backward kernel that has the options `layer`. A repeated call skips building its IR."""
    inputs, label = list(given.values()), (*given, *layer.values())
    if is_compiling() or inputs[0].is_meta or not may_skip_dispatcher(inputs):
        return list(KERNEL(describe_layer(types_of(given), **layer), inputs, []))
    if results := repeat(label, inputs, None):
        return results
    text = describe_layer(types_of(given), **layer)
    return launch_and_remember(label, text, inputs, None, allocate(text, inputs))


def differentiable(x: Any, residual: Any, weight: Any, bias: Any, options: Options) -> Sequence[torch.Tensor]:
    """Runs a norm under autograd, and returns y, the sum if there is a residual, and the statistics.

    `options` must set `return_stats`, and otherwise only the fields in `_OP_OPTIONS`.
    """
    if bias is not None and not are_alike(weight, bias):
        request(options, (x, residual, weight, bias), trains=True)
        # dweight and dbias have one type. Autograd narrows and sums these small tensors afterwards.
        weight = torch.ones_like(bias) if weight is None else weight
        weight, bias = torch.broadcast_tensors(weight.float(), bias.float())  # type: ignore[no-untyped-call]
    results: Sequence[torch.Tensor]
    if torch._C._are_functorch_transforms_active():
        results = _TransformedNorm.apply(x, residual, weight, bias, lambda: options)  # type: ignore[no-untyped-call]
        first_statistic = 1 if residual is None else 2
        return (*results[:first_statistic], *(each.detach() for each in results[first_statistic:]))
    results = _Norm.apply(x, residual, weight, bias, options)  # type: ignore[no-untyped-call]
    return results


def are_alike(weight: Any, bias: Any) -> bool:
    """Returns whether both are tensors of one dtype and one shape."""
    are_tensors = isinstance(weight, torch.Tensor) and isinstance(bias, torch.Tensor)
    return are_tensors and (weight.dtype, weight.shape) == (bias.dtype, bias.shape)


def _norm(x: Any, residual: Any, weight: Any, bias: Any, *options: Any) -> Tensors:
    return list(differentiable(x, residual, weight, bias, _named(*options)))


def _named(*options: Any) -> Options:
    return Options(**dict(zip(_OP_OPTIONS, options, strict=True)), return_stats=True)


def kernels_of(
    x: Any, residual: Any, weight: Any, bias: Any, *options: Any
) -> Iterator[tuple[str, list[Any]]]:
    """Yields the forward and the backward kernel of a call of `NORM`, each with the shapes of its inputs."""
    named, tensors = _named(*options), (x, residual, weight, bias)
    yield request(named, tensors, trains=True).text, [each.shape for each in tensors if each is not None]
    per_row = (*x.shape[:-1], 1)
    rows = types_of({"x": x, "dy": x})
    statistics = [
        (role, (*rows[0][1][:-1], 1), torch.float32) for role in ("mean", "rstd")[named.norm == "rmsnorm" :]
    ]
    weights = {} if weight is None else {"weight": weight}
    # A number of rows that depends on the data cannot be compared with the most that a sum takes.
    sums = () if has_free_unbacked_symbols(x.shape) else tuple(weights)
    inputs = (*rows, *statistics, *types_of(weights))
    text = describe_layer(inputs, norm=named.norm, dx_dtypes=(x.dtype,), sums=sums)
    yield text, [x.shape, x.shape, *[per_row] * len(statistics), *(each.shape for each in weights.values())]


# Dynamo keeps this op whole, and AOTAutograd then traces it into two calls of `norm_mlir::kernel`.
NORM = define_with_autograd(
    "norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, str kind, float? eps, "
    "ScalarType? residual_dtype, bool round_sum, float weight_offset, ScalarType? round_before_weight, "
    "ScalarType? dtype) -> Tensor[]",
    _norm,
)
