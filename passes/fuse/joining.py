"""Joins the kernels of a function that asks for one launch."""

from collections.abc import Collection

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import before, body_of, name_of, symbol_of, walk
from norm_mlir.passes.kernels import is_kernel, name_kernel
from norm_mlir.passes.parts import MAX_PARTS, join

ONE_LAUNCH = "norm.one_launch"
"""On a function: its kernels are independent, and are to be the parts of one joint kernel."""


def join_calls(function: ir.OpView, symbols: ir.SymbolTable, outlined: Collection[str]) -> None:
    """Replaces the function's calls, which must be all that it holds, by one call of a joint kernel.

    Those of the kernels `outlined` that this leaves without a caller are erased.
    """
    *calls, terminator = body_of(function).operations
    for op in calls:
        if reason := _obstacle(op, function, symbols):
            raise IRError.at(op, f"@{symbol_of(function)} cannot be one launch: {reason}")
    if len(calls) > MAX_PARTS:
        reason = f"it has {len(calls)} kernels, but the limit is {MAX_PARTS}"
        raise IRError.at(function, f"@{symbol_of(function)} cannot be one launch: {reason}")
    del function.attributes[ONE_LAUNCH]
    if len(calls) < 2:
        return
    with before(function):
        kernel = join([symbols[call.callee.value] for call in calls])
    with before(terminator):
        joint = func.CallOp(kernel, [operand for call in calls for operand in call.operands])
    for old, new in zip([result for call in calls for result in call.results], joint.results):
        old.replace_all_uses_with(new)
    names = {call.callee.value for call in calls}.intersection(outlined)
    for call in calls:
        call.operation.erase()
    for name in names.difference(call.callee.value for call in walk(function.parent, "func.call")):
        symbols.erase(symbols[name])
    name_kernel(kernel, f"{symbol_of(function)}_kernel", symbols)
    joint.attributes["callee"] = ir.FlatSymbolRefAttr.get(symbol_of(kernel))


def _obstacle(op: ir.OpView, function: ir.OpView, symbols: ir.SymbolTable) -> str | None:
    if name_of(op) != "func.call" or not is_kernel(kernel := symbols[op.callee.value]):
        return f"'{name_of(op)}' is in no kernel"
    if not set(op.operands).issubset(body_of(function).arguments):
        return "this kernel reads the result of another"
    if any(isinstance(each, ops.Backward) and each.sums for each in walk(kernel)):
        return "this kernel sums over rows, which takes a second launch"
    if any(isinstance(each, ops.TileOp) for each in walk(kernel)):
        return "only kernels on rows can share a launch"
    return None
