"""Checks that the drop-ins share."""

from typing import Any

import torch

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._api.checks import no_tensor

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)


def require(**tensors: Any) -> None:
    """Checks that each is a tensor, for arguments that a drop-in reads itself or that must not be None."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise no_tensor(name, tensor)


def require_whole_groups(x: torch.Tensor, size: int, name: str = "quant.group_size") -> None:
    """Refuses a row that ends in part of a group, for a function whose original does not define that."""
    require(x=x)
    if x.ndim and x.shape[-1] % size:
        raise NormError(f"{name} {size} does not divide x's row length {x.shape[-1]}")


def fp8_format(name: str, codes: torch.Tensor) -> torch.dtype:
    require(**{name: codes})
    if codes.dtype not in FP8:
        raise NormError(f"{name} must have an fp8 dtype, but has {codes.dtype}")
    return codes.dtype


def refuse(**options: Any) -> None:
    """Checks that none of these options, which the original has and the drop-in lacks, is set."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NormError(f"{name} is not supported, so it must be {'False' if value is True else 'None'}")


def heads_of(
    name: str, x: torch.Tensor, tokens: int, counts: tuple[int, ...], size: int
) -> list[torch.Tensor]:
    """Views packed heads as one `(tokens, heads, size)` tensor for each of `counts`."""
    require(**{name: x})
    if min(counts) < 1 or x.numel() != tokens * sum(counts) * size:
        raise NormError(
            f"{name} must hold {tokens} tokens of {counts} heads of {size}, but has shape {tuple(x.shape)}"
        )
    return list(x.view(tokens, sum(counts), size).split_with_sizes(counts, 1))
