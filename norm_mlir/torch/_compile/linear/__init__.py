"""Replaces the products of few rows in an ATen graph by kernel calls.

`forms` recognises them, and each becomes a call of its own here. Once the matcher has made calls of the row
ops too, `recutting` lets --norm-fuse decide which of all those share a launch.
"""

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from norm_mlir.dialect import ops
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import F32, Tensor
from norm_mlir.passes.targets.records import LinearHeuristics
from norm_mlir.torch._compile.buildable import reason_of
from norm_mlir.torch._compile.calls import Call
from norm_mlir.torch._compile.duplicates import merge_duplicates
from norm_mlir.torch._compile.editing import (
    Editor,
    erase_behind,
    erase_unused,
    is_same_size,
    shape_of,
    typical,
    value_of,
)
from norm_mlir.torch._compile.linear.forms import ADD, Product, find_product, readers
from norm_mlir.torch._compile.report import GraphReport
from norm_mlir.torch._compile.tile_calls import TRAINS, Inserter
from norm_mlir.torch._compile.views import (
    Left,
    argument,
    op_name,
    reshaped,
    same_order,
    shows_layout,
    sizes_of,
)
from norm_mlir.torch._execution.arrays import ELEMENT_OF
from norm_mlir.torch._execution.description import Op, describe

_aten = torch.ops.aten


def replace_linears(
    graph: fx.Graph, inserter: Inserter, trains: Container[fx.Node], report: GraphReport
) -> list[Call]:
    """Returns the calls that it has added. `trains` holds the nodes that need a gradient."""
    calls = []
    merge_duplicates(graph, _codes(graph, trains))
    # Products of one x share a launch, so their columns count together.
    products, columns = list(_products(graph, trains)), Counter[fx.Node]()
    for each in products:
        columns[_rows_of(each)] += typical(value_of(each.node).shape[-1])
    shared = {each.node: columns[_rows_of(each)] for each in products}
    for node in list(graph.nodes):
        try:
            if not node._erased and (product := find_product(node)):
                if node in trains:
                    raise Left(TRAINS)
                _require_our_shape(
                    product, shared.get(node, 0), inserter.limits(value_of(node).device).linears
                )
                calls += _replace(product, inserter)
        except Left as reason:
            report.add_left(node, f"linear not raised: {TRAINS if node in trains else reason}", warns=False)
        except NormError as error:
            report.add_left(node, f"linear not raised: {reason_of(error)}")
    return calls


def _products(graph: fx.Graph, trains: Container[fx.Node]) -> Iterator[Product]:
    for node in graph.nodes:
        with contextlib.suppress(Left):
            if node not in trains and (found := find_product(node)):
                yield found


def _codes(graph: fx.Graph, trains: Container[fx.Node]) -> Iterator[fx.Node]:
    """Yields the quantised rows of each product, and the scales that it is given with them."""
    for product in _products(graph, trains):
        if value_of(product.x).element_size() == 1:
            yield from (product.x, *(term for _, term in product.terms))


def _rows_of(product: Product) -> fx.Node:
    *_, source = same_order(product.x)
    return source


def _require_our_shape(product: Product, columns: int, limits: LinearHeuristics) -> None:
    """Raises `Left` if the BLAS library is faster. `columns` are those of all the products of this x."""
    result, x = value_of(product.node), value_of(product.x)
    if not guard_or_false(math.prod(result.shape[:-1]) <= limits.rows_taken):
        raise Left(f"it has more than {limits.rows_taken} rows, for which the BLAS library is faster")
    if not all(guard_or_false(each.numel() > 0) for each in (result, x)):
        raise Left("it is empty")
    row_bytes = typical(x.shape[-1]) * value_of(product.weight).element_size()
    if columns < limits.fewest_columns and row_bytes > limits.long_row_bytes:
        raise Left(f"it has a long K and only {columns} columns, and the BLAS library splits K over the chip")


def _replace(product: Product, inserter: Inserter) -> list[Call]:
    node, old = product.node, value_of(product.node)
    editor = Editor(node)
    halves = _halves(node) if inserter.recuts else {}
    parts = halves or {node: None}
    try:
        results = [_call(product, part, inserter, editor) for part in parts.values()]
        shaped = [reshaped(editor, result, sizes_of(each)) for result, each in zip(results, parts)]
    except (Left, NormError):
        erase_unused(editor.made)
        raise
    if old.dtype is torch.int32:
        _convert_for_readers(node, shaped[0])
    else:
        for each, result in zip(parts, shaped):
            each.replace_all_uses_with(editor.like(result, each))
    erase_behind([node, *parts])
    return [Call(result.all_input_nodes[0], node, [node]) for result in results] if inserter.recuts else []


def _halves(node: fx.Node) -> dict[fx.Node, tuple[int, int] | None]:
    """Returns the columns of each half, if the result is only read in two, as a packed gate and up are.

    Each half then is a product with a view of the weight, so that one workgroup can combine the two.
    """
    width, found = sizes_of(node)[-1], dict[fx.Node, tuple[int, int] | None]()
    if not isinstance(width, int) or width % 2 or not value_of(node).is_floating_point():
        return {}
    spans = [(0, width // 2), (width // 2, width)]
    for user, view in readers(node):
        name, rank = op_name(user), value_of(view).ndim
        if name not in ("split", "split_with_sizes", "chunk", "slice") or sizes_of(view)[-1] != width:
            return {}
        if argument(user, "dim") % rank != rank - 1:
            return {}
        if name == "slice":
            bounds: Any = [argument(user, each) for each in ("start", "end", "step")]
            if any(isinstance(each, fx.Node) for each in bounds) or bounds[2] != 1:
                return {}
            found[user] = slice(*bounds).indices(width)[:2]
        elif [part.shape[-1] for part in value_of(user)] == [width // 2] * 2:
            parts: Any = user.users
            found |= {part: spans[part.args[1]] for part in parts if part.target is operator.getitem}
        else:
            return {}
    return (
        found if sorted(filter(None, found.values())) == spans and not any(map(shows_layout, found)) else {}
    )


def _call(product: Product, columns: tuple[int, int] | None, inserter: Inserter, editor: Editor) -> fx.Node:
    """Adds the call that computes these columns of the product, or all of them."""

    def cut(node: fx.Node, axis: int) -> fx.Node:
        is_whole = columns is None or not value_of(node).ndim or is_same_size(sizes_of(node)[axis], 1)
        return node if is_whole else editor.call(_aten.slice.Tensor, node, axis, *columns or ())

    x, weight = product.x, cut(editor.permute(product.weight, [1, 0] if product.is_transposed else []), 0)
    if inserter.recuts:
        x = reshaped(editor, x, [math.prod(sizes_of(x)[:-1]), sizes_of(x)[-1]])
    inputs = [x, weight, *(cut(term, -1) for _, term in product.terms)]
    types = [Tensor(shape_of(each), ELEMENT_OF[value_of(each).dtype]) for each in inputs]
    result = Tensor((*types[0].shape[:-1], types[1].shape[0]), ELEMENT_OF[product.dtype])
    text = _describe(types, [op for op, _ in product.terms], result)
    return inserter.call(editor, text, inputs, [range(len(result.shape))])[0]


def _describe(types: Sequence[Tensor], terms: Sequence[str], result: Tensor) -> str:
    count = len(types)
    if not terms or (terms == [ADD] and types[2].shape == result.shape[-1:]):
        return describe(types, [Op(ops.Linear, range(count), [result], {})], [count])
    wide = Tensor(result.shape, F32)
    body = [Op(ops.Linear, [0, 1], [wide], {})]

    def add(kind: Any, operands: list[int], type_: Tensor) -> int:
        body.append(Op(kind, operands, [type_], {}))
        return count + len(body) - 1

    total = count
    for position, op in enumerate(terms, 2):
        term, element = position, types[position].element
        if types[position].shape != result.shape:
            term = add(ops.Broadcast, [term], Tensor(result.shape, element))
        total = add(op, [total, term if element is F32 else add("arith.extf", [term], wide)], wide)
    return describe(types, body, [total if result == wide else add("arith.truncf", [total], result)])


def _convert_for_readers(integers: fx.Node, sums: fx.Node) -> None:
    """Gives each reader of a product of integers the sums in the float type that it would convert them to."""
    for user, view in list(readers(integers)):
        editor, wanted = Editor(user), value_of(user)
        converted = editor.convert(reshaped(editor, sums, sizes_of(view)), wanted.dtype, wanted.device)
        user.replace_input_with(view, converted)
        erase_behind([view])
