"""--verify-diagnostics: matches what was reported against the `expected-*` comments of the input."""

import bisect
import re
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from norm_mlir.dialect.diagnostics import UNNAMED, Diagnostic, IRError

_COMMENT = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *+"
    r"(?:@(?P<where>[+-]\d+|above|below|unknown))? *\{\{"
)
_LONGEST_OFFSET = 20
_CPU_SECONDS = 1
"""The CPU time allowed for compiling or matching one regular expression."""


@dataclass(frozen=True)
class _Expectation:
    severity: str
    line: int
    """The line at which the diagnostic is expected, or 0 for one that has no place in this file."""
    text: str
    pattern: re.Pattern[str]
    written_at: tuple[int, int]

    def is_met_by(self, message: str) -> bool:
        with _time_limit(self.written_at):
            return self.pattern.search(message) is not None


def mismatches(text: str, reported: Sequence[Diagnostic]) -> list[Diagnostic]:
    """Returns an error for each diagnostic that no comment expects, and for each unmet comment."""
    expectations, met, problems = list(_expectations(text)), set(), []
    for found in (each for diagnostic in reported for each in (diagnostic, *diagnostic.notes)):
        line = found.line if found.file == UNNAMED else 0
        matches = [
            expected
            for expected in expectations
            if (expected.severity, expected.line) == (found.severity, line)
            and expected.is_met_by(found.message)
        ]
        if matches:
            met.add(next((expected for expected in matches if expected not in met), matches[0]))
        else:
            message = f"unexpected {found.severity}: {found.message}"
            problems.append(Diagnostic("error", message, found.file, found.line, found.column))
    for expected in expectations:
        if expected not in met:
            message = f'expected {expected.severity} "{expected.text}" was not produced'
            problems.append(Diagnostic("error", message, UNNAMED, *expected.written_at))
    return problems


def _expectations(text: str) -> Iterator[_Expectation]:
    lines = [line.rstrip() for line in text.split("\n")]
    comments = [_COMMENT.search(line) if line.endswith("}}") else None for line in lines]
    others = [0, *(number for number, comment in enumerate(comments, 1) if not comment), len(lines) + 1]
    for number, comment in enumerate(comments, 1):
        if comment is None:
            continue
        where, written_at = comment["where"] or "+0", (number, comment.start() + 1)
        if where in ("above", "below"):  # The nearest line that is not such a comment itself.
            line = others[bisect.bisect(others, number) - (where == "above")]
        elif len(where) > _LONGEST_OFFSET:
            raise _error(f"a line offset may have at most {_LONGEST_OFFSET} characters", written_at)
        else:
            line = 0 if where == "unknown" else number + int(where)
        wanted = lines[number - 1][comment.end() : -len("}}")]
        try:
            with _time_limit(written_at):
                pattern = re.compile(_pattern(wanted, is_regex=bool(comment["regex"])))
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            raise _error(f"bad regular expression: {error}", written_at) from None
        yield _Expectation(comment["severity"], line, wanted, pattern, written_at)


def _pattern(text: str, is_regex: bool) -> str:
    """Turns an expectation into a regex. In the `-re` form, only the parts in inner `{{ }}` are one."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
    return "".join(f"(?:{part})" if position % 2 else re.escape(part) for position, part in enumerate(parts))


@contextmanager
def _time_limit(written_at: tuple[int, int]) -> Iterator[None]:
    """Interrupts a regex that backtracks for too long. It takes a signal, so only on the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise _error(f"this regular expression takes over {_CPU_SECONDS} s; simplify it", written_at)

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def _error(message: str, written_at: tuple[int, int]) -> IRError:
    return IRError([Diagnostic("error", message, UNNAMED, *written_at)])
