"""Names and writes the folder that holds a kernel's dumped stages."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering import environment
from norm_mlir.lowering.pipeline.files import replace_file

Product = str | bytes

DIGESTS = "SHA256SUMS"
"""The file of a dump's checksums, which shows what was edited even after the compiler has changed."""
_LONGEST_NAME = 100


@dataclass(frozen=True)
class DumpFolder:
    """The name of the folder that holds the dumped stages of one kernel or module."""

    stem: str
    kind: str
    """A kernel's target, or `module`."""
    digest: str

    @staticmethod
    def of(name: str, kind: str, text: str) -> "DumpFolder":
        """Names a folder after any user's `name`, with a digest of `text` to tell namesakes apart."""
        stem = re.sub(r"\W", "_", name, flags=re.ASCII)[:_LONGEST_NAME] or "_"
        return DumpFolder(stem, kind, digest(text)[:8])

    @property
    def folder(self) -> str:
        return f"{self.stem}-{self.kind}-{self.digest}"


def digest(product: Product) -> str:
    return hashlib.sha256(_as_bytes(product)).hexdigest()


def _as_bytes(product: Product) -> bytes:
    return product.encode() if isinstance(product, str) else product


def write(place: DumpFolder, products: Mapping[str, Product], inserted: bool) -> None:
    """Writes `products`, keyed by file ending, into the dump folder if `NORM_DUMP_DIR` is set.

    What comes of an insertion has a folder of its own, so that a dump never overwrites the edit.
    """
    settings = environment.inspection()
    if (root := settings.get(environment.DUMP_DIR)) is None or not products:
        return
    folder = root / (f"{place.folder}-inserted" if inserted else place.folder)
    files = {place.stem + ending: product for ending, product in products.items()}
    files[DIGESTS] = "".join(f"{digest(product)}  {name}\n" for name, product in files.items())
    spared = [path.resolve() for path in settings.values()]
    try:
        for name, product in files.items():
            if (folder / name).resolve() not in spared:
                replace_file(folder / name, _as_bytes(product))
    except OSError as error:
        raise NormError(f"cannot write to {environment.DUMP_DIR}={root}: {error.strerror}") from None
