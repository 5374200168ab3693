"""Reads torch-dialect ops, raw or lowered to torch-mlir's backend contract, into the vocabulary."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import name_of, producer
from norm_mlir.dialect.types import Shape
from norm_mlir.passes.raising import rearranging, shapes
from norm_mlir.passes.raising.graph import NARROW, WIDE, Graph, Kind, Node, Unreadable, holds

_F32_EPSILON = 2.0**-23


def torch_tensor(type_: ir.Type) -> tuple[Shape, str] | None:
    """The shape and element type of a ranked `!torch.vtensor`."""
    return _parse(str(type_))


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[Shape, str] | None:
    if not (found := re.fullmatch(r"!torch\.vtensor<\[([\d?,]*)\],(\w+)>", text)):
        return None
    sizes = tuple(None if size == "?" else int(size) for size in found[1].split(",") if size)
    return sizes, found[2].removeprefix("s")


class _Op:
    """The op being read: its first result's type, and builders that follow PyTorch's type promotion."""

    def __init__(self, graph: Graph, shape: Shape, element: str) -> None:
        self.graph, self.shape, self.element = graph, shape, element
        self.opmath = "f32" if element in NARROW else element
        """The type of the steps inside one of PyTorch's kernels."""

    def promoted(self, operand: Node | float) -> Node | float:
        if not isinstance(operand, Node | int | float):
            raise Unreadable
        if isinstance(operand, Node) and not holds(self.element, operand.element):
            return self.graph.cast(operand, self.element) if operand.number is None else operand
        return operand

    def last(self, kind: Kind, *operands: Node | float) -> Node:
        return self.graph.apply(kind, self.element, *operands)

    def inner(self, kind: Kind, *operands: Node | float) -> Node:
        return self.graph.apply(kind, self.opmath, *operands)

    def whole(self, kind: Kind, *operands: Node | float) -> Node:
        return self.last(kind, *map(self.promoted, operands))

    def reduce(self, kind: Kind, x: Node, axes: Sequence[int] | int | None) -> Node:
        listed = [axes] if isinstance(axes, int) else axes or range(len(x.shape))
        if isinstance(listed, Node):
            raise Unreadable
        # A maximum is one of the elements, so storing it in their type rounds nothing.
        element = x.element if kind is Kind.AMAX else self.opmath
        return self.graph.reduce(kind, element, x, [int(_number(axis)) for axis in listed])


_Reader = Callable[..., Node | Sequence[Node | None]]


def _number(argument: object) -> float:
    if not isinstance(argument, int | float):
        raise Unreadable
    return argument


def _elementwise(kind: Kind, *constants: float) -> _Reader:
    return lambda op, *operands: op.whole(kind, *operands, *constants)


def _scaled(op: _Op, operand: Node | float, alpha: Node | float) -> Node | float:
    return op.promoted(operand) if alpha == 1 else op.inner(Kind.MUL, op.promoted(operand), alpha)


def _add(op: _Op, x: Node, y: Node | float, alpha: float) -> Node:
    return op.last(Kind.ADD, op.promoted(x), _scaled(op, y, alpha))


def _sub(op: _Op, x: Node | float, y: Node | float, alpha: float) -> Node:
    return op.last(Kind.SUB, op.promoted(x), _scaled(op, y, alpha))


def _addcmul(op: _Op, x: Node, y: Node, z: Node, alpha: float) -> Node:
    return _add(op, x, op.inner(Kind.MUL, op.promoted(y), op.promoted(z)), alpha)


def _div(op: _Op, x: Node, y: Node | float, rounding: str | None = None) -> Node:
    if rounding is not None:
        raise Unreadable
    return op.whole(Kind.DIV, x, y)


def _clamp(op: _Op, x: Node, least: Node | float | None, greatest: Node | float | None) -> Node:
    x = x if least is None else op.whole(Kind.MAX, x, least)
    return x if greatest is None else op.whole(Kind.MIN, x, greatest)


def _round(op: _Op, x: Node, decimals: int = 0) -> Node:
    if decimals != 0:
        raise Unreadable
    return op.whole(Kind.ROUND, x)


def _over_logistic(op: _Op, numerator: Node | float, x: Node) -> Node:
    exponential = op.inner(Kind.EXP, op.inner(Kind.MUL, x, -1))
    return op.last(Kind.DIV, numerator, op.inner(Kind.ADD, exponential, 1))


def _gelu(op: _Op, x: Node, approximation: str) -> Node:
    if approximation == "tanh":
        cube = op.inner(Kind.MUL, op.inner(Kind.MUL, x, x), x)
        cubic = op.inner(Kind.ADD, x, op.inner(Kind.MUL, cube, 0.044715))
        step = op.inner(Kind.TANH, op.inner(Kind.MUL, cubic, math.sqrt(2 / math.pi)))
    else:
        step = op.inner(Kind.ERF, op.inner(Kind.MUL, x, math.sqrt(0.5)))
    return op.last(Kind.MUL, op.inner(Kind.MUL, x, 0.5), op.inner(Kind.ADD, step, 1))


def _cast(op: _Op, x: Node, *_: object) -> Node:
    return op.graph.cast(x, op.element)


def _dropout(op: _Op, x: Node, probability: float, training: bool) -> Node:
    if training is not False and probability != 0:
        raise Unreadable
    return _cast(op, x)


def _reduction(kind: Kind) -> _Reader:
    def read(op: _Op, x: Node, axes: Sequence[int] | None = None, *_: object) -> Node:
        return op.reduce(kind, x, axes)

    return read


def _moments(op: _Op, x: Node, axes: Sequence[int] | None, correction: float | None) -> tuple[Node, Node]:
    mean = op.reduce(Kind.MEAN, x, axes)
    variance = op.reduce(Kind.MEAN, op.inner(Kind.POW, op.inner(Kind.SUB, x, mean), 2), axes)
    if correction := 1 if correction is None else _number(correction):
        length = shapes.count(tuple(x.shape[axis] for axis in mean.axes))
        if length is None or length <= correction:
            raise Unreadable
        variance = op.inner(Kind.MUL, variance, length / (length - correction))
    return variance, mean


def _spread(power: float, results: int) -> _Reader:
    def read(op: _Op, x: Node, axes: Sequence[int] | None, correction: float | None, _: bool) -> list[Node]:
        variance, mean = _moments(op, x, axes, correction)
        return [op.inner(Kind.POW, variance, power), mean][:results]

    return read


def _vector_norm(op: _Op, x: Node, order: float | str | None, axes: Sequence[int] | None, *_: object) -> Node:
    if order == float("inf"):
        return op.reduce(Kind.AMAX, op.inner(Kind.ABS, x), axes)
    if order != 2:
        raise Unreadable
    return op.inner(Kind.POW, op.reduce(Kind.SUM, op.inner(Kind.POW, x, 2), axes), 0.5)


def _row_axes(normalized_shape: object) -> range:
    if not isinstance(normalized_shape, list):
        raise Unreadable
    return range(-len(normalized_shape), 0)


def _normalize(
    op: _Op, x: Node, variance: Node, eps: float, weight: Node | None, bias: Node | None
) -> tuple[Node, Node]:
    rstd = op.inner(Kind.POW, op.inner(Kind.ADD, variance, eps), -0.5)
    y = op.inner(Kind.MUL, x, rstd)
    y = y if weight is None else op.inner(Kind.MUL, y, weight)
    return y if bias is None else op.inner(Kind.ADD, y, bias), rstd


def _layer_norm(
    op: _Op, x: Node, normalized_shape: list[int], weight: Node | None, bias: Node | None, eps: float
) -> list[Node]:
    variance, mean = _moments(op, x, _row_axes(normalized_shape), 0)
    y, rstd = _normalize(op, op.inner(Kind.SUB, x, mean), variance, eps, weight, bias)
    return [y, mean, rstd]


def _rms_norm(
    op: _Op, x: Node, normalized_shape: list[int], weight: Node | None, eps: float | None
) -> Sequence[Node]:
    square = op.reduce(Kind.MEAN, op.inner(Kind.POW, x, 2), _row_axes(normalized_shape))
    # PyTorch's default is f32's epsilon for 16-bit inputs too.
    return _normalize(op, x, square, _F32_EPSILON if eps is None else eps, weight, None)


def _compare(kind: Kind, swap: bool = False) -> _Reader:
    return lambda op, x, y: op.last(kind, *((y, x) if swap else (x, y)))


def _select(op: _Op, condition: Node, chosen: Node | float, otherwise: Node | float) -> Node:
    return op.last(Kind.SELECT, condition, op.promoted(chosen), op.promoted(otherwise))


def _index_put(op: _Op, x: Node, indices: object, values: Node, accumulate: bool) -> Node:
    """`x[mask] = constant`."""
    mask = indices[0] if isinstance(indices, list) and len(indices) == 1 else None
    if not isinstance(mask, Node) or (mask.shape, mask.element) != (x.shape, "i1"):
        raise Unreadable
    if values.number is None or accumulate is not False:
        raise Unreadable
    return _select(op, mask, values.number, x)


def _filled(op: _Op, number: object) -> Node:
    if op.element not in (*NARROW, *WIDE) and not isinstance(number, int):
        raise Unreadable
    return op.graph.constant(_number(number), op.element, op.shape)


_ATEN: dict[str, _Reader] = {
    "add.Tensor add.Scalar": _add,
    "sub.Tensor sub.Scalar": _sub,
    "rsub.Scalar": lambda op, x, y, alpha: _sub(op, y, x, alpha),
    "mul.Tensor mul.Scalar": _elementwise(Kind.MUL),
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _div,
    "addcmul": _addcmul,
    "neg": _elementwise(Kind.MUL, -1),
    "pow.Tensor_Scalar pow.Tensor_Tensor": _elementwise(Kind.POW),
    "square": _elementwise(Kind.POW, 2),
    "sqrt": _elementwise(Kind.POW, 0.5),
    "rsqrt": _elementwise(Kind.POW, -0.5),
    "reciprocal": _elementwise(Kind.POW, -1),
    "abs": _elementwise(Kind.ABS),
    "exp": _elementwise(Kind.EXP),
    "log": _elementwise(Kind.LOG),
    "tanh": _elementwise(Kind.TANH),
    "erf": _elementwise(Kind.ERF),
    "relu": _elementwise(Kind.MAX, 0),
    "sigmoid": lambda op, x: _over_logistic(op, 1, x),
    "silu": lambda op, x: _over_logistic(op, x, x),
    "gelu": _gelu,
    "round round.decimals": _round,
    "maximum clamp_min clamp_min.Tensor": _elementwise(Kind.MAX),
    "minimum clamp_max clamp_max.Tensor": _elementwise(Kind.MIN),
    "clamp clamp.Tensor hardtanh": _clamp,
    "eq.Scalar eq.Tensor": _compare(Kind.EQUAL),
    "lt.Scalar lt.Tensor": _compare(Kind.LESS),
    "gt.Scalar gt.Tensor": _compare(Kind.LESS, swap=True),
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
    "permute": lambda op, x, axes: rearranging.permute(op.graph, x, axes),
    "transpose.int": lambda op, x, *axes: rearranging.swap(op.graph, x, *axes),
    "slice.Tensor": lambda op, x, *bounds: rearranging.slice_(op.graph, x, *bounds),
    "cat": lambda op, parts, axis: rearranging.join(op.graph, parts, axis, op.shape),
    "stack": lambda op, parts, axis: rearranging.join(op.graph, parts, axis, op.shape),
    "sum.dim_IntList": _reduction(Kind.SUM),
    "mean.dim": _reduction(Kind.MEAN),
    "amax": _reduction(Kind.AMAX),
    "sum": lambda op, x, _: op.reduce(Kind.SUM, x, None),
    "mean": lambda op, x, _: op.reduce(Kind.MEAN, x, None),
    "max": lambda op, x: op.reduce(Kind.AMAX, x, None),
    "max.dim": lambda op, x, axis, _: [op.reduce(Kind.AMAX, x, axis), None],
    "var.correction var.dim": _spread(1, results=1),
    "std.correction std.dim": _spread(0.5, results=1),
    "var_mean.correction var_mean.dim": _spread(1, results=2),
    "linalg_vector_norm norm.ScalarOpt_dim": _vector_norm,
    "layer_norm": lambda op, x, shape, weight, bias, eps, _: _layer_norm(op, x, shape, weight, bias, eps)[0],
    "native_layer_norm": _layer_norm,
    "rms_norm": lambda op, x, shape, weight, eps: _rms_norm(op, x, shape, weight, eps)[0],
    "_fused_rms_norm": _rms_norm,
    "scalar_tensor": lambda op, number, *_: _filled(op, number),
    "full full_like": lambda op, _, number, *__: _filled(op, number),
    "ones ones_like": lambda op, *_: _filled(op, 1),
}
_READERS: dict[str, _Reader] = {
    **{f"torch.aten.{name}": reader for names, reader in _ATEN.items() for name in names.split()},
    "torch.prims.convert_element_type": _cast,
    "torch.prims.squeeze": lambda op, x, _: op.graph.reshape(x, op.shape, keeps_axes=True),
    "torch.prim.NumToTensor.Scalar": _filled,
}

TORCH_OPS = frozenset(name.removeprefix("torch.") for name in _READERS if not name.startswith("torch.prim."))


def read(graph: Graph, op: ir.OpView, name: str) -> bool:
    """Adds the nodes of `op`, if it is a torch op that the vocabulary can express."""
    if name == "torch.operator":  # The importer's spelling of an overload that the dialect does not list.
        name = op.attributes["name"].value
    if name == "torch.vtensor.literal":
        return _read_literal(graph, op)
    if name not in _READERS or not op.results:
        return False
    types = [torch_tensor(result.type) for result in op.results]
    if types[0] is None or None in types:
        return False
    arguments = [_Op(graph, *types[0]), *(_argument(graph, operand) for operand in op.operands)]
    try:
        found = _READERS[name](*arguments)
    except (TypeError, AttributeError):
        if name_of(op) != "torch.operator":  # No verifier has checked such an op's operands.
            raise
        return False
    nodes = [found] if isinstance(found, Node) else found
    if any(node is None and any(True for _ in result.uses) for node, result in zip(nodes, op.results)):
        return False
    for node, result, type_ in zip(nodes, op.results, types):
        if node is not None and type_ is not None:
            graph.define(result, node, *type_)
    return True


def _read_literal(graph: Graph, op: ir.OpView) -> bool:
    elements, type_ = op.attributes["value"], torch_tensor(op.result.type)
    if type_ is None or not isinstance(elements, ir.DenseElementsAttr) or not elements.is_splat:
        return False
    if not isinstance(splat := elements.get_splat_value(), ir.FloatAttr | ir.IntegerAttr):
        return False
    graph.bind(op.result, graph.constant(splat.value, type_[1], type_[0]))
    return True


def _argument(graph: Graph, value: ir.Value) -> Any:
    """A constant as Python has it, and anything else as a node."""
    if node := graph.by_value.get(value):
        return node
    if type_ := torch_tensor(value.type):
        return graph.bind(value, graph.input(*type_))
    if str(value.type).startswith(("!torch.vtensor", "!torch.tensor")):
        raise Unreadable
    name = name_of(op) if (op := producer(value)) else ""
    if op and name.startswith("torch.constant."):
        return op.attributes["value"].value if "value" in op.attributes else None
    if op and name == "torch.prim.ListConstruct":
        return [_argument(graph, item) for item in op.operands]
    return graph.input((), "scalar")
