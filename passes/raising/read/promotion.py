"""PyTorch's type promotion, including the places at which each device's kernels round a scalar.

A scalar is a Python number or a tensor with no axes. It does not widen an op's 16-bit result, and a kernel
either rounds it to 16 bits first or keeps it in f32:

- The CPU's kernels keep only the second operand of a product or a quotient.
- A GPU's kernels keep `alpha`, and a scalar on the host in a sum, a difference or a product. They replace
  a division by such a scalar with a product with its reciprocal, in f32 too.

IR that does not name its device is read as it is written: numbers are kept, and tensors are rounded.
"""

import math
from collections.abc import Sequence

from norm_mlir.dialect.types import Shape
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import (
    NARROW,
    SCALAR,
    STORABLE,
    Kind,
    Node,
    NodeGraph,
    Unreadable,
    holds,
    rounded,
)

DEVICE = "norm.device"
"""The attribute of a torch op that names the type of its device, `cpu` or `cuda`."""
HOST_OPERAND = "norm.host_operand"
"""The attribute that gives the position of a tensor that is on the host while its op is not."""
STRIDED = "norm.strided"
"""The attribute of a norm or a mean whose input's last axis is strided, or of a norm's copy of that."""
SATURATES = "norm.saturates"
"""The attribute of a cast to fp8 that gives the largest code, and not NaN, for a value beyond it."""

_SUMS_AND_PRODUCTS = (Kind.ADD, Kind.SUB, Kind.MUL)


class AtenOp:
    """Adds the nodes of one ATen op with a result of `shape` and `element`, promoting as PyTorch does."""

    def __init__(
        self, graph: NodeGraph, shape: Shape, element: str, device: str | None, on_host: Node | None
    ) -> None:
        self.graph, self.shape, self.element = graph, shape, element
        self.device, self._on_host = device, on_host
        self.opmath = "f32" if element in NARROW else element
        """The type of the steps inside one of PyTorch's kernels."""

    def promoted(self, operand: Node | float, kind: Kind | None = None, position: int = 0) -> Node | float:
        """Returns `operand` as PyTorch's kernel sees it, at this position of an op of this kind."""
        if not isinstance(operand, Node | int | float):
            raise Unreadable
        element = self.opmath if self._keeps(operand, kind, position) else self.element
        number, shape = (operand.number, operand.shape) if isinstance(operand, Node) else (operand, ())
        if isinstance(operand, Node) and holds(element, operand.element):
            return operand
        if number is None:
            assert isinstance(operand, Node)
            return self.graph.cast(operand, element)
        if element not in NARROW:
            return operand
        constant = self.graph.constant(rounded(number, "f32"), element, shape)
        constant.written = number
        return constant

    def _keeps(self, operand: Node | float, kind: Kind | None, position: int) -> bool:
        """Returns whether PyTorch's kernel takes `operand` in f32 although the op's type has 16 bits."""
        is_factor = kind in (Kind.MUL, Kind.DIV) and position == 1
        if self.device == "cpu":
            return is_factor and (not isinstance(operand, Node) or shapes.count(operand.shape) == 1)
        if self.device == "cuda":
            return (is_factor or kind in _SUMS_AND_PRODUCTS) and self._is_on_host(operand)
        is_number = not isinstance(operand, Node) or operand.number is not None
        return is_number and kind in (*_SUMS_AND_PRODUCTS, Kind.DIV)

    def _is_on_host(self, operand: Node | float) -> bool:
        return not isinstance(operand, Node) or operand.element == SCALAR or operand is self._on_host

    def compared(self, *operands: Node | float) -> list[Node | float]:
        """Returns a comparison's operands in their common type. Every device rounds a scalar to it."""
        tensors = [each for each in operands if isinstance(each, Node)]
        elements = {each.element for each in [each for each in tensors if each.shape] or tensors}
        if len(elements) > 1 or not elements <= set(STORABLE):  # Widening one of them changes no answer.
            return list(operands)
        common = AtenOp(self.graph, self.shape, elements.pop(), self.device, self._on_host)
        return list(map(common.promoted, operands))

    def last(self, kind: Kind, *operands: Node | float) -> Node:
        """Adds the step that gives the op's result."""
        return self.graph.apply(kind, self.element, *operands)

    def inner(self, kind: Kind, *operands: Node | float) -> Node:
        """Adds a step inside the op."""
        return self.graph.apply(kind, self.opmath, *operands)

    def whole(self, kind: Kind, *operands: Node | float) -> Node:
        """Adds an op that has one step."""
        return self.last(kind, *(self.promoted(each, kind, i) for i, each in enumerate(operands)))

    def quotient(self, x: Node, y: Node | float) -> Node:
        is_size = isinstance(y, Node) and y.element == SCALAR  # It joins no kernel, and may make a mean.
        if self.device != "cuda" or not self._is_on_host(y) or is_size:
            return self.whole(Kind.DIV, x, y)
        divisor = self.promoted(y, Kind.DIV, 1)
        number = divisor.number if isinstance(divisor, Node) else divisor
        if number is None:
            return self.last(Kind.MUL, self.promoted(x), self.inner(Kind.DIV, 1, divisor))
        return self.last(
            Kind.MUL, self.promoted(x), 1 / number if number else math.copysign(math.inf, number)
        )

    def times_alpha(self, operand: Node | float, alpha: Node | float) -> Node | float:
        """Returns the second term of `add` or `sub`."""
        term = self.promoted(operand, Kind.ADD, 1)
        return term if alpha == 1 else self.inner(Kind.MUL, term, self.promoted(alpha, Kind.ADD, 1))

    def reduce(self, kind: Kind, x: Node, axes: Sequence[int] | int | None, element: str = "") -> Node:
        listed = [axes] if isinstance(axes, int) else axes or range(len(x.shape))
        if isinstance(listed, Node) or not all(isinstance(axis, int) for axis in listed):
            raise Unreadable("its axes are not constants")
        is_picked = kind in (Kind.AMAX, Kind.AMIN)  # It is one of the elements, so their type holds it.
        return self.graph.reduce(kind, x.element if is_picked else element or self.opmath, x, listed)
