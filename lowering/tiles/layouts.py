"""Decides which lane of a wave holds which element of each tile.

A contraction fixes the layouts of its operands and its result, by the chip's matrix unit, and what is
computed from a result keeps its layout. Other tiles have none: a lane computes whichever elements it needs.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import name_of, producer
from norm_mlir.lowering.tiles.memory import PITCH
from norm_mlir.lowering.tiles.tile import is_transposed
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.passes.targets.matrix_units import MatrixUnit, Spread

CASTS = ("arith.extf", "arith.truncf", "arith.bitcast", "arith.sitofp")
DEPTH = 16
"""The k of the smallest matrix instruction."""
_SHORT_ROW = 8
"""The longest row that one lane holds whole, in any type, if there are rows enough for all."""
_MOST_TRANSPOSED = 64
"""The most elements that a lane holds at once to transpose them."""


class Term(NamedTuple):
    """Stands for `lane // divisor % lanes * stride`."""

    divisor: int
    lanes: int
    stride: int


class Place(NamedTuple):
    """An index along one axis of a tile, which may differ from lane to lane."""

    terms: tuple[Term, ...]
    offset: int

    @staticmethod
    def of(divisor: int, count: int, stride: int, offset: int) -> "Place":
        return Place((Term(divisor, count, stride),) if count > 1 else (), offset)

    def run(self, longest: int) -> int:
        """Returns the length of the aligned run of indices round this one that the same lane holds."""
        return math.gcd(longest, *(term.stride for term in self.terms))


FIRST = Place((), 0)
Axis = tuple[Place, ...]
"""The indices along one axis that a lane holds."""
Layout = tuple[Axis | None, ...]


class Product(NamedTuple):
    """How a contraction is cut into matrix instructions."""

    rows: Axis
    depth: Axis
    """The order of k, which both operands follow."""
    right_columns: Axis
    columns: tuple[Axis, ...]
    """The result's columns, for each of `right_columns`."""
    transposes: bool
    """Whether the right operand comes from transposing loads."""


def is_tile(value: ir.Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def longest_run(tile: ir.Value) -> int:
    """Returns the most elements of a row that one lane's load or store can take."""
    element = tile.type.element_type
    bits = 64 if isinstance(element, ir.IndexType) else max(element.width, 8)
    return math.gcd(MAX_ACCESS * 8 // bits, tile.type.shape[-1])


def _natural(spread: Spread, size: int) -> Axis:
    offsets = (base + offset for base in range(0, size, spread.size) for offset in spread.offsets)
    return tuple(Place.of(*spread[:3], offset) for offset in offsets)


def _runs(size: int, lanes: int, longest: int) -> Iterator[tuple[int, int]]:
    """Deals an axis out to `lanes` lanes in runs that are as long as may be. Yields each offset and run."""
    start = 0
    while start < size:
        run = min(1 << ((size - start) // lanes).bit_length() - 1, longest)
        yield from ((start + offset, run) for offset in range(run))
        start += run * lanes


class Layouts:
    """The layouts of a kernel's tiles, found in one pass over it."""

    def __init__(self, block: ir.Block, unit: MatrixUnit) -> None:
        self._unit = unit
        self._found: dict[ir.Value, Layout] = {}
        self.products: dict[ir.Value, Product] = {}
        self._visit(block)

    def of(self, tile: ir.Value) -> tuple[Axis, ...]:
        """Returns the tile's layout. One that has none gets whole runs of its rows, which suits memory."""
        shape, lanes, found = tile.type.shape, self._unit.lanes, self._get(tile)
        if any(found) or len(shape) == 1:
            return tuple(
                axis or tuple(Place((), at) for at in range(size)) for axis, size in zip(found, shape)
            )
        (rows, columns), longest = shape, longest_run(tile)
        across = math.gcd(columns // longest, 8)  # More would cost each lane more addresses.
        if columns <= _SHORT_ROW and rows % lanes == 0:
            across = 1
        elif columns > longest:
            across = math.gcd(columns, 16, max(across, 4, lanes // rows))
        down = math.gcd(lanes // across, rows)
        return (
            tuple(Place.of(across, down, 1, offset) for offset in range(0, rows, down)),
            tuple(Place.of(1, across, run, offset) for offset, run in _runs(columns, across, longest)),
        )

    def is_fixed(self, tile: ir.Value) -> bool:
        return any(self._get(tile))

    def _get(self, tile: ir.Value) -> Layout:
        return self._found.get(tile, (None,) * tile.type.rank)

    def _visit(self, block: ir.Block) -> None:
        for op in block.operations:
            blocks = [each for region in op.regions for each in region]
            for nested in blocks:
                self._visit(nested)
            for position, result in enumerate(op.results):
                if not is_tile(result):
                    continue
                if not blocks:
                    self._found[result] = self._layout_of(op)
                    continue
                arguments = [op.inner_iter_args[position]] if name_of(op) == "scf.for" else []
                yielded = [list(each.operations)[-1].operands[position] for each in blocks]
                initial = [op.initArgs[position]] if arguments else []
                self._found[result] = self._common([*arguments, *yielded, *initial])
                self._found.update(dict.fromkeys([result, *arguments], self.of(result)))

    def _common(self, tiles: Sequence[ir.Value]) -> Layout:
        return tuple(next(filter(None, axes), None) for axes in zip(*map(self._get, tiles)))

    def _layout_of(self, op: ir.OpView) -> Layout:
        name, shape, tiles = name_of(op), op.result.type.shape, list(filter(is_tile, op.operands))
        if name == "vector.contract":
            product = self.products[op.result] = self._product(op)
            return product.rows, tuple(place for columns in product.columns for place in columns)
        if not tiles or name == "vector.gather":
            return (None,) * len(shape)
        if name == "vector.multi_reduction":
            return tuple(axis for n, axis in enumerate(self.of(op.source)) if n not in op.reduction_dims)
        if name in ("vector.shape_cast", "vector.broadcast"):
            kept = [axis for axis, size in zip(self._get(tiles[0]), tiles[0].type.shape) if size > 1]
            sizes = shape if name == "vector.shape_cast" else tiles[0].type.shape
            if len(sizes) != len(shape) or len(kept) != sum(size > 1 for size in sizes):
                raise IRError.at(op, f"cannot spread a '{name}' from {tiles[0].type} over lanes")
            return tuple(kept.pop(0) if size > 1 else None for size in sizes)
        return self._common(tiles)

    def _product(self, op: ir.OpView) -> Product:
        unit, source = self._unit, op.rhs
        while cast := producer(source, *CASTS):
            source = cast.operands[0]
        (rows, depth), columns = op.lhs.type.shape, op.result.type.shape[1]
        if rows % unit.rows.size or depth % DEPTH or columns % DEPTH:
            raise IRError.at(
                op, f"the matrix unit cannot take {rows} rows, {columns} columns and a k of {depth}"
            )
        held, load = self._get(op.lhs)[1], producer(op.rhs, "vector.gather")
        if held is None:
            lanes = 1 if unit.replicates else unit.columns.lanes
            runs = _runs(depth, lanes, longest_run(source))
            order = tuple(Place.of(unit.columns.divisor, lanes, run, offset) for offset, run in runs)
        elif unit.replicates:  # Each group of lanes contributes its own columns in turn.
            groups = [held[start : start + DEPTH // 2] for start in range(0, len(held), DEPTH // 2)]
            order = tuple(Place((), each.offset + half) for own in groups for half in (0, 1) for each in own)
        else:
            order = held
        transposes = (
            unit.transposes and not is_transposed(op) and load is not None and PITCH in load.attributes
        )
        if transposes or is_transposed(op):
            slots = [(offset, 1) for offset in range(0, columns, unit.rows.lanes)]
        else:  # The order of the columns is free too, so each lane takes adjacent ones and transposes them.
            longest = min(longest_run(source), _MOST_TRANSPOSED * depth // (DEPTH * len(order)))
            slots = list(_runs(columns, unit.rows.lanes, longest))
        right = tuple(Place.of(unit.rows.divisor, unit.rows.lanes, run, offset) for offset, run in slots)
        divisor, count, stride, offsets = unit.columns
        results = tuple(
            tuple(Place.of(divisor, count, stride * run, offset + each * run) for each in offsets)
            for offset, run in slots
        )
        self._found[source] = (right, order) if is_transposed(op) else (order, right)
        return Product(_natural(unit.rows, rows), order, right, results, transposes)
