"""Estimates an op's memory traffic, assuming that it reads each operand and writes each result once."""

import math

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import name_of, users
from norm_mlir.dialect.types import Shape
from norm_mlir.passes.raising.read.linalg import builtin_tensor
from norm_mlir.passes.raising.read.torch_dialect import torch_tensor

DYNAMIC_SIZE = 32
"""The size that the estimate assumes for a dynamic dimension."""

# Parts of op names.
_VIEWS = (
    "view",
    "shape",
    "squeeze",
    "flatten",
    "expand",
    "broadcast_to",
    "tensor.cast",
    "slice.",
    "select.",
    "Unpack",
)
_COPIES = (".to.", "_copy", "type_as", "convert_element", "clone", "contiguous", "dropout", "alias", "detach")


def bytes_moved(op: ir.OpView) -> int:
    name, operands = name_of(op), list(op.operands)
    if any(part in name for part in _VIEWS):
        return 0
    if any(part in name for part in _COPIES):
        # Eager PyTorch skips most copies to the same type, and it would flatter us to count them.
        if operands[0].type == op.results[0].type:
            return 0
        operands = operands[:1]
    elif name.startswith("linalg."):
        operands = operands[: -len(op.results)]
    values = {*operands, *(result for result in op.results if users(result))}
    types = [torch_tensor(value.type) or builtin_tensor(value.type) for value in values]
    return sum(_size(*type_) for type_ in types if type_)


def _size(shape: Shape, element: str) -> int:
    bits = int(element.lstrip("bfiu").partition("E")[0])
    return math.prod(DYNAMIC_SIZE if size is None else size for size in shape) * math.ceil(bits / 8)
