"""--load-pass-plugin: runs a user's Python file, and takes the passes that it defines."""

import os
import re
import runpy
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from norm_mlir._pipeline import Passes, is_pass
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.base import Pass

_MODULE = "norm_opt_plugin"
"""A plugin's `__name__`, which tells its own classes from those that it imports."""


def with_plugins(passes: Passes, files: Sequence[str], flags: Collection[str]) -> Passes:
    """Returns `passes` and those of the files, whose names must differ from them and from `flags`."""
    found = dict(passes)
    for path in {os.path.realpath(path): path for path in files}.values():
        for pass_ in _passes_in(path):
            name = pass_.name
            if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
                raise NormError(f"{path}: a pass's name must be a word such as 'my-pass', but is {name!r}")
            if is_pass(name, found) or {f"-{name}", f"--{name}"} & set(flags):
                raise NormError(f"{path}: the name '{name}' is taken by another pass or a flag")
            if pass_.rewrite is Pass.rewrite:
                raise NormError(f"{path}: the pass '{name}' needs a method `rewrite(self, op)`")
            found[name] = pass_
    return found


def _passes_in(path: str) -> list[type[Pass]]:
    if not os.path.isfile(path):
        raise NormError(f"cannot load the plugin {path}: there is no such file")
    try:
        names = runpy.run_path(path, run_name=_MODULE)
    except (SyntaxError, ValueError) as error:
        if _place(error, [path]):
            raise
        raise NormError(f"cannot load the plugin {path}, which must be Python source: {error}") from None
    classes = dict.fromkeys(
        each for each in names.values() if isinstance(each, type) and issubclass(each, Pass)
    )
    own = [each for each in classes if each.__module__ == _MODULE and "name" in vars(each)]
    if not own:
        raise NormError(f"{path} defines no pass: a subclass of norm_mlir.norm.Pass that has a `name`")
    return own


@contextmanager
def reporting_errors(files: Sequence[str]) -> Iterator[None]:
    """Reports an exception that passed through one of these plugins as an error at its line there."""
    try:
        yield
    except IRError:
        raise
    except Exception as error:
        if not (place := _place(error, files)):
            raise
        cause = error if isinstance(error, NormError) else f"{type(error).__name__}: {error}"
        raise NormError(f"{place}: {cause}") from None


def _place(error: BaseException, files: Sequence[str]) -> str:
    """Returns the innermost `file:line` of the error's traceback that is in one of `files`, or ""."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((f"{frame.filename}:{frame.lineno}" for frame in frames if frame.filename in files), "")
