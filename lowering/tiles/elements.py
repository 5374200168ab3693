"""Computes single elements of tiles on demand, as one lane's scalars."""

import functools
import math
from collections.abc import Callable, Sequence

from norm_mlir.dialect.bindings import gpu, ir, vector
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.elementwise import scalar_of
from norm_mlir.dialect.rewriting import before, name_of, producer
from norm_mlir.dialect.values import Value, constant, element_of, from_elements, index
from norm_mlir.lowering.rows.memory import STREAMS
from norm_mlir.lowering.threads.reduce import COMBINERS, combining_kind, in_wave
from norm_mlir.lowering.tiles.layouts import CASTS, FIRST, Layouts, Place, Term, is_tile, longest_run
from norm_mlir.lowering.tiles.memory import PITCH, ROWS, STABLE
from norm_mlir.lowering.tiles.tile import most, word

Places = tuple[Place, ...]
"""An index along each axis of a tile."""

_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    **{kind: combiner.combine for kind, combiner in COMBINERS.items()},
    "maxnumf": Value.maxnum,
    "maxsi": most,
}


def combiner_of(reduction: ir.OpView) -> Callable[[Value, Value], Value]:
    if (kind := combining_kind(reduction)) not in _COMBINE:
        raise IRError.at(reduction, f"cannot reduce a tile by {kind}; only by {', '.join(_COMBINE)}")
    return _COMBINE[kind]


def scalars(value: Value) -> list[Value]:
    return list(map(Value, vector.ToElementsOp(value.ir).results))


class Elements:
    """Each element is built in front of the op that defines its tile, so the order of loads is kept."""

    def __init__(self, layouts: Layouts, lane: Value, lanes: int, start: ir.OpView) -> None:
        """`start` is an op in front of which `lane` is known, and before any tile."""
        self._layouts, self.lane, self._lanes, self._start = layouts, lane, lanes, start
        self._known: dict[tuple[ir.Value, Places], Value] = {}
        self._runs: dict[tuple[ir.Value, Places], Value] = {}
        self._lane_parts: dict[tuple[Term, ...], Value] = {}

    def define(self, tile: ir.Value, places: Sequence[Places], values: Sequence[Value]) -> None:
        self._known.update(zip(((tile, each) for each in places), values, strict=True))

    def at(self, tile: ir.Value, places: Places) -> Value:
        if not is_tile(tile):
            return Value(tile)
        if (tile, places) not in self._known:
            op = producer(tile)
            if op is None or op.regions or name_of(op) == "vector.contract":
                raise IRError.at(
                    op or tile.owner.owner, f"{tile.type} is needed in lanes that do not hold it"
                )
            with before(op):
                self._known[tile, places] = self._compute(op, places)
        return self._known[tile, places]

    def gathered(self, tile: ir.Value, places: Sequence[Places]) -> Value:
        """Builds a vector of these elements. A cast is made on the vector, since chips convert in pairs."""
        if cast := producer(tile, *CASTS):
            return self._apply(cast, [self.gathered(cast.operands[0], places)])
        loaded = self._runs.get((tile, places[0]))
        if loaded and loaded.lanes == len(places) and list(places) == self.run_from(tile, places[0]):
            return loaded
        return from_elements([self.at(tile, each) for each in places])

    def run_from(self, tile: ir.Value, places: Places) -> list[Places]:
        """Returns the run of adjacent columns round an element, which its lane loads or stores at once."""
        row, column = places
        length = column.run(longest_run(tile))
        start = column.offset - column.offset % length
        return [(row, column._replace(offset=start + offset)) for offset in range(length)]

    def runs(self, tile: ir.Value) -> list[list[Places]]:
        """Returns all that a lane holds of a tile, in runs."""
        rows, columns = self._layouts.of(tile)
        starts = dict.fromkeys(self.run_from(tile, (row, column))[0] for row in rows for column in columns)
        return [self.run_from(tile, start) for start in starts]

    def offset(self, access: ir.OpView, places: Places) -> Value:
        """Builds the offset of an element. Its constant part is added last, to fit into the instruction."""
        strides = [
            access.attributes[PITCH].value if PITCH in access.attributes else 0,
            ROWS in access.attributes,
        ]
        base = tuple(place._replace(offset=0) if stride else place for place, stride in zip(places, strides))
        fixed = sum(place.offset * stride for place, stride in zip(places, strides))
        return self.at(access.indices, base) + Value(access.offsets[0]) + fixed

    def alignment(self, access: ir.OpView, length: int) -> int:
        size: int = access.base.type.element_type.width // 8
        return math.gcd(size if access.alignment is None else access.alignment.value, length * size)

    def exchange(self, value: Value, distance: int) -> Value:
        """Returns `value` of the lane whose number differs by the bit `distance`."""
        return Value(gpu.shuffle(value.ir, word(distance).ir, word(self._lanes).ir, gpu.ShuffleMode.XOR)[0])

    def _compute(self, op: ir.OpView, places: Places) -> Value:
        name = name_of(op)
        if name == "vector.step":
            return self._lane_part(places[0].terms) + places[0].offset
        if name == "arith.constant" and op.value.is_splat:
            return constant(scalar_of(op).value, op.result.type.element_type)
        if name == "vector.broadcast":
            sizes = op.source.type.shape if is_tile(op.source) else ()
            return self.at(op.source, tuple(at if size > 1 else FIRST for at, size in zip(places, sizes)))
        if name == "vector.shape_cast":
            kept = [at for at, size in zip(places, op.result.type.shape) if size > 1]
            return self.at(
                op.source, tuple(kept.pop(0) if size > 1 else FIRST for size in op.source.type.shape)
            )
        if name == "vector.gather":
            return self._load(op, places)
        if name == "vector.multi_reduction":
            return self._reduce(op, places[0])
        if name.startswith(("arith.", "math.")) and name != "arith.constant":
            return self._apply(op, [self.at(operand, places) for operand in op.operands])
        raise IRError.at(op, f"cannot spread '{name}' over lanes")

    def _apply(self, op: ir.OpView, operands: Sequence[Value]) -> Value:
        type_ = element_of(op.result.type)
        if is_tile(operands[0].ir):
            type_ = ir.VectorType.get([operands[0].lanes], type_)
        attributes = dict(op.attributes.items())
        return Value(
            ir.Operation.create(name_of(op), [type_], [each.ir for each in operands], attributes).result
        )

    def _lane_part(self, terms: tuple[Term, ...]) -> Value:
        if terms not in self._lane_parts:
            with before(self._start):
                parts = (self.lane // term.divisor % term.lanes * term.stride for term in terms)
                self._lane_parts[terms] = sum(parts, index(0))
        return self._lane_parts[terms]

    def _load(self, op: ir.OpView, places: Places) -> Value:
        mask = producer(op.mask, "vector.broadcast")
        if mask is None or (always := producer(mask.source, "arith.constant")) is None or not always.value:
            raise IRError.at(op, "cannot spread a gather that has a mask over lanes")
        run = self.run_from(op.result, places) if ROWS in op.attributes else [places]
        type_ = ir.VectorType.get([len(run)], op.result.type.element_type)
        options = {"alignment": self.alignment(op, len(run)), "nontemporal": STREAMS in op.attributes or None}
        loaded = self._runs[op.result, run[0]] = Value(
            vector.load(type_, op.base, [self.offset(op, run[0]).ir], **options)
        )
        if STABLE in op.attributes:
            loaded.ir.owner.attributes[STABLE] = ir.UnitAttr.get()
        self.define(op.result, run, scalars(loaded))
        return self._known[op.result, places]

    def _reduce(self, op: ir.OpView, kept: Place) -> Value:
        (axis,), combine = op.reduction_dims, combiner_of(op)
        own = self._layouts.of(op.source)[axis]
        total = functools.reduce(
            combine, (self.at(op.source, (kept, at) if axis else (at, kept)) for at in own)
        )
        for term in own[0].terms:
            if term.lanes == self._lanes and (combiner := COMBINERS.get(combining_kind(op))):
                total = in_wave(total, combiner, term.lanes)  # Back ends use DPP or `redux` for this.
                continue
            for bit in range(term.lanes.bit_length() - 1):
                total = combine(total, self.exchange(total, term.divisor << bit))
        return combine(total, self.at(op.acc, (kept,)))
