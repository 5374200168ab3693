"""NaN, infinities, zeros and extremes."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np
import pytest
from harness import BF16, VARIANTS, inputs_for, one_op, same_bits, variant

from norm_mlir._measure.variants import VARIANTS as BENCHMARKED
from norm_mlir.dialect import types


@pytest.mark.parametrize("columns", [24, 5120, 40001])
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.sampled
def test_nan_and_infinity_stay_in_their_rows(machine, name, columns):
    text = variant(name, columns)
    x, *others = inputs_for(text, rows=5)
    clean = machine.run(text, x, *others)
    x[1, -1], x[3, 0] = np.nan, np.inf
    results = machine.check(text, x, *others)
    assert same_bits([result[::2] for result in results], [result[::2] for result in clean])
    for result in results:
        if result.shape[-1] == 1:
            assert np.isnan(result[1, 0])


@pytest.mark.parametrize("columns", [24, 5120, 40001])
def test_a_lone_quant_keeps_a_nan(machine, columns):
    text = one_op("quant", [f"?x{columns}xf16"], [f"?x{columns}xi8", "?x1xf32"])
    (x,) = inputs_for(text, rows=3)
    x[0, 5], x[1, -1] = -np.nan, -np.inf
    _, scale = machine.check(text, x)
    assert (np.isnan(scale[0, 0]), scale[1, 0], np.isfinite(scale[2, 0])) == (True, np.inf, True)


def test_the_smallest_amax(machine):
    x = np.array([[2.0**-101, 0], [2.0**-99, 0], [3e38, -3e38]], np.float32)
    q, scale = machine.check(one_op("quant", ["?x2xf32"], ["?x2xi8", "?x1xf32"]), x)
    assert (q.tolist(), scale[0, 0]) == ([[0, 0], [127, 0], [127, -127]], 1)


def test_a_subnormal_mean_square_without_eps(machine):
    text = one_op("rmsnorm", ["?x4xf32"], ["?x4xf32"], "eps = 0.0 : f32")
    (y,) = machine.run(text, np.full((1, 4), 2.0**-70, np.float32))
    assert y.tolist() == [[1, 1, 1, 1]]


@pytest.mark.parametrize(("element", "dtype"), [("bf16", BF16), ("f16", np.float16)])
def test_rounding_beside_every_16_bit_value(machine, element, dtype):
    exact = np.arange(65536, dtype=np.uint16).view(dtype).astype(np.float32).view(np.uint32)
    half = 1 << (15 if element == "bf16" else 12)
    x = np.stack([exact + step for step in (0, half - 1, half, half + 1)]).view(np.float32).reshape(-1, 8192)
    text = one_op("fused_add", ["?x8192xf32"] * 2, [f"?x8192x{element}"])
    (total,) = machine.run(text, x, np.broadcast_to(np.full(8192, -0.0, np.float32), x.shape))
    with np.errstate(all="ignore"):
        expected = x.astype(dtype)
    assert np.array_equal(np.isnan(total), np.isnan(x))
    assert same_bits([total[~np.isnan(x)]], [expected[~np.isnan(x)]])


@pytest.mark.parametrize("element", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("columns", [3, 64])
def test_the_sign_of_zero(machine, element, columns):
    text = variant("rmsnorm", columns, element)
    x, weight = inputs_for(text, rows=1)
    (y,) = machine.run(text, np.zeros_like(x), -np.ones_like(weight))
    assert (y == 0).all() and np.signbit(y).all()


FP8 = ["f8E4M3FN", "f8E5M2", "f8E4M3FNUZ", "f8E5M2FNUZ"]


@pytest.mark.parametrize("codes", FP8)
def test_a_static_scale_keeps_each_nan_and_saturates_infinity(machine, codes):
    text = one_op("quant_static", ["?x64xf32", "1xf32"], [f"?x64x{codes}"])
    x, scale = inputs_for(text, rows=2)
    x[0, :4] = np.nan, -np.nan, np.inf, -np.inf
    x[1].view(np.uint32)[:3] = 0x7F800001, 0xFFFFFFFF, 0x7FC00080
    (q,) = machine.check(text, x, scale)
    assert np.array_equal(np.isnan(q), np.isnan(x)) and q[0, 2] == -q[0, 3] == ml_dtypes.finfo(q.dtype).max
    assert np.isnan(machine.run(text, x, scale * np.nan)[0]).all()


@pytest.mark.parametrize("columns", [128, 5120, 40064])
@pytest.mark.parametrize(
    "name",
    ["rmsnorm_sq", "layernorm_add_sq", "rmsnorm_add_fp8", "rmsnorm_add_fp8_group", "rmsnorm_add_mxfp8"],
)
def test_a_nan_in_any_operand_reaches_the_codes_and_the_scale(machine, name, columns):
    text = BENCHMARKED[name].text(columns, types.BF16).replace(f"@{name}", "@f")
    for position, sign in zip(range(len(BENCHMARKED[name].roles)), itertools.cycle((1, -1))):
        arguments = inputs_for(text, rows=2)
        arguments[position][..., -3] = np.copysign(np.nan, sign)
        q, scale, *_ = machine.check(text, *arguments)
        assert np.isnan(scale[:, -1]).all() and (q.dtype == np.int8 or np.isnan(q[:, -3]).all())


@pytest.mark.parametrize("codes", FP8)
@pytest.mark.parametrize("after_norm", [False, True])
def test_no_computed_scale_takes_an_element_past_the_largest_fp8_code(simulated, codes, after_norm):
    """The simulator gives NaN for anything above it, as AMD's manual does when read literally."""
    variant = dataclasses.replace(BENCHMARKED["rmsnorm_add_fp8_group"], codes=types.ELEMENTS[codes], group=8)
    text = variant.text(1024, types.F32).replace(f"@{variant.name}", "@f")
    text = text if after_norm else one_op("quant", ["?x1024xf32"], [f"?x1024x{codes}", "?x128xf32"])
    q, *_ = simulated.check(text, *inputs_for(text, rows=16))
    assert (np.abs(q.astype(np.float32)).reshape(-1, 8).max(-1) == ml_dtypes.finfo(q.dtype).max).all()


def test_a_scale_that_is_exact_keeps_ties_to_even(machine):
    x = np.array([[448, 17, 19, 21, 23, -27, -31, 0]], np.float32)
    q, _ = machine.check(one_op("quant", ["?x8xf32"], ["?x8xf8E4M3FN", "?x1xf32"]), x)
    assert q.astype(np.float32).tolist() == [[448, 16, 20, 20, 24, -28, -32, 0]]


@pytest.mark.parametrize(
    "row", ["3xf32", "1000xf32", "1024xf32", "5120xf32", "40001xf32", "?xf32", "8191xf16", "100001xf16"]
)
def test_layernorm_of_a_constant_row_is_zero(machine, row):
    text = one_op("layernorm", [f"?x{row}"], [f"?x{row}", "?x1xf32", "?x1xf32"], "eps = 1.0e-12 : f32")
    (x,) = inputs_for(text, rows=5, columns=777)
    x[:4] = np.array([[0.7], [-1234.567], [1 / 3], [65000]])
    y, mean, _ = machine.check(text, x)
    assert not y[:4].any() and np.array_equal(mean[:4], x[:4, :1]) and y[4].any()


@pytest.mark.parametrize("element", ["f16", "bf16"])
@pytest.mark.parametrize("number", ["0.1", "-3.3e-6", "1234.5"])
def test_a_16_bit_constant_that_is_no_short_binary_fraction(machine, element, number):
    text = f"""
    !t = tensor<?x64x{element}>
    func.func @f(%x: !t, %keep: tensor<?x64xi1>) -> !t {{
      %y = "norm.rmsnorm"(%x) {{eps = 1.0e-6 : f32}} : (!t) -> !t
      %c = arith.constant {number} : {element}
      %b = "norm.broadcast"(%c) : ({element}) -> !t
      %z = arith.select %keep, %y, %b : tensor<?x64xi1>, !t
      return %z : !t
    }}"""
    x, keep = inputs_for(text)
    (z,) = machine.check(text, x, keep)
    assert set(z[~keep]) == {x.dtype.type(float(number))}
