"""Finds the work of one item: a KV head, a split, and a tile of one sequence's queries and heads."""

from dataclasses import dataclass

from norm_mlir.dialect.bindings import arith
from norm_mlir.dialect.values import Value, integer, select
from norm_mlir.lowering.tiles.memory import Tensors
from norm_mlir.lowering.tiles.tile import full, least, most, only, only_if, positions, reduce, repeat, word

_STARTS_A_LANE = 4


@dataclass(frozen=True)
class Item:
    """A sequence's rows count through its queries, and within each through the heads that share a KV head."""

    kv_head: Value
    split: Value
    group: Value
    """The heads that share a KV head."""
    sequence: Value
    is_sequence: Value
    """False for the ragged queries that lie before the first sequence or after the last."""
    batch: Value
    first_query: Value
    """Where the sequence starts on q's first two axes."""
    queries: Value
    first_row: Value
    last_row: Value
    """The rows of this tile. Ragged queries have spare tiles, whose last row is before their first."""

    def query(self, row: Value) -> Value:
        return row // self.group

    def head(self, row: Value) -> Value:
        return self.kv_head * self.group + row % self.group

    def place(self, row: Value) -> tuple[Value, Value, Value]:
        """Returns a row's indices in q."""
        return self.batch, self.first_query + self.query(row), self.head(row)


def find_item(tensors: Tensors, number: Value, tile_rows: int, lanes: int) -> Item:
    """Decodes an item's number. Neighbours differ in the KV head, and so read adjacent memory."""
    kv_heads = tensors.size("k", 2)
    group, tile = tensors.size("q", 2) // kv_heads, number // kv_heads // tensors.slices
    if "query_starts" in tensors:
        sequence, is_sequence, first, queries, tile = _ragged(tensors, tile, group, tile_rows, lanes)
    else:
        first, queries = word(0), tensors.size("q", 1)
        tiles = (queries * group + (tile_rows - 1)) // tile_rows
        # A causal sequence's last tile has the most keys, so it starts first.
        sequence, is_sequence, tile = tile // tiles, word(0).equals(0), tiles - 1 - tile % tiles
    batch = word(0) if "query_starts" in tensors else sequence
    last_row = select(tile < 0, word(-(1 << 31)), least(tile * tile_rows + tile_rows, queries * group) - 1)
    split = number // kv_heads % tensors.slices
    return Item(
        number % kv_heads,
        split,
        group,
        sequence,
        is_sequence,
        batch,
        first,
        queries,
        tile * tile_rows,
        last_row,
    )


def _ragged(
    tensors: Tensors, tile: Value, group: Value, tile_rows: int, lanes: int
) -> tuple[Value, Value, Value, Value, Value]:
    """Finds the sequence that a tile belongs to, and the tile's number within it.

    The starts cut q into one segment more than their number. Segment s has the tiles from
    `its first row // tile_rows + s` on, which leaves room for all of its rows whatever the others are.
    """
    count, total = tensors.size("query_starts", 0), tensors.size("q", 1)
    width = lanes * _STARTS_A_LANE

    def start(number: Value) -> Value:
        return tensors.position("query_starts", most(least(number, count - 1), 0), last=total)

    def count_passed(first: Value, state: list[Value]) -> list[Value]:
        numbers = first + positions(width, 0)
        passed = (numbers < count) & (start(numbers) * group // tile_rows + numbers < tile)
        return [state[0] + passed.apply(arith.extui, integer(32))]

    (passed,) = repeat(word(0), count, width, [full(0, width, 1, integer(32))], count_passed)
    segment = only(reduce("add", passed, 0))
    first, end = select(segment > 0, start(segment - 1), 0), select(segment < count, start(segment), total)
    own = tile - first * group // tile_rows - segment
    return segment - 1, (segment > 0) & (segment < count), first, most(end - first, 0), own


def find_keys(tensors: Tensors, item: Item) -> tuple[Value, Value]:
    """Returns where the sequence's keys start on k's second axis, and how many it has."""

    def read() -> list[Value]:
        first, length = word(0), tensors.size("k", 1)
        if "pages" in tensors:
            length = select(tensors.size("k", 0) > 0, length * tensors.size("pages", 1), 0)
        if "key_starts" in tensors:
            first, end = (tensors.position("key_starts", item.sequence + n, last=length) for n in (0, 1))
            length = most(end - first, 0)
        if "lengths" in tensors:
            length = tensors.position("lengths", item.sequence, last=length)
        return [first, length]

    first, length = (
        only_if(item.is_sequence, read, [word(0), word(0)]) if "query_starts" in tensors else read()
    )
    return first, length
