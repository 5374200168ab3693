"""A kernel as one line of IR, which is how it travels through PyTorch's graphs and caches."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.building import OpKind, build_function, build_op
from norm_mlir.dialect.context import parse, session, verify
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.rewriting import body_of, name_of, symbol_of
from norm_mlir.dialect.types import Tensor, is_supported


class Op(NamedTuple):
    """Values are numbered in order of definition: the inputs, then each op's results."""

    kind: OpKind
    operands: Sequence[int]
    results: Sequence[Tensor]
    attributes: Mapping[str, Any]


class Signature(NamedTuple):
    name: str
    inputs: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    has_table: bool
    """Whether an input's rows are looked up by position, and so do not follow x's."""


def describe(inputs: Sequence[Tensor], body: Sequence[Op], returned: Sequence[int]) -> str:
    """A function named after its norm ops, such as `add_rmsnorm_quant`."""
    names = [op.kind.OPERATION_NAME for op in body if op.kind in ops.LAYER_OPS]
    name = "_".join(name.removeprefix("norm.").removeprefix("fused_") for name in names)

    def build(values: list[ir.Value]) -> list[ir.Value]:
        for op in body:
            values += build_op(op.kind, [values[i] for i in op.operands], op.results, op.attributes)
        return [values[value] for value in returned]

    with session():
        function = build_function(module := ir.Module.create(), name, inputs, build)
        verify(module.operation)
        return one_line(function)


def one_line(function: ir.OpView) -> str:
    """Prints a function with no line break, which would end the comments in which Inductor quotes it."""
    return " ".join(function.get_asm(assume_verified=True).split())


@functools.lru_cache(maxsize=1024)
def signature(text: str) -> Signature:
    with session():
        module = parse(text)
        found = list(module.body.operations)
        if len(found) != 1 or name_of(found[0]) != "func.func" or found[0].is_external:
            raise NormError(f"ir must be one function with a body, but holds {[*map(name_of, found)]}")
        *_, terminator = (body := body_of(found[0])).operations
        if not all(is_supported(value.type) for value in (*body.arguments, *terminator.operands)):
            raise NormError(f"ir must take and return tensors, but has the type {found[0].type}")
        inputs, results = (tuple(map(Tensor.of, values)) for values in (body.arguments, terminator.operands))
        if not inputs or not results:
            raise NormError(f"ir must take and return at least one tensor, but has the type {found[0].type}")
        has_table = any(isinstance(op, ops.Rope | ops.Gather) for op in body.operations)
        return Signature(symbol_of(found[0]), inputs, results, has_table)
