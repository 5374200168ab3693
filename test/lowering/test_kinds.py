"""The stages hand a kernel to its kind, and know nothing else about it."""

import json
from unittest import mock

import pytest
from harness import variant

from norm_mlir import NormError
from norm_mlir.dialect.context import parse
from norm_mlir.lowering.kinds import KINDS
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions


def of_kind(name):
    fused = build(parse(variant("rmsnorm", 64)), ScheduleOptions(), "fused").products["fused"]
    return parse(fused.replace("{norm.kernel}", f'{{norm.kernel, norm.kind = "{name}"}}'))


def test_a_second_kind_gets_every_step_of_its_kernel(monkeypatch):
    monkeypatch.setitem(KINDS, "other", other := mock.Mock(wraps=KINDS["rows"]))
    monkeypatch.setitem(KINDS, "rows", rows := mock.Mock(wraps=KINDS["rows"]))
    module = of_kind("other")
    built = build(module, ScheduleOptions(), keep=["manifest"])
    steps = {name for name, *_ in other.method_calls}
    assert steps == {"schedule", "interface", "emit", "record.of", "distribute"}
    assert not rows.method_calls
    assert json.loads(built.products["manifest"])["kernels"][0]["name"] == "f_kernel"


def test_an_unknown_kind():
    with pytest.raises(NormError, match="unknown kind of kernel 'row'; did you mean 'rows'"):
        build(of_kind("row"), ScheduleOptions())
