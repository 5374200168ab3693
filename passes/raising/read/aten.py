"""Translates each ATen op into graph nodes. A reader takes a node builder and then the op's arguments."""

import math
from collections.abc import Callable, Sequence

from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.explain.refusals import IMPURE_OPS, REFUSED_OPS
from norm_mlir.passes.raising.graph import NARROW, SCALAR, TRUTH, WIDE, Kind, Node, Unreadable
from norm_mlir.passes.raising.read import group_norms, rearranging
from norm_mlir.passes.raising.read.promotion import AtenOp

_F32_EPSILON = 2.0**-23

_Reader = Callable[..., Node | Sequence[Node | None]]


def _number(argument: object) -> float:
    if not isinstance(argument, int | float):
        raise Unreadable
    return argument


def _elementwise(kind: Kind, *constants: float) -> _Reader:
    return lambda op, *operands: op.whole(kind, *operands, *constants)


def _add(op: AtenOp, x: Node, y: Node | float, alpha: float) -> Node:
    return op.last(Kind.ADD, op.promoted(x, Kind.ADD), op.times_alpha(y, alpha))


def _sub(op: AtenOp, x: Node | float, y: Node | float, alpha: float) -> Node:
    return op.last(Kind.SUB, op.promoted(x, Kind.SUB), op.times_alpha(y, alpha))


def _addcmul(op: AtenOp, x: Node, y: Node, z: Node, value: float) -> Node:
    """Reads `addcmul`. `value` stays in f32; the CPU multiplies by it first, and a GPU last."""
    first, second = op.promoted(y), op.promoted(z, Kind.ADD, 1)
    if value == 1:
        product = op.inner(Kind.MUL, first, second)
    elif op.device == "cpu":
        product = op.inner(Kind.MUL, op.inner(Kind.MUL, first, value), second)
    else:
        product = op.inner(Kind.MUL, op.inner(Kind.MUL, first, second), value)
    return op.last(Kind.ADD, op.promoted(x), product)


def _pow(op: AtenOp, x: Node, exponent: Node | float) -> Node:
    """Reads `pow`. PyTorch takes a root for the number 0.5, except that its f16 CPU kernel calls `pow`."""
    if isinstance(exponent, Node) or (op.device, op.element) == ("cpu", "f16"):
        return op.graph.power(op.element, op.promoted(x), op.promoted(exponent))
    if exponent == 3 and x.is_float and op.device:  # It is two products there, and each of them rounds.
        return op.last(Kind.MUL, op.last(Kind.MUL, x, x), x)
    return op.whole(Kind.POW, x, exponent)


def _div(op: AtenOp, x: Node, y: Node | float, rounding: str | None = None) -> Node:
    if rounding is not None:
        return _other(op, x, y)
    return op.quotient(x, y)


def _clamp(op: AtenOp, x: Node, least: Node | float | None, greatest: Node | float | None) -> Node:
    x = x if least is None else op.whole(Kind.MAX, x, least)
    return x if greatest is None else op.whole(Kind.MIN, x, greatest)


def _round(op: AtenOp, x: Node, decimals: int = 0) -> Node:
    return op.whole(Kind.ROUND, x) if decimals == 0 else _other(op, x)


def _other(op: AtenOp, *arguments: object) -> Node:
    tensors = [each for each in arguments if isinstance(each, Node)]
    return op.last(Kind.OTHER, *tensors)


def _over_logistic(op: AtenOp, numerator: Node | float, x: Node) -> Node:
    exponential = op.inner(Kind.EXP, op.inner(Kind.MUL, x, -1))
    return op.last(Kind.DIV, numerator, op.inner(Kind.ADD, exponential, 1))


def _gelu(op: AtenOp, x: Node, approximation: str) -> Node:
    if approximation == "tanh":
        cube = op.inner(Kind.MUL, op.inner(Kind.MUL, x, x), x)
        cubic = op.inner(Kind.ADD, x, op.inner(Kind.MUL, cube, 0.044715))
        step = op.inner(Kind.TANH, op.inner(Kind.MUL, cubic, math.sqrt(2 / math.pi)))
    else:
        step = op.inner(Kind.ERF, op.inner(Kind.MUL, x, math.sqrt(0.5)))
    return op.last(Kind.MUL, op.inner(Kind.MUL, x, 0.5), op.inner(Kind.ADD, step, 1))


def _cast(op: AtenOp, x: Node, *_: object) -> Node:
    return op.graph.cast(x, op.element)


def _dropout(op: AtenOp, x: Node, probability: float, training: bool) -> Node:
    if training is not False and probability != 0:
        raise Unreadable
    return _cast(op, x)


def _reduction(kind: Kind) -> _Reader:
    def read(op: AtenOp, x: Node, axes: Sequence[int] | None = None, *_: object) -> Node:
        return op.reduce(kind, x, axes)

    return read


def _moments(
    op: AtenOp, x: Node, axes: Sequence[int] | None, correction: float | None, element: str = ""
) -> tuple[Node, Node]:
    mean = op.reduce(Kind.MEAN, x, axes)
    variance = op.reduce(Kind.MEAN, op.inner(Kind.POW, op.inner(Kind.SUB, x, mean), 2), axes, element)
    if correction := 1 if correction is None else _number(correction):
        length = shapes.count(tuple(x.shape[axis] for axis in mean.axes))
        if length is not None and length <= correction:
            raise Unreadable
        share = op.graph.input((), SCALAR) if length is None else (length - correction) / length
        variance = op.graph.apply(Kind.DIV, variance.element, variance, share)
    return variance, mean


def _var_mean(
    op: AtenOp, x: Node, axes: Sequence[int] | None, correction: float | None, _: bool
) -> list[Node]:
    return [*_moments(op, x, axes, correction)]


def _std(op: AtenOp, x: Node, axes: Sequence[int] | None, correction: float | None, _: bool) -> Node:
    """Reads `std`. The CPU takes the root in f64, so it is finite where the variance would overflow f32."""
    variance, _mean = _moments(op, x, axes, correction, "f64" if op.device == "cpu" else "")
    return op.graph.apply(Kind.POW, variance.element, variance, 0.5)


def _vector_norm(
    op: AtenOp, x: Node, order: float | str | None, axes: Sequence[int] | None, *_: object
) -> Node:
    if order == math.inf:
        return op.reduce(Kind.AMAX, op.inner(Kind.ABS, x), axes)
    if not 0 < (power := _number(order)) < math.inf:
        raise Unreadable
    terms = op.inner(Kind.POW, x if power == 2 else op.inner(Kind.ABS, x), power)
    return op.inner(Kind.POW, op.reduce(Kind.SUM, terms, axes), 1 / power)


def _linalg_norm(op: AtenOp, x: Node, order: float | None, axes: Sequence[int] | None, *_: object) -> Node:
    if not isinstance(axes, list) or len(axes) != 1:  # Over two axes it is a matrix norm.
        raise Unreadable
    return _vector_norm(op, x, 2 if order is None else order, axes)


def _row_axes(normalized_shape: object) -> range:
    if not isinstance(normalized_shape, list):
        raise Unreadable("its normalized_shape is not a list of a known length")
    return range(-len(normalized_shape), 0)


def _normalize(
    op: AtenOp, x: Node, variance: Node, eps: float, weight: Node | None, bias: Node | None
) -> tuple[Node, Node]:
    if isinstance(eps, Node):
        raise Unreadable("its epsilon is not a constant")
    rstd = op.inner(Kind.POW, op.inner(Kind.ADD, variance, eps), -0.5)
    y = op.inner(Kind.MUL, x, rstd)
    y = y if weight is None else op.inner(Kind.MUL, y, weight)
    return y if bias is None else op.inner(Kind.ADD, y, bias), rstd


def _layer_norm(
    op: AtenOp, x: Node, normalized_shape: list[int], weight: Node | None, bias: Node | None, eps: float
) -> list[Node]:
    variance, mean = _moments(op, x, _row_axes(normalized_shape), 0)
    y, rstd = _normalize(op, op.inner(Kind.SUB, x, mean), variance, eps, weight, bias)
    return [y, mean, rstd]


def _rms_norm(
    op: AtenOp, x: Node, normalized_shape: list[int], weight: Node | None, eps: float | None
) -> Sequence[Node]:
    square = op.reduce(Kind.MEAN, op.inner(Kind.POW, x, 2), _row_axes(normalized_shape))
    # PyTorch's default is f32's epsilon for 16-bit inputs too.
    return _normalize(op, x, square, _F32_EPSILON if eps is None else eps, weight, None)


def _compare(kind: Kind, swap: bool = False) -> _Reader:
    return lambda op, x, y: op.last(kind, *op.compared(*((y, x) if swap else (x, y))))


def _differs(op: AtenOp, x: Node, y: Node | float) -> Node:
    return op.last(Kind.NOT, op.last(Kind.EQUAL, *op.compared(x, y)))


def _logical(kind: Kind) -> _Reader:
    def read(op: AtenOp, *operands: Node) -> Node:
        if any(each.element != TRUTH for each in operands):
            raise Unreadable
        return op.last(kind, *operands)

    return read


def _bitcast(op: AtenOp, x: Node, _: object) -> Node:
    if {x.element, op.element} != {"f32", "i32"}:
        raise Unreadable
    return op.last(Kind.BITCAST, x)


def _select(op: AtenOp, condition: Node, chosen: Node | float, otherwise: Node | float) -> Node:
    return op.last(Kind.SELECT, condition, op.promoted(chosen), op.promoted(otherwise))


def _index_put(op: AtenOp, x: Node, indices: object, values: Node, accumulate: bool) -> Node:
    """Reads `x[mask] = scalar` as a select."""
    mask = indices[0] if isinstance(indices, list) and len(indices) == 1 else None
    if not isinstance(mask, Node) or (mask.shape, mask.element) != (x.shape, "i1"):
        raise Unreadable
    if (values.number is None and values.shape) or accumulate is not False:
        raise Unreadable
    return _select(op, mask, values if values.number is None else values.number, x)


def _filled(op: AtenOp, number: object) -> Node:
    is_exact = isinstance(number, int) and 0 <= number <= {"i1": 1, "ui8": 255}.get(op.element, 127)
    if op.element not in (*NARROW, *WIDE, "i32", "i64") and not is_exact:
        raise Unreadable
    if op.element.startswith("i") and not isinstance(number, int):
        raise Unreadable
    return op.graph.constant(_number(number), op.element, op.shape)


_ATEN: dict[str, _Reader] = {
    # Those that the math dialect and ATen call by one name, as they do `tanh`.
    **{kind.name.lower(): _elementwise(kind) for kind in Kind if kind == f"math.{kind.name.lower()}"},
    "add.Tensor add.Scalar": _add,
    "sub.Tensor sub.Scalar": _sub,
    "rsub.Scalar": lambda op, x, y, alpha: _sub(op, y, x, alpha),
    "mul.Tensor mul.Scalar": _elementwise(Kind.MUL),
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _div,
    "addcmul": _addcmul,
    "neg": _elementwise(Kind.MUL, -1),
    "pow.Tensor_Scalar pow.Tensor_Tensor": _pow,
    "square": _elementwise(Kind.POW, 2),
    "sqrt": _elementwise(Kind.POW, 0.5),
    "rsqrt": _elementwise(Kind.POW, -0.5),
    "reciprocal": _elementwise(Kind.POW, -1),
    "abs": _elementwise(Kind.ABS),
    "relu": _elementwise(Kind.MAX, 0),
    "sigmoid": lambda op, x: _over_logistic(op, 1, x),
    "silu": lambda op, x: _over_logistic(op, x, x),
    "gelu": _gelu,
    "round round.decimals": _round,
    "maximum max.other clamp_min clamp_min.Tensor": _elementwise(Kind.MAX),
    "minimum min.other clamp_max clamp_max.Tensor": _elementwise(Kind.MIN),
    "clamp clamp.Tensor clip clip.Tensor hardtanh": _clamp,
    "eq.Scalar eq.Tensor": _compare(Kind.EQUAL),
    "lt.Scalar lt.Tensor": _compare(Kind.LESS),
    "gt.Scalar gt.Tensor": _compare(Kind.LESS, swap=True),
    "le.Scalar le.Tensor": _compare(Kind.LESS_OR_EQUAL),
    "ge.Scalar ge.Tensor": _compare(Kind.LESS_OR_EQUAL, swap=True),
    "ne.Scalar ne.Tensor": _differs,
    "isnan": lambda op, x: _differs(op, x, x),
    "logical_not bitwise_not": _logical(Kind.NOT),
    "logical_and": _logical(Kind.AND),
    "logical_or": _logical(Kind.OR),
    "where.self where.ScalarSelf where.ScalarOther": _select,
    "masked_fill.Scalar masked_fill.Tensor": lambda op, x, mask, fill: _select(op, mask, fill, x),
    "index_put index_put.hacked_twin": _index_put,
    "to.dtype to.dtype_layout to.device _to_copy type_as": _cast,
    "clone contiguous alias detach lift_fresh_copy": _cast,
    "dropout": _dropout,
    "view reshape _unsafe_view": lambda op, x, _: op.graph.reshape(x, op.shape),
    "unsqueeze squeeze squeeze.dim squeeze.dims flatten.using_ints unflatten.int": (
        lambda op, x, *_: op.graph.reshape(x, op.shape, keeps_axes=True)
    ),
    "expand expand_as broadcast_to": lambda op, x, *_: op.graph.broadcast(x, op.shape),
    "repeat_interleave.self_int": lambda op, x, count, axis, _: rearranging.repeat(op.graph, x, count, axis),
    "permute": lambda op, x, axes: rearranging.permute(op.graph, x, axes),
    "transpose.int": lambda op, x, *axes: rearranging.swap(op.graph, x, *axes),
    "slice.Tensor": lambda op, x, *bounds: rearranging.slice_(op.graph, x, *bounds),
    "select.int": lambda op, *arguments: rearranging.select(op.graph, *arguments),
    "flip": lambda op, *arguments: rearranging.flip(op.graph, *arguments),
    "roll": lambda op, *arguments: rearranging.roll(op.graph, *arguments),
    "slice_scatter": lambda op, *arguments: rearranging.scatter(op.graph, *arguments),
    "copy": lambda op, _, x, *__: _cast(op, x) if x.shape == op.shape else op.graph.broadcast(x, op.shape),
    "cat stack": lambda op, parts, axis: rearranging.join(op.graph, parts, axis, op.shape, op.element),
    "sum.dim_IntList": _reduction(Kind.SUM),
    "mean.dim": _reduction(Kind.MEAN),
    "amax": _reduction(Kind.AMAX),
    "sum": lambda op, x, _: op.reduce(Kind.SUM, x, None),
    "mean": lambda op, x, _: op.reduce(Kind.MEAN, x, None),
    "max": lambda op, x: op.reduce(Kind.AMAX, x, None),
    "max.dim": lambda op, x, axis, _: [op.reduce(Kind.AMAX, x, axis), None],
    "var.correction var.dim": lambda *arguments: _var_mean(*arguments)[0],
    "std.correction std.dim": _std,
    "var_mean.correction var_mean.dim": _var_mean,
    "linalg_vector_norm norm.ScalarOpt_dim": _vector_norm,
    "linalg_norm": _linalg_norm,
    "layer_norm": lambda op, x, shape, weight, bias, eps, _: _layer_norm(op, x, shape, weight, bias, eps)[0],
    "native_layer_norm": _layer_norm,
    "rms_norm": lambda op, x, shape, weight, eps: _rms_norm(op, x, shape, weight, eps)[0],
    "_fused_rms_norm": _rms_norm,
    **group_norms.READERS,
    "scalar_tensor": lambda op, number, *_: _filled(op, number),
    "full full_like": lambda op, _, number, *__: _filled(op, number),
    "ones ones_like": lambda op, *_: _filled(op, 1),
    "zeros zeros_like": lambda op, *_: _filled(op, 0),
    "trunc sign nan_to_num fmax fmin": _other,
    "pow.Scalar": lambda op, base, x: op.graph.power(op.element, op.promoted(base), op.promoted(x)),
    "isinf": lambda op, x: op.last(Kind.EQUAL, op.graph.apply(Kind.ABS, x.element, x), math.inf),
    "amin": _reduction(Kind.AMIN),
    "min": lambda op, x: op.reduce(Kind.AMIN, x, None),
    "min.dim": lambda op, x, axis, _: [op.reduce(Kind.AMIN, x, axis), None],
    "aminmax": lambda op, x, axis, _: [op.reduce(kind, x, axis) for kind in (Kind.AMIN, Kind.AMAX)],
    "view.dtype": _bitcast,
    "bitwise_left_shift.Tensor_Scalar __lshift__.Scalar": _elementwise(Kind.SHIFT_LEFT),
    "bitwise_right_shift.Tensor_Scalar __rshift__.Scalar": _elementwise(Kind.SHIFT_RIGHT),
    "bitwise_and.Scalar bitwise_and.Tensor __and__.Scalar __and__.Tensor": _elementwise(Kind.AND),
    "bitwise_or.Scalar bitwise_or.Tensor __or__.Scalar __or__.Tensor": _elementwise(Kind.OR),
}
READERS: dict[str, _Reader] = {
    **{f"torch.aten.{name}": reader for names, reader in _ATEN.items() for name in names.split()},
    "torch.prims.convert_element_type": _cast,
    "torch.prims.rev": _ATEN["flip"],
    "torch.prims.squeeze": lambda op, x, _: op.graph.reshape(x, op.shape, keeps_axes=True),
    "torch.prim.NumToTensor.Scalar": _filled,
}

SPLITS = tuple(f"torch.aten.{name}" for name in ("split.Tensor", "split_with_sizes", "chunk", "unbind.int"))
"""The ops that give a list of slices. The last operand of each is the axis."""
COMPLEX_OPS = tuple(f"torch.aten.{name}" for name in ("view_as_complex", "mul.Tensor", "view_as_real"))
"""The ops of a rope that is written as a complex product."""

ROPE_OPS = {name.removeprefix("torch.") for name in (*SPLITS, *COMPLEX_OPS[::2], "torch.prims.rev")} | {
    f"aten.{name}" for name in ("select.int", "flip", "roll", "slice_scatter", "copy")
}
"""The ops that are read only to find a rope."""

TORCH_OPS = {
    *REFUSED_OPS,
    *ROPE_OPS,
    *(name.removeprefix("torch.") for name in READERS if ".prim." not in name),
} - IMPURE_OPS
