"""Kernels with no norm in them, and kernels that read rows of another length than their own."""

import numpy as np
import pytest
from harness import Machine, assert_within_tolerance, fenced, inputs_for, one_op, same_bits, spread


def interleaved_gate(columns, element, quantised=False):
    both, rows = f"tensor<?x{2 * columns}x{element}>", f"tensor<?x{columns}x{element}>"
    results = f"tensor<?x{columns}xi8>, tensor<?x1xf32>" if quantised else rows
    quantise = f'%q, %s = "norm.quant"(%y) : ({rows}) -> ({results})' if quantised else ""
    return f"""
    func.func @f(%both: {both}) -> ({results}) {{
      %gate = "norm.slice"(%both) {{start = 0, step = 2}} : ({both}) -> {rows}
      %up = "norm.slice"(%both) {{start = 1, step = 2}} : ({both}) -> {rows}
      %t = math.tanh %gate : {rows}
      %y = arith.mulf %t, %up : {rows}
      {quantise}
      return {"%q, %s" if quantised else "%y"} : {results}
    }}"""


def test_elementwise_ops_alone_are_a_kernel(machine):
    text = """
    !t = tensor<?x?xbf16>
    func.func @f(%x: !t, %gate: !t) -> !t {
      %t = math.tanh %gate : !t
      %y = arith.mulf %t, %x : !t
      %rows = "norm.rows"(%y) : (!t) -> !t
      return %rows : !t
    }"""
    machine.check(text, *inputs_for(text, columns=200))


@pytest.mark.parametrize(
    ("columns", "element", "quantised"), [(2880, "bf16", False), (21, "f16", False), (40000, "f32", True)]
)
def test_interleaved_columns(machine, columns, element, quantised):
    text = interleaved_gate(columns, element, quantised)
    (both,) = inputs_for(text, rows=2)
    machine.check(text, fenced(both, at_end=columns > 100))


def test_a_slice_of_unaligned_rows(machine):
    text = one_op("slice", ["?x3x100xbf16"], ["?x3x32xbf16"], "start = 5, step = 3")
    (x,) = inputs_for(text)
    (y,) = machine.check(text, spread(x, 1, 2))
    assert (y == x[..., 5::3]).all()


def test_a_result_may_overlap_the_rows_that_are_sliced(machine):
    text = interleaved_gate(1024, "f32")
    (both,) = inputs_for(text)
    original = both.copy()
    assert_within_tolerance(text, [original], machine.run(text, both, out=both[:, 1024:]))


def test_even_and_odd_columns_are_loaded_in_whole_vectors():
    machine, text = Machine("gfx942"), interleaved_gate(512, "bf16")
    (both,) = inputs_for(text, rows=8)
    machine.check(text, both)
    counts = machine.launches[0].counts
    loads = {name for name in counts.mnemonics if name.startswith(("global_load", "buffer_load"))}
    assert loads and all(name.endswith("dwordx4") for name in loads)


@pytest.mark.parametrize(
    ("cos", "attributes"),
    [
        (
            "?x1x32xf32",
            "cos_columns = affine_map<(c) -> (c mod 32)>, sin_columns = affine_map<(c) -> (c mod 32)>",
        ),
        ("16xbf16", 'style = "deinterleaved", start = 48, round_products = bf16'),
        ("?x3x64xf16", 'style = "interleaved", start = 3, width = 10, negate = "second"'),
    ],
)
def test_turn_in_place(machine, cos, attributes):
    text = one_op("turn", ["?x3x64xbf16", cos, cos], ["?x3x64xbf16"], attributes)
    x, *angles = inputs_for(text)
    expected = machine.check(text, x, *(fenced(each, at_end=True) for each in angles))
    assert same_bits(machine.run(text, x, *angles, out=x), expected)


@pytest.mark.parametrize("attributes", ["floor = 0.5 : f32, gain = 3.0 : f32", "eps = 1.0e-6 : f32"])
def test_l2norm_on_small_and_special_rows(machine, attributes):
    text = one_op("l2norm", ["?x100xf32", "100xbf16"], ["?x100xf32"], attributes)
    x, weight = inputs_for(text)
    x[0], x[1], x[2, 7] = 0, x[1] / 100, np.nan
    (y,) = machine.check(text, x, weight)
    assert not y[0].any() and np.isnan(y[2]).all()


def test_a_logistic_quotient_keeps_the_bounds_of_its_ops(machine):
    text = """
    !t = tensor<?x1024xf32>
    func.func @f(%x: !t) -> !t {
      %one = arith.constant 1.0 : f32
      %ones = "norm.broadcast"(%one) : (f32) -> !t
      %minus = arith.negf %x : !t
      %power = math.exp %minus : !t
      %sum = arith.addf %power, %ones : !t
      %silu = arith.divf %x, %sum : !t
      %y = "norm.rows"(%silu) : (!t) -> !t
      return %y : !t
    }"""
    x = np.linspace(-110, 40, machine.rows(1024, 1024) * 1024, dtype=np.float32).reshape(-1, 1024)
    x[0, :8] = 0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-40
    machine.check(text, x)
    if machine.simulated:
        names = machine.launches[0].counts.mnemonics
        assert any(name.startswith("v_exp_f32") for name in names)
        assert not any(name.startswith("v_div_") for name in names)
