"""What --norm-to-llvm does for speed alone: it must happen, and must change no bit."""

import re

import numpy as np
import pytest
from harness import inputs_for, same_bits, variant

import norm_mlir
from norm_mlir.dialect.context import parse
from norm_mlir.lowering import cpu_lanes, to_llvm
from norm_mlir.lowering.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.runtime.compiling import compile_kernel


def llvm_of(text):
    return build(parse(text), ScheduleOptions("cpu"), "llvm").products["llvm"]


@pytest.mark.parametrize(("name", "columns"), [("rmsnorm_add_dq", 1061), ("layernorm_stats", 200)])
def test_neither_the_order_of_lanes_nor_a_plain_maximum_changes_a_bit(monkeypatch, tmp_path, name, columns):
    text = variant(name, columns)
    arguments = inputs_for(text, rows=3)
    arguments[0][1, 5] = np.inf

    def run(label):
        monkeypatch.setenv("NORM_CACHE_DIR", str(tmp_path / label))
        compile_kernel.cache_clear()
        return llvm_of(text), [result[::2] for result in norm_mlir.compile(text, "cpu")["f"](*arguments)]

    fast_code, fast = run("fast")
    monkeypatch.setattr(cpu_lanes, "gains", lambda _: False)
    monkeypatch.setattr(to_llvm, "compare_running_maxima", lambda _: None)
    plain_code, plain = run("plain")
    compile_kernel.cache_clear()
    assert same_bits(fast, plain) and fast_code != plain_code


def test_bf16_is_widened_in_its_lane_and_a_maximum_is_one_comparison():
    code = llvm_of(variant("rmsnorm_add_dq", 4096))
    assert not re.search(r"zext <\d+ x i16>|llvm.maxnum.v", code)


@pytest.mark.parametrize(("columns", "operands"), [(4096, 4), (64, 0), (1 << 17, 0), ("?", 0)])
def test_each_pass_prefetches_the_next_row_of_all_but_the_weight(columns, operands):
    code = llvm_of(variant("rmsnorm_add_dq", columns))
    passes = [block for block in code.split("\n\n") if "call void @llvm.prefetch" in block]
    assert len(passes) == (2 if operands else 0)
    assert all(block.count("@llvm.prefetch") >= operands for block in passes)
