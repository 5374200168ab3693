"""A resident row whose length is an argument, and outputs that a null pointer skips."""

import re

import numpy as np
import pytest
from harness import Machine, assert_within_tolerance, fenced, inputs_for, one_op, variant

import norm_mlir
from norm_mlir.dialect.context import parse
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.runtime.devices.cpu import CPUExecutable, CPULaunch
from norm_mlir.runtime.planning import PlannedLaunch


def bounded(text, machine, longest, shortest=1, multiple=1):
    """`text` with the schedule for rows of `longest`, but for any length in a range."""
    options = ScheduleOptions(machine.target, row_length=longest)
    text = build(parse(text), options, "scheduled").products["scheduled"]
    assert "resident = true" in text
    fields = {"row_length": 0, "min_length": shortest, "max_length": longest, "length_multiple": multiple}
    for name, value in fields.items():
        text = re.sub(rf"{name} = \d+", f"{name} = {value}", text)
    return text


@pytest.mark.parametrize("name", ["rmsnorm_add_dq", "layernorm_stats"])
def test_one_kernel_holds_every_length_in_its_range(machine, name):
    longest, multiple = (16, 1) if machine.name == "cpu" else (1024, 8)
    text = bounded(plain := variant(name, "?"), machine, longest, longest // 4, multiple)
    for columns in (longest // 4, longest // 2 + multiple, longest):
        arguments = [fenced(array, at_end=True) for array in inputs_for(plain, 3, columns)]
        assert_within_tolerance(plain, arguments, machine.run(text, *arguments))
        (launch,) = machine.launches
        assert columns in launch.arguments


def test_groups_past_the_rows_end_are_not_stored(simulated):
    quant = one_op("quant", ["?x?xbf16"], ["?x?xf4E2M1FN", "?x?xf8E8M0FNU"], "group_size = 32")
    text = bounded(quant, simulated, 1024, multiple=32)
    for columns in (32, 544):
        arguments = inputs_for(quant, 3, columns)
        assert_within_tolerance(quant, arguments, simulated.run(text, *arguments))


def test_a_length_outside_the_range_is_refused():
    text = bounded(variant("rmsnorm", "?"), cpu := Machine("cpu"), 16, 5, 4)
    with pytest.raises(norm_mlir.NormError, match="rows of 8 to 16 by steps of 4 elements, but these have 9"):
        cpu.run(text, *inputs_for(text, 1, 9))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_length = 1024", "max_length = 1032", "a resident row needs a max_length from 1 to 1024"),
        ("min_length = 1 ", "min_length = 2000 ", "no row length fits"),
        ("row_length = 0", "row_length = 8", "need a row_length of 0"),
    ],
)
def test_bad_bounds(old, new, message):
    text = bounded(variant("rmsnorm", "?"), Machine("gfx942"), 1024, multiple=8)
    with pytest.raises(norm_mlir.NormError, match=message):
        build(parse(text.replace(old, new)), ScheduleOptions(), "vector")


@pytest.mark.parametrize("skipped", [0, 1])
def test_a_null_pointer_skips_an_optional_output(skipped):
    text = """
    func.func @k(%x: tensor<?x40xf32>) -> (tensor<?x40xf32> {norm.optional}, tensor<?x1xf32> {norm.optional})
        attributes {norm.kernel} {
      %y:2 = "norm.rmsnorm"(%x) {eps = 0.0 : f32} : (tensor<?x40xf32>) -> (tensor<?x40xf32>, tensor<?x1xf32>)
      return %y#0, %y#1 : tensor<?x40xf32>, tensor<?x1xf32>
    }"""
    built = build(parse(text), ScheduleOptions("cpu"))
    x, outputs = np.full((2, 40), 4, "f"), [np.zeros((2, 40), "f"), np.zeros((2, 1), "f")]
    pointers = [0 if position == skipped else output.ctypes.data for position, output in enumerate(outputs)]
    planned = PlannedLaunch(2, built.interfaces[0].geometry(2), (0, 0, 0), (2, 40, 40, 1))
    CPULaunch(CPUExecutable(built), [planned]).run([x.ctypes.data, *pointers], 0)
    assert built.interfaces[0].optional == (0, 1)
    assert np.allclose(outputs[1 - skipped], [0.25, 1][skipped])
