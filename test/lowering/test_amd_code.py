"""What the AMD code objects hold, and what the simulator counts when it runs them."""

import pytest
from harness import VARIANTS, Machine, backward, inputs_for, variant

from norm_mlir.dialect.context import parse
from norm_mlir.lowering import code_object
from norm_mlir.lowering.stages import build
from norm_mlir.passes.schedule import ScheduleOptions

BUDGETS = {
    "rmsnorm": 1200,
    "rmsnorm_dq": 1100,
    "rmsnorm_sq": 1250,
    "rmsnorm_add": 2000,
    "rmsnorm_add_dq": 1950,
    "rmsnorm_add_sq": 2100,
}


def metadata(text, chip, alignment=16):
    binary = build(parse(text), ScheduleOptions(chip, alignment)).products["binary"]
    assert binary[8] == 3  # The ELF header's ABI version for code object version 5.
    kernel = next(kernel for name, kernel in code_object.read(binary).items() if not name.endswith("_sums"))
    assert kernel.chip == chip
    return kernel.metadata


def counts_of(text, chip):
    machine, arguments = Machine(chip), inputs_for(text, rows=1)
    machine.check(text, *arguments)
    return machine.launches[0].counts, arguments


@pytest.mark.parametrize(("name", "budget"), BUDGETS.items())
def test_the_gfx942_budgets(name, budget):
    counts, arguments = counts_of(variant(name), "gfx942")
    assert counts.instructions <= budget and counts.barriers == 1
    assert metadata(variant(name), "gfx942")[".vgpr_count"] <= 64
    assert counts.bytes_read == sum(argument.nbytes for argument in arguments)
    used = set(counts.mnemonics)
    assert {name for name in used if "_load_" in name and not name.startswith("s_")} == {
        "buffer_load_dwordx4"
    }
    assert any(name.endswith("_dpp") for name in used) and not {"ds_swizzle_b32", "ds_bpermute_b32"} & used


def test_gfx950_converts_bf16_in_hardware():
    assert counts_of(variant("rmsnorm"), "gfx950")[0].mnemonics["v_cvt_pk_bf16_f32"] == 8192 // 2 // 64


@pytest.mark.parametrize(
    ("name", "reads"),
    [("rmsnorm", 2), ("rmsnorm_add_sq", 2), ("layernorm_stats", 2), ("layernorm_add_sq", 3)],
)
def test_passes_over_a_long_row(name, reads):
    counts, (x, *_) = counts_of(variant(name, 65536), "gfx942")
    assert counts.read_by_region["input 0"] == reads * x.nbytes


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(
    ("columns", "element", "alignment"),
    [
        (32768, "bf16", 16),
        (16384, "f32", 4),
        (16383, "f16", 2),
        (32767, "bf16", 2),
        (65536, "bf16", 16),
        (2040, "bf16", 2),
        ("?", "f32", 16),
    ],
)
def test_no_scratch_memory(simulated, name, columns, element, alignment):
    """These are the schedules that press hardest on registers."""
    found = metadata(variant(name, columns, element), simulated.name, alignment)
    assert found[".private_segment_fixed_size"] == found[".vgpr_spill_count"] == 0


@pytest.mark.parametrize("norm", ["rmsnorm", "layernorm"])
@pytest.mark.parametrize(
    ("row", "alignment"),
    [("128xbf16", 16), ("16384xbf16", 16), ("16384xbf16", 2), ("8191xf16", 2), ("20480xf32", 16)],
)
def test_no_scratch_memory_in_a_backward_kernel(simulated, norm, row, alignment):
    text = backward(norm, f"?x{row}", row, sums=1 + (norm == "layernorm"))
    assert metadata(text, simulated.name, alignment)[".private_segment_fixed_size"] == 0
