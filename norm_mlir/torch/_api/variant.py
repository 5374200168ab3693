"""The kernel that one set of options to `rms_norm`, `layer_norm` or `quantize` stands for."""

import functools
from typing import Any, NamedTuple

import torch

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import arith
from norm_mlir.dialect.types import E8M0, F32, I1, Element, Tensor, per_row
from norm_mlir.torch._api.builder import Builder, Input
from norm_mlir.torch._execution.arrays import DTYPES, ELEMENT_OF


class Options(NamedTuple):
    norm: str | None
    eps: float | None = None
    residual_dtype: torch.dtype | None = None
    round_sum: bool = True
    weight_offset: float = 0.0
    round_before_weight: torch.dtype | None = None
    gate_first: bool = False
    activation: str | None = None
    dtype: torch.dtype | None = None
    return_unquantized: bool | str = False
    return_stats: bool = False
    quant: Any = None
    """As the caller gave it; once checked, its settings as pairs."""


@functools.lru_cache(maxsize=1024)
def variant(options: Options, inputs: tuple[Input, ...]) -> str:
    kernel = Builder(inputs)
    gate, x_element = kernel.given.get("gate"), kernel.types[0].element
    y_element = ELEMENT_OF[options.dtype] if options.dtype else F32 if options.quant else x_element

    def gated(value: int) -> int:
        return (
            value if gate is None else kernel.apply("arith.mulf", kernel.converted(value), kernel.silu(gate))
        )

    y, total = _add(kernel, options)
    statistics: list[int] = []
    if options.gate_first:
        y = gated(y)
    if "counted" in kernel.given:
        y = _normalize_by_part(kernel, options, y)
    elif options.norm:
        is_last = not options.activation and (gate is None or options.gate_first)
        y, *statistics = _normalize(kernel, options, y, y_element if is_last else F32)
    if options.activation:
        y = kernel.silu(y)
    if not options.gate_first:
        y = gated(y)
    if y != 0 or options.dtype:
        y = kernel.converted(y, y_element)
    results = _quantize(kernel, y, dict(options.quant)) if options.quant else [y]
    if options.return_unquantized == "smoothed":
        y = kernel.apply("arith.mulf", kernel.converted(y), kernel.converted(kernel.given["smooth"]))
    if options.return_unquantized:
        results.append(kernel.converted(y, y_element if options.dtype else x_element))
    return kernel.text([*results, *total, *statistics])


def _add(kernel: Builder, options: Options) -> tuple[int, list[int]]:
    """What the norm sees, and the sum to return if there is one."""
    x, given = 0, kernel.given
    if "x_bias" in given:
        x = kernel.apply("arith.addf", kernel.converted(x), kernel.converted(given["x_bias"]))
    if (residual := given.get("residual")) is None:
        return x, []
    promoted = torch.promote_types(*(DTYPES[kernel.types[value].element] for value in (0, residual)))
    stored = ELEMENT_OF[options.residual_dtype or promoted]
    total = kernel.apply(ops.FusedAdd, x, residual, element=stored if options.round_sum else F32)
    return total, [kernel.converted(total, stored)]


def _normalize(kernel: Builder, options: Options, x: int, element: Element) -> list[int]:
    weight, bias = kernel.given.get("weight"), kernel.given.get("bias")
    if bias is not None and (weight is None or kernel.types[weight] != kernel.types[bias]):
        # The ops take a bias only beside a weight of its own type.
        weight, bias = kernel.ones() if weight is None else kernel.converted(weight), kernel.converted(bias)
    centred = options.norm == "layernorm"
    saved = [Tensor(per_row(kernel.rows), F32)] * (1 + centred) if options.return_stats else []
    return kernel.append(
        ops.LayerNorm if centred else ops.RMSNorm,
        [x, weight, bias],
        [Tensor(kernel.rows, element), *saved],
        eps=options.eps,
        weight_offset=options.weight_offset or None,
        round_before_weight=options.round_before_weight and ELEMENT_OF[options.round_before_weight],
    )


def _normalize_by_part(kernel: Builder, options: Options, x: int) -> int:
    """RMSNorm by the statistics of some columns. `counted` is sqrt(all / those) for them, and else 0."""
    x, counted = kernel.converted(x), kernel.converted(kernel.given["counted"])
    # A product with 0 would let an infinity in the other columns spoil the row.
    is_counted = kernel.apply(
        "arith.cmpf", counted, kernel.ones(), element=I1, predicate=arith.CmpFPredicate.OGE
    )
    part = kernel.apply("arith.select", is_counted, kernel.apply("arith.mulf", x, counted), counted)
    results = [Tensor(kernel.rows, F32), Tensor(per_row(kernel.rows), F32)]
    _, rstd = kernel.append(ops.RMSNorm, [part], results, eps=options.eps)
    y = kernel.apply("arith.mulf", x, kernel.spread(rstd))
    if options.round_before_weight:
        y = kernel.converted(kernel.converted(y, ELEMENT_OF[options.round_before_weight]))
    weight = kernel.given.get("weight")
    return y if weight is None else kernel.apply("arith.mulf", y, kernel.converted(weight))


def _quantize(kernel: Builder, y: int, settings: dict[str, Any]) -> list[int]:
    """The settings that no type holds are the op's attributes, under the same names."""
    codes = Tensor(kernel.rows, ELEMENT_OF[settings.pop("dtype")])
    if "scale" in kernel.given:
        return kernel.append(ops.QuantStatic, [y, kernel.given["scale"]], [codes], **settings)
    *leading, length = kernel.rows
    groups = length // settings["group_size"] if "group_size" in settings else 1
    scales = Tensor(
        (*leading, groups), E8M0 if settings.pop("mx", 0) else F32, settings.pop("scale_layout", None)
    )
    return kernel.append(ops.Quant, [y, kernel.given.get("smooth")], [codes, scales], **settings)
