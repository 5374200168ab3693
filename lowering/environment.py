"""Reads the environment variables that configure the compiler. An empty one counts as unset."""

import os
import re
from pathlib import Path

from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.raising.take import NORMS, check_take

DUMP_DIR, OVERRIDE_DIR = "NORM_DUMP_DIR", "NORM_OVERRIDE_DIR"
INSERT = {"llvm": "AMD_INSERT_LLVM_IR", "asm": "AMD_INSERT_AMDGCN"}
"""The variable that names a file to insert, for each stage that can be replaced that way."""
LEDGER = "_NORM_INSERTION_LEDGER"
"""Names the file in which a command's worker processes record which inserted files matched a kernel."""

_CACHE_SIZE = "256M"
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
_SHIFTS = {"": 0, "K": 10, "M": 20, "G": 30}


def host_threads() -> int:
    """Returns `NORM_NUM_THREADS`, or else the cores that this process may use."""
    text = os.environ.get("NORM_NUM_THREADS")
    if not text:
        return len(os.sched_getaffinity(0))
    if not text.isdecimal() or int(text) < 1:
        raise NormError(f"NORM_NUM_THREADS must be a positive whole number, but is '{text}'")
    return int(text)


def tuning_file() -> str:
    """Returns `NORM_TUNING_FILE`, the tuning file for the kernels of `norm_mlir.torch`, or ""."""
    return os.environ.get("NORM_TUNING_FILE", "")


def explain() -> bool:
    """Returns whether `NORM_EXPLAIN` asks for a report on each graph from `torch.compile`."""
    text = os.environ.get("NORM_EXPLAIN", "")
    if text.lower() not in _ON + _OFF:
        raise NormError(f"NORM_EXPLAIN must be 1 or 0, but is '{text}'")
    return text.lower() in _ON


def take(given: object, name: str, default: str = NORMS) -> str:
    """Returns the option `take`: what the user has `given` as `name`, or else `NORM_TAKE`, or `default`."""
    if given is None:
        given, name = os.environ.get("NORM_TAKE") or default, "NORM_TAKE"
    return check_take(given, name)


def path(variable: str) -> Path | None:
    text = os.environ.get(variable)
    return Path(os.path.expanduser(text)) if text else None


def inspection() -> dict[str, Path]:
    """Returns the variables for dumping and inserting that are set, with their paths."""
    return {name: found for name in (DUMP_DIR, OVERRIDE_DIR, *INSERT.values()) if (found := path(name))}


def cache_dir() -> Path | None:
    """Returns `NORM_CACHE_DIR`, or else our folder in the user's cache, or None if there is no home."""
    if chosen := path("NORM_CACHE_DIR"):
        return chosen
    # The XDG specification has a relative path ignored.
    bases = (path("XDG_CACHE_HOME"), Path(os.path.expanduser("~/.cache")))
    return next((base / "norm-mlir" for base in bases if base and base.is_absolute()), None)


def cache_size() -> int:
    """Returns `NORM_CACHE_SIZE`, in bytes."""
    text = os.environ.get("NORM_CACHE_SIZE") or _CACHE_SIZE
    if not (match := re.fullmatch(r"\s*([0-9]{1,18})\s*(?:([KMG])I?)?B?\s*", text.upper())):
        raise NormError(f"NORM_CACHE_SIZE must be a number of bytes, such as 0, 500M or 2G, but is '{text}'")
    return int(match[1]) << _SHIFTS[match[2] or ""]
