"""Reads torch-dialect ops into the graph, whether raw or lowered to torch-mlir's backend contract."""

import functools
import re
from typing import Any

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import name_of, producer
from norm_mlir.dialect.types import Shape
from norm_mlir.passes.raising.graph import SCALAR, Node, NodeGraph, Unreadable
from norm_mlir.passes.raising.read.aten import READERS
from norm_mlir.passes.raising.read.promotion import DEVICE, HOST_OPERAND, AtenOp

_UNTYPED = (
    "a tensor's rank or element type is unknown, or it has no value semantics; "
    "run norm-opt --torch-function-to-torch-backend-pipeline first"
)


def torch_tensor(type_: ir.Type) -> tuple[Shape, str] | None:
    """Returns the shape and element type of a ranked `!torch.vtensor`."""
    return _parse(str(type_))


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[Shape, str] | None:
    if not (found := re.fullmatch(r"!torch\.vtensor<\[([\d?,]*)\],(\w+)>", text)):
        return None
    sizes = tuple(None if size == "?" else int(size) for size in found[1].split(",") if size)
    return sizes, found[2].removeprefix("s")


def read(graph: NodeGraph, op: ir.OpView, name: str) -> bool:
    """Adds the nodes of a torch op to the graph. Returns False if it is not one that is read."""
    if name == "torch.vtensor.literal":
        return _read_literal(graph, op)
    if name not in READERS or not op.results:
        return False
    types = [torch_tensor(result.type) for result in op.results]
    if types[0] is None or None in types:
        raise Unreadable(_UNTYPED)
    arguments = [_argument(graph, operand) for operand in op.operands]
    device, host = (getattr(op.attributes.get(key), "value", None) for key in (DEVICE, HOST_OPERAND))
    on_host = next((each for position, each in enumerate(arguments) if position == host), None)
    arguments.insert(0, AtenOp(graph, *types[0], device, on_host))
    try:
        found = READERS[name](*arguments)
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


def _read_literal(graph: NodeGraph, op: ir.OpView) -> bool:
    elements, type_ = op.attributes["value"], torch_tensor(op.result.type)
    if type_ is None or not isinstance(elements, ir.DenseElementsAttr) or not elements.is_splat:
        return False
    if not isinstance(splat := elements.get_splat_value(), ir.FloatAttr | ir.IntegerAttr):
        return False
    graph.bind(op.result, graph.constant(splat.value, type_[1], type_[0]))
    return True


def _argument(graph: NodeGraph, value: ir.Value) -> Any:
    """Returns a torch constant or list as a Python value, and anything else as a node."""
    if node := graph.by_value.get(value):
        return node
    if type_ := torch_tensor(value.type):
        return graph.bind(value, graph.input(*type_))
    if str(value.type).startswith(("!torch.vtensor", "!torch.tensor")):
        raise Unreadable(_UNTYPED)
    name = name_of(op) if (op := producer(value)) else ""
    if op and name.startswith("torch.constant."):
        return op.attributes["value"].value if "value" in op.attributes else None
    if op and name == "torch.prim.ListConstruct":
        return [_argument(graph, item) for item in op.operands]
    number = graph.input((), SCALAR)
    if op and name == "torch.aten.size.int" and (tensor := graph.by_value.get(op.operands[0])):
        axis = producer(op.operands[1], "torch.constant.int")
        if axis and axis.attributes["value"].value in (-1, len(tensor.shape) - 1):
            number.measures = tensor
    return number
