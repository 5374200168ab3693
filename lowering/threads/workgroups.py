"""Gives each row of a kernel to a workgroup, or to a part of one."""

from norm_mlir.dialect.bindings import arith, gpu, ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import body_of, name_of, retype, symbol_of
from norm_mlir.dialect.values import Value, integer, when
from norm_mlir.lowering.abi import MAX_ROWS
from norm_mlir.lowering.threads.distribute import distribute
from norm_mlir.lowering.threads.reduce import address_space, lower_reductions
from norm_mlir.passes.schedule.record import KernelSchedule, Schedule
from norm_mlir.passes.targets import Target


def to_workgroups(
    function: ir.OpView, schedule: Schedule, target: Target, is_part: bool = False
) -> ir.OpView:
    """Builds a `gpu.func`. The last argument of a joint kernel's part is the first of its workgroups."""
    kernel, rows, end = _open_kernel(function, schedule)
    with ir.InsertionPoint(end):
        thread = Value(gpu.thread_id(gpu.Dimension.x, upper_bound=schedule.block))
        row = Value(gpu.block_id(gpu.Dimension.x, upper_bound=MAX_ROWS))
        if is_part:
            # In an earlier part's workgroup this wraps round, and so lies past the last row too.
            block = (row - Value(list(body_of(kernel).arguments)[-1])).apply(arith.index_castui, integer(32))
            row = block.apply(arith.index_castui, row.type)
        if schedule.rows_per_block == 1 and not is_part:
            _inline(rows, row)
        else:
            if schedule.rows_per_block > 1:
                row = row * schedule.rows_per_block + thread // schedule.threads_per_row
                thread = thread % schedule.threads_per_row
            # Rows that share a workgroup meet at no barrier, so those past the last may skip everything.
            with when(row < Value(rows.upperBound)):
                _inline(rows, row)
    distribute(kernel, schedule, thread)
    lower_reductions(kernel, schedule.threads_per_row, target.wave, thread)
    return kernel


def one_workgroup_each(function: ir.OpView, schedule: KernelSchedule) -> ir.OpView:
    """Builds a `gpu.func` in which each workgroup runs one iteration of the function's outer loop."""
    kernel, items, end = _open_kernel(function, schedule)
    with ir.InsertionPoint(end):
        _inline(items, Value(gpu.block_id(gpu.Dimension.x, upper_bound=MAX_ROWS)))
    return kernel


def _open_kernel(function: ir.OpView, schedule: KernelSchedule) -> tuple[ir.OpView, ir.OpView, ir.OpView]:
    """Builds a `gpu.func` of what precedes the function's loop. Returns it, that loop, and its terminator."""
    *setup, rows, _ = _expect_row_loop(function)
    retype(function, _in_global_memory)
    kernel = gpu.GPUFuncOp(function.type, symbol_of(function), known_block_size=[schedule.block, 1, 1])
    kernel.attributes["kernel"] = ir.UnitAttr.get()  # The builder sets an older spelling.
    schedule.attach(kernel)
    for old, new in zip(body_of(function).arguments, kernel.add_entry_block().arguments):
        old.replace_all_uses_with(new)
    with ir.InsertionPoint(body_of(kernel)):
        end = gpu.ReturnOp([])
    for op in setup:
        op.move_before(end)
    return kernel, rows, end


def _expect_row_loop(function: ir.OpView) -> list[ir.OpView]:
    body = [] if function.is_external else list(body_of(function).operations)
    if len(body) < 2 or name_of(body[-2]) != "scf.for" or body[-2].results or body[-1].operands:
        raise IRError.at(function, "a kernel must end in its loop over rows, as --norm-to-vector leaves it")
    return body


def _inline(rows: ir.OpView, row: Value) -> None:
    """Moves the body of the loop over rows to the insertion point, for one row."""
    rows.induction_variable.replace_all_uses_with(row.ir)
    for op in list(rows.body.operations)[:-1]:
        ir.InsertionPoint.current.insert(op.detach_from_parent())


def _in_global_memory(type_: ir.Type) -> ir.Type:
    if not isinstance(type_, ir.MemRefType) or type_.memory_space is not None:
        return type_
    return ir.MemRefType.get(type_.shape, type_.element_type, type_.layout, address_space("global"))
