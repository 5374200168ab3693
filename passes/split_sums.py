"""The --norm-split-sums pass, which splits a sum over rows into partial sums and a finishing kernel."""

import functools

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import before, body_of, name_of, producer, symbol_of, users, walk
from norm_mlir.dialect.types import F32, PARTIAL_SUMS, Tensor, shape_of
from norm_mlir.dialect.values import Value, f32, with_element
from norm_mlir.passes.base import Pass, tidy
from norm_mlir.passes.kernels import KERNEL, add_kernel, kernels, name_kernel, require_decomposed
from norm_mlir.passes.split_attention import split_attention
from norm_mlir.passes.split_groups import split_groups


class SplitSums(Pass):
    """Split each kernel that sums over rows in two, so that no workgroup waits for another.

    Needs row programs. Leaves a plain function in such a kernel's place, which calls two kernels: `_rows`
    leaves f32 partial sums in a workspace, one for each slice of the batch, and `_sums` adds those up.
    A GroupNorm whose groups have several rows becomes the kernels `_moments` and `_apply` in the same way,
    and attention the kernels `_splits` and `_merge`.
    """

    name = "norm-split-sums"

    def rewrite(self, op: ir.OpView) -> None:
        symbols_of = functools.cache(ir.SymbolTable)
        for kernel in kernels(op, self.name):
            require_decomposed(kernel, self.name)
            if walk(kernel, ops.Attention.OPERATION_NAME):
                with before(kernel):
                    split_attention(kernel, symbols_of(kernel.parent))
            elif any(not total.is_partial for total in walk(kernel, "norm.sum_rows")):
                with before(kernel):
                    _split(kernel, symbols_of(kernel.parent))
            else:
                with before(kernel):
                    split_groups(kernel, symbols_of(kernel.parent))


def _split(kernel: ir.OpView, symbols: ir.SymbolTable) -> None:
    *_, terminator = body_of(kernel).operations
    results = list(terminator.operands)
    sums = {place: total for place, value in enumerate(results) if (total := _sum_behind(value)) is not None}
    for total in walk(kernel, "norm.sum_rows"):
        readers = [user for user in users(total.result) if user != terminator]
        rounds = (name_of(op) == "arith.truncf" and users(op.result) == [terminator] for op in readers)
        if total.is_partial or not all(rounds):
            raise IRError.at(total, "a sum over rows can only be rounded and returned")
    finals = [results[place] for place in sums]
    for place, total in sums.items():
        with before(total):
            workspace = Tensor((*shape_of(total.result.type), None), F32, PARTIAL_SUMS)
            results[place] = ops.SumRows.create(list(total.operands), [workspace.type])[0]

    arguments, name = body_of(kernel).arguments, symbol_of(kernel)
    rows = add_kernel(arguments, results)
    name_kernel(rows, f"{name}_rows", symbols)
    with ir.InsertionPoint(body_of(rows)):
        end = func.ReturnOp(results)
    for old, new in zip(arguments, body_of(rows).arguments):
        old.replace_all_uses_with(new)
    for op in list(body_of(kernel).operations)[:-1]:
        op.move_before(end)

    finish = add_kernel([results[place] for place in sums], finals)
    name_kernel(finish, f"{name}_sums", symbols)
    with ir.InsertionPoint(body_of(finish)):
        func.ReturnOp(list(map(_add_up, body_of(finish).arguments, finish.type.results)))

    with before(terminator):
        results = list(func.CallOp(rows, list(arguments)).results)
        for place, total in zip(sums, func.CallOp(finish, [results[place] for place in sums]).results):
            results[place] = total
        func.ReturnOp(results)
    terminator.operation.erase()
    tidy(rows)
    del kernel.attributes[KERNEL]


def _sum_behind(result: ir.Value) -> ir.OpView | None:
    rounding = producer(result, "arith.truncf")
    return producer(result if rounding is None else rounding.operands[0], "norm.sum_rows")


def _add_up(workspace: ir.Value, result: ir.Type) -> ir.Value:
    total = ops.Reduce.create([workspace], [with_element(result, f32())], kind="sum")[0]
    return Value(total).to(result.element_type).ir
