"""Elementwise ops join the kernel of the norm ops that they touch."""

import math

import numpy as np
import pytest
from harness import BF16, inputs_for

from norm_mlir.dialect import elementwise

FUSIONS = {
    "gate_before": """
        %g = call @silu(%z) : (!t) -> !t
        %h = arith.mulf %x, %g : !t
        %y = "norm.rmsnorm"(%h, %w) {eps = 1.0e-6 : f32} : (!t, !w) -> !t""",
    "gate_after": """
        %n = "norm.rmsnorm"(%x, %w) {eps = 1.0e-6 : f32} : (!t, !w) -> !t
        %g = call @silu(%z) : (!t) -> !t
        %y = arith.mulf %n, %g : !t""",
    "adaln": """
        %n = "norm.layernorm"(%x) {eps = 1.0e-6 : f32} : (!t) -> !t
        %one = arith.constant 1.0 : bf16
        %ones = "norm.broadcast"(%one) : (bf16) -> !batch
        %gain = arith.addf %ones, %b : !batch
        %gains = "norm.broadcast"(%gain) : (!batch) -> !t
        %shifts = "norm.broadcast"(%b) : (!batch) -> !t
        %scaled = arith.mulf %n, %gains : !t
        %y = arith.addf %scaled, %shifts : !t""",
    "scaled_residual": """
        %alpha = arith.constant 0.22 : bf16
        %alphas = "norm.broadcast"(%alpha) : (bf16) -> !t
        %branch = arith.mulf %x, %alphas fastmath<fast> : !t
        %sum = "norm.fused_add"(%branch, %z) : (!t, !t) -> !t
        %y = "norm.rmsnorm"(%sum, %w) {eps = 1.0e-6 : f32} : (!t, !w) -> !t""",
    "bias_before_and_f32_residual": """
        %bias = "norm.broadcast"(%w) : (!w) -> !t
        %wide = arith.extf %z : !t to !f
        %biased = "norm.fused_add"(%x, %bias) : (!t, !t) -> !f
        %sum = "norm.fused_add"(%biased, %wide) : (!f, !f) -> !f
        %y = "norm.layernorm"(%sum, %w) {eps = 1.0e-6 : f32} : (!f, !w) -> !t""",
    "swiglu_quant_and_back": """
        %g = call @silu(%z) : (!t) -> !t
        %h = arith.mulf %x, %g : !t
        %q, %scale = "norm.quant"(%h) : (!t) -> (!q, !row)
        %root = math.sqrt %scale : !row
        %roots = "norm.broadcast"(%root) : (!row) -> !f
        %codes = arith.sitofp %q : !q to !f
        %back = arith.mulf %codes, %roots : !f
        %y = arith.truncf %back : !f to !t""",
}

SILU = """%wide_z = arith.extf %z : !t to !f
        %minus = arith.negf %wide_z : !f
        %exp = math.exp %minus : !f
        %one = arith.constant 1.0 : f32
        %ones = "norm.broadcast"(%one) : (f32) -> !f
        %sum = arith.addf %exp, %ones : !f
        %silu = arith.divf %wide_z, %sum : !f
        %g = arith.truncf %silu : !f to !t"""


@pytest.mark.parametrize("columns", [1, 72, 4096, 40001])
@pytest.mark.parametrize("name", FUSIONS)
@pytest.mark.sampled
def test_a_fusion_is_one_kernel(machine, name, columns):
    text = f"""
    !t = tensor<?x?x{columns}xbf16>
    !f = tensor<?x?x{columns}xf32>
    !q = tensor<?x?x{columns}xi8>
    !w = tensor<{columns}xbf16>
    !batch = tensor<?x1x{columns}xbf16>
    !row = tensor<?x?x1xf32>
    func.func @f(%x: !t, %z: !t, %w: !w, %b: !batch) -> !t {{
      {FUSIONS[name].replace("%g = call @silu(%z) : (!t) -> !t", SILU)}
      return %y : !t
    }}"""
    machine.check(text, *inputs_for(text, rows=3))


def after_an_add(line, operands, result, columns):
    """@f, which computes `line` on %a, %b and %c, and joins it to a norm op that changes nothing."""
    types = [f"tensor<?x{columns}x{element}>" for element in (*operands, result, "f32", "i1")]
    *inputs, output, wide, truth = types
    body = line.format(a=inputs[0], r=output)
    widen = "arith.cmpf ord, %r, %r" if "f" in result else "arith.cmpi eq, %r, %r"
    arguments = ", ".join(f"%{name}: {type_}" for name, type_ in zip("abc", inputs))
    return f"""
    func.func @f({arguments}) -> ({output}, {wide}) {{
      %r = {body}
      %any = {widen} : {output}
      %wide = arith.uitofp %any : {truth} to {wide}
      %sum = "norm.fused_add"(%wide, %wide) : ({wide}, {wide}) -> {wide}
      return %r, %sum : {output}, {wide}
    }}"""


@pytest.mark.parametrize("name", [*elementwise.ERROR_BOUNDS, "math.sqrt"])
def test_the_error_bound_of_each_function(machine, name):
    generator = np.random.default_rng(0)
    anywhere = generator.integers(0, 1 << 32, 40960, np.uint32).view(np.float32)
    specials = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-45, 88.7, 88.8, -87.4, -103.9, 3.4e38, 4, 10, 0.5]
    ranges = [generator.uniform(*limits, 16380) for limits in ((-2, 2), (0.5, 1.5), (-6, 6), (-110, 95))]
    x = np.concatenate([anywhere, np.concatenate([specials, *ranges]).astype(np.float32)]).reshape(-1, 4096)
    y, _ = machine.run(after_an_add(f"{name} %a : {{a}}", ["f32"], "f32", 4096), x)
    functions = {"rsqrt": lambda x: 1 / np.sqrt(x), "erf": np.vectorize(math.erf)}
    with np.errstate(all="ignore"):
        exact = (functions.get(name[5:]) or getattr(np, name[5:]))(x.astype(np.float64))
        rounded = exact.astype(np.float32)
        close = np.abs(y - exact) <= elementwise.ERROR_BOUNDS.get(name, 0) * np.abs(exact) + 2.0**-149
    assert np.where(
        np.isfinite(rounded), close | (y == rounded), (y == rounded) | np.isnan(y) & np.isnan(rounded)
    ).all()
    assert np.array_equal(np.signbit(y[rounded == 0]), np.signbit(rounded[rounded == 0]))


def test_powers_of_two_are_exact(machine):
    exponents = np.arange(-149, 128, dtype=np.float32)[None]
    powers = np.exp2(exponents.astype(np.float64)).astype(np.float32)
    for name, x, expected in (("exp2", exponents, powers), ("log2", powers, exponents)):
        y, _ = machine.run(after_an_add(f"math.{name} %a : {{a}}", ["f32"], "f32", x.size), x)
        assert np.array_equal(y, expected)


def lines():
    for name in ("addf", "subf", "mulf", "divf", "remf", "maximumf", "minimumf", "maxnumf", "minnumf"):
        yield f"arith.{name} %a, %b : {{a}}", ["bf16", "bf16"], "bf16"
    for name in ("arith.negf", "math.absf", "math.roundeven", "math.floor", "math.ceil"):
        yield f"{name} %a : {{a}}", ["f16"], "f16"
    integers = [
        "addi",
        "subi",
        "muli",
        "andi",
        "ori",
        "xori",
        "maxsi",
        "minsi",
        "maxui",
        "minui",
        "shli",
        "shrsi",
        "shrui",
    ]
    for position, name in enumerate([*integers, *sorted(name[6:] for name in elementwise.DIVISIONS)]):
        element = ("i32", "i8", "i16")[position % 3]
        yield f"arith.{name} %a, %b : {{a}}", [element, element], element
    for name, source, result in [
        ("extf", "f16", "f32"),
        ("truncf", "f32", "bf16"),
        ("convertf", "f16", "bf16"),
        ("extsi", "i8", "i64"),
        ("extui", "i8", "i32"),
        ("trunci", "i64", "i16"),
        ("sitofp", "i16", "bf16"),
        ("uitofp", "i8", "f32"),
        ("fptosi", "bf16", "i32"),
        ("fptoui", "f32", "i16"),
        ("bitcast", "bf16", "i16"),
    ]:
        yield f"arith.{name} %a : {{a}} to {{r}}", [source], result
    yield "arith.cmpf ult, %a, %b : {a}", ["bf16", "bf16"], "i1"
    yield "arith.cmpi ult, %a, %b : {a}", ["i8", "i8"], "i1"
    yield "arith.select %a, %b, %c : {a}, {r}", ["i1", "bf16", "bf16"], "bf16"
    yield "math.fma %a, %b, %c : {a}", ["f32"] * 3, "f32"


def test_every_op_has_a_case():
    assert {line.split()[0] for line, _, _ in lines()} | {
        *elementwise.ERROR_BOUNDS,
        "math.sqrt",
    } == elementwise.NAMES


@pytest.mark.parametrize(
    ("line", "operands", "result"), list(lines()), ids=[line.split()[0] for line, _, _ in lines()]
)
@pytest.mark.sampled
def test_each_op(machine, line, operands, result):
    text = after_an_add(line, operands, result, 200)
    first, *others = inputs_for(text, rows=2)
    if first.dtype.kind == "i":
        first = np.random.default_rng(0).integers(-128, 128, first.shape).astype(first.dtype)
    elif first.dtype.kind != "b":
        first = ((np.abs(first) if "fptoui" in line else first) * 30).astype(first.dtype)
        if "fpto" not in line:
            first[0, 0] = np.nan
    machine.check(text, first, *others)


def test_an_integer_division_by_zero_does_not_crash(machine):
    text = after_an_add("arith.divsi %a, %b : {a}", ["i32", "i32"], "i32", 3)
    quotient, _ = machine.run(
        text, np.array([[1, -(1 << 31), -7]], np.int32), np.array([[0, -1, 2]], np.int32)
    )
    assert quotient[0, 2] == -3


def test_a_bf16_op_rounds_its_result(machine):
    text = after_an_add("arith.addf %a, %b : {a}", ["bf16", "bf16"], "bf16", 2)
    total, _ = machine.run(text, np.ones((1, 2), BF16), np.array([[3 / 512, 1 / 256]], BF16))
    assert total.tolist() == [[1.0078125, 1]]


def test_the_remainder_is_exact(machine):
    x, y = np.random.default_rng(0).integers(0, 1 << 32, (2, 4, 512), np.uint32).view(np.float32)
    x[0, :4], y[0, :4] = [np.inf, 1, -3, -4], [1, 0, np.inf, 2]
    found, _ = machine.run(after_an_add("arith.remf %a, %b : {a}", ["f32", "f32"], "f32", 512), x, y)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found, np.fmod(x, y))
