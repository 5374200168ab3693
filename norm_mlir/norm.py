"""The `norm` dialect for Python programs: its ops, and the means to parse IR and run passes on it.

Each op class is its own builder, such as `RMSNorm(x, weight, eps=1e-6)`, and has a property for each operand,
result and attribute. IR is built and changed only inside `with session():`.
"""

from contextlib import nullcontext as _nullcontext

from norm_mlir import _pipeline
from norm_mlir.dialect import context as _context
from norm_mlir.dialect.bindings import ir as _ir
from norm_mlir.dialect.context import session
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.diagnostics import located_in as _located_in
from norm_mlir.dialect.errors import NormError as _NormError
from norm_mlir.dialect.ops import (
    Amax,
    Attention,
    Broadcast,
    FusedAdd,
    GroupNorm,
    L2Norm,
    LayerNorm,
    LayerNormBackward,
    Linear,
    Quant,
    QuantBounded,
    QuantGlobal,
    QuantStatic,
    RMSNorm,
    RMSNormBackward,
    Rope,
    Rotate,
    Rows,
    Slice,
    Store,
    Turn,
)
from norm_mlir.dialect.ops.attention import KeyStarts, Lengths, Mask, Pages, QueryStarts, Scales, Sinks
from norm_mlir.dialect.rewriting import walk
from norm_mlir.dialect.untrusted_ir import admit as _admit
from norm_mlir.passes.base import Pass

__all__ = [
    "Amax",
    "Attention",
    "Broadcast",
    "FusedAdd",
    "GroupNorm",
    "IRError",
    "KeyStarts",
    "L2Norm",
    "LayerNorm",
    "LayerNormBackward",
    "Lengths",
    "Linear",
    "Mask",
    "Pages",
    "Pass",
    "Quant",
    "QuantBounded",
    "QuantGlobal",
    "QuantStatic",
    "QueryStarts",
    "RMSNorm",
    "RMSNormBackward",
    "Rope",
    "Rotate",
    "Rows",
    "Scales",
    "Sinks",
    "Slice",
    "Store",
    "Turn",
    "parse",
    "run_passes",
    "session",
    "walk",
]


def parse(code: str | bytes) -> _ir.Module:
    """Parses and verifies MLIR text or bytecode. Hold on to the module, as its ops do not keep it alive."""
    if not isinstance(code, str | bytes):
        raise _NormError(f"code must be MLIR text or bytecode, but is {type(code).__name__}")
    code, source = _admit(code)
    with _located_in(source):
        return _context.parse(code)


def run_passes(module: _ir.Module, *passes: str | Pass) -> None:
    """Runs passes on `module` in place. Each is a `Pass`, or pipeline text such as `"inline,norm-fuse"`.

    All the text is checked before the first pass runs. A pass that fails may leave the module half rewritten.
    """
    if not isinstance(module, _ir.Module):
        raise _NormError(f"module must be an MLIR module, but is {type(module).__name__}")
    with session() as context:
        if module.context is not context:
            raise _NormError("module belongs to another MLIR context; norm.parse(str(module)) gives a copy")
        elements = [element for each in passes for element in _elements(each)]
        _context.verify(module.operation)
        _pipeline.run(elements, module.operation, lambda name, op: _nullcontext())


def _elements(given: str | Pass) -> tuple[_pipeline.Item, ...]:
    if isinstance(given, Pass):
        return (given,)
    if not isinstance(given, str):
        raise _NormError(f"a pass must be pipeline text or an instance of Pass, but is {given!r}")
    is_whole = given.lstrip().startswith("builtin.module")
    return _pipeline.from_text(given if is_whole else f"builtin.module({given})")
