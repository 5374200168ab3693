"""The backward ops, against the reference and against PyTorch's autograd in float64."""

import json
import subprocess
import sys

import harness
import numpy as np
import pytest
import torch
from harness import BF16, assert_within_tolerance, backward, inputs_for, same_bits, spread

import norm_mlir
from norm_mlir.dialect.context import parse
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.pins import Entry, Tuning


def saved(norm, x):
    """The statistics of the forward op."""
    x = x.astype(np.float64)
    mean = x.mean(-1, keepdims=True) * (norm == "layernorm")
    rstd = (np.square(x - mean).mean(-1, keepdims=True) + 1e-5) ** -0.5
    return [statistic.astype(np.float32) for statistic in (mean, rstd)][norm != "layernorm" :]


def operands(text, rows, columns=None):
    norm = "layernorm" if "layernorm" in text else "rmsnorm"
    dy, x, *others = inputs_for(text, rows, columns)
    statistics = saved(norm, x)
    return [dy, x, *statistics, *others[len(statistics) :]]


def autograd(norm, dy, x, weight, offset=0):
    x, weight = (torch.tensor(array.astype(np.float64), requires_grad=True) for array in (x, weight))
    bias = torch.zeros_like(weight, requires_grad=True)
    plain = torch.nn.functional.layer_norm if norm == "layernorm" else torch.nn.functional.rms_norm
    y = plain(x, x.shape[-1:], eps=1e-5) * (weight + offset) + bias
    return [g.numpy() for g in torch.autograd.grad(y, (x, weight, bias), torch.tensor(dy.astype(np.float64)))]


@pytest.mark.parametrize("norm", ["rmsnorm", "layernorm"])
@pytest.mark.parametrize(
    ("rows", "weight", "batch"),
    [
        ("?x96xf32", "96xf32", 700),
        ("?x?x3x40xf32", "3x40xf32", 33),
        ("?x1001xf32", "1001xf32", 19),
        pytest.param("?x8192xf32", "8192xf32", 4096, marks=pytest.mark.slow),
        pytest.param("?x70000xf32", "70000xf32", 9, marks=pytest.mark.slow),
    ],
)
def test_gradients_match_float64_autograd(machine, norm, rows, weight, batch):
    text = backward(norm, rows, weight, sums=2, attributes="weight_offset = 1.0 : f32")
    arguments = operands(text, min(batch, max(machine.rows(batch, int(rows.split("x")[-2])), 9)))
    found = machine.check(text, *arguments, kernels=2)
    for ours, theirs in zip(found, autograd(norm, *arguments[:2], arguments[-1], offset=1), strict=True):
        assert ours.shape == theirs.shape and np.abs(ours - theirs).max() <= 1e-5 * np.abs(theirs).max()


CASES = {
    "plain": (backward("rmsnorm", "?x2048xbf16", "2048xbf16"), 21),
    "no weight": (backward("layernorm", "?x768xf16"), 7),
    "rounded": (backward("rmsnorm", "?x320xbf16", "320xbf16", 1, "round_before_weight = bf16"), 40),
    "mixed types": (backward("layernorm", "?x200xf16", "200xf32", 2, dy="?x200xf32"), 30),
    "a weight a sample": (backward("rmsnorm", "?x?x64xbf16", "?x1x64xbf16", 2), 45),
    "a weight a row": (backward("rmsnorm", "?x64xbf16", "?x64xbf16"), 5),
    "one row": (backward("layernorm", "33xf32", "33xf32", 2), 1),
    "one column": (backward("rmsnorm", "?x1xf32", "1xf32"), 200),
    "any length": (backward("rmsnorm", "?x?xf16", "?xf16"), 17),
    "no lookahead": (backward("rmsnorm", "?x16384xbf16", "16384xbf16"), 5),
    "a loop": (backward("layernorm", "?x33001xbf16", "33001xbf16", 2), 2),
}


@pytest.mark.parametrize("case", CASES)
def test_options(machine, case):
    text, rows = CASES[case]
    machine.check(text, *operands(text, rows, 130), kernels=1 if case == "no weight" else 2)


WITH_ADD = """
!rows = tensor<?x512xbf16>
func.func @f(%dy: !rows, %x: !rows, %rstd: tensor<?x1xf32>, %w: tensor<512xbf16>, %dsum: !rows)
    -> (!rows, tensor<512xbf16>) {
  %wide, %dw = "norm.rmsnorm_backward"(%dy, %x, %rstd, %w)
      : (!rows, !rows, tensor<?x1xf32>, tensor<512xbf16>) -> (tensor<?x512xf32>, tensor<512xbf16>)
  %dx = "norm.fused_add"(%wide, %dsum) : (tensor<?x512xf32>, !rows) -> !rows
  return %dx, %dw : !rows, tensor<512xbf16>
}
"""


def test_the_gradient_of_the_stored_sum_joins_the_first_launch(machine):
    machine.check(WITH_ADD, *operands(WITH_ADD, 50), kernels=2)


def test_each_row_is_read_once(simulated):
    text, rows = backward("rmsnorm", "?x4096xbf16", "4096xbf16"), 24
    _, dweight = simulated.check(text, *operands(text, rows), kernels=2)
    first, _ = simulated.launches
    assert 1 < first.rows <= rows // 4
    statistics = rows * first.block * 4
    assert 0 <= first.counts.bytes_read - (2 * rows + first.rows) * dweight.nbytes <= statistics
    assert first.counts.bytes_written == (rows + 2 * first.rows) * dweight.nbytes


def test_strided_and_expanded_gradients_give_the_same_bits(machine):
    text = backward("layernorm", "?x256xbf16", "256xbf16", 2)
    dy, x, *others = operands(text, 37)
    dy = np.broadcast_to(dy[:1], dy.shape)
    packed = machine.check(text, dy.copy(), x, *others, kernels=2)
    assert same_bits(packed, machine.run(text, dy, spread(x, 1, 2), *others))


def test_in_place(machine):
    text = backward("rmsnorm", "?x256xbf16", "256xbf16")
    dy, x, rstd, weight = operands(text, 37)
    expected = machine.run(text, dy, x, rstd, weight)
    machine.run(text, dy, x, rstd, weight, out=(dy, weight))
    assert same_bits((dy, weight), expected)


@pytest.mark.parametrize("columns", [64, 40_000])
def test_an_empty_batch_has_zero_sums(machine, columns):
    text = backward("layernorm", f"?x{columns}xbf16", f"{columns}xbf16", 2)
    out = None, *np.ones((2, columns), BF16)
    dx, *sums = machine.run(text, *inputs_for(text, 0), out=out)
    assert dx.shape == (0, columns) and not np.any(sums)


def test_a_frozen_weight_needs_no_workspace(machine):
    text = backward("rmsnorm", "?x64xbf16", "64xbf16", sums=0)
    machine.check(text, *operands(text, 9), kernels=1)


def test_a_nan_stays_in_its_row(machine):
    text = backward("rmsnorm", "?x64xf32", "64xf32")
    dy, *others = operands(text, 40)
    dy[3, 5] = np.nan
    dx, dweight = machine.check(text, dy, *others, kernels=2)
    assert np.isnan(dx).any(1).nonzero()[0].tolist() == [3] and np.isnan(dweight).nonzero()[0].tolist() == [5]


def test_sums_do_not_depend_on_the_threads(monkeypatch):
    machine, results = harness.Machine("cpu"), []
    text = backward("rmsnorm", "?x1024xf32", "1024xf32")
    for threads in (1, 3):
        monkeypatch.setattr("norm_mlir.runtime.devices.cpu.host_threads", lambda count=threads: count)
        results.append(machine.run(text, *operands(text, 2000)))
        assert sum(launch.kernel.endswith("_rows") for launch in machine.launches) == threads
    assert same_bits(*results)


def test_many_slices_take_the_wider_layout(simulated, monkeypatch):
    monkeypatch.setattr("norm_mlir.runtime.kernel.count_slices", lambda *_: 1100)
    text = backward("rmsnorm", "?x8xf32", "8xf32")
    simulated.check(text, *operands(text, 1500), kernels=2)
    assert simulated.launches[1].grid == 8


def test_a_pinned_schedule_applies_to_the_first_launch():
    text = backward("rmsnorm", "?x512xbf16", "512xbf16")
    tuning = Tuning.of([Entry((("threads_per_row", 128), ("vector_width", 2), ("lookahead", False)))])
    with norm_mlir.record_launches() as launches:
        results = norm_mlir.compile(text, "gfx942", simulate=True, tuning=tuning)["f"](*operands(text, 20))
    assert [launch.block for launch in launches] == [128, 256]
    assert_within_tolerance(text, operands(text, 20), results)


def test_only_whole_functions_are_listed():
    assert list(norm_mlir.compile(WITH_ADD, "cpu")) == ["f"]


def test_sums_must_fit_the_rows():
    text = backward("rmsnorm", "?x?xf32", "8xf32", 2).replace("return %r0, %r1, %r2", "return %r2, %r2")
    text = text.replace(
        ": tensor<?x?xf32>, tensor<8xf32>, tensor<8xf32>\n", ": tensor<8xf32>, tensor<8xf32>\n"
    )
    text = text.replace("-> (tensor<?x?xf32>, tensor<8xf32>, ", "-> (tensor<8xf32>, ", 1)
    dy, rstd = np.ones((3, 9), np.float32), np.ones((3, 1), np.float32)
    with pytest.raises(norm_mlir.NormError, match="3x9, whose rows cannot be summed to 8"):
        norm_mlir.compile(text, "cpu")["f"](dy, dy, rstd, np.ones(8, np.float32))


def test_the_manifest_describes_both_launches():
    text = build(parse(WITH_ADD), ScheduleOptions("gfx942"), "manifest").products["manifest"]
    rows, sums = json.loads(text)["kernels"]
    kinds = [[argument["kind"] for argument in kernel["args"]] for kernel in (rows, sums)]
    assert kinds[0][5:11] == ["output", "workspace", "rows", "first_row", "slices", "size"]
    assert kinds[1][:4] == ["workspace", "output", "rows", "size"]
    assert (rows["summed_axes"], sums["summed_axes"]) == ([0], None)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_workspace_in_out_gets_its_sums_whatever_its_layout(order):
    text = """
    func.func @f(%dy: tensor<?x64xf32>, %x: tensor<?x64xf32>, %r: tensor<?x1xf32>, %w: tensor<64xf32>)
        -> (tensor<?x64xf32>, tensor<64xf32>) {
      %g:2 = "norm.rmsnorm_backward"(%dy, %x, %r, %w)
        : (tensor<?x64xf32>, tensor<?x64xf32>, tensor<?x1xf32>, tensor<64xf32>)
        -> (tensor<?x64xf32>, tensor<64xf32>)
      return %g#0, %g#1 : tensor<?x64xf32>, tensor<64xf32>
    }"""
    passes = ["--norm-fuse", "--norm-decompose", "--norm-split-sums"]
    command = [sys.executable, "-m", "norm_mlir.tools.norm_opt", *passes]
    split = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    rows, arguments = norm_mlir.compile(split, "cpu")["f_kernel_rows"], operands(text, rows=300)
    _, expected = rows(*arguments)
    assert expected.shape[-1] > 1
    workspace = np.zeros(expected.shape, np.float32, order)
    rows(*arguments, out=(None, workspace))
    assert np.array_equal(workspace, expected)
