"""The table of vector ALU instructions. One row holds an instruction's CDNA, RDNA 3 and RDNA 4 names."""

from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np

from norm_mlir._simulator import floats, integers
from norm_mlir._simulator.integers import pack, shift_left, shift_right, wide
from norm_mlir._simulator.operation import FLOAT_CONDITIONS, INTEGER_CONDITIONS, Compute, Spread, Table
from norm_mlir._simulator.values import Array


@cache
def vector_table(ieee: bool, fnuz: bool) -> Table:
    """Returns the table for one IEEE mode and one pair of fp8 formats."""
    table = Table()
    _add_bit_operations(table)
    _add_integer_arithmetic(table)
    _add_float_arithmetic(table, "f32", ieee)
    _add_float_arithmetic(table, "f16", ieee)
    table.add("v_mad_f32 v_madak_f32 v_madmk_f32", "f32 = f32 f32 f32", floats.mad)
    table.add("v_mac_f32", "f32 = f32 f32 f32@dst", floats.mad)
    _add_division(table)
    _add_conversions(table)
    _add_fp8(table, "fp8", ml_dtypes.float8_e4m3fnuz if fnuz else ml_dtypes.float8_e4m3fn)
    _add_fp8(table, "bf8", ml_dtypes.float8_e5m2fnuz if fnuz else ml_dtypes.float8_e5m2)
    for name, condition in INTEGER_CONDITIONS.items():
        for t in ("i16", "u16", "i32", "u32", "i64", "u64"):
            table.add(f"v_cmp_{name}_{t}", f"mask = {t} {t}", condition)
    return table


def _nested(inner: Compute, outer: Compute) -> Compute:
    return lambda a, b, c: outer(inner(a, b), c)


def _reversed(function: Compute) -> Compute:
    return lambda a, b, *rest: function(b, a, *rest)


def _add_bit_operations(table: Table) -> None:
    add = partial(table.add, spread=Spread.BITWISE)
    for bits in (16, 32, 64):
        u, i, b, count = f"u{bits}", f"i{bits}", f"b{bits}", f"u{min(bits, 32)}!"
        add(f"v_mov_{b}", f"{u} = {u}", lambda a: a)
        add(f"v_not_{b}", f"{u} = {u}", np.invert)
        add(f"v_and_{b}", f"{u} = {u} {u}", np.bitwise_and)
        add(f"v_or_{b}", f"{u} = {u} {u}", np.bitwise_or)
        add(f"v_xor_{b}", f"{u} = {u} {u}", np.bitwise_xor)
        add(f"v_cndmask_{b}", f"{u} = {u} {u} mask", lambda a, b, c: np.where(c, b, a))
        add(f"v_lshlrev_{b}", f"{u} = {count} {u}", _reversed(shift_left))
        add(f"v_lshrrev_{b}", f"{u} = {count} {u}", _reversed(shift_right))
        add(f"v_ashrrev_{i}", f"{i} = {count} {i}", _reversed(shift_right))
    add("v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32", "u32 = u32", lambda a: a)
    add("v_xnor_b32", "u32 = u32 u32", lambda a, b: ~(a ^ b))
    add("v_or3_b32", "u32 = u32 u32 u32", lambda a, b, c: a | b | c)
    add("v_xor3_b32", "u32 = u32 u32 u32", lambda a, b, c: a ^ b ^ c)
    add("v_and_or_b32", "u32 = u32 u32 u32", lambda a, b, c: a & b | c)
    add("v_lshl_or_b32", "u32 = u32 u32! u32", _nested(shift_left, np.bitwise_or))
    add("v_bfi_b32", "u32 = u32 u32 u32", lambda a, b, c: a & b | ~a & c)
    add("v_bfe_u32", "u32 = u32 u32! u32!", lambda a, offset, width: integers.extract(a, offset, width & 31))
    add("v_bfe_i32", "i32 = i32 u32! u32!", lambda a, offset, width: integers.extract(a, offset, width & 31))
    add("v_bfm_b32", "u32 = u32! u32!", integers.field_mask)
    add("v_bfrev_b32", "u32 = u32", integers.reverse_bits)
    add("v_alignbit_b32", "u32 = u32 u32 u8!", lambda a, b, c: (wide(a) << 32 | b) >> (c & 31))
    add("v_alignbyte_b32", "u32 = u32 u32 u8!", lambda a, b, c: (wide(a) << 32 | b) >> 8 * (c & 3))
    add("v_perm_b32", "u32 = u32 u32 u32!", integers.permute_bytes)
    add("v_pack_b32_f16", "u32 = f16 f16", pack)
    add("v_cvt_u32_u16", "u32 = u16", lambda a: a)
    add("v_cvt_i32_i16", "i32 = i16", lambda a: a)
    table.add("v_ffbh_u32 v_clz_i32_u32", "i32 = u32", integers.leading_zeros)
    table.add("v_ffbl_b32 v_ctz_i32_b32", "i32 = u32", integers.trailing_zeros)
    table.add("v_ffbh_i32 v_cls_i32", "i32 = i32", integers.leading_signs)
    table.add("v_bcnt_u32_b32", "u32 = u32 u32", lambda a, b: np.bitwise_count(a) + b)


def _multiply_add_wide(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """Returns `a * b + c` in 64 bits, and bit 64 of the exact result."""
    product = wide(a) * wide(b)
    total = product + c
    if c.dtype.kind == "u":
        return total, total < c
    return total, np.where((product < 0) == (c < 0), c < 0, total < 0)


def _add_integer_arithmetic(table: Table) -> None:
    add = partial(table.add, spread=Spread.UPWARD)
    for t in ("u16", "i16", "u32", "i32"):
        add(f"v_add_{t} v_add_nc_{t}", f"{t} = {t} {t}", np.add)
        add(f"v_sub_{t} v_sub_nc_{t}", f"{t} = {t} {t}", np.subtract)
        add(f"v_subrev_{t} v_subrev_nc_{t}", f"{t} = {t} {t}", _reversed(np.subtract))
        add(f"v_mul_lo_{t}", f"{t} = {t} {t}", np.multiply)
        _add_extrema(table, t, "min{}", "max{}", np.minimum, np.maximum)
        table.add(f"v_med3_{t}", f"{t} = {t} {t} {t}", floats.median(np.minimum, np.maximum))
    for s in "ui":
        add(f"v_mul_{s}32_{s}24", f"{s}32 = {s}24 {s}24", np.multiply)
        add(f"v_mad_{s}32_{s}24", f"{s}32 = {s}24 {s}24 {s}32", lambda a, b, c: a * b + c)
        add(f"v_mad_{s}16 v_mad_legacy_{s}16", f"{s}16 = {s}16 {s}16 {s}16", lambda a, b, c: a * b + c)
        add(f"v_mad_{s}32_{s}16", f"{s}32 = {s}16 {s}16 {s}32", lambda a, b, c: wide(a) * b + c)
        add(f"v_mad_{s}64_{s}32 v_mad_co_{s}64_{s}32", f"{s}64 mask = {s}32 {s}32 {s}64", _multiply_add_wide)
        table.add(f"v_mul_hi_{s}32", f"{s}32 = {s}32 {s}32", integers.multiply_high)
        table.add(f"v_mul_hi_{s}32_{s}24", f"{s}32 = {s}24 {s}24", integers.multiply_high)
    borrow = integers.subtract_with_borrow
    for name, with_carry, compute in (
        ("add", "addc", integers.add_with_carry),
        ("sub", "subb", borrow),
        ("subrev", "subbrev", _reversed(borrow)),
    ):
        add(f"v_{name}_co_u32", "u32 mask = u32 u32", compute)
        add(f"v_{with_carry}_co_u32 v_{name}_co_ci_u32", "u32 mask = u32 u32 mask", compute)
    add("v_add3_u32", "u32 = u32 u32 u32", lambda a, b, c: a + b + c)
    add("v_xad_u32", "u32 = u32 u32 u32", lambda a, b, c: (a ^ b) + c)
    add("v_lshl_add_u32", "u32 = u32 u32 u32", _nested(shift_left, np.add))
    add("v_add_lshl_u32", "u32 = u32 u32 u32", _nested(np.add, shift_left))
    # The hardware takes a count above 4 as 0.
    add("v_lshl_add_u64", "u64 = u64 u32 u64", lambda a, n, c: (a << (n & 7) * (n & 7 <= 4)) + c)


def _add_extrema(table: Table, t: str, low_name: str, high_name: str, low: Compute, high: Compute) -> None:
    """Adds a family of minima and maxima. In the names, `{}` is where the three-operand form has its 3."""
    for name, other_name, first, second in (
        (low_name, high_name, low, high),
        (high_name, low_name, high, low),
    ):
        table.add(f"v_{name.format('')}_{t}", f"{t} = {t} {t}", first)
        table.add(f"v_{name.format(3)}_{t}", f"{t} = {t} {t} {t}", _nested(first, first))
        mixed = name.format(other_name.partition("{")[0])
        table.add(f"v_{mixed}_{t}", f"{t} = {t} {t} {t}", _nested(first, second))


def _add_float_arithmetic(table: Table, t: str, ieee: bool) -> None:
    unary, binary, ternary = f"{t} = {t}", f"{t} = {t} {t}", f"{t} = {t} {t} {t}"
    table.add(f"v_add_{t}", binary, np.add)
    table.add(f"v_sub_{t}", binary, np.subtract)
    table.add(f"v_subrev_{t}", binary, _reversed(np.subtract))
    table.add(f"v_mul_{t}", binary, np.multiply)
    table.add(f"v_fma_{t} v_fmaak_{t} v_fmamk_{t}", ternary, floats.fma)
    table.add(f"v_fmac_{t}", f"{ternary}@dst", floats.fma)
    table.add(f"v_ldexp_{t}", f"{unary} i{t[1:]}", lambda a, n: np.ldexp(a, n.clip(-512, 512)))
    for name, rounding in {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rndne": np.rint}.items():
        table.add(f"v_{name}_{t}", unary, rounding)
    approximate: dict[str, Compute] = {
        "rcp": np.reciprocal,
        "rcp_iflag": np.reciprocal,
        "rsq": lambda x: 1 / np.sqrt(x),
        "sqrt": np.sqrt,
        "exp": np.exp2,
        "log": np.log2,
    }
    for name, function in approximate.items():
        table.add(f"v_{name}_{t} v_s_{name}_{t}", unary, floats.approximation(function))
    for stem, suffix, wins in (
        ("", "", "snan" if ieee else "none"),
        ("", "_num", "none"),
        ("imum", "", "nan"),
    ):
        low, high = floats.extremum(False, wins), floats.extremum(True, wins)
        _add_extrema(table, t, f"min{stem}{{}}{suffix}", f"max{stem}{{}}{suffix}", low, high)
        if not stem:
            table.add(f"v_med3{suffix}_{t}", ternary, floats.median(low, high))
    for name, condition in FLOAT_CONDITIONS.items():
        table.add(f"v_cmp_{name}_{t}", f"mask = {t} {t}", condition)
    # It looks at the bits, which no denormal mode flushes.
    table.add(
        f"v_cmp_class_{t}", f"mask = u{t[1:]} u16", lambda x, c: floats.classify(x.view(f"f{x.itemsize}"), c)
    )


def _add_division(table: Table) -> None:
    table.add("v_div_scale_f32", "f32 mask = f32 f32 f32", floats.div_scale)
    table.add("v_div_fmas_f32", "f32 = f32 f32 f32 mask@vcc", floats.div_fmas)
    table.add("v_div_fixup_f32", "f32 = f32 f32 f32", floats.div_fixup)
    table.add("v_frexp_mant_f32", "f32 = f32", lambda x: np.frexp(x)[0])
    table.add("v_frexp_exp_i32_f32", "i32 = f32", lambda x: np.where(np.isfinite(x), np.frexp(x)[1], 0))


def _descaled(x: Array, scale: Array) -> Array:
    return np.asarray(np.ldexp(x, 127 - floats.exponent(scale)))


def _add_conversions(table: Table) -> None:
    for result, source in map(str.split, ("f32 i32", "f32 u32", "f32 f16", "f16 f32", "f16 i16", "f16 u16")):
        table.add(f"v_cvt_{result}_{source}", f"{result} = {source}", lambda a: a)
    for result, dtype in {"i32": "i4", "u32": "u4", "i16": "i2", "u16": "u2"}.items():
        table.add(f"v_cvt_{result}_f{result[1:]}", f"{result} = f{result[1:]}", floats.to_integer(dtype))
    table.add("v_cvt_f32_ubyte", "f32 = u8", lambda a: a)
    table.add("v_cvt_f32_bf16", "f32 = u16", lambda a: (a.astype(np.uint32) << 16).view(np.float32))
    table.add(
        "v_cvt_scalef32_pk_fp4_f32",
        "u8 = f32 f32 u32",
        lambda a, b, scale: pack(
            floats.to_fp4(_descaled(a, scale)), floats.to_fp4(_descaled(b, scale)), width=4
        ),
        Spread.PAIR,
    )

    def add_pair(names: str, source: str, convert: Compute) -> None:
        table.add(names, f"u32 = {source} {source}", lambda a, b: pack(convert(a), convert(b)), Spread.PAIR)

    add_pair("v_cvt_pk_bf16_f32", "f32", floats.to_bf16)
    add_pair("v_cvt_pk_f16_f32", "f32", lambda x: x.astype(np.float16))
    add_pair("v_cvt_pkrtz_f16_f32 v_cvt_pk_rtz_f16_f32", "f32", floats.to_f16_toward_zero)
    add_pair("v_cvt_pk_i16_f32", "f32", floats.to_integer("int16"))
    add_pair("v_cvt_pk_u16_f32", "f32", floats.to_integer("uint16"))
    add_pair("v_cvt_pk_i16_i32", "i32", lambda x: x.clip(-0x8000, 0x7FFF).astype(np.int16))
    add_pair("v_cvt_pk_u16_u32", "u32", lambda x: np.minimum(x, 0xFFFF))
    for s, low, high in (("i", -128, 127), ("u", 0, 255)):
        table.add(f"v_ashr_pk_{s}8_i32", "u16 = i32 i32 u32", _shift_and_saturate(low, high), Spread.PAIR)


def _shift_and_saturate(low: int, high: int) -> Compute:
    return lambda a, b, n: pack(*(shift_right(x, n).clip(low, high) & 0xFF for x in (a, b)), width=8)


def _add_fp8(table: Table, name: str, dtype: Any) -> None:
    def narrow(a: Array, b: Array) -> Array:
        return pack(floats.to_fp8(a, dtype), floats.to_fp8(b, dtype), width=8)

    table.add(f"v_cvt_f32_{name}", "f32 = u8", lambda a: a.view(dtype))
    table.add(f"v_cvt_pk_{name}_f32", "u16 = f32 f32", narrow, Spread.PAIR)
    table.add(
        f"v_cvt_scalef32_pk_{name}_f32",
        "u16 = f32 f32 u32",
        lambda a, b, scale: narrow(_descaled(a, scale), _descaled(b, scale)),
        Spread.PAIR,
    )
