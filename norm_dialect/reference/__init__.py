"""Evaluates a function of norm ops in NumPy, op by op as `semantics` defines them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from norm_mlir.dialect import columns, elementwise, ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.reference.interval import Array, Estimate
from norm_mlir.dialect.reference.semantics import SEMANTICS
from norm_mlir.dialect.rewriting import body_of, name_of, walk
from norm_mlir.dialect.types import F32, FLOATS, LOWEST, Tensor, shape_of

_Step = Callable[..., list[Any]]
"""Evaluates an op. Each value is an `Estimate`, or for a modifier its tensors by role."""


class Reference:
    """A function of norm ops as a NumPy function. It holds no IR, so any thread may call it."""

    def __init__(self, function: ir.OpView) -> None:
        self._evaluate = _function(function, ())
        self.tables = [i for i, argument in enumerate(body_of(function).arguments) if _is_table(argument)]
        """The arguments whose rows are picked by position, and so do not follow the batch."""
        self.sums_rows = _holds(function, _mixes_rows)
        """Whether a result may depend on the whole batch, or on all rows of a weight."""
        self.rounds_inside = _holds(function, lambda op: isinstance(op, ops.TileOp))
        """Whether it rounds values that depend on the schedule, so that few results need be bit-equal."""
        self.joint_axes = ops.GROUP_AXES if walk(function, ops.GroupNorm.OPERATION_NAME) else 1
        """The last axes, along which a result's elements depend on each other."""
        self.results = [Tensor.of(value) for value in list(body_of(function).operations)[-1].operands]

    def __call__(self, arguments: Sequence[Array]) -> list[Estimate]:
        """Evaluates the function. Each result has its type's shape, whatever its layout or packing."""
        with np.errstate(all="ignore"):
            return self._evaluate(*map(Estimate.exact, arguments))


def _is_table(value: ir.Value) -> bool:
    for use in value.uses:
        if name_of(user := use.owner) == "func.call":
            callee = ir.SymbolTable(user.parent.parent)[user.callee.value]
            if _is_table(body_of(callee).arguments[use.operand_number]):
                return True
        elif isinstance(user, ops.NormOp) and user.role_of(use.operand_number).is_indexed:
            return True
    return False


def _mixes_rows(op: ir.OpView) -> bool:
    return isinstance(op, ops.Store | ops.TileOp) or (isinstance(op, ops.Backward) and bool(op.sums))


def _holds(function: ir.OpView, wanted: Callable[[ir.OpView], bool]) -> bool:
    """Returns whether the function, or one that it calls, holds such an op."""
    callees = {call.callee.value for call in walk(function, "func.call")}
    return any(map(wanted, walk(function))) or any(
        _holds(ir.SymbolTable(function.parent)[name], wanted) for name in callees
    )


def _function(function: ir.OpView, callers: tuple[ir.OpView, ...]) -> _Step:
    if function.is_external or function in callers:
        raise IRError.at(function, "the reference needs a function with a body and no recursion")
    *body, terminator = body_of(function).operations
    slots = {argument: slot for slot, argument in enumerate(body_of(function).arguments)}
    steps = []
    for op in body:
        steps.append((_step(op, (*callers, function)), [slots[operand] for operand in op.operands]))
        slots.update({result: len(slots) + offset for offset, result in enumerate(op.results)})
    returned = [slots[operand] for operand in terminator.operands]

    def evaluate(*arguments: Estimate) -> list[Estimate]:
        values = list(arguments)
        for step, operands in steps:
            values += step(*(values[slot] for slot in operands))
        return [values[slot] for slot in returned]

    return evaluate


def _step(op: ir.OpView, callers: tuple[ir.OpView, ...]) -> _Step:
    if name_of(op) == "func.call":
        return _function(ir.SymbolTable(callers[-1].parent)[op.callee.value], callers)
    if elementwise.is_elementwise(op) or elementwise.is_constant(op):
        return elementwise.reference_step(op)
    if isinstance(op, ops.Modifier):
        roles = tuple(op.roles)
        return lambda *tensors: [dict(zip(roles, tensors))]
    if type(op) not in SEMANTICS:
        raise IRError.at(op, f"'{name_of(op)}' has no reference; give the IR from before --norm-decompose")
    options = {name: op.option(name) for name in op.known if name in op.attributes}
    if isinstance(op, ops.Broadcast | ops.Slice):
        options["shape"] = shape_of(op.result.type)
    if isinstance(op, ops.Turn):
        options["start"], options["width"] = op.span
        for role in ("cos", "sin"):
            options[f"{role}_columns"] = columns.apply(op.columns_of(role), np.arange(options["width"]))
    if isinstance(op, ops.Quantization):
        options.pop("qmax", None)
        options.update(limits=op.limits, codes=Tensor.of(op.results[0]).element)
    if isinstance(op, ops.DynamicQuant):
        options.update(
            group_size=op.group, scale_rule=options.get("scale_rule", "round_up" if op.is_mx else None)
        )
        options["has_fp8_scales"] = op.has_fp8_scales
    if isinstance(op, ops.Amax):
        options["group_size"] = op.group
    if isinstance(op, ops.Store):
        options = {"placement": op.placement}
    if isinstance(op, ops.Attention):
        held = {role: Tensor.of(value).element for role, value in op.tensors.items()}
        lowest = LOWEST.get(held.get("mask", F32), 0.0)
        options |= {"element": held["q"], "lowest": lowest, "lse_rank": op.results[-1].type.rank}
    elements = [Tensor.of(result).element for result in op.results]
    semantics = SEMANTICS[type(op)]

    def step(*operands: Estimate) -> list[Estimate]:
        results = zip(semantics(*operands, **options), elements)
        return [result.rounded(element) if element in FLOATS else result for result, element in results]

    return step
