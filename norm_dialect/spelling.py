"""Reads files and shapes as people save and type them."""

import codecs
import re

from norm_mlir.dialect.errors import NormError

_SIZE = r"\s*(\?|0*[1-9][0-9]{0,17})\s*"


def decode(data: bytes) -> str:
    """A byte of some other encoding is harmless in a comment, and anywhere else a parser points at it."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return data.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def rows_and_columns(text: str) -> tuple[int | None, int | None]:
    """From `32768x8192` or `32768,8192`. A `?` gives None."""
    if not (match := re.fullmatch(rf"{_SIZE}[xX,\N{{MULTIPLICATION SIGN}}]{_SIZE}", text)):
        raise NormError(f"a shape must be rows and columns above 0, such as 32768x8192, but is '{text}'")
    rows, columns = (None if size == "?" else int(size) for size in match.groups())
    return rows, columns
