"""Builds `linalg.generic` over tensors that broadcast by NumPy's rule."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from norm_mlir.dialect.bindings import ir, linalg, tensor
from norm_mlir.dialect.types import Shape, shape_of
from norm_mlir.dialect.values import Value, constant, f32, index

Size: TypeAlias = "int | ir.Value"


def sizes_of(value: ir.Value) -> list[Size]:
    shape = shape_of(value.type)
    return [tensor.dim(value, index(axis).ir) if size is None else size for axis, size in enumerate(shape)]


def place(shape: Shape, loops: int) -> list[Value]:
    """Returns the current element's indices in a tensor of `shape`, inside a generic of `loops` loops."""
    axes = enumerate(shape, loops - len(shape))
    return [index(0) if size == 1 else Value(linalg.IndexOp(axis).result) for axis, size in axes]


def generic(
    shape: Shape,
    inputs: Sequence[ir.Value],
    output: ir.Value,
    body: Callable[[dict[ir.Value, ir.Value], ir.Value], ir.Value],
    inputs_lack_row: bool = False,
) -> ir.Value:
    """Loops over `shape`, and reduces along the row if `output` lacks that axis.

    `body` gives an element of the output from each input's element and the output's own.
    """

    def indexing(value: ir.Value, lacks_row: bool) -> ir.AffineMap:
        own, end = shape_of(value.type), len(shape) - lacks_row
        indices = [
            ir.AffineConstantExpr.get(0) if size == 1 and shape[axis] != 1 else ir.AffineDimExpr.get(axis)
            for axis, size in enumerate(own, end - len(own))
        ]
        return ir.AffineMap.get(len(shape), 0, indices)

    reduces = output.type.rank < len(shape)
    maps = [*(indexing(value, inputs_lack_row) for value in inputs), indexing(output, reduces)]
    op = generic_op(inputs, output, maps)
    with ir.InsertionPoint(block := op.regions[0].blocks[0]):
        *elements, own = block.arguments
        linalg.YieldOp([body(dict(zip(inputs, elements)), own)])
    return op.result


def generic_op(inputs: Sequence[ir.Value], output: ir.Value, maps: Sequence[ir.AffineMap]) -> ir.OpView:
    """Builds a generic with an empty block. It reduces along the last loops, which `output` lacks."""
    loops = ["parallel"] * output.type.rank + ["reduction"] * (maps[0].n_dims - output.type.rank)
    iterators = [ir.Attribute.parse(f"#linalg.iterator_type<{loop}>") for loop in loops]
    indexing = ir.ArrayAttr.get(list(map(ir.AffineMapAttr.get, maps)))
    op = linalg.GenericOp([output.type], inputs, [output], indexing, ir.ArrayAttr.get(iterators))
    op.regions[0].blocks.append(*(value.type.element_type for value in (*inputs, output)))
    return op


def zeros(sizes: Sequence[Size]) -> ir.Value:
    """Builds a tensor of f32 zeros."""
    empty = tensor.empty(sizes, f32())
    fill = linalg.FillOp([empty.type], [constant(0, f32()).ir], [empty])
    with ir.InsertionPoint(block := fill.regions[0].blocks.append(f32(), f32())):
        linalg.YieldOp([block.arguments[0]])
    return fill.result
