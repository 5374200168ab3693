"""Decodes IR from a user, and refuses any that would crash or hang MLIR's parser or printer."""

import contextlib
import faulthandler
import os
import re
import resource
from pathlib import Path
from typing import NoReturn

from norm_mlir.dialect.context import BYTECODE_MAGIC, parse, session
from norm_mlir.dialect.diagnostics import Diagnostic, IRError, Source, located_in
from norm_mlir.dialect.limits import MAX_EXPANSION, MAX_NESTING
from norm_mlir.dialect.user_input import decode, plain

_AGAIN = "give the IR that it was compiled from"
_OTHER_KINDS = {
    r"\x7fELF": f"a compiled binary; {_AGAIN}",
    r"\s*(;|source_filename\b|target (triple|datalayout)\b|define\b)": f"LLVM IR; {_AGAIN}",
    r"(\s|//.*+)*+\.[a-z]": f"assembly; {_AGAIN}",
    r"PK\x03\x04": "a zip archive; norm-import turns a .pt2 file into IR",
    r'\s*\{\s*"': "JSON",
}
"""Files that are often given in place of MLIR: a pattern for how each begins, and what to call it."""

_SOUND = "sound"
_SPARE_SECONDS, _BYTES_A_SECOND = 5, 1 << 18
_SPARE_MEMORY, _MEMORY_A_BYTE = 1 << 28, 1 << 9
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


def admit(code: str | bytes, name: str = Source.name) -> tuple[str | bytes, Source]:
    """Checks a user's IR, and returns the text or bytecode to `parse` and the source for errors to quote."""
    if isinstance(code, bytes) and code.startswith(BYTECODE_MAGIC):
        if (verdict := _try_in_child(code)) != _SOUND:
            raise _refusal(verdict or "this bytecode is damaged, or nests too deeply to be read", name)
        return code, Source(name)
    text = decode(code) if isinstance(code, bytes) else plain(code)
    for start, kind in _OTHER_KINDS.items():
        if re.match(start, text):
            raise _refusal(f"this is neither MLIR text nor MLIR bytecode, but {kind}", name)
    if "\0" in text:
        raise _refusal("this is neither MLIR text nor MLIR bytecode", name)
    with located_in(source := Source(name, text)):
        _check_limits(text)
    return text, source


def _refusal(message: str, name: str) -> IRError:
    return IRError([Diagnostic("error", message)], Source(name))


def _try_in_child(bytecode: bytes) -> str:
    """Parses bytecode in a fork, as a wrong byte can crash MLIR. Returns its verdict, or "" if it died."""
    with session():
        inlet, outlet = os.pipe()
        if not (child := os.fork()):
            try:
                _confine(len(bytecode))
                os.write(outlet, _verdict(bytecode).encode()[:1000])
            finally:
                os._exit(0)
        os.close(outlet)
    try:
        return os.read(inlet, 1000).decode(errors="replace")
    finally:
        os.close(inlet)
        with contextlib.suppress(ChildProcessError):  # The host program may reap its children itself.
            os.waitpid(child, 0)


def _confine(size: int) -> None:
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    for kind, limit in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, _SPARE_SECONDS + size // _BYTES_A_SECOND),
        (resource.RLIMIT_AS, mapped + _SPARE_MEMORY + size * _MEMORY_A_BYTE),
    ):
        with contextlib.suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(kind, (limit, limit))


def _verdict(bytecode: bytes) -> str:
    try:
        module = parse(bytecode)
    except IRError as error:
        if re.match(r"'[\w.]+' op ", reason := error.diagnostics[0].message):
            return _SOUND  # It was read whole. The verifier will say what is wrong with it.
        return f"this bytecode is cut short, damaged or from a newer MLIR: {reason.splitlines()[0]}"
    try:
        _check_limits(
            module.operation.get_asm(enable_debug_info=True, large_resource_limit=0, assume_verified=True)
        )
    except IRError as error:
        return error.diagnostics[0].message
    return _SOUND


def _check_limits(text: str) -> None:
    """Refuses text that nests too deeply, expands too far through aliases, or has non-UTF-8 strings."""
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
    raise IRError([Diagnostic.in_text(text, offset, message)])
