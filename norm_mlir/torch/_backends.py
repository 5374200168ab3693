"""The `torch.compile` backends "norm" and "norm_eager"."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch.fx.experimental.symbolic_shapes import guard_scalar

from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.lowering import environment
from norm_mlir.passes.raising.take import ALL, NORMS
from norm_mlir.passes.targets import find_target
from norm_mlir.passes.targets.records import Heuristics
from norm_mlir.torch._compile.before_autograd import rewrite_before_autograd
from norm_mlir.torch._compile.buildable import refusal_of_gpu, target_for
from norm_mlir.torch._compile.editing import typical, value_of
from norm_mlir.torch._compile.hidden_norms import report_fast_paths, report_skipped_checkpoints
from norm_mlir.torch._compile.inductor import BackendPass, appended
from norm_mlir.torch._compile.inference import Settings, rewrite
from norm_mlir.torch._compile.report import EXPLAIN_OPTION, F32_STATISTICS_OPTION, TAKE_OPTION, GraphReport
from norm_mlir.torch._compile.trace_aten import name_of

_HOOK = "post_grad_custom_pre_pass"

_OPTIONS = (F32_STATISTICS_OPTION, EXPLAIN_OPTION, TAKE_OPTION)

_ROOTS = ("rsqrt", "rsqrt_", "sqrt", "sqrt_", "pow", "pow_", "normalize")
_SOFTMAXES = ("softmax", "tanh", "max", "scaled_dot_product_attention")
_PRODUCTS = ("linear", "matmul", "mm", "addmm", "bmm", "scaled_dot_product_attention")
_STEPS_TO_ROOT = 4
"""The most nodes between a norm's constant and its root, as in `rsqrt((sum * c + eps).float())`."""


def with_inductor(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Compiles with Inductor and our pass. `options` may hold Inductor's options and ours."""
    from torch._inductor import config, list_mode_options

    heuristics = _heuristics(inputs)
    settings, chosen = _options(options, [*config.get_config_copy()], heuristics.take)
    if mode and mode not in list_mode_options():
        raise NormError(unknown("mode", mode, list_mode_options()))
    patches = {**(list_mode_options(mode) if mode else {}), **chosen}
    if settings.take == ALL and _has_only_few_rows(module, heuristics):
        patches.setdefault("shape_padding", False)
    ours = BackendPass(settings, _prepare(module, inputs, settings))
    patches[_HOOK] = appended(patches.get(_HOOK, getattr(config, _HOOK)), ours)
    return torch._dynamo.lookup_backend("inductor")(module, inputs, config_patches=patches)  # type: ignore[call-arg, arg-type]


def with_eager(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Replaces norms with our kernels, and runs the rest of the graph in eager PyTorch."""
    if mode:
        raise NormError(f"mode is '{mode}', but only the backend 'norm' has modes")
    settings, _ = _options(options, [], NORMS)
    reported = _prepare(module, inputs, settings)

    def forward(graph_module: fx.GraphModule, _: Sequence[Any]) -> Any:
        for part in graph_module.modules():  # The bodies of `cond` and its like are graphs of their own.
            if isinstance(part, fx.GraphModule):
                rewrite(part.graph, settings, reported)
                part.recompile()
        return make_boxed_func(graph_module.forward)

    def backward(graph_module: fx.GraphModule, _: Sequence[Any]) -> Any:
        return make_boxed_func(graph_module.forward)

    compiler = aot_autograd(fw_compiler=forward, bw_compiler=backward, keep_inference_input_mutations=True)
    return compiler(module, inputs)


def register() -> None:
    """Registers both backends by name, unless an installed package's entry points already have."""
    known = torch.compiler.list_backends()
    for name, backend in (("norm", with_inductor), ("norm_eager", with_eager)):
        if name not in known:
            torch._dynamo.register_backend(backend, name=name)


def _heuristics(inputs: Sequence[Any]) -> Heuristics:
    """Returns the heuristics of the first GPU among the inputs that is a target, or else the CPU's."""
    gpus = (each.device for each in inputs if isinstance(each, torch.Tensor) and each.is_cuda)
    targets = (target_for(device) for device in gpus if not refusal_of_gpu(device))
    return next(targets, find_target("cpu")).heuristics


def _has_only_few_rows(module: fx.GraphModule, heuristics: Heuristics) -> bool:
    """Returns whether the graph has products, and all have few enough rows or queries for us to take.

    Inductor must not pad those for the BLAS library, which would copy weights and hide what we match.
    """

    def is_few(product: fx.Node) -> bool:
        if (result := value_of(product)).requires_grad:
            return False
        if result.ndim > 2 and value_of(product.all_input_nodes[-1]).ndim > 2:
            return typical(result.shape[-2]) <= heuristics.tiles.most_queries
        return typical(math.prod(result.shape[:-1])) <= heuristics.linears.rows_taken

    products = [node for node in module.graph.nodes if name_of(node) in _PRODUCTS]
    return bool(products) and all(map(is_few, products))


def _options(
    options: Mapping[str, Any] | None, others: Sequence[str], default_take: str
) -> tuple[Settings, dict[str, Any]]:
    """Separates our own options from `others`, and refuses any that is neither."""
    chosen = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    for name in chosen:
        if name not in _OPTIONS and name not in others:
            raise NormError(unknown("option", name, [*_OPTIONS, *others]))
    f32_statistics, explain, take = (chosen.pop(name, None) for name in _OPTIONS)
    take = environment.take(take, TAKE_OPTION, default_take)
    return Settings(bool(f32_statistics), bool(explain), take), chosen


def _prepare(module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> set[str | None]:
    """Rewrites Dynamo's graph before autograd, and returns the stack traces of the norms that it left."""
    report = GraphReport("before autograd", settings.explains)
    report.check_devices(list(inputs))
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            _guard_on_epsilons(part, _ROOTS + _SOFTMAXES * (settings.take == ALL))
            report_fast_paths(part.graph, report)
    report_skipped_checkpoints(report)
    # Ops run here on fake tensors that need gradients, which a caller's saved-tensor hooks must not see.
    with _disable_saved_tensors_hooks_during_tracing():
        rewrite_before_autograd(module, settings.f32_statistics, report)
    report.issue(even_if_empty=False)
    return report.left_stacks


def _guard_on_epsilons(module: fx.GraphModule, roots: Sequence[str]) -> None:
    """Turns symbolic floats near `roots` into guarded constants, as an epsilon or a scale must be one."""
    for node in list(module.graph.nodes):
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymFloat) and value.node.has_hint() and _is_near_root(node, roots):
            _specialize(node, guard_scalar(value))
    module.recompile()


def _is_near_root(node: fx.Node, roots: Sequence[str]) -> bool:
    reached = {node}
    for _ in range(_STEPS_TO_ROOT):
        reached = {user for each in reached for user in each.users}
        if any(name_of(each) in roots for each in reached):
            return True
    return False


def _specialize(node: fx.Node, number: float) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda source: number if source is node else source
        )
