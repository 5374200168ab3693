"""The loop over a split's steps, in each of the ways that K and V can reach a wave's registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from norm_mlir.dialect.values import Value, index
from norm_mlir.lowering.tiles.attention.cache import Cache
from norm_mlir.lowering.tiles.memory import ASYNC, Memory, Workgroup
from norm_mlir.lowering.tiles.tile import only_if, repeat, steps, wide, word
from norm_mlir.passes.schedule.attention_record import AttentionSchedule
from norm_mlir.passes.targets import find_target

Step = Callable[
    [Value, Sequence[Value], Callable[[], Value], Callable[[], None], Callable[[], Value]], Sequence[Value]
]
"""Maps a wave's first key and its state to the next state.

It calls the first function for K, the second once it is done with K, and the third for V.
"""


@dataclass(frozen=True)
class Feed:
    schedule: AttentionSchedule
    cache: Cache
    workgroup: Workgroup
    buffers: dict[str, Memory]
    """Where K and V are staged, if they are."""
    own_key: Value
    """The first of this wave's keys within a step."""
    own_column: Value

    def run(self, begin: Value, end: Value, state: Sequence[Value], step: Step) -> list[Value]:
        """Runs `step` from the key `begin` to `end`. A step past the end is not loaded."""
        if self.schedule.stages:
            return self._staged(begin, end, state, step)
        return (self._prefetched if self.workgroup.lanes > 1 else self._plain)(begin, end, state, step)

    def _columns(self, role: str) -> tuple[Value, int]:
        return (
            (word(0), self.schedule.row_length)
            if role == "k"
            else (self.own_column, self.schedule.wave_columns)
        )

    def _plain(self, begin: Value, end: Value, state: Sequence[Value], step: Step) -> list[Value]:
        """Loads each tile where it is used. A CPU has the next ones brought into its cache meanwhile."""
        count, line_bytes = self.schedule.wave_keys, find_target(self.schedule.target).heuristics.line_bytes

        def body(first: Value, state: list[Value]) -> Sequence[Value]:
            pages = self.cache.pages(first, count)
            self.cache.prefetch(first + count, count, self.schedule.row_length, line_bytes)

            def load(role: str) -> Callable[[], Value]:
                return lambda: self.cache.load(role, first, count, pages, self._columns(role), early=False)

            return step(first, state, load("k"), lambda: None, load("v"))

        return repeat(begin, end, count, state, body)

    def _prefetched(self, begin: Value, end: Value, state: Sequence[Value], step: Step) -> list[Value]:
        """Loads the next K into the registers of this one as soon as it has been used, and V likewise."""
        count, stride, size = self.schedule.wave_keys, self.schedule.step_keys, len(state)

        def load(role: str, first: Value, pages: Sequence[Value]) -> Value:
            return self.cache.load(role, first, count, pages, self._columns(role), early=True)

        def body(start: Value, carried: list[Value]) -> list[Value]:
            (keys, values, *pages), first = carried[size:], start + self.own_key
            later, tiles = self.cache.pages(first + 2 * stride, count), list[Value]()

            def refill(role: str = "k") -> None:
                tiles.append(load(role, first + stride, pages))

            state = step(first, carried[:size], lambda: keys, refill, lambda: values)
            refill("v")
            return [*state, *tiles, *later]

        first = begin + self.own_key
        pages, later = (self.cache.pages(first + ahead, count) for ahead in (0, stride))
        tiles = [load(role, first, pages) for role in "kv"]
        # The last step stands after the loop, since a branch round the loads would make each wait for all.
        last = begin + (end - 1 - begin) // stride * stride
        carried = repeat(begin, last, stride, [*state, *tiles, *later], body)
        keys, values = carried[size : size + 2]
        return list(step(last + self.own_key, carried[:size], lambda: keys, lambda: None, lambda: values))

    def _staged(self, begin: Value, end: Value, state: Sequence[Value], step: Step) -> list[Value]:
        """Has each wave copy a share of every step into a ring of buffers, from which all the waves read."""
        schedule, group, size = self.schedule, self.workgroup, len(state)
        stride, stages, direct = schedule.step_keys, schedule.stages, schedule.copies_ahead
        count, ahead = stride // group.waves, max(direct, 1)
        share = group.wave * count

        def starts(role: str, stage: Value, first: Value, rows: int) -> Value:
            return (wide(stage * stride + first) + steps(rows, 0)) * index(self.buffers[role].pitch or 0)

        def fetch(role: str, start: Value, pages: Sequence[Value]) -> Value:
            return self.cache.load(
                role, start + share, count, pages, (word(0), schedule.row_length), not direct
            )

        def put(role: str, tile: Value, stage: Value, start: Value) -> None:
            buffer = self.buffers[role].marked(*[ASYNC] * bool(direct))
            buffer.store_rows(starts(role, stage, share, count), tile, start < end)

        def send(start: Value, pages: Sequence[Value], stage: Value, held: Sequence[Value]) -> list[Value]:
            """Starts the copy of a step. Returns what is on its way through registers, or else `held`."""
            if direct:
                for role in "kv":
                    put(role, fetch(role, start, pages), stage, start)
                return []

            def both() -> list[Value]:
                return [fetch(role, start, pages) for role in "kv"]

            return only_if(start < end, both, held) if held else both()

        def body(start: Value, carried: list[Value]) -> list[Value]:
            stage, *rest = carried[size:]
            held, pages = ([], rest) if direct else (rest[:2], rest[2:])
            if stages == 1:
                group.barrier()
            for role, tile in zip("kv", held):
                put(role, tile, stage, start)
            group.barrier(2 * (direct - 1) if direct else None)
            later = self.cache.pages(start + share + (ahead + 1) * stride, count)
            held = send(start + ahead * stride, pages, (stage + ahead) % stages, held)

            def read(role: str) -> Callable[[], Value]:
                column, width = self._columns(role)
                rows = starts(role, stage, self.own_key, schedule.wave_keys) + wide(column)
                return lambda: self.buffers[role].load_rows(rows, width)

            state = step(start + self.own_key, carried[:size], read("k"), lambda: None, read("v"))
            return [*state, (stage + 1) % stages, *held, *later]

        *early, pages = (self.cache.pages(begin + share + n * stride, count) for n in range(ahead + 1))
        held = [tile for n, own in enumerate(early) for tile in send(begin + n * stride, own, word(n), [])]
        results = repeat(begin, end, stride, [*state, word(0), *held, *pages], body)[:size]
        group.barrier(0 if direct else None)  # The buffers' place is used again.
        return results
