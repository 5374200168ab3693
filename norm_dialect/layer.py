"""Builds the IR of one layer: a residual add, a norm, a gate and a quantiser or rope, or their gradients.

The PyTorch functions, the benchmarks and the C library all get their IR from `build_layer`. A `Layer` holds
the options that are constants. The arguments are named by role, and a step is built if its role is present:

    x                           The rows. Every layer has it.
    x_bias, residual            Are added to x, in this order.
    weight, bias                The norm's parameters.
    q_weight, k_weight,         Two weights, and a mask that says which one each row takes.
    is_query
    counted                     Limits RMSNorm's statistics to some columns; see `_normalize_by_part`.
    gate                        `silu(gate)` multiplies the norm's result or its input. See also `Gating`.
    smooth, scale               The quantiser's smoothing factors, or its static scale.
    amax_max                    An upper bound on the quantiser's amax, as one f32.
    global_scale                Multiplies the quantiser's e4m3 scales.
    table, positions            Rope's angles, and the row of them that each token takes.
    cache, slots                A cache that takes y in the place of a new tensor, and each row's slot in it.
    dy, mean, rstd, dtotal      The backward pass: y's gradient, the saved statistics, the sum's gradient.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import arith, ir
from norm_mlir.dialect.building import RowBuilder, build_function, build_op
from norm_mlir.dialect.gating import Gating, build_activation, build_gating
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import E8M0, F32, I1, Element, Tensor, per_row

_ByRole = dict[str, ir.Value]
_NORMS: dict[str | None, type[ops.Normalization]] = {
    "layernorm": ops.LayerNorm,
    "l2norm": ops.L2Norm,
    "groupnorm": ops.GroupNorm,
}


class Quantizer(NamedTuple):
    """The quantiser's options. The first four set its result types, and the rest are the op's attributes."""

    dtype: Element
    mx: bool = False
    scale_dtype: Element | None = None
    scale_layout: str | None = None
    group_size: int | None = None
    scale_rule: str | None = None
    rounding: str | None = None
    qmax: float | None = None
    amax_min: float | None = None
    amax_max: float | None = None
    scale_min: float | None = None
    zero_scale: float | None = None


class Layer(NamedTuple):
    """A layer's options. Those without a note mean what they do in `norm_mlir.torch.rms_norm`."""

    norm: str | None
    """Is "rmsnorm", "layernorm", "l2norm" or "groupnorm", or None for a quantiser alone."""
    eps: float | None = None
    residual_dtype: Element | None = None
    round_sum: bool = True
    weight_offset: float = 0.0
    round_before_weight: Element | None = None
    gate_first: bool = False
    activation: str | None = None
    dtype: Element | None = None
    """The type that y is rounded to. By default it is x's, but a quantiser or rope sees y in f32."""
    quant: Quantizer | None = None
    rope: str | None = None
    """The `style` of a `norm.rope` that follows the norm."""
    floor: float | None = None
    gain: float | None = None
    """These two are attributes of `norm.l2norm`."""
    gating: Gating | None = None
    """Makes the layer a gated activation of x, with no norm."""
    return_sum: bool = True
    return_unquantized: bool | str = False
    return_stats: bool = False
    dx_dtypes: Sequence[Element] = ()
    """A backward pass returns dx in each of these types."""
    sums: Sequence[str] = ()
    """It then returns the gradient of each of these parameters, "weight" and "bias"."""


def build_layer(
    module: ir.Module,
    layer: Layer,
    inputs: Mapping[str, Tensor],
    name: str | None = None,
    order: Sequence[str] = (),
) -> tuple[ir.OpView, list[str]]:
    """Appends a function that takes `inputs` to `module`, and returns it with the role of each result.

    A forward pass returns those of y, scale, unquantized, sum, mean and rstd that it has, in this order
    unless `order` gives another. With a quantiser, y is the codes.
    """
    roles: list[str] = []

    def body(arguments: list[ir.Value]) -> list[ir.Value]:
        build = _backward if "dy" in inputs else _gated if layer.gating else _forward
        results = build(RowBuilder(inputs["x"].shape), layer, dict(zip(inputs, arguments)))
        roles.extend(sorted(results, key=order.index) if order else results)
        return [results[role] for role in roles]

    return build_function(module, name, list(inputs.values()), body), roles


def _forward(rows: RowBuilder, layer: Layer, given: _ByRole) -> _ByRole:
    gate, x_element = given.get("gate"), Tensor.of(given["x"]).element
    y_element = layer.dtype or (F32 if layer.quant or layer.rope else x_element)

    def gated(value: ir.Value) -> ir.Value:
        return value if gate is None else rows.apply("arith.mulf", rows.converted(value), rows.silu(gate))

    y, total = _add(rows, layer, given)
    statistics: _ByRole = {}
    if layer.gate_first:
        y = gated(y)
    if "counted" in given:
        y = _normalize_by_part(rows, layer, given, y)
    elif layer.norm:
        is_last = not layer.activation and (gate is None or layer.gate_first)
        y, statistics = _normalize(rows, layer, given, y, y_element if is_last else F32)
    if layer.activation:
        y = rows.silu(y) if layer.activation == "silu" else build_activation(rows, layer.activation, y)
    if not layer.gate_first:
        y = gated(y)
    if y != given["x"] or layer.dtype:  # A quantiser alone reads x in its own type.
        y = rows.converted(y, y_element)
    if layer.rope:
        y = rows.apply(ops.Rope, y, given["table"], given["positions"], element=x_element, style=layer.rope)
    results = _quantize(rows, layer.quant, given, y) if layer.quant else {"y": y}
    if "cache" in given:
        cache = Tensor.of(given["cache"])
        stored = results["y"] if layer.quant else rows.converted(y, cache.element)
        (results["y"],) = build_op(ops.Store, [stored, given["cache"], given["slots"]], [cache], {})
    if layer.return_unquantized == "smoothed":
        y = rows.apply("arith.mulf", rows.converted(y), rows.converted(given["smooth"]))
    if layer.return_unquantized:
        results["unquantized"] = rows.converted(y, layer.dtype or x_element)
    return results | total | statistics


def _gated(rows: RowBuilder, layer: Layer, given: _ByRole) -> _ByRole:
    assert layer.gating is not None
    if layer.gating.interleaved:
        rows = RowBuilder((*rows.shape[:-1], (rows.shape[-1] or 0) // 2))
    element = layer.dtype or (F32 if layer.quant else Tensor.of(given["x"]).element)
    y = rows.converted(build_gating(rows, layer.gating, given["x"], given.get("gate")), element)
    if layer.quant:
        return _quantize(rows, layer.quant, given, y)
    return {"y": y if layer.gating.interleaved else rows.apply(ops.Rows, y, element=element)}


def _add(rows: RowBuilder, layer: Layer, given: _ByRole) -> tuple[ir.Value, _ByRole]:
    """Returns the norm's input, and the sum if it is a result."""
    x, residual = given["x"], given.get("residual")
    if "x_bias" in given:
        x = rows.apply("arith.addf", rows.converted(x), rows.converted(given["x_bias"]))
    if residual is None:
        return x, {}
    first, second = Tensor.of(given["x"]).element, Tensor.of(residual).element
    stored = layer.residual_dtype or (first if first is second else F32)
    total = rows.apply(ops.FusedAdd, x, residual, element=stored if layer.round_sum else F32)
    return total, {"sum": rows.converted(total, stored)} if layer.return_sum else {}


def _normalize(
    rows: RowBuilder, layer: Layer, given: _ByRole, x: ir.Value, element: Element
) -> tuple[ir.Value, _ByRole]:
    """Returns the normalised rows, and the statistics if they are results."""
    weight, bias = given.get("weight"), given.get("bias")
    if "is_query" in given:
        is_query, weights = rows.spread(given["is_query"]), (given["q_weight"], given["k_weight"])
        weight = rows.apply("arith.select", is_query, *map(rows.converted, weights))
    if bias is not None and (weight is None or weight.type != bias.type):
        # The ops take a bias only beside a weight of its own type.
        weight, bias = rows.ones() if weight is None else rows.converted(weight), rows.converted(bias)
    op = _NORMS.get(layer.norm, ops.RMSNorm)
    saved = op.result_roles[1:] if layer.return_stats else ()
    types = [Tensor(rows.shape, element), *[Tensor(per_row(rows.shape), F32)] * len(saved)]
    attributes = {"eps": layer.eps, "floor": layer.floor, "gain": layer.gain, **_weight_attributes(layer)}
    y, *statistics = build_op(op, [x, weight, bias], types, attributes)
    return y, dict(zip(saved, statistics))


def _weight_attributes(layer: Layer) -> dict[str, object]:
    return {"weight_offset": layer.weight_offset or None, "round_before_weight": layer.round_before_weight}


def _normalize_by_part(rows: RowBuilder, layer: Layer, given: _ByRole, x: ir.Value) -> ir.Value:
    """Builds an RMSNorm whose statistics come from some of the columns.

    `counted` is 0 for the other columns. For these it is sqrt(row length / their number), so that the mean
    square over the whole row equals theirs.
    """
    x, counted = rows.converted(x), rows.converted(given["counted"])
    # A product with 0 would let an infinity in the other columns spoil the row.
    is_counted = rows.apply("arith.cmpf", counted, rows.ones(), element=I1, predicate=arith.CmpFPredicate.OGE)
    part = rows.apply("arith.select", is_counted, rows.apply("arith.mulf", x, counted), counted)
    types = [Tensor(rows.shape, F32), Tensor(per_row(rows.shape), F32)]
    _, rstd = build_op(ops.RMSNorm, [part], types, {"eps": layer.eps})
    y = rows.apply("arith.mulf", x, rows.spread(rstd))
    if layer.round_before_weight:
        y = rows.converted(rows.converted(y, layer.round_before_weight))
    return rows.apply("arith.mulf", y, rows.converted(given["weight"])) if "weight" in given else y


def _quantize(rows: RowBuilder, quant: Quantizer, given: _ByRole, y: ir.Value) -> _ByRole:
    codes = Tensor(rows.shape, quant.dtype)
    attributes = {name: value for name, value in quant._asdict().items() if name in ops.Quant.known}
    if "scale" in given:
        return {"y": build_op(ops.QuantStatic, [y, given["scale"]], [codes], attributes)[0]}
    *leading, length = rows.shape
    groups = (length and ceil_div(length, quant.group_size)) if quant.group_size else 1
    scales = Tensor((*leading, groups), E8M0 if quant.mx else quant.scale_dtype or F32, quant.scale_layout)
    op = (
        ops.QuantBounded if "amax_max" in given else ops.QuantGlobal if "global_scale" in given else ops.Quant
    )
    results = build_op(op, [y, *map(given.get, list(op.roles)[1:])], [codes, scales], attributes)
    return dict(zip(("y", "scale"), results))


def _backward(rows: RowBuilder, layer: Layer, given: _ByRole) -> _ByRole:
    """Builds the gradients. A residual is added to x in f32 first, and dtotal is added to dx last."""
    x, weight = given["x"], given.get("weight")
    if "residual" in given:
        x = rows.apply(ops.FusedAdd, x, given["residual"])
    stored = layer.dx_dtypes[0] if len(layer.dx_dtypes) == 1 else F32
    is_added = bool(layer.dx_dtypes) and "dtotal" in given
    summed = [] if weight is None or not layer.sums else [Tensor.of(weight)] * (1 + ("bias" in layer.sums))
    dx, *totals = build_op(
        ops.LayerNormBackward if layer.norm == "layernorm" else ops.RMSNormBackward,
        [given["dy"], x, given.get("mean"), given["rstd"], weight],
        [Tensor(rows.shape, F32 if is_added else stored), *summed],
        _weight_attributes(layer),
    )
    if is_added:
        dx = rows.apply(ops.FusedAdd, dx, given["dtotal"], element=stored)
    sums = {f"d{role}": total for role, total in zip(("weight", "bias"), totals) if role in layer.sums}
    return {f"dx_{element}": rows.converted(dx, element) for element in layer.dx_dtypes} | sums
