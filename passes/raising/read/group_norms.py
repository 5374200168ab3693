"""Reads the ATen ops that are a whole GroupNorm or InstanceNorm, as the arithmetic that they stand for."""

from collections.abc import Callable

from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import Kind, Node, Unreadable
from norm_mlir.passes.raising.read.promotion import AtenOp

_Results = list[Node | None]


def _group_norm(
    op: AtenOp, x: Node, groups: int | Node | None, weight: Node | None, bias: Node | None, eps: float | Node
) -> _Results:
    """Returns y, and no statistics, since a kernel stores none."""
    if isinstance(eps, Node):
        raise Unreadable("its epsilon is not a constant")
    size = shapes.count(x.shape[1:])
    if size is None or not isinstance(groups, int) or len(x.shape) < 2:
        raise Unreadable(
            "its channels, its groups or its spatial sizes are dynamic, and only its batch may be"
        )
    if not size or groups < 1 or (x.shape[1] or 0) % groups:
        raise Unreadable("its groups are empty, or do not divide its channels")
    rows = op.graph.reshape(x, (x.shape[0], groups, size // groups), keeps_axes=True)
    y = op.graph.reshape(_standardized(op, rows, [2], eps), x.shape, keeps_axes=True)
    return _by_channel(op, y, weight, bias)


def _standardized(op: AtenOp, x: Node, axes: list[int], eps: float) -> Node:
    centred = op.inner(Kind.SUB, x, op.reduce(Kind.MEAN, x, axes))
    variance = op.reduce(Kind.MEAN, op.inner(Kind.POW, centred, 2), axes)
    return op.inner(Kind.MUL, centred, op.inner(Kind.POW, op.inner(Kind.ADD, variance, eps), -0.5))


def _by_channel(op: AtenOp, y: Node, weight: Node | None, bias: Node | None) -> _Results:
    for kind, parameter in ((Kind.MUL, weight), (Kind.ADD, bias)):
        if parameter is not None:
            shape = (y.shape[1], *[1] * (len(y.shape) - 2))
            y = op.inner(kind, y, op.graph.reshape(parameter, shape, keeps_axes=True))
    return [y, None, None, None]


def _require_own_statistics(mean: Node | None, variance: Node | None, takes_statistics: object) -> None:
    if mean is not None or variance is not None or takes_statistics is not True:
        raise Unreadable("it keeps running statistics")


def _instance_norm(
    op: AtenOp,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node | None,
    variance: Node | None,
    takes_statistics: object,
    _momentum: object,
    eps: float | Node,
    *_: object,
) -> _Results:
    _require_own_statistics(mean, variance, takes_statistics)
    return _group_norm(op, x, x.shape[1] if x.shape[1:] else None, weight, bias, eps)


def _batch_norm(
    op: AtenOp,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node | None,
    variance: Node | None,
    takes_statistics: object,
    _momentum: object,
    eps: float | Node,
    *_: object,
) -> _Results:
    """Reads a batch norm of one sample, which is how PyTorch computes an InstanceNorm."""
    if x.shape[:1] != (1,) or len(x.shape) < 3:
        raise Unreadable("its statistics span the batch")
    _require_own_statistics(mean, variance, takes_statistics)
    if isinstance(eps, Node):
        raise Unreadable("its epsilon is not a constant")
    if shapes.count(x.shape[2:]) is None:
        raise Unreadable("its spatial sizes are dynamic, and only its batch may be")
    return _by_channel(op, _standardized(op, x, list(range(2, len(x.shape))), eps), weight, bias)


def _repeat(op: AtenOp, x: Node, _counts: object) -> Node:
    if len(x.shape) != 1 or len(op.shape) != 1:
        raise Unreadable
    return op.graph.pick(Kind.TILE, x, (), op.shape)


READERS: dict[str, Callable[..., Node | _Results]] = {
    "group_norm": lambda op, x, groups, weight, bias, eps, _: _group_norm(op, x, groups, weight, bias, eps),
    "native_group_norm": lambda op, x, weight, bias, *rest: _group_norm(
        op, x, rest[3], weight, bias, rest[4]
    ),
    "instance_norm": _instance_norm,
    "batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm": _batch_norm,
    "_native_batch_norm_legit.no_stats": (
        lambda op, x, weight, bias, *rest: _batch_norm(op, x, weight, bias, None, None, *rest)
    ),
    "repeat": _repeat,
}
