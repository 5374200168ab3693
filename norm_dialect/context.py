"""The process's one MLIR context, with functions to parse, verify and serialise IR in it."""

import functools
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from norm_mlir.dialect.bindings import PassManager, ir, torch_dialect
from norm_mlir.dialect.diagnostics import Diagnostic, IRError, mlir_errors
from norm_mlir.dialect.errors import unknown
from norm_mlir.dialect.lock import LOCK
from norm_mlir.dialect.ops import NormDialect

BYTECODE_MAGIC = b"ML\xefR"

_BARE_OP = re.compile(r'"(?:[^"\\\n]|\\.)*+"|//.*|(?<![\w.$@%^#!-])(?P<name>norm\.\w++)(?![\w.]|\s*[=,}])')
"""Finds a norm op's name without its quotes. It steps over strings, comments and attributes' names."""


@contextmanager
def session() -> Iterator[ir.Context]:
    """Makes the shared context current and holds the lock. All work on IR must happen inside."""
    with LOCK, _context() as context, ir.Location.unknown():
        yield context


@functools.cache
def _context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)  # Python verifiers deadlock on MLIR's worker threads.
    context.emit_error_diagnostics = True
    with context, ir.Location.unknown():
        torch_dialect.register_dialect(context)
        # The only way to load torch_c and tm_tensor is to run passes that depend on them.
        loaders = "builtin.module(func.func(convert-torch-to-tmtensor,convert-torch-to-linalg))"
        empty = ir.Module.create()
        PassManager.parse(loaders).run(empty.operation)
        NormDialect.load()
    return context


def parse(code: str | bytes) -> ir.Module:
    """Parses and verifies text or bytecode. Hold on to the module: its ops do not keep it alive."""
    with session():
        try:
            with mlir_errors():
                return ir.Module.parse(code.encode(errors="replace") if isinstance(code, str) else code)
        except IRError as error:
            text = code if isinstance(code, str) else ""
            raise IRError([_explain(diagnostic, text) for diagnostic in error.diagnostics]) from None


def verify(op: ir.Operation) -> None:
    with session(), mlir_errors():
        op.verify()


def to_bytecode(op: ir.Operation) -> bytes:
    buffer = io.BytesIO()
    op.write_bytecode(buffer)
    return buffer.getvalue()


def _explain(diagnostic: Diagnostic, text: str) -> Diagnostic:
    """Rewords what MLIR says badly, or not at all, about an op defined in Python."""
    if not diagnostic.line:
        for token in _BARE_OP.finditer(text):
            if name := token["name"]:
                hint = f'norm ops have only the generic syntax: write "{name}"(operands) : (types) -> types'
                return Diagnostic.in_text(text, token.start(), hint)
    if unregistered := re.search(r"unregistered operation '(norm\.[^']*)'", diagnostic.message):
        names = [op.OPERATION_NAME for op in NormDialect.operations]
        return replace(diagnostic, message=unknown("op", unregistered[1], names))
    return diagnostic
