"""The dataflow graph that the matcher works on. Torch and linalg ops are both read into its few node kinds.

A node computes its result exactly from its operands, which broadcast as in NumPy, and rounds it once to
its own element type. So the model's rounding points are the nodes whose element type has 16 bits.
"""

import enum
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from norm_mlir.dialect import elementwise
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.types import ELEMENTS, FLOATS, Shape
from norm_mlir.passes.raising import shapes

NARROW = ("f16", "bf16")
WIDE = ("f32", "f64")
STORABLE = {element.name: element for element in FLOATS}
"""The element types that norm ops read and write."""
TRUTH = "i1"
HELD = {**STORABLE, TRUTH: ELEMENTS[TRUTH]}
"""The element types that a kernel's neighbouring ops may read and write."""
SCALAR = "scalar"
"""The element type of a number that is known only at run time, such as a dynamic size."""

LONGEST_ROTATION = 512
"""A rotated row must fit the registers of one wave. Every even length up to this does, on every target."""

REACH = 32
"""No search follows more nodes than this, which keeps matching linear in the size of any graph."""


class Kind(enum.StrEnum):
    """The operation of a node. A kind whose value names an arith or math op is read from and built as it."""

    INPUT = enum.auto()
    CONSTANT = enum.auto()
    CAST = enum.auto()
    """A conversion of the element type. A cast to the same type is a copy."""
    VIEW = enum.auto()
    """A reshape that keeps every dynamic size where it is, and so can be rebuilt from the types alone."""
    RESHAPE = enum.auto()
    BROADCAST = enum.auto()
    ADD = "arith.addf"
    SUB = "arith.subf"
    MUL = "arith.mulf"
    DIV = "arith.divf"
    POW = enum.auto()
    MAX = "arith.maximumf"
    MIN = "arith.minimumf"
    ABS = "math.absf"
    ROUND = "math.roundeven"
    """Rounds to the nearest integer, with ties to even."""
    FLOOR = "math.floor"
    CEIL = "math.ceil"
    EXP = "math.exp"
    EXP2 = "math.exp2"
    LOG2 = "math.log2"
    LOG = "math.log"
    TANH = "math.tanh"
    ERF = "math.erf"
    TRANSPOSE = enum.auto()
    """Permutes the leading axes, and leaves the last one in place."""
    SLICE = enum.auto()
    """Picks elements along `axis`."""
    JOIN = enum.auto()
    """Concatenates its operands along `axis`, and picks elements from the whole."""
    TILE = enum.auto()
    """Repeats the whole of a tensor that has one axis."""
    TURN = enum.auto()
    """A rotary embedding of x, cosines and sines, as `norm.turn` computes it."""
    ROTATE = enum.auto()
    """Swaps and negates pairs of columns, as `norm.rotate` does."""
    LESS = enum.auto()
    LESS_OR_EQUAL = enum.auto()
    EQUAL = enum.auto()
    SELECT = enum.auto()
    SUM = enum.auto()
    """Sums over `axes`. Like the other reductions, it keeps them at size 1."""
    MEAN = enum.auto()
    AMAX = enum.auto()
    AMIN = enum.auto()
    BITCAST = enum.auto()
    """Reads the bits of an f32 as an i32, or the other way round."""
    NOT = enum.auto()
    """Negates a truth value."""
    AND = enum.auto()
    OR = enum.auto()
    SHIFT_LEFT = enum.auto()
    SHIFT_RIGHT = enum.auto()
    OTHER = enum.auto()
    """An op that no kernel computes. It is read only so that a near miss can be followed through it."""


ARITHMETIC = tuple(kind for kind in Kind if kind in elementwise.NAMES)
COMPARISONS = (Kind.LESS, Kind.LESS_OR_EQUAL, Kind.EQUAL)
RESHAPES = (Kind.VIEW, Kind.RESHAPE)
_EXACT = (
    *RESHAPES,
    Kind.BROADCAST,
    Kind.MAX,
    Kind.MIN,
    Kind.ABS,
    Kind.ROUND,
    Kind.SELECT,
    Kind.AMAX,
    Kind.AMIN,
    Kind.FLOOR,
    Kind.CEIL,
)
_FOLDS: dict[Kind, Callable[..., float]] = {
    Kind.ADD: operator.add,
    Kind.SUB: operator.sub,
    Kind.MUL: operator.mul,
    Kind.DIV: operator.truediv,
    Kind.POW: operator.pow,
    Kind.CAST: float,
    Kind.VIEW: float,
    Kind.RESHAPE: float,
    Kind.BROADCAST: float,
}


class Unreadable(Exception):
    """Raised when no node kind can express the op being read. The message, if any, gives the reason."""


@dataclass(eq=False, repr=False)
class Node:
    kind: Kind
    operands: tuple["Node", ...]
    shape: Shape
    element: str
    op: ir.OpView
    """The op that this node is the whole or a part of."""
    position: int
    number: float | None = None
    """The value of every element of a constant."""
    axes: tuple[int, ...] = ()
    picks: Sequence[int] = ()
    """The axes of a transpose, the columns of a slice, or the first column of each pair that is rotated."""
    axis: int = -1
    """The axis of a slice or a join, counted from the end."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The attributes of a `TURN`'s op."""
    spelling: Sequence["Node"] = ()
    """The nodes that a `TURN` restates, with their result first."""
    written: float | None = None
    """A constant as the model wrote it, if PyTorch rounds it to 16 bits."""
    is_loose: bool = False
    """Whether it differs from its kind's MLIR op on NaN or infinity, and so cannot be built as that op."""
    holds_for_nan: bool = False
    """Whether a comparison is true if an operand is NaN."""
    measures: "Node | None" = None
    """For a dynamic size, the tensor whose last axis it measures."""
    value: ir.Value | None = None
    """The IR value that the node stands for, or None for an intermediate inside one op."""
    users: list["Node"] = field(default_factory=list)
    readers: list[ir.OpView] = field(default_factory=list)
    """The ops that use the value and are not part of the graph."""

    @property
    def rounds(self) -> bool:
        """Whether the node rounds to 16 bits. Rounding to f32 is noise that any kernel may reorder."""
        if self.kind is Kind.CAST:
            return self.element in NARROW and self.operands[0].element != self.element
        return self.element in NARROW and self.kind not in _EXACT

    @property
    def is_float(self) -> bool:
        return self.element in NARROW or self.element in WIDE

    def other(self, operand: "Node") -> "Node":
        """Returns the operand of a binary node that is not `operand`."""
        first, second = self.operands
        return second if first is operand else first

    def with_constant(self) -> tuple["Node", float] | None:
        """Returns (other operand, constant) if one operand of this commutative binary node is a constant."""
        for variable, constant in (self.operands, self.operands[::-1]):
            if constant.number is not None:
                return variable, constant.number
        return None


def holds(element: str, other: str) -> bool:
    """Returns whether every value of the type `other` is also one of `element`."""
    return element == other or (element in WIDE and other in NARROW) or (element, other) == ("f64", "f32")


def rounded(number: float, element: str) -> float:
    if element not in STORABLE:
        return float(number)
    with np.errstate(over="ignore"):
        return float(np.float64(number).astype(ELEMENTS[element].dtype))


class NodeGraph:
    """The nodes of one block, each after its operands."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.by_value: dict[ir.Value, Node] = {}
        self.op: ir.OpView = None
        """The op being read."""
        self.expressed: set[ir.Operation] = set()
        """The ops that have been read. They are all pure."""
        self.refused: list[tuple[ir.OpView, str]] = []
        """The norms and quantisers that are one op and could not be read, each with the reason."""

    def input(self, shape: Shape, element: str) -> Node:
        return self._append(Kind.INPUT, (), shape, element)

    def constant(self, number: float, element: str = "f64", shape: Shape = ()) -> Node:
        node = self._append(Kind.CONSTANT, (), shape, element)
        node.number = rounded(number, element)
        return node

    def apply(self, kind: Kind, element: str, *operands: Node | float) -> Node:
        """Adds an elementwise node. A select between two compared values becomes a minimum or a maximum."""
        nodes = tuple(each if isinstance(each, Node) else self.constant(each) for each in operands)
        if choice := _extremum(*nodes) if kind is Kind.SELECT else None:
            kind, nodes = choice, nodes[1:]
        result = self._append(kind, nodes, shapes.broadcast(*(node.shape for node in nodes)), element)
        result.is_loose = choice is not None
        return result

    def power(self, element: str, base: Node | float, exponent: Node | float) -> Node:
        """Adds a node for C's `pow`, which unlike a square root has a result for minus infinity."""
        result = self.apply(Kind.POW, element, base, exponent)
        result.is_loose = bool(result.operands) and (result.operands[1].number or 0) % 1 != 0
        return result

    def pick(self, kind: Kind, node: Node, picks: Sequence[int], shape: Shape) -> Node:
        result = self._append(kind, (node,), shape, node.element)
        result.picks = picks
        return result

    def slice(self, node: Node, axis: int, picks: Sequence[int]) -> Node:
        result = self.pick(Kind.SLICE, node, picks, shapes.resized(node.shape, axis, len(picks)))
        result.axis = axis
        return result

    def join(self, parts: Sequence[Node], axis: int, picks: Sequence[int], element: str) -> Node:
        shape = shapes.resized(parts[0].shape, axis, len(picks))
        result = self._append(Kind.JOIN, tuple(parts), shape, element)
        result.axis, result.picks = axis, picks
        return result

    def turn(self, operands: Sequence[Node], element: str, attributes: Mapping[str, Any]) -> Node:
        result = self._append(Kind.TURN, tuple(operands), operands[0].shape, element)
        result.attributes = attributes
        return result

    def as_rows(self, node: Node, axes: int) -> Node:
        """Returns `node` with its last `axes` axes as one."""
        shape = (*node.shape[:-axes], shapes.count(node.shape[-axes:]))
        return node if shape == node.shape else self.reshape(node, shape, keeps_axes=True)

    def cast(self, node: Node, element: str) -> Node:
        return self.apply(Kind.CAST, element, node)

    def reshape(self, node: Node, shape: Shape, keeps_axes: bool = False) -> Node:
        """Adds a reshape. `keeps_axes` promises that dynamic sizes keep their order; ?x? to ?x? may not."""
        plain = shapes.regroups(node.shape, shape) and (keeps_axes or shape.count(None) < 2)
        if plain and node.kind is Kind.VIEW:
            turned = node.operands[0]
            if turned.kind is Kind.ROTATE and turned.value is None and turned.shape == shape:
                # Stacked pairs, flattened again. The model has the rotated rows as a value only now.
                return self.pick(Kind.ROTATE, turned.operands[0], turned.picks, shape)
        return self._append(Kind.VIEW if plain else Kind.RESHAPE, (node,), shape, node.element)

    def broadcast(self, node: Node, shape: Shape) -> Node:
        if shapes.trimmed(node.shape) == shapes.trimmed(shape):
            return self.reshape(node, shape, keeps_axes=True)
        return self._append(Kind.BROADCAST, (node,), shape, node.element)

    def reduce(self, kind: Kind, element: str, node: Node, axes: Iterable[int]) -> Node:
        rank, axes = len(node.shape), list(axes)
        if not axes or not all(-rank <= axis < rank for axis in axes):
            raise Unreadable("it has no axes, or some that its input lacks")
        ordered = tuple(sorted({axis % rank for axis in axes}))
        result = self._append(kind, (node,), shapes.reduced(node.shape, ordered), element)
        result.axes = ordered
        return result

    def bind(self, value: ir.Value, node: Node) -> Node:
        node.value = value
        self.by_value[value] = node
        return node

    def define(self, value: ir.Value, node: Node, shape: Shape, element: str) -> None:
        """Makes `node`, brought to the type that the IR gives it, the result `value` of the current op."""
        if node.element != element or node.value is not None or node.op is not self.op:
            node = self.cast(node, element)
        if node.shape != shape:
            node = self.reshape(node, shape, keeps_axes=True)
        self.bind(value, node)

    def _append(self, kind: Kind, operands: tuple[Node, ...], shape: Shape, element: str) -> Node:
        numbers = [np.float64(node.number) for node in operands if node.number is not None]
        if kind in _FOLDS and len(numbers) == len(operands) and element in (*NARROW, *WIDE):
            with np.errstate(all="ignore"):
                if not math.isnan(number := float(_FOLDS[kind](*numbers))):
                    return self.constant(number, element, shape)
        self.nodes.append(Node(kind, operands, shape, element, self.op, len(self.nodes)))
        return self.nodes[-1]


def _extremum(condition: Node, chosen: Node, otherwise: Node) -> Kind | None:
    """Returns MIN or MAX if a select picks the smaller or the larger value, which is how linalg clamps.

    torch-mlir's clamp is true for a NaN. Any other choice must pass a NaN on, as a clamp does.
    """
    keeps_nan = chosen.number is not None and not math.isnan(chosen.number)
    if condition.kind is not Kind.LESS or not (keeps_nan or condition.holds_for_nan):
        return None
    if condition.operands == (chosen, otherwise):
        return Kind.MIN
    return Kind.MAX if condition.operands == (otherwise, chosen) else None
