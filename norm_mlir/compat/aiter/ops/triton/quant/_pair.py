"""The two norms of AITER's fused quantisers: the first is quantised, and the optional second is not."""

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
    """Returns the codes (paired with their scales, if computed), then y or None, then the sum or None."""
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
    """Returns the norm of the optional argument called `name`, in the dtype of the first input."""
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
