"""Matches the weight and bias after a norm's core, as far as one norm op can round as the model does."""

from dataclasses import dataclass, replace

from norm_mlir.dialect.types import F32, Shape, Tensor, format_shape
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import REACH, STORABLE, Kind, Node
from norm_mlir.passes.raising.match import facts
from norm_mlir.passes.raising.match.columns import columns
from norm_mlir.passes.raising.match.normalization import Core
from norm_mlir.passes.raising.match.statistics import is_close
from norm_mlir.passes.raising.match.tracing import Miss, as_operand, copies
from norm_mlir.passes.raising.sites import Operand


@dataclass(frozen=True)
class Affine:
    """The scaling, weight, bias and rounding applied to the normalised rows up to the last of `nodes`."""

    nodes: tuple[Node, ...]
    scale: float
    rounding: str | None = None
    """The 16-bit type that the latest arithmetic has been rounded to."""
    round_before_weight: str | None = None
    weight: Operand | None = None
    weight_shape: Shape = ()
    """The weight's shape in the model, before any view."""
    weight_offset: float | None = None
    bias: Operand | None = None
    has_gain: bool = False
    """Whether the op is `norm.l2norm`, whose gain takes up any `scale`."""

    @property
    def last(self) -> Node:
        return self.nodes[-1]

    @property
    def is_scaled(self) -> bool:
        """Whether the op can apply the constant factors so far."""
        return 2.0**-60 < self.scale < 2.0**60 if self.has_gain else is_close(self.scale, 1)

    @property
    def is_complete(self) -> bool:
        """Whether a norm op can end here."""
        has_type = self.last.element == (self.rounding or "f32")
        return self.last.value is not None and has_type and self.is_scaled

    def then(self, node: Node) -> "Affine":
        """Returns this match extended by the arithmetic node `node`."""
        return replace(self, nodes=(*self.nodes, node), rounding=node.element if node.rounds else None)


def match_affine(core: Core) -> list[Affine]:
    """Returns the longest norm that `core` starts, or several if the model's norms share one core."""
    start = Affine((), core.scale)
    weighted = _weighted(start, core.product, core.weight, core) if core.weight else start.then(core.product)
    if weighted is None:
        raise Miss(core.product, "it multiplies x or rstd by a factor that is not one value for each column")
    if not core.rstd.is_clamped and (found := _longest(weighted, core)):
        return found
    if core.may_be_l2 and (found := _longest(replace(weighted, has_gain=True), core)):
        return found
    if core.scale < 0:
        raise Miss(core.product, "it multiplies by a negative constant before it has normalised")
    if not replace(weighted, has_gain=core.may_be_l2).is_scaled:
        length = core.rstd.length
        share = core.scale**2
        divisor = f"by {length * share:.6g}, not by the row length {length}" if length else ""
        divisor = divisor or f"by {share:.6g} times the row length"
        raise Miss(core.product, f"in effect it divides the sum of squares {divisor}")
    raise Miss(core.product, "its result is a step inside an op that does more")


def left_outside(affine: Affine, core: Core) -> Miss | None:
    """Explains why a product or sum after the norm that resembles a weight or a bias was not matched."""
    last = affine.last
    if len(last.users) != 1 or (user := last.users[0]).kind not in (Kind.MUL, Kind.ADD):
        return None
    other = user.other(last)
    fits = user.shape == last.shape and columns(other, user.shape, core.shape)
    if user.kind is Kind.MUL and not (affine.weight or fits or other.number is not None):
        factor, rows = format_shape(other.shape), format_shape(last.shape)
        return Miss(user, f"a factor of shape {factor} is no weight for rows of shape {rows}")
    is_bias = user.kind is Kind.ADD and fits and not affine.bias and fits.declared == affine.weight_shape
    if is_bias and affine.rounding:
        return Miss(user, f"the model rounds to {affine.rounding} between the weight and the bias")
    return None


def _longest(affine: Affine, core: Core) -> list[Affine]:
    here, users = [affine] if affine.is_complete else [], affine.last.users
    if affine.last.readers or len(affine.nodes) > REACH or len(users) > (1 if affine.weight else REACH):
        return here
    branches = [_longest(step, core) if (step := _step(affine, user, core)) else [] for user in users]
    found = [each for branch in branches for each in branch]
    if not all(branches) or (len(users) > 1 and not all(each.weight for each in found)):
        return here
    # A trailing view or copy is best left where it is.
    gains = any(replace(each, nodes=affine.nodes) != affine for each in found)
    return found if gains or not here else here


def _step(affine: Affine, node: Node, core: Core) -> Affine | None:
    if node.element not in STORABLE:
        return None
    if node.kind in (Kind.CAST, Kind.VIEW):
        if node.rounds and affine.rounding not in (None, node.element):
            return None
        rounding = node.element if node.rounds else affine.rounding
        return replace(affine, nodes=(*affine.nodes, node), rounding=rounding)
    if node.kind not in (Kind.MUL, Kind.DIV, Kind.ADD):
        return None
    other = node.other(affine.last)
    if other is affine.last or node.shape != affine.last.shape:
        return None
    if node.kind is Kind.ADD:
        return _biased(affine, node, other, core)
    is_open = not (affine.bias or affine.round_before_weight) if affine.has_gain else not affine.is_scaled
    if other.number and facts.is_finite(other.number) and is_open and not affine.rounding:
        factor = other.number if node.kind is Kind.MUL else 1 / other.number
        is_scaling = node.kind is Kind.MUL or other is node.operands[1]
        return replace(affine.then(node), scale=affine.scale * factor) if is_scaling else None
    return _weighted(affine, node, other, core) if node.kind is Kind.MUL else None


def _weighted(affine: Affine, node: Node, factor: Node, core: Core) -> Affine | None:
    if affine.weight or (affine.rounding and not affine.is_scaled):
        return None
    if (found := columns(factor, node.shape, core.shape)) is None:
        return None
    weight, offset = found.operand, None
    total = copies(found.node, [Kind.VIEW])[-1]
    # Only a sum in f32 is the op's `weight + weight_offset`. One in 16 bits is rounded, and stays outside.
    shifted = total.kind is Kind.ADD and total.element == "f32" and total.with_constant()
    if shifted and facts.is_finite(shifted[1]) and (unshifted := as_operand(shifted[0], weight.type.shape)):
        weight, offset = unshifted, shifted[1]
    return replace(
        affine.then(node),
        weight=weight,
        weight_shape=found.declared,
        weight_offset=offset,
        round_before_weight=affine.rounding,
    )


def _biased(affine: Affine, node: Node, term: Node, core: Core) -> Affine | None:
    if affine.bias or not affine.is_scaled or (affine.rounding and affine.weight):
        return None
    if (found := columns(term, node.shape, core.shape)) is None:
        return None
    bias, shape = found.operand, found.declared
    if affine.weight is None:
        # With one row, only the rank tells a bias from a residual. The op takes a bias only after a weight.
        is_residual = shape == node.shape and node.op is not core.product.op and len(shape) > 1
        if is_residual or len(shapes.trimmed(bias.type.shape)) > 1 or None in bias.type.shape:
            return None
        affine = replace(affine, weight=Operand(1.0, bias.type), round_before_weight=affine.rounding)
    elif shape != affine.weight_shape or bias.type.shape != affine.weight.type.shape:
        return None
    assert affine.weight is not None
    common = bias.type if bias.type == affine.weight.type else Tensor(bias.type.shape, F32)
    return replace(
        affine.then(node), weight=replace(affine.weight, type=common), bias=replace(bias, type=common)
    )
