"""The table of scalar ALU instructions. One row holds an instruction's CDNA, RDNA 3 and RDNA 4 names."""

import numpy as np

from norm_mlir._simulator import integers
from norm_mlir._simulator.operation import FLOAT_CONDITIONS, INTEGER_CONDITIONS, Compute, Spread, Table

SCALAR = Table()
_add, _BITWISE, _UPWARD = SCALAR.add, Spread.BITWISE, Spread.UPWARD

_LOGIC: dict[str, Compute] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "andn1 and_not0": lambda a, b: ~a & b,
    "andn2 and_not1": lambda a, b: a & ~b,
    "orn1 or_not0": lambda a, b: ~a | b,
    "orn2 or_not1": lambda a, b: a | ~b,
}


def _saving(logic: Compute) -> Compute:
    return lambda mask, active: (active, logic(mask, active))


def _shift_add(count: int) -> Compute:
    return lambda a, b: integers.add_with_carry(integers.wide(a) << count, b)


def _add_bit_operations(bits: int) -> None:
    u, i, b = f"u{bits}", f"i{bits}", f"b{bits}"
    for names, logic in _LOGIC.items():
        for name in names.split():
            _add(f"s_{name}_{b}", f"{u} = {u} {u}", logic, _BITWISE, scc=True)
            _add(f"s_{name}_saveexec_{b}", f"{u} {u}@exec = {u} {u}@exec", _saving(logic), _BITWISE, scc=True)
    _add(f"s_mov_{b}", f"{u} = {u}", lambda a: a, _BITWISE)
    _add(f"s_not_{b}", f"{u} = {u}", np.invert, _BITWISE, scc=True)
    _add(f"s_brev_{b}", f"{u} = {u}", integers.reverse_bits, _BITWISE)
    _add(f"s_cselect_{b}", f"{u} = {u} {u} bit@scc", lambda a, b, c: np.where(c, a, b), _BITWISE)
    _add(f"s_cmov_{b}", f"{u} = {u} {u}@dst bit@scc", lambda a, b, c: np.where(c, a, b), _BITWISE)
    _add(f"s_lshl_{b}", f"{u} = {u} u32!", integers.shift_left, _BITWISE, scc=True)
    _add(f"s_lshr_{b}", f"{u} = {u} u32!", integers.shift_right, _BITWISE, scc=True)
    _add(f"s_ashr_{i}", f"{i} = {i} u32!", integers.shift_right, _BITWISE, scc=True)
    for t in (u, i):
        _add(
            f"s_bfe_{t}",
            f"{t} = {t} u32!",
            lambda a, f: integers.extract(a, f, f >> 16 & 127),
            _BITWISE,
            True,
        )
    _add(f"s_bfm_{b}", f"{u} = u32 u32", lambda w, o: integers.field_mask(w.astype(f"u{bits // 8}"), o))
    _add(f"s_bitcmp0_{b}", f"bit@scc = {u} u32!", lambda a, n: ~integers.shift_right(a, n) & 1, _BITWISE)
    _add(f"s_bitcmp1_{b}", f"bit@scc = {u} u32!", lambda a, n: integers.shift_right(a, n) & 1, _BITWISE)
    one = np.ones((1, 1), f"u{bits // 8}")
    _add(f"s_bitset0_{b}", f"{u} = u32! {u}@dst", lambda n, a: a & ~integers.shift_left(one, n), _BITWISE)
    _add(f"s_bitset1_{b}", f"{u} = u32! {u}@dst", lambda n, a: a | integers.shift_left(one, n), _BITWISE)
    _add(f"s_bcnt1_i32_{b}", f"u32 = {u}", np.bitwise_count, scc=True)
    _add(f"s_ff1_i32_{b} s_ctz_i32_{b}", f"i32 = {u}", integers.trailing_zeros)
    _add(f"s_flbit_i32_{b} s_clz_i32_{u}", f"i32 = {u}", integers.leading_zeros)


_add_bit_operations(32)
_add_bit_operations(64)

_add("s_movk_i32 s_sext_i32_i16", "i32 = i16", lambda a: a, _BITWISE)
_add("s_sext_i32_i8", "i32 = i8", lambda a: a, _BITWISE)
_add("s_flbit_i32 s_cls_i32", "i32 = i32", integers.leading_signs)
_add("s_pack_ll_b32_b16", "u32 = u16 u16", integers.pack, _BITWISE)
_add("s_pack_lh_b32_b16", "u32 = u16 u32", lambda a, b: integers.pack(a, b >> 16), _BITWISE)
_add("s_pack_hl_b32_b16", "u32 = u32 u16", lambda a, b: integers.pack(a >> 16, b), _BITWISE)
_add("s_pack_hh_b32_b16", "u32 = u32 u32", lambda a, b: integers.pack(a >> 16, b >> 16), _BITWISE)

_add("s_add_u32 s_add_co_u32", "u32 bit@scc = u32 u32", integers.add_with_carry, _UPWARD)
_add("s_sub_u32 s_sub_co_u32", "u32 bit@scc = u32 u32", integers.subtract_with_borrow, _UPWARD)
_add("s_addc_u32 s_add_co_ci_u32", "u32 bit@scc = u32 u32 bit@scc", integers.add_with_carry, _UPWARD)
_add("s_subb_u32 s_sub_co_ci_u32", "u32 bit@scc = u32 u32 bit@scc", integers.subtract_with_borrow, _UPWARD)
_add("s_add_i32 s_add_co_i32", "i32 bit@scc = i32 i32", integers.with_overflow(np.add), _UPWARD)
_add("s_sub_i32 s_sub_co_i32", "i32 bit@scc = i32 i32", integers.with_overflow(np.subtract), _UPWARD)
_add("s_addk_i32 s_addk_co_i32", "i32 bit@scc = i32@dst i16", integers.with_overflow(np.add), _UPWARD)
_add("s_add_nc_u64", "u64 = u64 u64", np.add, _UPWARD)
_add("s_sub_nc_u64", "u64 = u64 u64", np.subtract, _UPWARD)
_add("s_mul_i32", "i32 = i32 i32", np.multiply, _UPWARD)
_add("s_mulk_i32", "i32 = i32@dst i16", np.multiply, _UPWARD)
_add("s_mul_u64", "u64 = u64 u64", np.multiply, _UPWARD)
_add("s_abs_i32", "i32 = i32", np.abs, scc=True)
for _count in (1, 2, 3, 4):
    _add(f"s_lshl{_count}_add_u32", "u32 bit@scc = u32 u32", _shift_add(_count), _UPWARD)

for _t in ("i32", "u32"):
    _add(f"s_mul_hi_{_t}", f"{_t} = {_t} {_t}", integers.multiply_high)
    _add(f"s_min_{_t}", f"{_t} bit@scc = {_t} {_t}", lambda a, b: (np.minimum(a, b), a < b))
    _add(f"s_max_{_t}", f"{_t} bit@scc = {_t} {_t}", lambda a, b: (np.maximum(a, b), a >= b))
for _name, _condition in INTEGER_CONDITIONS.items():
    for _t in ("i32", "u32", "u64"):
        _add(f"s_cmp_{_name}_{_t}", f"bit@scc = {_t} {_t}", _condition)
    for _sign in "iu":
        _add(f"s_cmpk_{_name}_{_sign}32", f"bit@scc = {_sign}32 {_sign}16", _condition)

# gfx12's scalar float instructions are its vector ones under another prefix, but for these.
for _name, _condition in FLOAT_CONDITIONS.items():
    for _t in ("f32", "f16"):
        _add(f"s_cmp_{_name}_{_t}", f"bit@scc = {_t} {_t}", _condition)
_add("s_cvt_hi_f32_f16", "f32 = u32", lambda a: (a >> 16).astype(np.uint16).view(np.float16))
