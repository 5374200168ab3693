"""Lets --norm-fuse decide which calls of products and of the row ops beside them share a launch.

Neighbouring calls are written as one function on matrices, and each kernel that the pass cuts from it becomes
a new call. So a graph from PyTorch fuses by the same rules and costs as IR that is written by hand.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.building import build_function
from norm_mlir.dialect.context import parse, session, verify
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.rewriting import body_of, inlined, name_of, retype, walk
from norm_mlir.dialect.types import Tensor, shape_of, tensor_type
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.fuse.linears import fits_before
from norm_mlir.torch._compile.calls import Call, add_call, check_call
from norm_mlir.torch._compile.editing import Editor, erase_behind, erase_unused, hoist, is_same_size, value_of
from norm_mlir.torch._compile.linear.forms import readers
from norm_mlir.torch._compile.symbolic_sizes import static
from norm_mlir.torch._compile.views import Left, detach_sizes, reshaped, same_order, sizes_of
from norm_mlir.torch._execution.description import one_line, signature


class _Step(NamedTuple):
    """A function's text and its operands. Values are numbered: first the inputs, then each step's results."""

    text: str
    operands: tuple[int, ...]


def recut(products: Sequence[Call], rows: Sequence[Call]) -> tuple[list[Call], list[Call]]:
    """Fuses the calls of `products` with those of `rows`, and returns the calls of each kind that remain."""
    calls = _Calls([*products, *rows])
    for call in sorted(rows, key=lambda call: call.node):
        if feeding := [each for each in calls.makers(call.inputs) if _is_product(each.text)]:
            calls.fuse([*(each for each in feeding if _x(each) is _x(feeding[-1])), call], may_tie=True)
    latest: dict[fx.Node, Call] = {}
    for call in calls.products():
        earlier = latest.get(x := _x(call))
        latest[x] = (calls.fuse([earlier, call]) if earlier else None) or call
    for call in calls.products():
        for maker in calls.makers([_x(call)]):
            if not _is_product(maker.text):
                calls.fuse([maker, call])
    remaining = calls.products()
    return remaining, [call for call in calls.by_node.values() if call not in remaining]


def _source(node: fx.Node) -> fx.Node:
    """Returns the earliest node that has the same rows as `node`."""
    length = sizes_of(node)[-1:]
    same = (each for each in same_order(node) if all(map(is_same_size, sizes_of(each)[-1:] or [1], length)))
    return list(same)[-1]


def _x(product: Call) -> fx.Node:
    return _source(product.inputs[_position_of_x(product.text)])


class _Calls:
    def __init__(self, calls: Sequence[Call]) -> None:
        self.by_node = {call.node: call for call in calls}

    def products(self) -> list[Call]:
        return [call for _, call in sorted(self.by_node.items()) if _is_product(call.text)]

    def makers(self, nodes: Sequence[fx.Node]) -> list[Call]:
        """Returns the calls that have these nodes among their results, in the graph's order."""
        results = (node for node in map(_source, nodes) if node.target is operator.getitem)
        return [self.by_node[node] for node in sorted(self.by_node.keys() & {r.args[0] for r in results})]

    def fuse(self, members: Sequence[Call], may_tie: bool = False) -> Call | None:
        """Replaces the calls if that saves a launch, or with `may_tie` costs none. Returns a new one."""
        editor = Editor(min(call.node for call in members), like=members[0].inputs[0])
        try:
            made = _fuse(members, editor, len(members) - (not may_tie))
        except (Left, NormError):  # The members stay as they are, and run in our kernels all the same.
            erase_unused(editor.made)
            return None
        for call in members:
            del self.by_node[call.node]
        self.by_node |= {call.node: call for call in made}
        return made[0]


def _fuse(members: Sequence[Call], editor: Editor, most: int) -> list[Call]:
    product = next(call for call in members if _is_product(call.text))
    rows = static(math.prod(value_of(product.inputs[_position_of_x(product.text)]).shape[:-1]))
    texts = [_on_matrices(call.text, rows if isinstance(rows, int) else None) for call in members]
    results = [result for call in members for result in call.results]
    inputs: dict[tuple[fx.Node, Tensor], fx.Node] = {}
    operands = []
    for call, text in zip(members, texts):
        operands.append([(_source(node), type_) for node, type_ in zip(call.inputs, signature(text).inputs)])
        for key, node in zip(operands[-1], call.inputs):
            if key[0] not in results:
                inputs.setdefault(key, node)
    keys, nodes = list(inputs), {call.node for call in members}
    steps = tuple(
        _Step(text, tuple(keys.index(k) if k in inputs else len(keys) + results.index(k[0]) for k in own))
        for text, own in zip(texts, operands)
    )
    for result in filter(None, results):
        detach_sizes(result)
    kept = [
        r for r in results if r and any(user not in nodes or _source(v) is not r for user, v in readers(r))
    ]
    wanted = tuple(len(keys) + results.index(result) for result in kept)
    kernels, returned = _recut(tuple(type_ for _, type_ in keys), steps, wanted)
    if len(kernels) > most or not hoist(inputs.values(), nodes):
        raise Left
    values = [_as_matrix(editor, node, type_, rows) for (_, type_), node in inputs.items()]
    made = []
    for text, own in kernels:
        check_call(text, given := [values[number] for number in own])
        made.append(add_call(editor, text, given, [], []))
        values += [editor.call(operator.getitem, made[-1], n) for n in range(len(signature(text).results))]
    new = [editor.like(reshaped(editor, values[n], sizes_of(old)), old) for n, old in zip(returned, kept)]
    for old, result in zip(kept, new):
        old.replace_all_uses_with(result)
    calls = _accounted(members, made)
    erase_behind(nodes)
    return calls


def _as_matrix(editor: Editor, node: fx.Node, type_: Tensor, rows: Any) -> fx.Node:
    if len(sizes := sizes_of(node)) == 2 or len(type_.shape) != 2:
        return node
    if not is_same_size(count := math.prod(sizes[:-1]), type_.shape[0] or rows):
        raise Left  # Only some rows share it.
    return reshaped(editor, node, [count, sizes[-1]])


def _accounted(members: Sequence[Call], made: Sequence[fx.Node]) -> list[Call]:
    """Returns the new calls, each with the model's ops that it does the work of."""
    covered, last = [node for call in members for node in call.covered], members[-1]
    if len(made) == 1:
        return [Call(made[0], members[0].anchor, covered)]
    rest = [node for node in last.covered if node not in last.front]
    first = Call(made[0], members[0].anchor, [node for node in covered if node not in rest])
    return [first, *(Call(node, last.anchor, rest) for node in made[1:])]


def _body(text: str) -> Iterator[ir.OpView]:
    module = parse(text)
    yield from list(body_of(module.body.operations[0]).operations)[:-1]


@functools.lru_cache(maxsize=1024)
def _is_product(text: str) -> bool:
    with session():
        return any(isinstance(op, ops.Linear) for op in _body(text))


@functools.lru_cache(maxsize=1024)
def _position_of_x(text: str) -> int:
    """Returns the position of the rows that a product takes, or of the first input if it computes them."""
    with session():
        module = parse(text)
        x = walk(module.operation, ops.Linear.OPERATION_NAME)[0].operands[0]
        arguments = list(body_of(module.body.operations[0]).arguments)
        return arguments.index(x) if x in arguments else 0


@functools.lru_cache(maxsize=1024)
def _on_matrices(text: str, rows: int | None) -> str:
    """Returns a row program with its leading axes folded into one. Products are on matrices already."""

    def folded(type_: ir.Type) -> ir.Type:
        if not (shape := shape_of(type_)):
            return type_
        return tensor_type((1 if set(shape[:-1]) <= {1} else rows, shape[-1]), type_.element_type)

    if _is_product(text):
        return text
    with session():
        if not all(name_of(op) == "arith.constant" or fits_before(op) for op in _body(text)):
            raise Left
        module = parse(text)
        retype(function := module.body.operations[0], folded)
        verify(module.operation)
        return one_line(function)


@functools.lru_cache(maxsize=1024)
def _recut(
    inputs: tuple[Tensor, ...], steps: tuple[_Step, ...], wanted: tuple[int, ...]
) -> tuple[list[_Step], list[int]]:
    """Returns the kernels that --norm-fuse makes of these steps, and the new numbers of `wanted`."""

    def build(values: list[ir.Value]) -> list[ir.Value]:
        for text, operands in steps:
            part = parse(text)
            values += inlined(body_of(part.body.operations[0]), (values[number] for number in operands))
        return [values[number] for number in wanted]

    with session():
        function = build_function(module := ir.Module.create(), "whole", inputs, build)
        verify(module.operation)
        Fuse().run(module.operation)
        *calls, terminator = body_of(function).operations
        if any(name_of(call) != "func.call" for call in calls):
            raise Left
        values = [*body_of(function).arguments, *(result for call in calls for result in call.results)]
        symbols = ir.SymbolTable(module.operation)
        kernels = [_Step(_text(symbols[c.callee.value]), tuple(map(values.index, c.operands))) for c in calls]
        return kernels, list(map(values.index, terminator.operands))


def _text(kernel: ir.OpView) -> str:
    body, module = body_of(kernel), ir.Module.create()
    types = list(map(Tensor.of, body.arguments))
    return one_line(build_function(module, None, types, lambda arguments: inlined(body, iter(arguments))))
