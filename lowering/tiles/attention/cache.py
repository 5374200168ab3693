"""Finds keys in K and V, whether those are paged or not."""

import itertools
import math
from collections.abc import Callable, Sequence

from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.values import Value, select, when
from norm_mlir.lowering.tiles.attention.rows import Item
from norm_mlir.lowering.tiles.memory import EARLY, Tensors, Workgroup
from norm_mlir.lowering.tiles.tile import least, positions, wide, word
from norm_mlir.passes.schedule.attention_record import AttentionSchedule
from norm_mlir.passes.targets import find_target


class Cache:
    """K and V of one sequence and KV head.

    A key that is not wanted is never read. The last key that the tile sees is read in its place, which needs
    no branch, and whose value is finite if any result is, so that a weight of zero cancels it.
    """

    def __init__(
        self,
        tensors: Tensors,
        item: Item,
        first_key: Value,
        last_seen: Value,
        is_wanted: Callable[[Value], Value],
        streams: bool,
    ) -> None:
        self._tensors, self._item, self._first_key = tensors, item, first_key
        self._last_seen, self._is_wanted, self._streams = last_seen, is_wanted, streams
        self._page_size = tensors.types["k"].shape[1] if "pages" in tensors else None
        pages = self.pages(last_seen, 1)
        self._stand_in = {role: self._start(role, last_seen, pages[:1]) for role in "kv"}

    def pages(self, first: Value, count: int) -> list[Value]:
        """Looks up the pages of `count` keys from `first`, which is a multiple of `count`."""
        if self._page_size is None:
            return []
        last = self._tensors.size("k", 0) - 1
        keys = (
            least(first + at, self._last_seen) for at in range(0, count, math.gcd(count, self._page_size))
        )
        return [
            self._tensors.position("pages", self._item.sequence, k // self._page_size, last=last)
            for k in keys
        ]

    def load(
        self,
        role: str,
        first: Value,
        count: int,
        pages: Sequence[Value],
        columns: tuple[Value, int],
        early: bool,
    ) -> Value:
        """Loads `count` keys from `first`, given their `pages`. `columns` is the first and their number."""
        memory = self._tensors.memory(role, self._streams).marked(*[EARLY] * early)
        return memory.load_rows(self.rows(role, first, count, pages) + wide(columns[0]), columns[1])

    def prefetch(self, first: Value, count: int, width: int, line_bytes: int) -> None:
        pages = self.pages(first, count)
        for role in "kv":
            self._tensors.memory(role).prefetch_rows(self.rows(role, first, count, pages), width, line_bytes)

    def rows(self, role: str, first: Value, count: int, pages: Sequence[Value]) -> Value:
        """Returns the offset of each key."""
        block, numbers = count // max(len(pages), 1), positions(count, 0)
        starts = self._start(role, first, pages[:1])
        for number in range(1, len(pages)):
            later = self._start(role, first + number * block, pages[number : number + 1])
            starts = select(numbers >= number * block, later, starts)
        starts += self._tensors.offset(role, word(0), numbers % block)
        return select(self._is_wanted(first + numbers), starts, self._stand_in[role])

    def _start(self, role: str, key: Value, page: Sequence[Value]) -> Value:
        if self._page_size is None:
            return self._tensors.offset(role, self._item.sequence, self._first_key + key, self._item.kv_head)
        return self._tensors.offset(role, page[0], key % self._page_size, self._item.kv_head)


def warm(
    tensors: Tensors, item: Item, group: Workgroup, schedule: AttentionSchedule, begin: Value, stop: Value
) -> None:
    """Prefetches the first step of a dense cache's keys from `begin` to `stop`, a line to a thread."""
    line = find_target(schedule.target).heuristics.line_bytes // tensors.types["k"].element.size
    lines, thread = ceil_div(schedule.row_length, line), group.wave * group.lanes + group.lane()
    count = least(stop - begin, schedule.step_keys) * lines
    for role, first in itertools.product("kv", range(0, schedule.step_keys * lines, schedule.block)):
        number = thread + first
        with when(number < count):
            row = tensors.offset(role, item.sequence, begin + number // lines, item.kv_head)
            tensors.memory(role).prefetch(row + wide(number % lines * line))
