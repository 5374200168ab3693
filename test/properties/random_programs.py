"""Random functions of norm ops, with arguments to call them on.

Every choice is made by `pick(options)`, and the simplest option stands first.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from norm_mlir.dialect.types import ELEMENTS

_FLOATS = ("f32", "bf16", "f16", "bf16")
_CODES = ("i8", "f8E4M3FN", "f8E4M3FNUZ", "f8E5M2", "f8E5M2FNUZ", "f4E2M1FN")
_BATCHES = (2, 1, 3, 5, 0, 1, 4, 7, 17, 33, 70, 260)
_LENGTHS = (
    8,
    1,
    2,
    3,
    6,
    14,
    20,
    31,
    32,
    64,
    64,
    96,
    100,
    128,
    128,
    160,
    255,
    256,
    384,
    768,
    1001,
    1024,
    2050,
    4096,
    5120,
)
_LONG = (8191, 8192, 12288, 16384, 20480, 33001, 40960)
_MOST_ELEMENTS = 90_000


class Axis(NamedTuple):
    size: int
    is_static: bool = True

    def __str__(self):
        return str(self.size) if self.is_static else "?"


_ONE = Axis(1)


@dataclass(frozen=True)
class Value:
    shape: tuple[Axis, ...]
    element: str
    layout: str = ""
    name: str = ""

    @property
    def type(self):
        encoding = f', "{self.layout}"' if self.layout else ""
        return f"tensor<{'x'.join([*map(str, self.shape), self.element])}{encoding}>"


@dataclass(frozen=True)
class Case:
    text: str
    arguments: tuple[tuple[Value, str], ...]
    """Each with its role, which decides the numbers that it gets."""
    shape: tuple[int, ...]

    def __repr__(self):
        return f"{self.text}\non rows of {self.shape}"

    def arrays(self, seed):
        generator, arrays = np.random.default_rng(seed), []
        for value, role in self.arguments:
            numbers = generator.standard_normal([axis.size for axis in value.shape])
            if role == "slots":  # They are distinct, and some may lie before or after the cache.
                numbers = generator.permutation(numbers.size + 4)[: numbers.size].reshape(numbers.shape) - 1
            if role == "positive":
                numbers = 0.05 + np.abs(numbers)
            arrays.append(
                np.array(4 * numbers if role == "positions" else numbers, ELEMENTS[value.element].dtype)
            )
        return arrays


def random_case(pick):
    """One to four ops, most of which take the result of an earlier one."""
    length = pick(pick((_LENGTHS,) * 7 + (_LONG,)))
    shape = [Axis(length, pick((True, True, True, False)))]
    is_image = shape[0].is_static and length > 1 and pick((False,) * 7 + (True,))
    for axis in range(3 if is_image else pick((1, 1, 1, 2, 2, 0, 3))):
        room = _MOST_ELEMENTS // math.prod(axis.size or 1 for axis in shape)
        in_group = is_image and axis < 2
        sizes = [size for size in _BATCHES if in_group <= size <= room]
        shape.insert(0, Axis(pick(sizes), in_group or pick((False, False, True))))
    function = _Function(pick, tuple(shape), is_image)
    for _ in range(pick((1, 2, 2, 3, 3, 4))):
        function.add_op()
    return Case(function.text(), tuple(function.arguments), tuple(axis.size for axis in shape))


class _Function:
    def __init__(self, pick, shape, is_image):
        self._is_image = is_image
        self._pick, self._shape, self._per_row = pick, shape, (*shape[:-1], _ONE)
        self.arguments, self._lines, self._results, self._read = [], [], [], set()
        self._rows, self._weights, self._statistics = [], [], []

    def add_op(self):
        length, is_static = self._shape[-1]
        choices = [self._forward, self._add, self._quant, self._backward] * 2
        choices += [self._forward, self._backward, self._quant_static, self._amax]
        choices += [self._rope, self._rotate, self._turn] * (is_static and length % 2 == 0 and length <= 1024)
        choices += [self._marked, *[self._l2norm, self._slice] * is_static]
        choices += [self._store] * (is_static and length > 1 and len(self._shape) > 1)
        choices += [self._groupnorm] * (len(choices) * self._is_image)
        self._pick(choices)()
        if self._results[-1] in self._rows and self._sometimes():
            self._rows.append(self._keep(self._elementwise(self._rows[-1])))

    def text(self):
        wanted = {True: (False, False, True), False: (True, True, True, True, False)}
        returned = [v for v in self._results if self._pick(wanted[v in self._read])] or self._results[-1:]
        if self._pick((False,) * 9 + (True,)):
            returned.append(self._pick([*returned, self.arguments[0][0]]))
        returned = returned[:: self._pick((1, -1))]
        arguments = ", ".join(f"{value.name}: {value.type}" for value, _ in self.arguments)
        lines = [*self._lines, f"return {_names(returned)} : {_types(returned)}"]
        return "\n  ".join([f"func.func @f({arguments}) -> ({_types(returned)}) {{", *lines]) + "\n}"

    def _sometimes(self):
        return self._pick((False, False, False, True))

    def _options(self, **choices):
        return [f"{name} = {self._pick(values)}" for name, values in choices.items() if self._sometimes()]

    def _argument(self, shape, element=None, role="any"):
        value = Value(shape, element or self._pick(_FLOATS), name=f"%a{len(self.arguments)}")
        self.arguments.append((value, role))
        return value

    def _op(self, name, operands, results, attributes=()):
        results = [replace(value, name=f"%v{len(self._lines)}_{i}") for i, value in enumerate(results)]
        self._lines.append(
            f'{_names(results)} = "{name}"({_names(operands)}) {{{", ".join(attributes)}}}'
            f" : ({_types(operands)}) -> ({_types(results)})"
        )
        self._read.update(operands)
        return results

    def _keep(self, *values):
        self._results += values
        return values[0]

    def _new_rows(self):
        return Value(self._shape, self._pick(_FLOATS))

    def _some_rows(self, fresh=1):
        """`fresh` weighs a new argument against the latest result and any earlier value."""
        source = self._pick(["latest", "latest", "latest", "any", *["new"] * fresh]) if self._rows else "new"
        if source != "new":
            return self._rows[-1] if source == "latest" else self._pick(self._rows)
        self._rows.insert(0, value := self._argument(self._shape, role="rows"))
        return self._elementwise(value) if self._pick((False,) * 7 + (True,)) else value

    def _shared(self, last):
        """A shape that broadcasts to the rows', such as one weight for each head."""
        rank = self._pick((0, 0, *range(len(self._shape))))
        leading = self._shape[len(self._shape) - 1 - rank : -1]
        return (*(self._pick((axis, _ONE)) for axis in leading), last)

    def _weight(self):
        if self._weights and self._pick((False, True)):
            return self._pick(self._weights)
        shape = self._shared(self._shape[-1])
        if self._sometimes():  # A size may be static in the weight alone, or in x alone.
            shape = tuple(Axis(size, is_static if size == 1 else not is_static) for size, is_static in shape)
        self._weights.append(self._argument(shape))
        return self._weights[-1]

    def _weight_options(self, weight):
        return self._options(weight_offset=["1.0 : f32"], round_before_weight=_FLOATS) if weight else []

    def _forward(self):
        norm, x, affine = self._pick(("rmsnorm", "layernorm")), self._some_rows(), self._pick((1, 1, 0, 2))
        weight = [self._weight()] if affine else []
        bias = [self._argument(weight[0].shape, weight[0].element)] if affine == 2 else []
        saved = [Value(self._per_row, "f32")] * self._pick((0, 1 + (norm == "layernorm")))
        attributes = [
            f"eps = {self._pick(('1.0e-5', '1.0e-6', '0.25'))} : f32",
            *self._weight_options(weight),
        ]
        y, *saved = self._op(f"norm.{norm}", [x, *weight, *bias], [self._new_rows(), *saved], attributes)
        self._rows.append(self._keep(y, *saved))
        self._statistics += [(x, *saved)] if saved else []

    def _backward(self):
        dy = self._some_rows()
        if self._statistics and self._pick((True, True, False)):
            x, *saved = self._pick(self._statistics)
        else:
            x, roles = self._some_rows(fresh=8), self._pick((["positive"], ["any", "positive"]))
            saved = [self._argument(self._per_row, "f32", role) for role in roles]
        weight = [] if self._pick((False,) * 5 + (True,)) else [self._weight()]
        sums = [Value(weight[0].shape, self._pick(_FLOATS))] * self._pick((1, 2, 2, 1, 0)) if weight else []
        name = f"norm.{'layernorm' if saved[1:] else 'rmsnorm'}_backward"
        dx, *sums = self._op(
            name, [dy, x, *saved, *weight], [self._new_rows(), *sums], self._weight_options(weight)
        )
        self._keep(*sums, dx)
        self._rows.append(dx)
        self._weights += sums
        if sums and self._sometimes():  # As when gradients are accumulated.
            operands = [self._pick(sums), self._argument(sums[0].shape)]
            self._keep(*self._op("norm.fused_add", operands, [Value(sums[0].shape, self._pick(_FLOATS))]))

    def _add(self):
        operands = [self._some_rows(), self._some_rows(fresh=8)]
        self._rows.append(self._keep(*self._op("norm.fused_add", operands, [self._new_rows()])))

    def _codes(self):
        element = self._pick(_CODES if self._shape[-1].size % 2 == 0 else _CODES[:-1])
        rounding = {"rounding": ['"toward_zero"']} if element == "i8" else {}
        return Value(self._shape, element), self._options(qmax=["4.0 : f32"], **rounding)

    def _quant(self):
        (length, is_static), (codes, attributes) = self._shape[-1], self._codes()
        operands = [self._some_rows(), *([self._weight()] if self._sometimes() else [])]
        scale = Value(self._per_row, "f32")
        sizes = [
            size
            for size in (32, 128, 2, 3, 5, 7, 12, 16, 64, 96, 256)
            if (length % size == 0 or (is_static and size.bit_count() == 1)) and size < length
        ]
        if sizes and self._pick((False, True, True)):
            size = self._pick(sizes)
            layouts = [
                "",
                "",
                "column_major",
                *["shuffled", "swizzled"] * (is_static and len(self._shape) == 2),
            ]
            groups = (*self._shape[:-1], Axis(-(-length // size), is_static))
            scale = Value(groups, self._pick(("f32", "f8E8M0FNU", "f8E4M3FN")), self._pick(layouts))
            attributes.append(f"group_size = {size}")
        if scale.element == "f32":
            attributes += self._options(scale_min=["1.0e-3 : f32"], zero_scale=["0.0 : f32"])
        elif scale.element == "f8E8M0FNU":
            attributes += self._options(scale_rule=['"floor"', '"even"'])
        attributes += self._options(amax_min=["0.3 : f32"], amax_max=["1.3 : f32"])
        self._keep(*self._op("norm.quant", operands, [codes, scale], attributes))

    def _quant_static(self):
        x, (codes, attributes) = self._some_rows(), self._codes()
        scale = self._argument((_ONE,) * self._pick((1, 0, len(self._shape))), "f32", "positive")
        self._keep(*self._op("norm.quant_static", [x, scale], [codes], attributes))

    def _amax(self):
        (length, is_static), x = self._shape[-1], self._some_rows()
        sizes = [size for size in (32, 4, 128) if is_static and length % size == 0 and size < length]
        size = self._pick([None, *sizes])
        amax = Value((*self._shape[:-1], Axis(length // size if size else 1)), x.element)
        (amax,) = self._op("norm.amax", [x], [amax])
        (wide,) = self._op("norm.broadcast", [amax], [x], [f"group_size = {size}"] if size else [])
        (scaled,), (codes, attributes) = self._op("arith.mulf", [x, wide], [x]), self._codes()
        self._keep(amax, *self._op("norm.quant_static", [scaled], [codes], attributes))

    def _rope(self):
        x, length = self._some_rows(), self._shape[-1].size
        turned = self._pick((length, length, max(length // 4 * 2, 2), 2))
        table = self._argument((Axis(self._pick((6, 1)), self._pick((False, True))), Axis(turned)))
        positions = self._argument(self._shared(_ONE), self._pick(("i64", "i32")), "positions")
        style = self._options(style=['"interleaved"'])
        self._rows.append(
            self._keep(*self._op("norm.rope", [x, table, positions], [self._new_rows()], style))
        )

    def _rotate(self):
        x = self._some_rows()
        self._rows.append(
            self._keep(*self._op("norm.rotate", [x], [x], self._options(style=['"interleaved"'])))
        )

    def _turn(self):
        x, length = self._some_rows(), self._shape[-1].size
        width = self._pick((length, length, max(length // 4 * 2, 2), 2))
        attributes = [f"start = {self._pick((0, length - width, (length - width) // 2))}", f"width = {width}"]
        attributes += self._options(
            style=['"interleaved"', '"deinterleaved"'],
            negate=['"second"', '"neither"'],
            round_products=_FLOATS,
        )
        ways = [(width, "c"), (width // 2, f"c mod {width // 2}"), (width // 2, "c floordiv 2")]
        tables = []
        for role in ("cos", "sin"):
            size, column = self._pick([*ways, (2 * width, "c * 2 + 1"), (length, "c")])
            tables.append(self._argument(self._shared(Axis(size))))
            attributes.append(f"{role}_columns = affine_map<(c) -> ({column})>")
        self._rows.append(self._keep(*self._op("norm.turn", [x, *tables], [self._new_rows()], attributes)))

    def _marked(self):
        x = self._elementwise(self._some_rows())
        self._rows.append(self._keep(*self._op("norm.rows", [x], [x])))

    def _slice(self):
        step, start = self._pick((2, 2, 1, 3)), self._pick((0, 1, 5))
        length = start + (self._shape[-1].size - 1) * step + self._pick((1, 2, 3))
        x = self._argument((*self._shape[:-1], Axis(length)))
        results, attributes = [Value(self._shape, x.element)], [f"start = {start}", f"step = {step}"]
        self._rows.append(self._keep(*self._op("norm.slice", [x], results, attributes)))

    def _store(self):
        x, (*leading, length) = self._some_rows(), self._shape
        axis, page = self._pick(range(len(leading))), self._pick((None, 2, 3))
        tokens, is_static = leading[axis].size, self._pick((False, True))
        slots = (
            [Axis(tokens // page + 1, is_static), Axis(page, False)]
            if page
            else [Axis(tokens + 1, is_static)]
        )
        run = self._pick([None, None, *(n for n in (1, 2, 8) if length.size % n == 0 and n < length.size)])
        row = [Axis(length.size // run), Axis(run)] if run else [length]
        cache = self._argument((*leading[:axis], *slots, *leading[axis + 1 :], *row), x.element)
        places = (leading[axis], *[_ONE] * (len(leading) - axis))
        index = self._argument(places, self._pick(("i64", "i32")), "slots")
        self._keep(*self._op("norm.store", [x, cache, index], [cache], [f"axis = {axis}"]))

    def _l2norm(self):
        x, weight = self._some_rows(), [self._weight()] if self._pick((False, True)) else []
        attributes = [self._pick(("floor = 1.0e-12 : f32", "eps = 1.0e-6 : f32", "floor = 8.0 : f32"))]
        attributes += self._options(gain=["11.3 : f32"]) + self._weight_options(weight)
        self._rows.append(self._keep(*self._op("norm.l2norm", [x, *weight], [self._new_rows()], attributes)))

    def _groupnorm(self):
        x, length = self._some_rows(), self._shape[-1].size
        runs = self._pick([count for count in (1, 2, 3, 8, length) if length % count == 0])
        shape, element = self._shared(Axis(runs)), self._pick(_FLOATS)
        affine = [self._argument(shape, element) for _ in range(self._pick((2, 1, 0)))]
        results = self._op("norm.groupnorm", [x, *affine], [self._new_rows()], ["eps = 1.0e-5 : f32"])
        self._rows.append(self._keep(*results))

    def _elementwise(self, x):
        def other():
            shape = self._pick((self._shape, self._shared(self._shape[-1]), self._shared(_ONE), ()))
            value = self._argument(shape, x.element)
            return value if shape == self._shape else self._op("norm.broadcast", [value], [x])[0]

        unary = ("arith.negf", "math.tanh", "math.erf", "math.roundeven", "math.floor")
        name = self._pick(("arith.mulf", "arith.addf", "arith.maximumf", "math.fma", "arith.select", *unary))
        if name == "arith.select":
            truth = self._op("arith.cmpf", [x, other()], [Value(x.shape, "i1")], ["predicate = 2"])
            return self._op(name, [*truth, x, other()], [x])[0]
        count = 0 if name in unary else 2 if name == "math.fma" else 1
        return self._op(name, [x, *(other() for _ in range(count))], [x])[0]


def _names(values):
    return ", ".join(value.name for value in values)


def _types(values):
    return ", ".join(value.type for value in values)
