"""fp8, MX, groups, and the layouts of scales."""

import ml_dtypes
import numpy as np
import pytest
from harness import BF16, Machine, assert_within_tolerance, inputs_for, one_op, same_bits, spread

from norm_mlir import NormError
from norm_mlir.dialect.types import CODES, ELEMENTS
from norm_mlir.lowering import abi

MINIFLOATS = [codes.name for codes in CODES if codes.minifloat]
E8M0 = "f8E8M0FNU"


def quantise(machine, x, codes, scale, attributes=""):
    element = "bf16" if x.dtype == BF16 else "f32"
    text = one_op(
        "quant", [f"?x{x.shape[1]}x{element}"], [f"?x{x.shape[1]}x{codes}", f"?x{scale}"], attributes
    )
    return machine.check(text, x)


def nibbles(packed):
    return np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)


@pytest.mark.parametrize("columns", [8192, 2])
@pytest.mark.parametrize("codes", MINIFLOATS)
def test_every_bf16_value_converts_as_ml_dtypes_does(machine, codes, columns):
    x = np.arange(65536, dtype=np.uint16).view(BF16).reshape(-1, columns)
    text = one_op("quant_static", [f"?x{columns}xbf16", "f32"], [f"?x{columns}x{codes}"])
    (q,) = machine.run(text, x, np.ones((), np.float32))
    element, numbers = ELEMENTS[codes], ~np.isnan(x.astype(np.float32))
    largest = float(ml_dtypes.finfo(element.dtype).max)
    expected = np.clip(x.astype(np.float32)[numbers], -largest, largest).astype(element.dtype)
    found = nibbles(q) if codes == "f4E2M1FN" else q.view(np.uint8)
    assert np.array_equal(found[numbers], expected.view(np.uint8))


@pytest.mark.parametrize(
    ("codes", "native"),
    [
        ("f8E4M3FN", {"gfx950": "v_cvt_pk_fp8_f32", "gfx1201": "v_cvt_pk_fp8_f32"}),
        ("f8E5M2", {"gfx950": "v_cvt_pk_bf8_f32", "gfx1201": "v_cvt_pk_bf8_f32"}),
        ("f8E4M3FNUZ", {"gfx942": "v_cvt_pk_fp8_f32"}),
        ("f8E5M2FNUZ", {"gfx942": "v_cvt_pk_bf8_f32"}),
        ("f4E2M1FN", {"gfx950": "v_cvt_scalef32_pk_fp4_f32"}),
    ],
)
@pytest.mark.parametrize("name", ["gfx942", "gfx950", "gfx90a", "gfx1201"])
def test_a_chip_converts_just_its_own_formats_in_hardware(name, codes, native):
    machine = Machine(name)
    quantise(machine, np.linspace(-3, 5, 64, dtype=np.float32)[None], codes, "1xf32")
    used = [mnemonic for mnemonic in machine.launches[0].counts.mnemonics if "cvt" in mnemonic]
    assert used == ([native[name]] if name in native else [])


@pytest.mark.parametrize(
    ("codes", "amax", "bytes_by_rule"),
    [
        (
            "f4E2M1FN",
            [6, 6.5, 7],
            {"floor": [127, 127, 127], "even": [127, 127, 128], "round_up": [127, 128, 128]},
        ),
        ("f8E4M3FN", [1.75, 1.8], {"floor": [119, 119], "even": [120, 120], "round_up": [119, 120]}),
    ],
)
@pytest.mark.parametrize("rule", ["floor", "even", "round_up"])
def test_mx_scale_rules(machine, codes, amax, bytes_by_rule, rule):
    x = (np.array(amax)[:, None] * np.linspace(-1, 0.9, 32)).astype(np.float32)
    _, scale = quantise(machine, x, codes, f"1x{E8M0}", f'scale_rule = "{rule}"')
    assert scale.view(np.uint8)[:, 0].tolist() == bytes_by_rule[rule]


@pytest.mark.parametrize("codes", ["f8E4M3FN", "f8E5M2", "f4E2M1FN"])
def test_mx_extremes(machine, codes):
    x = np.repeat(
        np.array([[0, 2.0**-101, 2.0**-100, 3e38, np.inf, np.nan, 1, -np.nan]], np.float32), 32, axis=1
    )
    _, scale = quantise(machine, x, codes, f"8x{E8M0}")
    assert scale.view(np.uint8)[0, [0, 1, 4, 5, 7]].tolist() == [0, 0, 254, 255, 255]


def test_mxfp4_ties(machine):
    x = np.tile(np.array([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], np.float32), (1, 4))
    q, scale = quantise(machine, x, "f4E2M1FN", f"1x{E8M0}")
    assert scale.view(np.uint8).tolist() == [[127]]
    assert nibbles(q).view(ml_dtypes.float4_e2m1fn)[0].astype(float).tolist() == [6, 0, 1, 1, 2, 2, 4, 4] * 4


def norm_then_quant(columns, codes, scale, weight="bf16"):
    x, y, q = (f"tensor<?x{columns}x{element}>" for element in ("bf16", "f32", codes))
    w, static = f"tensor<{columns}x{weight}>", scale is None
    results = q if static else f"{q}, tensor<?x{scale}>"
    quant = f'"norm.quant_static"(%y, %s) : ({y}, tensor<f32>)' if static else f'"norm.quant"(%y) : ({y})'
    values = "%q" if static else "%q, %scale"
    return f"""
    func.func @f(%x: {x}, %w: {w}{", %s: tensor<f32>" * static}) -> ({results}) {{
      %y = "norm.rmsnorm"(%x, %w) {{eps = 1.0e-6 : f32}} : ({x}, {w}) -> {y}
      {values} = {quant} -> ({results})
      return {values} : {results}
    }}"""


def test_a_packed_store_at_a_rows_end(machine):
    q, scale = np.full(48 + 16, 77, np.uint8), np.full(3 + 16, 77, np.uint8)
    out = q[:48].reshape(1, 48), scale[:3].reshape(1, 3).view(ml_dtypes.float8_e8m0fnu)
    machine.run(
        norm_then_quant(96, "f4E2M1FN", f"3x{E8M0}"), np.ones((1, 96), BF16), np.ones(96, BF16), out=out
    )
    assert (q.tolist(), scale.tolist()) == ([0x66] * 48 + [77] * 16, [125] * 3 + [77] * 16)


def test_a_width_between_table_entries(machine):
    text = norm_then_quant(5120, "f8E4M3FN", "40xf32")
    q, scale = machine.run(text, np.ones((8, 5120), BF16), np.ones(5120, BF16))
    assert (q.astype(np.float32) == 448).all()
    np.testing.assert_allclose(scale, 1 / 448, rtol=1e-5)


def test_mixed_types(machine):
    text = norm_then_quant(4, "f8E4M3FN", None, weight="f32")
    (q,) = machine.run(text, np.array([[1, 2, 3, 4]], BF16), np.ones(4, np.float32), np.ones((), np.float32))
    assert q.astype(np.float32).tolist() == [[0.375, 0.75, 1.125, 1.5]]


def test_fnuz_has_no_negative_zero(machine):
    text = one_op("quant_static", ["?x4xf32", "f32"], ["?x4xf8E4M3FNUZ"])
    (q,) = machine.run(text, np.array([[1, -0.0, -1e-9, -1]], np.float32), np.ones((), np.float32))
    assert q.view(np.uint8).tolist() == [[0x40, 0, 0, 0xC0]]


@pytest.mark.parametrize(
    ("attributes", "codes", "scales"),
    [
        ('rounding = "toward_zero"', [50, -127], [1, 1]),
        ("zero_scale = 0.0 : f32", [51, -127], [1, 0]),
        ("amax_max = 63.5 : f32", [102, -128], [0.5, 1]),
        ("amax_max = 63.5 : f32, qmax = 127", [102, -127], [0.5, 1]),
    ],
)
def test_int8_conventions(machine, attributes, codes, scales):
    q, scale = quantise(machine, np.array([[50.8, -127], [0, 0]], np.float32), "i8", "1xf32", attributes)
    assert (q.tolist(), scale[:, 0].tolist()) == ([codes, [0, 0]], scales)


@pytest.mark.parametrize(
    ("guard", "codes", "scales"),
    [
        ("zero", [[0, 0], [np.nan, np.nan]], [1, np.nan]),
        ("zero_or_nan", [[0, 0], [np.nan, 448]], [1, 1]),
        ("none", [[np.nan, np.nan], [np.nan, np.nan]], [1, np.nan]),
    ],
)
def test_guards(machine, guard, codes, scales):
    x = np.array([[0, 0], [np.nan, 1000]], np.float32)
    q, scale = quantise(machine, x, "f8E4M3FN", "1xf32", f'guard = "{guard}"')
    np.testing.assert_array_equal(q.astype(np.float32), codes)
    np.testing.assert_array_equal(scale[:, 0], scales)


@pytest.mark.parametrize(
    ("columns", "group"), [(64, 2), (96, 3), (70, 7), (960, 96), (4096, 1024), (65536, 64)]
)
def test_any_group_size(machine, columns, group):
    text = norm_then_quant(columns, "i8", f"{columns // group}xf32")
    x, weight = inputs_for(text, rows=3)
    x[1, 5] = np.nan
    machine.check(text, x, weight)


@pytest.mark.parametrize(
    ("columns", "group", "codes", "scale"),
    [
        (2880, 128, "f8E4M3FN", "f32"),
        (1001, 128, "i8", "f32"),
        (202, 32, "f4E2M1FN", E8M0),
        (40001, 64, "i8", "f32"),
    ],
)
def test_a_last_group_that_is_partial(machine, columns, group, codes, scale):
    rows, groups = f"?x{columns}", -(-columns // group)
    text = one_op(
        "quant", [f"{rows}xbf16"], [f"{rows}x{codes}", f"?x{groups}x{scale}"], f"group_size = {group}"
    )
    (x,) = inputs_for(text, rows=3)
    x[:, 0] = 1000  # A load past the row's end would find this, or the gap's 55.
    scales = np.zeros((3, groups + 1), ELEMENTS[scale].dtype)
    beyond = scales[:, -1].tobytes()
    results = machine.run(text, spread(x, 0, 8), out=(None, scales[:, :-1]))
    assert_within_tolerance(text, [x], results)
    assert scales[:, -1].tobytes() == beyond


@pytest.mark.parametrize("columns", [64, 4160])
def test_groups_of_a_dynamic_row(machine, columns):
    text = one_op("quant", ["?x?xbf16"], ["?x?xf4E2M1FN", f"?x?x{E8M0}"], "group_size = 32")
    q, scale = machine.check(text, *inputs_for(text, 3, columns))
    assert (q.shape, scale.shape) == ((3, columns // 2), (3, columns // 32))
    with pytest.raises(
        NormError, match="has rows of 48, but its groups or packed codes need a multiple of 32"
    ):
        machine.run(text, *inputs_for(text, 3, 48))


@pytest.mark.parametrize("global_scale", [1, 100, -3, 0])
def test_nvfp4(machine, global_scale):
    text = one_op("quant_global", ["?x4096xbf16", "1xf32"], ["?x4096xf4E2M1FN", "?x256xf8E4M3FN"])
    amax = np.arange(0x3800, 0x4600, 7, dtype=np.uint16).view(BF16).astype(np.float32)
    amax[:3] = 0, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        x = (amax[:, None] * np.linspace(-1, 0.9, 16)).astype(BF16).reshape(2, 4096)
        wanted = np.clip(amax.astype(np.float64) * global_scale / 6, -448, 448)
    _, scales = machine.check(text, x, np.full(1, global_scale, np.float32))
    found, expected = (each.astype(np.float32).ravel() for each in (scales, wanted.astype(scales.dtype)))
    assert np.isclose(found, expected, rtol=0, atol=0, equal_nan=True).mean() > 0.98 and np.isnan(found[2])


@pytest.mark.parametrize("launch_limit", [1000, 130])
def test_swizzled_scales(machine, monkeypatch, launch_limit):
    monkeypatch.setattr(abi, "MAX_ROWS", launch_limit)
    plain, swizzled = (norm_then_quant(96, "f4E2M1FN", f"6xf8E4M3FN{end}") for end in ("", ', "swizzled"'))
    x, weight = inputs_for(plain, rows=170)
    q, scales = machine.check(plain, x, weight)
    padded = np.pad(scales.view(np.uint8), [(0, 256 - 170), (0, 8 - 6)])
    expected = padded.reshape(2, 4, 32, 2, 4).transpose(0, 3, 2, 1, 4).reshape(256, 8)
    assert same_bits(machine.check(swizzled, x, weight), (q, expected))


def test_column_major_and_padded_scales(machine):
    plain = norm_then_quant(512, "f8E4M3FN", "4xf32")
    arguments = inputs_for(plain, rows=6)
    _, expected = machine.check(plain, *arguments)
    _, scale = machine.check(norm_then_quant(512, "f8E4M3FN", '4xf32, "column_major"'), *arguments)
    assert np.array_equal(scale, expected) and machine.launches[0].arguments[-2:] == (1, 6)
    padded = np.full((4, 8), 77, np.float32)
    machine.run(plain, *arguments, out=(None, padded.T[:6]))
    assert np.array_equal(padded.T[:6], expected) and (padded[:, 6:] == 77).all()
    assert machine.launches[0].arguments[-2:] == (1, 8)


@pytest.mark.parametrize("launch_limit", [1000, 40])
def test_shuffled_scales(machine, monkeypatch, launch_limit):
    monkeypatch.setattr(abi, "MAX_ROWS", launch_limit)
    plain, shuffled = (
        norm_then_quant(320, "f4E2M1FN", f"10x{E8M0}{layout}") for layout in ("", ', "shuffled"')
    )
    x, weight = inputs_for(plain, rows=70)
    weight = (weight * 2.0 ** np.repeat(np.arange(10), 32)).astype(BF16)
    q, scales = machine.check(plain, x, weight)
    # As AITER's e8m0_shuffle lays them out, after padding to 256 rows and a multiple of 8 columns.
    padded = np.pad(scales.view(np.uint8), [(0, 256 - 70), (0, 16 - 10)])
    expected = padded.reshape(8, 2, 16, 2, 2, 4).transpose(0, 3, 5, 2, 4, 1).reshape(256, 16)
    results = machine.run(shuffled, x, weight)
    assert same_bits(results, (q, expected))
    assert_within_tolerance(shuffled, (x, weight), results)
