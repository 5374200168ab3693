"""Records in the IR on which device an op runs, where that decides how PyTorch rounds a scalar.

It also marks the norms of tensors whose last axis is strided, which no type shows.
"""

import functools
import re
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from norm_mlir.dialect.bindings import fx_importer, ir
from norm_mlir.dialect.rewriting import producer
from norm_mlir.dialect.values import integer_attribute
from norm_mlir.passes.raising.read.promotion import DEVICE, HOST_OPERAND, SATURATES, STRIDED

_aten = torch.ops.aten
_MARKED = (_aten.add, _aten.sub, _aten.rsub, _aten.mul, _aten.div, _aten.addcmul, _aten.pow, _aten.std)
_BY_CHANNEL = re.compile("(group|instance|batch)_?norm", re.IGNORECASE)

SOURCES = "source_fn_stack"
"""The key under which an FX node records the calls of the model that it came from."""


def node_importer() -> Any:
    """Returns a subclass of torch-mlir's `GraphNodeImporter` that marks those ops."""

    class Marking(fx_importer().GraphNodeImporter):  # type: ignore[misc]
        def bind_node_value(self, node: fx.Node, value: ir.Value, result_index: int = 0) -> None:
            super().bind_node_value(node, value, result_index)
            if getattr(node.target, "overloadpacket", None) in _MARKED and (op := producer(value)):
                _mark(node, op)
            if _normalises_strided(node) and (op := producer(value)):
                op.attributes[STRIDED] = ir.UnitAttr.get()
            dtype = getattr(node.meta.get("val"), "dtype", None)
            if dtype is torch.float8_e4m3fn and _casts_saturate() and (op := producer(value)):
                op.attributes[SATURATES] = ir.UnitAttr.get()

    return Marking


def _normalises_strided(node: fx.Node) -> bool:
    """Returns whether `node` takes statistics of a strided tensor, or is a norm's own copy of one."""
    packet = getattr(node.target, "overloadpacket", None)
    call = (node.meta.get(SOURCES) or [(None, None)])[-1][1] if packet is _aten.clone else packet
    if packet not in (_aten.var_mean, _aten.var, _aten.mean) and not _BY_CHANNEL.search(str(call)):
        return False
    x: Any = node.all_input_nodes[0].meta.get("val") if node.all_input_nodes else None
    axes = zip(x.shape, x.stride()) if isinstance(x, torch.Tensor) else ()
    strides = [stride for size, stride in axes if not statically_known_true(size == 1)]
    return bool(strides) and not statically_known_true(strides[-1] == 1)


@functools.cache
def _casts_saturate() -> bool:
    """Returns whether this PyTorch casts a value beyond e4m3fn's range to 448. Older ones give NaN."""
    with _disable_current_modes():
        return torch.tensor(1000.0, device="cpu").to(torch.float8_e4m3fn).item() == 448


def _mark(node: fx.Node, op: ir.OpView) -> None:
    result: Any = node.meta.get("val")
    if not isinstance(result, torch.Tensor) or result.device.type not in ("cpu", "cuda"):
        return
    operands = [each.meta.get("val") if isinstance(each, fx.Node) else each for each in node.args]
    has_scalar = node.kwargs or any(not getattr(each, "ndim", 0) for each in operands)
    is_narrow = result.dtype in (torch.float16, torch.bfloat16)
    is_deviation = getattr(node.target, "overloadpacket", None) is _aten.std
    if not is_deviation and not (has_scalar and (is_narrow or result.is_cuda)):
        return
    op.attributes[DEVICE] = ir.StringAttr.get(result.device.type)
    for position, operand in enumerate(operands):
        is_number = position == 0 and isinstance(operand, int | float)  # torch-mlir makes a tensor of it.
        if is_number or (isinstance(operand, torch.Tensor) and operand.device.type != result.device.type):
            op.attributes[HOST_OPERAND] = integer_attribute(position)
