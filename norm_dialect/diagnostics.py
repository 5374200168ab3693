"""Located errors, warnings and remarks, from MLIR and from our passes.

Python can emit only errors through MLIR's engine, so everything is gathered here instead.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.errors import NormError

UNNAMED = "-"
"""The file name that MLIR gives to text parsed from memory."""
_QUOTED = 400
"""The most characters of a line that an error quotes."""


@dataclass(frozen=True)
class Source:
    """The name and text of the input, which locations with the file name `UNNAMED` refer to."""

    name: str = "<input>"
    text: str = ""


@dataclass(frozen=True)
class Diagnostic:
    severity: str
    message: str
    file: str | None = None
    line: int = 0
    column: int = 0
    notes: tuple["Diagnostic", ...] = ()

    @staticmethod
    def at(
        location: ir.Location, severity: str, message: str, notes: Sequence["Diagnostic"] = ()
    ) -> "Diagnostic":
        place = file_location(location)
        if place is None:
            return Diagnostic(severity, message, notes=tuple(notes))
        return Diagnostic(severity, message, place.filename, place.start_line, place.start_col, tuple(notes))

    @staticmethod
    def in_text(text: str, offset: int, message: str) -> "Diagnostic":
        """Returns an error at a character offset in the input's text."""
        line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
        return Diagnostic("error", message, UNNAMED, line, column)

    def render(self, source: Source) -> str:
        """Formats the diagnostic as `file:line:col: error: message`, then the source line and a caret."""
        file = source.name if self.file in (None, UNNAMED) else self.file
        place = f"{file}:{self.line}:{self.column}" if self.line else file
        lines = [f"{place}: {self.severity}: {self.message}"]
        text = source.text.split("\n")
        if file == source.name and source.text and 0 < self.line <= len(text):
            line = text[self.line - 1]
            start = max(0, min(self.column - _QUOTED // 2, len(line) - _QUOTED))
            lines += [line[start : start + _QUOTED].replace("\t", " "), "^".rjust(self.column - start)]
        return "\n".join([*lines, *(note.render(source) for note in self.notes)])


class IRError(NormError):
    """IR that does not parse or verify, or that a pass cannot take."""

    def __init__(self, diagnostics: Sequence[Diagnostic], source: Source | None = None) -> None:
        super().__init__(tuple(diagnostics))
        self.diagnostics = tuple(diagnostics)
        self.source = source

    @staticmethod
    def at(op: ir.Operation, message: str) -> "IRError":
        return IRError([Diagnostic.at(op.location, "error", message)])

    def __str__(self) -> str:
        return "\n".join(diagnostic.render(self.source or Source()) for diagnostic in self.diagnostics)


def file_location(location: ir.Location) -> ir.FileLineColLoc | None:
    """Returns the first file position inside a location of any kind."""
    if isinstance(location, ir.FileLineColLoc):
        return location
    if isinstance(location, ir.NameLoc):
        return file_location(location.child_loc)
    if isinstance(location, ir.CallSiteLoc):
        return file_location(location.callee)
    if isinstance(location, ir.FusedLoc):
        return next((place for part in location.locations if (place := file_location(part))), None)
    return None


@contextmanager
def located_in(source: Source) -> Iterator[None]:
    """Lets the errors raised inside quote `source`."""
    try:
        yield
    except IRError as error:
        error.source = error.source or source
        raise


_listener: ContextVar[list[Diagnostic] | None] = ContextVar("listener", default=None)


@contextmanager
def listening() -> Iterator[list[Diagnostic]]:
    """Collects the remarks and warnings issued inside. With no listener they are dropped."""
    heard: list[Diagnostic] = []
    token = _listener.set(heard)
    try:
        yield heard
    finally:
        _listener.reset(token)


def remark(op: ir.Operation, message: str) -> None:
    _report(Diagnostic.at(op.location, "remark", message))


def _report(diagnostic: Diagnostic) -> None:
    if (heard := _listener.get()) is not None:
        heard.append(diagnostic)


@contextmanager
def mlir_errors() -> Iterator[None]:
    """Turns a failure of the parser, the verifier or a pass inside into an `IRError`."""
    errors: list[Diagnostic] = []

    def handle(reported: ir.Diagnostic) -> bool:
        diagnostic = _convert(reported)
        (errors.append if diagnostic.severity == "error" else _report)(diagnostic)
        return True

    handler = ir.Context.current.attach_diagnostic_handler(handle)
    try:
        yield
    except ir.MLIRError as error:
        raise IRError(errors or [Diagnostic("error", error.message)]) from None
    finally:
        handler.detach()


def _convert(reported: ir.Diagnostic) -> Diagnostic:
    notes = [_convert(note) for note in reported.notes]
    # MLIR appends a dump of the whole op, which the quoted source line makes needless.
    notes = [note for note in notes if not note.message.startswith("see current operation")]
    return Diagnostic.at(reported.location, reported.severity.name.lower(), reported.message, notes)
