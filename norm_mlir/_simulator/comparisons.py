"""The conditions of the scalar and vector compare instructions."""

import numpy as np

from norm_mlir._simulator.operation import Compute

_ORDERED: dict[str, Compute] = {
    "lt": np.less,
    "eq": np.equal,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lg": lambda a, b: (a < b) | (a > b),
}


def _negation(condition: Compute) -> Compute:
    return lambda a, b: ~condition(a, b)


INTEGER_CONDITIONS: dict[str, Compute] = {**_ORDERED, "ne": np.not_equal}
FLOAT_CONDITIONS: dict[str, Compute] = {
    **_ORDERED,
    **{f"n{name}": _negation(condition) for name, condition in _ORDERED.items()},
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}
