"""Records in the IR on which device an op runs, where that decides how PyTorch rounds a scalar."""

import functools
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from norm_mlir.dialect.bindings import fx_importer, ir
from norm_mlir.dialect.rewriting import producer
from norm_mlir.dialect.values import integer_attribute
from norm_mlir.passes.raising.read.promotion import DEVICE, HOST_OPERAND, SATURATES

_aten = torch.ops.aten
_MARKED = (_aten.add, _aten.sub, _aten.rsub, _aten.mul, _aten.div, _aten.addcmul, _aten.pow, _aten.std)


def node_importer() -> Any:
    """Returns a subclass of torch-mlir's `GraphNodeImporter` that marks those ops."""

    class Marking(fx_importer().GraphNodeImporter):  # type: ignore[misc]
        def bind_node_value(self, node: fx.Node, value: ir.Value, result_index: int = 0) -> None:
            super().bind_node_value(node, value, result_index)
            if getattr(node.target, "overloadpacket", None) in _MARKED and (op := producer(value)):
                _mark(node, op)
            dtype = getattr(node.meta.get("val"), "dtype", None)
            if dtype is torch.float8_e4m3fn and _casts_saturate() and (op := producer(value)):
                op.attributes[SATURATES] = ir.UnitAttr.get()

    return Marking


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
        if isinstance(operand, torch.Tensor) and operand.device.type != result.device.type:
            op.attributes[HOST_OPERAND] = integer_attribute(position)
