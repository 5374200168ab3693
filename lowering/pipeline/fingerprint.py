"""A digest of the compiler's own source and tools, which every cache key includes."""

import hashlib
import importlib.util
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

_PARTS = ("dialect", "passes", "lowering")
_TOOLS = ("torch_mlir", "llvmlite", "ziglang")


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
