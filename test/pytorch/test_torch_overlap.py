"""A result in `out` may overlap any operand, but not another result or itself."""

import itertools

import numpy as np
import pytest
import torch
from harness import one_op
from torch_harness import on_each_device, randn

import norm_mlir
from norm_mlir import NormError
from norm_mlir.compat import flashinfer, vllm
from norm_mlir.compat.aiter.ops.triton.normalization.rmsnorm import rmsnorm2d_fwd_with_add
from norm_mlir.runtime import overlap
from norm_mlir.runtime.arrays import NUMPY
from norm_mlir.runtime.function import CompiledFunction
from norm_mlir.torch import layer_norm, rms_norm

# Each takes two buffers of 4 x 4 x 64, and gives x, the weight and out. They overlap if the buffers are one.
OVERLAPS = {
    "the weight is out's first row": lambda a, b: (a.flip(0), a[0, 0], b),
    "the weight is another row": lambda a, b: (a.flip(0), a[1, 2], b),
    "transposed": lambda a, b: (a, None, b.transpose(0, 1)),
    "a row ahead": lambda a, b: (a[:, :3], None, b[:, 1:]),
    "an element ahead": lambda a, b: (a[..., :63], None, b[..., 1:]),
    "a wider stride": lambda a, b: (a.view(16, 64)[:8], None, b.view(16, 64)[::2]),
    "x is broadcast": lambda a, b: (a[0, 0].expand(4, 4, 64), None, b),
    "x holds the weight": lambda a, b: (a, a[0, 1], b),
    "x is narrower": lambda a, b: (a.view(-1).view(torch.float16)[1:2048:2].view(4, 4, 64), None, b),
}


@on_each_device
@pytest.mark.parametrize("case", OVERLAPS)
def test_any_overlap_with_an_operand_gives_the_right_result(case, device):
    values, operands = randn(4, 4, 64, device=device), OVERLAPS[case]
    x, weight, _ = operands(values, values)
    expected = rms_norm(x, weight, dtype=torch.float32)
    for is_shared in (True, False, False, True):  # The later calls repeat the launch of an earlier one.
        first = values.clone()
        x, weight, out = operands(first, first if is_shared else torch.empty_like(first))
        assert rms_norm(x, weight, dtype=torch.float32, out=out) is out
        assert torch.equal(out, expected)


@on_each_device
def test_a_scale_may_land_in_x_and_the_sum_in_the_bias(device):
    values = randn(2, 8, 64, device=device)

    def run(x, residual, out=None):
        return layer_norm(x, residual[1], residual[0], residual=residual, quant=torch.int8, out=out)

    expected = run(*values)
    for _ in range(2):
        x, residual = values.clone()
        assert all(map(torch.equal, run(x, residual, (None, x[-1, :8, None], residual)), expected))


@on_each_device
def test_in_place_and_interleaved_calls_are_repeated_with_no_copy(monkeypatch, device):
    x, residual = randn(8, 2, 64, device=device).unbind(1)
    expected = rms_norm(x, residual=residual)
    rms_norm(x, residual=residual, out=randn(8, 2, 64, device=device).unbind(1))
    monkeypatch.setattr(CompiledFunction, "__call__", None)
    assert all(map(torch.equal, rms_norm(x, residual=residual, out=(x, residual)), expected))


def test_results_that_overlap_are_refused_and_nothing_is_written():
    x, buffer = randn(4, 64), torch.zeros(8, 64)
    for _ in range(2):
        with pytest.raises(NormError, match=r"out\[1\] shares its memory with out\[0\]"):
            rms_norm(x, residual=x, out=(buffer[:4], buffer[3:7]))
        with pytest.raises(NormError, match=r"out\[0\] is a view with the strides \(32, 1\), whose elements"):
            rms_norm(x, out=buffer.as_strided((4, 64), (32, 1)))
        assert not buffer.any()
        rms_norm(x, residual=x, out=torch.empty(2, 4, 64).unbind())


def test_the_drop_ins():
    x, buffer = randn(4, 64), randn(5, 64)
    expected = rms_norm(x, buffer[1], 1e-6)
    vllm.rms_norm((copy := buffer.clone())[:4], x, copy[1], 1e-6)
    assert torch.equal(copy[:4], expected)
    with pytest.raises(NormError, match="shares its memory"):
        flashinfer.fused_add_rmsnorm(buffer[:4], buffer[1:], x[0])
    with pytest.raises(NormError, match="shares its memory"):
        rmsnorm2d_fwd_with_add(buffer[:4], x, x, buffer[1:], randn(64).requires_grad_(), 1e-6)


def test_numpy_arrays():
    add = norm_mlir.compile(one_op("fused_add", ["?x?xf32"] * 2, ["?x?xf32"]), "cpu")["f"]
    for out_of in (lambda x: x[::-1], lambda x: x.T, lambda x: x):
        x = np.arange(64, dtype="f").reshape(8, 8)
        expected = x + x[1]
        assert (add(x, np.broadcast_to(x[1], (8, 8)), out=out_of(x)) == expected).all()
        expected = 2 * x
        assert (add(x, x, out=out_of(x)) == expected).all()


def test_the_answers_agree_with_counting_bytes():
    random, memory = np.random.default_rng(0), np.zeros(512, "f")

    def draw():
        shape, strides = random.integers(1, 4, 3), random.integers(-9, 10, 3)
        array = np.lib.stride_tricks.as_strided(memory[random.integers(200, 230) :], shape, 4 * strides)
        view = NUMPY.view(array, "")
        return view, [view.address + 4 * int(strides @ at) for at in itertools.product(*map(range, shape))]

    for _ in range(300):
        (first, these), (second, those) = draw(), draw()
        assert overlap.share_memory(first, second) == bool({*these} & {*those})
        assert overlap._overlaps_itself(first) == (len({*these}) < len(these))
