"""Changes one op of an FX graph. An edit may give a program that PyTorch refuses, which is then dropped."""

import math
import operator

import torch
import torch.nn.functional as F
from torch import fx

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
NUMBERS = (0, 1, -1, 2, -2, 0.5, -0.5, 0.2217, 3, 1e-3, 100, 127, -127, 448, math.inf, -math.inf, math.nan)

_INSERTED = [
    *(torch.abs, torch.relu, torch.neg, torch.sqrt, torch.square, torch.reciprocal, torch.round, torch.clone),
    *(torch.tanh, torch.exp, torch.log, torch.floor, torch.nan_to_num, torch.detach, F.silu),
    lambda v: F.gelu(v, approximate="tanh"),
    lambda v: v.sqrt().square(),
    lambda v: v.square().sqrt(),
    lambda v: v.transpose(0, 1),
    lambda v: v.transpose(-1, -2),
    lambda v: v.flip(-1),
    lambda v: v.unsqueeze(0),
    lambda v: v.squeeze(-1),
]
_INSERTED_WITH_NUMBER = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.pow),
    *(torch.clamp_min, torch.clamp_max, torch.clamp_min),
    lambda v, c: c - v,
    lambda v, c: c / v,
    lambda v, c: v.new_full((), c, dtype=torch.float32) * v,
    lambda v, c: v ** torch.full_like(v, c),
    lambda v, c: torch.where(v == 0, c, v),
    lambda v, c: torch.where(v > 0, v, c),
    lambda v, c: torch.where(v > (bound := torch.full_like(v, c)), v, bound),
    lambda v, c: torch.where(v < (bound := torch.full_like(v, c)), bound, v),
]
_ALIKE = [
    (operator.add, operator.sub, operator.mul, operator.truediv, torch.maximum, torch.minimum),
    (operator.eq, operator.gt, operator.lt, operator.ge, operator.ne),
    (torch.rsqrt, torch.sqrt, torch.reciprocal, torch.sigmoid, torch.abs),
    ("mean", "sum", "amax", "amin", "var", "std"),
    ("abs", "relu", "neg", "round", "floor", "trunc", "rsqrt", "sqrt", "square"),
    ("float", "double", "half", "bfloat16"),
]


def _tensors(graph):
    return [node for node in graph.nodes if node.op != "output" and "tensor_meta" in node.meta]


def _ops(graph):
    return [node for node in _tensors(graph) if node.op != "placeholder"]


def _after(graph, random, function):
    """Applies `function` to some value, for all of its users or for one."""
    node = random.choice(_tensors(graph))
    users = list(node.users)
    users = users if random.random() < 0.6 else [random.choice(users)]
    with graph.inserting_before(min(users)):
        changed = function(fx.Proxy(node, fx.proxy.GraphAppendingTracer(graph))).node
    for user in users:
        user.replace_input_with(node, changed)


def insert(graph, random):
    _after(graph, random, random.choice(_INSERTED))


def insert_with_number(graph, random):
    function, number = random.choice(_INSERTED_WITH_NUMBER), random.choice((0, 0, 1, *NUMBERS))
    _after(graph, random, lambda v: function(v, number))


def change_type(graph, random):
    dtype, comes_back = random.choice((*FLOATS, torch.float64, torch.int32)), random.random() < 0.4
    _after(graph, random, lambda v: v.to(dtype).to(v.dtype) if comes_back else v.to(dtype))


def drop(graph, random):
    node = random.choice(_ops(graph))
    node.replace_all_uses_with(random.choice(node.all_input_nodes))


def swap_op(graph, random):
    node, alike = random.choice([(n, alike) for n in _ops(graph) for alike in _ALIKE if n.target in alike])
    node.target = random.choice([target for target in alike if target != node.target])


def swap_operands(graph, random):
    node = random.choice([node for node in _ops(graph) if len(node.args) > 1])
    node.args = (*node.args[:-2], node.args[-1], node.args[-2])


def swap_order(graph, random):
    """Applies two ops in the other order."""
    node = random.choice([node for node in _ops(graph) if node.args[0] in _ops(graph)])
    first = node.args[0]
    with graph.inserting_after(node):
        second = graph.node_copy(first)
    node.replace_all_uses_with(second)
    node.update_arg(0, first.args[0])
    second.update_arg(0, node)


def swap_input(graph, random):
    node = random.choice(_ops(graph))
    earlier = [each for each in _tensors(graph) if each < node]
    node.replace_input_with(random.choice(node.all_input_nodes), random.choice(earlier[-4:]))


def change_constant(graph, random):
    """Axes, `keepdim` and the bounds of a slice count as constants."""

    def changed(value):
        if isinstance(value, bool):
            return not value
        if isinstance(value, torch.dtype):
            return random.choice((*FLOATS, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2))
        if isinstance(value, int) and abs(value) <= 2 and random.random() < 0.7:
            return random.choice((0, 1, 2, -1, -2, (-2, -1)))
        return random.choice((*NUMBERS, -value, value + 1, value - 1, value * 2))

    places = []
    for node in _ops(graph):
        fx.node.map_aggregate(
            (node.args, node.kwargs),
            lambda value, node=node: isinstance(value, int | float | torch.dtype) and places.append(node),
        )
    node = random.choice(places)
    countdown = iter(range(random.randrange(places.count(node)), -100, -1))
    node.args, node.kwargs = fx.node.map_aggregate(
        (node.args, node.kwargs),
        lambda v: changed(v) if isinstance(v, int | float | torch.dtype) and next(countdown) == 0 else v,
    )


def return_more(graph, random):
    """Also returns an intermediate value or a result: itself, a copy of it, or the same op once more."""
    output, node = graph.output_node(), random.choice(_ops(graph)[-random.choice((6, 99)) :])
    with graph.inserting_before(output):
        extra = random.choice((node, graph.call_method("clone", (node,)), graph.node_copy(node)))
    results = output.args[0]
    output.args = ((*(results if isinstance(results, tuple) else [results]), extra),)


EDITS = [
    *(insert, insert, insert_with_number, insert_with_number, change_type, change_constant, change_constant),
    *(drop, swap_op, swap_operands, swap_order, swap_input, return_more),
]
