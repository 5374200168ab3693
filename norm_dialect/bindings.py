"""Re-exports MLIR's Python bindings, so that no other module names the package that ships them."""

import sys
from types import ModuleType
from typing import Any

from torch_mlir import ir, rewrite
from torch_mlir.dialects import _amdgpu_ops_gen as amdgpu
from torch_mlir.dialects import _linalg_ops_gen as linalg  # The package `linalg` needs PyYAML.
from torch_mlir.dialects import _nvgpu_ops_gen as nvgpu
from torch_mlir.dialects import (
    arith,
    ext,
    func,
    gpu,
    irdl,
    llvm,
    math,
    memref,
    rocdl,
    scf,
    tensor,
    ub,
    vector,
)
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.passmanager import PassManager

# The bindings look for a dialect's module at every op that they wrap, until they have found one.
for _name in ("torch_mlir.dialects.norm", "torch_mlir.dialects.torch_c"):
    sys.modules.setdefault(_name, ModuleType(_name))


def fx_importer() -> Any:
    """Returns torch-mlir's `fx_importer` module, which is loaded on demand as it imports PyTorch."""
    from torch_mlir.extras import fx_importer

    return fx_importer
