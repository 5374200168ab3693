"""Works out, from the source of a module's `forward`, which calls read each value. It runs none of it.

vLLM does not say which linear layer reads a norm's result, and the same name stands for different norms in
different families. Whatever this cannot follow counts as one more reader, so a doubt leaves a model as it is.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

MODULE, METHOD, ITEM, ARGUMENT, OTHER = "module", "method", "item", "argument", "other"
_EITHER = "either"
"""A variable after an `if` that may have assigned it."""


class Reader(NamedTuple):
    value: "Value"
    slot: int | str
    """The position or the keyword at which it takes what it reads."""


@dataclass(eq=False)
class Value:
    kind: str
    name: Any = None
    """The submodule or method that is called, the argument's name, or the item's position."""
    operands: dict[int | str, "Value"] = field(default_factory=dict)
    _readers: list[Reader] = field(default_factory=list)

    def __post_init__(self) -> None:
        for slot, operand in self.operands.items():
            operand._readers.append(Reader(self, slot))

    @property
    def readers(self) -> list[Reader]:
        """All that may read its elements. Asking for its `.shape` does not count."""
        found = (each.value.readers if each.value.kind == _EITHER else [each] for each in self._readers)
        return list(dict.fromkeys(reader for each in found for reader in each))

    def item(self, position: int) -> "Value | None":
        """Returns one item of this tuple, if the tuple is only unpacked."""
        readers = [each.value for each in self.readers]
        wanted = [each for each in readers if each.name == position]
        return wanted[0] if len(wanted) == 1 and all(each.kind == ITEM for each in readers) else None


class Flow:
    """The values of one module's `forward`. A test of the module's own attributes is decided now."""

    def __init__(self, module: torch.nn.Module, function: ast.FunctionDef) -> None:
        self._module = module
        positional = [each.arg for each in (*function.args.posonlyargs, *function.args.args)][1:]
        named = {
            name: Value(ARGUMENT, name) for name in (*positional, *(a.arg for a in function.args.kwonlyargs))
        }
        self.arguments: dict[int | str, Value] = {i: named[name] for i, name in enumerate(positional)}
        """Each argument, by its position and by its name."""
        self.arguments.update(named.items())
        self._calls: list[Value] = []
        self._mentioned: set[str] = set()
        self._run(function.body, dict(named))

    def calls(self, name: str) -> list[Value]:
        """Returns the calls of a submodule, or none if it is also used in some other way."""
        return [] if name in self._mentioned else [each for each in self._calls if each.name == name]

    def _run(self, statements: list[ast.stmt], names: dict[str, Value]) -> None:
        for statement in statements:
            if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
                self._assign(statement.targets[0], self._value(statement.value, names), names)
            elif isinstance(statement, ast.If):
                self._branch(statement, names)
            elif isinstance(statement, ast.Return | ast.Expr) and statement.value:
                Value(OTHER, None, {0: self._value(statement.value, names)})
            else:
                self._opaque(statement, names)

    def _assign(self, target: ast.expr, value: Value, names: dict[str, Value]) -> None:
        if isinstance(target, ast.Name):
            names[target.id] = value
        elif isinstance(target, ast.Tuple) and not any(isinstance(each, ast.Starred) for each in target.elts):
            for position, each in enumerate(target.elts):
                self._assign(each, Value(ITEM, position, {0: value}), names)
        else:
            Value(OTHER, None, {0: value, 1: self._opaque(target, names)})

    def _branch(self, statement: ast.If, names: dict[str, Value]) -> None:
        if (is_taken := self._decided(statement.test)) is not None:
            self._run(statement.body if is_taken else statement.orelse, names)
            return
        self._opaque(statement.test, names)
        sides = dict(names), dict(names)
        self._run(statement.body, sides[0])
        self._run(statement.orelse, sides[1])
        for name in {*sides[0], *sides[1]}:
            values = list(dict.fromkeys(side[name] for side in sides if name in side))
            names[name] = values[0] if len(values) == 1 else Value(_EITHER, None, dict(enumerate(values)))

    def _decided(self, test: ast.expr) -> bool | None:
        """Decides `self.name`, `not` of such a test, and `self.name is None`. Otherwise it returns None."""
        match test:
            case ast.UnaryOp(ast.Not(), inner):
                return None if (found := self._decided(inner)) is None else not found
            case ast.Compare(
                ast.Attribute(ast.Name("self"), name), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]
            ):
                is_none = getattr(self._module, name, None) is None
                return is_none == isinstance(op, ast.Is) if self._is_fixed(name) else None
            case ast.Attribute(ast.Name("self"), name) if self._is_fixed(name):
                return bool(getattr(self._module, name))
        return None

    def _is_fixed(self, name: str) -> bool:
        """Returns whether an attribute is a submodule or a switch, and not a property or a buffer."""
        return name in self._module._modules or isinstance(vars(self._module).get(name, ()), bool | None)

    def _value(self, node: ast.expr, names: dict[str, Value]) -> Value:
        match node:
            case ast.Name(name) if name in names:
                return names[name]
            case ast.Call(ast.Attribute(ast.Name("self"), name)):
                self._calls.append(call := Value(MODULE, name, self._operands(node, names)))
                return call
            case ast.Call(ast.Attribute(owner, name)):
                return Value(METHOD, name, {"self": self._value(owner, names), **self._operands(node, names)})
            case ast.Call(
                ast.Name("maybe_fused_act_quant"), [ast.Attribute(ast.Name("self"), name), x, ast.Attribute()]
            ):
                # This calls the activation on x, unless vLLM has a kernel for it and the layer's quantiser.
                self._calls.append(call := Value(MODULE, name, {0: self._value(x, names)}))
                return call
            case ast.Subscript(ast.Call() as call_node, ast.Constant(int(position))):
                return Value(ITEM, position, {0: self._value(call_node, names)})
            case ast.BinOp() | ast.Tuple():
                parts = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
                return Value(OTHER, None, {i: self._value(each, names) for i, each in enumerate(parts)})
        return self._opaque(node, names)

    def _operands(self, call: ast.Call, names: dict[str, Value]) -> dict[int | str, Value]:
        is_counted = not any(isinstance(each, ast.Starred) for each in call.args)
        slots = [(i if is_counted else f"*{i}", each) for i, each in enumerate(call.args)]
        slots += [(each.arg or f"**{i}", each.value) for i, each in enumerate(call.keywords)]
        return {slot: self._value(each, names) for slot, each in slots}

    def _opaque(self, node: ast.AST, names: dict[str, Value]) -> Value:
        """Returns a value that reads every variable in `node`, and makes it that of those that it sets."""
        found = list(_without_shapes(node))
        self._mentioned.update(each.attr for each in found if isinstance(each, ast.Attribute))
        variables = [each for each in found if isinstance(each, ast.Name)]
        value = Value(OTHER, None, {each.id: names[each.id] for each in variables if each.id in names})
        names.update({each.id: value for each in variables if isinstance(each.ctx, ast.Store)})
        return value


def _without_shapes(node: ast.AST) -> Iterator[ast.AST]:
    if not (isinstance(node, ast.Attribute) and node.attr == "shape" and isinstance(node.value, ast.Name)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _without_shapes(child)


def flow_of(module: torch.nn.Module) -> Flow | None:
    """Returns the flow of the `forward` of the module's class, or None if there is no source for it."""
    function = _parsed(inspect.unwrap(type(module).forward))
    return Flow(module, function) if function else None


@functools.cache
def _parsed(function: Callable[..., Any]) -> ast.FunctionDef | None:
    try:
        found = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(found, ast.FunctionDef):
        return None
    # A nested function may read a variable long after it is defined.
    is_flat = not any(isinstance(each, ast.FunctionDef | ast.Lambda) for each in list(ast.walk(found))[1:])
    return found if is_flat else None
