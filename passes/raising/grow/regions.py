"""Grows each site into the region of the graph that one kernel computes.

The rule on traffic: an op joins if it makes or reads a tensor of the kernel's shape that the kernel has
anyway, since that saves a pass over the tensor. The exception is work after a tensor that must be stored in
any case, if more such work follows outside: that would read our result in the place of the tensor, and
nothing would be saved for the extra store.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from norm_mlir.dialect import ops
from norm_mlir.dialect.types import Shape
from norm_mlir.passes.fuse.clusters import MAX_NORM_OPS
from norm_mlir.passes.raising.graph import RESHAPES, Kind, Node, NodeGraph
from norm_mlir.passes.raising.grow.arithmetic import PICKS_COLUMNS, kernel_op
from norm_mlir.passes.raising.grow.frames import Frame, is_copy
from norm_mlir.passes.raising.match.columns import unexpanded
from norm_mlir.passes.raising.match.tracing import Unseen, depends_on, in_order
from norm_mlir.passes.raising.sites import Operand, Result, Step

_MAX_NODES = 40
"""The most nodes pulled into a kernel. Each may become several ops, and --norm-fuse stops at `MAX_OPS`."""
_MAX_STREAMS = 8
"""The most full-size inputs that a kernel may have, since its threads hold them in registers."""


@dataclass(frozen=True, eq=False)
class Input:
    operand: Operand
    node: Node | None
    """The node that is read, or None for a number."""
    frame: Frame | None
    """The frame of `node`, if it has as many elements as the kernel's shape."""


@dataclass(frozen=True, eq=False)
class Member:
    """One op of a region: a step of a site, or one of the model's elementwise ops."""

    step: Step | None
    nodes: frozenset[Node]
    inputs: tuple[Input, ...]
    outputs: tuple[Node, ...]
    frame: Frame | None
    """The frame of the first output, if the kernel can go on computing with that."""
    is_seed: bool = False
    """Whether the region grew from this op, and so keeps it as it does a site's steps."""

    @property
    def position(self) -> int:
        return min(node.position for node in self.outputs)


@dataclass(eq=False)
class KernelRegion:
    rows: Shape
    members: list[Member]
    held: dict[Node, Frame] = field(init=False)
    nodes: set[Node] = field(init=False)

    def __post_init__(self) -> None:
        self.held = {member.outputs[0]: member.frame for member in self.members if member.frame}
        self.nodes = {node for member in self.members for node in member.nodes}

    def holding(self, node: Node | None, frame: Frame | None) -> Node | None:
        """Returns the node inside the region that `node` is a copy of, if there is one."""
        if node is None or frame is None:
            return None
        node, frame = frame.trace(node, self.held)
        return node if self.held.get(node) == frame else None

    @property
    def inputs(self) -> list[Input]:
        every = (each for member in self.members for each in member.inputs)
        return [each for each in every if not self.holding(each.node, each.frame)]

    def escapes(self, node: Node) -> bool:
        """Returns whether anything outside reads `node`."""
        return any(each.readers for each in self._copies(node)) or self.feeds_work_outside(node)

    def feeds_work_outside(self, node: Node) -> bool:
        users = (user for each in self._copies(node) for user in each.users)
        return any(user not in self.nodes and not _moves(user) for user in users)

    def _copies(self, node: Node) -> Iterator[Node]:
        pending = [node]
        while pending:
            yield (copy := pending.pop())
            pending += [user for user in copy.users if user not in self.nodes and _moves(user)]


def _moves(node: Node) -> bool:
    return is_copy(node) or node.kind in RESHAPES


def find_regions(
    steps: Sequence[Step], seeds: Sequence[Node], graph: NodeGraph, unseen: Unseen | None
) -> list[KernelRegion]:
    """Grows a region from each step, and then from each of the `seeds` that no region has taken."""
    grower = _Grower(unseen)
    members = [_of_step(step, graph) for step in steps]
    for member in members:
        assert member.step is not None
        grower.adopt(KernelRegion(member.step.operands[0].type.shape, [member]))
    for member in members:  # A site's own steps come first, whatever else would fit.
        assert member.step is not None
        for operand, each in zip(member.step.operands, member.inputs):
            if isinstance(operand.source, Result) and each.node:
                grower.unite(grower.region_of[member], grower.region_of[grower.owners[each.node]])
    grown: set[KernelRegion] = set()
    for member in sorted(members, key=lambda member: member.position):
        if grower.region_of[member] not in grown:
            grown.add(grower.grow(grower.region_of[member]))
    for node in seeds:
        if node not in grower.owners and (found := _of_op(node, Frame(node.shape, node.shape))):
            members.append(replace(found, is_seed=True))
            grower.grow(grower.adopt(KernelRegion(node.shape, members[-1:])))
    return list(dict.fromkeys(grower.region_of[member] for member in members))


def _of_step(step: Step, graph: NodeGraph) -> Member:
    rows, inputs = step.operands[0].type.shape, []
    has_channels = step.is_a(ops.GroupNorm)
    for position, operand in enumerate(step.operands):
        source = operand.source.replaces[0] if isinstance(operand.source, Result) else operand.source
        node = None if isinstance(source, int | float) else graph.by_value[source]
        is_full = position == 0 or step.op is ops.FusedAdd
        frame = Frame(rows, node.shape, (), has_channels) if node and is_full else None
        inputs.append(Input(Operand(source, operand.type), node, frame))
    outputs = tuple(graph.by_value[value] for result in step.results for value in result.replaces)
    frame = None if step.is_a(ops.Quantization) else Frame(rows, outputs[0].shape, (), has_channels)
    return Member(step, step.nodes, tuple(inputs), outputs, frame)


def _of_op(root: Node, frame: Frame) -> Member | None:
    """Returns the model's op that ends in `root` as a member, or None unless all its nodes can join."""
    if root.kind in PICKS_COLUMNS:
        return _of_column_op(root, frame)
    nodes: set[Node] = set()
    inputs: dict[Node, Input] = {}
    pending = [root]
    while pending:
        if (node := pending.pop()) in nodes or node.number is not None:
            continue
        if node is root or is_inner(node):
            is_turned = node.kind is Kind.ROTATE and (node is not root or node.shape[-1] != frame.rows[-1])
            if (
                kernel_op(node) is None
                or is_turned
                or node.kind in PICKS_COLUMNS
                or frame.place(node) is None
            ):
                return None
            nodes.add(node)
            pending += map(unexpanded, node.operands)
        elif operand := frame.read(node):
            inputs[node] = Input(operand, node, frame.of(node))
        else:
            return None
    if not any(each.frame for each in inputs.values()):  # A kernel takes its shape from an input.
        return None
    return Member(None, frozenset(nodes), tuple(inputs.values()), (root,), frame)


def _of_column_op(root: Node, frame: Frame) -> Member | None:
    """Returns a slice or a rope as a member. A rope's x has the kernel's shape, and no other operand need."""
    inputs = []
    for position, node in enumerate(root.operands):
        is_x = root.kind is Kind.TURN and position == 0
        if not (operand := frame.read(node) if is_x else frame.read_whole(node)):
            return None
        inputs.append(Input(operand, node, frame if is_x else None))
    return Member(None, frozenset([root]), tuple(inputs), (root,), frame) if kernel_op(root) else None


def is_inner(node: Node) -> bool:
    """Returns whether `node` is arithmetic inside one of the model's ops."""
    return node.value is None and node.number is None and not _moves(node)


class _Grower:
    def __init__(self, unseen: Unseen | None) -> None:
        self._unseen = unseen
        self.owners: dict[Node, Member] = {}
        self.region_of: dict[Member, KernelRegion] = {}

    def adopt(self, region: KernelRegion) -> KernelRegion:
        for member in region.members:
            self.region_of[member] = region
            self.owners.update(dict.fromkeys(member.nodes, member))
        return region

    def unite(self, region: KernelRegion, other: KernelRegion) -> KernelRegion | None:
        if other is region or other.rows != region.rows:
            return None
        joined = KernelRegion(region.rows, [*region.members, *other.members])
        pulled = [node for member in joined.members if not member.step for node in member.nodes]
        norm_ops = sum(bool(member.step) for member in joined.members)
        norm_ops += sum(node.kind in (Kind.ROTATE, *PICKS_COLUMNS) for node in pulled)
        inputs = joined.inputs
        streams = {each.operand for each in inputs if each.frame}
        norm_ops += not any(member.step for member in joined.members)  # It may need a `norm.rows`.
        if norm_ops > MAX_NORM_OPS or len(pulled) > _MAX_NODES or len(streams) > _MAX_STREAMS:
            return None
        if depends_on((each.operand for each in inputs), joined.nodes, self._unseen):
            return None
        return self.adopt(joined)

    def grow(self, region: KernelRegion) -> KernelRegion:
        # An op that is refused may fit later, once its other operand is in the kernel too.
        while larger := next(filter(None, (self.unite(region, n) for n in self._neighbours(region))), None):
            region = larger
        return self._trimmed(region)

    def _neighbours(self, region: KernelRegion) -> Iterator[KernelRegion]:
        found = [
            each.frame.trace(each.node, self.owners) for each in region.inputs if each.node and each.frame
        ]
        for node in in_order(region.held):
            found += self._readers(node, region.held[node])
        for node, frame in dict.fromkeys(found):
            if node in region.nodes or node.value is None:
                continue
            if owner := self.owners.get(node):
                if self.region_of[owner].held.get(node) == frame:
                    yield self.region_of[owner]
            elif not is_copy(node) and (member := _of_op(node, frame)):
                yield KernelRegion(region.rows, [member])

    def _readers(self, node: Node, frame: Frame) -> Iterator[tuple[Node, Frame]]:
        """Yields the result and the frame of each op that reads `node` or a copy of it."""
        pending, seen = [(node, frame)], {node}
        while pending and len(seen) < 4 * _MAX_NODES:
            node, frame = pending.pop()
            for user in node.users[:_MAX_NODES]:
                if user in seen or user in self.owners:  # A later site reaches back to this one.
                    continue
                seen.add(user)
                if after := frame.across(user, forwards=True) if is_copy(user) else frame.of(user):
                    if is_copy(user) or user.value is None:
                        pending.append((user, after))
                    else:
                        yield user, after

    def _trimmed(self, region: KernelRegion) -> KernelRegion:
        """Returns `region` without the ops that follow its sites, if fusing those saves no traffic."""
        kept: list[Member] = []
        needed: set[Node | None] = set()
        for member in sorted(region.members, key=lambda member: -member.position):
            if member.step or member.is_seed or member.outputs[0] in needed:
                kept.append(member)
                needed.update(region.holding(each.node, each.frame) for each in member.inputs)
        core, after = (
            KernelRegion(region.rows, kept),
            [member for member in region.members if member not in kept],
        )
        read = {core.holding(each.node, each.frame) for member in after for each in member.inputs}
        is_continued = any(region.feeds_work_outside(member.outputs[0]) for member in after)
        if not is_continued or not all(region.escapes(node) for node in read if node):
            return region
        for member in after:
            del self.region_of[member]
            for node in member.nodes:
                del self.owners[node]
        return self.adopt(core)
