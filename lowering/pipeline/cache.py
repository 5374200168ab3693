"""The disk cache: one file for each entry, put in place by a rename. There are no locks.

An entry is a digest of its key and contents, and then the compressed contents. Whatever goes wrong is a miss.
"""

import contextlib
import hashlib
import json
import os
import re
import time
import zlib
from pathlib import Path

from norm_mlir.lowering import environment
from norm_mlir.lowering.pipeline import fingerprint
from norm_mlir.lowering.pipeline.files import TEMPORARY, replace_file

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


def key(*parts: str) -> str:
    """Returns a cache key for `parts` that changes whenever the compiler does."""
    return hashlib.sha256(fingerprint.COMPILER + json.dumps(parts).encode()).hexdigest()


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
