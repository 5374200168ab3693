"""From the LLVM dialect to LLVM IR text that llvmlite's LLVM can read."""

import re
import struct

import numpy as np

from norm_mlir.dialect.bindings import ir, llvm
from norm_mlir.dialect.diagnostics import IRError, mlir_errors
from norm_mlir.dialect.rewriting import name_of, walk

_LLVM_DIALECTS = ("llvm.", "rocdl.", "nvvm.")


def translate(module: ir.OpView) -> str:
    """The LLVM IR of a kernel module."""
    for op in walk(module)[1:]:
        if not name_of(op).startswith(_LLVM_DIALECTS):  # The translation would crash on it.
            raise IRError.at(op, f"'{name_of(op)}' has no lowering to LLVM IR")
    with mlir_errors():
        return respell_floats(llvm.translate_module_to_llvmir(module.operation))


_LITERAL = re.compile(
    r'"[^"]*"|(?<![\w.%@$!-])(?:(?P<bits>f0x[0-9A-F]{8}(?:[0-9A-F]{8})?)|(?P<special>[+-](?:inf|qnan))'
    r"|(?P<decimal>[+-]?\d+\.\d+(?:e[+-]?\d+)?))(?![\w.])"
)


def respell_floats(text: str) -> str:
    """Writes each float literal as a hexadecimal double, the one spelling that LLVM 22 and 24 share."""

    def respell(match: re.Match[str]) -> str:
        if bits := match["bits"]:
            (number,) = struct.unpack(">f" if len(bits) == 11 else ">d", bytes.fromhex(bits[3:]))
        elif special := match["special"]:
            number = float(special.replace("qnan", "nan"))
        elif decimal := match["decimal"]:
            # A short decimal stands for the nearest value of its type. Our f64 constants are all f32 values.
            number = float(np.float32(decimal))
        else:
            return match[0]
        return f"0x{struct.pack('>d', number).hex().upper()}"

    return _LITERAL.sub(respell, text)
