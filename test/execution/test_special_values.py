"""NaN, infinities, zeros and extremes."""

import numpy as np
import pytest
from harness import BF16, VARIANTS, inputs_for, one_op, same_bits, variant


@pytest.mark.parametrize("columns", [24, 5120, 40001])
@pytest.mark.parametrize("name", VARIANTS)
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
