"""Relates the shapes of the model's tensors to a kernel's shape, across views and transposes."""

from collections.abc import Container
from dataclasses import dataclass, field, replace

from norm_mlir.dialect.types import I1, Shape, Tensor, run_of, with_rank
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import HELD, REACH, Kind, Node, holds
from norm_mlir.passes.raising.match.columns import along_channels, along_rows
from norm_mlir.passes.raising.match.tracing import as_operand
from norm_mlir.passes.raising.sites import Operand, Order


def is_copy(node: Node) -> bool:
    """Returns whether `node` is a view, transpose or lossless cast of another of the model's tensors."""
    if node.kind not in (Kind.VIEW, Kind.TRANSPOSE, Kind.CAST):
        return False
    source = node.operands[0]
    return source.value is not None and node.element in HELD and holds(node.element, source.element)


@dataclass(frozen=True)
class Frame:
    """The layout of a model tensor that is a reshape or a transpose of the kernel's shape, `rows`."""

    rows: Shape
    shape: Shape
    order: Order = ()
    has_channels: bool = field(default=False, compare=False)
    """Whether the rows are a GroupNorm's, beside which a kernel also reads a value for each channel."""

    @property
    def is_valid(self) -> bool:
        if self.order:
            return self.shape == shapes.permuted(self.rows, self.order)
        return shapes.regroups(self.shape, self.rows)

    def of(self, node: Node) -> "Frame | None":
        """Returns the frame of `node` if its shape differs from this one by leading ones at most."""
        frame = replace(self, shape=node.shape)
        return frame if shapes.trimmed(node.shape) == shapes.trimmed(self.shape) and frame.is_valid else None

    def across(self, copy: Node, forwards: bool) -> "Frame | None":
        """Carries this frame from the operand of `copy` to its result, or back if not `forwards`."""
        order = self.order
        if copy.kind is Kind.TRANSPOSE:
            if not order and self.shape != self.rows:
                return None
            axes = copy.picks if forwards else shapes.inverse(copy.picks)
            order = tuple(order[axis] if order else axis for axis in axes)
        elif order and copy.shape != copy.operands[0].shape:
            return None
        shape = copy.shape if forwards else copy.operands[0].shape
        frame = replace(self, shape=shape, order=() if list(order) == sorted(order) else order)
        return frame if frame.is_valid else None

    def trace(self, node: Node, stops: Container[Node]) -> tuple[Node, "Frame"]:
        """Follows `node`, which has this frame, back through copies, and returns the source and its frame."""
        frame = self
        for _ in range(REACH):
            if node in stops or not is_copy(node) or not (before := frame.across(node, forwards=False)):
                break
            node, frame = node.operands[0], before
        return node, frame

    def place(self, node: Node) -> Shape | None:
        """Returns the shape that broadcasts to the kernel's rows as `node` does to this shape."""
        sizes = with_rank(node.shape, len(self.shape))
        if self.of(node):
            return self.rows
        if self.order:
            return shapes.permuted(sizes, shapes.inverse(self.order))
        if self.has_channels and len(sizes) == len(self.shape):
            return along_channels(sizes, self.shape, self.rows)
        if shapes.trimmed(self.shape) == shapes.trimmed(self.rows):
            return node.shape[-len(self.rows) :]
        return (1,) if shapes.count(sizes) == 1 else along_rows(sizes, self.shape, self.rows)

    def read(self, node: Node) -> Operand | None:
        """Returns `node` as an input of the kernel, or None if the kernel cannot read it."""
        shape = self.place(node)
        found = None if shape is None else as_operand(node, shapes.permuted(shape, self.order), HELD)
        if shape is None or found is None or (run_of(shape, self.rows) and found.type.element is I1):
            return None
        return Operand(found.source, Tensor(shape, found.type.element), self.order)

    def read_whole(self, node: Node) -> Operand | None:
        """Returns `node`, whose rows have a length of their own, as an input of the kernel."""
        if self.shape[-1:] != self.rows[-1:]:
            return None
        rows, shape = ((*each[:-1], node.shape[-1]) for each in (self.rows, self.shape))
        return Frame(rows, shape, self.order).read(node)
