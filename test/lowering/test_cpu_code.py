"""What --norm-to-llvm does for speed alone: it must happen, and must change no bit."""

import re

import numpy as np
import pytest
from harness import inputs_for, same_bits, variant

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


def test_bf16_is_widened_in_its_lane_and_a_maximum_is_one_comparison():
    code = llvm_of(variant("rmsnorm_add_dq", 4096))
    assert not re.search(r"zext <\d+ x i16>|llvm.maxnum.v", code)


@pytest.mark.parametrize(("columns", "operands"), [(4096, 4), (64, 0), (1 << 17, 0), ("?", 0)])
def test_each_pass_prefetches_unless_rows_are_short_long_or_unknown(columns, operands):
    code = llvm_of(variant("rmsnorm_add_dq", columns))
    passes = [block for block in code.split("\n\n") if "call void @llvm.prefetch" in block]
    assert len(passes) == (2 if operands else 0)
    assert all(block.count("@llvm.prefetch") >= operands for block in passes)


def test_prefetches_reach_each_line_of_the_later_rows_and_no_weight(monkeypatch, tmp_path):
    def mark(view, indices, **_):
        memref.store(constant(55, view.type.element_type).ir, view, indices)

    monkeypatch.setenv("NORM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(memref, "prefetch", mark)
    x, weight = np.ones((10, 1024), np.float32), np.ones(1024, np.float32)
    load_kernel.cache_clear()
    norm_mlir.compile(variant("rmsnorm", 1024, "f32"), "cpu")["f"](x[:9], weight)
    load_kernel.cache_clear()
    assert (x[4:9].reshape(-1, 16) == 55).any(1).all()
    assert (x[[0, 9]] == 1).all() and (weight == 1).all()
