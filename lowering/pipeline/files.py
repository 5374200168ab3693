"""Writes a file whole or not at all."""

import contextlib
import shutil
import uuid
from pathlib import Path

TEMPORARY = r"\.norm-[0-9a-f]{32}"
"""Matches the name of what a killed writer leaves behind."""


def replace_file(file: Path, data: bytes) -> None:
    """Creates the folder if need be. Readers see the old contents or the new, however many write at once."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = file.with_name(f".norm-{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(data)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(file, temporary)
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)
