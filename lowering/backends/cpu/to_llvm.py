"""The --norm-to-llvm pass, which lowers CPU kernels to the LLVM dialect."""

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import body_of, pattern
from norm_mlir.dialect.values import Value, index
from norm_mlir.lowering.backends.cpu import lanes
from norm_mlir.lowering.backends.cpu.tiles import lower_tiles
from norm_mlir.lowering.backends.to_llvm_dialect import convert_to_llvm, expand_arithmetic
from norm_mlir.lowering.expand.bf16 import emulate_bf16
from norm_mlir.lowering.kernel_module import expect, functions_of
from norm_mlir.lowering.kinds import schedule_of
from norm_mlir.lowering.threads.distribute import distribute
from norm_mlir.lowering.threads.reduce import by_halves, combiner_of
from norm_mlir.passes.base import Pass
from norm_mlir.passes.schedule.record import Schedule
from norm_mlir.passes.targets import find_target


class ToLLVM(Pass):
    """Lower the kernels to the LLVM dialect, for this machine's processor.

    Needs the output of --norm-to-vector for the target cpu.
    """

    name = "norm-to-llvm"

    def rewrite(self, op: ir.OpView) -> None:
        for module, _ in expect(op, self.name, "func.func", lambda target: not target.is_gpu):
            for function in functions_of(module):
                if isinstance(schedule := schedule_of(function, self.name), Schedule):
                    _prepare(function, schedule)
                else:
                    lower_tiles(function)
                    expand_arithmetic(function)
                    emulate_bf16(function)
            convert_to_llvm(
                module,
                "convert-math-to-llvm",
                "convert-vector-to-llvm",
                "convert-func-to-llvm{use-bare-ptr-memref-call-conv=true}",
            )


def _prepare(kernel: ir.OpView, schedule: Schedule) -> None:
    """Rewrites the ops of a kernel for which the upstream conversions would generate poor code."""
    splits = schedule.vector_width % 2 == 0 and lanes.gains(kernel)
    with ir.InsertionPoint.at_block_begin(body_of(kernel)):
        thread = index(0)  # One thread has the whole row.
    distribute(kernel, schedule, thread)
    expand_arithmetic(kernel)
    emulate_bf16(kernel)
    if splits:
        lanes.split_lanes(kernel, schedule.vector_width, find_target(schedule.target))
    _reduce_by_halves(kernel)


@pattern("vector.reduction")
def _reduce_by_halves(op: ir.OpView) -> Value:
    """Reduces a vector by folding it in halves. The upstream conversion adds one element at a time."""
    return by_halves(Value(op.vector), combiner_of(op, "kind").combine)
