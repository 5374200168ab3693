"""Checks the arguments of `rms_norm` and `layer_norm`, and says which kernel they ask for."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from norm_mlir.dialect import ops
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.types import CODES, F32, FLOATS, Tensor, per_row
from norm_mlir.torch._arrays import DTYPES, ELEMENT_OF
from norm_mlir.torch._description import Op, describe, signature
from norm_mlir.torch._ops import refuse_gradient

ROLES = ("x", "residual", "weight", "bias", "smooth", "scale")

_FLOATS = tuple(DTYPES[element] for element in FLOATS)
_CODES = tuple(DTYPES[element] for element in CODES)
_F32 = torch.finfo(torch.float32)
_F32_EPSILON, _F32_MAX = _F32.eps, _F32.max


class Options(NamedTuple):
    centred: bool
    eps: float | None
    weight_offset: float
    round_before_weight: torch.dtype | None
    dtype: torch.dtype | None
    residual_dtype: torch.dtype | None
    quant: torch.dtype | None
    return_stats: bool


def check(options: Options, tensors: Mapping[str, Any]) -> None:
    """`tensors` are those that were given, by role. Dynamo traces this, and it guards on no leading size."""
    if "x" not in tensors:
        raise NormError("x must be a torch tensor, but is None")
    x = tensors["x"]
    for role, tensor in tensors.items():
        check_tensor(role, tensor, x)
        _check_dtype(f"{role}'s dtype", tensor.dtype, (torch.float32,) if role == "scale" else _FLOATS)
        _check_shape(role, tensor.shape, x.shape)
    if options.eps is not None:
        _check_number("eps", options.eps, 0)
    _check_number("weight_offset", options.weight_offset, -_F32_MAX)
    for name in ("round_before_weight", "dtype", "residual_dtype", "quant"):
        if (dtype := getattr(options, name)) is not None:
            _check_dtype(name, dtype, _CODES if name == "quant" else _FLOATS)
    if options.weight_offset and "weight" not in tensors:
        raise NormError(f"weight_offset is {options.weight_offset}, but weight is None")
    if options.residual_dtype is not None and "residual" not in tensors:
        raise NormError(f"residual_dtype is {options.residual_dtype}, but residual is None")
    for role in ("smooth", "scale"):
        if role in tensors and options.quant is None:
            raise NormError(f"{role} is given, but quant is None")
    if "smooth" in tensors and "scale" in tensors:
        raise NormError("smooth and scale are both given, but a static scale takes no smoothing")


def check_tensor(name: str, tensor: Any, x: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise NormError(f"{name} must be a torch tensor, but is {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise NormError(
            f"{name} must be a dense tensor, but is {'nested' if tensor.is_nested else tensor.layout}"
        )
    if tensor.device != x.device:
        raise NormError(f"{name} is on {tensor.device}, but x is on {x.device}")
    refuse_gradient(name, tensor)


def _check_dtype(name: str, dtype: object, allowed: Collection[torch.dtype]) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in allowed:
        raise NormError(f"{name} must be {' or '.join(map(str, allowed))}, but is {dtype!r}")


def _check_number(name: str, number: object, least: float) -> None:
    if not isinstance(number, int | float | torch.SymFloat) or not least <= number <= _F32_MAX:
        raise NormError(f"{name} must be a number from {least:g} to {_F32_MAX:g}, but is {number!r}")


def _check_shape(role: str, shape: torch.Size, whole: torch.Size) -> None:
    if role == "x":
        if not shape or shape[-1] == 0:
            raise NormError(f"x must have a last axis of at least one element, but has shape {tuple(shape)}")
    elif role == "residual":
        if shape != whole:
            raise NormError(f"residual must have x's shape {tuple(whole)}, but has {tuple(shape)}")
    elif role == "scale":
        if shape.numel() != 1 or len(shape) > len(whole):
            raise NormError(
                f"scale must hold one value and have at most x's rank, but has shape {tuple(shape)}"
            )
    elif not (
        0 < len(shape) <= len(whole)
        and shape[-1] == whole[-1]
        and all(size == 1 or size == other for size, other in zip(shape[::-1], whole[::-1]))
    ):
        raise NormError(
            f"{role} must have x's row length and broadcast to x's shape {tuple(whole)}, "
            f"but has {tuple(shape)}"
        )


def kernel_for(options: Options, tensors: Mapping[str, torch.Tensor]) -> str:
    """The description of a kernel that takes `tensors` in order. What it depends on is guarded."""
    length = guard_scalar(tensors["x"].shape[-1])
    types = []
    for role, tensor in tensors.items():
        is_rows = role in ("x", "residual")
        leading = [1 if not is_rows and size == 1 else None for size in tensor.shape[:-1]]
        shape = (1,) * tensor.ndim if role == "scale" else (*leading, length)
        types.append((role, shape, tensor.dtype))
    eps = _F32_EPSILON if options.eps is None else guard_scalar(options.eps)
    constants = (options.centred, eps, guard_scalar(options.weight_offset), *options[3:])
    text: str = _constant_kernel(constants, tuple(types))
    return text


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_kernel(options: tuple[Any, ...], types: tuple[Any, ...]) -> str:
    return _kernel(Options(*options), types)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def results_of(text: str) -> tuple[tuple[int | None, torch.dtype], ...]:
    """The size of each result's last axis, and its type."""
    return tuple((result.shape[-1], DTYPES[result.element]) for result in signature(text).results)


@functools.lru_cache(maxsize=1024)
def _kernel(options: Options, types: tuple[Any, ...]) -> str:
    inputs = [Tensor(shape, ELEMENT_OF[dtype]) for _, shape, dtype in types]
    given = {role: value for value, (role, _, _) in enumerate(types)}
    rows, dtype = inputs[0].shape, types[0][2]
    per_row_f32 = Tensor(per_row(rows), F32)
    body: list[Op] = []

    def append(
        kind: type[ops.NormOp], x: int, roles: tuple[str, ...], results: list[Tensor], **attributes: Any
    ) -> list[int]:
        first = len(inputs) + sum(len(op.results) for op in body)
        body.append(Op(kind, [x, *(given[role] for role in roles if role in given)], results, attributes))
        return list(range(first, first + len(results)))

    total = []
    if "residual" in given:
        sum_dtype = options.residual_dtype or torch.promote_types(dtype, types[given["residual"]][2])
        total = append(ops.FusedAdd, 0, ("residual",), [Tensor(rows, ELEMENT_OF[sum_dtype])])
    y_dtype = options.dtype or (torch.float32 if options.quant else dtype)
    saved = [per_row_f32] * (1 + options.centred) if options.return_stats else []
    y, *statistics = append(
        ops.LayerNorm if options.centred else ops.RMSNorm,
        total[0] if total else 0,
        ("weight", "bias"),
        [Tensor(rows, ELEMENT_OF[y_dtype]), *saved],
        eps=options.eps,
        weight_offset=options.weight_offset or None,
        round_before_weight=options.round_before_weight and ELEMENT_OF[options.round_before_weight],
    )
    main = [y]
    if options.quant:
        codes = Tensor(rows, ELEMENT_OF[options.quant])
        if "scale" in given:
            main = append(ops.QuantStatic, y, ("scale",), [codes])
        else:
            main = append(ops.Quant, y, ("smooth",), [codes, per_row_f32])
    return describe(inputs, body, [*main, *total, *statistics])
