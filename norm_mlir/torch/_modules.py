"""`torch.nn`'s norm modules, with our kernels as their forward pass."""

from collections.abc import Callable
from typing import Any

import torch

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._api.functional import layer_norm, rms_norm


class RMSNorm(torch.nn.RMSNorm):
    """Has `torch.nn.RMSNorm`'s arguments and state dict. Given a residual, it returns `(y, total)`."""

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        return _apply(rms_norm, self.normalized_shape, x, residual, (self.weight,), self.eps)


class LayerNorm(torch.nn.LayerNorm):
    """Has `torch.nn.LayerNorm`'s arguments and state dict. Given a residual, it returns `(y, total)`."""

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        return _apply(layer_norm, self.normalized_shape, x, residual, (self.weight, self.bias), self.eps)


def _apply(
    norm: Callable[..., Any],
    row: tuple[int, ...],
    x: torch.Tensor,
    residual: torch.Tensor | None,
    parameters: tuple[torch.Tensor | None, ...],
    eps: float | None,
) -> Any:
    """Calls `norm` over the trailing axes `row`, which are flattened into one if there are several."""
    if not isinstance(x, torch.Tensor) or x.shape[-len(row) :] != row:
        found = f"has shape {tuple(x.shape)}" if isinstance(x, torch.Tensor) else f"is {type(x).__name__}"
        raise NormError(f"x must be a tensor whose shape ends in {row}, but {found}")
    if len(row) == 1:
        return norm(x, *parameters, eps, residual=residual)
    if isinstance(residual, torch.Tensor) and residual.shape != x.shape:
        raise NormError(f"residual must have x's shape {tuple(x.shape)}, but has {tuple(residual.shape)}")

    def joined(tensor: Any) -> Any:
        return tensor.flatten(-len(row)) if isinstance(tensor, torch.Tensor) else tensor

    results = norm(joined(x), *map(joined, parameters), eps, residual=joined(residual))
    return results.view(x.shape) if residual is None else tuple(result.view(x.shape) for result in results)
