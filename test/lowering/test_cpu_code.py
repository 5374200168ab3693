"""What --norm-to-llvm does for speed alone: it must happen, and must change no bit."""

import re

import numpy as np
import pytest
from harness import BF16, inputs_for, one_op, same_bits, variant
from llvmlite import binding as llvm

import norm_mlir
from norm_mlir.dialect.bindings import memref
from norm_mlir.dialect.context import parse
from norm_mlir.dialect.values import constant
from norm_mlir.lowering.backends.cpu import lanes
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.runtime.kernel import load_kernel


def llvm_of(text):
    return build(parse(text), ScheduleOptions("cpu"), "llvm").products["llvm"]


@pytest.mark.parametrize(("name", "columns"), [("rmsnorm_add_dq", 1061), ("layernorm_stats", 200)])
def test_the_order_of_lanes_changes_no_bit(monkeypatch, tmp_path, name, columns):
    text = variant(name, columns)
    arguments = inputs_for(text, rows=3)
    arguments[0][1, 5] = np.inf

    def run(label):
        monkeypatch.setenv("NORM_CACHE_DIR", str(tmp_path / label))
        load_kernel.cache_clear()
        return llvm_of(text), [result[::2] for result in norm_mlir.compile(text, "cpu")["f"](*arguments)]

    fast_code, fast = run("fast")
    monkeypatch.setattr(lanes, "gains", lambda _: False)
    plain_code, plain = run("plain")
    load_kernel.cache_clear()
    assert same_bits(fast, plain) and fast_code != plain_code


@pytest.mark.parametrize("by_halves", [True, False])
def test_bf16_is_rounded_to_nearest_even_in_lanes_of_either_size(monkeypatch, tmp_path, by_halves):
    """The weights are every bf16. The first rows have a mean square of 1, so that their 1.5s make ties."""
    monkeypatch.setenv("NORM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(lanes, "rounds_halves", lambda _: by_halves)
    weight = np.arange(1 << 16, dtype=np.uint16).view(BF16)
    x = np.random.default_rng(0).normal(size=(64, 1 << 16)).astype(BF16)
    x[:8] = [np.resize(np.roll([1.5] * 3 + [-0.5] * 5, turn), 1 << 16) for turn in range(8)]
    narrow, wide = (
        one_op("rmsnorm", ["?x65536xbf16", "65536xbf16"], [f"?x65536x{type_}"], "eps = 1.0e-30 : f32")
        for type_ in ("bf16", "f32")
    )
    load_kernel.cache_clear()
    y, exact = (norm_mlir.compile(text, "cpu")["f"](x, weight) for text in (narrow, wide))
    load_kernel.cache_clear()
    assert ("llvm.usub.sat" in llvm_of(narrow)) == by_halves
    near_ties = [odd << 16 | low for odd in (0, 1) for low in (0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF)]
    assert np.isin(near_ties, exact.view(np.uint32) & 0x1FFFF).all()
    is_nan = np.isnan(exact)
    assert np.array_equal(np.isnan(y.astype(np.float32)), is_nan)
    assert same_bits([y[~is_nan]], [exact[~is_nan].astype(BF16)])


def test_bf16_is_widened_in_its_lane_and_a_maximum_is_one_comparison():
    code = llvm_of(variant("rmsnorm_add_dq", 4096))
    assert not re.search(r"zext <\d+ x i16>|llvm.maxnum.v", code)


@pytest.mark.parametrize(("columns", "operands"), [(4096, 4), (64, 0), (1 << 17, 0), ("?", 0)])
def test_each_pass_prefetches_unless_rows_are_short_long_or_unknown(columns, operands):
    code = llvm_of(variant("rmsnorm_add_dq", columns))
    passes = [block for block in code.split("\n\n") if "call void @llvm.prefetch" in block]
    assert len(passes) == (2 if operands else 0)
    assert all(block.count("@llvm.prefetch") >= operands for block in passes)


@pytest.mark.parametrize(("processor", "ahead"), [("skylake-avx512", 4), ("znver3", 1)])
def test_prefetches_reach_each_line_of_the_later_rows_and_no_weight(monkeypatch, tmp_path, processor, ahead):
    def mark(view, indices, **_):
        memref.store(constant(55, view.type.element_type).ir, view, indices)

    monkeypatch.setenv("NORM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(memref, "prefetch", mark)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: processor)
    x, weight = np.ones((10, 1024), np.float32), np.ones(1024, np.float32)
    load_kernel.cache_clear()
    norm_mlir.compile(variant("rmsnorm", 1024, "f32"), "cpu")["f"](x[:9], weight)
    load_kernel.cache_clear()
    reached = (x.reshape(10, -1, 16) == 55).any(2).all(1)
    assert reached[ahead:9].all() and not reached[:ahead].any()
    assert (x[[0, 9]] == 1).all() and (weight == 1).all()
