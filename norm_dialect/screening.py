"""Refuses MLIR text that would overflow the stack, never finish printing, or abort the bindings."""

import re
from typing import NoReturn

from norm_mlir.dialect.diagnostics import UNNAMED, Diagnostic, IRError
from norm_mlir.dialect.limits import MAX_EXPANSION, MAX_NESTING

_TOKEN = re.compile(
    rf"""(?=[-"/(\[{{<)\]}}>\#!\n])(?:
        (?P<string>"(?:[^"\\\n]++|\\.)*+"?)
      | (?P<separator>//\ -----) | //.* | -> | [<>]=
      | (?P<open>[(\[{{<]) | (?P<close>[)\]}}>]) | (?P<negations>(?:-\s*+){{{MAX_NESTING}}})
      | (?P<alias>[\#!][\w$.]++)(?P<defined>\s*+=)?
      | (?P<newline>\n)
    )""",
    re.VERBOSE,
)
_ESCAPE = re.compile(rb"\\(?:([0-9a-fA-F]{2})|.)")


def screen(text: str) -> None:
    """An alias counts as what it stands for."""
    aliases: dict[str, tuple[int, int]] = {}
    defining, start = "", 0
    depth = deepest = added = 0
    for token in _TOKEN.finditer(text):
        match token.lastgroup:
            case "open":
                deepest = max(deepest, depth := depth + 1)
            case "close":
                depth = max(depth - 1, 0)
            case "negations":
                deepest = MAX_NESTING + 1
            case "separator":  # Each part of a test file may leave brackets open.
                depth = 0
            case "defined" if not depth:
                defining, start, deepest, added = token["alias"], token.end(), 0, 0
            case "alias" if token[0] in aliases:
                nesting, length = aliases[token[0]]
                deepest, added = max(deepest, depth + nesting), added + length
            case "newline" if defining and not depth:
                aliases[defining] = deepest, added + token.start() - start
                if added > len(text) + MAX_EXPANSION:
                    _fail(text, start, f"{defining} stands for over {MAX_EXPANSION} characters, the limit")
                defining = ""
            case "string" if "\\" in token[0] and not _is_utf8(token[0]):
                _fail(text, token.start(), "a string must be UTF-8, but this one's escapes are not")
        if deepest > MAX_NESTING:
            _fail(text, token.start(), f"the IR nests more than {MAX_NESTING} deep, which is the limit")


def _is_utf8(literal: str) -> bool:
    def unescape(escape: re.Match[bytes]) -> bytes:
        return bytes([int(escape[1] or b"0", 16)])

    data = _ESCAPE.sub(unescape, literal.encode(errors="replace"))
    return data.decode(errors="ignore").encode() == data


def _fail(text: str, offset: int, message: str) -> NoReturn:
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    raise IRError([Diagnostic("error", message, UNNAMED, line, column)])
