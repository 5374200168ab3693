"""The values of the option `take`, which says how much of a model is raised."""

from norm_mlir.dialect.errors import NormError

NORMS = "norms"
"""Norms and quantisers, with their neighbours."""
ROWS = "rows"
"""Also rotary embeddings and gated activations that touch no norm."""
ALL = "all"
"""Also attention and linear layers, at the shapes where ours is meant to win."""
TAKES = (NORMS, ROWS, ALL)


def check_take(value: object, name: str) -> str:
    """Returns `value` if it is one of `TAKES`. `name` is the option as the user spelt it."""
    if not isinstance(value, str) or value not in TAKES:
        raise NormError(f"{name} must be {NORMS!r}, {ROWS!r} or {ALL!r}, but is {value!r}")
    return value
