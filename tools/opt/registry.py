"""The passes that norm-opt knows by name."""

import dataclasses

from norm_mlir.lowering.attach_schedule import AttachSchedule
from norm_mlir.lowering.backends.amd.to_rocdl import ToROCDL
from norm_mlir.lowering.backends.cpu.to_llvm import ToLLVM
from norm_mlir.lowering.backends.nvidia.to_nvvm import ToNVVM
from norm_mlir.lowering.pipeline.stages import Lower
from norm_mlir.lowering.to_gpu import ToGPU
from norm_mlir.lowering.to_linalg import ToLinalg
from norm_mlir.lowering.to_vector import ToVector
from norm_mlir.passes.base import Pass
from norm_mlir.passes.decompose import Decompose
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.merge_reductions import MergeReductions
from norm_mlir.passes.raising import Raise
from norm_mlir.passes.split_sums import SplitSums

_IN_ORDER: tuple[type[Pass], ...] = (
    Raise,
    Fuse,
    Decompose,
    SplitSums,
    MergeReductions,
    AttachSchedule,
    ToVector,
    ToGPU,
    ToROCDL,
    ToNVVM,
    ToLLVM,
    Lower,
    ToLinalg,
)

PASSES = {pass_.name: pass_ for pass_ in _IN_ORDER}

USUAL_UPSTREAM = (
    "canonicalize",
    "convert-scf-to-cf",
    "convert-to-llvm",
    "cse",
    "inline",
    "one-shot-bufferize",
    "reconcile-unrealized-casts",
    "strip-debuginfo",
    "symbol-dce",
    "torch-backend-to-linalg-on-tensors-backend-pipeline",
    "torchdynamo-export-to-torch-backend-pipeline",
)
"""Upstream passes to suggest for a misspelt name, since the bindings cannot list them."""


def describe_passes() -> str:
    lines = []
    for name, pass_ in PASSES.items():
        lines.append(f"  --{name:24}{(pass_.__doc__ or '').splitlines()[0]}")
        if options := [
            f"{field.name.replace('_', '-')}={field.default}" for field in dataclasses.fields(pass_)
        ]:
            lines.append(f"{'':28}Options: {' '.join(options).replace('=False', '=false')}")
    return "\n".join([*lines, "", "MLIR's and torch-mlir's own passes, such as --canonicalize, work too."])
