"""Strides, alignment, aliasing and the splitting of launches never change a row's bits."""

import numpy as np
import pytest
from harness import BF16, assert_within_tolerance, inputs_for, same_bits, spread, variant

import norm_mlir
from norm_mlir.dialect.context import parse
from norm_mlir.lowering import abi
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions


@pytest.mark.parametrize(("offset", "gap"), [(1, 0), (0, 2), (4, 8), (8, 8)])
@pytest.mark.parametrize("columns", [64, 5120, 40000])
@pytest.mark.sampled
def test_alignment_does_not_change_bits(machine, columns, offset, gap):
    text = variant("rmsnorm_add_sq", columns)
    arguments = inputs_for(text, rows=3)
    expected = machine.run(text, *arguments)
    out = [spread(np.zeros_like(result), offset, gap) for result in expected]
    machine.run(text, *(spread(argument, offset, gap) for argument in arguments), out=out)
    assert same_bits(out, expected)
    for view in out:
        assert (view.base[..., :offset] == 55).all() and (
            view.base[..., offset + view.shape[-1] :] == 55
        ).all()


@pytest.mark.parametrize("columns", [40, 769, 8192, 40000])
def test_in_place(machine, columns):
    text = variant("rmsnorm_add", columns)
    x, residual, weight = inputs_for(text, rows=3)
    expected = machine.run(text, x, residual, weight)
    machine.run(text, x, residual, weight, out=(x, residual))
    assert same_bits((x, residual), expected)


def test_broadcast_and_permuted_rows(machine):
    text = variant("rmsnorm_add", 64, rows="?x?")
    x, residual, weight = inputs_for(text, rows=6)
    x, residual = x.transpose(1, 0, 2), np.broadcast_to(residual[:, 0], (6, 2, 64))
    machine.check(text, x, residual, weight)
    assert machine.launches[0].arguments[-8:-4] == (64, 6 * 64, 0, 6 * 64)


def test_reversed_rows(machine):
    if machine.name == "gpu":
        pytest.skip("a torch tensor cannot have a negative stride")
    text = variant("rmsnorm", 64)
    x, weight = inputs_for(text)
    machine.check(text, x[::-1], weight)
    assert -64 in machine.launches[0].arguments


def test_an_output_with_a_last_axis_stride(machine):
    text = variant("rmsnorm", 8)
    arguments, out = inputs_for(text, rows=8), np.zeros((8, 8), BF16).T
    machine.run(text, *arguments, out=out)
    assert same_bits([out], machine.run(text, *arguments))


@pytest.mark.parametrize("limit", [2, 7, 20])
def test_a_batch_is_split_at_the_launch_limit(machine, monkeypatch, limit):
    text = variant("rmsnorm_add_dq", 48, rows="?x?x3")
    arguments = [spread(argument, 0, 8) for argument in inputs_for(text, rows=5)]
    expected = machine.run(text, *arguments)
    monkeypatch.setattr(abi, "MAX_ROWS", limit)
    assert same_bits(machine.run(text, *arguments), expected)
    rows = [launch.rows for launch in machine.launches]
    assert sum(rows) == 30 and max(rows) <= limit


def test_the_cpu_uses_its_threads_and_they_do_not_change_bits(monkeypatch):
    text = variant("layernorm_stats", 4096, "f32")
    arguments, results = inputs_for(text, rows=301), []
    for threads in (1, 3):
        monkeypatch.setenv("NORM_NUM_THREADS", str(threads))
        with norm_mlir.record_launches() as launches:
            results.append(norm_mlir.compile(text, "cpu")["f"](*arguments))
        assert len(launches) == threads
    assert same_bits(*results)


@pytest.mark.parametrize("name", ["rmsnorm_add_sq", "layernorm_stats"])
@pytest.mark.sampled
def test_one_kernel_takes_any_row_length(machine, name):
    """This is the kernel that norm-compile emits for a dynamic row: its length is an argument."""
    dynamic = variant(name, "?")
    pinned = build(parse(dynamic), ScheduleOptions(machine.target), "scheduled").products["scheduled"]
    for columns in (1, 7, 8, 2049, 9001):
        arguments = [spread(argument, 0, -columns % 16) for argument in inputs_for(dynamic, 2, columns)]
        out = [spread(np.zeros_like(r), 0, -r.shape[-1] % 16) for r in machine.run(dynamic, *arguments)]
        machine.run(pinned, *arguments, out=out)
        assert columns in machine.launches[0].arguments
        assert_within_tolerance(dynamic, arguments, out)
        assert all((view.base[:, view.shape[-1] :] == 55).all() for view in out)
