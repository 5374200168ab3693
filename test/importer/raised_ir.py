"""Runs and summarises raised IR. PyTorch runs the torch ops, and the dialect's reference the norm ops."""

import functools

import numpy as np
import torch

from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.reference import Reference
from norm_mlir.dialect.rewriting import body_of, name_of, symbol_of, walk
from norm_mlir.passes.base import run_upstream
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.kernels import LAYER_OP_NAMES
from norm_mlir.torch._execution.arrays import DTYPES

FORMS = ("raw", "torch", "linalg")

_DTYPES = {element.name: dtype for element, dtype in DTYPES.items()}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def lowered(raw, form):
    """A copy of a raw torch module, as torch-mlir gives it for that `output_type`."""
    module = parse(raw.operation.get_asm(enable_debug_info=True))
    if form != "raw":
        run_upstream("torchdynamo-export-to-torch-backend-pipeline", module.operation)
    if form == "linalg":
        run_upstream("torch-backend-to-linalg-on-tensors-backend-pipeline", module.operation)
    return module


def norm_ops(module):
    """Each norm op as `name(number of operands)`, then its attributes other than eps."""
    found = []
    for op in walk(module.operation, *LAYER_OP_NAMES):
        options = [
            f"{name}={op.option(name):.3g}" for name in op.known if name in _NUMBERS and op.option(name)
        ]
        rounding = [f"round={op.option('round_before_weight')}"] * ("round_before_weight" in op.attributes)
        found.append(
            " ".join([f"{name_of(op).removeprefix('norm.')}({len(op.operands)})", *options, *rounding])
        )
    return found


_NUMBERS = ("weight_offset", "qmax", "amax_min", "amax_max", "scale_min")


def signatures(module):
    """Each norm op's name, attributes and types."""
    return [
        (
            name_of(op),
            {k: str(v) for k, v in op.attributes.items()},
            [str(v.type) for v in (*op.operands, *op.results)],
        )
        for op in walk(module.operation, *LAYER_OP_NAMES)
    ]


def agreement(found, expected):
    """The share of elements that differ by f32 noise at most, which for 16 bits or fewer is bit-equality."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return torch.isclose(found.double(), expected.double(), rtol=2e-5, atol=2e-6).double().mean().item()


def execute(module, arguments):
    """The results of `main`. It fuses the module."""
    Fuse().run(module.operation)
    with session():
        functions = {symbol_of(function): function for function in walk(module.operation, "func.func")}
        block = body_of(functions["main"])
        values = dict(zip(block.arguments, arguments, strict=True))
        for op in block.operations:
            operands = [values[operand] for operand in op.operands]
            if name_of(op) == "func.return":
                return operands
            if name_of(op) == "func.call":
                results = _call(functions[op.callee.value], op, operands)
            else:
                results = _evaluate(op, operands)
                results = results if len(op.results) > 1 else [results]
            values.update(zip(op.results, results))


def _call(kernel, op, operands):
    estimates = Reference(kernel)([operand.double().numpy() for operand in operands])
    return [
        torch.from_numpy(np.asarray(estimate.value)).to(_DTYPES[str(result.type.element_type)])
        for estimate, result in zip(estimates, op.results)
    ]


def _evaluate(op, operands):
    name = op.attributes["name"].value if name_of(op) == "torch.operator" else name_of(op)
    if name == "torch.constant.device":
        return torch.device(op.attributes["value"].value)
    if name.startswith("torch.constant."):
        return op.attributes["value"].value if "value" in op.attributes else None
    if name == "torch.prim.ListConstruct":
        return operands
    if name == "torch.prim.ListUnpack":
        return operands[0] if len(op.results) > 1 else operands[0][0]
    if name.startswith("torch_c."):
        return operands[0]
    if name == "arith.constant" and str(op.result.type) == "index":
        return op.value.value
    if name == "arith.constant":
        dtype = _DTYPES[str(op.result.type.element_type)]
        return torch.full(op.result.type.shape, op.value.get_splat_value().value, dtype=dtype)
    if name == "arith.extf":
        return operands[0].float()
    if name in ("tensor.dim", "torch.aten.size.int"):
        return operands[0].shape[operands[1]]
    if name in ("tensor.collapse_shape", "tensor.expand_shape"):  # Dynamic sizes stay where they are.
        sizes = enumerate(op.result.type.shape)
        return operands[0].reshape([operands[0].shape[axis] if size < 0 else size for axis, size in sizes])
    if name == "torch.aten.view":  # The reference's results are contiguous, and the model's need not be.
        return operands[0].reshape(operands[1])
    path = name.split(".")[1:]
    overload = functools.reduce(getattr, path if len(path) == 3 else [*path, "default"], torch.ops)
    formals = overload._schema.arguments
    keywords = {formal.name: operand for formal, operand in zip(formals, operands) if formal.kwarg_only}
    return overload(*operands[: len(operands) - len(keywords)], **keywords)
