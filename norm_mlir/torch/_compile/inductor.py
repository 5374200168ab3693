"""The Inductor pass that inserts our kernels, and the lowering by which generated code calls them."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import fx
from torch._inductor import custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from norm_mlir.lowering import environment
from norm_mlir.lowering.pipeline.cache import fingerprint
from norm_mlir.torch._compile.editing import is_view, order_of, value_of
from norm_mlir.torch._compile.inference import Settings, rewrite
from norm_mlir.torch._compile.views import first
from norm_mlir.torch._execution.custom_ops import KERNEL, KERNEL_IN_PLACE, KERNEL_OUT
from norm_mlir.torch._execution.description import signature


class InductorPass(CustomGraphPass):
    """Replaces a graph's norms by our kernels. Give it to Inductor as `post_grad_custom_pre_pass`.

    `f32_statistics` also takes the norms that round their statistics to 16 bits, and computes them in f32.
    `explain` prints each graph's kernels, and what was left to PyTorch, as `NORM_EXPLAIN=1` does.
    `take="rows"` also takes the rotary embeddings, gated activations and cache stores that touch no norm,
    and `take="all"` attention and linear layers too.
    """

    _reported: Collection[str | None] | None = None

    def __init__(
        self, *, f32_statistics: bool = False, explain: bool = False, take: str | None = None
    ) -> None:
        self._settings = Settings(f32_statistics, explain, environment.take(take, "take"))

    def __call__(self, graph: fx.Graph) -> None:
        _register_lowering()
        rewrite(graph, self._settings, self._reported)
        _store_operands_once(graph)

    def uuid(self) -> Any:
        """Returns the pass's cache key, or None when explaining, since a cache hit would print nothing."""
        if self._settings.explains:
            return None
        return f"norm-mlir {_source_digest()} {self._settings}"


class BackendPass(InductorPass):
    """The pass as the backend "norm" adds it, once it has seen the graph before autograd."""

    def __init__(self, settings: Settings, reported: Collection[str | None]) -> None:
        self._settings, self._reported = settings, reported


def appended(hook: Any, ours: InductorPass) -> Any:
    """Returns a `post_grad_custom_pre_pass` that runs a user's `hook`, if any, and then `ours`."""
    if not hook:
        return ours
    if hasattr(custom_graph_pass, "get_custom_graph_passes"):  # This PyTorch takes a list.
        return [*custom_graph_pass.get_custom_graph_passes(hook), ours]
    return _Both(hook, ours)


class _Both(CustomGraphPass):
    def __init__(self, hook: Any, ours: InductorPass) -> None:
        self._hook, self._ours = hook, ours

    def __call__(self, graph: fx.Graph) -> None:
        self._hook(graph)
        self._ours(graph)

    def uuid(self) -> Any:
        """Returns both passes' cache keys, or None, which turns the cache off, if either has none."""
        theirs = self._hook.uuid() if isinstance(self._hook, CustomGraphPass) else None
        return (theirs, ours) if theirs and (ours := self._ours.uuid()) else None


def _store_operands_once(graph: fx.Graph) -> None:
    """Has Inductor store what our calls read. It would compute a mask or rope's tables anew for each."""
    for call in (node for node in graph.nodes if node.target in (KERNEL, KERNEL_IN_PLACE)):
        for operand in call.all_input_nodes:
            whole = operand
            while is_view(whole):
                whole = first(whole)
            is_all_read = statically_known_true(value_of(whole).numel() <= value_of(operand).numel())
            if isinstance(whole.target, OpOverload) and is_all_read:
                whole.meta["inductor_realize_to_strides"] = True


@functools.cache
def _source_digest() -> str:
    """Hashes the source that decides the rewritten graph. Machine code is made later, at the call."""
    return fingerprint(Path(__file__).parents[2], ("torch", "passes", "dialect", "runtime")).hex()


@functools.cache
def _register_lowering() -> None:
    """Makes Inductor's code call our op past the dispatcher, which costs as much as a launch."""
    from torch._inductor import ir, lowering
    from torch._inductor.utils import convert_shape_to_inductor
    from torch._inductor.virtualized import V

    def laid_out(buffer: Any, traced: Any) -> Any:
        """Gives `buffer` its traced stride order. PyTorch 2.11 ignores layout tags for tensors in a list."""
        order = order_of(traced)
        return ir.ExternKernel.require_stride_order(buffer, [order[::-1].index(a) for a in sorted(order)])

    def call(op: Any, *arguments: Any) -> Any:
        start = len(V.graph.operations)
        results = lowering.fallback_handler(op, add_to_fallback_set=False)(*arguments)  # type: ignore[no-untyped-call]
        for operation in V.graph.operations[start:]:
            if isinstance(operation, ir.FallbackKernel) and operation.op_overload is op:
                operation.python_kernel_name = f"torch.ops.{op}.undispatched"
            elif isinstance(operation, ir.MultiOutput):
                # The fake op and the real one allocate by the same code, so checks would only cost time.
                operation.skip_size_stride_alignment_checks = True
        return results

    def lower(text: str, inputs: list[Any], order: list[int]) -> Any:
        traced: Any = V.graph.current_node.args[1]
        return call(KERNEL, text, list(map(laid_out, inputs, traced)), order)

    def lower_in_place(text: str, inputs: list[Any], order: list[int]) -> Any:
        """Allocates the other results here, and so tells Inductor that only those and the caches change."""
        traced: Any = V.graph.current_node.args[1]
        caches = signature(text).caches
        inputs = [
            each if i in caches.values() else laid_out(each, traced[i]) for i, each in enumerate(inputs)
        ]
        values = enumerate(V.graph.current_node.meta["val"])
        outs = [inputs[caches[position]] if position in caches else empty(like) for position, like in values]
        call(KERNEL_OUT, text, inputs, outs)
        return outs

    def empty(like: Any) -> Any:
        sizes, strides = map(convert_shape_to_inductor, (like.shape, like.stride()))
        return lowering.empty_strided(sizes, strides, dtype=like.dtype, device=like.device)

    lowering.register_lowering(KERNEL, type_promotion_kind=None)(lower)
    lowering.register_lowering(KERNEL_IN_PLACE, type_promotion_kind=None)(lower_in_place)
