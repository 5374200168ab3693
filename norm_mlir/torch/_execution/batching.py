"""How the custom ops run under `torch.vmap`: the batch becomes one more leading axis of the kernel."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, session, verify
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.rewriting import body_of
from norm_mlir.dialect.types import Tensor, is_supported
from norm_mlir.torch._execution.custom_ops import KERNEL, KERNEL_OUT, LIBRARY
from norm_mlir.torch._execution.description import one_line, signature
from norm_mlir.torch._execution.launch import Tensors, allocate


def register() -> None:
    torch.library.register_vmap(KERNEL, _batched_kernel, lib=LIBRARY)
    LIBRARY.impl(KERNEL_OUT, _batched_kernel_out, "FuncTorchBatched")


def _batched_kernel(
    info: Any, in_dims: Any, text: str, inputs: Tensors, order: Sequence[int]
) -> tuple[list[torch.Tensor], list[int]]:
    """Returns the results with the batch as their first axis. A shared input is expanded, not copied."""
    size, declared = info.batch_size, signature(text)
    inputs = [
        tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(inputs, in_dims[1])
    ]
    if lifted := _lifted(text):
        rank = len(signature(lifted).inputs[0].shape)
        padded = [tensor[(slice(None), *[None] * (rank - tensor.ndim))] for tensor in inputs]
        results = [
            result.flatten(0, rank - 1 - len(type_.shape))
            for result, type_ in zip(KERNEL(lifted, padded, []), declared.results)
        ]
    elif size:
        samples = [KERNEL(text, [tensor[sample] for tensor in inputs], order) for sample in range(size)]
        results = [torch.stack(each) for each in zip(*samples)]
    else:
        samples = allocate(text, [tensor.new_empty(tensor.shape[1:]) for tensor in inputs])
        results = [sample.new_empty((0, *sample.shape)) for sample in samples]
    return results, [0] * len(results)


def _batched_kernel_out(text: str, inputs: Tensors, outs: Tensors) -> None:
    for position, out in enumerate(outs):
        if not torch._C._functorch.is_batchedtensor(out):
            raise NormError(f"out[{position}] must be mapped over by vmap, as another argument is")
    for out, result in zip(outs, KERNEL(text, inputs, [])):
        (out if out.dtype == result.dtype else out.view(result.dtype)).copy_(result)


@functools.lru_cache(maxsize=1024)
def _lifted(text: str) -> str | None:
    """Returns the kernel with a batch axis in front of every tensor, padded by axes of 1 to one rank.

    Returns None for a kernel that can take no such axis, as with a table of rotations, a static scale or
    shuffled scales. It is then launched for each sample.
    """
    declared = signature(text)
    if declared.has_other_rows:
        return None
    rank = max(len(type_.shape) for type_ in declared.inputs)
    with session():
        module = parse(text)
        (function,) = module.body.operations
        *others, terminator = (body := body_of(function)).operations
        computed = [result for op in others if len(op.operands) for result in op.results]
        for value in (*body.arguments, *computed):
            if not is_supported(value.type):
                return None
            type_ = Tensor.of(value)
            value.set_type(replace(type_, shape=(None, *[1] * (rank - len(type_.shape)), *type_.shape)).type)
        types = ([value.type for value in values] for values in (body.arguments, terminator.operands))
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
        try:
            verify(module.operation)
        except IRError:
            return None
        return one_line(function)
