"""Emits attention as the program of one wave: an online softmax over the steps of one split."""

import math
from collections.abc import Callable, Sequence

from norm_mlir.dialect.attention_sizes import MAX_POSITIONS, STATISTICS
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.bindings import math as math_dialect
from norm_mlir.dialect.types import F16, I1
from norm_mlir.dialect.values import Value, constant, f32, fma, select, when
from norm_mlir.lowering.rows.addresses import memory_element
from norm_mlir.lowering.tiles.attention import partials
from norm_mlir.lowering.tiles.attention.cache import Cache, warm
from norm_mlir.lowering.tiles.attention.feeds import Feed, Step
from norm_mlir.lowering.tiles.attention.masking import Mask
from norm_mlir.lowering.tiles.attention.partials import Columns, Partial
from norm_mlir.lowering.tiles.attention.rows import Item, find_item, find_keys
from norm_mlir.lowering.tiles.interface import AttentionInterface
from norm_mlir.lowering.tiles.memory import Memory, Tensors, Workgroup
from norm_mlir.lowering.tiles.tile import (
    as_factor,
    contract,
    exp,
    full,
    least,
    most,
    only_if,
    positions,
    reduce,
    repeat,
    wide,
    word,
)
from norm_mlir.passes.schedule.attention import shared_layout

_BRANCHED_KEYS = 32
"""The fewest keys in a wave's step for which a branch costs less than comparing each one's position."""
_F16_DOUBLINGS = 14
"""f16 weights are scaled up by this power of two, or small ones would be subnormal, which gfx90a flushes."""


def emit_attention(
    _: ir.OpView, interface: AttentionInterface, tensors: Tensors, group: Workgroup, number: Value
) -> None:
    item = find_item(tensors, number, interface.schedule.tile_rows, group.lanes)
    emitter = _Emitter(interface, tensors, group, item)
    emitter.warm()
    with when(item.last_row >= item.first_row):
        emitter.emit()


class _Emitter:
    def __init__(self, interface: AttentionInterface, tensors: Tensors, group: Workgroup, item: Item) -> None:
        self._schedule = schedule = interface.schedule
        self._tensors, self._group, self._item = tensors, group, item
        self._options, self._layout = interface.program.options, shared_layout(interface.program, schedule)
        self._doublings = _F16_DOUBLINGS if tensors.types["q"].element is F16 else 0
        self._early_scale = float(self._options.get("scale", schedule.row_length**-0.5))
        self._late_scale = 1.0
        """The scale, if it can wait for the exponential, which has to multiply its operand anyway."""
        is_plain = "softcap" not in self._options and "key_scale" not in tensors
        if (
            is_plain
            and 0 < self._early_scale < 1
            and ("mask" not in tensors or tensors.types["mask"].element is I1)
        ):
            self._early_scale, self._late_scale = 1.0, self._early_scale
        self._key_wave = group.wave // schedule.column_waves % schedule.key_waves
        share, own = schedule.tile_rows // schedule.row_waves, positions(schedule.wave_rows, 0)
        self._local = group.wave // (schedule.column_waves * schedule.key_waves) * share + own
        """The numbers of the wave's rows within the tile."""
        self._is_row = (own < share) & (self._local <= item.last_row - item.first_row)
        self._rows = least(item.first_row + self._local, item.last_row)
        # The last wave's columns are moved back to end with the row, and so may overlap its neighbour's.
        wanted = group.wave % schedule.column_waves * schedule.wave_columns
        first = least(wanted, schedule.row_length - schedule.wave_columns)
        is_own = word(0).equals(0)
        if schedule.column_waves * schedule.wave_columns > schedule.row_length:
            is_own = first + positions(schedule.wave_columns, 1) >= wanted
        self._columns = Columns(first, is_own, wanted.equals(0))

    def warm(self) -> None:
        """Prefetches K and V while a dependent launch has yet to wait.

        No mask or length may be read until then, so it takes the keys that it would in a full cache.
        """
        schedule, tensors, item = self._schedule, self._tensors, self._item
        is_dense = not any(role in tensors for role in ("pages", "query_starts", "key_starts"))
        if schedule.dependent_launch and is_dense and not schedule.stages:
            warm(tensors, item, self._group, schedule, *self._split(*self._tile_band(tensors.size("k", 1))))

    def emit(self) -> None:
        schedule, tensors, item = self._schedule, self._tensors, self._item
        first_key, length = find_keys(tensors, item)
        first, end = self._tile_band(length)
        mask = Mask(tensors, item, self._group, self._layout, first, end) if "mask" in tensors else None
        if mask:
            first, end = mask.scan(has_band=bool(self._options.keys() & {"causal", "ahead", "window"}))
        begin, stop = self._split(first, end)

        def is_wanted(keys: Value) -> Value:
            inside = (keys >= first) & (keys < stop) if mask or "window" in self._options else keys < stop
            return inside & mask.is_seen(keys) if mask else inside

        def walk() -> list[Value]:
            queries = None if schedule.reloads_queries else self._queries()
            cache = Cache(tensors, item, first_key, end - 1, is_wanted, schedule.cache_hint != "none")
            own_key = self._key_wave * schedule.wave_keys
            feed = Feed(schedule, cache, self._group, self._buffers(), own_key, self._columns.first)
            return feed.run(begin, stop, start, self._step(queries, length, mask))

        start = Partial.empty(schedule.wave_rows, schedule.wave_columns)
        part = self._finished(Partial(*only_if(begin < stop, walk, start)))
        (self._merge_waves if schedule.key_waves > 1 else self._write_own)(part)

    def _queries(self) -> Value:
        starts = self._tensors.offset("q", *self._item.place(self._rows)).broadcast(self._rows.type)
        return self._tensors.memory("q").load_rows(starts, self._schedule.row_length)

    def _band(self, rows: Value, length: Value) -> tuple[Value, Value]:
        """Returns the first key that each row sees by its position, and the end of those keys."""
        options, item = self._options, self._item
        position = item.query(rows) + (length - item.queries if options.get("align", "last") == "last" else 0)
        first, end = word(0), length
        if "window" in options:
            first = most(position - (min(int(options["window"]), MAX_POSITIONS) - 1), 0)
        if "causal" in options or "ahead" in options:
            end = most(least(position + (min(int(options.get("ahead", 0)), MAX_POSITIONS) + 1), length), 0)
        return first, end

    def _tile_band(self, length: Value) -> tuple[Value, Value]:
        return self._band(self._item.first_row, length)[0], self._band(self._item.last_row, length)[1]

    def _split(self, first: Value, end: Value) -> tuple[Value, Value]:
        """Returns the keys of this split, which starts at a multiple of the step."""
        step, split, splits = self._schedule.step_keys, self._item.split, self._tensors.slices
        origin = first // step * step
        if fixed := self._schedule.split_length:
            begin, stop = most(split * fixed, origin), select(split < splits - 1, split * fixed + fixed, end)
        else:
            share = ((most(end - origin, 0) + (step - 1)) // step + splits - 1) // splits * step
            begin, stop = origin + split * share, origin + split * share + share
        return begin, select(first < end, least(stop, end), 0)

    def _finished(self, part: Partial) -> Partial:
        """Applies the factors that the loop left out. The first wave of the first split adds the sinks."""
        values, largest, total = part
        if self._late_scale != 1:
            largest = select(total.equals(0.0), largest, largest * self._late_scale)
        if self._doublings or "value_scale" in self._tensors:
            shrink = 2.0**-self._doublings
            values, total = values * self._scale("value_scale", shrink), total * shrink
        if "sinks" not in self._tensors:
            return Partial(values, largest, total)
        sinks = self._tensors.read("sinks", self._item.head(self._rows)).to(f32())
        sinks = select((self._item.split | self._key_wave).equals(0), sinks, -math.inf)
        sink = Partial(constant(0, values.type), sinks, constant(1, total.type))
        return partials.merge([Partial(values, largest, total), sink])

    def _scale(self, role: str, factor: float) -> "Value | float":
        if role not in self._tensors:
            return factor
        shape = self._tensors.types[role].shape
        head = [least(self._item.kv_head, self._tensors.size(role, 0) - 1) for _ in shape]
        return self._tensors.read(role, *head) * factor

    def _buffers(self) -> dict[str, Memory]:
        if not (keys := self._schedule.stages * self._schedule.step_keys):
            return {}
        layout, stored = self._layout, self._tensors.types["k"]
        pitches = (pitch // stored.element.size for pitch in (layout.key_pitch, layout.value_pitch))
        return {
            role: self._group.buffer(start, keys * pitch, memory_element(stored), pitch)
            for role, start, pitch in zip("kv", (0, layout.values), pitches)
        }

    def _step(self, held: Value | None, length: Value, mask: Mask | None) -> Step:
        schedule, options = self._schedule, self._options
        stored, factor = (self._tensors.types[role].element for role in "kq")
        cap = float(options.get("softcap", 0))
        scale, late = self._scale("key_scale", self._early_scale), self._late_scale
        first_seen, end_seen = self._band(self._rows, length)
        first_common, end_common = (
            self._band(self._item.last_row, length)[0],
            self._band(self._item.first_row, length)[1],
        )

        def in_band(scores: Value, first: Value) -> Value:
            """Hides the keys that a row does not see by its position. Most steps have none, and skip this."""

            def hide() -> list[Value]:
                is_seen = (numbers := positions(schedule.wave_keys, 1)) < end_seen - first
                if "window" in options:
                    is_seen &= numbers >= first_seen - first
                return [select(is_seen, scores, -math.inf)]

            if schedule.wave_keys < _BRANCHED_KEYS:
                return hide()[0]
            return only_if(
                (first < first_common) | (first + schedule.wave_keys > end_common), hide, [scores]
            )[0]

        def step(
            first: Value,
            state: Sequence[Value],
            take_keys: Callable[[], Value],
            release_keys: Callable[[], None],
            take_values: Callable[[], Value],
        ) -> Partial:
            old, numbers = Partial(*state), positions(schedule.wave_keys, 1)
            entries = mask.entries(self._rows, first + numbers) if mask else None
            queries = held or self._queries()
            zeros = full(0, schedule.wave_rows, schedule.wave_keys)
            scores = contract(queries, as_factor(take_keys(), stored, factor), zeros, transposed=True)
            release_keys()
            if scale != 1:
                scores *= scale
            if cap:
                scores = Value(math_dialect.tanh((scores * (1 / cap)).ir)) * cap
            if mask and entries:
                scores = mask.apply(scores, entries)
            scores = in_band(scores, first)
            largest = old.largest.maxnum(reduce("maxnumf", scores, 1))
            weights, kept = exp(scores - largest, late, self._doublings), exp(old.largest - largest, late)
            total = fma(old.total, kept, reduce("add", weights, 1))
            rounded, scaled = weights.to(queries.element), old.values * kept
            values = as_factor(take_values(), stored, factor)
            return Partial(contract(rounded, values, scaled, transposed=False), largest, total)

        return step

    def _write_own(self, part: Partial) -> None:
        self._write(self._rows, part, self._columns, self._is_row)

    def _merge_waves(self, part: Partial) -> None:
        """Merges what the waves found for their keys through shared memory, a vector to each thread."""
        schedule, group, item = self._schedule, self._group, self._item
        size, rows = schedule.row_length, schedule.tile_rows
        buffer = group.buffer(0, schedule.key_waves * rows * (size + STATISTICS), f32())
        partials.store(
            buffer, wide(self._key_wave * rows + self._local), size, part, self._columns, self._is_row
        )
        group.barrier()
        count = (item.last_row + 1 - item.first_row) * (size // STATISTICS)

        def merge_vectors(first: Value, _: list[Value]) -> list[Value]:
            numbers = first + positions(group.lanes, 0)
            local, columns = partials.vectors(least(numbers, count - 1), size, STATISTICS)
            parts = [
                partials.load(buffer, wide(local + wave * rows), size, columns.first, STATISTICS)
                for wave in range(schedule.key_waves)
            ]
            self._write(item.first_row + local, partials.merge(parts), columns, numbers < count)
            return []

        repeat(group.wave * group.lanes, count, schedule.block, [], merge_vectors)

    def _write(self, rows: Value, part: Partial, columns: Columns, wanted: Value) -> None:
        tensors, place = self._tensors, self._item.place(rows)
        with when(tensors.slices.equals(1)):
            partials.finish(tensors, place, part, columns, wanted, self._options.get("empty"))
        with when(tensors.slices > 1):
            numbers = partials.workspace_rows(tensors, self._item.split, place)
            partials.store(
                tensors.memory("workspace"), numbers, self._schedule.row_length, part, columns, wanted
            )
