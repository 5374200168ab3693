"""MLIR's own passes, and what makes --canonicalize and --inline work on norm ops.

The bindings cannot give a Python dialect canonicalisation patterns or an inliner interface.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import func, ir, ub
from norm_mlir.dialect.rewriting import before, name_of, replace, users, walk
from norm_mlir.passes.base import run_upstream
from norm_mlir.passes.canonicalize import Canonicalize
from norm_mlir.passes.fuse.joining import ONE_LAUNCH
from norm_mlir.passes.kernels import is_kernel

_NORM_OPS = tuple(op.OPERATION_NAME for op in ops.NormDialect.operations)
_NAME, _ATTRIBUTES = "norm.op", "norm.attributes"
"""On a call that stands in for a norm op: that op's name and attributes."""
_NO_INLINE, _PINNED = "no_inline", "norm.pinned"
"""MLIR's mark on a function that it must not inline, and ours on one that has it only for the time being."""


@dataclass(frozen=True)
class Upstream:
    """One of MLIR's passes. `text` is its name and options, as a pipeline spells them."""

    name: str
    text: str

    def run(self, op: ir.Operation) -> None:
        run_upstream(self.text, op)


class _Canonicalize(Upstream):
    def run(self, op: ir.Operation) -> None:
        """Alternates MLIR's patterns and ours, since a folded constant can be a weight of ones."""
        super().run(op)
        while name_of(op) in Canonicalize.anchors and (size := _size(op)):
            Canonicalize().run(op)
            if _size(op) == size:
                break
            super().run(op)


class _Inline(Upstream):
    def run(self, op: ir.Operation) -> None:
        """Runs MLIR's inliner, and then our patterns unless its `default-pipeline` was replaced."""
        with _keeping_launches(op), _as_calls(op):
            super().run(op)
        if "default-pipeline" not in self.text and _size(op):
            _Canonicalize("canonicalize", "canonicalize").run(op)


def upstream(name: str, text: str) -> Upstream:
    """Returns MLIR's pass `name`, extended to norm ops if it is one that a dialect would hook into."""
    return {"canonicalize": _Canonicalize, "inline": _Inline}.get(name, Upstream)(name, text)


def _size(root: ir.Operation) -> tuple[int, ...]:
    """Returns the number of operands, results and attributes of each norm op, which our patterns lower."""
    return tuple(len(op.operands) + len(op.results) + len(op.attributes) for op in walk(root, *_NORM_OPS))


@contextmanager
def _keeping_launches(root: ir.Operation) -> Iterator[None]:
    """Keeps the inliner from the functions whose boundary is a launch."""
    for function in walk(root, "func.func"):
        if (
            is_kernel(function) or ONE_LAUNCH in function.attributes
        ) and _NO_INLINE not in function.attributes:
            function.attributes[_NO_INLINE] = function.attributes[_PINNED] = ir.UnitAttr.get()
    try:
        yield
    finally:
        for function in walk(root, "func.func"):
            if _PINNED in function.attributes:
                del function.attributes[_NO_INLINE], function.attributes[_PINNED]


@contextmanager
def _as_calls(root: ir.Operation) -> Iterator[None]:
    """Has a call of an unknown function stand in for each norm op, as the inliner may copy those."""
    for op in walk(root, *_NORM_OPS):
        types = [result.type for result in op.results]
        with before(op):
            callee = ub.poison(ir.FunctionType.get([operand.type for operand in op.operands], types))
            call = func.CallIndirectOp(types, callee, list(op.operands))
        call.attributes[_NAME] = ir.StringAttr.get(name_of(op))
        call.attributes[_ATTRIBUTES] = ir.DictAttr.get(dict(op.attributes.items()))
        replace(op, call.results)
    try:
        yield
    finally:
        for call in walk(root, "func.call_indirect"):
            if _NAME in call.attributes:
                _restore(call)


def _restore(call: ir.OpView) -> None:
    callee, *operands = call.operands
    attributes = {each.name: each.attr for each in call.attributes[_ATTRIBUTES]}
    with before(call):
        types = [result.type for result in call.results]
        replace(call, ir.Operation.create(call.attributes[_NAME].value, types, operands, attributes).results)
    if not users(callee):
        callee.owner.operation.erase()
