"""The exceptions that bad input raises."""

import difflib
from collections.abc import Iterable


class NormError(Exception):
    """Bad input, or a machine that cannot do what was asked. The message names the cause."""


def unknown(what: str, name: str, known: Iterable[str], also: Iterable[str] = ()) -> str:
    """Returns the message for an unknown name, with the closest of `known` and `also`, or else a list."""
    names = list(known)
    folded = {each.lower(): each for each in (*also, *names)}
    if nearest := difflib.get_close_matches(name.lower(), folded, n=1, cutoff=0.75):
        return f"unknown {what} '{name}'; did you mean '{folded[nearest[0]]}'?"
    return f"unknown {what} '{name}'; expected {'one of ' + ', '.join(names) if names else 'none'}"
