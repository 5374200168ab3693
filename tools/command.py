"""What every command shares: flags, reading input, writing output, and ending with an error."""

import argparse
import functools
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import norm_mlir
from norm_mlir._interrupts import INTERRUPTED
from norm_mlir.dialect.diagnostics import IRError, Source
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.untrusted_ir import admit
from norm_mlir.dialect.user_input import read_all, read_file
from norm_mlir.lowering.dump_and_insert import unmatched
from norm_mlir.lowering.pipeline.files import replace_file
from norm_mlir.passes.schedule.pins import Tuning
from norm_mlir.passes.schedule.tuning_file import as_tuning

_Body = Callable[[Sequence[str]], int]


class Parser(argparse.ArgumentParser):
    """An argument parser that follows mlir-opt: a long flag takes one dash or two, and a bad one exits 1."""

    def __init__(self, prog: str, description: str, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            prog, description=description, allow_abbrev=False, formatter_class=formatter, **options
        )
        self.add_argument("--version", action="version", version=f"{prog} {norm_mlir.__version__}")

    def error(self, message: str) -> NoReturn:
        raise NormError(message)

    def several(self, flag: str, metavar: str, read: Callable[[str], object], help: str) -> None:
        """Adds a flag that takes one value or more, and may be repeated."""
        self.add_argument(flag, metavar=metavar, type=read, nargs="+", action="extend", default=[], help=help)

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        one_dash = {flag[1:] for flag in self.flags if flag.startswith("--")}
        spelt = [f"-{word}" if word.partition("=")[0] in one_dash else word for word in arguments]
        options, extra = self.parse_known_args(spelt)
        for word in extra:
            if word.startswith("-") and word != "-":
                raise NormError(unknown("flag", word.partition("=")[0], self.flags))
        if extra:
            raise NormError(f"unexpected argument '{extra[0]}'")
        return options


def add_tuning_flag(parser: Parser) -> None:
    parser.add_argument(
        "--tuning",
        type=as_tuning,
        default=Tuning(),
        metavar="FILE",
        help="take schedules from this file, written by norm-tune or by hand",
    )


def entry_point(name: str) -> Callable[[_Body], Callable[..., int]]:
    """Makes a function of its arguments into the `main` of the command `name`."""
    return lambda body: functools.partial(_run, name, body)


def _run(name: str, body: _Body, arguments: Sequence[str] | None = None) -> int:
    """Runs a command's `body` and returns its exit status. Bad input prints an error, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A user's names may lie outside the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with unmatched.kept():
            status = body(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
        return status
    except IRError as error:
        print(error, file=sys.stderr)
    except BrokenPipeError:  # The reader has all that it wanted; Python's last flush must not complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (NormError, OSError) as error:
        print(f"{name}: error: {error}", file=sys.stderr)
    except MemoryError as error:
        print(f"{name}: error: out of memory: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return INTERRUPTED
    return 1


def read_input(path: str) -> tuple[str | bytes, Source]:
    """Reads IR from a file, or standard input for `-`. Returns it with the source for errors to quote."""
    if path == "-":
        return admit(read_all(sys.stdin.buffer, "<stdin>"), "<stdin>")
    return admit(read_file(path), path)


def write_output(path: str, content: str | bytes) -> None:
    """Writes a file whole or not at all, creating its folder; `-` is standard output."""
    data = content.encode() if isinstance(content, str) else content
    if path == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        return
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # Renaming would replace /dev/null or a pipe.
            Path(path).write_bytes(data)
        else:
            replace_file(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise NormError(f"cannot write {path}: {error.strerror}") from None
