"""Joint kernels, which hold several independent row programs that share one launch.

Each program is a *part*, with its own rows and schedule. A joint kernel's arguments and results are those of
its parts, one after another, so a tensor that two parts read is passed twice.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import body_of, clone_with, inlined, symbol_of
from norm_mlir.passes.kernels import KIND, PARTS, add_kernel
from norm_mlir.passes.schedule.record import SCHEDULE

JOINT = "joint"
"""The kind of such a kernel."""
SCHEDULES = "norm.schedules"
"""On a joint kernel: the `norm.schedule` of each part."""
MAX_PARTS = 4
"""Each part brings a dozen kernel arguments, and a GPU holds those in scalar registers."""


def join(parts: Sequence[ir.OpView]) -> ir.OpView:
    """Builds an unnamed joint kernel from copies of these kernels, at the insertion point."""
    blocks = list(map(body_of, parts))
    results = [list(list(block.operations)[-1].operands) for block in blocks]
    inputs = [argument for block in blocks for argument in block.arguments]
    outputs = [result for each in results for result in each]
    kernel = add_kernel(inputs, outputs)
    arguments = iter(body_of(kernel).arguments)
    with ir.InsertionPoint(body_of(kernel)):
        func.ReturnOp([result for block in blocks for result in inlined(block, arguments)])
    counts = [ir.DenseI32ArrayAttr.get([len(b.arguments), len(r)]) for b, r in zip(blocks, results)]
    kernel.attributes[KIND], kernel.attributes[PARTS] = ir.StringAttr.get(JOINT), ir.ArrayAttr.get(counts)
    return kernel


@contextmanager
def parts_of(kernel: ir.OpView) -> Iterator[list[ir.OpView]]:
    """Yields a copy of each part as a kernel of its own. Any other kernel is its own only part."""
    if PARTS not in kernel.attributes:
        yield [kernel]
        return
    *body, terminator = body_of(kernel).operations
    arguments, results = list(body_of(kernel).arguments), list(terminator.operands)
    counts, parts = _counts(kernel), []
    schedules = kernel.attributes.get(SCHEDULES)
    if schedules is not None and (not isinstance(schedules, ir.ArrayAttr) or len(schedules) != len(counts)):
        raise IRError.at(kernel, f"{SCHEDULES} must list a schedule for each of {len(counts)} parts")
    with kernel.location, ir.InsertionPoint((_module := ir.Module.create()).body):
        for number, (reads, writes) in enumerate(counts):
            inputs, arguments = arguments[:reads], arguments[reads:]
            outputs, results = results[:writes], results[writes:]
            needed, ops = set(outputs), list[ir.OpView]()
            for op in reversed(body):
                if needed.intersection(op.results):
                    needed = needed.difference(op.results).union(op.operands)
                    ops.append(op)
            if not needed.issubset(inputs):
                raise IRError.at(kernel, f"part {number} reads an argument of another part")
            parts.append(part := add_kernel(inputs, outputs))
            ir.SymbolTable.set_symbol_name(part, part_name(symbol_of(kernel), number))
            _fill(part, inputs, ops[::-1], outputs)
            if schedules is not None:
                part.attributes[SCHEDULE] = schedules[number]
    yield parts


def part_name(kernel: str, number: int) -> str:
    return f"{kernel}__part{number}"


def _counts(kernel: ir.OpView) -> list[tuple[int, ...]]:
    """Returns how many arguments and results each part has."""
    found, totals = kernel.attributes[PARTS], (len(kernel.type.inputs), len(kernel.type.results))
    listed = found if isinstance(found, ir.ArrayAttr) else []
    counts = [tuple(each) if isinstance(each, ir.DenseI32ArrayAttr) else () for each in listed]
    are_pairs = all(len(each) == 2 and min(each) > 0 for each in counts)
    if not (are_pairs and len(counts) <= MAX_PARTS and tuple(map(sum, zip(*counts))) == totals):
        wanted = (
            f"the numbers of arguments and of results of up to {MAX_PARTS} parts, which add up to {totals}"
        )
        raise IRError.at(kernel, f"{PARTS} must list {wanted}, but is {found}")
    return counts


def _fill(
    kernel: ir.OpView, inputs: Sequence[ir.Value], ops: Sequence[ir.OpView], outputs: Sequence[ir.Value]
) -> None:
    """Copies `ops`, which compute `outputs` from `inputs`, into an empty kernel."""
    inside = dict(zip(inputs, body_of(kernel).arguments))
    with ir.InsertionPoint(body_of(kernel)):
        for op in ops:
            inside.update(zip(op.results, clone_with(op, [inside[each] for each in op.operands]).results))
        func.ReturnOp([inside[value] for value in outputs])
