"""--norm-fuse"""

import functools
import re
from dataclasses import dataclass

from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.ops import LAYER_OPS
from norm_mlir.dialect.rewriting import before, body_of, name_of, producer, symbol_of, users, walk
from norm_mlir.dialect.types import is_supported
from norm_mlir.passes.base import Pass
from norm_mlir.passes.kernels import KERNEL, LAYER_OP_NAMES, is_kernel

MAX_CLUSTER = 8
"""Ops in one kernel. Each brings operands to hold in registers, so a longer chain is cut."""

_Cluster = list[ir.OpView]


@dataclass(frozen=True)
class Fuse(Pass):
    """Outline each cluster of connected norm ops as a function marked norm.kernel.

    Needs norm ops on tensors, among any others. Leaves a `func.call` in each cluster's place; clusters that
    compute the same thing call the same kernel.
    """

    name = "norm-fuse"

    def rewrite(self, op: ir.OpView) -> None:
        outliners: dict[ir.Operation, _Outliner] = {}
        for function in walk(op, "func.func"):
            if is_kernel(function):
                continue
            if function.parent not in outliners:
                outliners[function.parent] = _Outliner(function.parent)
            for cluster in _clusters(function):
                outliners[function.parent].outline(cluster, function)


def _clusters(function: ir.OpView) -> list[_Cluster]:
    """Groups the norm ops, and reorders each block so that a cluster's ops stand together."""
    for op in reversed(walk(function, *LAYER_OP_NAMES)):
        if not any(users(result) for result in op.results):
            op.operation.erase()
    cluster_of: dict[ir.OpView, _Cluster] = {}
    for op in walk(function, *LAYER_OP_NAMES):
        cluster_of[op] = [op]
        for operand in op.operands:
            source = producer(operand)
            if not isinstance(source, LAYER_OPS) or source.operation.block != op.operation.block:
                continue
            first, second = cluster_of[source], cluster_of[op]
            same_rows = source.operands[0].type.shape == operand.type.shape == op.operands[0].type.shape
            fits = len(first) + len(second) <= MAX_CLUSTER
            if first is not second and same_rows and fits and _gather(first, second, cluster_of):
                cluster_of.update(dict.fromkeys(first + second, first + second))
    return [cluster for op, cluster in cluster_of.items() if op == cluster[0]]


def _gather(first: _Cluster, second: _Cluster, cluster_of: dict[ir.OpView, _Cluster]) -> bool:
    """Moves `first` down to `second`, and its other users below both, unless `second` needs one of those."""
    block = second[0].operation.block
    between: set[ir.OpView] = set()
    pending = list(first)
    while pending:
        op = pending.pop()
        for user in (_ancestor_in(block, user) for result in op.results for user in users(result)):
            if user is None:
                continue
            if user in second and op in between:
                return False
            if user in first or user in between or not user.is_before_in_block(second[0]):
                continue
            if not _is_movable(user):
                return False
            between.update(cluster_of.get(user, [user]))
            pending += cluster_of.get(user, [user])
    for op in first:
        op.move_before(second[0])
    for op in sorted(between, key=functools.cmp_to_key(_last_first)):
        op.move_after(second[-1])
    return True


def _last_first(a: ir.OpView, b: ir.OpView) -> int:
    return 1 if a.is_before_in_block(b) else -1


def _ancestor_in(block: ir.Block, op: ir.OpView) -> ir.OpView | None:
    while name_of(op) != "func.func" and op.operation.block != block:
        op = op.parent.opview
    return None if name_of(op) == "func.func" else op


def _is_movable(op: ir.OpView) -> bool:
    """Whether `op` only computes values. The bindings cannot ask for its effects, so this errs towards no."""
    if op.regions and not name_of(op).startswith("linalg."):
        return False
    types = [str(value.type) for value in (*op.operands, *op.results)]
    mutable = any("memref<" in type_ or "!torch.tensor" in type_ for type_ in types)
    return bool(op.results) and not mutable and not name_of(op).startswith("func.")


class _Outliner:
    def __init__(self, module: ir.Operation) -> None:
        self._symbols = ir.SymbolTable(module)
        self._by_text: dict[str, ir.OpView] = {}

    def outline(self, cluster: _Cluster, function: ir.OpView) -> None:
        inputs, outputs = _whole_function(cluster, function) or _boundary(cluster)
        signature = ir.FunctionType.get([value.type for value in inputs], [value.type for value in outputs])
        with ir.InsertionPoint(function), cluster[-1].location:
            kernel = func.FuncOp("kernel", signature, visibility="private")
            kernel.attributes[KERNEL] = ir.UnitAttr.get()
            inside = dict(zip(inputs, kernel.add_entry_block().arguments))
            with ir.InsertionPoint(body_of(kernel)):
                for op in cluster:
                    copy = op.operation.clone()
                    for position, operand in enumerate(op.operands):
                        copy.operands[position] = inside[operand]
                    inside.update(zip(op.results, copy.results))
                func.ReturnOp([inside[value] for value in outputs])
        with before(cluster[-1]):
            call = func.CallOp(self._share(kernel, symbol_of(function)), inputs)
        for output, result in zip(outputs, call.results):
            output.replace_all_uses_with(result)
        for op in reversed(cluster):
            op.operation.erase()

    def _share(self, kernel: ir.OpView, caller: str) -> ir.OpView:
        text = kernel.get_asm(use_local_scope=True, assume_verified=True)
        if text in self._by_text:
            kernel.operation.erase()
            return self._by_text[text]
        # The name becomes a symbol in assembly, so it has to be an identifier.
        name = stem = re.sub(r"\W|^(?=\d)", "_", f"{caller}_kernel", flags=re.ASCII)
        number = 0
        while name in self._symbols:
            number += 1
            name = f"{stem}_{number}"
        ir.SymbolTable.set_symbol_name(kernel, name)
        self._symbols.insert(kernel)
        self._by_text[text] = kernel
        return kernel


def _boundary(cluster: _Cluster) -> tuple[list[ir.Value], list[ir.Value]]:
    results = [value for op in cluster for value in op.results]
    inputs = [value for op in cluster for value in op.operands if value not in results]
    return list(dict.fromkeys(inputs)), [v for v in results if any(user not in cluster for user in users(v))]


def _whole_function(cluster: _Cluster, function: ir.OpView) -> tuple[list[ir.Value], list[ir.Value]] | None:
    """The function's own signature, if it is this cluster alone: a manifest then counts its arguments."""
    block = body_of(function)
    if len(block.operations) != len(cluster) + 1 or list(block.operations)[:-1] != cluster:
        return None
    returned = list(block.operations[len(cluster)].operands)
    outputs = _boundary(cluster)[1]
    if len(returned) != len(outputs) or set(returned) != set(outputs):
        return None
    return (list(block.arguments), returned) if all(is_supported(a.type) for a in block.arguments) else None
