"""How `norm_mlir::kernel` runs on DTensors: rows are independent, so any leading axis may be sharded."""

from typing import Any

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import OpSchema, OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

from norm_mlir.dialect.types import TILINGS, Tensor
from norm_mlir.torch._execution.custom_ops import KERNEL
from norm_mlir.torch._execution.description import Signature, signature


def register() -> None:
    """Registers the op's sharding strategy.

    `register_sharding` would count a list of results as one, and leave the IR out of its cache's key.
    """
    info = RuntimeSchemaInfo(static_argnum=0, needs_pytree=True)
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(KERNEL, _strategy, info)


def _strategy(schema: OpSchema) -> OpStrategy:
    """Lists the ways to shard a call. PyTorch takes the cheapest, and so gathers a sharded row first."""
    declared = signature(str(schema.args_schema[0]))
    count = len(declared.results)
    choices: list[Any] = [[Replicate()] * (count + len(declared.inputs))]
    for axis in _shardable_axes(declared):
        # Every result with no such axis is a sum over it.
        results = [_along(axis, result) or Partial() for result in declared.results]
        choices.append([*results, *(_along(axis, each) or Replicate() for each in declared.inputs)])
    mesh = schema.args_strategy[0].mesh
    strategy = expand_to_full_mesh_op_strategy(mesh, schema, choices, input_index=count)
    for choice in strategy.strategies if count == 1 else ():
        choice.output_specs = (choice.output_spec,)  # A list of one is still a list.
    return strategy


def _shardable_axes(declared: Signature) -> list[int]:
    """Returns the dynamic leading axes, counted from the end. A static size is that of the whole tensor."""
    types = (*declared.inputs, *declared.results)
    if declared.has_other_rows or any(each.layout in TILINGS for each in types):
        return []
    axes = range(-max(len(each.shape) for each in types), -1)
    sizes = {axis: {each.shape[axis] for each in types if -axis <= len(each.shape)} for axis in axes}
    return [axis for axis in axes if sizes[axis] - {1} == {None}]


def _along(axis: int, type_: Tensor) -> Placement | None:
    rank = len(type_.shape)
    return Shard(rank + axis) if -axis <= rank and type_.shape[axis] is None else None
