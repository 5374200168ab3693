"""`norm.store`, checked against plain NumPy indexing."""

import ml_dtypes
import numpy as np
import pytest
from harness import BF16, Machine, fenced, inputs_for, one_op, same_bits

from norm_mlir import NormError

PAGES, HEADS, PAGE, HEAD = 3, 2, 16, 32
SLOTS = np.array([17, -1, 47, 48, 0, 1 << 40, -(1 << 40), (1 << 32) + 5, 30])
"""The last slot, the one past it, padding, and slots that would land inside if cut to 32 bits."""

LAYOUTS = {
    # The memory's shape, the order that gives (slots, head, columns), and the type of that view.
    "token-major": ((PAGES, PAGE, HEADS, HEAD), (0, 1, 2, 3), "?x?x?x32"),
    "head-major": ((PAGES, HEADS, PAGE, HEAD), (0, 2, 1, 3), "?x16x?x32"),
    "flat": ((PAGES * PAGE, HEADS, HEAD), (0, 1, 2), "?x?x32"),
    "runs of 8": ((PAGES, HEADS, HEAD // 8, PAGE, 8), (0, 3, 1, 2, 4), "?x?x?x4x8"),
    "transposed": ((PAGES, HEADS, HEAD, PAGE, 1), (0, 3, 1, 2, 4), "?x?x?x32x1"),
    "shuffled": ((PAGES, HEADS, PAGE // 8, HEAD, 8, 1), (0, 2, 4, 1, 3, 5), "?x?x8x?x32x1"),
}


def store(cache, element="bf16", x="?x?x32", slots="?x1x1xi64", attributes=""):
    return one_op(
        "store", [f"{x}x{element}", f"{cache}x{element}", slots], [f"{cache}x{element}"], attributes
    )


def random(shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def stored(cache, x, slots):
    flat = cache.reshape(-1, *x.shape[1:]).copy()
    for slot, row in zip(slots, x):
        if 0 <= slot < len(flat):
            flat[slot] = row
    return flat.reshape(cache.shape)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_in_place(machine, layout):
    shape, order, type_ = LAYOUTS[layout]
    cache, x = fenced(random(shape), at_end=True).transpose(order), random((len(SLOTS), HEADS, HEAD), seed=1)
    expected = stored(cache, x, SLOTS)
    machine.run(store(type_), x, cache, SLOTS[:, None, None], out=cache)
    assert same_bits([cache], [expected])
    if machine.name != "gpu":
        assert all(cache.ctypes.data in launch.arguments for launch in machine.launches)


def test_without_out_the_cache_is_copied(machine):
    cache, x = random((48, HEADS, HEAD)), random((len(SLOTS), HEADS, HEAD), seed=1)
    before = cache.copy()
    (result,) = machine.check(store("?x?x32"), x, cache, SLOTS[:, None, None])
    assert same_bits([cache, result], [before, stored(before, x, SLOTS)])


@pytest.mark.parametrize("columns", [6, 80, 576, 40001])
def test_a_static_cache_whose_negative_slots_wrap(machine, columns):
    x, cache = random((2, 2, 3, columns), "f"), random((2, 2, 5, columns), "f", seed=1)
    shape, attributes = f"?x2x?x{columns}", 'axis = 2, negative = "wrap"'
    text = store(shape, "f32", shape, "?x1xi32", attributes)
    (result,) = machine.check(text, x, cache, np.array([[-1], [-6], [1]], np.int32))
    cache[:, :, [4, 1]] = x[:, :, [0, 2]]
    assert same_bits([result], [cache])


def test_rows_that_lie_in_the_cache_itself(machine):
    cache, slots = random((8, HEADS, HEAD)), np.arange(8)[::-1].copy()
    expected = cache[::-1].copy()
    machine.run(store("?x?x32"), cache, cache, slots[:, None, None], out=cache)
    assert same_bits([cache], [expected])


NORM_ROPE_FP8 = """
!rows = tensor<?x?x64xbf16>
!codes = tensor<?x?x64xf8E4M3FN>
!cache = tensor<?x?x?x4x16xf8E4M3FN>
!index = tensor<?x1x1xi64>
func.func @f(%k: !rows, %w: tensor<64xbf16>, %table: tensor<?x64xf32>, %at: !index, %scale: tensor<1xf32>,
             %cache: !cache, %slots: !index) -> (!rows, !cache) {
  %n = "norm.rmsnorm"(%k, %w) {eps = 1.0e-6 : f32} : (!rows, tensor<64xbf16>) -> !rows
  %r = "norm.rope"(%n, %table, %at) : (!rows, tensor<?x64xf32>, !index) -> !rows
  %q = "norm.quant_static"(%r, %scale) : (!rows, tensor<1xf32>) -> !codes
  %new = "norm.store"(%q, %cache, %slots) : (!codes, !cache, !index) -> !cache
  return %r, %new : !rows, !cache
}"""


def test_norm_rope_and_an_fp8_store_are_one_kernel(machine):
    k, cache = random((len(SLOTS), HEADS, 64)), random((PAGES, PAGE, HEADS, 4, 16), ml_dtypes.float8_e4m3fn)
    at, scale = np.arange(len(SLOTS))[:, None, None], np.array([0.02], "f")
    arguments = k, random(64), random((9, 64), "f"), at, scale, cache, SLOTS[:, None, None]
    _, result = machine.check(NORM_ROPE_FP8, *arguments)
    changed = (result.view("u1") != cache.view("u1")).reshape(PAGES * PAGE, -1).any(-1)
    assert np.flatnonzero(changed).tolist() == [0, 17, 30, 47]


def test_a_second_store_sees_the_first():
    text = """
    !t = tensor<?x8xf32>
    func.func @f(%x: !t, %cache: !t, %a: tensor<?x1xi32>, %b: tensor<?x1xi32>) -> !t {
      %0 = "norm.store"(%x, %cache, %a) : (!t, !t, tensor<?x1xi32>) -> !t
      %1 = "norm.store"(%x, %0, %b) : (!t, !t, tensor<?x1xi32>) -> !t
      return %1 : !t
    }"""
    slots = [np.array([[slot]], np.int32) for slot in (0, 2)]
    (result,) = Machine("cpu").check(text, np.ones((1, 8), "f"), np.zeros((3, 8), "f"), *slots)
    assert result[:, 0].tolist() == [1, 0, 1]


def test_threads_of_the_cpu_each_store_their_own_rows():
    x, cache = random((4, 2, 4096, 32)), random((4, 2, 5000, 32), seed=1)
    slots, machine = np.random.default_rng(0).permutation(5000)[:4096], Machine("cpu")
    expected = cache.copy()
    expected[:, :, slots] = x
    text = store("?x?x?x32", x="?x?x?x32", slots="?x1xi64", attributes="axis = 2")
    machine.run(text, x, cache, slots[:, None], out=cache)
    assert same_bits([cache], [expected])


@pytest.mark.parametrize(
    ("shape", "message"),
    [((4, 3, 32), "must have size 2 on axis 1"), ((0, 2, 32), "from 1 to 2147483647 slots")],
)
def test_a_cache_that_does_not_fit(shape, message):
    x, _, slots = inputs_for(store("?x2x32", x="?x2x32"))
    with pytest.raises(NormError, match=message):
        Machine("cpu").run(store("?x?x32"), x, random(shape), slots)
