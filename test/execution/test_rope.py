"""Rotary embedding, alone and after QK-norm."""

import numpy as np
import pytest
from harness import BF16, assert_within_tolerance, inputs_for, one_op


def qk_norm_rope(head, rotary, style):
    return f"""
    !t = tensor<?x6x{head}xbf16>
    !w = tensor<6x{head}xbf16>
    !table = tensor<?x{rotary}xbf16>
    func.func @f(%x: !t, %w: !w, %table: !table, %positions: tensor<?x1x1xi64>) -> !t {{
      %n = "norm.rmsnorm"(%x, %w) {{eps = 1.0e-6 : f32}} : (!t, !w) -> tensor<?x6x{head}xf32>
      %y = "norm.rope"(%n, %table, %positions) {{style = "{style}"}}
          : (tensor<?x6x{head}xf32>, !table, tensor<?x1x1xi64>) -> !t
      return %y : !t
    }}"""


@pytest.mark.parametrize("style", ["half", "interleaved"])
@pytest.mark.parametrize(
    ("head", "rotary"),
    [(64, 64), (96, 96), (128, 128), (160, 160), (256, 256), (128, 32), (80, 20), (10, 6), (1024, 512)],
)
@pytest.mark.sampled
def test_in_place_on_packed_qkv(machine, head, rotary, style):
    text, generator = qk_norm_rope(head, rotary, style), np.random.default_rng(0)
    qkv, weight, table = (
        generator.standard_normal(s).astype(BF16) for s in ((7, 8, head), (6, head), (50, rotary))
    )
    original, positions = qkv.copy(), generator.integers(0, 50, (7, 1, 1))
    machine.run(text, qkv[:, :6], weight, table, positions, out=qkv[:, :6])
    assert len(machine.launches) == 1 and np.array_equal(qkv[:, 6:], original[:, 6:])
    assert_within_tolerance(text, (original[:, :6], weight, table, positions), [qkv[:, :6]])


@pytest.mark.parametrize(
    ("style", "turned"), [("half", [-3, 2, 1, 14, 5, np.nan]), ("interleaved", [-2, 1, 5, 15, 5, np.nan])]
)
def test_worked_values(machine, style, turned):
    text = one_op("rope", ["?x6xf32", "3x4xf32", "?x1xi32"], ["?x6xf32"], f'style = "{style}"')
    table = np.array([[1, 1, 0, 0], [0, 2, 1, 1], [0, 3, 1, 1]], np.float32)
    x = np.tile(np.array([1, 2, 3, 4, 5, np.nan], np.float32), (3, 1))
    (y,) = machine.check(text, x, table, np.array([[-5], [1], [99]], np.int32))
    np.testing.assert_array_equal(y[0], x[0])
    np.testing.assert_array_equal(y[2], turned)


@pytest.mark.parametrize("style", ["half", "interleaved"])
def test_rotate_with_given_angles_then_quantise(machine, style):
    text = f"""
    !t = tensor<?x4x96xbf16>
    !a = tensor<?x1x96xbf16>
    func.func @f(%x: !t, %cos: !a, %sin: !a) -> (tensor<?x4x96xf8E4M3FN>, tensor<?x4x3xf32>) {{
      %n = "norm.layernorm"(%x) {{eps = 1.0e-6 : f32}} : (!t) -> !t
      %turned = "norm.rotate"(%n) {{style = "{style}"}} : (!t) -> !t
      %c = "norm.broadcast"(%cos) : (!a) -> !t
      %s = "norm.broadcast"(%sin) : (!a) -> !t
      %a = arith.mulf %n, %c : !t
      %b = arith.mulf %turned, %s : !t
      %y = arith.addf %a, %b : !t
      %q, %scale = "norm.quant"(%y) : (!t) -> (tensor<?x4x96xf8E4M3FN>, tensor<?x4x3xf32>)
      return %q, %scale : tensor<?x4x96xf8E4M3FN>, tensor<?x4x3xf32>
    }}"""
    machine.check(text, *inputs_for(text))


@pytest.mark.parametrize("style", ["half", "interleaved"])
@pytest.mark.parametrize("head", [64, 96, 128, 160, 256])
def test_angles_and_partners_are_read_by_vectors(simulated, head, style):
    text = qk_norm_rope(head, head, style)
    simulated.check(text, *inputs_for(text, rows=8))
    loads = {name for name in simulated.launches[0].counts.mnemonics if name.startswith("global_load")}
    assert loads and not any(narrow in name for name in loads for narrow in ("short", "16", "byte"))
