"""Traces one call of a module's `forward` on fake tensors, into a functional graph of ATen ops."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._functorch import config as functorch_config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from norm_mlir.torch._patch.calls import Call, Layout

_STEERS_GRADIENTS = {
    *(getattr(torch.Tensor, name) for name in ("detach", "detach_", "register_hook", "retain_grad")),
    torch.Tensor.data.__get__,  # type: ignore[attr-defined]
    torch.detach,
}


class Trace(NamedTuple):
    module: fx.GraphModule
    """Takes the call's values, of which it reads only the tensors."""
    objection: str | None
    """Why running the graph would not have the effect of calling the module, if it would not."""
    shape_env: ShapeEnv
    """Has a guard for each question that was asked about a size that the call leaves open."""


def trace(module: torch.nn.Module, forward: Callable[..., Any], names: Sequence[str], call: Call) -> Trace:
    """Traces `forward` on a throwaway `module`, to which it gives the call's first values under `names`.

    It must run in a thread in which PyTorch has no mode or transform on. It raises whatever `forward` raises.
    """
    shape_env, watcher = ShapeEnv(), _Watcher()
    objections: list[str] = []

    def run(*values: Any) -> Any:
        vars(module).update(zip(names, values), training=call.training)
        # The real modules hold the same containers, into which no fake tensor may get.
        lent = {name: value for name, value in vars(module).items() if type(value) in (list, dict, set)}
        vars(module).update({name: value.copy() for name, value in lent.items()})
        before, first_keyword = dict(vars(module)), len(values) - len(call.keywords)
        with watcher, torch.autocast(*call.autocast, cache_enabled=False) if call.autocast else nullcontext():
            keywords = dict(zip(call.keywords, values[first_keyword:]))
            result = forward(module, *values[len(names) : first_keyword], **keywords)
        changed = [name for name, value in vars(module).items() if before.get(name, before) is not value]
        changed += [name for name, value in lent.items() if len(value) != len(before[name])]
        objections.extend(f"its forward changes the attribute {name}" for name in changed)
        return result

    # A C++ extension that is given a fake tensor must raise, and not read from address 0.
    with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        fake_mode = FakeTensorMode(shape_env=shape_env)
    with _without_error_log(), fake_mode, enable_python_dispatcher():
        symbols: dict[tuple[int, int], Any] = {}
        values = [
            _fake(each, shape_env, symbols) if isinstance(each, Layout) else each for each in call.values
        ]
        with torch.set_grad_enabled(call.grad_enabled):
            traced = make_fx(run)(*values)
        if any(getattr(each, "_version", 0) for each in values):
            objections.append("its forward writes to an argument or a buffer")
        elif any(map(_mutates, traced.graph.nodes)):
            with torch.no_grad():
                traced = make_fx(torch.func.functionalize(traced))(*values)
    if watcher.saw_steering and call.grad_enabled and any(getattr(v, "requires_grad", False) for v in values):
        objections.append("its forward detaches a tensor, hooks one, or has a backward pass of its own")
    traced.graph.eliminate_dead_code()
    return Trace(traced, objections[0] if objections else None, shape_env)


@contextmanager
def _without_error_log() -> Iterator[None]:
    """Stops PyTorch from logging each op that fails on fake tensors, as many do while a module is probed."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _fake(layout: Layout, shape_env: ShapeEnv, symbols: dict[tuple[int, int], Any]) -> torch.Tensor:
    for axis, size in enumerate(layout.shape):
        if size < 0 and (axis, size) not in symbols:
            example, source = 3 + len(symbols), ConstantSource(f"size_{len(symbols)}")
            symbol = shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
            symbols[axis, size] = shape_env.create_symintnode(symbol, hint=example, source=source)
    shape = [symbols.get(place, place[1]) for place in enumerate(layout.shape)]
    order = sorted(range(len(shape)), key=layout.depths.__getitem__)
    fake = torch.empty_permuted(shape, order, dtype=layout.dtype, device=layout.device)
    return fake.requires_grad_(layout.requires_grad)


class _Watcher(TorchFunctionMode):
    """Notices whatever makes the gradients differ from those of the traced ops, and stops new tensors."""

    saw_steering = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Gradients are also off inside an `autograd.Function`.
        self.saw_steering |= func in _STEERS_GRADIENTS or not torch.is_grad_enabled()
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not any(map(torch.is_tensor, tree_leaves((args, kwargs)))):
            # No norm needs one, and a module that keeps its tables in a cache would keep this fake one.
            raise NotImplementedError(f"it makes a new tensor with {func.__name__}")
        return result
