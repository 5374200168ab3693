"""The part of --norm-split-sums that gives attention a workspace, and a kernel to merge its splits."""

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import before, body_of, clone_with, name_of, replace, symbol_of
from norm_mlir.dialect.types import Tensor
from norm_mlir.passes.kernels import KERNEL, KIND, add_kernel, name_kernel
from norm_mlir.passes.schedule.record import SCHEDULE


def split_attention(kernel: ir.OpView, symbols: ir.SymbolTable) -> None:
    """Turns a kernel of one `norm.attention` into a function that calls `_splits` and `_merge`."""
    *modifiers, attention, _ = body_of(kernel).operations
    for op in (*modifiers, attention):
        if not isinstance(op, ops.Attention if op == attention else ops.Modifier):
            raise IRError.at(
                op, f"attention needs a kernel to itself, but this one also holds '{name_of(op)}'"
            )
    arguments, types = list(body_of(kernel).arguments), [result.type for result in attention.results]
    options = dict(attention.attributes.items())

    def add(kind: str, suffix: str, inputs: list[ir.Value]) -> ir.OpView:
        part = add_kernel(inputs, [])
        part.attributes[KIND] = ir.StringAttr.get(kind)
        name_kernel(part, f"{symbol_of(kernel)}_{suffix}", symbols)
        return part

    def finish(part: ir.OpView, results: ir.OpResultList, inputs: list[ir.Value]) -> list[ir.Value]:
        func.ReturnOp(list(results))
        signature = ir.FunctionType.get(part.type.inputs, [result.type for result in results])
        part.attributes["function_type"] = ir.TypeAttr.get(signature)
        with before(attention):
            return list(func.CallOp(part, inputs).results)

    splits = add("attention", "splits", arguments)
    with ir.InsertionPoint(body_of(splits)), attention.location:
        inside = dict(zip(arguments, body_of(splits).arguments))
        for op in modifiers:
            inside[op.result] = clone_with(op, [inside[value] for value in op.operands]).result
        operands = [inside[value] for value in attention.operands]
        workspace = ops.workspace_of(Tensor.of(operands[0])).type
        partial = finish(
            splits, ops.SplitAttention.create(operands, [workspace, *types], **options), arguments
        )
    merge = add("merge", "merge", partial)
    with ir.InsertionPoint(body_of(merge)), attention.location:
        merged = ops.Merge.create(list(body_of(merge).arguments), types, empty=options.get("empty"))
        results = finish(merge, merged, partial)
    replace(attention, results)
    for op in modifiers:
        op.operation.erase()
    if SCHEDULE in kernel.attributes:
        splits.attributes[SCHEDULE] = kernel.attributes[SCHEDULE]
    for name in {KERNEL, KIND, SCHEDULE}.intersection(kernel.attributes):
        del kernel.attributes[name]
