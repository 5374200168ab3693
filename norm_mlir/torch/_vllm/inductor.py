"""Gives our Inductor pass the norms that vLLM's own fusions have left in a compiled model."""

import inspect
from typing import Any

from torch import fx
from torch._inductor.pattern_matcher import (
    CallFunctionVarArgs,
    Match,
    PatternMatcherPass,
    register_graph_pattern,
)
from vllm import ir
from vllm.compilation.passes.inductor_pass import InductorPass as VllmPass
from vllm.config import CompilationMode
from vllm.platforms import current_platform

from norm_mlir.torch import InductorPass
from norm_mlir.torch._compile.inductor import _source_digest

_NORMS = {op.torch_op: op for op in (ir.ops.rms_norm, ir.ops.fused_add_rms_norm)}
_inlining = PatternMatcherPass()


@register_graph_pattern(CallFunctionVarArgs(list(_NORMS)), pass_dict=_inlining)
def _inline(match: Match, *arguments: Any) -> None:
    """Replaces one of vLLM's opaque norms by its definition, which the matcher can read."""
    op = _NORMS[match.nodes[0].target]
    bound = inspect.signature(definition := op.impls["native"].impl_fn).bind(*arguments)
    bound.apply_defaults()
    match.replace_by_example(definition, bound.args, run_functional_passes=False)


class Pass(VllmPass):
    def __call__(self, graph: fx.Graph) -> None:
        _inlining.apply(graph)
        InductorPass(take="norms")(graph)

    def uuid(self) -> str:
        return _source_digest()


def add_pass(config: Any) -> str:
    """Adds the pass to vLLM's configuration, before the model is built, and returns a line for the log."""
    # vLLM's cache of compiled models must not serve one that was traced without the plugin, or with another.
    if isinstance(config.additional_config, dict):
        config.additional_config["norm_mlir"] = _source_digest()
    passes, key = config.compilation_config.inductor_compile_config, current_platform.pass_key
    if config.compilation_config.mode != CompilationMode.VLLM_COMPILE:
        return "no Inductor pass, since vLLM runs no passes in this mode"
    if not isinstance(passes.setdefault(key, Pass()), Pass):
        return f"no Inductor pass, since {key} is taken"
    return "an Inductor pass for the other norms"
