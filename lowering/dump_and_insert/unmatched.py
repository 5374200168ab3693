"""Reports an inserted file that matched no kernel, which is known only after all are compiled."""

import atexit
import contextlib
import functools
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering import environment


class Lookup(NamedTuple):
    """Records whether one variable's files matched one kernel, and whether one of them was inserted."""

    setting: str
    kernel: str
    matched: bool
    inserted: bool


def tell(message: str) -> None:
    print(f"norm-mlir: {message}", file=sys.stderr, flush=True)


def record(line: Lookup) -> None:
    if file := environment.path(environment.LEDGER):
        with file.open("a") as lines:
            print(json.dumps(line), file=lines)
    else:
        _own_lines().append(line)


@functools.cache
def _own_lines() -> list[Lookup]:
    """Returns this process's records, which are checked at exit: the right kernel may come at any time."""
    lines: list[Lookup] = []

    @atexit.register
    def complain() -> None:
        try:
            _settle(lines)
        except NormError as error:
            tell(f"error: {error}")

    return lines


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Raises if a file matches none of the kernels compiled inside, by this process or by its children."""
    if not environment.inspection().keys() - {environment.DUMP_DIR}:
        yield
        return
    outer = os.environ.get(environment.LEDGER, "")
    with tempfile.NamedTemporaryFile(prefix="norm-mlir-") as file:
        os.environ[environment.LEDGER] = file.name
        try:
            yield
        finally:
            os.environ[environment.LEDGER] = outer
        _settle([Lookup(*json.loads(line)) for line in Path(file.name).read_text().splitlines()])


def _settle(lines: list[Lookup]) -> None:
    for setting in dict.fromkeys(line.setting for line in lines):
        own = [line for line in lines if line.setting == setting]
        if not any(line.matched for line in own):
            kernels = list(dict.fromkeys(line.kernel for line in own))
            listed = ", ".join(kernels[:20]) + (f" and {len(kernels) - 20} more" if kernels[20:] else "")
            raise NormError(f"{setting} matches no kernel; these were compiled: {listed}")
        if not any(line.inserted for line in own):
            tell(f"{setting} has no edited file for the kernels that were compiled, so nothing was inserted")
