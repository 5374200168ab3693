"""Seeded draws from the product of norms, adds, formats, granularities, epilogues, widths and strides."""

import random

import pytest
from harness import inputs_for, spread

from norm_mlir.dialect.types import CODES

WIDTHS = (32, 96, 128, 384, 1024, 2880, 4096, 7168, 8192, 20480, 70016)
EPS = "eps = 1.0e-6 : f32"


class Draw:
    """A random program, built an op at a time."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.columns = self.pick(*WIDTHS)
        self.leading = self.pick("?", "?", "?x3")
        self.arguments, self.lines, self.results = [], [], []

    def pick(self, *choices):
        return self.random.choice(choices)

    def rows(self, element, last=None):
        return f"tensor<{self.leading}x{last or self.columns}x{element}>"

    def argument(self, type_):
        self.arguments.append((f"%a{len(self.arguments)}", type_))
        return self.arguments[-1]

    def op(self, name, operands, types, *attributes):
        values = [(f"%v{len(self.lines)}_{i}", type_) for i, type_ in enumerate(types)]
        self.lines.append(
            f'{", ".join(name for name, _ in values)} = "{name}"({", ".join(name for name, _ in operands)})'
            f" {{{', '.join(filter(None, attributes))}}} : ({', '.join(type_ for _, type_ in operands)})"
            f" -> ({', '.join(types)})"
        )
        return values

    def text(self):
        types = ", ".join(type_ for _, type_ in self.results)
        signature = f"({', '.join(f'{name}: {type_}' for name, type_ in self.arguments)}) -> ({types})"
        body = "\n".join([*self.lines, f"return {', '.join(name for name, _ in self.results)} : {types}"])
        return f"func.func @f{signature} {{\n{body}\n}}"


def draw_norm(draw, x, element):
    if draw.pick(True, False):
        residual = draw.argument(draw.rows(draw.pick(element, "f32")))
        (x,) = draw.op("norm.fused_add", [x, residual], [draw.pick(residual[1], draw.rows("f32"))])
        draw.results += draw.pick([], [x])
    column = f"tensor<{draw.columns}x{draw.pick(element, 'f32')}>"
    affine = [draw.argument(column) for _ in range(draw.pick(0, 1, 1, 2))]
    options = draw.pick(
        "", "", f"round_before_weight = {element}", "weight_offset = 1.0 : f32" * bool(affine)
    )
    name, result = draw.pick("norm.rmsnorm", "norm.layernorm"), draw.rows(draw.pick(element, "f32"))
    (y,) = draw.op(name, [x, *affine], [result], EPS, options)
    if epilogue := draw.pick(None, None, "math.tanh", "math.erf", "math.exp", "math.absf"):
        (gate,) = draw.op(epilogue, [draw.argument(result)], [result])
        (y,) = draw.op(draw.pick("arith.mulf", "arith.addf", "arith.maximumf"), [y, gate], [result])
    draw.results += draw.pick([], [], [y])
    return y


def draw_quant(draw, y):
    codes = draw.pick(*CODES).name
    granularity = draw.pick("static", "row", "group", *(["mx", "mx"] if codes != "i8" else []))
    rounding = draw.pick("", 'rounding = "toward_zero"') if codes == "i8" else ""
    if granularity == "static":
        return draw.op("norm.quant_static", [y, draw.argument("tensor<1xf32>")], [draw.rows(codes)], rounding)
    smooth = [draw.argument(f"tensor<{draw.columns}xf32>") for _ in range(draw.pick(0, 1))]
    group = {"row": draw.columns, "mx": 32}.get(granularity) or draw.pick(
        *(size for size in (16, 32, 64, 128) if draw.columns % size == 0)
    )
    layouts = ["", ', "column_major"', *([', "shuffled"'] * (draw.leading == "?" and group < draw.columns))]
    scale = draw.rows(
        ("f8E8M0FNU" if granularity == "mx" else "f32") + draw.pick(*layouts), draw.columns // group
    )
    bound = draw.pick("", "", "amax_max = 1.5 : f32", "amax_min = 2.0 : f32")
    if granularity == "mx":
        rule = f'scale_rule = "{draw.pick("round_up", "even", "floor")}"'
    else:
        rule = draw.pick("", "scale_min = 0.01 : f32")
    return draw.op("norm.quant", [y, *smooth], [draw.rows(codes), scale], rounding, bound, rule)


@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(40, 300))]
)
@pytest.mark.sampled
def test_a_drawn_combination_is_one_exact_kernel(machine, seed):
    draw = Draw(seed)
    element = draw.pick("bf16", "bf16", "f16", "f32")
    x = draw.argument(draw.rows(element))
    draw.results += draw_quant(draw, draw_norm(draw, x, element) if draw.pick(*[True] * 7, False) else x)
    text, (offset, gap) = draw.text(), draw.pick((0, 0), (0, 0), (0, 64), (8, 8), (1, 2))
    arguments = inputs_for(text, machine.rows(150_000 // draw.columns, 3 * draw.columns), seed=seed)
    machine.check(text, *(spread(argument, offset, gap) for argument in arguments))
    assert machine.name == "cpu" or len(machine.launches) == 1
