"""Translates the LLVM dialect to LLVM IR text that llvmlite's older LLVM can read."""

import re
import struct

import numpy as np

from norm_mlir.dialect.bindings import ir, llvm
from norm_mlir.dialect.diagnostics import IRError, mlir_errors
from norm_mlir.dialect.rewriting import name_of, walk
from norm_mlir.dialect.types import BF16, F16, F32

_LLVM_DIALECTS = ("llvm.", "rocdl.", "nvvm.")


def translate(module: ir.OpView) -> str:
    """Returns the LLVM IR of a kernel module."""
    for op in walk(module)[1:]:
        if not name_of(op).startswith(_LLVM_DIALECTS):  # The translation would crash on it.
            raise IRError.at(op, f"'{name_of(op)}' has no lowering to LLVM IR")
    with mlir_errors():
        return respell_floats(llvm.translate_module_to_llvmir(module.operation))


_FLOAT_TYPES = {"half": F16, "bfloat": BF16, "float": F32, "double": F32}
"""The type to which a decimal literal of each LLVM type is rounded. Our f64 constants are f32 values."""

_TOKEN = re.compile(
    r'"[^"]*"|(?<![\w.%@$!-])(?:(?P<type>half|bfloat|float|double)|f0x(?P<bits>[0-9A-F]+)'
    r"|(?P<special>[+-](?:inf|qnan))|(?P<decimal>[+-]?\d+\.\d+(?:e[+-]?\d+)?))(?![\w.])"
)


def respell_floats(text: str) -> str:
    """Writes each float literal as a hexadecimal double, the one spelling that LLVM 22 and 24 share.

    A literal has the float type that was last named before it.
    """
    element = F32

    def respell(match: re.Match[str]) -> str:
        nonlocal element
        if bits := match["bits"]:
            dtype = np.float64 if len(bits) == 16 else element.dtype
            number = np.frombuffer(bytes.fromhex(bits)[::-1], dtype)[0]
        elif special := match["special"]:
            number = float(special.replace("qnan", "nan"))
        elif decimal := match["decimal"]:
            number = element.dtype.type(float(decimal))  # A short decimal stands for the nearest value.
        else:
            element = _FLOAT_TYPES.get(match["type"], element)
            return match[0]
        return f"0x{struct.pack('>d', float(number)).hex().upper()}"

    return _TOKEN.sub(respell, text)
