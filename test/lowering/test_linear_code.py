"""A product's prologue and epilogue load their inputs early, and reduce a wave by DPP or `redux`."""

import re

import pytest
from linear_cases import case

from norm_mlir.dialect.context import parse
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions

STEPS = {
    "sm_90": {"load": r"ld\.global", "reduce": r"shfl\.", "multiply": r"mma\."},
    "gfx942": {
        "load": "global_load",
        "reduce": r"v_add_f32_dpp",
        "multiply": "v_mfma",
    },
}


def assembly(name, rows, k, target):
    text, _ = case(name, rows, k, 64, dynamic=False)
    return build(parse(text), ScheduleOptions(target), "asm").products["asm"]


def steps(name, rows, k, target):
    code = assembly(name, rows, k, target)
    pattern = "|".join(f"(?P<{step}>{spelling})" for step, spelling in STEPS[target].items())
    return [match.lastgroup for match in re.finditer(pattern, code)]


@pytest.mark.parametrize("target", STEPS)
@pytest.mark.parametrize("name", ["projection", "biased", "fp8_weight"])
def test_an_epilogue_loads_nothing_after_the_products(name, target):
    found = steps(name, 4, 1024, target)
    assert "load" not in found[len(found) - found[::-1].index("multiply") :]


@pytest.mark.parametrize("target", STEPS)
@pytest.mark.parametrize(("rows", "is_held"), [(1, True), (16, False)])
def test_a_norms_weight_is_loaded_before_the_reduction_if_it_takes_few_registers(rows, is_held, target):
    found = steps("gate_up", rows, 1024, target)
    last_reduction = len(found) - found[::-1].index("reduce")
    assert ("load" not in found[last_reduction:]) == is_held


@pytest.mark.parametrize(("target", "instruction"), [("gfx942", "v_max_u32_dpp"), ("sm_90", "redux.sync")])
def test_a_prologue_reduces_a_wave_by_the_chips_own_instructions(target, instruction):
    code = assembly("int8", 1, 1024, target)
    assert instruction in code and "ds_bpermute" not in code
