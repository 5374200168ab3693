"""Typed values over the builders, so that code which emits `a * b + c` reads that way.

The same operators serve scalars, vectors and the tensors of a row program. Where operands differ in
shape, the smaller is broadcast.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from norm_mlir.dialect.bindings import arith, ir, math, scf, vector
from norm_mlir.dialect.elementwise import is_constant, scalar_of
from norm_mlir.dialect.ops import Broadcast
from norm_mlir.dialect.rewriting import producer

Operand: TypeAlias = "Value | float"


def f32() -> ir.Type:
    return ir.F32Type.get()


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def integer_attribute(number: int, bits: int = 64) -> ir.Attribute:
    return ir.IntegerAttr.get(integer(bits), number)


def element_of(type_: ir.Type) -> ir.Type:
    return type_.element_type if isinstance(type_, ir.ShapedType) else type_


def with_element(type_: ir.Type, element: ir.Type) -> ir.Type:
    """Returns the scalar, vector, tensor or memref type `type_` with another element type."""
    if isinstance(type_, ir.MemRefType):
        return ir.MemRefType.get(type_.shape, element, type_.layout, type_.memory_space)
    if isinstance(type_, ir.VectorType):
        return ir.VectorType.get(type_.shape, element)
    if isinstance(type_, ir.RankedTensorType):
        return ir.RankedTensorType.get(type_.shape, element)
    return element


def _binary(floats: Any, integers: Any, swap: bool = False) -> Callable[["Value", Operand], "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        operands = unify(other, self) if swap else unify(self, other)
        return Value((floats if self.is_float else integers)(*operands))

    return operator


def _compare(ordered: str, signed: str) -> Callable[["Value", Operand], "Value"]:
    return _binary(
        lambda a, b: arith.cmpf(arith.CmpFPredicate[ordered], a, b),
        lambda a, b: arith.cmpi(arith.CmpIPredicate[signed], a, b),
    )


class Value:
    """An SSA value. Integer division and right shifts are unsigned; comparisons are signed."""

    def __init__(self, value: ir.Value) -> None:
        self.ir = value

    @property
    def type(self) -> ir.Type:
        return self.ir.type

    @property
    def element(self) -> ir.Type:
        return element_of(self.type)

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, ir.FloatType)

    @property
    def lanes(self) -> int:
        """The length of a vector."""
        return int(self.type.shape[0])

    __add__ = _binary(arith.addf, arith.addi)
    __sub__ = _binary(arith.subf, arith.subi)
    __rsub__ = _binary(arith.subf, arith.subi, swap=True)
    __mul__ = _binary(arith.mulf, arith.muli)
    __truediv__ = _binary(arith.divf, None)
    __rtruediv__ = _binary(arith.divf, None, swap=True)
    __floordiv__ = _binary(None, arith.divui)
    __mod__ = _binary(None, arith.remui)
    __and__ = _binary(None, arith.andi)
    __xor__ = _binary(None, arith.xori)
    __or__ = _binary(None, arith.ori)
    __lshift__ = _binary(None, arith.shli)
    __rshift__ = _binary(None, arith.shrui)
    __lt__ = _compare("OLT", "slt")
    __le__ = _compare("OLE", "sle")
    __gt__ = _compare("OGT", "sgt")
    __ge__ = _compare("OGE", "sge")
    equals = _compare("OEQ", "eq")
    maximum = _binary(arith.maximumf, arith.maxui)
    maxnum = _binary(arith.maxnumf, None)
    minimum = _binary(arith.minimumf, arith.minui)
    minnum = _binary(arith.minnumf, None)

    def __neg__(self) -> "Value":
        return Value(arith.negf(self.ir))

    def __abs__(self) -> "Value":
        return Value(math.absf(self.ir))

    def apply(self, builder: Any, element: ir.Type) -> "Value":
        """Applies a cast builder such as `arith.bitcast`, to get `element` in the same shape."""
        return Value(builder(with_element(self.type, element), self.ir))

    def bitcast(self, element: ir.Type) -> "Value":
        return self.apply(arith.bitcast, element)

    def as_lanes(self, lanes: int) -> "Value":
        """Reinterprets the bits of a vector as a vector of `lanes` integers."""
        type_ = ir.VectorType.get([lanes], integer(self.element.width * self.lanes // lanes))
        return Value(vector.bitcast(type_, self.ir))

    def to(self, element: ir.Type) -> "Value":
        """Widens a float, or rounds it to nearest even."""
        if element == self.element:
            return self
        return self.apply(arith.extf if element.width > self.element.width else arith.truncf, element)

    def broadcast(self, like: ir.Type) -> "Value":
        type_ = with_element(like, self.element)
        if type_ == self.type:
            return self
        if isinstance(type_, ir.VectorType):
            return Value(vector.broadcast(type_, self.ir))
        return Value(Broadcast.create([self.ir], [type_])[0])

    def pick(self, positions: Sequence[int]) -> "Value":
        """Returns a vector of the elements at `positions`."""
        return Value(vector.shuffle(self.ir, self.ir, list(positions)))

    def elements(self) -> list["Value"]:
        return [Value(vector.extract(self.ir, [], [position])) for position in range(self.lanes)]


def constant(number: float, type_: ir.Type) -> Value:
    element = element_of(type_)
    scalar = float(number) if isinstance(element, ir.FloatType) else int(number)
    return Value(arith.constant(element, scalar)).broadcast(type_)


def number_of(value: ir.Value) -> float | None:
    """Returns the number that `value` is, or that it repeats in a vector, if that is a constant."""
    splat = producer(value, "vector.broadcast")
    op = producer(value if splat is None else splat.source, "arith.constant")
    return None if op is None else scalar_of(op).value


def repeated_number(value: ir.Value) -> float | None:
    """Returns the number that fills a tensor, if it is a constant or a broadcast of one."""
    while (broadcast := producer(value, Broadcast.OPERATION_NAME)) is not None:
        value = broadcast.x
    op = producer(value, "arith.constant")
    if op is None or not is_constant(op):
        return None
    return float(scalar_of(op).value)


def index(number: int) -> Value:
    return constant(number, ir.IndexType.get())


def from_elements(values: Sequence[Value]) -> Value:
    type_ = ir.VectorType.get([len(values)], values[0].type)
    return Value(vector.from_elements(type_, [value.ir for value in values]))


def elementwise(function: Callable[[Value], Value], value: Value) -> Value:
    """Applies a function of scalars to a scalar, or to each element of a vector."""
    if isinstance(value.type, ir.VectorType):
        return from_elements(list(map(function, value.elements())))
    return function(value)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    return Value(math.fma(*unify(a, b, c)))


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    if not isinstance(if_true, Value) and not isinstance(if_false, Value):
        if_true = constant(if_true, with_element(condition.type, f32()))
    first, second = unify(if_true, if_false)
    if _is_tile(condition.type):
        return Value(arith.select(*unify(condition, Value(first), Value(second))))
    shaped = isinstance(condition.type, ir.ShapedType)
    return Value(arith.select((condition.broadcast(first.type) if shaped else condition).ir, first, second))


def unify(*operands: Operand) -> list[ir.Value]:
    """Broadcasts the operands to one shape: the first vector's or full-row tensor's, or all the tiles'."""
    types = [operand.type for operand in operands if isinstance(operand, Value)]
    like = max(types, key=_extent)
    if tiles := [type_.shape for type_ in types if _is_tile(type_)]:
        like = ir.VectorType.get([max(sizes) for sizes in zip(*tiles)], like.element_type)
    return [
        (operand.broadcast(like) if isinstance(operand, Value) else constant(operand, like)).ir
        for operand in operands
    ]


def _is_tile(type_: ir.Type) -> bool:
    return isinstance(type_, ir.VectorType) and type_.rank == 2


def _extent(type_: ir.Type) -> tuple[bool, bool]:
    shaped = isinstance(type_, ir.ShapedType)
    return shaped, shaped and type_.shape[-1:] not in ([], [1])


def loop(
    start: Value,
    stop: Value,
    step: "Value | int",
    state: Sequence[Value],
    body: Callable[[Value, list[Value]], Sequence[Value]],
) -> list[Value]:
    """Builds an `scf.for` whose `body` maps the position and the state to the next state."""
    stride = step if isinstance(step, Value) else index(step)
    op = scf.ForOp(start.ir, stop.ir, stride.ir, [value.ir for value in state])
    with ir.InsertionPoint(op.body):
        carried = body(Value(op.induction_variable), [Value(value) for value in op.inner_iter_args])
        scf.YieldOp([value.ir for value in carried])
    return [Value(result) for result in op.results]


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with ir.InsertionPoint(scf.IfOp(condition.ir).then_block):
        yield
        scf.YieldOp([])


def either(
    condition: Value,
    types: Sequence[ir.Type],
    if_true: Callable[[], Sequence[ir.Value]],
    if_false: Callable[[], Sequence[ir.Value]],
) -> list[ir.Value]:
    """Builds an `scf.if` with both branches, and returns its results."""
    op = scf.IfOp(condition.ir, list(types), has_else=True)
    for block, branch in ((op.then_block, if_true), (op.else_block, if_false)):
        with ir.InsertionPoint(block):
            scf.YieldOp(list(branch()))
    return list(op.results)
