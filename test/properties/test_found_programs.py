"""The faults that random programs have found, each in a small program."""

import pytest
from harness import Machine, assert_within_tolerance, inputs_for, one_op

from norm_mlir.dialect.context import parse
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.pins import Entry, Tuning
from norm_mlir.tools import norm_compile


def function(body, results, **arguments):
    """@f, in which `!r` is the type of the first argument and `!s` that of its statistics."""
    rows = next(iter(arguments.values()))
    statistics = "x".join([*rows.split("x")[:-2], "1", "f32"])
    signature = ", ".join(
        f"%{name}: {'!s' if t is None else f'tensor<{t}>'}" for name, t in arguments.items()
    )
    types = ", ".join(results.values())
    return f"""!r = tensor<{rows}>
    !s = tensor<{statistics}>
    func.func @f({signature}) -> ({types}) {{ {body}
      return {", ".join(f"%{name}" for name in results)} : {types}
    }}"""


@pytest.mark.parametrize("width", [5, 6, 7])
def test_odd_vectors_of_f16_do_not_abort_llvm(simulated, width):
    rows = f"?x{width}xf16"
    text = one_op("rmsnorm", [rows, f"{width}xf16"], [rows], "eps = 1.0e-6 : f32")
    arguments, tuning = inputs_for(text), Tuning.of([Entry((("vector_width", width),))])
    assert_within_tolerance(text, arguments, simulated.run(text, *arguments, tuning=tuning))


def test_a_kernel_of_sums_alone_does_not_spill():
    """The simulator refuses a kernel that uses scratch memory."""
    w, wide = "tensor<384xf16>", "tensor<7x384xf32>"
    text = function(
        f"""%dy = "norm.fused_add"(%a, %b) : (tensor<7x384xf16>, !r) -> !r
        %dx, %dw, %db = "norm.rmsnorm_backward"(%dy, %x, %s, %w) : (!r, {wide}, !s, {w}) -> (!r, {w}, {w})""",
        {"db": w, "dw": w},
        b="7x384xbf16",
        a="7x384xf16",
        x="7x384xf32",
        s=None,
        w="384xf16",
    )
    Machine("gfx950").check(text, *inputs_for(text), kernels=2)


def test_a_loop_that_sums_wide_columns_does_not_spill():
    w = "tensor<24576xf32>"
    text = function(
        f"""%d, %dw, %db = "norm.layernorm_backward"(%dy, %x, %m, %s, %w)
        {{round_before_weight = bf16, weight_offset = 1.0 : f32}} : (!r, !r, !s, !s, {w}) -> (!r, {w}, {w})
        %dx = "norm.fused_add"(%d, %e) : (!r, !r) -> !r""",
        {"dx": "!r", "dw": w, "db": w},
        **dict.fromkeys(["e", "dy", "x"], "?x?x24576xf32"),
        **dict.fromkeys(["m", "s"]),
        w="24576xf32",
    )
    Machine("gfx950").check(text, *inputs_for(text, 1), kernels=2)


@pytest.mark.parametrize("rows", [3, 4200])
def test_the_check_follows_a_sum_over_rows(rows):
    """dweight has not the batch's rows, which a shuffled scale needs; nor can it be summed in slices."""
    w, scales = "tensor<64xf32>", 'tensor<?x2xf32, "shuffled">'
    text = function(
        f"""%dx, %dw = "norm.rmsnorm_backward"(%dy, %x, %s, %w) : (!r, !r, !s, {w}) -> (!r, {w})
        %q, %scale = "norm.quant"(%dx, %dw) : (!r, {w}) -> (tensor<?x64xi8>, {scales})""",
        {"dw": w, "scale": scales} if rows == 3 else {"q": "tensor<?x64xi8>"},
        dy="?x64xf32",
        x="?x64xf32",
        s=None,
        w="64xf32",
    )
    Machine("cpu").check(text, *inputs_for(text, rows), kernels=3)


def test_statistics_take_open_sizes_from_the_weight(command, tmp_path):
    text = one_op("rmsnorm", ["?x?x?xf32", "3x255xf32"], ["?x?x?xf32"], "eps = 1.0e-6 : f32")
    (tmp_path / "f.mlir").write_text(text)
    status, out, _ = command(norm_compile, tmp_path / "f.mlir", "--stats")
    assert status == 0 and out.splitlines()[2].split()[:2] == ["f_kernel", "255"]


@pytest.mark.parametrize(
    "text",
    [
        function(
            """%y = "norm.rmsnorm"(%x, %w) {eps = 1.0e-6 : f32} : (!r, tensor<768xbf16>) -> !r
            %new = "norm.store"(%y, %cache, %slots) {axis = 1}
              : (!r, tensor<?x?x?x96x8xbf16>, tensor<?x1xi64>) -> tensor<?x?x?x96x8xbf16>""",
            {"new": "tensor<?x?x?x96x8xbf16>"},
            x="?x?x768xbf16",
            w="768xbf16",
            cache="?x?x?x96x8xbf16",
            slots="?x1xi64",
        ),
        function(
            '%q, %s = "norm.quant"(%x) {group_size = 7} : (!r) -> (tensor<?x?xi8>, tensor<?x?xf32>)',
            {"q": "tensor<?x?xi8>"},
            x="?x?xf16",
        ),
    ],
    ids=["dynamic_cache", "unstored_scales"],
)
@pytest.mark.parametrize("target", ["gfx942", "gfx1200"])
def test_stats_chooses_sizes_that_the_kernel_takes(text, target, command, tmp_path):
    (source := tmp_path / "f.mlir").write_text(text)
    status, out, errors = command(norm_compile, source, "--target", target, "--stats")
    assert (status, errors) == (0, "") and "f_kernel" in out and "nan" not in out


@pytest.mark.parametrize("target", ["gfx942", "gfx1200"])
def test_a_busy_kernel_with_odd_groups_does_not_spill(target):
    codes, scales = "tensor<?xf8E4M3FNUZ>", "tensor<?xf8E4M3FN>"
    body = f"""%e = math.erf %x : !r
      %y = "norm.layernorm"(%e) {{eps = 1.0e-6 : f32}} : (!r) -> !r
      %q, %s = "norm.quant"(%y, %smooth) {{group_size = 5}} : (!r, !r) -> ({codes}, {scales})
      %p, %t = "norm.quant"(%y) {{scale_min = 1.0e-3 : f32}} : (!r) -> ({codes}, !s)"""
    text = function(body, {"y": "!r", "q": codes, "s": scales, "t": "!s"}, x="?xbf16", smooth="?xbf16")
    assembly = build(parse(text), ScheduleOptions(target, row_length=40960), "asm").products["asm"]
    assert "global_store" in assembly and "scratch_" not in assembly.split(".amdhsa_kernel")[0]
