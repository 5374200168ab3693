"""Fetches a CPU kernel's next rows while it works on this one.

Left to the hardware, only the first pass reads from memory and only the last writes to it, so memory and
arithmetic take turns. Here each pass asks for an equal share of the coming rows of every operand and result.
"""

from norm_mlir.dialect.bindings import ir, memref
from norm_mlir.dialect.rewriting import body_of, clone_with, name_of, producer, walk
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.values import Value
from norm_mlir.passes.schedule.record import Schedule

_LINE_BYTES = 64
_ROW_BYTES = range(1 << 11, 1 << 18)
"""Of all operands together. The hardware keeps ahead of shorter rows, and two longer ones outgrow the L2."""
_ROWS_AHEAD = (1, 2, 4)
"""A core's own prefetcher works within a page, so walking four rows at once drew 15% more bandwidth."""
_INTO_L2 = 2
"""The locality hint. The L1 is for the row that is being read again."""


def prefetch_rows(kernel: ir.OpView, schedule: Schedule) -> None:
    """Needs one thread's code. Leaves alone a row that is resident or of unknown length."""
    tile = schedule.chunks * schedule.chunk_length
    for rows in walk(kernel, "scf.for"):
        if passes := [op for op in body_of(rows).operations if _steps_by(op, tile) and _accesses(op)]:
            _prefetch(rows, passes, schedule)


def _steps_by(op: ir.OpView, columns: int) -> bool:
    step = producer(op.step, "arith.constant") if name_of(op) == "scf.for" else None
    return step is not None and step.value.value == columns


def _accesses(loop: ir.OpView) -> list[ir.OpView]:
    return [op for op in body_of(loop).operations if name_of(op) in ("vector.load", "vector.store")]


def _prefetch(rows: ir.OpView, passes: list[ir.OpView], schedule: Schedule) -> None:
    row = Value(rows.induction_variable)
    moved = {
        op.base: op.result.type if op.results else op.valueToStore.type
        for loop in passes
        for op in _accesses(loop)
        if row.ir in _leaves(op.base)
    }
    chunk_bytes = {view: type_.shape[0] * type_.element_type.width // 8 for view, type_ in moved.items()}
    row_bytes = sum(chunk_bytes.values()) * schedule.row_length // schedule.chunk_length
    if row_bytes not in _ROW_BYTES:
        return
    ahead = max(count for count in _ROWS_AHEAD if count * row_bytes <= _ROW_BYTES.stop)
    length, tile = schedule.row_length, schedule.chunks * schedule.chunk_length
    share = ceil_div(tile, len(passes))
    for number, loop in enumerate(passes):
        with ir.InsertionPoint.at_block_begin(body_of(loop)), loop.location:
            step = Value(loop.induction_variable) // tile + number * (length // tile)
            # The furthest row gets its first part, and the next row its last.
            part = step % ahead
            later = (row + (ahead - part) * Value(rows.step)).minimum(Value(rows.upperBound) - 1)
            column, known = part * (length // ahead) + step // ahead * share, {row.ir: later.ir}
            for view, type_ in moved.items():
                grain, size = schedule.chunk_length // type_.shape[0], type_.element_type.width // 8
                for offset in range(0, ceil_div(share, grain), _LINE_BYTES // size):
                    memref.prefetch(
                        _again(view, known), [(column // grain + offset).ir], False, _INTO_L2, True
                    )


def _leaves(value: ir.Value) -> set[ir.Value]:
    """The arguments that an address is computed from; none if it takes more than arithmetic."""
    leaves, pending = set(), [value]
    while pending:
        if (op := producer(value := pending.pop())) is None:
            leaves.add(value)
        elif name_of(op).startswith(("arith.", "memref.reinterpret_cast")):
            pending += op.operands
        else:
            return set()
    return leaves


def _again(value: ir.Value, known: dict[ir.Value, ir.Value]) -> ir.Value:
    """`value` computed anew, with the replacements in `known`."""
    if value not in known and (op := producer(value)) is not None:
        known[value] = clone_with(op, [_again(operand, known) for operand in op.operands]).result
    return known.get(value, value)
