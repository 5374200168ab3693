"""Translates the arithmetic of a quantiser node by node, for the quantisers that no `norm.quant` equals.

Every float is held in f32, and is rounded and widened again wherever the model rounds it. Every integer is
held in i32, and wraps where the model's type does. So the ops give the model's own bits.
"""

import enum
import math
from typing import Any, NamedTuple

import numpy as np

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import arith
from norm_mlir.dialect.building import Part
from norm_mlir.dialect.types import ELEMENTS, F32, I1, I8, I32, Element, Shape
from norm_mlir.passes.raising import shapes
from norm_mlir.passes.raising.graph import ARITHMETIC, REACH, STORABLE, Kind, Node, rounded
from norm_mlir.passes.raising.match import extrema
from norm_mlir.passes.raising.match.tracing import Miss, as_operand, constant_of, label, unviewed
from norm_mlir.passes.raising.sites import Operand

_MAX_PARTS = 128
"""The most ops for one quantiser, which leaves room in its kernel for the norm and their neighbours."""
_RANGES = {name: np.iinfo(name.replace("i", "int")) for name in ("i8", "ui8", "i16", "i32")}
_STORED = {**STORABLE, **{name: ELEMENTS[name] for name in ("i1", *_RANGES)}, "ui8": I8}
"""The element type in which a kernel stores each type that it can compute with."""
_INTEGER_OPS = {
    Kind.ADD: "arith.addi",
    Kind.SUB: "arith.subi",
    Kind.MUL: "arith.muli",
    Kind.MAX: "arith.maxsi",
    Kind.MIN: "arith.minsi",
    Kind.SHIFT_LEFT: "arith.shli",
    Kind.SHIFT_RIGHT: "arith.shrsi",
}
_LOGICAL_OPS = {Kind.AND: "arith.andi", Kind.OR: "arith.ori"}
_RELATIONS = {Kind.LESS: "lt", Kind.LESS_OR_EQUAL: "le", Kind.EQUAL: "eq"}
_POWERS = {0.5: "math.sqrt", -0.5: "math.rsqrt"}


class Grain(enum.IntEnum):
    """What one element of a value belongs to. A row with one scale counts as one group."""

    TENSOR = enum.auto()
    GROUP = enum.auto()
    COLUMN = enum.auto()


class Term(NamedTuple):
    """A value of the translation. `number` is its position as the parts of a `Composite` give it."""

    number: int
    grain: Grain
    element: Element


class Transcription:
    """The ops for the nodes that follow from `x`, whose `rows` have `groups` groups of `size` columns."""

    def __init__(self, x: Node, rows: Shape, size: int | None, groups: int) -> None:
        self._x, self._rows, self._size, self._groups = unviewed(x), rows, size, groups
        self.parts: list[Part] = []
        self.terms: dict[Node, Term] = {}
        self.nodes: set[Node] = set()
        """The nodes in `terms`, and those that were passed over on the way to them."""
        self.operands: list[Operand] = []
        """The tensors of one element that are read besides x, such as a bound on amax."""
        self._depth = 0

    def add(self, op: str, element: Element, *operands: Term | float, **attributes: Any) -> Term:
        """Adds an elementwise op. A number among the operands has the type of the last term."""
        terms = [each for each in operands if isinstance(each, Term)]
        grain = max(term.grain for term in terms)
        like = element if op == "arith.select" else terms[-1].element
        numbers = [self._spread(each, grain, like).number for each in operands]
        return self._append(op, numbers, grain, element, attributes)

    def stored(self, node: Node) -> Term:
        """Returns a translated node in the type in which it is stored."""
        term, element = self.terms[node], _STORED[node.element]
        if element is term.element:
            return term
        return self.add("arith.truncf" if node.is_float else "arith.trunci", element, term)

    def encode(self, scaled: Term, codes: Element, attributes: dict[str, Any]) -> Term:
        return self._append(ops.QuantStatic, [scaled.number], Grain.COLUMN, codes, attributes)

    def term(self, node: Node) -> Term:
        """Translates `node` and all that it needs. Raises `Miss` if a kernel cannot compute one of them."""
        if node in self.terms:
            return self.terms[node]
        if unviewed(node) is self._x:
            return Term(-1, Grain.COLUMN, F32)
        if len(self.parts) > _MAX_PARTS or self._depth > 4 * REACH:
            raise Miss(node, f"it takes more than {_MAX_PARTS} ops")
        is_given = node.kind is Kind.INPUT or node.position < self._x.position
        if is_given and shapes.count(node.shape) == 1 and (operand := as_operand(node, (1,))):
            self.operands += [operand] * (operand not in self.operands)
            return self._append(ops.Broadcast, [-2 - self.operands.index(operand)], Grain.TENSOR, F32, {})
        self._depth += 1
        try:
            term = self._extremum(node) or self._narrowed(node) or self._elementwise(node)
        finally:
            self._depth -= 1
        self.terms[node] = term
        self.nodes.add(node)
        return term

    def converted(self, term: Term, element: str) -> Term:
        """Converts as PyTorch does, except that a float beyond i32, which is undefined there, saturates."""
        if element == "i1":
            return term if term.element is I1 else self.add("arith.xori", I1, self._equal(term, 0), 1)
        if term.element is I1:
            term = self.add("arith.extui", I32, term)
        if element in STORABLE:
            return term if term.element is F32 else self.add("arith.sitofp", F32, term)
        if term.element is F32:
            bounded = self.add(
                "arith.minnumf", F32, self.add("arith.maxnumf", F32, term, -(2.0**30)), 2.0**30
            )
            term = self.add("arith.fptosi", I32, bounded)
        return self._wrapped(term, element)

    def _wrapped(self, term: Term, element: str) -> Term:
        if element == "ui8":
            return self.add("arith.andi", I32, term, 255)
        if element in ("i8", "i16"):
            return self.add("arith.extsi", I32, self.add("arith.trunci", ELEMENTS[element], term))
        return term

    def _append(
        self,
        op: type[ops.NormOp] | str,
        operands: list[int],
        grain: Grain,
        element: Element,
        attributes: dict[str, Any],
    ) -> Term:
        columns = self._rows[-1] if grain is Grain.COLUMN else self._groups
        part = Part(op, tuple(operands), columns, element, tuple(attributes.items()))
        if part not in self.parts:
            self.parts.append(part)
        return Term(self.parts.index(part), grain, element)

    def _spread(self, term: Term | float, grain: Grain, element: Element) -> Term:
        if not isinstance(term, Term):
            # A float is kept as text, so that a NaN equals itself and -0 does not equal 0.
            number = repr(rounded(term, "f32")) if element is F32 else (int(term) + 2**31) % 2**32 - 2**31
            return self._append("arith.constant", [], grain, element, {"value": number})
        if grain is not Grain.COLUMN or term.grain is Grain.COLUMN:
            return term
        size = self._size if self._groups > 1 else None
        return self._append(ops.Broadcast, [term.number], grain, term.element, {"group_size": size})

    def _extremum(self, node: Node) -> Term | None:
        if (found := extrema.match(node)) is None:
            return None
        for reduction in found.reductions:
            whole = reduction.operands[0].shape
            if unviewed(extrema.source_of(reduction)) is not self._x:
                raise Miss(
                    reduction, "the values that it scales and those that give its scale are two tensors"
                )
            if reduction.axes != (len(whole) - 1,) or whole[-1] != self._size:
                raise Miss(reduction, "its scale comes from groups of more than one shape")
        self.nodes.update(found.nodes)
        x = self.term(self._x)
        if found.side:
            x = self.add("arith.maximumf" if found.side > 0 else "arith.minimumf", F32, x, 0.0)
        amax = self._append(ops.Amax, [x.number], Grain.GROUP, F32, {})
        return self.add("arith.negf", F32, amax) if found.is_negated else amax

    def _narrowed(self, node: Node) -> Term | None:
        """Translates `(c / clamp(t.double())).float()`, as torchao's fp8 training has it, to an f32 quotient.

        One quotient of f32 values cannot leave f64's range, so the wider type changes at most the last bit.
        """
        if node.kind is not Kind.CAST or node.element != "f32" or node.operands[0].element != "f64":
            return None
        nodes, numerator = [step := node.operands[0]], 1.0
        if step.kind is Kind.MUL and (product := step.with_constant()):
            step, numerator = product
            nodes.append(step)
        if (
            step.kind is not Kind.POW
            or step.operands[1].number != -1
            or rounded(numerator, "f32") != numerator
        ):
            return None
        step, bounds = step.operands[0], list[tuple[str, float]]()
        while step.kind in (Kind.MAX, Kind.MIN) and (bound := step.with_constant()) and len(bounds) < REACH:
            if not (ops.SMALLEST_AMAX < bound[1] < 1 / ops.SMALLEST_AMAX or bound[1] == math.inf):
                return None
            nodes.append(step)
            bounds.append((step.kind.value, bound[1]))
            step = bound[0]
        if step.kind is not Kind.CAST or step.operands[0].element not in STORABLE or step.shape != node.shape:
            return None
        divisor = self.term(step.operands[0])
        for op, number in reversed(bounds):
            divisor = self.add(op, F32, divisor, number)
        self.nodes.update((*nodes, step))
        return self.add("arith.divf", F32, numerator, divisor)

    def _elementwise(self, node: Node) -> Term:
        if node.element not in _STORED:
            raise Miss(node, f"it computes its scale or the scaled values in {node.element}")
        if node.axes:
            raise Miss(node, "its scale comes from a reduction that is no largest magnitude")
        if node.kind is Kind.RESHAPE:
            raise Miss(
                node, "it reshapes its scale or the scaled values in a way that may move a dynamic size"
            )
        if node.kind in (Kind.INPUT, Kind.CONSTANT) or node.position < self._x.position:
            raise Miss(node, "it reads another tensor than its input and single numbers")
        operands = [self.term(each) if (n := constant_of(each)) is None else n for each in node.operands]
        if not any(isinstance(each, Term) for each in operands):
            raise _unknown(node)
        if node.kind is Kind.VIEW:
            return self.term(node.operands[0])
        grain = self._grain(node, operands)
        if node.kind is Kind.BROADCAST:
            return self._spread(operands[0], grain, F32)
        term = self._apply(node, operands)
        if node.rounds:
            return self.add("arith.extf", F32, self.add("arith.truncf", STORABLE[node.element], term))
        return term

    def _grain(self, node: Node, operands: list[Term | float]) -> Grain:
        """Returns the grain of `node`, after checking that each scale meets the columns of its own group."""
        grains = {each: term.grain for each, term in zip(node.operands, operands) if isinstance(term, Term)}
        grain = Grain.COLUMN if node.kind is Kind.BROADCAST else max(grains.values())
        if node.kind is Kind.BROADCAST and Grain.COLUMN in grains.values():
            raise _unknown(node)
        shape = self._rows if grain is Grain.COLUMN else (*self._rows[:-1], self._groups)
        fits = shapes.count(node.shape) == 1 if grain is Grain.TENSOR else shapes.regroups(node.shape, shape)
        for operand, own in grains.items():
            if own is grain:
                fits &= shapes.trimmed(operand.shape) == shapes.trimmed(node.shape)
            elif own is Grain.GROUP:
                fits &= shapes.as_rows(node.shape, operand.shape, self._size) is not None
        if not fits:
            raise Miss(node, "its statistic is broadcast along another axis than the one it reduces")
        return grain

    def _apply(self, node: Node, operands: list[Term | float]) -> Term:
        first, kind = operands[0], node.kind
        held = F32 if node.is_float else I1 if node.element == "i1" else I32
        if kind is Kind.CAST and isinstance(first, Term):
            return self.converted(first, node.element)
        if kind is Kind.BITCAST and isinstance(first, Term):
            return self.add("arith.bitcast", held, first)
        if kind is Kind.NOT and held is I1:
            return self.add("arith.xori", I1, first, 1)
        if kind in _RELATIONS:
            return self._compare(node, operands)
        values = operands[kind is Kind.SELECT :]
        if any(
            each.element is not held if isinstance(each, Term) else held is not F32 and each % 1
            for each in values
        ):
            raise _unknown(node)
        if kind is Kind.SELECT and isinstance(first, Term) and first.element is I1:
            return self._wrapped(self.add("arith.select", held, *operands), node.element)
        if held is F32:
            return self._float(node, operands)
        is_shift = kind in (Kind.SHIFT_LEFT, Kind.SHIFT_RIGHT)
        op = _LOGICAL_OPS.get(kind) or (held is I32 and _INTEGER_OPS.get(kind))
        if not op or (is_shift and operands[1] not in range(_RANGES[node.element].bits)):
            raise _unknown(node)
        return self._wrapped(self.add(op, held, *operands), node.element)

    def _float(self, node: Node, operands: list[Term | float]) -> Term:
        # A select that picks a constant bound is a clamp, as it is for `norm.quant`.
        if node.is_loose and not (node.kind in (Kind.MAX, Kind.MIN) and node.with_constant()):
            raise _unknown(node)
        if node.kind in ARITHMETIC:
            return self.add(node.kind.value, F32, *operands)
        match node.kind, operands:
            case Kind.POW, [2, exponent]:
                return self.add("math.exp2", F32, exponent)
            case Kind.POW, [base, -1]:
                return self.add("arith.divf", F32, 1.0, base)
            case Kind.POW, [base, exponent] if exponent in _POWERS:
                return self.add(_POWERS[exponent], F32, base)
        raise _unknown(node)

    def _compare(self, node: Node, operands: list[Term | float]) -> Term:
        """Translates a comparison, unless PyTorch would first round or wrap one of its operands."""
        elements = {each.element for each, term in zip(node.operands, operands) if isinstance(term, Term)}
        element = elements.pop()
        if (
            elements
            or element == "i1"
            or not all(isinstance(n, Term) or _is_exact(n, element) for n in operands)
        ):
            raise Miss(node, "it compares values of two types")
        relation = _RELATIONS[node.kind]
        if element in _RANGES:
            predicate = arith.CmpIPredicate[relation if relation == "eq" else f"s{relation}"]
            return self.add("arith.cmpi", I1, *operands, predicate=predicate)
        predicate = arith.CmpFPredicate[f"{'U' if node.holds_for_nan else 'O'}{relation.upper()}"]
        return self.add("arith.cmpf", I1, *operands, predicate=predicate)

    def _equal(self, term: Term, number: float) -> Term:
        if term.element is F32:
            return self.add("arith.cmpf", I1, term, number, predicate=arith.CmpFPredicate.OEQ)
        return self.add("arith.cmpi", I1, term, number, predicate=arith.CmpIPredicate.eq)


def _is_exact(number: float, element: str) -> bool:
    """Returns whether every device compares a tensor of `element` with `number` as if both were f32."""
    if element in _RANGES:
        return number % 1 == 0 and _RANGES[element].min <= number <= _RANGES[element].max
    return element == "f32" or rounded(number, element) == number


def _unknown(node: Node) -> Miss:
    return Miss(
        node, f"its scale or the scaled values pass through {label(node.op)}, which no kernel computes"
    )
