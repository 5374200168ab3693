"""Traces Dynamo's graph, before autograd, into the ATen ops that the matcher reads.

That graph calls PyTorch's Python API, and may mutate tensors, switch modes and cut gradients. So a node is
expanded only if it does none of these, and every other one stands for itself.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, maybe_get_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from norm_mlir.passes.raising import ROPE_OPS, TORCH_OPS

_aten = torch.ops.aten
_OPS = TORCH_OPS - ROPE_OPS
"""The ops that are traced. No rope is raised in a graph that trains."""
_NAMES = {name.split(".")[1] for name in _OPS} | {
    *("iadd", "isub", "imul", "itruediv", "truediv", "true_divide", "divide", "multiply", "subtract"),
    *("float", "half", "bfloat16", "type", "view_as", "reshape_as", "getitem", "normalize"),
}
_SWITCHES = ("_enter_autocast", "_exit_autocast", "_set_grad_enabled")
_SIZES = (torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size, int, float)


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def needs_gradient(node: fx.Node) -> bool:
    return any(getattr(each, "requires_grad", False) for each in tree_leaves(node.meta.get("example_value")))


class Expansion:
    """The ATen `graph` for a Dynamo graph, with the correspondence between their nodes."""

    def __init__(self, module: fx.GraphModule, enter: Callable[[fx.GraphModule], None]) -> None:
        """Traces `module`, and calls `enter` on each nested graph under the modes that it runs in."""
        self.graph = fx.Graph()
        self.sources: dict[fx.Node, fx.Node] = {}
        """Maps each ATen node that is the result of a Dynamo node to the first such node."""
        self.trained: set[fx.Node] = set()
        """The ATen nodes that need a gradient."""
        self.expanded: set[fx.Node] = set()
        self.harmless: set[fx.Node] = set()
        """Dynamo's nodes that have no effect: the expanded ones, inputs and sizes."""
        self._values: dict[fx.Node, Any] = {}
        self._nodes: dict[int, fx.Node] = {}
        with _modes_restored():
            for node in module.graph.nodes:
                nested = operator.attrgetter(node.target)(module) if node.op == "get_attr" else None
                if isinstance(nested, fx.GraphModule):
                    enter(nested)
                self._add(node)

    def _add(self, node: fx.Node) -> None:
        example = node.meta.get("example_value")
        if name_of(node) in _SWITCHES:
            self._values[node] = self._run(node)
        elif isinstance(example, _SIZES):
            self._values[node] = example
            self.harmless.add(node)
        elif not self._expand(node):
            read = tree_leaves([self._values.get(source) for source in node.all_input_nodes])
            if self._picks_a_result(node):
                # A statistic of `native_layer_norm` has no gradient, so its readers must not see past it.
                read = [self._run(node)]
                self.sources.setdefault(self._nodes[id(read[0])], node)
                self.expanded.add(node)
                self.harmless.add(node)
            unread = self.graph.call_function(_opaque, tuple(self._nodes[id(t)] for t in read if _is_fake(t)))
            unread.meta["val"] = value = _stand_in(example)
            if value is not None:
                self._values[node], self._nodes[id(value)], self.sources[unread] = value, unread, node
            if node.op in ("placeholder", "get_attr"):
                self.harmless.add(node)

    def _picks_a_result(self, node: fx.Node) -> bool:
        """Returns whether `node` takes one tensor from the tuple that an expanded op returns."""
        if node.target is not operator.getitem or not isinstance(node.args[1], int):
            return False
        source = node.all_input_nodes[0]
        return source in self.expanded and isinstance(self._values[source], tuple)

    def _run(self, node: fx.Node) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        target: Any = node.target
        return (getattr(torch.Tensor, target) if node.op == "call_method" else target)(*args, **kwargs)

    def _expand(self, node: fx.Node) -> bool:
        examples = tree_leaves(node.meta.get("example_value"))
        if not _may_expand(node) or not (mode := maybe_get_fake_mode(examples[0])):
            return False
        recorder = _Recorder(self.graph, self._nodes, lambda made: self._is_only_for(node, made))
        # The call has succeeded once, so a failure here only means that it cannot be shown.
        with suppress(Exception):
            with mode, enable_python_dispatcher(), recorder:
                value = self._run(node)
            found = tree_leaves(value)
            if [(each.dtype, each.ndim) for each in found] == [(each.dtype, each.ndim) for each in examples]:
                self._nodes |= recorder.nodes
                self._values[node] = value
                if isinstance(value, torch.Tensor):
                    self.sources.setdefault(self._nodes[id(value)], node)
                for made in recorder.made:
                    made.meta["stack_trace"] = node.meta.get("stack_trace")
                self.trained.update(recorder.made if needs_gradient(node) else ())
                self.expanded.add(node)
                self.harmless.add(node)
                return True
        for made in reversed(recorder.made):
            self.graph.erase_node(made)
        return False

    def _is_only_for(self, node: fx.Node, made: fx.Node) -> bool:
        source = self.sources.get(made)
        return source in self.expanded and [*source.users] == [node]


def _may_expand(node: fx.Node) -> bool:
    name, module = name_of(node).split(".")[0], getattr(node.target, "__module__", None) or "torch"
    if name.removesuffix("_") not in _NAMES or module.split(".")[0] not in ("torch", "_operator"):
        return False
    return torch.is_grad_enabled() and (
        needs_gradient(node) or not any(map(needs_gradient, node.all_input_nodes))
    )


def _opaque(*inputs: Any) -> None:
    """Stands as the target of a node that is not expanded. The graph is only read, never run."""


def _is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def _stand_in(example: Any) -> torch.Tensor | None:
    """Returns a plain fake tensor like `example`, or None for a subclass other than DTensor."""
    if not (_is_fake(example) or type(example).__name__ == "DTensor") or example.layout != torch.strided:
        return None
    mode: Any = maybe_get_fake_mode(example)
    with suppress(RuntimeError), mode, enable_python_dispatcher():
        return torch.empty_strided(
            example.shape, example.stride(), dtype=example.dtype, device=example.device
        )
    return None


@contextmanager
def _modes_restored() -> Iterator[None]:
    """Restores autocast and the gradient mode afterwards, since a graph may leave them switched."""
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        yield


class _Unreadable(Exception):
    """Raised when a call runs an op that the matcher cannot read, or mutates a visible tensor."""


class _Recorder(TorchDispatchMode):
    """Appends the ATen ops of one call to `graph`."""

    def __init__(
        self, graph: fx.Graph, known: dict[int, fx.Node], is_private: Callable[[fx.Node], bool]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._graph, self._known, self._is_private = graph, known, is_private
        self.made: list[fx.Node] = []
        self.nodes: dict[int, fx.Node] = {}
        """Maps the `id` of each new tensor to its node, which keeps the tensor alive."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any("Tensor" in str(result.type) for result in func._schema.returns):
            return func(*args, **kwargs)
        target = self._out_of_place(func, args) if func._schema.is_mutable else func
        if str(target).removesuffix(".default") not in _OPS:
            raise _Unreadable
        operands, named = tree_map(self._node, (args, kwargs))
        result = func(*args, **kwargs)
        node = self._append(target, operands, named, result)
        for position, each in enumerate(result if isinstance(result, tuple) else ()):
            self._append(operator.getitem, (node, position), {}, each)
        return result

    def _append(self, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        node = self.nodes[id(value)] = self._graph.call_function(target, tuple(args), kwargs)
        node.meta["val"] = value
        self.made.append(node)
        return node

    def _node(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return self._append(_opaque, (), {}, value)
        if isinstance(value, torch.Tensor):
            return self.nodes.get(id(value)) or self._known[id(value)]
        return value

    def _out_of_place(self, func: Any, args: Any) -> Any:
        """Returns the functional form of an in-place op on a temporary, as in `x.mean().add_(eps)`."""
        written = self._node(args[0])
        is_temporary = (written in self.made or self._is_private(written)) and not written.users
        is_view = getattr(written.target, "is_view", True)
        if not is_temporary or is_view or torch.Tag.pointwise not in func.tags:
            raise _Unreadable
        if any(each.dtype != args[0].dtype for each in args if isinstance(each, torch.Tensor)):
            raise _Unreadable
        if func is _aten.pow_.Scalar:
            return _aten.pow.Tensor_Scalar
        name, overload = func.__name__.split(".")
        return getattr(getattr(_aten, name.removesuffix("_")), overload)
