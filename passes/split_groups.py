"""The part of --norm-split-sums that gives the statistics of a long group's rows a kernel of their own."""

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.rewriting import before, body_of, clone_with, producer, symbol_of, walk
from norm_mlir.passes.kernels import KERNEL, add_kernel, name_kernel


def split_groups(kernel: ir.OpView, symbols: ir.SymbolTable) -> None:
    """Turns a kernel that pools values which it computes itself into a function that calls several.

    For each GroupNorm a kernel `_moments` stores the mean and the variance of each row. The kernel `_apply`
    takes those as arguments. It computes again what came before the norm, which saves storing that.
    """
    pooled = (tuple(op.operands) for op in walk(kernel, ops.Pool.OPERATION_NAME))
    pairs = [pair for pair in dict.fromkeys(pooled) if any(producer(value) for value in pair)]
    if not pairs:
        return
    *body, terminator = body_of(kernel).operations
    stored: dict[ir.Value, ir.Value] = {}

    def call(results: list[ir.Value], suffix: str) -> list[ir.Value]:
        part, arguments = _outline(kernel, body, results, stored)
        name_kernel(part, f"{symbol_of(kernel)}_{suffix}", symbols)
        with before(terminator):
            return list(func.CallOp(part, arguments).results)

    for pair in pairs:
        stored.update(zip(pair, call(list(pair), "moments")))
    results = call(list(terminator.operands), "apply")
    with before(terminator):
        func.ReturnOp(results)
    for op in (terminator, *reversed(body)):
        op.operation.erase()
    del kernel.attributes[KERNEL]


def _outline(
    kernel: ir.OpView, body: list[ir.OpView], results: list[ir.Value], stored: dict[ir.Value, ir.Value]
) -> tuple[ir.OpView, list[ir.Value]]:
    """Builds a kernel of the ops behind `results`, and returns it with the arguments to call it with.

    `stored` maps each value that an earlier kernel has left in memory to that kernel's result.
    """

    def operands_of(op: ir.OpView) -> list[ir.Value]:
        return [stored[value] for value in op.operands] if _is_stored(op, stored) else list(op.operands)

    needed, kept = set(results), list[ir.OpView]()
    for op in reversed(body):
        if op.result in needed:
            kept.insert(0, op)
            needed.update(operands_of(op))
    arguments = [value for value in (*body_of(kernel).arguments, *stored.values()) if value in needed]
    part = add_kernel(arguments, results)
    inside = dict(zip(arguments, body_of(part).arguments))
    with ir.InsertionPoint(body_of(part)):
        for op in kept:
            inside[op.result] = clone_with(op, [inside[value] for value in operands_of(op)]).result
        func.ReturnOp([inside[value] for value in results])
    return part, arguments


def _is_stored(op: ir.OpView, stored: dict[ir.Value, ir.Value]) -> bool:
    return isinstance(op, ops.Pool) and all(value in stored for value in op.operands)
