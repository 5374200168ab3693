"""The steps that --norm-to-rocdl, --norm-to-nvvm and --norm-to-llvm share."""

from collections.abc import Callable, Collection

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import symbol_of, walk
from norm_mlir.dialect.types import Element
from norm_mlir.dialect.values import Value, integer_attribute
from norm_mlir.lowering.backends.joint_entry import add_entries
from norm_mlir.lowering.expand.elementary import lower_elementary
from norm_mlir.lowering.expand.packing import Convert, low_bytes, lower_int8, lower_minifloats
from norm_mlir.lowering.expand.widening import Widen, lower_widenings, widen_int8
from norm_mlir.lowering.kernel_module import functions_of
from norm_mlir.passes.base import run_upstream
from norm_mlir.passes.schedule.record import MAX_ACCESS, SCHEDULE


def expand_arithmetic(
    root: ir.OpView,
    narrow: Callable[[Value], Value] = low_bytes,
    native_codes: Collection[Element] = (),
    native: Convert | None = None,
    widen: Widen | None = None,
) -> None:
    """Expands elementary functions and conversions of codes. `narrow` keeps each word's low byte."""
    lower_elementary(root)
    lower_minifloats(root, narrow, native_codes, native)
    lower_int8(root, narrow)
    lower_widenings(root, native_codes, widen)
    widen_int8(root)
    run_upstream("trivial-dce", root)  # No later pass can lower the roundings that these left unused.


def convert_to_llvm(module: ir.OpView, *target_passes: str) -> None:
    """Runs the upstream conversions, with the target's own among them."""
    for function in functions_of(module):
        if SCHEDULE in function.attributes:
            del function.attributes[SCHEDULE]
    if walk(module, "arith.ceildivsi", "arith.ceildivui", "arith.floordivsi"):
        run_upstream("arith-expand", module)
    # arith goes first, or the GPU conversions would claim its maxima for their device libraries.
    first = ("cse", "convert-scf-to-cf", "convert-arith-to-llvm")
    last = ("convert-vector-to-llvm", "convert-to-llvm", "reconcile-unrealized-casts")
    run_upstream(",".join((*first, *target_passes, *last)), module)
    _declare_dynamic_memory(module)
    add_entries(module)


def _declare_dynamic_memory(module: ir.OpView) -> None:
    """Makes dynamic shared memory external. MLIR defines it as empty, so that any access is out of bounds."""
    for op in walk(module, "llvm.mlir.global"):
        if symbol_of(op).startswith("__dynamic_shmem"):
            op.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<external>")
            op.attributes["alignment"] = integer_attribute(MAX_ACCESS)
