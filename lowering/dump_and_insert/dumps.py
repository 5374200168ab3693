"""The layout of a dump folder: writes one, and finds the edited files in a copy of one."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering import environment
from norm_mlir.lowering.pipeline.files import replace_file

Product = str | bytes

DIGESTS = "SHA256SUMS"
"""Tells an untouched file from an edited one, even where today's compiler would make something else."""
_LONGEST_NAME = 100


@dataclass(frozen=True)
class DumpFolder:
    """Where the stages of one kernel or module lie in a dump."""

    stem: str
    kind: str
    """A kernel's target, or `module`."""
    digest: str

    @staticmethod
    def of(name: str, kind: str, text: str) -> "DumpFolder":
        """`text` tells it from others of that name. The name may be anything, since it is the user's."""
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
    """`products` are by the ending of their files.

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
