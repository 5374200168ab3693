"""Places a dependent launch's wait for the previous kernel, and its signal that the next one may start."""

from norm_mlir.dialect.bindings import ir, llvm
from norm_mlir.dialect.rewriting import before, body_of, name_of
from norm_mlir.lowering.backends.joint_entry import PART_OF
from norm_mlir.lowering.tiles.memory import STABLE
from norm_mlir.passes.schedule.merge import MergeSchedule
from norm_mlir.passes.schedule.record import KernelSchedule

_WAIT, _START_NEXT = "griddepcontrol.wait;", "griddepcontrol.launch_dependents;"
_HARMLESS = (
    "gpu.thread_id",
    "gpu.block_id",
    "gpu.lane_id",
    "memref.prefetch",
    "gpu.dynamic_shared_memory",
    "memref.view",
    "memref.reinterpret_cast",
    "scf.if",
    "scf.yield",
    "vector.to_elements",
)
"""The ops that read and write no memory. A prefetch goes into the L2 cache, which stays coherent."""


def wait_for_previous_kernel(kernel: ir.OpView, schedule: KernelSchedule) -> None:
    """Makes the kernel wait for all earlier work before it touches any memory but a stable weight.

    It also adds the signal that lets the next kernel start.
    """
    ops = list(body_of(kernel).operations)
    first = next(op for op in ops if not _may_precede_wait(op))
    signalled_at = ops[0] if _starts_next_at_once(kernel, schedule) else first
    for op, text in ((first, _WAIT), (signalled_at, _START_NEXT)):
        with before(op):
            llvm.inline_asm(None, [], text, "~{memory}", has_side_effects=True)


def _starts_next_at_once(kernel: ir.OpView, schedule: KernelSchedule) -> bool:
    """Returns whether the next kernel may start before this one's wait, and prefetch while memory is idle.

    That pays for the short kernels of a decoder layer. A product without a stable weight must hold the next
    kernel back, since the stable weights after it rely on its wait.
    """
    has_stable_weight = any(STABLE in op.attributes for op in body_of(kernel).operations)
    return has_stable_weight or isinstance(schedule, MergeSchedule) or PART_OF in kernel.attributes


def _may_precede_wait(op: ir.OpView) -> bool:
    name, nested = name_of(op), (each for region in op.regions for block in region for each in block)
    if name == "llvm.inline_asm":
        return not op.asm_string.value  # It only keeps LLVM from moving a load.
    is_harmless = name.startswith("arith.") or name in _HARMLESS or STABLE in op.attributes
    return is_harmless and all(map(_may_precede_wait, nested))
