"""What the fused quantisers share: a norm that is quantised, and a second one that is not."""

from typing import Any

from torch import Tensor

import norm_mlir.torch as norm
from norm_mlir import NormError
from norm_mlir.compat.aiter._arguments import reworded


def first_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None,
    unquantized: bool,
    scales: Tensor | None = None,
    **options: Any,
) -> tuple[Any, Tensor | None, Tensor | None]:
    """The codes, with their scales if those are computed; y if asked for; and the sum if there is one."""
    extras = bool(unquantized) + (residual is not None)
    if scales is not None:
        options["out"] = (None, scales, *[None] * extras)
    if residual is not None:
        options |= {"residual": residual, "residual_dtype": x.dtype, "round_sum": False}
    found = norm.rms_norm(x, weight, eps, return_unquantized=bool(unquantized), **options)
    results = list(found) if isinstance(found, tuple) else [found]
    total = None if residual is None else results.pop()
    y = results.pop() if unquantized else None
    return results[0] if len(results) == 1 else tuple(results), y, total


def second_norm(
    name: str, x: Tensor | None, weight: Tensor | None, eps: float | None, first: Tensor
) -> Tensor | None:
    """The norm of the argument called `name`, in the type of the first input."""
    if x is None:
        return None
    words = {"x": name, "weight": f"{name}_weight", "eps": f"{name}_epsilon"}
    if weight is None or eps is None:
        raise NormError(f"{name} is given, but {words['weight' if weight is None else 'eps']} is None")
    try:
        y: Tensor = norm.rms_norm(x, weight, eps, dtype=first.dtype)
    except NormError as error:
        raise reworded(error, words) from None
    return y
