"""`torch.nn`'s norm modules, with our kernels as their forward pass."""

from collections.abc import Callable
from typing import Any

import torch

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._api.checks import F32_MAX, FLOAT_DTYPES, check_choice, check_number
from norm_mlir.torch._api.functional import layer_norm, rms_norm


class _Options(torch.nn.Module):
    """The options that both modules add to PyTorch's. The defaults serve a module pickled without them."""

    weight: torch.nn.Parameter
    weight_offset: float = 0.0
    round_before_weight: torch.dtype | bool | None = None

    def _set_options(self, weight_offset: float, round_before_weight: torch.dtype | bool | None) -> None:
        check_number("weight_offset", weight_offset, -F32_MAX)
        check_choice("round_before_weight", round_before_weight, (None, False, True, *FLOAT_DTYPES))
        if weight_offset and self.weight is None:
            raise NormError(f"weight_offset is {weight_offset}, but elementwise_affine is False")
        self.weight_offset, self.round_before_weight = weight_offset, round_before_weight
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Makes the module start as a plain norm, whatever its offset."""
        super().reset_parameters()  # type: ignore[misc]
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def extra_repr(self) -> str:
        chosen = [name for name in ("weight_offset", "round_before_weight") if getattr(self, name)]
        return ", ".join([super().extra_repr(), *(f"{name}={getattr(self, name)}" for name in chosen)])


class RMSNorm(_Options, torch.nn.RMSNorm):
    """Has `torch.nn.RMSNorm`'s arguments and state dict. Given a residual, it returns `(y, total)`.

    `weight_offset` and `round_before_weight` are those of `rms_norm`. True rounds to the type of x.
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
        round_before_weight: torch.dtype | bool | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self._set_options(weight_offset, round_before_weight)

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        return _apply(rms_norm, self, x, residual, (self.weight,))


class LayerNorm(_Options, torch.nn.LayerNorm):
    """Has `torch.nn.LayerNorm`'s arguments and state dict, and is otherwise like `RMSNorm`."""

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
        round_before_weight: torch.dtype | bool | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self._set_options(weight_offset, round_before_weight)

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        return _apply(layer_norm, self, x, residual, (self.weight, self.bias))


def _apply(
    norm: Callable[..., Any],
    module: RMSNorm | LayerNorm,
    x: torch.Tensor,
    residual: torch.Tensor | None,
    parameters: tuple[torch.Tensor | None, ...],
) -> Any:
    """Calls `norm` over the module's axes, which are flattened into one if there are several."""
    row, eps, rounding = module.normalized_shape, module.eps, module.round_before_weight
    if not isinstance(x, torch.Tensor) or x.shape[-len(row) :] != row:
        found = f"has shape {tuple(x.shape)}" if isinstance(x, torch.Tensor) else f"is {type(x).__name__}"
        raise NormError(f"x must be a tensor whose shape ends in {row}, but {found}")
    options = {
        "weight_offset": module.weight_offset,
        "round_before_weight": x.dtype if rounding is True else rounding or None,
    }
    if len(row) == 1:
        return norm(x, *parameters, eps, residual=residual, **options)
    if isinstance(residual, torch.Tensor) and residual.shape != x.shape:
        raise NormError(f"residual must have x's shape {tuple(x.shape)}, but has {tuple(residual.shape)}")

    def joined(tensor: Any) -> Any:
        return tensor.flatten(-len(row)) if isinstance(tensor, torch.Tensor) else tensor

    results = norm(joined(x), *map(joined, parameters), eps, residual=joined(residual), **options)
    return results.view(x.shape) if residual is None else tuple(result.view(x.shape) for result in results)
