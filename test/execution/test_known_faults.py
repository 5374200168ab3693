"""Inputs that have broken other norm kernels. P is the row [1, 2, 3, 4] repeated, and Q its RMSNorm."""

import subprocess
import sys

import numpy as np
import pytest
from harness import BF16, inputs_for, one_op, same_bits, variant

P = np.array([1, 2, 3, 4], np.float64)
Q = P / np.sqrt(7.5 + 1e-6)


def repeated(row, shape, dtype):
    return np.broadcast_to(np.tile(row, shape[-1] // len(row)), shape).astype(dtype, order="C")


def test_offsets_past_32_bits(machine):
    x = np.zeros((3, 1 << 30), BF16)[:, :4096]
    x[2] = 1
    (y,) = machine.run(variant("rmsnorm", 4096), x, np.ones(4096, BF16))
    assert (y[:2] == 0).all() and (y[2] == 1).all()
    assert 1 << 30 in machine.launches[0].arguments


def test_a_last_axis_stride(machine):
    (y,) = machine.run(
        variant("rmsnorm", 2, "f32"), np.array([[1, 2], [3, 4]], np.float32).T, np.ones(2, np.float32)
    )
    np.testing.assert_allclose(y, [[0.4472, 1.3416], [0.6325, 1.2649]], atol=1e-4)


def test_a_slice_of_packed_qkv(machine):
    x = np.full((4, 48, 128), np.nan, BF16)[:, 8:40]
    x[...] = repeated(P, x.shape, BF16)
    (y,) = machine.run(variant("rmsnorm", 128, rows="?x?"), x, np.ones(128, BF16))
    assert np.array_equal(y, repeated(Q, x.shape, BF16))
    assert 6144 in machine.launches[0].arguments  # A copy would have a stride of 4096.


@pytest.mark.parametrize(("x_offset", "weight_offset"), [(1, 0), (1, 1), (0, 1), (2, 4)])
def test_a_misaligned_view(machine, x_offset, weight_offset):
    x = np.empty(2056, np.float16)[x_offset : x_offset + 2048].reshape(2, 1024)
    x[...] = repeated(P, x.shape, np.float16)
    weight = np.ones(1032, np.float16)[weight_offset : weight_offset + 1024]
    (y,) = machine.run(variant("rmsnorm", 1024, "f16"), x, weight)
    assert np.array_equal(y, repeated(Q, x.shape, np.float16))


@pytest.mark.parametrize(("name", "dtype", "top"), [("rmsnorm", np.float16, 1), ("rmsnorm_dq", np.int8, 127)])
def test_an_odd_width(machine, name, dtype, top):
    signs = (-1.0) ** np.arange(7)[:, None]
    x = np.repeat(signs * np.arange(1, 8)[:, None], 769, axis=1).astype(np.float16)
    memory = np.full(7 * 769 + 64, 77, dtype)
    out = [memory[:-64].reshape(7, 769), None][: 1 if top == 1 else 2]
    results = machine.run(variant(name, 769, "f16"), x, np.ones(769, np.float16), out=out)
    assert (out[0] == signs * top).all() and (memory[-64:] == 77).all()
    if top == 127:
        np.testing.assert_allclose(results[1], 1 / 127, rtol=1e-5)


def test_an_empty_batch(machine):
    q, scale = machine.run(variant("rmsnorm_dq", 7168), np.empty((0, 7168), BF16), np.ones(7168, BF16))
    assert (q.shape, scale.shape, machine.launches) == ((0, 7168), (0, 1), [])


def test_more_rows_than_one_launch_takes(machine):
    rows = machine.rows((1 << 26) + 1, 3)
    text = one_op("layernorm", ["?x3xbf16"], ["?x3xbf16"], "eps = 1.0e-5 : f32")
    (y,) = machine.run(text, np.tile(np.array([1, 2, 3], BF16), (rows, 1)))
    assert (y.view("V6") == np.array([-1.2266, 0, 1.2266], BF16).view("V6")).all()
    assert sum(launch.rows for launch in machine.launches) == rows
    assert all(launch.grid * launch.block < 1 << 32 for launch in machine.launches)


def test_squares_that_overflow_f16(machine):
    (y,) = machine.run(
        variant("rmsnorm", 4096, "f16"), np.full((1, 4096), 300, np.float16), np.ones(4096, np.float16)
    )
    assert (y == 1).all()


def test_variance_that_cancels(machine):
    text = one_op("layernorm", ["?x4xf32"], ["?x4xf32"], "eps = 1.0e-5 : f32")
    (y,) = machine.run(text, np.array([[40000, 40001, 40002, 40003]], np.float32))
    np.testing.assert_allclose(y, [[-1.3416, -0.4472, 0.4472, 1.3416]], atol=1e-4)


def test_a_zero_row(machine):
    arguments = np.zeros((1, 128), BF16), np.ones(128, BF16)
    (y,) = machine.run(variant("rmsnorm", 128), *arguments)
    q, scale = machine.run(variant("rmsnorm_dq", 128), *arguments)
    assert (y == 0).all() and (q == 0).all() and scale == 1


def test_bf16_is_rounded_and_not_truncated(machine):
    ones = np.ones((1, 8), BF16)
    _, total = machine.run(variant("rmsnorm_add", 8), ones, np.full((1, 8), 3 / 512, BF16), ones[0])
    assert (total == 1.0078125).all()


def test_bits_do_not_depend_on_the_batch(machine):
    text, rows = variant("rmsnorm", 4096, "f32"), machine.rows(4096, 4096)
    x, weight = inputs_for(text, rows)
    step = 3 if machine.simulated else 255
    parts = [machine.run(text, x[row : row + step], weight)[0] for row in range(0, rows, step)]
    assert same_bits(machine.run(text, x, weight), [np.concatenate(parts)])


@pytest.mark.parametrize("columns", [128, 5120])
def test_no_wave_size_is_assumed(machine, columns):
    (y,) = machine.run(variant("rmsnorm", columns), repeated(P, (3, columns), BF16), np.ones(columns, BF16))
    assert np.array_equal(y, repeated(Q, y.shape, BF16))


def test_a_nan_is_not_lost_in_rounding(machine):
    weight = np.ones(128, np.float32)
    weight.view(np.uint32)[5] = 0x7FFFFFFF
    text = one_op("rmsnorm", ["?x128xbf16", "128xf32"], ["?x128xbf16"], "eps = 1.0e-6 : f32")
    (y,) = machine.run(text, repeated(P, (2, 128), BF16), weight)
    assert np.array_equal(np.isnan(y), np.broadcast_to(np.arange(128) == 5, y.shape))


FRAGMENTED = """
import ctypes, mmap, sys
import norm_mlir
from norm_mlir.lowering.backends.cpu.backend import HOST
from norm_mlir.runtime.devices import cpu

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t

def reserve(size):
    return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, None)

def machine(machine=HOST.machine()):
    start = reserve(1 << 33)
    while reserve(mmap.PAGESIZE) > start:
        pass
    libc.munmap(ctypes.c_size_t(start + (1 << 32)), mmap.PAGESIZE)
    print("fragmented")
    return machine

cpu.HOST = type("Host", (), {"machine": staticmethod(machine)})
import numpy as np
(function,) = norm_mlir.compile(sys.argv[1], target="cpu").values()
print(function(np.full((1, 8), 2, "f"), np.ones(8, "f"))[0].round(3))
"""


def test_a_cpu_kernel_loads_when_the_first_free_page_is_far_from_the_next():
    """Code reaches its constants by 32-bit offsets, and LLVM aborts if it has put them further apart."""
    command = [sys.executable, "-c", FRAGMENTED, variant("rmsnorm", 8, "f32")]
    found = subprocess.run(command, capture_output=True, text=True, check=False)
    assert found.stdout.startswith("fragmented\n[") and "1. 1. 1." in found.stdout, found.stderr


CALLS_MEMSET = """
import sys, types
from norm_mlir.lowering.backends import backend_of
from norm_mlir.passes.targets import find_target
from norm_mlir.runtime.devices.cpu import CPUExecutable

llvm_ir = '''declare ptr @memset(ptr, i32, i64)
define void @f(ptr %p, i64 %n) { call ptr @memset(ptr %p, i32 0, i64 %n) ret void }'''
binary = backend_of(find_target("cpu")).binary("", llvm_ir)
build = types.SimpleNamespace(interfaces=[types.SimpleNamespace(name="f")], products={"binary": binary})
sys.exit(not CPUExecutable(build).address)
"""


def test_a_cpu_kernel_that_calls_the_c_library_loads():
    """LLVM turns a loop that stores zeros, as in a backward pass, into a call of memset."""
    subprocess.run([sys.executable, "-c", CALLS_MEMSET], check=True)
