"""Reads a mask tensor: ahead of time to find the keys that it hides from a whole tile, and then by step."""

import functools
import math
import operator

from norm_mlir.dialect.bindings import arith
from norm_mlir.dialect.types import I1, LOWEST
from norm_mlir.dialect.values import Value, f32, integer, select
from norm_mlir.lowering.tiles.attention.rows import Item
from norm_mlir.lowering.tiles.memory import Tensors, Workgroup
from norm_mlir.lowering.tiles.tile import (
    full,
    least,
    most,
    negation,
    only,
    only_if,
    positions,
    reduce,
    repeat,
    wide,
    word,
)
from norm_mlir.passes.schedule.attention import FLAGGED_KEYS, SharedLayout

_BITS = 16
"""The keys that a thread looks at in one round, which make one word of flags."""
_NONE = -(1 << 30)


class Mask:
    def __init__(
        self,
        tensors: Tensors,
        item: Item,
        workgroup: Workgroup,
        layout: SharedLayout,
        first: Value,
        end: Value,
    ) -> None:
        """`first` and `end` bound the keys that the tile's rows can see by their positions."""
        self._tensors, self._item, self._workgroup = tensors, item, workgroup
        self._first, self._end, self._type = first, end, tensors.types["mask"]
        self._threads = workgroup.waves * workgroup.lanes
        self._flags = workgroup.buffer(layout.flags, FLAGGED_KEYS // _BITS, integer(_BITS))
        self._bounds = workgroup.buffer(layout.bounds, 3 * workgroup.waves, integer(32))

    def entries(self, rows: Value, keys: Value) -> Value:
        place = self._item.sequence, self._item.head(rows), self._item.query(rows), least(keys, self._end - 1)
        found = self._tensors.read("mask", *place)
        return found if self._type.element is I1 else found.to(f32())

    def apply(self, scores: Value, entries: Value) -> Value:
        masked = scores if self._type.element is I1 else scores + entries
        return select(self._hides(entries, -math.inf), -math.inf, masked)

    def _hides(self, entries: Value, threshold: float) -> Value:
        return entries.equals(0) if self._type.element is I1 else entries <= threshold

    def scan(self, has_band: bool) -> tuple[Value, Value]:
        """Flags the keys that some row of the tile sees, and returns their bounds.

        Models often hide a key by a type's lowest number. That gives it no weight only in a row that sees
        some other key, so it counts only if one key is seen by all the rows.
        """
        if self._type.element is I1 or has_band:
            first, end, _ = self._scan(-math.inf)
            return first, end
        first, end, has_common = self._scan(LOWEST[self._type.element])

        def again() -> list[Value]:
            self._workgroup.barrier()
            return self._scan(-math.inf)[:2]

        first, end = only_if(has_common.equals(0), again, [first, end])
        return first, end

    def _scan(self, threshold: float) -> list[Value]:
        item, group, word32 = self._item, self._workgroup, integer(32)
        thread = group.wave * group.lanes + positions(group.lanes, 0)
        _, heads, queries, _ = self._type.shape
        # Rows that share their entries are looked at once.
        first_row = item.first_row if heads != 1 else item.query(item.first_row) * item.group
        end_row = item.last_row + 1 if (heads, queries) != (1, 1) else first_row + 1
        row_step = word(1) if heads != 1 else item.group

        def one_round(start: Value, state: list[Value]) -> list[Value]:
            keys = [start + thread + bit * self._threads for bit in range(_BITS)]

            def shown(entries: list[Value], limit: float) -> Value:
                bits = (
                    negation(self._hides(each, limit)) & (key < self._end) for each, key in zip(entries, keys)
                )
                return functools.reduce(
                    operator.or_, (each.apply(arith.extui, word32) << bit for bit, each in enumerate(bits))
                )

            def one_row(row: Value, seen: list[Value]) -> list[Value]:
                entries = [self.entries(row, key) for key in keys]
                return [seen[0] | shown(entries, threshold), seen[1] & shown(entries, threshold / 2)]

            nothing, everything = (full(bits, group.lanes, 1, word32) for bits in (0, -1))
            by_any, by_all = repeat(first_row, end_row, row_step, [nothing, everything], one_row)
            place, flags = (start - self._first) // _BITS + thread, by_any.apply(arith.trunci, integer(_BITS))
            self._flags.store(wide(place), flags, place < FLAGGED_KEYS // _BITS)
            negated_first, last, has_common = state
            for bit, key in enumerate(keys):
                is_seen = (by_any & 1 << bit) > 0
                negated_first = most(negated_first, select(is_seen, 0 - key, _NONE))
                last = select(is_seen, key, last)
            return [negated_first, last, has_common | by_all]

        start = [full(number, group.lanes, 1, word32) for number in (_NONE, -1, 0)]
        found = repeat(self._first, self._end, _BITS * self._threads, start, one_round)
        for number, each in enumerate(found):
            place = wide(group.wave + number * group.waves + positions(1, 0))
            self._bounds.store(place, reduce("maxsi", each, 0), word(0).equals(0))
        group.barrier()
        waves = positions(group.waves, 0)
        negated_first, last, has_common = (
            only(reduce("maxsi", self._bounds.load(wide(waves + number * group.waves)), 0))
            for number in range(3)
        )
        return [least(0 - negated_first, last + 1), last + 1, has_common]

    def is_seen(self, keys: Value) -> Value:
        """Returns whether `scan` flagged each key. Those past the flags' room count as seen."""
        relative = keys - self._first
        at = most(least(relative, least(self._end - self._first, FLAGGED_KEYS) - 1), 0)
        place = at // (_BITS * self._threads) * self._threads + at % self._threads
        flags = self._flags.load(wide(place)).apply(arith.extui, integer(32))
        return ((flags >> at // self._threads % _BITS & 1) > 0) | (relative >= FLAGGED_KEYS)
