"""Decides which ops share a kernel."""

from collections.abc import Callable
from dataclasses import dataclass

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.elementwise import is_constant, is_elementwise
from norm_mlir.dialect.rewriting import before, name_of, producer, users, walk
from norm_mlir.dialect.types import FLOATS, INTEGERS, Shape, Tensor, is_supported, per_row, shape_of
from norm_mlir.passes.fuse import linears

MAX_NORM_OPS = 8
MAX_OPS = 256
"""The most ops in one kernel. Each brings operands to hold in registers, so a longer chain is cut."""


@dataclass(eq=False)
class Cluster:
    """The adjacent ops of one future kernel, and the shape of its rows."""

    ops: list[ir.OpView]
    shape: Shape

    @property
    def norm_ops(self) -> int:
        return sum(isinstance(op, ops.LAYER_OPS) for op in self.ops)

    @property
    def products(self) -> list[ir.OpView]:
        return linears.products(self.ops)

    @property
    def shapes(self) -> set[Shape]:
        """The shapes of its rows. A product has those of its x and of its result."""
        return {self.shape, *(shape_of(v.type) for op in self.products for v in (op.operands[0], op.result))}


Explain = Callable[[ir.OpView, str], None]


class _Order:
    """Tracks the order of ops as they move. MLIR's own query renumbers the whole block after each move."""

    def __init__(self, function: ir.OpView) -> None:
        self._places: dict[ir.OpView, tuple[int, ...]] = {op: (i,) for i, op in enumerate(walk(function))}
        self._moves = 0

    def __call__(self, op: ir.OpView) -> tuple[int, ...]:
        return self._places[op]

    def surround(self, staying: list[ir.OpView], above: list[ir.OpView], below: list[ir.OpView]) -> None:
        """Moves `above` and `below` next to the adjacent ops `staying`, which end in the latest op seen."""
        for op in above:
            op.move_before(staying[0])
        for op in reversed(below):
            op.move_after(staying[-1])
        self._moves += 1  # What an earlier move put below `staying` is now further down.
        place = self(staying[-1])[0], -self._moves
        self._places.update((op, (*place, i)) for i, op in enumerate(above + staying + below))


def is_fusable(op: ir.OpView) -> bool:
    if isinstance(op, ops.Broadcast):
        return _is_plain(op.result)
    return isinstance(op, ops.LAYER_OPS) or is_elementwise(op)


def find_clusters(function: ir.OpView, explain: Explain) -> list[Cluster]:
    """Returns the clusters that hold a norm op, producers first, and makes each one's ops adjacent.

    `explain` is told of each row program before a product whether it joins that kernel, and why.
    """
    if not any(isinstance(op, ops.LAYER_OPS) for op in walk(function)):
        return []
    erase_unused(function)
    _unshare_broadcasts(function)
    # An op's hash changes with its operands, so these keys last only until the first outlining.
    cluster_of: dict[ir.OpView, Cluster] = {}
    order, following = _Order(function), _following_products(function)
    for op in filter(is_fusable, walk(function)):
        rows = op.operands[0] if isinstance(op, ops.Amax | ops.Store) else op.results[0]
        cluster_of[op] = Cluster([op], shape_of(rows.type))
        if isinstance(op, ops.TileOp) or (isinstance(op, ops.Broadcast) and users(op.result)[0] in following):
            continue  # Such a broadcast, as of a quantiser's scale, belongs with the product.
        operands = sorted(enumerate(op.operands), key=lambda pair: not _is_among(pair[1], following))
        for position, operand in operands:
            source = producer(operand)
            if source is None or source not in cluster_of or source.operation.block != op.operation.block:
                continue
            first, second = cluster_of[source], cluster_of[op]
            is_indexed = isinstance(op, ops.NormOp) and op.role_of(position).is_indexed
            if first is second or is_indexed or isinstance(source, ops.Store | ops.Attention):
                continue
            if (first.products or second.products) and not linears.can_extend(first.ops, second.ops):
                continue
            shape = _joint_shape(first, second, operand, is_stored=isinstance(op, ops.Store))
            if shape is not None:
                _join(first, second, shape, cluster_of, order)
    _share_launches(function, cluster_of, explain)
    starts = [cluster_of[op] for op in walk(function) if op in cluster_of and op == cluster_of[op].ops[0]]
    return [cluster for cluster in starts if cluster.norm_ops or _touches_tiles(cluster)]


def _join(
    first: Cluster, second: Cluster, shape: Shape, cluster_of: dict[ir.OpView, Cluster], order: _Order
) -> bool:
    if not _gather(first.ops, second.ops, cluster_of, order):
        return False
    joined = Cluster(first.ops + second.ops, shape)
    cluster_of.update(dict.fromkeys(joined.ops, joined))
    return True


def _is_among(value: ir.Value, made_by: set[ir.OpView]) -> bool:
    return (source := producer(value)) is not None and source in made_by


def _following_products(function: ir.OpView) -> set[ir.OpView]:
    """Returns the products, and the ops that could be in their epilogues."""
    found = set(walk(function, ops.Linear.OPERATION_NAME))
    for op in walk(function) if found else ():
        if any(_is_among(operand, found) for operand in op.operands) and linears.fits_after(op):
            found.add(op)
    return found


def _share_launches(function: ir.OpView, cluster_of: dict[ir.OpView, Cluster], explain: Explain) -> None:
    """Joins the products that read one x, and then the row program that makes that x, if it pays."""
    together = {op: len(cluster_of[op].products) for op in walk(function, ops.Linear.OPERATION_NAME)}
    latest: dict[object, ir.OpView] = {}
    for op, count in together.items():
        earlier = latest.setdefault(key := (*linears.sharing(op), count, op.operation.block), op)
        latest[key], order = op, _Order(function)
        first, second = sorted((cluster_of[earlier], cluster_of[op]), key=lambda each: order(each.ops[0]))
        made = {value for each in first.ops for value in each.results}
        is_independent = all(made.isdisjoint(each.operands) for each in second.ops)
        fits = len(first.products + second.products) <= linears.MAX_WEIGHTS and _fit_together(first, second)
        if first is not second and is_independent and fits:
            _join(first, second, second.shape, cluster_of, order)
    for op, count in together.items():
        second, source = cluster_of[op], producer(op.operands[0])
        if op != second.products[0] or source is None or source not in cluster_of:
            continue
        if (first := cluster_of[source]).products or source.operation.block != op.operation.block:
            continue
        made = {value for each in first.ops for value in each.results}
        if not all(map(linears.fits_before, first.ops)) or first.shape != shape_of(op.operands[0].type):
            explain(source, "launched before the product: it has groups, other columns or a scalar argument")
        elif (cost := linears.cost_of(first.ops, second.products, count)) is None:
            explain(source, "launched before the product: the weight's sizes are dynamic")
        elif not cost.pays or (
            made.isdisjoint(each.operands[1] for each in second.products)
            and _fit_together(first, second)
            and _join(first, second, second.shape, cluster_of, _Order(function))
        ):
            explain(source, str(cost))
        else:
            explain(
                source, "launched before the product: that needs it first, or the kernel would be too long"
            )


def _fit_together(first: Cluster, second: Cluster) -> bool:
    norm_ops = first.norm_ops + second.norm_ops - len(first.products + second.products)
    return norm_ops <= MAX_NORM_OPS and len(first.ops) + len(second.ops) <= MAX_OPS


def _touches_tiles(cluster: Cluster) -> bool:
    """Returns whether elementwise ops feed or follow a tile op, and so need a kernel of their own."""
    neighbours = [producer(value) for op in cluster.ops for value in op.operands]
    neighbours += [user for op in cluster.ops for value in op.results for user in users(value)]
    return any(isinstance(op, ops.TileOp | ops.Modifier) for op in neighbours)


def erase_unused(function: ir.OpView) -> None:
    for op in reversed(walk(function)):
        is_pure = is_fusable(op) or is_constant(op) or isinstance(op, ops.Modifier)
        if is_pure and not any(users(result) for result in op.results):
            op.operation.erase()


def _unshare_broadcasts(function: ir.OpView) -> None:
    """Gives each user its own copy of a broadcast, whose dynamic sizes may differ between users."""
    for op in reversed(walk(function, "norm.broadcast")):
        for use in list(op.result.uses)[1:]:
            with before(use.owner):
                use.owner.operands[use.operand_number] = op.operation.clone().result


def _is_plain(value: ir.Value) -> bool:
    """Returns whether kernels can compute with `value`, and not only store it."""
    if not is_supported(value.type):
        return False
    type_ = Tensor.of(value)
    return type_.element in (*FLOATS, *INTEGERS) and not type_.layout


def _joint_shape(first: Cluster, second: Cluster, edge: ir.Value, is_stored: bool) -> Shape | None:
    """Returns the shape of the kernel that joins two clusters across `edge`, or None if none can."""
    if not _fit_together(first, second):
        return None
    earlier, later = _groups(first), _groups(second)
    nests = all(
        max(a, b) % min(a, b) == 0 and (max(a, b) // min(a, b)).bit_count() == 1
        for a in earlier
        for b in later
    )
    source = producer(edge)
    # In a dynamic row, scales by group have the same type as the row itself.
    is_grouped = isinstance(source, ops.DynamicQuant) and source.group and edge == source.results[1]
    if is_grouped or not nests or (earlier and _turns(second)) or _sums_clash(first.ops + second.ops):
        return None
    if _stores_clash(first.ops + second.ops):
        return None
    for whole, other in ((first, second), (second, first)):
        by_group = (shape_of(op.result.type) for op in whole.ops if isinstance(op, ops.Amax))
        shapes = whole.shape, per_row(whole.shape), *by_group
        fits = other.shape == whole.shape or (other.shape in shapes and not other.norm_ops)
        if whole.shape and fits and (is_stored or _is_plain(edge)) and shape_of(edge.type) in shapes:
            return whole.shape
    return None


def _groups(cluster: Cluster) -> list[int]:
    return [op.group for op in cluster.ops if isinstance(op, ops.DynamicQuant | ops.Amax) and op.group]


def _sums_clash(together: list[ir.OpView]) -> bool:
    """Returns whether the ops need sums over rows of two shapes, or read one. A kernel can do neither."""
    sums = [result for op in together if isinstance(op, ops.Backward) for result in op.sums]
    shapes = {shape_of(result.type) for result in sums}
    if sums and any(isinstance(op, ops.GroupNorm) for op in together):  # Each splits a kernel its own way.
        return True
    return len(shapes) > 1 or any(user in together for result in sums for user in users(result))


def _stores_clash(together: list[ir.OpView]) -> bool:
    """Returns whether the ops make or read a cache that one of them stores into, or also sum over rows."""
    return any(
        any(store.operands[1] in op.results for op in together)
        or any(user in together for user in users(store.result))
        or any(isinstance(op, ops.Backward) for op in together)
        for store in together
        if isinstance(store, ops.Store)
    )


def _turns(cluster: Cluster) -> bool:
    return any(isinstance(op, ops.Rope | ops.Rotate | ops.Turn) for op in cluster.ops)


def _gather(
    first: list[ir.OpView], second: list[ir.OpView], cluster_of: dict[ir.OpView, Cluster], order: _Order
) -> bool:
    """Moves `first` down to `second`, and its other users below both, unless `second` needs one of those."""
    block = second[0].operation.block
    earlier, later, between = set(first), set(second), set[ir.OpView]()
    pending = list(first)
    while pending:
        op = pending.pop()
        outside = [user for result in op.results for user in users(result) if user not in earlier]
        for user in (_ancestor_in(block, user) for user in outside):
            if user is None:
                continue
            if user in later and op in between:
                return False
            if user in earlier or user in between or order(user) >= order(second[0]):
                continue
            if not _is_movable(user):
                return False
            together = cluster_of[user].ops if user in cluster_of else [user]
            between.update(together)
            pending += together
    order.surround(second, first, sorted(between, key=order))
    return True


def _ancestor_in(block: ir.Block, op: ir.OpView) -> ir.OpView | None:
    while name_of(op) != "func.func" and op.operation.block != block:
        op = op.parent.opview
    return None if name_of(op) == "func.func" else op


def _is_movable(op: ir.OpView) -> bool:
    """Returns whether `op` is surely pure, going by its types, as the bindings cannot query effects."""
    if op.regions and not name_of(op).startswith("linalg."):
        return False
    types = [str(value.type) for value in (*op.operands, *op.results)]
    mutable = any("memref<" in type_ or "!torch.tensor" in type_ for type_ in types)
    return bool(op.results) and not mutable and not name_of(op).startswith("func.")
