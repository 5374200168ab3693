"""Checks a drop-in's arguments, and rewrites errors to use AITER's names for them."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from norm_mlir import NormError
from norm_mlir.compat._arguments import require

_P = ParamSpec("_P")
_R = TypeVar("_R")

_OURS = {
    **dict.fromkeys(("input", "inp1", "x1"), "x"),
    **dict.fromkeys(("residual_in", "res", "res1"), "residual"),
    **dict.fromkeys(("inp1_weight", "x1_weight"), "weight"),
    **dict.fromkeys(("epsilon", "inp1_epsilon", "x1_epsilon"), "eps"),
    "xscale": "smooth",
    "inp1_scale": "scale",
}
"""What `norm_mlir.torch` calls each of AITER's arguments."""
_WRITTEN = ("out", "y", "yscale", "scale", "out_before_quant", "residual_out")
"""AITER's output arguments, in the order in which `norm_mlir.torch` returns their values."""


def drop_in(function: Callable[_P, _R], ignores_gradients: bool = True) -> Callable[_P, _R]:
    """Adds the checks to `function`. Like most of AITER's, it by default runs unseen by autograd."""
    parameters = inspect.signature(function).parameters
    names = tuple(parameters)
    tensors = tuple(
        (position, name, parameter.annotation is not Tensor)
        for position, (name, parameter) in enumerate(parameters.items())
        if parameter.annotation in (Tensor, Tensor | None)
    )

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        has_gradient = False
        for position, name, is_optional in tensors:
            value = args[position] if position < len(args) else kwargs.get(name)
            if isinstance(value, Tensor):
                has_gradient = has_gradient or value.requires_grad
            elif value is not None or not is_optional:
                require(**{name: value})
        try:
            if has_gradient and ignores_gradients:
                with torch.no_grad():
                    return function(*args, **kwargs)
            return function(*args, **kwargs)
        except NormError as error:
            raise reworded(error, _their_words(names, {**dict(zip(names, args)), **kwargs})) from None

    return checked


def drop_in_with_autograd(function: Callable[_P, _R]) -> Callable[_P, _R]:
    return drop_in(function, ignores_gradients=False)


def _their_words(names: tuple[str, ...], given: Mapping[str, object]) -> dict[str, str]:
    skipped = "out_before_quant" if given.get("out_before_quant") is None else None
    written = [name for name in _WRITTEN if name in names and name != skipped]
    words = {_OURS[name]: name for name in names if name in _OURS}
    words |= {f"out[{position}]": name for position, name in enumerate(written)}
    return words | {
        "dtype": "out's dtype",
        "residual_dtype": "residual_out's dtype",
        "quant.dtype": f"{written[0]}'s dtype" if written else "dtype_quant",
        "quant.group_size": "group_size",
    }


def reworded(error: NormError, words: Mapping[str, str]) -> NormError:
    """Returns `error` with each of our argument names replaced by its entry in `words`."""
    name = r"(?<!'s )(?<![\w.<])[a-z_]+(\.[a-z_]+|\[\d])?(?!\w)"
    return NormError(re.sub(name, lambda found: words.get(found[0], found[0]), str(error)))


def matrix_shape(x: Tensor) -> torch.Size:
    if x.ndim != 2:
        raise NormError(f"x must have two axes, but has shape {tuple(x.shape)}")
    return x.shape
