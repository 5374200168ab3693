"""Each operand, result and attribute of the ops."""

import numpy as np
import pytest
from harness import BF16, inputs_for, one_op, same_bits, variant

EPS = "eps = 1.0e-6 : f32"


@pytest.mark.parametrize("op", ["rmsnorm", "layernorm"])
@pytest.mark.parametrize(
    ("x", "affine", "y", "attributes"),
    [
        ("bf16", [], "bf16", EPS),
        ("bf16", ["f32", "f32"], "bf16", EPS),
        ("f16", ["bf16"], "f32", EPS),
        ("f32", ["f16", "f16"], "bf16", "eps = 0.0 : f32"),
        ("bf16", ["bf16"], "bf16", f"{EPS}, weight_offset = 1.0 : f32"),
        ("bf16", ["bf16"], "bf16", f"{EPS}, round_before_weight = bf16"),
        ("f16", ["f16", "f16"], "f16", f"{EPS}, round_before_weight = f16, weight_offset = -0.5 : f32"),
        ("f32", [], "f32", f"{EPS}, round_before_weight = bf16"),
    ],
)
def test_norm_options(machine, op, x, affine, y, attributes):
    statistics = ["?x1xf32"] * (1 if op == "rmsnorm" else 2)
    text = one_op(
        op, [f"?x1024x{x}", *(f"1024x{t}" for t in affine)], [f"?x1024x{y}", *statistics], attributes
    )
    machine.check(text, *inputs_for(text, machine.rows(128, 1024)))


def test_round_before_weight_changes_the_result(machine):
    x, weight = np.array([[1, 2, 3, 5]], BF16), np.full(4, 7, BF16)
    for attributes, expected in (
        (EPS, [2.234375, 4.46875]),
        (f"{EPS}, round_before_weight = bf16", [2.25, 4.5]),
    ):
        (y,) = machine.run(one_op("rmsnorm", ["?x4xbf16", "4xbf16"], ["?x4xbf16"], attributes), x, weight)
        assert y[0, :2].tolist() == expected


@pytest.mark.parametrize(("total", "expected"), [("bf16", 0.365234375), ("f32", 0.3671875)])
def test_the_sums_type_decides_whether_it_is_rounded(machine, total, expected):
    text = f"""
    !t = tensor<1x4xbf16>
    func.func @f(%x: !t, %r: !t) -> !t {{
      %sum = "norm.fused_add"(%x, %r) : (!t, !t) -> tensor<1x4x{total}>
      %y = "norm.rmsnorm"(%sum) {{{EPS}}} : (tensor<1x4x{total}>) -> !t
      return %y : !t
    }}"""
    (y,) = machine.check(text, np.array([[1, 2, 3, 4]], BF16), np.array([[2**-8, 0, 0, 0]], BF16))
    assert y[0, 0] == expected


def test_int8_rounds_to_nearest_even(machine):
    x = np.array([[0.5, 1.5, 2.5, -0.5, -1.5, 50.8, -126.5, 127]], np.float32)
    q, scale = machine.run(one_op("quant", ["?x8xf32"], ["?x8xi8", "?x1xf32"]), x)
    assert (q.tolist(), scale.tolist()) == ([[0, 2, 2, 0, -2, 51, -126, 127]], [[1]])


@pytest.mark.parametrize(
    ("attributes", "small", "large"),
    [
        ("", 1 / 127, 10),
        ("qmax = 10 : i32", 0.1, 127),
        ("amax_min = 254.0 : f32", 2, 10),
        ("scale_min = 4.0 : f32", 4, 10),
    ],
)
def test_quant_bounds(machine, attributes, small, large):
    text = one_op("quant", ["?x4xf32"], ["?x4xi8", "?x1xf32"], attributes)
    _, scale = machine.check(text, np.array([[1, 0, -0.25, 0], [3, 500, -1270, 0]], np.float32))
    np.testing.assert_allclose(scale[:, 0], [small, large], rtol=1e-6)


@pytest.mark.parametrize("scale", ["f32", "1xf32", "1x1xf32"])
@pytest.mark.parametrize(("attributes", "low", "high"), [("", -128, 127), ("qmax = 100.0 : f32", -100, 100)])
def test_quant_static_saturates(machine, scale, attributes, low, high):
    text = one_op("quant_static", ["?x8xbf16", scale], ["?x8xi8"], attributes)
    x = np.array([[-np.inf, -1e30, -64, -1.25, 0.75, 64, 1e30, np.inf]], BF16)
    (q,) = machine.check(text, x, np.full((1,) * scale.count("x"), 0.5, np.float32))
    assert q.tolist() == [[low, low, low, -2, 2, high, high, high]]


@pytest.mark.parametrize("columns", [96, 4096, 50000])
@pytest.mark.parametrize("middle", ["bf16", "f32"])
def test_y_is_returned_beside_its_codes(machine, columns, middle):
    text = f"""
    !x = tensor<?x{columns}xbf16>
    !y = tensor<?x{columns}x{middle}>
    !q = tensor<?x{columns}xi8>
    func.func @f(%x: !x, %w: tensor<{columns}xbf16>, %s: tensor<1xf32>) -> (!q, tensor<?x1xf32>, !y, !q) {{
      %y = "norm.rmsnorm"(%x, %w) {{{EPS}}} : (!x, tensor<{columns}xbf16>) -> !y
      %q, %scale = "norm.quant"(%y) : (!y) -> (!q, tensor<?x1xf32>)
      %fixed = "norm.quant_static"(%y, %s) : (!y, tensor<1xf32>) -> !q
      return %q, %scale, %y, %fixed : !q, tensor<?x1xf32>, !y, !q
    }}"""
    machine.check(text, *inputs_for(text, rows=3))


@pytest.mark.parametrize("weight", ["5x64", "1x5x64", "?x1x1x64", "?x?x?x64"])
def test_weights_by_head_and_by_batch(machine, weight):
    text = one_op("rmsnorm", ["?x?x5x64xf16", f"{weight}xf16"], ["?x?x5x64xf16"], EPS)
    generator = np.random.default_rng(0)
    sizes = weight.split("x")
    shape = [whole if size == "?" else int(size) for size, whole in zip(sizes, (3, 7, 5, 64)[-len(sizes) :])]
    machine.check(text, *(generator.standard_normal(s).astype(np.float16) for s in ((3, 7, 5, 64), shape)))


@pytest.mark.parametrize("rows", ["", "1", "3x1x4"])
def test_static_leading_axes(machine, rows):
    text = variant("layernorm_add_sq", 72, rows=rows)
    machine.check(text, *inputs_for(text))


@pytest.mark.parametrize("columns", [2, 100, 4096])
def test_a_dynamic_row_length_is_specialised(machine, columns):
    dynamic, static = variant("rmsnorm_add_dq", "?"), variant("rmsnorm_add_dq", columns)
    arguments = inputs_for(static)
    assert same_bits(machine.check(dynamic, *arguments), machine.run(static, *arguments))


@pytest.mark.parametrize("columns", [64, 8192, 40000])
def test_two_norms_in_one_kernel(machine, columns):
    text = f"""
    !t = tensor<?x{columns}xbf16>
    !w = tensor<{columns}xbf16>
    func.func @f(%x: !t, %r: !t, %w: !w, %v: !w) -> (!t, !t) {{
      %a = "norm.rmsnorm"(%x, %w) {{{EPS}}} : (!t, !w) -> !t
      %sum = "norm.fused_add"(%a, %r) : (!t, !t) -> !t
      %b = "norm.layernorm"(%sum, %v, %w) {{{EPS}}} : (!t, !w, !w) -> !t
      return %b, %sum : !t, !t
    }}"""
    machine.check(text, *inputs_for(text, rows=3))


def test_a_function_of_several_kernels(machine):
    text = f"""
    !t = tensor<?x64xf32>
    !w = tensor<64xf32>
    func.func @f(%x: !t, %w: !w) -> (!t, !w, !t) {{
      %twice = "norm.fused_add"(%w, %w) : (!w, !w) -> !w
      %y = "norm.rmsnorm"(%x, %twice) {{{EPS}}} : (!t, !w) -> !t
      return %y, %twice, %x : !t, !w, !t
    }}"""
    x, weight = inputs_for(text)
    assert not np.shares_memory(machine.check(text, x, weight, kernels=2)[2], x)
