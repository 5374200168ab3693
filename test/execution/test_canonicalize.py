"""--norm-canonicalize changes no bit: each function of its lit test is run before and after."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from harness import inputs_for, same_bits
from op_reference import as_function, examples

from norm_mlir import norm
from norm_mlir.passes.fuse.linears import cost_of
from norm_mlir.passes.targets import find_target

TEXT = (Path(__file__).parents[1] / "passes" / "canonicalize.mlir").read_text()
ALIASES = "".join(re.findall(r"(?m)^!.*\n", TEXT))
FUNCTIONS = dict(re.findall(r"(?ms)^func.func @(\w+)(.*?^\})", TEXT))


def with_special_values(array):
    """Gives the first rows a special value in two columns, and the next ones in every column."""
    limits, bits = ml_dtypes.finfo(array.dtype), array.view(f"u{array.itemsize}")
    special = [
        np.nan,
        -np.nan,
        np.inf,
        -np.inf,
        0.0,
        -0.0,
        limits.smallest_subnormal,
        limits.max,
        limits.tiny,
    ]
    if array.ndim == 1:
        array[:3] = special[4:7]
    elif len(array) == 1:
        array[0, -1, 0, :3] = special[4:7]
    else:
        for row, value in enumerate(special):
            array[row, ..., 0], array[row, ..., -1], array[len(special) + row] = value, -value, value
        bits[-1, ..., 0] = np.array(np.inf, array.dtype).view(bits.dtype) + 1  # A signalling NaN.
    return array


def with_one_nan(array):
    """A product of two NaNs has either's sign, by the order that LLVM gives the operands."""
    if array.dtype.kind not in "iu":
        array[array != array] = np.nan
    return array


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if not name.startswith("negative_")])
def test_no_bit_changes(machine, name):
    if name == "unused_lse" and find_target(machine.target).matrix_unit is None:
        pytest.skip("this chip has no attention")
    module = norm.parse(f"{ALIASES}func.func @f{FUNCTIONS[name]}")
    before = str(module)
    norm.run_passes(module, "norm-canonicalize")
    assert str(module) != before
    arguments = list(map(with_special_values, inputs_for(before, rows=32)))
    old, new = (list(map(with_one_nan, machine.run(text, *arguments))) for text in (before, str(module)))
    assert same_bits(old, new)


def test_a_weight_of_ones_does_not_decide_whether_a_norm_joins_a_product():
    """In a product's kernel a norm adds up in another order, so the cost of joining must stay the same."""
    text = """!x = tensor<4x64xbf16>
    func.func @f(%x: !x, %w: tensor<16x64xbf16>) -> tensor<4x16xbf16> {
      %ones = arith.constant dense<1.0> : tensor<64xbf16>
      %n = "norm.rmsnorm"(%x, %ones) {eps = 1.0e-6 : f32} : (!x, tensor<64xbf16>) -> !x
      %y = "norm.linear"(%n, %w) : (!x, tensor<16x64xbf16>) -> tensor<4x16xbf16>
      return %y : tensor<4x16xbf16>
    }"""
    module = norm.parse(text)

    def cost():
        normalization, product = norm.walk(module, "norm.rmsnorm", "norm.linear")
        return len(normalization.operands), cost_of([normalization], [product], 1)

    operands, before = cost()
    norm.run_passes(module, "norm-canonicalize")
    assert operands == 2 and cost() == (1, before)


@pytest.mark.parametrize("pipeline", ["norm-canonicalize", "inline"])
def test_every_op_comes_through(pipeline):
    module = norm.parse("\n".join(as_function(text, f"f{n}") for n, text in enumerate(examples())))
    before = str(module).replace(' {style = "half"}', "")
    norm.run_passes(module, pipeline)
    assert str(module) == before
