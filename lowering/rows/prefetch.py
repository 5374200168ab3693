"""Prefetches later rows into the L2 cache, as the schedule's `warm_rows` says, to keep memory busy.

A GPU has other waves to run meanwhile, so a row's threads ask for one whole row before they start. A CPU core
would stall on so many requests, so each step of each pass asks for a share.
"""

from norm_mlir.dialect.bindings import ir, memref
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.values import Value, index, loop
from norm_mlir.lowering.abi import Argument
from norm_mlir.lowering.rows.addresses import Addresses
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.targets import Target, find_target

INTO_L2 = 2
"""The locality hint. The L1 is for the row that is being read again."""
_SMALL_BATCH = 128
"""The batch size below which a GPU starts all rows at once, so that prefetching would only delay them."""


def line_of(view: ir.Value, target: Target) -> int:
    """Returns how many of the memref's elements a cache line holds."""
    return int(target.heuristics.line_bytes * 8 // view.type.element_type.width)


def _ask(view: ir.Value, column: Value) -> list[Value]:
    """Emits a prefetch, which stands for adjacent lines: one for each of the row's threads."""
    memref.prefetch(view, [column.ir], is_write=False, locality_hint=INTO_L2, is_data_cache=True)
    return []


class Prefetcher:
    def __init__(self, program: RowProgram, addresses: Addresses) -> None:
        self._program, self._addresses, self._schedule = program, addresses, addresses.interface.schedule
        self._target = find_target(self._schedule.target)
        self._distance = self._schedule.warm_rows - 1

    def before_row(self) -> None:
        if self._distance < 0 or not self._target.is_gpu:
            return
        with self._addresses.ahead(self._distance, _SMALL_BATCH if self._distance else 0) as later:
            for position in self._program.streamed:
                self._sweep(later.row(Argument("input", position)))

    def _sweep(self, view: ir.Value) -> None:
        step = line_of(view, self._target) * self._schedule.threads_per_row
        loop(index(0), self._addresses.length, step, [], lambda column, _: _ask(view, column))

    def in_step(self, phase: int, column: Value) -> None:
        """Emits the share of the loop's step that starts at `column`, in pass number `phase`."""
        schedule, rows, interface = self._schedule, self._distance, self._addresses.interface
        if rows < 1 or self._target.is_gpu or schedule.resident or not schedule.row_length:
            return
        length, tile = schedule.row_length, schedule.chunks * schedule.chunk_length
        share, step = ceil_div(tile, schedule.passes), column // tile + phase * (length // tile)
        part = step % rows  # The furthest row gets its first part, and the next row its last.
        later, start = self._addresses.later(rows - part), part * (length // rows) + step // rows * share
        outputs = [Argument("output", position) for position in self._program.streamed_outputs]
        for pointer in (*(Argument("input", position) for position in self._program.streamed), *outputs):
            view, per_byte = later.row(pointer), interface.tensor(pointer).element.per_byte
            for offset in range(0, ceil_div(share, per_byte), line_of(view, self._target)):
                _ask(view, start // per_byte + offset)
