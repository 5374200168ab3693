"""Finds the file, if any, that the user wants in place of a stage."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from norm_mlir.dialect.diagnostics import IRError, Source, located_in
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.user_input import decode, read_file
from norm_mlir.lowering import environment
from norm_mlir.lowering.backends import backend_of
from norm_mlir.lowering.backends.base import Backend
from norm_mlir.lowering.dump_and_insert import unmatched
from norm_mlir.lowering.dump_and_insert.dumps import DIGESTS, DumpFolder, Product, digest
from norm_mlir.passes.targets import all_targets

_DEFINITIONS = {
    "llvm": ("define amdgpu_kernel", r'^\s*define\b[^@\n]*\bamdgpu_kernel\b[^@]*@"?([\w.$]+)'),
    "asm": (".amdhsa_kernel", r'^\s*\.amdhsa_kernel\s+"?([\w.$]+)'),
}


@dataclass(frozen=True)
class Edit:
    stage: str
    file: Path
    content: Product
    variable: str

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Reports any error raised in the block as an error in this inserted file."""
        try:
            with located_in(Source(str(self.file), self.content if isinstance(self.content, str) else "")):
                yield
        except IRError:
            raise
        except Exception as error:  # The passes expect only what the pass before them leaves.
            reason = str(error) if isinstance(error, NormError) else f"it cannot be lowered: {error!r}"
            own_lines = {"llvm": "<string>", "asm": "<stdin>"}.get(self.stage)
            reason = reason.replace(f"{own_lines}:", f"{self.file}:")
            raise NormError(f"cannot insert {self.file} ({self.variable}): {reason}") from error


def _overrides(place: DumpFolder, made: Mapping[str, tuple[str, Product]]) -> list[Edit] | None:
    """Returns the edited files under `NORM_OVERRIDE_DIR`, or None if it has no files for `place`.

    `made` maps each stage to its file ending and to the compiler's own product.
    """
    if (root := environment.path(environment.OVERRIDE_DIR)) is None:
        return None
    try:
        names = os.listdir(root)
    except OSError as error:
        raise NormError(f"cannot read {environment.OVERRIDE_DIR}={root}: {error.strerror}") from None
    folder = root / place.folder if place.folder in names else root  # One kernel's folder serves as well.
    files = {stage: folder / (place.stem + ending) for stage, (ending, _) in made.items()}
    if not (files := {stage: file for stage, file in files.items() if os.path.lexists(file)}):
        _refuse_other_chips(root, names, place)
        return None
    dumped = decode(read_file(folder / DIGESTS)) if (folder / DIGESTS).is_file() else ""
    edits = []
    for stage, file in files.items():
        original = made[stage][1]
        content = _text(file) if isinstance(original, str) else read_file(file)
        if content.rstrip() != original.rstrip() and digest(content) not in dumped:
            edits.append(Edit(stage, file, content, environment.OVERRIDE_DIR))
    return edits


def _refuse_other_chips(root: Path, names: list[str], place: DumpFolder) -> None:
    targets, pattern = all_targets(), re.compile(rf"{place.stem}-(\w+)-[0-9a-f]+")
    chips = {match[1] for name in names if (match := pattern.fullmatch(name))} & targets.keys()
    if place.kind in targets.keys() - chips:
        for chip in sorted(chips):
            if type(backend_of(targets[chip])) is type(backend_of(targets[place.kind])):
                raise NormError(
                    f"{environment.OVERRIDE_DIR}={root} has {place.stem} for {chip}, but not for {place.kind}"
                )


def _insertions(kernel: str, backend: Backend) -> list[Edit]:
    """Returns an edit for each `AMD_INSERT_*` file that defines `kernel`."""
    edits = []
    for stage, variable in environment.INSERT.items():
        if file := environment.path(variable):
            text, (sign, pattern) = _text(file, f"{variable}="), _DEFINITIONS[stage]
            if not (defined := re.findall(pattern, text, re.MULTILINE)):
                raise NormError(f"{variable}={file} matches no kernel: it has no '{sign}' line")
            if matches := kernel in defined and stage in backend.insertions:
                edits.append(Edit(stage, file, text, variable))
            setting = f"{variable}={file}, which defines {', '.join(defined)},"
            unmatched.record(
                unmatched.Lookup(setting, f"{kernel} for {backend.target.name}", matches, matches)
            )
    return edits


def choose(
    name: str, place: DumpFolder, made: Mapping[str, tuple[str, Product]], backend: Backend | None
) -> Edit | None:
    """Announces and returns the edit of the latest stage, if any. A whole module has no `backend`."""
    found = _overrides(place, made)
    root = environment.path(environment.OVERRIDE_DIR)
    if root and (backend or found):
        setting = f"{environment.OVERRIDE_DIR}={root}"
        unmatched.record(unmatched.Lookup(setting, place.folder, found is not None, bool(found)))
    edits: list[Edit] = [*(found or ()), *(_insertions(name, backend) if backend else ())]
    if not edits:
        return None
    *earlier, last = sorted(edits, key=lambda edit: list(made).index(edit.stage))
    unmatched.tell(f"{name}: inserting {last.file} as the stage '{last.stage}' ({last.variable})")
    for edit in earlier:
        unmatched.tell(f"{name}: ignoring {edit.file}, since {last.file.name} replaces what would come of it")
    return last


def _text(file: Path, prefix: str = "") -> str:
    if "\0" in (text := decode(read_file(file, f"{prefix}{file}"))):
        raise NormError(f"{prefix}{file} must be text, but is binary")
    return text.rstrip() + "\n"
