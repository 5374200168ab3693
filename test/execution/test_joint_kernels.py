"""Independent row programs that share one launch."""

import json

import numpy as np
import pytest
from harness import BF16, Machine, assert_within_tolerance, same_bits, spread

from norm_mlir import NormError
from norm_mlir._measure.kernel_statistics import statistics
from norm_mlir.dialect.context import parse, session
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.targets import find_target


def pair(first, second, mark="attributes {norm.one_launch}"):
    return f"""
    !a = tensor<?x{first}xbf16>
    !b = tensor<?x{second}xbf16>
    func.func @f(%a: !a, %wa: tensor<{first}xbf16>, %b: !b, %wb: tensor<{second}xbf16>) -> (!a, !b) {mark} {{
      %x = "norm.rmsnorm"(%a, %wa) {{eps = 1.0e-6 : f32}} : (!a, tensor<{first}xbf16>) -> !a
      %y = "norm.layernorm"(%b, %wb) {{eps = 1.0e-5 : f32}} : (!b, tensor<{second}xbf16>) -> !b
      return %x, %y : !a, !b
    }}"""


def inputs(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(each).astype(BF16) for shape in shapes for each in (shape, shape[-1:])]


@pytest.mark.parametrize(
    "shapes",
    [((5, 1536), (5, 512)), ((3, 128), (37, 128)), ((2, 4096), (3, 16384)), ((21, 7), (2, 40001))],
    ids=str,
)
def test_two_norms_of_other_shapes_are_one_launch(machine, shapes):
    machine.check(pair(shapes[0][1], shapes[1][1]), *inputs(*shapes))
    assert [launch.rows for launch in machine.launches] == [shapes[0][0] + shapes[1][0]]


def test_the_bits_are_those_of_separate_launches(machine):
    arguments = inputs((5, 1536), (9, 512))
    apart = machine.check(pair(1536, 512, mark=""), *arguments, kernels=2)
    assert same_bits(machine.check(pair(1536, 512), *arguments), apart)


@pytest.mark.parametrize("rows", [(0, 3), (3, 0), (0, 0)], ids=str)
def test_a_part_with_no_rows(machine, rows):
    machine.check(pair(64, 32), *inputs((rows[0], 64), (rows[1], 32)), kernels=int(any(rows)))


def test_a_part_with_unaligned_rows(machine):
    a, wa, b, wb = inputs((3, 64), (3, 32))
    machine.check(pair(64, 32), a, wa, spread(b, 1, 2), wb)


def test_each_part_writes_over_the_other_s_input(machine):
    a, wa, b, wb = arguments = inputs((40, 64), (40, 64))
    original = [each.copy() for each in arguments]
    machine.run(pair(64, 64), a, wa, b, wb, out=(b, a))
    assert_within_tolerance(pair(64, 64), original, (b, a))


def test_threads_of_the_cpu_share_only_the_large_part(monkeypatch):
    monkeypatch.setenv("NORM_NUM_THREADS", "2")
    machine = Machine("cpu")
    machine.check(pair(64, 512), *inputs((3, 64), (2048, 512)))
    assert [launch.rows for launch in machine.launches] == [3 + 1024, 1024]


def test_the_manifest_lists_a_launch_s_arguments():
    machine, (a, wa, b, wb) = Machine("gfx942"), inputs((70, 64), (3, 32))
    x, y = machine.run(pair(64, 32), a, wa, b, wb)
    with session():
        built = build(parse(pair(64, 32)), ScheduleOptions("gfx942"), keep=["manifest"])
    (kernel,), (launch,) = json.loads(built.products["manifest"])["kernels"], machine.launches
    tensors, first = (
        [{"input": [a, wa], "output": [x]}, {"input": [b, wb], "output": [y]}],
        kernel["parts"][0],
    )

    def value(kind, index, axis, part):
        if kind in ("rows", "first_block"):
            return {"rows": (70, 3), "first_block": (0, -(-70 // first["rows_per_block"]))}[kind][part]
        tensor = tensors[part][kind.removesuffix("_stride")][index]
        return tensor.ctypes.data if axis is None else tensor.strides[axis] // 2

    assert launch.arguments == tuple(value(**entry) for entry in kernel["args"])
    assert [(each.kernel, each.bytes_written) for each in statistics(built, find_target("gfx942"))] == [
        ("f_kernel__part0", 128),
        ("f_kernel__part1", 64),
    ]


def test_a_dumped_joint_kernel_can_be_inserted_again(tmp_path, monkeypatch):
    arguments, machine = inputs((3, 64), (3, 32)), Machine("gfx942")
    monkeypatch.setenv("NORM_DUMP_DIR", str(tmp_path / "dump"))
    before = machine.run(pair(64, 32), *arguments)
    (path,) = (tmp_path / "dump").rglob("*.5-scheduled.mlir")
    (edits := tmp_path / "edits").mkdir()
    (edits / path.name).write_text(path.read_text().replace("9.99999974E-6", "1.0"))
    monkeypatch.setenv("NORM_OVERRIDE_DIR", str(edits))
    after = machine.run(pair(64, 32), *arguments)
    assert same_bits(before[:1], after[:1]) and not same_bits(before[1:], after[1:])


def test_parts_need_static_row_lengths():
    with pytest.raises(NormError, match="kernels that share a launch need static row lengths"):
        Machine("cpu").compile(pair(64, "?"))
