"""Reads torch-dialect ops into the graph, whether raw or lowered to torch-mlir's backend contract."""

import functools
import re
from typing import Any

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import name_of, producer, users
from norm_mlir.dialect.types import Shape
from norm_mlir.passes.raising.graph import SCALAR, Node, NodeGraph, Unreadable
from norm_mlir.passes.raising.read import rearranging
from norm_mlir.passes.raising.read.aten import COMPLEX_OPS, READERS, SPLITS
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
    if name == "torch.prim.ListUnpack":
        return _read_split(graph, op)
    if name == COMPLEX_OPS[-1]:
        return _read_complex_product(graph, op)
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


def _read_split(graph: NodeGraph, unpack: ir.OpView) -> bool:
    """Reads a split where its list is unpacked, since only there do the parts have types."""
    split, types = producer(unpack.operands[0], *SPLITS), [torch_tensor(each.type) for each in unpack.results]
    if split is None or len(users(split.result)) > 1 or split.operation.block != unpack.operation.block:
        return False
    x, *_, axis = (_argument(graph, operand) for operand in split.operands)
    known = [type_ for type_ in types if type_]
    if len(known) < len(types) or not isinstance(axis, int) or not -len(x.shape) <= axis < len(x.shape):
        return False
    sizes = [shape[axis] if len(shape) == len(x.shape) else 1 for shape, _ in known]
    for result, part, type_ in zip(unpack.results, rearranging.split(graph, x, axis, sizes), known):
        graph.define(result, part, *type_)
    graph.expressed.add(split.operation)
    return True


def _read_complex_product(graph: NodeGraph, op: ir.OpView) -> bool:
    """Reads `view_as_real(a * b)`. No node is complex: each factor has its two parts along a last axis."""
    product, type_ = producer(op.operands[0], COMPLEX_OPS[1]), torch_tensor(op.result.type)
    if product is None or type_ is None or len(users(product.result)) > 1:
        return False
    factors, read = [], [product.operation]
    for value in product.operands:
        if (real := as_real(value.type)) is None:
            return False
        if (view := producer(value, COMPLEX_OPS[0])) and len(users(value)) == 1:
            factors.append(_argument(graph, view.operands[0]))
            read.append(view.operation)
        else:
            factors.append(graph.input(*real))
            factors[-1].value = value
    graph.define(op.result, rearranging.complex_product(graph, *factors), *type_)
    graph.expressed.update(read)
    return True


def as_real(type_: ir.Type) -> tuple[Shape, str] | None:
    """Returns the shape and element type of `view_as_real` of a complex64 tensor, or else None."""
    found = _parse(str(type_).replace("complex<f32>", "complex"))
    return ((*found[0], 2), "f32") if found and found[1] == "complex" else None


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
