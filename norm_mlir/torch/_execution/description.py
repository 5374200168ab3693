"""Writes and reads a kernel as one line of IR, the form in which PyTorch's graphs and caches hold it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from norm_mlir.dialect import ops
from norm_mlir.dialect.attention_sizes import check_call_sizes
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.building import OpKind, build_attention, build_function, build_op
from norm_mlir.dialect.context import parse, session, verify
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.gating import Gating
from norm_mlir.dialect.layer import Layer, Quantizer, build_layer
from norm_mlir.dialect.rewriting import body_of, inlined, name_of, producer, symbol_of
from norm_mlir.dialect.types import Shape, Tensor, is_supported
from norm_mlir.passes.fuse.joining import ONE_LAUNCH
from norm_mlir.torch._execution.arrays import ELEMENT_OF

Input = tuple[str, Shape, torch.dtype]
"""An argument's role and type, in plain values that Dynamo treats as constants."""


class Op(NamedTuple):
    """An op for `describe`. Values are numbered in order: first the inputs, then each op's results."""

    kind: OpKind
    operands: Sequence[int]
    results: Sequence[Tensor]
    attributes: Mapping[str, Any]


class Signature(NamedTuple):
    name: str
    inputs: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    has_other_rows: bool
    """Whether some input's rows do not follow x's, as those of a table, a cache or another part do not."""
    caches: Mapping[int, int]
    """For each result that is stored into a cache, the input that is that cache."""


def describe(inputs: Sequence[Tensor], body: Sequence[Op], returned: Sequence[int]) -> str:
    """Returns the text of a function, which is named after its norm ops."""

    def build(values: list[ir.Value]) -> list[ir.Value]:
        for op in body:
            values += build_op(op.kind, [values[i] for i in op.operands], op.results, op.attributes)
        return [values[value] for value in returned]

    with session():
        function = build_function(module := ir.Module.create(), None, inputs, build)
        verify(module.operation)
        return one_line(function)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def describe_layer(inputs: tuple[Input, ...], **options: Any) -> str:
    """Returns the text of a `Layer` with these options. Dynamo calls this once, and does not trace it.

    The options hold PyTorch's dtypes in place of elements, and `quant` is pairs of a name and a value.
    """
    return _describe_layer(inputs, **options)


@functools.lru_cache(maxsize=1024)
def _describe_layer(
    inputs: tuple[Input, ...], quant: tuple[Any, ...] = (), gating: tuple[Any, ...] = (), **options: Any
) -> str:
    quantizer = Quantizer(**dict(_with_elements(quant))) if quant else None
    named = {name: _with_elements(value) for name, value in options.items()}
    layer = Layer(quant=quantizer, gating=Gating(*gating) if gating else None, **named)
    types = {role: Tensor(shape, ELEMENT_OF[dtype]) for role, shape, dtype in inputs}
    with session():
        function, _ = build_layer(module := ir.Module.create(), layer, types)
        verify(module.operation)
        return one_line(function)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def describe_attention(inputs: tuple[Input, ...], lse: bool, **attributes: Any) -> str:
    """Returns the text of one attention. Dynamo calls this once, and does not trace it."""
    return _describe_attention(inputs, lse, **attributes)


@functools.lru_cache(maxsize=1024)
def _describe_attention(inputs: tuple[Input, ...], lse: bool, **attributes: Any) -> str:
    types = {role: Tensor(shape, ELEMENT_OF[dtype]) for role, shape, dtype in inputs}
    check_call_sizes({role: type_.shape for role, type_ in types.items()})
    with session():
        function = build_attention(module := ir.Module.create(), None, types, lse, **attributes)
        verify(module.operation)
        return one_line(function)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def joined(texts: tuple[str, ...]) -> str:
    """Returns a function that runs these functions in one launch. It has the inputs and results of each."""
    return _joined(texts)


@functools.lru_cache(maxsize=1024)
def _joined(texts: tuple[str, ...]) -> str:
    with session():
        modules, declared = list(map(parse, texts)), list(map(signature, texts))

        def build(arguments: list[ir.Value]) -> list[ir.Value]:
            remaining = iter(arguments)
            return [result for module in modules for result in _inlined(module, remaining)]

        name, inputs = "_and_".join(each.name for each in declared), [t for d in declared for t in d.inputs]
        function = build_function(_module := ir.Module.create(), name, inputs, build)
        function.attributes[ONE_LAUNCH] = ir.UnitAttr.get()
        return one_line(function)


def with_store(
    text: str, position: int, cache: Tensor, slots: Tensor, attributes: Mapping[str, Any], keeps_rows: bool
) -> str:
    """Returns a function that also stores a result. The cache and slots come last, as does the new cache."""

    def build(arguments: list[ir.Value]) -> list[ir.Value]:
        results = _inlined(module, iter(arguments))
        rows = results[position] if keeps_rows else results.pop(position)
        return results + build_op(ops.Store, [rows, *arguments[-2:]], [cache], attributes)

    with session():
        module, inputs = parse(text), [*signature(text).inputs, cache, slots]
        function = build_function(extended := ir.Module.create(), None, inputs, build)
        verify(extended.operation)
        return one_line(function)


def _inlined(module: ir.Module, arguments: Iterator[ir.Value]) -> list[ir.Value]:
    """Builds a copy of the module's one function on the next of `arguments`, and returns its results."""
    return inlined(body_of(module.body.operations[0]), arguments)


def _with_elements(value: Any) -> Any:
    return tuple(map(_with_elements, value)) if isinstance(value, tuple) else ELEMENT_OF.get(value, value)


def one_line(function: ir.OpView) -> str:
    """Prints a function with no line break, which would end the comments in which Inductor quotes it."""
    return " ".join(function.get_asm(assume_verified=True).split())


@functools.lru_cache(maxsize=1024)
def signature(text: str) -> Signature:
    """Parses a kernel's text, checks that it is one function on tensors, and returns its name and types."""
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
        arguments = list(body.arguments)
        stores = {
            i: op for i, value in enumerate(terminator.operands) if (op := producer(value, "norm.store"))
        }
        caches = {
            i: arguments.index(op.operands[1]) for i, op in stores.items() if op.operands[1] in arguments
        }
        is_indexed = any(
            isinstance(op, ops.Rope | ops.Gather | ops.Store | ops.TileOp) for op in body.operations
        )
        has_other_rows = is_indexed or ONE_LAUNCH in found[0].attributes
        return Signature(symbol_of(found[0]), inputs, results, has_other_rows, caches)
