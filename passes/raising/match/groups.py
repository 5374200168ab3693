"""Matches GroupNorm and InstanceNorm: a centred core on an image, with a weight for each channel."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from norm_mlir.dialect.group_view import GroupView, view_groups
from norm_mlir.dialect.types import F32, Shape, Tensor, with_rank
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import REACH, RESHAPES, STORABLE, Kind, Node
from norm_mlir.passes.raising.match.affine import match_affine
from norm_mlir.passes.raising.match.columns import along_channels, unexpanded
from norm_mlir.passes.raising.match.normalization import Core
from norm_mlir.passes.raising.match.statistics import is_close
from norm_mlir.passes.raising.match.tracing import Miss, as_operand, conversions, copies, label
from norm_mlir.passes.raising.read.promotion import STRIDED
from norm_mlir.passes.raising.sites import Operand

_WHOLE_OPS = ("group_norm", "instance_norm", "batch_norm")
_CHANNELS_LAST = (
    "its input is channels-last or otherwise strided, and a GroupNorm kernel needs the positions of each "
    "channel adjacent in memory"
)


@dataclass(frozen=True)
class Image:
    """A copy of a norm's input whose axes are the batch, the channels and any number of spatial ones."""

    node: Node
    channels: int
    """The channels of one group."""
    positions: int
    view: GroupView

    @property
    def rows(self) -> Shape:
        """The shape that `norm.groupnorm` takes."""
        return (self.node.shape[0], *self.view.rows)

    def parameter(self, node: Node, shape: Shape) -> Operand | None:
        """Returns `node` as a weight or a bias, if it gives each channel of a tensor of `shape` one value."""
        node = unexpanded(node)
        sizes, tile = with_rank(node.shape, len(shape)), copies(node)[-1]
        if tile.kind is Kind.TILE and tile.operands[0].shape == self.node.shape[1:2]:
            # InstanceNorm makes one sample of the batch, and repeats the weight to match.
            if (shape[0], shapes.count(shape[2:])) != (1, self.positions):
                return None
            if sizes != (*shape[:2], *[1] * len(shape[2:])):
                return None
            node, shape = tile.operands[0], self.node.shape
            sizes = (1, shape[1], *[1] * len(shape[2:]))
        placed = along_channels(sizes, shape, self.rows) if len(sizes) == len(shape) else None
        if placed is None or placed[-2] != 1 or placed[-1] not in (1, self.view.channels[-1]):
            return None
        return as_operand(node, placed[1:] if placed[0] == 1 else placed)


@dataclass(frozen=True)
class GroupMatch:
    core: Core
    image: Image
    after: tuple[Node, ...]
    """The nodes from the core's product to the result."""
    weight: Operand | None = None
    bias: Operand | None = None

    @property
    def last(self) -> Node:
        return self.after[-1]

    @property
    def nodes(self) -> set[Node]:
        return {*self.core.inner, *self.after}

    @property
    def operands(self) -> tuple[Operand, ...]:
        if (x := as_operand(self.image.node, self.image.rows)) is None:
            raise Miss(self.core.product, "its input is not a tensor of f32, f16 or bf16")
        if self.bias is None:
            return (x, self.weight) if self.weight else (x,)
        # The op takes a bias only after a weight of its own type.
        weight = self.weight or Operand(1.0, self.bias.type)
        common = weight.type if weight.type == self.bias.type else Tensor(weight.type.shape, F32)
        return x, replace(weight, type=common), replace(self.bias, type=common)

    @property
    def rounding(self) -> str | None:
        return next((node.element for node in self.after if node.rounds), None)

    @property
    def is_complete(self) -> bool:
        """Whether the op can end here."""
        fits = self.last.element == (self.rounding or "f32") and shapes.regroups(
            self.last.shape, self.image.rows
        )
        return fits and self.last.value is not None


def match_groups(core: Core, only_whole_ops: bool) -> GroupMatch | None:
    """Returns the GroupNorm that `core` starts, or None if it is better taken as a LayerNorm.

    With `only_whole_ops`, one that is written out as arithmetic is always a LayerNorm, which has a gradient.
    """
    name = label(core.product.op)
    is_whole = name.startswith("torch.") and any(each in name for each in _WHOLE_OPS)
    if not core.mean or core.weight or not is_close(core.scale, 1) or "layer_norm" in name:
        return None
    if only_whole_ops and not is_whole:
        return None
    found = [
        match for image in images_of(core) if (match := extended(GroupMatch(core, image, (core.product,))))
    ]
    best = max(found, key=_merit, default=None)
    if best is None or not (is_whole or _has_channels(best)):
        return None
    return best


def require_adjacent_positions(core: Core) -> None:
    for node in (core.rstd.reduction, *conversions(core.x)):
        if node.operands and STRIDED in node.op.attributes:
            raise Miss(core.product, _CHANNELS_LAST)


def images_of(core: Core) -> Iterator[Image]:
    """Yields each shape of x in which the core's rows are groups of whole channels, the earliest first."""
    length = core.rstd.length or 0
    for node in reversed(copies(core.x)):
        count, positions = shapes.count(node.shape[1:]), shapes.count(node.shape[2:])
        if length > 1 and node.shape[1:] and count and positions and not length % positions + count % length:
            view = view_groups(count // length, length // positions, positions)
            yield Image(node, length // positions, positions, view)


def _merit(match: GroupMatch) -> tuple[int, bool]:
    """Prefers the image that explains the parameters, and then the one that the result is viewed as."""
    last = match.last
    while len(last.users) == 1 and last.users[0].kind in (Kind.CAST, *RESHAPES):
        last = last.users[0]
    return bool(match.weight) + bool(match.bias), last.shape == match.image.node.shape


def _has_channels(match: GroupMatch) -> bool:
    """Returns whether arithmetic treats its rows as channels of an image, and not as columns."""
    core, image = match.core, match.image
    if image.positions == 1 or (len(core.rstd.reduction.axes) == 1 and image.channels == 1):
        return False
    with suppress(Miss):
        return not any(affine.weight for affine in match_affine(core))
    return True


def extended(match: GroupMatch) -> GroupMatch | None:
    """Follows the result through views, casts, a weight and a bias. A trailing view stays where it is."""
    best, gained = None, True
    while len(match.after) < REACH:
        if match.is_complete and gained:
            best, gained = match, False
        if (
            match.last.readers
            or len(match.last.users) != 1
            or not (step := _step(match, match.last.users[0]))
        ):
            break
        gained |= (step.weight, step.bias, step.rounding) != (match.weight, match.bias, match.rounding)
        match = step
    return best


def _step(match: GroupMatch, node: Node) -> GroupMatch | None:
    longer = replace(match, after=(*match.after, node))
    if node.element not in STORABLE or (node.rounds and match.rounding not in (None, node.element)):
        return None
    if node.kind in (Kind.CAST, *RESHAPES):
        return longer
    if (
        node.kind not in (Kind.MUL, Kind.ADD)
        or match.rounding
        or match.bias
        or node.shape != match.last.shape
    ):
        return None
    if (other := node.other(match.last)) is match.last or not (
        found := match.image.parameter(other, node.shape)
    ):
        return None
    if node.kind is Kind.ADD:
        fits = not match.weight or match.weight.type.shape == found.type.shape
        return replace(longer, bias=found) if fits else None
    return None if match.weight else replace(longer, weight=found)
