"""The eight variants meet the tolerance at the standard shapes and at awkward ones."""

import numpy as np
import pytest
from harness import VARIANTS, assert_within_tolerance, fenced, inputs_for, variant

STANDARD = [
    (64, 256, "f32"),
    (128, 1024, "f32"),
    (32, 128, "f16"),
    (64, 2000, "f32"),
    (16, 512, "bf16"),
    (1024, 8192, "bf16"),
    pytest.param(32768, 8192, "bf16", marks=pytest.mark.slow),
]

# Both sides of each change of schedule, and each vector width.
AWKWARD = [
    1,
    2,
    3,
    7,
    12,
    33,
    96,
    160,
    769,
    1538,
    2056,
    2880,
    5120,
    32767,
    16392,
    32768,
    32776,
    65537,
    262144,
]


@pytest.mark.parametrize(("rows", "columns", "element"), STANDARD)
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.sampled
def test_standard_shapes(machine, name, rows, columns, element):
    text = variant(name, columns, element)
    machine.check(text, *inputs_for(text, machine.rows(rows, columns)))


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        # The quick half is a chequerboard, so it still has every variant and every width.
        pytest.param(name, columns, marks=[pytest.mark.slow] * ((down + across) % 2))
        for down, name in enumerate(VARIANTS)
        for across, columns in enumerate(AWKWARD)
    ],
)
@pytest.mark.sampled
def test_awkward_widths(machine, name, columns):
    element = ("bf16", "f16", "f32")[(AWKWARD.index(columns) + VARIANTS.index(name)) % 3]
    text = variant(name, columns, element)
    machine.check(text, *inputs_for(text, machine.rows(max(3, 150_001 // columns), columns)))


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("columns", [1, 5, 40, 769, 5000, 40001])
def test_nothing_outside_a_tensor_is_touched(machine, columns, at_end):
    text = variant("rmsnorm_add_sq", columns)
    arguments = inputs_for(text, rows=3)
    expected = machine.check(text, *arguments)
    out = [fenced(np.zeros_like(result), at_end) for result in expected]
    machine.run(text, *(fenced(argument, at_end) for argument in arguments), out=out)
    assert_within_tolerance(text, arguments, out)


@pytest.mark.parametrize("columns", [4096, 262144])
def test_layernorm_far_from_zero(machine, columns):
    text = variant("layernorm_stats", columns, "f32")
    x, weight, bias = inputs_for(text, rows=2)
    _, _, rstd = machine.check(text, x + 10_000, weight, bias)
    np.testing.assert_allclose(rstd, 1 / (x + 10_000).astype(np.float64).std(-1, keepdims=True), rtol=1e-3)


@pytest.mark.parametrize("name", ["rmsnorm", "layernorm_stats"])
def test_a_long_row_of_one_value_does_not_drift(machine, name):
    text = variant(name, 262144, "f32")
    x, *others = inputs_for(text, rows=2)
    x[0], x[1] = 1.1, np.tile(np.repeat([0.7, -1.9], 64), 2048)
    machine.check(text, x, *others)
