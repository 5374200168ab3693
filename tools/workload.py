"""The flags that choose kernels and shapes for norm-bench and norm-tune, and the loop over those cases."""

import argparse
import importlib.util
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO, TypeVar

from tqdm import tqdm

from norm_mlir._measure.cases import SITE_SIZE, SUITES, SWEEP_ELEMENTS, AnyCase, Selection, Size, site_cases
from norm_mlir._measure.variants import VARIANTS
from norm_mlir._program import machine_for
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.limits import MAX_ROW_LENGTH
from norm_mlir.dialect.ops import HALVES
from norm_mlir.dialect.user_input import find_float, rows_and_columns
from norm_mlir.tools import command

_T = TypeVar("_T")

_PATIENCE_SECONDS = 5.0


def one_of(what: str, names: Collection[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in names:
            raise argparse.ArgumentTypeError(unknown(what, text, names))
        return text.lower()

    return read


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive whole number, but is '{text}'")
    return int(text)


def _width(text: str) -> int:
    if (width := positive(text)) > MAX_ROW_LENGTH:
        raise argparse.ArgumentTypeError(f"a row may have at most {MAX_ROW_LENGTH} columns, not {width}")
    return width


def _size(text: str) -> Size:
    rows, columns = (str(size or "?") for size in rows_and_columns(text))
    return positive(rows), _width(columns)


def add_flags(parser: command.Parser) -> None:
    rows, columns = SITE_SIZE
    parser.add_argument("input", nargs="?", help="an IR file, such as an imported model: take its kernels")
    parser.several("--suite", "NAME", one_of("suite", SUITES), f"{', '.join(SUITES)} (default: standard)")
    parser.several(
        "--variant", "NAME", one_of("variant", VARIANTS), f"{', '.join(VARIANTS)} (default: the suite's)"
    )
    parser.several(
        "--shape",
        "ROWSxCOLUMNS",
        _size,
        f"take these shapes; with a file, the sizes of its dynamic axes (default: {rows}x{columns})",
    )
    parser.several("--width", "N", _width, "the row lengths of the suites widths and decode")
    parser.several("--type", "TYPE", find_float, "bf16, f16 or f32 (default: the suite's, or bf16)")
    parser.add_argument(
        "--elements",
        type=positive,
        default=SWEEP_ELEMENTS,
        metavar="N",
        help="in each tensor of the suite widths (default: 2^28)",
    )
    parser.add_argument("--target", help="default: this machine's GPU, or else the CPU")
    parser.add_argument(
        "--rounds", type=positive, default=9, metavar="N", help="samples of each time (default: 9)"
    )
    parser.add_argument(
        "--time-limit",
        type=positive,
        metavar="SECONDS",
        help="start no case after this long, and keep those that ran",
    )


def cases(options: argparse.Namespace, apart: bool = False) -> list[AnyCase]:
    """Returns the cases that the flags choose. `apart` is as in `site_cases`."""
    is_gpu = machine_for(options.target, False).target.is_gpu
    selection = Selection(
        options.variant, options.shape, options.width, options.type, options.elements, is_gpu
    )
    suites = list(dict.fromkeys(options.suite))
    if options.width and not {"widths", "decode"} & set(suites):
        raise NormError("--width is for --suite widths and --suite decode; otherwise give --shape")
    for suite in {"attention", "linear"}.intersection(suites) if set(options.type) - set(HALVES) else ():
        raise NormError(f"--suite {suite} takes only the types f16 and bf16")
    if options.input and not suites and (options.variant or options.type):
        raise NormError("--variant and --type are for the suites; a file's kernels have their own types")
    if options.input:
        found = site_cases(
            *command.read_input(options.input), options.shape, apart, partial(print, file=sys.stderr)
        )
    else:
        found = []
        suites = ["shapes", *suites] if options.shape else suites or ["standard"]
    found += [case for suite in suites for case in selection.cases(suite)]
    if not found:
        needs = [
            f"{name} needs a multiple of {VARIANTS[name].column_multiple} columns" for name in options.variant
        ]
        raise NormError(f"there is nothing to run: {'; '.join(needs) or 'every kernel is empty or skipped'}")
    return found


def check_outputs(*paths: str | None) -> None:
    """Raises before a long run if one of its output files plainly cannot be written."""
    for path in (Path(path) for path in paths if path and path != "-"):
        nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
        if nearest.is_dir() == (nearest == path):
            raise NormError(f"cannot write {path}: {nearest} is {'a' if nearest == path else 'not a'} folder")
        if nearest != path and not os.access(nearest, os.W_OK):
            raise NormError(f"cannot write {path}: no permission for {nearest}")


def deadline(options: argparse.Namespace) -> float:
    return time.monotonic() + (options.time_limit or math.inf)


def progress(cases: Sequence[_T], deadline: float, log: TextIO) -> Iterator[_T]:
    """Yields the first case, and then those that start in time. A terminal gets a progress bar."""
    for number, case in enumerate(tqdm(cases, unit="case", leave=False, disable=None)):
        if number and time.monotonic() > deadline:
            tqdm.write(f"out of time: {len(cases) - number} of {len(cases)} cases did not run", log)
            return
        yield case
        log.flush()


@contextmanager
def step(description: str) -> Iterator[None]:
    """Prints `description` if the block takes long, even where there is no terminal for a progress bar."""
    notice = threading.Timer(_PATIENCE_SECONDS, tqdm.write, (f"still {description} ...", sys.stderr))
    notice.start()
    try:
        yield
    finally:
        notice.cancel()
        notice.join()


def require(package: str, purpose: str, extra: str) -> None:
    if not importlib.util.find_spec(package):
        raise NormError(f"{purpose} needs {package}; install norm-mlir[{extra}]")
