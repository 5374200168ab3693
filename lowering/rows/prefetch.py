"""Asks the L2 cache for a row before it is loaded, which keeps memory busy while workgroups compute."""

from collections.abc import Sequence

from norm_mlir.dialect.bindings import ir, memref
from norm_mlir.dialect.values import Value, index, loop
from norm_mlir.lowering.abi import Argument
from norm_mlir.lowering.rows.addresses import Addresses

_LINE_BYTES = 128
_SMALL_BATCH = 128
"""So many rows all start at once, and asking for each other's would only delay them."""


def line_of(view: ir.Value) -> int:
    """The elements in a cache line."""
    return int(_LINE_BYTES * 8 // view.type.element_type.width)


def warm(addresses: Addresses, inputs: Sequence[int]) -> None:
    """Each prefetch stands for adjacent lines, one for each of the row's threads."""
    schedule = addresses.interface.schedule

    def sweep(view: ir.Value) -> None:
        def ask(column: Value, state: list[Value]) -> list[Value]:
            memref.prefetch(view, [column.ir], is_write=False, locality_hint=2, is_data_cache=True)
            return state

        loop(index(0), addresses.length, line_of(view) * schedule.threads_per_row, [], ask)

    distance = schedule.warm_rows - 1
    with addresses.ahead(distance, _SMALL_BATCH if distance else 0) as later:
        for position in inputs:
            sweep(later.row(Argument("input", position)))
