"""The public functions `rope` and `qk_norm_rope`, and the checks of their arguments."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._api.checks import (
    F32_MAX,
    FLOAT_DTYPES,
    check_choice,
    check_count,
    check_number,
    check_tensor,
)
from norm_mlir.torch._execution.call import Request, call, constant
from norm_mlir.torch._execution.description import Input, describe_layer


def rope(
    x: torch.Tensor,
    table: torch.Tensor,
    positions: torch.Tensor,
    *,
    interleaved: bool = False,
    out: torch.Tensor | None = None,
) -> Any:
    """Applies rotary embedding to each head of x, in one kernel. See `qk_norm_rope` for the arguments."""
    check_tensor("x", x, x)
    check_tensor("positions", positions, x)
    if x.ndim < 2:
        raise NormError(f"x must end in the heads and the head size, but has shape {tuple(x.shape)}")
    return call(_rope_request, (interleaved,), (x, table, positions[..., None, None]), out)


def qk_norm_rope(
    x: torch.Tensor,
    q_heads: int,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    table: torch.Tensor,
    positions: torch.Tensor,
    eps: float,
    *,
    interleaved: bool = False,
    weight_offset: float = 0.0,
    round_before_rope: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> Any:
    """Applies RMSNorm and then rotary embedding to each head of the queries and keys, in one kernel.

    Args:
        x: `(..., heads, head size)`: `q_heads` heads of queries, and then the keys. It may be a slice of QKV.
        table: For each position, R / 2 cosines and then R / 2 sines. Columns of x from R on are not turned.
        positions: `(...)`, int32 or int64. One outside the table takes its nearest row.
        interleaved: Pairs column 2i with 2i + 1, and not i with i + R / 2.
        round_before_rope: The type to round the norm's result to. By default it stays in f32.
        out: It may be x.
    """
    check_tensor("x", x, x)
    check_tensor("positions", positions, x)
    check_count("q_heads", q_heads, 0)
    if x.ndim < 2 or q_heads > x.shape[-2]:
        raise NormError(
            f"x must end in {q_heads} or more heads and the head size, but has shape {tuple(x.shape)}"
        )
    is_query = constant(x, _query_mask, x.shape[-2], q_heads)
    tensors = (x, q_weight, k_weight, table, positions[..., None, None], is_query)
    return call(_request, (eps, weight_offset, interleaved, round_before_rope), tensors, out)


def _query_mask(device: torch.device, heads: int, q_heads: int) -> torch.Tensor:
    return torch.arange(heads, device=device)[:, None] < q_heads


def _rope_request(options: tuple[Any, ...], tensors: tuple[Any, ...]) -> Request:
    return Request(describe_layer(rope_inputs(*tensors), norm=None, rope=rope_style(*options)))


def _request(options: tuple[Any, ...], tensors: tuple[Any, ...]) -> Request:
    eps, weight_offset, interleaved, round_before_rope = options
    x, q_weight, k_weight, table, positions, _ = tensors
    check_number("eps", eps, 0)
    check_number("weight_offset", weight_offset, -F32_MAX)
    check_choice("round_before_rope", round_before_rope, (None, *FLOAT_DTYPES))
    rows, *angles = rope_inputs(x, table, positions)
    row = rows[1][-1:]
    for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
        _check_floats(name, weight, x)
        _check_shape(name, weight.shape, row)
    weights = ("q_weight", row, q_weight.dtype), ("k_weight", row, k_weight.dtype)
    text = describe_layer(
        (rows, *weights, *angles, ("is_query", (None, 1), torch.bool)),
        norm="rmsnorm",
        eps=guard_scalar(eps),
        weight_offset=guard_scalar(weight_offset),
        dtype=round_before_rope,
        rope=rope_style(interleaved),
    )
    return Request(text)


def rope_style(interleaved: object) -> str:
    check_choice("interleaved", interleaved, (False, True))
    return "interleaved" if interleaved else "half"


def rope_inputs(x: torch.Tensor, table: torch.Tensor, positions: torch.Tensor) -> tuple[Input, ...]:
    """Checks the three tensors of any rope, and returns their types."""
    check_choice("positions' dtype", positions.dtype, (torch.int32, torch.int64))
    _check_floats("x", x, x)
    _check_floats("table", table, x)
    _check_shape("positions", positions.shape[:-2], tuple(x.shape[:-2]))
    length: Any = guard_scalar(x.shape[-1])
    if table.ndim != 2 or not table.shape[0] or table.shape[1] % 2 or not 0 < table.shape[1] <= length:
        raise NormError(
            f"table must have rows of an even length from 2 to {length}, but has shape {tuple(table.shape)}"
        )
    tokens: Any = (None,) * (x.ndim - 2)
    return (
        ("x", (*tokens, None, length), x.dtype),
        ("table", (None, int(guard_scalar(table.shape[1]))), table.dtype),
        ("positions", (*tokens, 1, 1), positions.dtype),
    )


def _check_floats(name: str, tensor: torch.Tensor, x: torch.Tensor) -> None:
    check_tensor(name, tensor, x)
    check_choice(f"{name}'s dtype", tensor.dtype, FLOAT_DTYPES)


def _check_shape(name: str, shape: torch.Size, expected: tuple[int | None, ...]) -> None:
    if shape != expected:
        raise NormError(f"{name} must have shape {expected} to match x, but has {tuple(shape)}")
