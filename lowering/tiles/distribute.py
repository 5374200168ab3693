"""Turns a wave's code on tiles into one lane's code, in which a contraction is matrix instructions."""

import itertools
from collections.abc import Iterator, Sequence

from norm_mlir.dialect.bindings import gpu, ir, llvm, nvgpu, scf, ub, vector
from norm_mlir.dialect.rewriting import before, body_of, name_of, producer
from norm_mlir.dialect.values import Value, from_elements, select, when
from norm_mlir.lowering.tiles.elements import Elements, Places, scalars
from norm_mlir.lowering.tiles.instructions import INSTRUCTIONS
from norm_mlir.lowering.tiles.layouts import DEPTH, Axis, Layouts, Place, Product, is_tile
from norm_mlir.lowering.tiles.memory import ASYNC, EARLY, PENDING, ROWS
from norm_mlir.lowering.tiles.tile import is_transposed, narrow, wide
from norm_mlir.passes.schedule.record import MAX_ACCESS
from norm_mlir.passes.targets.matrix_units import MatrixUnit


def distribute_tiles(kernel: ir.OpView, unit: MatrixUnit, threads: int) -> None:
    start = body_of(kernel).operations[0]
    with before(start):
        thread = Value(gpu.thread_id(gpu.Dimension.x, upper_bound=threads))
        lane = thread % unit.lanes
    layouts = Layouts(body_of(kernel), unit)
    rules = _Rules(unit, layouts, Elements(layouts, lane, unit.lanes, start), thread)
    rules.rewrite(list(body_of(kernel).operations))
    for op in reversed(rules.dead):
        op.operation.erase()


def _token() -> ir.Value:
    """Lowering counts groups of copies and ignores tokens, but a group with none does not parse again."""
    return ub.poison(ir.Type.parse("!nvgpu.device.async.token"))


class _Rules:
    """The rewrites of the ops that act, carry values or cross lanes. `Elements` computes all the others."""

    def __init__(self, unit: MatrixUnit, layouts: Layouts, elements: Elements, thread: Value) -> None:
        self._unit, self._instructions = unit, INSTRUCTIONS[unit.name]
        self._layouts, self._elements, self._thread = layouts, elements, thread
        self.dead: list[ir.OpView] = []

    def rewrite(self, ops: Sequence[ir.OpView]) -> None:
        for op in ops:
            rule = _RULES.get(name_of(op))
            if rule or any(map(is_tile, (*op.operands, *op.results))):
                self.dead.append(op)
            if rule:
                with before(op):
                    rule(self, op)

    def wave(self, op: ir.OpView) -> None:
        wave = self._instructions.uniform(narrow(self._thread // self._unit.lanes))
        op.result.replace_all_uses_with(wide(wave % op.upper_bound.value).ir)

    def shared_memory(self, op: ir.OpView) -> None:
        sizes = [ir.ShapedType.get_dynamic_size()]
        type_ = ir.MemRefType.get(
            sizes, op.result.type.element_type, memory_space=op.result.type.memory_space
        )
        op.result.replace_all_uses_with(gpu.dynamic_shared_memory(type_))

    def barrier(self, op: ir.OpView) -> None:
        if PENDING in op.attributes:
            nvgpu.device_async_wait(_token(), num_groups=op.attributes[PENDING].value)
        gpu.barrier(address_spaces=op.attributes.get("address_spaces"))

    def extract(self, op: ir.OpView) -> None:
        element = self._elements.at(op.source, tuple(Place((), at) for at in op.static_position))
        op.result.replace_all_uses_with(self._instructions.uniform(element).ir)

    def gather(self, op: ir.OpView) -> None:
        if EARLY in op.attributes:  # LLVM would merge the loads before and in a loop into one at its top.
            with ir.InsertionPoint.after(op):
                llvm.inline_asm(None, [], "", "~{memory}", has_side_effects=True)

    def scatter(self, op: ir.OpView) -> None:
        elements, tile = self._elements, op.valueToStore
        runs = (
            elements.runs(tile)
            if ROWS in op.attributes
            else [[at] for run in elements.runs(tile) for at in run]
        )
        for wanted, together in itertools.groupby(runs, lambda run: elements.at(op.mask, run[0]).ir):
            with when(Value(wanted)):
                for run in together:
                    offset, alignment = elements.offset(op, run[0]), elements.alignment(op, len(run))
                    if not (ASYNC in op.attributes and self._copy(op, run, offset)):
                        vector.store(
                            elements.gathered(tile, run).ir, op.base, [offset.ir], alignment=alignment
                        )
        if ASYNC in op.attributes:
            nvgpu.device_async_create_group([_token()])

    def _copy(self, store: ir.OpView, run: Sequence[Places], offset: Value) -> bool:
        """Copies a run without passing through registers, if the instruction can take it."""
        load = producer(store.valueToStore, "vector.gather")
        size = len(run) * store.base.type.element_type.width // 8
        if load is None or size < 4 or self._elements.alignment(load, len(run)) < size:
            return False
        source = self._elements.offset(load, run[0])
        count, bypasses = ir.IntegerAttr.get(ir.IndexType.get(), len(run)), size == MAX_ACCESS or None
        nvgpu.device_async_copy(store.base, [offset.ir], load.base, [source.ir], count, bypass_l1=bypasses)
        return True

    def loop(self, op: ir.OpView) -> None:
        carried = list(op.results)
        new = scf.ForOp(op.lowerBound, op.upperBound, op.step, self._parts(op.initArgs, carried))
        op.induction_variable.replace_all_uses_with(new.induction_variable)
        with ir.InsertionPoint(new.body):
            self._take(op.inner_iter_args, carried, iter(new.inner_iter_args))
        self._move(op.body, new.body, carried)
        self._take(carried, carried, iter(new.results))

    def branch(self, op: ir.OpView) -> None:
        carried = list(op.results)
        types = [type_ for result in carried for type_ in self._types(result)]
        new = scf.IfOp(op.condition, types, has_else=len(op.regions[1].blocks) > 0)
        for old, region in zip(op.regions, new.regions):
            for source, block in zip(old, region):
                self._move(source, block, carried)
        self._take(carried, carried, iter(new.results))

    def _move(self, source: ir.Block, block: ir.Block, carried: Sequence[ir.Value]) -> None:
        *body, end = source.operations
        for op in (*body, end):
            block.append(op)
        self.rewrite(body)
        with before(end):
            parts = self._parts(end.operands, carried)
        end.operation.erase()
        scf.YieldOp(parts, ip=ir.InsertionPoint(block))

    def _pieces(self, tile: ir.Value) -> Iterator[tuple[list[Places], int]]:
        """Yields the parts in which a tile crosses a branch, and for packed ones their number of words."""
        bits = tile.type.element_type.width
        for run in self._elements.runs(tile):
            if bits < 32 and len(run) > 1:
                yield run, max(len(run) * bits // 32, 1)
            else:
                yield from (([places], 0) for places in run)

    def _types(self, value: ir.Value) -> list[ir.Type]:
        if not is_tile(value):
            return [value.type]
        element = value.type.element_type
        return [
            ir.VectorType.get([words], ir.IntegerType.get_signless(len(run) * element.width // words))
            if words
            else element
            for run, words in self._pieces(value)
        ]

    def _parts(self, values: Sequence[ir.Value], like: Sequence[ir.Value]) -> list[ir.Value]:
        parts, elements = [], self._elements
        for value, model in zip(values, like):
            if not is_tile(value):
                parts.append(value)
                continue
            for run, words in self._pieces(model):
                first = elements.at(value, run[0])
                parts.append((elements.gathered(value, run).as_lanes(words) if words else first).ir)
        return parts

    def _take(self, values: Sequence[ir.Value], like: Sequence[ir.Value], parts: Iterator[ir.Value]) -> None:
        for value, model in zip(values, like):
            if not is_tile(value):
                value.replace_all_uses_with(next(parts))
                continue
            for run, words in self._pieces(model):
                part, type_ = Value(next(parts)), ir.VectorType.get([len(run)], value.type.element_type)
                found = scalars(Value(vector.bitcast(type_, part.ir))) if words else [part]
                self._elements.define(value, run, found)

    def contract(self, op: ir.OpView) -> None:
        unit, elements, product = self._unit, self._elements, self._layouts.products[op.result]
        count = len(unit.rows.offsets)
        tiles = [product.rows[start : start + count] for start in range(0, len(product.rows), count)]
        held = {
            (rows, columns): list(itertools.product(rows, columns))
            for rows in tiles
            for columns in product.columns
        }
        totals = {key: elements.gathered(op.acc, own) for key, own in held.items()}
        per_lane = len(product.depth) * DEPTH // op.lhs.type.shape[1]
        step = per_lane * unit.depth // DEPTH
        for start in range(0, len(product.depth), step):
            depth = product.depth[start : start + step]
            lefts = [self._left(op, rows, depth, start) for rows in tiles]
            for right, columns in zip(self._rights(op, product, depth, per_lane), product.columns):
                for left, rows in zip(lefts, tiles):
                    totals[rows, columns] = self._instructions.multiply(
                        unit, left, right, totals[rows, columns]
                    )
        for key, own in held.items():
            elements.define(op.result, own, scalars(totals[key]))

    def _left(self, op: ir.OpView, rows: Axis, depth: Axis, start: int) -> Value:
        unit, elements = self._unit, self._elements
        if unit.replicates and self._layouts.is_fixed(op.lhs):
            own = self._layouts.of(op.lhs)[1][start // 2 : (start + len(depth)) // 2]
            mine = elements.gathered(op.lhs, [(rows[0], at) for at in own])
            words = scalars(mine.as_lanes(len(own) // 2))
            theirs = [elements.exchange(each, unit.columns.divisor) for each in words]
            is_low = elements.lane < unit.columns.divisor
            both = [select(is_low, a, b) for a, b in zip(words + theirs, theirs + words)]
            return Value(
                vector.bitcast(ir.VectorType.get([len(depth)], mine.element), from_elements(both).ir)
            )
        places = [(row, at) for k in range(0, len(depth), 2) for row in rows for at in depth[k : k + 2]]
        return elements.gathered(op.lhs, places)

    def _rights(self, op: ir.OpView, product: Product, depth: Axis, per_lane: int) -> Iterator[Value]:
        """Yields the right operand of each column tile, for these k."""
        if not product.transposes:
            for column in product.right_columns:
                yield self._elements.gathered(
                    op.rhs, [(column, k) if is_transposed(op) else (k, column) for k in depth]
                )
            return
        load, (rows, columns), read = (
            op.rhs.owner,
            self._instructions.supplied,
            self._instructions.load_transposed,
        )
        assert read is not None
        for first in range(0, op.result.type.shape[1], DEPTH):
            with before(load):
                corners = ((Place(rows, k.offset), Place(columns, first)) for k in depth[::per_lane])
                blocks = [read(load.base, self._elements.offset(load, corner)) for corner in corners]
            for parts in zip(*blocks):
                yield (
                    from_elements([each for part in parts for each in scalars(part)])
                    if parts[1:]
                    else parts[0]
                )


_RULES = {
    "gpu.subgroup_id": _Rules.wave,
    "gpu.barrier": _Rules.barrier,
    "memref.alloca": _Rules.shared_memory,
    "scf.for": _Rules.loop,
    "scf.if": _Rules.branch,
    "vector.contract": _Rules.contract,
    "vector.extract": _Rules.extract,
    "vector.gather": _Rules.gather,
    "vector.scatter": _Rules.scatter,
}
