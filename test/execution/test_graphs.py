"""Functions whose ops connect in unusual ways."""

import numpy as np
import pytest
from harness import inputs_for, one_op, same_bits, variant

from norm_mlir import NormError

ALIASES = """
!t = tensor<?x384xf32>
!w = tensor<384xf32>
!q = tensor<?x384xi8>
!row = tensor<?x1xf32>
#eps = 1.0e-6 : f32
"""


def test_a_weight_that_another_kernel_computes(machine):
    text = f"""{ALIASES}
    func.func @f(%x: !t, %w: !w) -> !t {{
      %first = "norm.rmsnorm"(%x) {{eps = #eps}} : (!t) -> !t
      %v = "norm.rmsnorm"(%w) {{eps = #eps}} : (!w) -> !w
      %twice = arith.addf %v, %v : !w
      %y = "norm.rmsnorm"(%first, %twice) {{eps = #eps}} : (!t, !w) -> !t
      return %y : !t
    }}"""
    machine.check(text, *inputs_for(text), kernels=2)


def test_y_is_normalised_again_before_it_is_quantised(machine):
    text = f"""{ALIASES}
    func.func @f(%x: !t, %w: !w) -> (!t, !q) {{
      %y = "norm.rmsnorm"(%x, %w) {{eps = #eps}} : (!t, !w) -> !t
      %again = "norm.rmsnorm"(%y) {{eps = #eps}} : (!t) -> !t
      %q, %scale = "norm.quant"(%y) : (!t) -> (!q, !row)
      return %again, %q : !t, !q
    }}"""
    machine.check(text, *inputs_for(text))


def test_a_nan_in_a_gate_reaches_the_scale(machine):
    text = f"""{ALIASES}
    func.func @f(%x: !t, %gate: !t) -> !row {{
      %y = "norm.rmsnorm"(%x) {{eps = #eps}} : (!t) -> !t
      %gated = arith.mulf %y, %gate : !t
      %q, %scale = "norm.quant"(%gated) : (!t) -> (!q, !row)
      return %scale : !row
    }}"""
    x, gate = inputs_for(text, rows=2)
    gate[0, 7] = np.nan
    assert np.isnan(machine.check(text, x, gate)[0][:, 0]).tolist() == [True, False]


def test_groups_that_do_not_nest_take_two_kernels(machine):
    text = f"""{ALIASES}
    func.func @f(%x: !t) -> (!q, !q) {{
      %y = "norm.rmsnorm"(%x) {{eps = #eps}} : (!t) -> !t
      %a, %s = "norm.quant"(%y) : (!t) -> (!q, tensor<?x4xf32>)
      %b, %z = "norm.quant"(%y) : (!t) -> (!q, tensor<?x3xf32>)
      return %a, %b : !q, !q
    }}"""
    machine.check(text, *inputs_for(text), kernels=2)


def test_the_scales_of_a_dynamic_row_are_rows_of_their_own(machine):
    text = """
    !t = tensor<?x?xf32>
    func.func @f(%x: !t) -> !t {
      %q, %scales = "norm.quant"(%x) {group_size = 32} : (!t) -> (tensor<?x?xi8>, !t)
      %y = "norm.rmsnorm"(%scales) {eps = 1.0e-6 : f32} : (!t) -> !t
      return %y : !t
    }"""
    assert machine.check(text, *inputs_for(text, 3, 256), kernels=2)[0].shape == (3, 8)


def test_out_may_be_a_weight(machine):
    text = variant("rmsnorm_add", 4096).replace("!weight = tensor<", "!weight = tensor<1x")
    x, residual, weight = inputs_for(text, rows=1)
    expected = machine.run(text, x, residual, weight)
    assert same_bits(machine.run(text, x, residual, weight, out=(None, weight)), expected)
    with pytest.raises(NormError, match=r"out\[1\] shares its memory with out\[0\]"):
        machine.run(text, x, residual, weight, out=(x, x))


def test_one_short_f16_row(simulated):
    text = variant("rmsnorm", 8, "f16", rows="1")
    simulated.check(text, *inputs_for(text))


def test_truncation_keeps_exact_multiples(machine):
    text = one_op("quant_static", ["1x4xf32", "f32"], ["1x4xi8"], 'rounding = "toward_zero"')
    (q,) = machine.run(text, np.array([[0, 41, 82, 164]], np.float32), np.array(41, np.float32))
    assert q.tolist() == [[0, 1, 2, 4]]


def test_values_kept_across_a_reduction_do_not_spill(simulated):
    text = """
    !t = tensor<?x32768xbf16>
    func.func @f(%x: !t, %a: !t, %b: !t, %c: !t) -> !t {
      %0 = arith.addf %x, %a : !t
      %1 = arith.addf %0, %b : !t
      %2 = arith.addf %1, %c : !t
      %3 = "norm.rmsnorm"(%2) {eps = 1.0e-6 : f32} : (!t) -> !t
      %4 = arith.mulf %3, %a : !t
      %5 = arith.mulf %4, %b : !t
      %6 = arith.mulf %5, %c : !t
      return %6 : !t
    }"""
    simulated.check(text, *inputs_for(text, rows=1))  # The simulator refuses scratch memory.
