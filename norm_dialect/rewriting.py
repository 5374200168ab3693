"""Small queries and edits on IR that the bindings lack."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec

from norm_mlir.dialect.bindings import ir, rewrite

_P = ParamSpec("_P")

ERASE = object()

Rule = Callable[[Any], Sequence[ir.Value] | None]
"""Builds in front of an op, and returns the values that replace its results, or None to leave it."""


def name_of(op: ir.OpView) -> str:
    """Returns the op's name, such as `func.func`. On some op classes `op.name` is the symbol instead."""
    return str(op.operation.name)


def symbol_of(op: ir.OpView) -> str:
    return str(op.attributes["sym_name"].value)


def body_of(op: ir.OpView) -> ir.Block:
    return op.regions[0].blocks[0]


def walk(op: ir.OpView, *names: str) -> list[ir.OpView]:
    """Lists `op` and the ops nested in it in pre-order. Given `names`, it lists only those ops."""
    found: list[ir.OpView] = []

    def visit(nested: ir.Operation) -> ir.WalkResult:
        if not names or nested.name in names:
            found.append(nested.opview)
        return ir.WalkResult.ADVANCE

    try:
        op.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    except RuntimeError as error:  # Of what a callback raises, the bindings keep only the text.
        if "KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise
    return found


def producer(value: ir.Value, *names: str) -> ir.OpView | None:
    """Returns the op that defines `value`, or None if there is none or it has none of the given `names`."""
    owner = value.owner
    if isinstance(owner, ir.Block) or (names and name_of(owner) not in names):
        return None
    return owner.opview


def users(value: ir.Value) -> list[ir.OpView]:
    return [use.owner for use in value.uses]


@contextmanager
def before(op: ir.OpView) -> Iterator[None]:
    """Builds in front of `op`, at its location."""
    with ir.InsertionPoint(op), op.location:
        yield


def clone_with(op: ir.OpView, operands: Sequence[ir.Value]) -> ir.OpView:
    """Clones `op` at the insertion point with other operands. Its results keep their types."""
    copy = op.operation.clone()
    for position, operand in enumerate(operands):
        copy.operands[position] = operand
    return copy


def inlined(block: ir.Block, arguments: Iterator[ir.Value]) -> list[ir.Value]:
    """Copies a function's body to the insertion point, on the next of `arguments`. Returns its results."""
    inside = dict(zip(block.arguments, arguments))
    *body, terminator = block.operations
    for op in body:
        inside.update(zip(op.results, clone_with(op, [inside[each] for each in op.operands]).results))
    return [inside[value] for value in terminator.operands]


def replace(op: ir.OpView, values: Sequence[ir.Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.operation.erase()


def pattern(
    *names: str,
) -> Callable[[Callable[Concatenate[ir.OpView, _P], Any]], Callable[Concatenate[ir.OpView, _P], None]]:
    """Makes a function of one op into one that applies it, as an MLIR rewrite pattern, throughout a root op.

    The function gets each op with one of `names`, and builds in front of it. It returns None to leave the
    op, and otherwise the `Value` that replaces its result, or `ERASE` for an op that has none.
    """

    def decorate(function: Callable[Concatenate[ir.OpView, _P], Any]) -> Any:
        @functools.wraps(function)
        def apply(root: ir.OpView, /, *arguments: _P.args, **options: _P.kwargs) -> None:
            def replacements(op: ir.OpView) -> list[ir.Value] | None:
                found = function(op, *arguments, **options)
                return None if found is None else [] if found is ERASE else [found.ir]

            with pattern_set((name, replacements) for name in names) as patterns:
                rewrite.walk_and_apply_patterns(root.operation, patterns)

        return apply

    return decorate


@contextmanager
def pattern_set(rules: Iterable[tuple[str, Rule]]) -> Iterator[Any]:
    """Makes MLIR rewrite patterns of rules, each for an op's name. What a rule raises is raised on exit."""
    raised: list[BaseException] = []

    def as_pattern(rule: Rule) -> Callable[[ir.OpView, Any], bool]:
        def fails_to_match(op: ir.OpView, rewriter: Any) -> bool:
            try:
                with rewriter.ip, op.location:
                    found = None if raised else rule(op)
                if found is not None:
                    rewriter.replace_op(op, list(found))
                return found is None
            except BaseException as error:  # It cannot cross MLIR's C++ frames.
                raised.append(error)
                return True

        return fails_to_match

    patterns = rewrite.RewritePatternSet()
    for name, rule in rules:
        patterns.add(name, as_pattern(rule))
    yield patterns.freeze()
    if raised:
        raise raised[0]


def retype(root: ir.OpView, convert: Callable[[ir.Type], ir.Type]) -> None:
    """Converts the type of every value in `root`, and the signatures of its functions to match."""
    for op in walk(root):
        arguments = [argument for region in op.regions for block in region for argument in block.arguments]
        for value in (*op.results, *arguments):
            value.set_type(convert(value.type))
        if "function_type" in op.attributes:
            old = op.attributes["function_type"].value
            new = ir.FunctionType.get(list(map(convert, old.inputs)), list(map(convert, old.results)))
            op.attributes["function_type"] = ir.TypeAttr.get(new)
