"""Reads and decodes a user's files, and parses the type names and shapes given in flags."""

import json
import os
import re
from typing import BinaryIO

from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.limits import MAX_FILE_BYTES
from norm_mlir.dialect.types import BF16, F16, F32, FLOATS, Element

_SIZE = r"\s*(\?|0*[1-9][0-9]{0,17})\s*"
_CHUNK = 1 << 20

_FLOATS = {
    **{name: element for element in FLOATS for name in (element.name, element.dtype_name)},
    **{"fp16": F16, "half": F16, "fp32": F32, "float": F32, "single": F32, "bfloat": BF16},
}


def read_file(path: str | os.PathLike[str], name: str = "", limit: int = MAX_FILE_BYTES) -> bytes:
    """Reads a file of at most `limit` bytes. Errors refer to it as `name`, or else by its path."""
    try:
        with open(path, "rb") as file:
            return read_all(file, name or str(path), limit)
    except (OSError, ValueError) as error:
        raise NormError(f"cannot read {name or path}: {getattr(error, 'strerror', error)}") from None


def read_all(file: BinaryIO, name: str, limit: int = MAX_FILE_BYTES) -> bytes:
    """Reads an open file or pipe to its end, and raises as soon as it is known to exceed `limit` bytes."""
    chunks, size = list[bytes](), 0
    if file.seekable():
        start = file.tell()
        size, _ = file.seek(0, os.SEEK_END), file.seek(start)
    while max(size, len(chunks) * _CHUNK - _CHUNK) <= limit and (chunk := file.read(_CHUNK)):
        if not chunks and chunk.count(0) == _CHUNK:
            raise NormError(f"{name} begins with nothing but zero bytes")
        chunks.append(chunk)
    if max(size, sum(map(len, chunks))) > limit:
        raise NormError(f"{name} is too large: it may have at most {limit} bytes")
    return b"".join(chunks)


def decode(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32. Other bytes are replaced, so a comment may be in any encoding."""
    return plain(data.decode(json.detect_encoding(data), errors="replace"))


def plain(text: str) -> str:
    """Converts line ends to Unix ones, and removes byte-order marks from the start of any line."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")


def find_float(name: str) -> Element:
    """Returns the float type for a name such as `f16`, `FP16`, `half` or `torch.float16`."""
    if (key := re.sub(r"^(torch|np|numpy)\.", "", name.strip().lower())) not in _FLOATS:
        raise NormError(unknown("type", name, _FLOATS))
    return _FLOATS[key]


def rows_and_columns(text: str) -> tuple[int | None, int | None]:
    """Parses a shape such as `32768x8192`, `32768,8192` or `(32768, 8192)`. A `?` gives None."""
    if not (match := re.fullmatch(rf"[(\[]?{_SIZE}[xX,*\N{{MULTIPLICATION SIGN}}]{_SIZE}[)\]]?", text)):
        raise NormError(f"a shape must be rows and columns above 0, such as 32768x8192, but is '{text}'")
    rows, columns = (None if size == "?" else int(size) for size in match.groups())
    return rows, columns
