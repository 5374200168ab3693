"""The --norm-fuse pass, which moves connected norm ops into kernel functions."""

import functools
import itertools
from dataclasses import dataclass

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.diagnostics import IRError, remark
from norm_mlir.dialect.elementwise import is_constant
from norm_mlir.dialect.rewriting import before, body_of, clone_with, name_of, producer, symbol_of, users, walk
from norm_mlir.dialect.types import is_argument, shape_of
from norm_mlir.passes.base import Pass
from norm_mlir.passes.fuse.clusters import Cluster, find_clusters, is_fusable
from norm_mlir.passes.fuse.joining import ONE_LAUNCH, join_calls
from norm_mlir.passes.kernels import add_kernel, is_kernel, name_kernel

_MAX_RECOMPUTED = 200


@dataclass(frozen=True)
class Fuse(Pass):
    """Outline each cluster of connected norm ops as a function marked norm.kernel.

    Needs norm ops on tensors, among any others; the arith and math ops that touch them join in. Leaves a
    `func.call` in each cluster's place, and clusters that compute the same thing call the same kernel. In a
    function marked norm.one_launch, the clusters become the parts of one joint kernel. A
    `norm.linear` takes in the elementwise ops after it, the products that share its x, and, if that costs
    less than a launch, the row program before it.
    """

    name = "norm-fuse"

    explain: bool = False
    """Issue a remark for each row program before a product, with the cost that decides where it runs."""

    def rewrite(self, op: ir.OpView) -> None:
        outliner_of = functools.cache(_Outliner)
        for function in itertools.filterfalse(is_kernel, walk(op, "func.func")):
            for cluster in find_clusters(function, remark if self.explain else lambda op, text: None):
                outliner_of(function.parent).outline(cluster, function)
            if ONE_LAUNCH in function.attributes and not function.is_external:
                outliner_of(function.parent).join(function)


class _Outliner:
    def __init__(self, module: ir.Operation) -> None:
        self._symbols = ir.SymbolTable(module)
        self._by_text: dict[str, ir.OpView] = {}

    def outline(self, cluster: Cluster, function: ir.OpView) -> None:
        body = [*_recomputed(cluster), *cluster.ops]
        results = {value for op in body for value in op.results}
        inputs = list(dict.fromkeys(value for op in body for value in op.operands if value not in results))
        for op in body:
            if any(
                value in inputs and not isinstance(value.type, ir.ShapedType | ir.F32Type)
                for value in op.operands
            ):
                raise IRError.at(
                    op, "a kernel's scalars must be constants or f32; pass this one as a tensor of rank 0"
                )
        outputs = [v for op in cluster.ops for v in op.results if any(u not in cluster.ops for u in users(v))]
        inputs, outputs = _own_signature(function, body, outputs) or (inputs, outputs)
        with ir.InsertionPoint(function), cluster.ops[-1].location:
            kernel = add_kernel(inputs, outputs)
            inside = dict(zip(inputs, body_of(kernel).arguments))
            with ir.InsertionPoint(body_of(kernel)):
                for op in body:
                    copy = clone_with(op, [inside[operand] for operand in op.operands])
                    inside.update(zip(op.results, copy.results))
                func.ReturnOp([inside[value] for value in outputs])
        with before(cluster.ops[-1]):
            call = func.CallOp(self._share(kernel, symbol_of(function)), inputs)
        for output, result in zip(outputs, call.results):
            output.replace_all_uses_with(result)
        for op in reversed(body):
            if not any(users(result) for result in op.results):
                op.operation.erase()

    def join(self, function: ir.OpView) -> None:
        outlined = list(map(symbol_of, self._by_text.values()))
        self._by_text.clear()  # The kernels that are joined may be erased.
        join_calls(function, self._symbols, outlined)

    def _share(self, kernel: ir.OpView, caller: str) -> ir.OpView:
        text = kernel.get_asm(use_local_scope=True, assume_verified=True)
        if text in self._by_text:
            kernel.operation.erase()
            return self._by_text[text]
        name_kernel(kernel, f"{caller}_kernel", self._symbols)
        self._by_text[text] = kernel
        return kernel


def _recomputed(cluster: Cluster) -> list[ir.OpView]:
    """Returns the producers that the kernel recomputes: constants, modifiers, and ops like `1 + scale`."""
    if isinstance(tiles := cluster.ops[0], ops.Attention):
        return [op for op in map(producer, tiles.operands) if isinstance(op, ops.Modifier)]
    found, shapes = list[ir.OpView](), cluster.shapes

    def visit(op: ir.OpView, depth: int) -> None:
        roles = op.roles.values() if isinstance(op, ops.NormOp) else itertools.repeat(None)
        for source in (producer(x) for x, role in zip(op.operands, roles) if not (role and role.is_indexed)):
            if (
                source is None
                or source in cluster.ops
                or source in found
                or len(found) + depth > _MAX_RECOMPUTED
            ):
                continue
            if _has_other_length(source, op):
                continue
            is_small = is_fusable(source) and not isinstance(source, ops.LAYER_OPS)
            if is_constant(source) or (is_small and shape_of(source.result.type) not in shapes):
                visit(source, depth + 1)
                found.append(source)

    for op in cluster.ops:
        visit(op, 0)
    return found


def _has_other_length(source: ir.OpView, reader: ir.OpView) -> bool:
    """Returns whether `reader` picks columns from rows of another length, which must then lie in memory."""
    if not isinstance(reader, ops.Slice | ops.Turn | ops.GroupNorm) or len(source.results) != 1:
        return False
    return shape_of(source.result.type)[-1] not in (1, shape_of(reader.result.type)[-1])


def _own_signature(
    function: ir.OpView, body: list[ir.OpView], outputs: list[ir.Value]
) -> tuple[list[ir.Value], list[ir.Value]] | None:
    """Returns the arguments and results of a function that is only this kernel, to keep their order."""
    block = body_of(function)
    *leading, last = itertools.islice(block.operations, len(body) + 1)  # Counting a block's ops visits all.
    if name_of(last) != "func.return" or any(op not in body for op in leading):
        return None
    returned = list(last.operands)
    if len(returned) != len(outputs) or set(returned) != set(outputs):
        return None
    return (list(block.arguments), returned) if all(is_argument(a.type) for a in block.arguments) else None
