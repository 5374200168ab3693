"""What the AMD code objects hold, and what the simulator counts when it runs them."""

import re
from collections import Counter

import pytest
from harness import VARIANTS, Machine, backward, inputs_for, one_op, variant

from norm_mlir._simulator import SimulatorFault
from norm_mlir.dialect.context import parse
from norm_mlir.lowering.backends.amd import code_object
from norm_mlir.lowering.pipeline.stages import build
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


def assembly(text, chip):
    return build(parse(text), ScheduleOptions(chip), "asm").products["asm"]


@pytest.mark.parametrize(
    ("chip", "hint"),
    [("gfx942", "nt"), ("gfx950", "nt"), ("gfx90a", "slc"), ("gfx908", "slc"), ("gfx1100", None)],
)
def test_x_the_residual_and_the_sum_stream_past_the_cache_on_cdna(chip, hint):
    accesses = re.findall(
        r"buffer_(load|store)\w+ .* offen(?: offset:\d+)?(.*)", assembly(variant("rmsnorm_add"), chip)
    )
    hinted = Counter((kind, hint in flags.split() if hint else bool(flags)) for kind, flags in accesses)
    streamed = {("load", True): 8, ("load", False): 4, ("store", True): 4, ("store", False): 4}
    assert hinted == (streamed if hint else {("load", False): 12, ("store", False): 8})


@pytest.mark.parametrize("chip", ["gfx90a", "gfx942", "gfx950"])
def test_preloaded_arguments_leave_no_scalar_load(chip):
    text = one_op("rmsnorm", ["?x8192xbf16"], ["?x8192xbf16"], "eps = 1.0 : f32")
    assert not [name for name in counts_of(text, chip)[0].mnemonics if name.startswith("s_load")]


@pytest.mark.parametrize(
    ("old", "new", "kind", "message"),
    [
        (r"s_waitcnt lgkmcnt\(0\)", "", "missing wait", "s2 is read"),
        (r"s\[0:1\], 0x0", "s[0:1], 0x8", "unequal entries", "s2 does not hold"),
        (r"s_load_dwordx2 .*", "", "unequal entries", "s2 does not hold"),
        (r"s_branch .*", "s_nop 0", "unequal entries", "must branch"),
        (r"(s_branch .*)\n\s*.p2align\s+8", r"\1", "unequal entries", "p2align 8"),
        (r"preload_offset 0", "preload_offset 1", "unequal entries", "s2 does not hold"),
    ],
)
def test_a_fault_in_either_entry_of_a_preloading_kernel(tmp_path, monkeypatch, old, new, kind, message):
    text = variant("rmsnorm_add", 256)
    (file := tmp_path / "broken.s").write_text(re.sub(old, new, assembly(text, "gfx942"), count=1))
    monkeypatch.setenv("AMD_INSERT_AMDGCN", str(file))
    with pytest.raises(SimulatorFault, match=message) as raised:
        Machine("gfx942").run(text, *inputs_for(text))
    assert raised.value.kind == kind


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
@pytest.mark.sampled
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
