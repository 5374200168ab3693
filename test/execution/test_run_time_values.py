"""Values that a kernel gets at each launch, and not when it is compiled."""

import json

import numpy as np
import pytest
from harness import assert_within_tolerance, inputs_for, one_op, same_bits

import norm_mlir
from norm_mlir.tools import norm_compile

SCALED = """
!t = tensor<?x256xf32>
func.func @f(%gain: f32, %x: !t, %shift: f32) -> !t {
  %n = "norm.rmsnorm"(%x) {eps = 1.0e-6 : f32} : (!t) -> !t
  %a = "norm.broadcast"(%gain) : (f32) -> !t
  %b = "norm.broadcast"(%shift) : (f32) -> !t
  %y = math.fma %n, %a, %b : !t
  return %y : !t
}"""


def test_an_f32_argument_is_passed_by_value(machine):
    _, x, _ = inputs_for(SCALED)
    for gain, shift in ((2.5, -1), (np.float32(-1e-3), 0.25)):
        results = machine.run(SCALED, gain, x, shift)
        assert_within_tolerance(SCALED, [np.array(gain, "f"), x, np.array(shift, "f")], results)
        bits = np.array([gain, shift], np.float32).view(np.uint32).tolist()
        assert machine.launches and all(list(each.arguments[2:4]) == bits for each in machine.launches)


@pytest.mark.parametrize("gain", ["2", None, np.ones(2, np.float32), 1e39])
def test_an_f32_argument_must_be_one_number_of_that_range(gain):
    with pytest.raises(norm_mlir.NormError, match=r"argument 0.* must be a number within f32's range"):
        norm_mlir.compile(SCALED, "cpu")["f"](gain, np.ones((1, 256), np.float32), 0.0)


def test_the_manifest_lists_f32_arguments_after_the_pointers(command, tmp_path):
    (file := tmp_path / "in.mlir").write_text(SCALED)
    (kernel,) = json.loads(command(norm_compile, file, "--emit=manifest", "-o", "-")[1])["kernels"]
    assert [(each["kind"], each["index"]) for each in kernel["args"][2:4]] == [("scalar", 0), ("scalar", 2)]


@pytest.mark.parametrize("results", [["?x256xi8", "?x1xf32"], ["?x256xf8E4M3FN", "?x2xf32"]])
@pytest.mark.parametrize("bound", [1.5, 100.0, -1.0])
def test_a_bound_in_a_tensor_gives_the_bits_of_a_constant_one(machine, results, bound):
    text = one_op("quant_bounded", ["?x256xbf16", "1xf32", "256xf32"], results)
    fixed = one_op(
        "quant", ["?x256xbf16", "256xf32"], results, f"amax_max = {max(bound, 2.0**-100):.9e} : f32"
    )
    x, _, smooth = inputs_for(text)
    found = machine.check(text, x, np.array([bound], np.float32), smooth)
    assert same_bits(found, machine.run(fixed, x, smooth))
