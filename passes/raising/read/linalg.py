"""Reads torch-mlir's linalg-on-tensors output into the graph, with one node for each op in a body."""

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import body_of, name_of, producer
from norm_mlir.dialect.types import Shape, shape_of
from norm_mlir.passes.raising.graph import ARITHMETIC, Kind, Node, NodeGraph, Unreadable

_SCALAR_OPS: dict[str, tuple[Kind, tuple[float, ...]]] = {
    **{kind.value: (kind, ()) for kind in ARITHMETIC},
    "arith.negf": (Kind.MUL, (-1,)),
    "arith.select": (Kind.SELECT, ()),
    "arith.extf": (Kind.CAST, ()),
    "arith.truncf": (Kind.CAST, ()),
    "arith.fptosi": (Kind.CAST, ()),
    "arith.sitofp": (Kind.CAST, ()),
    "math.fpowi": (Kind.POW, ()),
    "math.sqrt": (Kind.POW, (0.5,)),
    "math.rsqrt": (Kind.POW, (-0.5,)),
}
_COMPARISONS = {1: "eq", 2: "gt", 3: "ge", 4: "lt", 5: "le", 8: "eq", 9: "gt", 10: "ge", 11: "lt", 12: "le"}
"""The relation that each `arith.cmpf` predicate tests, ordered or not."""
_FIRST_UNORDERED = 8
_INTEGERS_EQUAL = 0
_REDUCTIONS = {Kind.ADD: (Kind.SUM, 0.0), Kind.MAX: (Kind.AMAX, float("-inf"))}
"""Maps a combiner to its reduction and to the initial value that the reduction must have."""


def builtin_tensor(type_: ir.Type) -> tuple[Shape, str] | None:
    if not isinstance(type_, ir.RankedTensorType) or type_.encoding is not None:
        return None
    return shape_of(type_), str(type_.element_type)


def read(graph: NodeGraph, op: ir.OpView, name: str) -> bool:
    """Adds the nodes of a linalg or tensor op to the graph. Returns False if it is not one that is read."""
    if name == "linalg.generic":
        _Generic(graph, op).read()
    elif name in ("tensor.expand_shape", "tensor.collapse_shape", "tensor.cast"):
        shape, element = _type(op.result)
        graph.define(op.result, graph.reshape(_node(graph, op.operands[0]), shape, True), shape, element)
    elif name == "tensor.reshape":
        shape, element = _type(op.result)
        graph.define(op.result, graph.reshape(_node(graph, op.operands[0]), shape), shape, element)
    elif name == "linalg.fill" and op.results:
        shape, element = _type(op.results[0])
        graph.define(op.results[0], graph.broadcast(_node(graph, op.operands[0]), shape), shape, element)
    else:
        return False
    return True


def _type(value: ir.Value) -> tuple[Shape, str]:
    if isinstance(value.type, ir.FloatType | ir.IntegerType | ir.IndexType):
        return (), str(value.type)
    if (type_ := builtin_tensor(value.type)) is None:
        raise Unreadable
    return type_


def _node(graph: NodeGraph, value: ir.Value) -> Node:
    if node := graph.by_value.get(value):
        return node
    shape, element = _type(value)
    node = graph.input(shape, element)
    if constant := producer(value, "arith.constant"):
        number = constant.attributes["value"]
        if isinstance(number, ir.DenseElementsAttr) and number.is_splat:
            number = number.get_splat_value()
        if isinstance(number, ir.FloatAttr | ir.IntegerAttr):
            node = graph.constant(number.value, element, shape)
    return graph.bind(value, node) if builtin_tensor(value.type) else node


class _Generic:
    """Reads one `linalg.generic`. Its nodes have the loops as their axes."""

    def __init__(self, graph: NodeGraph, op: ir.OpView) -> None:
        self.graph, self.op, self.body = graph, op, body_of(op)
        self.inputs = len(op.operands) - len(op.results)
        kinds = [str(kind) for kind in op.attributes["iterator_types"]]
        self.reduced = [loop for loop, kind in enumerate(kinds) if "reduction" in kind]
        self.loops = [_loops(each.value) for each in op.attributes["indexing_maps"]]
        self.sizes: list[int | None] = [None] * len(kinds)
        for operand, loops in zip(op.operands, self.loops):
            for size, loop in zip(_type(operand)[0], loops):
                if loop is None and size != 1:
                    raise Unreadable
                if loop is not None and size is not None:
                    self.sizes[loop] = size
        self.scalars: dict[ir.Value, Node] = {}

    def read(self) -> None:
        yielded = list(self.body.operations)[-1].operands
        # A maximum comes with its index, which is no obstacle while nothing uses it.
        used = [index for index, result in enumerate(self.op.results) if any(True for _ in result.uses)]
        if not used:
            raise Unreadable
        nodes = {index: self._result(self.inputs + index, yielded[index]) for index in used}
        for index, node in nodes.items():
            self.graph.define(self.op.results[index], node, *_type(self.op.results[index]))

    def _result(self, index: int, yielded: ir.Value) -> Node:
        kept = [loop for loop in range(len(self.sizes)) if loop not in self.reduced]
        if [loop for loop in self.loops[index] if loop is not None] != kept:
            raise Unreadable
        if not self.reduced:
            return self._spanning(self._scalar(yielded))
        combiner, accumulator = producer(yielded, *_SCALAR_OPS), self.body.arguments[index]
        if combiner is None or accumulator not in list(combiner.operands):
            raise Unreadable
        kind, start = _REDUCTIONS.get(_SCALAR_OPS[name_of(combiner)][0], (None, None))
        if kind is None or _node(self.graph, self.op.operands[index]).number != start:
            raise Unreadable
        first, second = combiner.operands
        term = self._spanning(self._scalar(second if first == accumulator else first))
        return self.graph.reduce(kind, str(yielded.type), term, self.reduced)

    def _spanning(self, node: Node) -> Node:
        shape = tuple(self.sizes)
        return node if node.shape == shape else self.graph.broadcast(node, shape)

    def _scalar(self, value: ir.Value) -> Node:
        if value not in self.scalars:
            self.scalars[value] = self._read_scalar(value)
        return self.scalars[value]

    def _read_scalar(self, value: ir.Value) -> Node:
        op = producer(value)
        if op is None and value.owner == self.body:
            if value.arg_number >= self.inputs:
                raise Unreadable
            return self._along(self.op.operands[value.arg_number], self.loops[value.arg_number])
        if op is None or op.parent != self.op.operation or name_of(op) == "arith.constant":
            return _node(self.graph, value)
        name, element = name_of(op), str(value.type)
        if name == "tensor.extract":
            tensor, *indices = op.operands
            return self._along(tensor, [_loop_of(index) for index in indices])
        if name == "arith.cmpf" and (relation := _COMPARISONS.get(op.attributes["predicate"].value)):
            operands = [self._scalar(operand) for operand in op.operands][:: -1 if relation[0] == "g" else 1]
            kind = {"q": Kind.EQUAL, "t": Kind.LESS, "e": Kind.LESS_OR_EQUAL}[relation[1]]
            test = self.graph.apply(kind, element, *operands)
            test.holds_for_nan = op.attributes["predicate"].value >= _FIRST_UNORDERED
            return test
        if name == "math.powf":
            return self.graph.power(element, *map(self._scalar, op.operands))
        if name not in _SCALAR_OPS or "roundingmode" in op.attributes:
            raise Unreadable
        kind, constants = _SCALAR_OPS[name]
        return self.graph.apply(kind, element, *map(self._scalar, op.operands), *constants)

    def _along(self, tensor: ir.Value, loops: list[int | None]) -> Node:
        """Returns the node for a tensor that is read whole and in order, with one axis for each loop."""
        node, rank = _node(self.graph, tensor), len(self.sizes)
        named = [loop for loop in loops if loop is not None]
        spans = tuple(1 if loop is None else self.sizes[loop] for loop in loops)
        if named != sorted(set(named)) or node.shape != spans:
            raise Unreadable
        first = rank - len(loops)
        if first >= 0 and all(loop in (None, first + axis) for axis, loop in enumerate(loops)):
            return node
        sizes = dict(zip(loops, node.shape))
        return self.graph.reshape(node, tuple(sizes.get(loop, 1) for loop in range(rank)), keeps_axes=True)


def _loop_of(index: ir.Value) -> int | None:
    """Returns the loop that `index` counts, or None for 0. It sees through `size == 1 ? 0 : index`."""
    choice = producer(index, "arith.select")
    test = choice and producer(choice.operands[0], "arith.cmpi")
    if choice and test and test.attributes["predicate"].value == _INTEGERS_EQUAL:
        is_size = producer(test.operands[0], "tensor.dim", "arith.index_cast")
        if is_size and (_integer(test.operands[1]), _integer(choice.operands[1])) == (1, 0):
            index = choice.operands[2]
    if loop := producer(index, "linalg.index"):
        return int(loop.attributes["dim"].value)
    if _integer(index) != 0:
        raise Unreadable
    return None


def _integer(value: ir.Value) -> int | None:
    constant = producer(value, "arith.constant")
    return constant.attributes["value"].value if constant else None


def _loops(indexing: ir.AffineMap) -> list[int | None]:
    """Returns the loop that runs along each axis of an indexing map, or None where the index is 0."""
    loops: list[int | None] = []
    for index in indexing.results:
        if isinstance(index, ir.AffineDimExpr):
            loops.append(index.position)
        elif isinstance(index, ir.AffineConstantExpr) and index.value == 0:
            loops.append(None)
        else:
            raise Unreadable
    return loops
