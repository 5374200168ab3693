"""--verify-diagnostics: matches what was reported against the `expected-*` comments of the input."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from norm_mlir.dialect.diagnostics import UNNAMED, Diagnostic, IRError

_COMMENT = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d+|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclass(frozen=True)
class _Expectation:
    severity: str
    line: int
    """0 for a diagnostic that has no place in this file."""
    text: str
    pattern: re.Pattern[str]
    written_at: tuple[int, int]


def mismatches(text: str, reported: Sequence[Diagnostic]) -> list[Diagnostic]:
    """An error for each diagnostic that no comment expects, and for each comment that none met."""
    expectations, met, problems = list(_expectations(text)), set(), []
    for found in (each for diagnostic in reported for each in (diagnostic, *diagnostic.notes)):
        line = found.line if found.file == UNNAMED else 0
        matches = [
            expected
            for expected in expectations
            if (expected.severity, expected.line) == (found.severity, line)
            and expected.pattern.search(found.message)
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
    comments = [_COMMENT.search(line) for line in text.split("\n")]
    for number, comment in enumerate(comments, 1):
        if comment is None:
            continue
        where, written_at = comment["where"] or "+0", (number, comment.start() + 1)
        if where in ("above", "below"):  # The nearest line that is not such a comment itself.
            line = number
            while 1 <= line <= len(comments) and comments[line - 1]:
                line += 1 if where == "below" else -1
        else:
            line = 0 if where == "unknown" else number + int(where)
        try:
            pattern = re.compile(_pattern(comment["text"], is_regex=bool(comment["regex"])))
        except re.error as error:
            raise IRError(
                [Diagnostic("error", f"bad regular expression: {error}", UNNAMED, *written_at)]
            ) from None
        yield _Expectation(comment["severity"], line, comment["text"], pattern, written_at)


def _pattern(text: str, is_regex: bool) -> str:
    """In the `-re` form, only what stands in inner `{{ }}` is a regular expression."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
    return "".join(f"(?:{part})" if position % 2 else re.escape(part) for position, part in enumerate(parts))
