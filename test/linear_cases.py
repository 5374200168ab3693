"""Builds functions of linear layers for the tests, and inputs for them."""

import numpy as np

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.building import RowBuilder, build_function, build_op
from norm_mlir.dialect.context import session, verify
from norm_mlir.dialect.types import BF16, ELEMENTS, F32, I8, Tensor, per_row


class Layer:
    """A function @f that is built op by op. Each `argument` comes with a random array for it."""

    def __init__(self, rows, element=BF16, dynamic=True, seed=0):
        self.rows, self.element = rows if isinstance(rows, tuple) else (rows,), element
        self.leading = (None,) * len(self.rows) if dynamic else self.rows
        self.arrays, self._random = [], np.random.default_rng(seed)

    def build(self, body):
        """Returns the function's text and its arguments. `body` maps this object to the results."""
        with session():
            module = ir.Module.create()

            def inside(_):
                self._block = ir.InsertionPoint.current.block
                return body(self)

            function = build_function(module, "f", [], inside)
            signature = ir.FunctionType.get([a.type for a in self._block.arguments], function.type.results)
            function.attributes["function_type"] = ir.TypeAttr.get(signature)
            verify(module.operation)
            return str(module), self.arrays

    def argument(self, shape, element=None, declared=None, scale=1.0, mean=0.0):
        element = element or self.element
        values = np.asarray(self._random.standard_normal(shape) * scale + mean)
        self.arrays.append(
            (np.clip(values * 40, -128, 127) if element is I8 else values).astype(element.dtype)
        )
        return self._block.add_argument(Tensor(declared or shape, element).type, ir.Location.unknown())

    def x(self, length, element=None):
        return self.argument((*self.rows, length), element, (*self.leading, length))

    def linear(self, x, width, weight=None, bias=False, result=None):
        length, weight = Tensor.of(x).shape[-1], weight or self.element
        operands = [x, self.argument((width, length), weight, scale=length**-0.5 if weight.size > 1 else 1)]
        operands += [self.argument((width,))] if bias else []
        return build_op(ops.Linear, operands, [Tensor((*self.leading, width), result or self.element)], {})[0]

    def scaled(self, x, width, weight, row_scale=None):
        """A product with codes, times a scale for each column and perhaps one for each row."""
        y, rows = self.linear(x, width, weight, result=F32), RowBuilder((*self.leading, width))
        for scale in (row_scale, self.argument((width,), F32, scale=0.001, mean=0.01)):
            y = y if scale is None else rows.apply("arith.mulf", y, rows.spread(scale))
        return rows.converted(y, self.element)

    def norm(self, x, kind=ops.RMSNorm, **attributes):
        length = Tensor.of(x).shape[-1]
        affine = [self.argument((length,), mean=1.0, scale=0.2) for _ in range(1 + (kind is ops.LayerNorm))]
        return build_op(kind, [x, *affine], [Tensor.of(x)], {"eps": 1e-6, **attributes})[0]

    def add(self, x, other=None):
        other = self.x(Tensor.of(x).shape[-1]) if other is None else other
        return build_op(ops.FusedAdd, [x, other], [Tensor.of(x)], {})[0]

    def quant(self, x, codes):
        shape = Tensor.of(x).shape
        return build_op(ops.Quant, [x], [Tensor(shape, codes), Tensor(per_row(shape), F32)], {})

    def swiglu(self, gate, up):
        rows = RowBuilder(Tensor.of(gate).shape)
        return rows.apply(
            "arith.mulf", rows.converted(rows.silu(gate), self.element), up, element=self.element
        )


def plain(f, k, n):
    return [f.linear(f.x(k), n)]


def biased(f, k, n):
    return [f.linear(f.x(k), n, bias=True)]


def projection(f, k, n):
    return [f.add(f.linear(f.x(k), n))]


def qkv(f, k, n):
    y = f.norm(f.x(k), round_before_weight=f.element)
    return [f.linear(y, width) for width in (n, n // 4 + 1, n // 4 + 1)]


def gate_up(f, k, n):
    y = f.norm(f.x(k), round_before_weight=f.element)
    return [f.swiglu(f.linear(y, n), f.linear(y, n))]


def add_layernorm(f, k, n):
    y = f.norm(total := f.add(f.x(k)), ops.LayerNorm)
    return [total, y, f.linear(y, n, bias=True)]


def weight_only(codes):
    return lambda f, k, n: [f.scaled(f.x(k), n, ELEMENTS[codes])]


def quantised(codes):
    def body(f, k, n):
        q, scale = f.quant(f.norm(f.x(k)), ELEMENTS[codes])
        return [f.scaled(q, n, ELEMENTS[codes], scale), q, scale]

    return body


def of_codes(codes):
    def body(f, k, n):
        scale = f.argument((*f.rows, 1), F32, (*f.leading, 1))
        return [f.scaled(f.x(k, ELEMENTS[codes]), n, ELEMENTS[codes], scale)]

    return body


PROGRAMS = {
    **{body.__name__: body for body in (plain, biased, projection, qkv, gate_up, add_layernorm)},
    "int8_weight": weight_only("i8"),
    "fp8_weight": weight_only("f8E4M3FN"),
    "int8": quantised("i8"),
    "fp8": quantised("f8E4M3FN"),
    "fnuz": quantised("f8E4M3FNUZ"),
    "e5m2_codes": of_codes("f8E5M2"),
}


def case(name, rows, k, n, **options):
    """Returns the text of one of `PROGRAMS`, and its arguments."""
    return Layer(rows, **options).build(lambda f: PROGRAMS[name](f, k, n))
