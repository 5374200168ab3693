"""The matrix instructions. `test_sim_faults.py` has their misuses, and `test_sim_vector.py` the conversions.

The layouts here go from a register to its element, as AMD's matrix instruction calculator prints them. The
simulator's go the other way.
"""

from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from sim_harness import build, is_cdna, launch, run, wait_all

from norm_mlir._simulator import FaultKind, SimulatorFault, load
from norm_mlir.lowering.backends import backend_of
from norm_mlir.lowering.backends.toolchain import assemble
from norm_mlir.passes.targets import find_target

SETTLE = "s_nop 15; s_nop 3"
FIRST_A, FIRST_B, FIRST_C = 0, 8, 16


@dataclass(frozen=True)
class Product:
    chip: str
    mnemonic: str

    def __str__(self):
        return f"{self.chip} {self.mnemonic}"

    @property
    def dtype(self):
        return ml_dtypes.bfloat16 if "bf16" in self.mnemonic else np.float16

    @property
    def depth(self):
        return 32 if "x32" in self.mnemonic else 16

    @property
    def lanes(self):
        return 64 if is_cdna(self.chip) else 32

    @property
    def factor(self):
        """The row and the k of A in each lane and 16-bit half."""
        count = {"gfx1100": 16, "gfx1201": 8}.get(self.chip, self.depth // 4)
        lane, half = np.indices((self.lanes, count))
        k = {"gfx1100": half, "gfx1201": 8 * (half // 4) + 4 * (lane // 16) + half % 4}
        return lane % 16, k.get(self.chip, count * (lane // 16) + half)

    @property
    def accumulator(self):
        """The row and the column of C in each lane and register."""
        count = 256 // self.lanes
        lane, register = np.indices((self.lanes, count))
        row = 2 * register + lane // 16 if self.chip == "gfx1100" else count * (lane // 16) + register
        return row, lane % 16

    @property
    def sizes(self):
        """The registers of A or B, and those of C or D."""
        return self.factor[0].shape[1] // 2, 256 // self.lanes

    def random(self, waves):
        """A, B and C for each wave. Sums of their products are exact in float32."""
        draw = np.random.default_rng(0).integers
        shapes = ((waves, 16, self.depth), (waves, self.depth, 16), (waves, 16, 16))
        return [draw(-100, 100, shape) / 8 for shape in shapes]

    def registers(self, a, b, c):
        """The first 24 registers of each thread."""
        image = np.zeros((len(a), self.lanes, 24), np.uint32)
        for first, held in (
            (FIRST_A, a.astype(self.dtype)[:, *self.factor]),
            (FIRST_B, b.mT.astype(self.dtype)[:, *self.factor]),
            (FIRST_C, c.astype(np.float32)[:, *self.accumulator]),
        ):
            dwords = np.ascontiguousarray(held).view(np.uint32)
            image[..., first : first + dwords.shape[2]] = dwords
        return image

    def matrix(self, registers):
        d = np.zeros((len(registers), 16, 16), registers.dtype)
        d[:, *self.accumulator] = registers[..., : self.sizes[1]]
        return d

    def kernel(self, bank="v", addend=None, before="s_nop 0", after=None):
        """Loads `registers`, multiplies, and stores D with eight dwords to a thread."""
        (factor, accumulator), lines = self.sizes, ["v_mul_u32_u24 v28, 24, v30", "v_lshlrev_b32 v29, 3, v30"]
        lines += [
            f"global_load_dwordx4 {bank}[{n}:{n + 3}], v28, s[20:21] offset:{4 * n}" for n in range(0, 24, 4)
        ]
        a, b, c = (
            f"{bank}[{first}:{first + count - 1}]"
            for first, count in ((FIRST_A, factor), (FIRST_B, factor), (FIRST_C, accumulator))
        )
        lines += [
            wait_all(self.chip),
            before,
            SETTLE,
            f"{self.mnemonic} {c}, {a}, {b}, {addend or c}",
            SETTLE,
        ]
        lines += [after or "s_nop 0"]
        lines += [
            f"global_store_dword v29, {bank}{FIRST_C + n}, s[22:23] offset:{4 * n}"
            for n in range(accumulator)
        ]
        return "; ".join(lines)

    def multiply(self, a, b, c, **options):
        y = np.zeros((len(a), self.lanes, 8), np.float32)
        code = code_object(self.chip, self.kernel(**options))
        launch(code, "k", self.registers(a, b, c), y, block=len(a) * self.lanes)
        return self.matrix(y)


@cache
def code_object(chip, body):
    return build(chip, {"k": body}, next_free_vgpr=64)


TYPES = ("f16", "bf16")
PRODUCTS = [
    Product("gfx90a", "v_mfma_f32_16x16x16f16"),
    Product("gfx90a", "v_mfma_f32_16x16x16bf16_1k"),
    *(Product(chip, f"v_mfma_f32_16x16x16_{t}") for chip in ("gfx942", "gfx950") for t in TYPES),
    *(Product("gfx950", f"v_mfma_f32_16x16x32_{t}") for t in TYPES),
    *(Product(chip, f"v_wmma_f32_16x16x16_{t}") for chip in ("gfx1100", "gfx1201") for t in TYPES),
]
BF16 = [each for each in PRODUCTS if "bf16" in each.mnemonic]
CDNA3, RDNA3 = Product("gfx942", "v_mfma_f32_16x16x16_bf16"), Product("gfx1100", "v_wmma_f32_16x16x16_bf16")


@pytest.mark.parametrize("product", PRODUCTS, ids=str)
def test_each_wave_multiplies_its_own_matrices(product):
    a, b, c = product.random(waves=3)
    np.testing.assert_array_equal(product.multiply(a, b, c), a @ b + c)


@pytest.mark.parametrize("product", [each for each in BF16 if is_cdna(each.chip)], ids=str)
def test_the_operands_may_be_accumulation_registers(product):
    a, b, c = product.random(waves=1)
    np.testing.assert_array_equal(product.multiply(a, b, c, bank="a"), a @ b + c)


@pytest.mark.parametrize("product", [CDNA3, RDNA3], ids=str)
@pytest.mark.parametrize("constant", ["0", "-2.0"])
def test_c_may_be_a_constant(product, constant):
    a, b, c = product.random(waves=2)
    np.testing.assert_array_equal(product.multiply(a, b, c, addend=constant), a @ b + float(constant))


def test_an_operand_may_be_the_same_in_every_lane():
    a, b, c = CDNA3.random(waves=2)
    ones = "v_mov_b32 v0, 0x3f803f80; v_mov_b32 v1, v0"
    np.testing.assert_array_equal(CDNA3.multiply(a, b, c, before=ones), np.ones_like(a) @ b + c)


@pytest.mark.parametrize("product", PRODUCTS, ids=str)
def test_only_gfx90a_flushes_subnormals(product):
    a, b, c = (np.zeros_like(each) for each in product.random(waves=1))
    tiny = float(ml_dtypes.finfo(product.dtype).smallest_normal) / 2
    a[0, 0, 0], b[0, 0, 0] = tiny, 4
    a[0, 1, 1], b[0, 1, 1] = 4, tiny
    c[0, 2, 2] = 2.0**-127
    if product.dtype != np.float16:
        a[0, 3, 3], b[0, 3, 3] = 2.0**-64, 2.0**-64
    kept = a @ b + c
    if product.dtype != np.float16:  # A subnormal C is lost even where the sum is normal.
        a[0, 4, 4], b[0, 4, 4], c[0, 4, 4] = 2.0**-63, 2.0**-63, 2.0**-127
    expected = a @ b + c
    if product.chip == "gfx90a":
        expected = np.where(kept == 0, a @ b, 0)
    np.testing.assert_array_equal(product.multiply(a, b, c), expected)


def test_an_infinity_times_zero_is_nan_in_its_row_alone():
    a, b, c = CDNA3.random(waves=1)
    a[0, 5, 7], b[0, 7] = np.inf, 0
    assert (np.isnan(CDNA3.multiply(a, b, c)) == (np.arange(16)[:, None] == 5)).all()


@pytest.mark.parametrize("product", [each for each in BF16 if each.chip != "gfx90a"], ids=str)
@pytest.mark.parametrize("register", [FIRST_A + 1, FIRST_B + 1, FIRST_C + 1], ids=["A", "B", "C"])
def test_an_undefined_element_spoils_only_the_results_that_use_it(product, register):
    lane, (a, b, c) = 21, product.random(waves=1)
    row, column = np.indices((16, 16))
    if register == FIRST_C + 1:
        spoilt = (row == product.accumulator[0][lane, 1]) & (column == lane % 16)
    else:
        spoilt = (row if register == FIRST_A + 1 else column) == lane % 16
    spoil, set_exec = f"v_writelane_b32 v{register}, s9, {lane}", "s_mov_b32 exec_{}, {:#x}".format

    def clear(elements):
        lines = []
        for n, lanes in enumerate(elements[product.accumulator].T):
            words = np.packbits(lanes, bitorder="little").view(np.uint32)
            lines += [*map(set_exec, ("lo", "hi"), words), f"v_mov_b32 v{FIRST_C + n}, 0"]
        return "; ".join([*lines, *(set_exec(half, 2**32 - 1) for half in ("lo", "hi")[: len(words)])])

    found = product.multiply(a, b, c, before=spoil, after=clear(spoilt))
    np.testing.assert_array_equal(found, np.where(spoilt, 0, a @ b + c))
    spoilt.flat[np.flatnonzero(spoilt)[-1]] = False
    with pytest.raises(SimulatorFault, match="the stored value") as raised:
        product.multiply(a, b, c, before=spoil, after=clear(spoilt))
    assert raised.value.kind is FaultKind.UNDEFINED


@pytest.mark.parametrize(("name", "register"), [("A", FIRST_A + 7), ("B", FIRST_B)])
def test_the_halves_of_a_gfx11_wave_must_hold_the_same_factors(name, register):
    image, y = RDNA3.registers(*RDNA3.random(waves=3)), np.zeros((96, 8), np.float32)
    image[2, 3, register] ^= 1 << 16
    with pytest.raises(SimulatorFault, match=f"wave 2, lane 19: its part of {name} must equal") as raised:
        launch(code_object(RDNA3.chip, RDNA3.kernel()), "k", image, y, block=96)
    assert raised.value.kind is FaultKind.MATRIX


def test_wmma_in_a_wave_of_64_is_refused():
    with pytest.raises(SimulatorFault, match="only for waves of 32 lanes"):
        run("gfx1100", "v_wmma_f32_16x16x16_f16 v[16:23], v[0:7], v[8:15], 0", lanes=64)


FILL_LDS = (
    "v_lshlrev_b32 v29, 1, v30; global_load_dwordx2 v[2:3], v29, s[20:21]; s_waitcnt 0; "
    "ds_write_b64 v29, v[2:3]; s_waitcnt 0; s_barrier"
)


@pytest.mark.parametrize("result", ["v[4:5]", "a[4:5]"])
def test_a_transposing_read_gives_each_lane_one_element_from_each_of_four_lanes(result):
    body = (
        f"{FILL_LDS}; v_xor_b32 v1, 0x268, v29; v_add_u32 v1, -8, v1; "
        f"ds_read_b64_tr_b16 {result}, v1 offset:8; "
        f"s_waitcnt 0; global_store_dwordx2 v29, {result}, s[22:23]"
    )
    y, _ = run("gfx950", body, np.arange(512, dtype=np.uint16), np.zeros((128, 4), np.uint16), block=128)
    thread, element = np.indices(y.shape)
    source = thread // 16 * 16 + thread % 16 // 4 + 4 * element
    np.testing.assert_array_equal(y, (8 * source ^ 0x268) // 2 + thread % 4)


def test_a_transposing_read_moves_undefined_bits_with_their_element():
    def stored_by(lanes):
        return (
            "v_lshlrev_b32 v29, 1, v30; v_mov_b32 v2, 0; v_mov_b32 v3, 0; v_writelane_b32 v3, s9, 22; "
            "ds_write_b64 v29, v[2:3]; ds_read_b64_tr_b16 v[4:5], v29; s_waitcnt 0; "
            f"global_store_dword v30, v5, s[22:23]; global_store_short v30, v4, s[22:23]; "
            f"s_mov_b32 exec_lo, {lanes:#x}; global_store_dword v30, v4, s[22:23]"
        )

    run("gfx950", stored_by(0xF3FFFFFF))
    with pytest.raises(SimulatorFault, match="lane 27: the stored value"):
        run("gfx950", stored_by(0xFBFFFFFF))


@pytest.mark.parametrize(
    ("product", "intrinsic", "element"),
    [
        (Product("gfx90a", "bf16"), "mfma.f32.16x16x16bf16.1k", "i16"),
        (Product("gfx942", "f16"), "mfma.f32.16x16x16f16", "half"),
        (Product("gfx950", "x32 bf16"), "mfma.f32.16x16x32.bf16", "bfloat"),
        (Product("gfx1100", "f16"), "wmma.f32.16x16x16.f16", "half"),
        (Product("gfx1201", "bf16"), "wmma.f32.16x16x16.bf16", "i16"),
    ],
    ids=str,
)
def test_a_chain_of_products_from_llvm_passes_the_checks(product, intrinsic, element):
    factor, total = f"<{2 * product.sizes[0]} x {element}>", f"<{product.sizes[1]} x float>"
    modifiers = ", i32 0" * 3 * is_cdna(product.chip)

    def call(addend):
        return f"call {total} @llvm.amdgcn.{intrinsic}({factor} %a, {factor} %b, {total} {addend}{modifiers})"

    text = f"""target triple = "amdgcn-amd-amdhsa"
    define amdgpu_kernel void @k(ptr addrspace(1) %x, ptr addrspace(1) %y) {{
      %i = call i32 @llvm.amdgcn.workitem.id.x()
      %at.a = getelementptr [24 x i32], ptr addrspace(1) %x, i32 %i, i32 {FIRST_A}
      %at.b = getelementptr [24 x i32], ptr addrspace(1) %x, i32 %i, i32 {FIRST_B}
      %at.c = getelementptr [24 x i32], ptr addrspace(1) %x, i32 %i, i32 {FIRST_C}
      %at.d = getelementptr [8 x i32], ptr addrspace(1) %y, i32 %i
      %a = load {factor}, ptr addrspace(1) %at.a, align 4
      %b = load {factor}, ptr addrspace(1) %at.b, align 4
      %c = load {total}, ptr addrspace(1) %at.c, align 4
      %once = {call("zeroinitializer")}
      %sum = fadd {total} %once, %c
      %twice = {call("%sum")}
      %thrice = {call("%twice")}
      store {total} %thrice, ptr addrspace(1) %at.d, align 4
      ret void
    }}"""
    backend = backend_of(find_target(product.chip))
    assembly = backend.assembly(backend.optimise(text))
    a, b, c = product.random(waves=2)
    y = np.zeros((2, product.lanes, 8), np.float32)
    code = load(assemble(assembly, product.chip), assembly)
    launch(code, "k", product.registers(a, b, c), y, block=2 * product.lanes)
    np.testing.assert_array_equal(product.matrix(y), 3 * a @ b + c)
