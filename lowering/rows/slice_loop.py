"""The loop over one slice of a batch, for a kernel that sums over rows."""

from collections.abc import Mapping

from norm_mlir.dialect.bindings import ub
from norm_mlir.dialect.values import Value, constant, either, loop
from norm_mlir.lowering.abi import Argument, Interface
from norm_mlir.lowering.rows.addresses import Addresses
from norm_mlir.lowering.rows.emitter import RowEmitter
from norm_mlir.passes.row_program import RowProgram


def emit_slice(
    program: RowProgram, interface: Interface, arguments: Mapping[Argument, Value], row: Value
) -> None:
    """Fills one row of each workspace.

    Slices are interleaved, so that the workgroups that run together read neighbouring rows.
    """
    schedule, slices = interface.schedule, arguments[Argument("slices")]
    start = Addresses(interface, arguments, row)
    outer, steps = RowEmitter(program, start), start.indices.steps()
    sums = [op.result for op in program.sums] if schedule.resident else []
    early = [i for i in program.used if schedule.lookahead and i not in (*program.tables, *program.resized)]
    fixed = [program.inputs[i] for i in early if not program.follows_sums(i)]
    moving = [program.inputs[i] for i in early if program.follows_sums(i)]

    def at(step: Value) -> RowEmitter:
        return RowEmitter(program, Addresses(interface, arguments, row, step))

    def fetch(step: Value) -> list[Value]:
        if not (types := outer.types(moving)):
            return []
        loaded = either(
            step < steps,
            types,
            lambda: [value.ir for value in at(step).take(moving)],
            lambda: [ub.poison(type_) for type_ in types],
        )
        return list(map(Value, loaded))

    def one_row(step: Value, state: list[Value]) -> list[Value]:
        upcoming, emitter = fetch(step + slices), at(step)
        emitter.put([*fixed, *sums, *moving], [*shared, *state])
        emitter.emit()
        return [*emitter.take(sums), *upcoming]

    if not schedule.resident:
        outer.store_sums()
    zeros = [constant(0, type_) for type_ in outer.types(sums)]
    first, shared = fetch(start.indices.step), outer.take(fixed)
    state = loop(start.indices.step, steps, slices, [*zeros, *first], one_row)
    if schedule.resident:
        outer.put(sums, state[: len(zeros)])
        outer.store_sums()
