"""The default schedules of linear layers follow the number of workgroups and the prologue."""

import pytest
from linear_cases import case

from norm_mlir import NormError
from norm_mlir.dialect.context import parse
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions


@pytest.mark.parametrize(
    ("name", "rows", "k", "n", "target", "expected"),
    [
        ("plain", 1, 2048, 4096, "sm_90", (16, 128, 4, 0)),
        ("plain", 16, 2048, 4096, "sm_90", (16, 128, 4, 0)),
        ("plain", 1, 2048, 4240, "sm_90", (8, 128, 4, 0)),
        ("plain", 1, 2048, 4096, "gfx942", (8, 128, 2, 2)),
        ("qkv", 1, 2048, 1536, "sm_90", (8, 256, 4, 1)),
        ("qkv", 2, 2048, 1536, "sm_90", (8, 256, 4, 1)),
        ("qkv", 1, 3072, 1536, "sm_90", (16, 128, 8, 2)),
        ("qkv", 2, 3072, 1536, "sm_90", (16, 128, 4, 2)),
        ("qkv", 1, 2048, 512, "sm_90", (16, 128, 4, 1)),
        ("qkv", 8, 2048, 256, "sm_90", (16, 128, 0, 1)),
    ],
)
def test_waves_depth_registers_and_panel(name, rows, k, n, target, expected):
    text, _ = case(name, rows, k, n, dynamic=False)
    (interface,) = build(parse(text), ScheduleOptions(target), "asm").interfaces
    schedule = interface.schedule
    assert (
        schedule.depth_waves,
        schedule.wave_depth,
        schedule.waves_per_eu,
        schedule.panel_steps,
    ) == expected


def test_a_computed_x_needs_its_panel():
    text, _ = case("gate_up", 1, 256, 16, dynamic=False)
    scheduled = build(parse(text), ScheduleOptions("sm_90"), "scheduled").products["scheduled"]
    with pytest.raises(NormError, match="panel_steps is 0, but the kernel has to compute its x"):
        build(parse(scheduled.replace("panel_steps = 1", "panel_steps = 0")), ScheduleOptions("sm_90"), "asm")
