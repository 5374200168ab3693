"""--show-dialects: lists the dialects that norm-opt can read."""

import re

from norm_mlir.dialect.context import parse
from norm_mlir.dialect.diagnostics import IRError


def describe() -> str:
    """Returns mlir-opt's line. The bindings cannot list dialects, but the error for an unknown one does."""
    try:
        parse("no_such_dialect.op")
    except IRError as error:
        note = error.diagnostics[0].notes[0].message
    names = re.findall(r"[:,] (\w+)", note.partition(";")[0])
    return f"Available Dialects: {','.join(names)}"
