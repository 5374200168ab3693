"""A mutation fuzzer that runs in this process.

An input is kept for further mutation if its outcome is new. Anything but a result or a NormError is a
finding, and so is an input that is slow or that raises the peak of memory by much.
"""

import random
import re
import resource
import signal
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from norm_mlir import NormError

_CPU_SECONDS_FOR_ONE = 3
_KILOBYTES_FOR_ONE = 200_000
_LONGEST = 1 << 17  # Linux allows one argument of a command no more.

_NUMBERS = ("0", "1", "-1", "3", "64", "255", "65536", "4294967295", "1e999", "nan", "9" * 20, "9" * 5000)
_ODD = (
    *"\0\t\r\n\x0b\x1c\x85\"'\\,:=(){}[]#é",
    "\N{SUPERSCRIPT TWO}",
    "\N{ARABIC-INDIC DIGIT THREE}",
    "\N{LINE SEPARATOR}",
    "\N{ZERO WIDTH NO-BREAK SPACE}",
    "\udc80",  # What Python makes of an argument that is not UTF-8.
)


@dataclass(frozen=True)
class Parser:
    parse: Callable[[str | bytes], object]
    """Its result, as text, names the outcome."""
    seeds: Sequence[str | bytes]
    words: Sequence[str] = ()
    everywhere: float = 0
    """The share of mutations that replace a word or a number wherever it stands, so that types agree."""


@dataclass
class Report:
    executions: int = 0
    accepted: int = 0
    outcomes: set[str] = field(default_factory=set)
    findings: dict[str, str | bytes] = field(default_factory=dict)
    """The shortest input of each."""


class _TooSlow(BaseException):
    pass


def cpu_seconds():
    return sum(usage.ru_utime + usage.ru_stime for usage in _usages())


def _usages():
    return map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def _peak_kilobytes():
    return max(usage.ru_maxrss for usage in _usages())


def fuzz(parser, seed, goes_on, before_each=lambda given: None):
    """Runs until `goes_on(report)` is false."""
    chance, corpus, report = random.Random(seed), list(parser.seeds), Report()
    while goes_on(report):
        given = chance.choice(chance.choice((parser.seeds, corpus)))
        for _ in range(chance.choice((1, 1, 1, 2, 2, 4))):
            mutate = _mutated_bytes if isinstance(given, bytes) else _mutated_text
            given = mutate(given, parser, chance)[:_LONGEST]
        before_each(given)
        kind, outcome = attempt(parser.parse, given)
        report.executions += 1
        report.accepted += kind == "accepted"
        if kind == "finding":
            report.findings[outcome] = min(report.findings.get(outcome, given), given, key=len)
        elif outcome not in report.outcomes:
            report.outcomes.add(outcome)
            if len(given) < 2 * max(map(len, parser.seeds)):
                corpus.append(given)
    return report


def attempt(parse, given):
    """Whether `given` is "accepted", "refused" or a "finding", and what sets this outcome apart."""

    def interrupt(*_):
        raise _TooSlow

    previous, peak = signal.signal(signal.SIGPROF, interrupt), _peak_kilobytes()
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_FOR_ONE)
            outcome = "accepted", str(parse(given))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGPROF, previous)
    except NormError as error:
        outcome = (
            "refused",
            _place(error) + str(re.findall(r" ([a-z]+)(?= )", str(error)[:200].split("'")[0])[:6]),
        )
    except (Exception, _TooSlow) as error:
        outcome = "finding", f"{type(error).__name__} at {_place(error)}"
    return ("finding", "much memory") if _peak_kilobytes() - peak > _KILOBYTES_FOR_ONE else outcome


def _place(error):
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return "{}:{}".format(*next((each for each in reversed(frames) if "norm_mlir" in each[0]), frames[-1]))


def _tokens(text):
    return re.findall(r"\d+|[^\W\d]+|[\s\S]", text) or [""]


def _mutated_text(text, parser, chance):
    split = _tokens if chance.random() < 0.8 else lambda text: text.splitlines(keepends=True) or [""]
    parts, other = split(text), split(chance.choice(parser.seeds))
    start, source = chance.randrange(len(parts)), chance.randrange(len(other))
    end = start + chance.choice((0, 1, 1, 1, 2, 5))
    if parser.everywhere and chance.random() < parser.everywhere:
        old = chance.choice([part for part in parts if part.isalnum()] or parts)
        words = (word for word in (*parser.words, *_NUMBERS) if word.isdecimal() == old.isdecimal())
        new = chance.choice(list(words))
        return "".join(new if part == old else part for part in parts)
    match chance.randrange(10):
        case 0:
            new = ""
        case 1:
            new = "".join(other[source : source + chance.choice((1, 1, 3, 10))])
        case 2 | 3 | 4:
            new = chance.choice(parser.words)
        case 5:
            new = chance.choice(_ODD)
        case 6:
            start = chance.choice([index for index, part in enumerate(parts) if part.isdecimal()] or [start])
            new, end = chance.choice(_NUMBERS), start + 1
        case 7 | 8:  # A number for a number, or a word for a word, often still parses.
            start = chance.choice([index for index, part in enumerate(parts) if part.isalnum()] or [start])
            alike = [part for part in other if part[:1].isdecimal() == parts[start][:1].isdecimal()]
            new, end = chance.choice([part for part in alike if len(part) > 1] or other), start + 1
        case _:  # A long run finds deep recursion, and time that grows faster than the length.
            run = chance.choice(("".join(parts[start : end + 1]), chance.choice(parser.words)))[:200]
            new = run * chance.choices((2, 40, 2000, 40_000), (200, 50, 4, 1))[0]
    return "".join([*parts[:start], new, *parts[end:]])


def _mutated_bytes(data, parser, chance):
    if not data or chance.random() < 0.02:
        return data[: chance.randrange(len(data) + 1)]
    # Most of a binary is padding, so aim near a byte that is not zero.
    at = next((each for each in chance.choices(range(len(data)), k=8) if data[each]), 0)
    at = min(at + chance.choice((0, 0, 0, 1, 3, 7)), len(data) - 1)
    flipped = bytes([data[at] ^ 1 << chance.randrange(8)])
    new = chance.choice((flipped, flipped, chance.randbytes(1), b"\0", b"\xff" * 4, b"\xff" * 8))
    return data[:at] + new + data[at + len(new) :]
