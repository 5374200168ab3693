"""Sequences that LLVM emits for one IR operation must give that operation's result, on any bits."""

from fractions import Fraction
from functools import cache

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest
from sim_harness import CHIPS, launch

from norm_mlir._simulator import load
from norm_mlir.lowering.backends.amd.hazards import checked_assembly
from norm_mlir.lowering.backends.toolchain import TRIPLE, assemble

THREADS = 256

# Each is the type of %a, %b, %c and %r, and the IR that computes %r.
KERNELS = {
    "fdiv": ("float", "%r = fdiv float %a, %b"),
    "sqrt": ("float", "%r = call float @llvm.sqrt.f32(float %a)"),
    "fma": ("float", "%r = call float @llvm.fma.f32(float %a, float %b, float %c)"),
    "maximum": ("float", "%r = call float @llvm.maximum.f32(float %a, float %b)"),
    "bf16": ("float", "%h = fptrunc float %a to bfloat\n%r = fpext bfloat %h to float"),
    "udiv": ("i32", "%r = udiv i32 %a, %b"),
    "srem": ("i32", "%r = srem i32 %a, %b"),
    "udiv64": ("i64", "%r = udiv i64 %a, %b"),
    "sizes": (
        "i32",
        "%hidden = call ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()\n"
        "%groups = load i32, ptr addrspace(4) %hidden\n"
        "%packet = call ptr addrspace(4) @llvm.amdgcn.dispatch.ptr()\n"
        "%field = getelementptr i8, ptr addrspace(4) %packet, i32 12\n"
        "%threads = load i32, ptr addrspace(4) %field\n"
        "%r = add i32 %groups, %threads",
    ),
}

_KERNEL = """
define amdgpu_kernel void @{name}_kernel(ptr addrspace(1) %x, ptr addrspace(1) %y) {{
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  %group = call i32 @llvm.amdgcn.workgroup.id.x()
  %start = mul i32 %group, {threads}
  %i = add i32 %start, %thread
  %from = getelementptr [3 x {t}], ptr addrspace(1) %x, i32 %i
  %all = load [3 x {t}], ptr addrspace(1) %from
  %a = extractvalue [3 x {t}] %all, 0
  %b = extractvalue [3 x {t}] %all, 1
  %c = extractvalue [3 x {t}] %all, 2
  {body}
  %to = getelementptr {t}, ptr addrspace(1) %y, i32 %i
  store {t} %r, ptr addrspace(1) %to
  ret void
}}
"""


@cache
def code_object(chip):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    source = [
        _KERNEL.format(name=name, t=t, body=body, threads=THREADS) for name, (t, body) in KERNELS.items()
    ]
    flags = '!llvm.module.flags = !{!0}\n!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}'
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=chip, opt=3, codemodel="default")
    module = llvm.parse_assembly("\n".join([f'target triple = "{TRIPLE}"', *source, flags]))
    text = checked_assembly(lambda features: machine.emit_assembly(module), chip)
    return load(assemble(text, chip), text)


def evaluate(chip, name, operands):
    result = np.zeros(len(operands), operands.dtype)
    launch(code_object(chip), f"{name}_kernel", operands, result, THREADS, len(operands) // THREADS)
    return result


def any_floats():
    """Random bits, so every exponent is as likely as another, and every pair of edge values."""
    operands = np.random.default_rng(0).integers(0, 2**32, (16384, 3), np.uint32).view(np.float32)
    edges = np.array([0, 1e-45, 1e-39, 2**-126, 1, 3, 2**126, 3e38, np.inf, np.nan], np.float32)
    edges = np.concatenate([edges, -edges])
    operands[: edges.size**2, :2] = np.stack(np.meshgrid(edges, edges), axis=-1).reshape(-1, 2)
    return operands


def assert_same_floats(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


FLOAT_REFERENCES = {
    "fdiv": np.divide,
    "sqrt": lambda a, _: np.sqrt(a),
    "maximum": lambda a, b: np.where((a == 0) & (b == 0), a + b, np.maximum(a, b)),
    "bf16": lambda a, _: a.astype(ml_dtypes.bfloat16).astype(np.float32),
}


@pytest.mark.parametrize("name", FLOAT_REFERENCES)
@pytest.mark.parametrize("chip", CHIPS)
def test_float_operations_give_the_ieee_result(chip, name):
    operands = any_floats()
    with np.errstate(all="ignore"):
        expected = FLOAT_REFERENCES[name](operands[:, 0], operands[:, 1])
    assert_same_floats(evaluate(chip, name, operands), expected)


def test_fma_is_the_float_nearest_to_the_exact_sum():
    # Products of two 13-bit numbers are often ties, and many of the addends vanish beside them in float64.
    random, count = np.random.default_rng(1), 2048
    factors = random.integers(2**12, 2**13, (count, 2))
    addends = random.normal(size=count) * 2.0 ** random.integers(-70, 10, count)
    operands = np.column_stack([factors, addends]).astype(np.float32)
    for (a, b, c), result in zip(operands.tolist(), evaluate("gfx942", "fma", operands)):
        exact = Fraction(a) * Fraction(b) + Fraction(c)
        neighbours = np.nextafter(result, np.array([-np.inf, np.inf], np.float32))
        assert all(abs(Fraction(float(result)) - exact) < abs(Fraction(float(n)) - exact) for n in neighbours)


@pytest.mark.parametrize(
    ("name", "dtype", "reference"),
    [
        ("udiv", np.uint32, np.floor_divide),
        ("srem", np.int32, np.fmod),
        ("udiv64", np.uint64, np.floor_divide),
    ],
)
@pytest.mark.parametrize("chip", CHIPS)
def test_integer_division_is_exact(chip, name, dtype, reference):
    random, limits = np.random.default_rng(2), np.iinfo(dtype)
    operands = random.integers(limits.min, limits.max, (2048, 3), dtype)
    operands >>= random.integers(0, limits.bits, operands.shape, dtype)
    operands[operands[:, 1] == 0, 1] = 1
    np.testing.assert_array_equal(evaluate(chip, name, operands), reference(operands[:, 0], operands[:, 1]))


@pytest.mark.parametrize("chip", CHIPS)
def test_hidden_arguments_and_the_dispatch_packet_hold_the_grid(chip):
    assert set(evaluate(chip, "sizes", np.zeros((3 * THREADS, 3), np.uint32))) == {3 + 3 * THREADS}
