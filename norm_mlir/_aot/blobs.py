"""Lists and writes the files of a generated library. Composable Kernel (CK) calls such files blobs."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from norm_mlir._aot.compiling import compile_all
from norm_mlir._aot.functions import Kernel
from norm_mlir._aot.tables import tables
from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.backends import backend_of

LIBRARY = Path(__file__).with_name("library")
"""The fixed C sources, and the CMake project that builds them."""
LIST = "norm_blobs.txt"

_TABLES = "norm_tables.c"
_SHARED = ("kernels.h", "internal.h", "status.c", "checks.c", "dispatch.c", "forward.c")


def _fixed_sources(kernels: Sequence[Kernel]) -> list[str]:
    return [f"norm_{name}" for name in _SHARED] + [*backend_of(kernels[0].target).library_sources]


def list_blobs(folder: Path, kernels: Sequence[Kernel]) -> None:
    """Writes the list of the library's files. An unchanged list is left alone, so that nothing rebuilds."""
    if "\n" in str(folder):
        raise NormError(f"the list has a path on each line, so it cannot name files in {str(folder)!r}")
    names = [*_fixed_sources(kernels), *(kernel.file for kernel in kernels), _TABLES]
    listed = b"".join(os.fsencode(folder / name) + b"\n" for name in names)
    with _writing(folder):
        if not (folder / LIST).is_file() or (folder / LIST).read_bytes() != listed:
            _write(folder, {LIST: listed})


def generate_blobs(folder: Path, kernels: Sequence[Kernel], jobs: int) -> None:
    """Compiles the kernels and writes the library's files. It writes nothing unless all of them compile."""
    with _writing(folder):
        _write(folder, {})  # Report an unwritable folder now, and not after minutes of compiling.
    pace = 0.1 if sys.stderr.isatty() else 10  # A build log keeps every update of the bar.
    progress = tqdm(compile_all(kernels, jobs), "norm-gen", len(kernels), unit="kernel", mininterval=pace)
    compiled = list(zip(kernels, list(progress)))
    files = {name: (LIBRARY / name).read_bytes() for name in _fixed_sources(kernels)}
    files |= {kernel.file: binary for kernel, (binary, _) in compiled}
    files[_TABLES] = tables([(kernel, interface) for kernel, (_, interface) in compiled]).encode()
    with _writing(folder):
        _write(folder, files)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NormError(f"cannot write in {folder}: {error.strerror}") from None


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes all files to a temporary folder, then moves them in. A symlink is replaced, and not followed."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".norm-gen-", dir=folder) as staging:
        for name, content in files.items():
            if (folder / name).is_dir():
                raise NormError(f"cannot write {folder / name}: it is a folder")
            Path(staging, name).write_bytes(content)
        try:
            for name in files:
                os.replace(Path(staging, name), folder / name)
        except KeyboardInterrupt:  # New kernels must not be left beside old tables.
            for name in os.listdir(staging):
                os.replace(Path(staging, name), folder / name)
            raise
