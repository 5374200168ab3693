"""`norm.attention` meets the reference with every feature, reads only what it must, and never strays."""

import itertools
import re

import numpy as np
import pytest
from attention_cases import FP8, check, has_matrix_unit, paged, pinned, program, qkv, random_case
from harness import BF16, Machine, fenced, same_bits, spread

import norm_mlir
from norm_mlir import NormError
from norm_mlir.dialect.context import parse, session
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions


@pytest.fixture
def chip(machine):
    """The machine, or a chip of its family in the place of one that has no matrix unit."""
    stand_in = {"gfx908": "gfx942", "gfx1030": "gfx950"}
    return machine if has_matrix_unit(machine) else Machine(stand_in[machine.name])


def bytes_read(machine):
    return sum(launch.counts.bytes_read for launch in machine.launches)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 8)) for n in range(60)])
@pytest.mark.sampled
def test_a_drawn_combination_meets_the_reference(chip, seed):
    arrays, attributes, options = random_case(seed, large=chip.name == "gpu")
    check(chip, arrays, attributes, **options)


@pytest.mark.parametrize(
    "size", [80, 96, 160, *(pytest.param(n, marks=pytest.mark.slow) for n in (208, 256))]
)
def test_odd_head_sizes_touch_nothing_past_a_row(chip, size):
    arrays = qkv(queries=1 if size == 96 else 9, keys=33, heads=4, kv_heads=1, size=size)
    check(chip, {role: fenced(array, at_end=True) for role, array in arrays.items()}, "causal")


def test_few_workgroups_split_the_keys_and_many_do_not(chip):
    check(chip, qkv(keys=1100, heads=2, kv_heads=1, size=16))
    assert chip.launches[-1].kernel.endswith("_merge")
    check(chip, qkv(batch=3, keys=20, heads=2, kv_heads=1, size=16))
    assert chip.launches[-1].kernel.endswith("_splits")


@pytest.mark.parametrize(("queries", "tile_rows"), [(64, 64), (256, 128)])
def test_a_wave_takes_32_rows_only_over_long_splits(queries, tile_rows):
    text = program(qkv(queries=queries, keys=8192, heads=32, kv_heads=8, size=96), static=True)
    assert build(parse(text), ScheduleOptions("sm_90"), "scheduled").interfaces[0].rows_per_block == tile_rows


def test_fixed_splits_give_a_sequence_the_same_bits_in_any_batch(chip):
    arrays = qkv(batch=3, keys=700, size=16) | {"lengths": np.array([200, 700, 1], np.int32)}
    alone = {role: array[:1, :200] if role in "kv" else array[:1] for role, array in arrays.items()}
    together = check(chip, arrays, split_keys=256)
    assert same_bits([result[:1] for result in together], check(chip, alone, split_keys=256))


@pytest.mark.parametrize("role", ["lengths", "pages", "query_starts", "key_starts"])
def test_bad_integers_stay_inside_the_tensors(chip, role):
    arrays = qkv(batch=4, queries=2, size=16)
    arrays = paged(arrays, 16, np.random.default_rng(0), spare=0) if role == "pages" else arrays
    bad = np.array([1 << 40, -(1 << 40), 5, (1 << 31) + 1, -1])
    for name in {"query_starts": "q", "key_starts": "kv"}.get(role, ""):
        arrays[name] = arrays[name].reshape(1, -1, *arrays[name].shape[2:])
    arrays[role] = np.resize(bad, {"lengths": 4, "pages": (4, 3)}.get(role, 5))
    arrays = {name: fenced(np.nan_to_num(array), at_end=True) for name, array in arrays.items()}
    if role == "query_starts":  # Starts that go backwards give no defined result.
        assert chip.run(program(arrays), *arrays.values())[0].shape == arrays["q"].shape
    else:
        check(chip, arrays)


@pytest.mark.parametrize("hidden", [False, -np.inf, "lowest"])
def test_keys_that_a_mask_hides_from_all_never_reach_a_result(chip, hidden):
    arrays, keys = qkv(queries=3, keys=600, size=16), np.arange(600)
    shown = (keys > 20) & (keys < 330) & ((keys < 70) | (keys > 300)) & (keys % 7 != 0)
    for role in "kv":
        arrays[role][:, ~shown] = np.nan
    shown = (shown & ((keys + np.arange(3)[:, None]) % 5 != 0))[None, None]
    filler = -3.3895313892515355e38 if hidden == "lowest" else hidden
    out, _ = check(
        chip, arrays | {"mask": shown if hidden is False else np.where(shown, 0, filler).astype(BF16)}
    )
    assert np.isfinite(out.astype(np.float32)).all()


def test_a_mostly_empty_cache_costs_little():
    machine, arrays = Machine("gfx942"), qkv(keys=2048, heads=4, kv_heads=1, size=128)
    check(machine, arrays | {"mask": np.arange(2048)[None, None, None] < 50}, lse=False)
    assert bytes_read(machine) < 0.15 * (arrays["k"].nbytes + arrays["v"].nbytes)


def test_grouped_heads_read_the_cache_once():
    machine, arrays = Machine("gfx942"), qkv(keys=1024, heads=8, kv_heads=1, size=128)
    check(machine, arrays, lse=False, split_keys=1024)
    assert 1 < bytes_read(machine) / (arrays["k"].nbytes + arrays["v"].nbytes) < 1.15


def test_a_row_of_lowest_numbers_averages_all_its_keys(chip):
    arrays = qkv(keys=300, size=16) | {"mask": np.full((1, 1, 1, 300), np.finfo(np.float32).min)}
    out, _ = check(chip, arrays, split_keys=256)
    assert np.allclose(
        out[0, 0, 0].astype(np.float32), arrays["v"][0, :, 0].astype(np.float32).mean(0), atol=2e-3
    )


@pytest.mark.parametrize("role", "qkv")
def test_a_nan_that_is_seen_shows(chip, role):
    arrays = qkv(size=16)
    arrays[role][0, 0, 0, 3] = np.nan
    assert np.isnan(check(chip, arrays)[0].astype(np.float32)[0, 0, 0, 3])


@pytest.mark.parametrize("stored", FP8)
def test_every_fp8_code_is_widened_exactly(chip, stored):
    codes = np.arange(256, dtype=np.uint8).view(stored).reshape(4, 1, 1, 64)
    codes[np.isinf(codes)] = 0  # A weight of zero would turn an infinity into NaN.
    arrays = {"q": np.zeros(codes.shape, BF16), "k": np.zeros_like(codes), "v": codes}
    out = chip.run(program(arrays), *arrays.values())[0]
    assert np.array_equal(out.astype(np.float32), codes.astype(np.float32), equal_nan=True)


def test_misaligned_and_strided_tensors(chip):
    arrays = qkv(queries=5, size=32)
    views, out = [spread(array, 1, 2) for array in arrays.values()], spread(arrays["q"], 3, 0)
    assert same_bits(chip.run(program(arrays), *views, out=out), check(chip, arrays, lse=False))


def test_the_result_may_take_the_place_of_q(chip):
    arrays = qkv(queries=5, size=32)
    expected = check(chip, arrays, lse=False)
    assert same_bits(chip.run(program(arrays), *arrays.values(), out=arrays["q"]), expected)


@pytest.mark.parametrize("sizes", [{"keys": 0}, {"queries": 0}, {"batch": 0}], ids=str)
def test_empty_tensors(chip, sizes):
    arrays = qkv(size=16, **sizes)
    (out,) = chip.run(program(arrays), *arrays.values())
    assert out.shape == arrays["q"].shape and not out.astype(np.float32).any()


@pytest.mark.parametrize(
    "pins",
    [
        {"stages": 2, "key_waves": 2, "column_waves": 2, "wave_keys": 16},
        {"stages": 0, "tile_rows": 32, "row_waves": 2, "key_waves": 2, "wave_keys": 16},
        pytest.param({"stages": 1, "tile_rows": 64, "row_waves": 2, "wave_keys": 32}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_pinned_schedules(chip, pins):
    pins = {"tile_rows": 8, "wave_keys": 8} if chip.name == "cpu" else pins
    if chip.name.startswith("gfx11"):  # More keys spill on RDNA 3, which the simulator cannot run.
        pins = pins | {"wave_keys": 16}
    check(chip, qkv(queries=19, keys=90, size=48), "causal", **pins)


def test_dynamic_heads_and_head_sizes():
    text = program(qkv()).replace("4x32x", "?x?x").replace("2x32x", "?x?x")
    for heads, size in ((6, 16), (2, 48)):
        Machine("cpu").check(text, *qkv(heads=heads, size=size).values())


def test_attention_between_row_kernels():
    rows = "tensor<?x?x2x16xbf16>"
    text = f"""func.func @f(%q: {rows}, %k: {rows}) -> {rows} {{
      %n = "norm.rmsnorm"(%q) {{eps = 1.0e-6 : f32}} : ({rows}) -> {rows}
      %a = "norm.attention"(%n, %k, %k) : ({rows}, {rows}, {rows}) -> {rows}
      %y = arith.addf %a, %q : {rows}
      return %y : {rows}
    }}"""
    Machine("cpu").check(text, *itertools.islice(qkv(heads=2, size=16).values(), 2), kernels=3)


@pytest.mark.parametrize(
    ("role", "shape", "message"),
    [
        ("v", (1, 41, 2, 32), "v must have shape 1x40x2x32, but has shape 1x41x2x32"),
        ("lengths", (2,), "lengths must have shape 1, but has shape 2"),
        ("mask", (1, 1, 1, 39), "mask must broadcast to 1x4x1x40"),
        ("mask", (1, 1, 1, 1), "mask must have shape 1x1x1x40"),
    ],
)
def test_sizes_that_do_not_fit_are_named(role, shape, message):
    arrays = qkv() | {"lengths": np.ones(1, np.int32), "mask": np.ones((1, 1, 1, 40), bool)}
    function = norm_mlir.compile(program(arrays), "cpu")["f"]
    with pytest.raises(NormError, match=message):
        function(*(arrays | {role: np.ones(shape, arrays[role].dtype)}).values())


@pytest.mark.parametrize("target", ["gfx908", "gfx1030"])
def test_a_chip_with_no_matrix_unit_says_so(target):
    with pytest.raises(NormError, match=f"{target} has no matrix unit that we use"):
        Machine(target).run(program(qkv()), *qkv().values())


def test_an_impossible_tuning_says_why():
    with pytest.raises(NormError, match="bytes of shared memory, but gfx942 has 65536"):
        arrays = qkv(size=256)
        Machine("gfx942").run(program(arrays), *arrays.values(), tuning=pinned(stages=2, wave_keys=128))


@pytest.mark.parametrize(
    ("target", "tile_rows", "seed"),
    [("gfx1102", 128, 19), ("gfx1102", 128, 676), ("gfx1201", 16, 49), ("gfx1201", 64, 648)],
)
def test_the_fullest_default_schedules_do_not_spill(target, tile_rows, seed):
    """These have long steps on RDNA 3, and codes to widen on RDNA 4."""
    arrays, attributes, options = random_case(seed)
    with session():
        module = parse(program(arrays, attributes, options["lse"], options["static"]))
        built = build(module, ScheduleOptions(target, tile_rows=tile_rows), "asm")
    assert set(re.findall(r"\.vgpr_spill_count: +(\d+)", built.products["asm"])) == {"0"}
