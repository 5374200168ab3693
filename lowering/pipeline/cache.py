"""The disk cache: one file for each entry, put in place by a rename. There are no locks.

An entry is a digest of its key and contents, and then the compressed contents. Whatever goes wrong is a miss.
"""

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from norm_mlir.lowering import environment
from norm_mlir.lowering.pipeline.files import TEMPORARY, replace_file

_PARTS = ("dialect", "passes", "lowering")
_TOOLS = ("torch_mlir", "llvmlite", "ziglang")
_SUFFIX = ".kernel"
_OURS = re.compile(rf"[0-9a-f]{{64}}\{_SUFFIX}|(?P<temporary>{TEMPORARY})")
"""Matches the names of our files. Nothing else is ever deleted, since the folder may be shared."""
_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 3600
_TRIMMED_TO = 0.9
_WRITERS = 16
"""Listing a full cache costs as much as a compilation. So between listings, a process writes up to its share
of the room that it saw, and this many can do so at once within the limit."""

_shares: dict[tuple[Path, int], int] = {}


def fingerprint(package: Path, parts: Sequence[str] = _PARTS) -> bytes:
    """Hashes the version, the source in `parts` of `package`, and the versions of the tools.

    It reads contents and relative names, so two installations of the same code agree, and any edit counts.
    """
    digest = hashlib.sha256()
    for file in sorted(_sources(package, parts)):
        data = Path(file).read_bytes()
        digest.update(f"{file.removeprefix(str(package))} {len(data)}\n".encode(errors="replace") + data)
    digest.update(repr([_installed(tool) for tool in _TOOLS]).encode())
    return digest.digest()


def _sources(package: Path, parts: Sequence[str]) -> Iterator[str]:
    yield from map(str, package.glob("__init__.py*"))  # It holds the version.
    for part in parts:
        for folder, folders, names in os.walk(package / part):
            folders[:] = [name for name in folders if name != "__pycache__"]
            # Some installations ship only `.pyc`. An editor's `.#name.py` is a link to nowhere.
            code = (name for name in names if name.endswith((".py", ".pyc")) and not name.startswith("."))
            yield from (os.path.join(folder, name) for name in code)


def _installed(tool: str) -> list[str]:
    """Lists names such as `llvmlite-0.50.0.dist-info`, as `importlib.metadata` is slow to import."""
    spec = importlib.util.find_spec(tool)
    places = (spec.submodule_search_locations or []) if spec else []
    beside = (name for place in places for name in os.listdir(os.path.dirname(place)))
    return sorted(name for name in beside if name.startswith(f"{tool}-"))


COMPILER = fingerprint(Path(__file__).parents[2])
"""The compiler's digest, taken on import so that later edits to the files do not change it."""


def key(*parts: str) -> str:
    """Returns a cache key for `parts` that changes whenever the compiler does."""
    return hashlib.sha256(COMPILER + json.dumps(parts).encode()).hexdigest()


def load(key: str) -> bytes | None:
    if (file := _file(key)) is None:
        return None
    try:
        entry = file.read_bytes()
    except OSError:
        return None
    digest, packed = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if digest != _digest(key, packed):
        return None
    with contextlib.suppress(OSError):
        os.utime(file)  # The least recently used go first.
    return zlib.decompress(packed)


def store(key: str, data: bytes) -> None:
    if (file := _file(key)) is None:
        return
    packed, limit = zlib.compress(data, level=3), environment.cache_size()
    entry, place = _digest(key, packed) + packed, (file.parent, limit)
    if len(entry) > limit * _TRIMMED_TO:
        return
    with contextlib.suppress(OSError):
        replace_file(file, entry)
        _shares[place] = _shares.get(place, 0) - len(entry)
        if _shares[place] < 0:
            _shares[place] = (limit - _trim(*place)) // _WRITERS


def _file(key: str) -> Path | None:
    folder = environment.cache_dir()
    return folder / f"{key}{_SUFFIX}" if folder and environment.cache_size() else None


def _digest(key: str, packed: bytes) -> bytes:
    return hashlib.sha256(key.encode() + packed).digest()


def _trim(folder: Path, limit: int) -> int:
    """Deletes the oldest entries if there are more than `limit` bytes, and gives the bytes that are left."""
    entries = []
    for name in os.listdir(folder):
        if match := _OURS.fullmatch(name):
            with contextlib.suppress(OSError):  # Another process may have deleted it.
                status = os.stat(file := os.path.join(folder, name))
                if not match["temporary"]:
                    entries.append((status.st_mtime_ns, status.st_size, file))
                elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    os.unlink(file)
    total = sum(size for _, size, _ in entries)
    for _, size, file in sorted(entries) if total > limit else ():
        if total <= limit * _TRIMMED_TO:
            break
        with contextlib.suppress(OSError):
            os.unlink(file)
        total -= size
    return total
