"""The `torch.compile` backends "norm" and "norm_eager"."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch.fx.experimental.symbolic_shapes import guard_scalar

from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.torch._before_autograd import rewrite_before_autograd
from norm_mlir.torch._expansion import name_of, needs_gradient
from norm_mlir.torch._inductor import InductorPass, appended
from norm_mlir.torch._rewrite import F32_STATISTICS_OPTION, rewrite, warn_at

_HOOK = "post_grad_custom_pre_pass"

_UNMATCHED = "not raised: this may be a norm that needs a gradient, but not all its steps can be followed"
_NORMS = ("layer_norm", "rms_norm")
_STATISTICS = ("mean", "sum", "var", "var_mean")
_ROOTS = ("rsqrt", "rsqrt_", "sqrt", "sqrt_", "pow", "pow_")
_STEPS_TO_ROOT = 4
"""How far in front of a root a float may be a norm's constant, as in `rsqrt((sum * c + eps).float())`."""


def with_inductor(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """`mode` and `options` are Inductor's, with `norm.f32_statistics` besides."""
    from torch._inductor import config, list_mode_options

    chosen = _options(options, [*config.get_config_copy()])
    f32_statistics = bool(chosen.pop(F32_STATISTICS_OPTION, False))
    ours = InductorPass(f32_statistics=f32_statistics)
    if mode and mode not in list_mode_options():
        raise NormError(unknown("mode", mode, list_mode_options()))
    patches = {**(list_mode_options(mode) if mode else {}), **chosen}
    patches[_HOOK] = appended(patches.get(_HOOK, getattr(config, _HOOK)), ours)
    _prepare(module, f32_statistics)
    return torch._dynamo.lookup_backend("inductor")(module, inputs, config_patches=patches)  # type: ignore[call-arg, arg-type]


def with_eager(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    if mode:
        raise NormError(f"mode is '{mode}', but only the backend 'norm' has modes")
    f32_statistics = bool(_options(options, []).get(F32_STATISTICS_OPTION))

    def forward(graph_module: fx.GraphModule, _: Sequence[Any]) -> Any:
        for part in graph_module.modules():  # The bodies of `cond` and its like are graphs of their own.
            if isinstance(part, fx.GraphModule):
                rewrite(part.graph, f32_statistics)
                part.recompile()
        return make_boxed_func(graph_module.forward)

    def backward(graph_module: fx.GraphModule, _: Sequence[Any]) -> Any:
        return make_boxed_func(graph_module.forward)

    _prepare(module, f32_statistics)
    compiler = aot_autograd(fw_compiler=forward, bw_compiler=backward, keep_inference_input_mutations=True)
    return compiler(module, inputs)


def register() -> None:
    """For a source tree that is not installed. Dynamo refuses a name that an entry point also has."""
    known = torch.compiler.list_backends()
    for name, backend in (("norm", with_inductor), ("norm_eager", with_eager)):
        if name not in known:
            torch._dynamo.register_backend(backend, name=name)


def _options(options: Mapping[str, Any] | None, others: Sequence[str]) -> dict[str, Any]:
    chosen = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    for name in chosen:
        if name != F32_STATISTICS_OPTION and name not in others:
            raise NormError(unknown("option", name, [F32_STATISTICS_OPTION, *others]))
    return chosen


def _prepare(module: fx.GraphModule, f32_statistics: bool) -> None:
    """What cannot wait for the functional graph."""
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    for part in parts:
        _guard_on_epsilons(part)
    left = rewrite_before_autograd(module, f32_statistics)
    unmatched = (node for part in parts for node in part.graph.nodes if _is_trained_norm(node))
    for node, message in left or [(node, _UNMATCHED) for node in unmatched]:
        warn_at(node, message)


def _guard_on_epsilons(module: fx.GraphModule) -> None:
    """With dynamic shapes Dynamo turns floats into inputs, but a kernel's epsilon is a constant."""
    for node in list(module.graph.nodes):
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymFloat) and value.node.has_hint() and _is_near_root(node):
            _specialize(node, guard_scalar(value))
    module.recompile()


def _is_near_root(node: fx.Node) -> bool:
    reached = {node}
    for _ in range(_STEPS_TO_ROOT):
        reached = {user for each in reached for user in each.users}
        if any(name_of(each) in _ROOTS for each in reached):
            return True
    return False


def _is_trained_norm(node: fx.Node) -> bool:
    """A guess at what the matcher could not read: a norm's own op, or a statistic's root."""
    name = name_of(node)
    return (name.endswith(_NORMS) or (name in _STATISTICS and _is_near_root(node))) and needs_gradient(node)


def _specialize(node: fx.Node, number: float) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda source: number if source is node else source
        )
