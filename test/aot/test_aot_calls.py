"""`norm_forward` and `norm_launch`, in libraries for the CPU."""

import ctypes
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import aot_binding as c
import numpy as np
import pytest
from aot_harness import as_tensor, build_library
from harness import BF16, assert_within_tolerance, fenced, inputs_for, one_op, same_bits, spread, variant
from test_docs import blocks

import norm_mlir
from norm_mlir.lowering import abi

ADD_QUANT = (c.RMSNORM, c.BF16, c.I8, c.PRE_ADD, c.DYNAMIC)
PLAIN = (c.RMSNORM, c.BF16, c.BF16, 0, 0)
ODD_NAME = '../a"; */ ??/ %s \\ ${é}\n' + "x" * 300


@pytest.fixture(scope="module")
def standard_path(tmp_path_factory):
    wanted = "rms*_preadd_dynamic_*_n2048,rms*_noadd_noquant_n2048"
    flags = "--target=cpu", "--receipt=1", "--traits=codes=int8", f"--filter={wanted}"
    return build_library(tmp_path_factory.mktemp("standard"), *flags)


@pytest.fixture(scope="module")
def standard(standard_path):
    return c.Library(standard_path)


def addresses(**arrays):
    return {name: array.ctypes.data for name, array in arrays.items()}


@pytest.mark.parametrize("eps", ["0.0", "1.0e-6", "2.5"])
def test_in_place_with_any_epsilon(standard, eps):
    text = variant("rmsnorm_add_dq", 100).replace("1.0e-6", eps)
    x, residual, weight = inputs = inputs_for(text)
    x, total = spread(x, 1, 6), fenced(residual, at_end=True)
    q, scale = fenced(np.zeros((5, 100), np.int8), at_end=True), np.zeros((5, 1), "f")
    pointers = addresses(x=x, residual=total, sum=total, weight=weight, y=q, scale=scale)
    outcome = standard.forward(ADD_QUANT, rows=5, columns=100, x_stride=107, epsilon=float(eps), **pointers)
    assert outcome == (c.OK, "rmsnorm_bf16_preadd_dynamic_int8_n2048")
    assert_within_tolerance(text, inputs, (q, scale, total))


def test_strides_of_zero_negative_and_past_32_bits(standard):
    x, weight = np.tile([1, 2, 3, 4], 16).astype(BF16), np.ones(64, BF16)
    y = np.zeros((3, 1 << 30), BF16)[:, :64]  # Its pages cost nothing until they are touched.
    pointers = addresses(x=x, weight=weight, y=y[2])
    assert standard.forward(PLAIN, rows=3, columns=64, x_stride=0, y_stride=-(1 << 30), **pointers)[0] == c.OK
    assert (y == (x.astype("f") / np.sqrt(7.5)).astype(BF16)).all()


def test_an_empty_batch_needs_no_memory(standard):
    assert standard.forward(PLAIN, rows=0, columns=64) == (c.OK, None)


@pytest.mark.parametrize(
    ("traits", "changes", "status", "message"),
    [
        ((c.LAYERNORM, c.F16, c.E4M3, 2, c.SMOOTH), {}, c.NOT_BUILT, "NORM_LAYERNORM from NORM_F16 to "
         "NORM_F8E4M3FN with NORM_ADD_POST and NORM_QUANT_SMOOTH was not built for cpu"),
        ((0, -1, 99, 0, 0), {}, c.NOT_BUILT, "from no norm_type to no norm_type"),
        (PLAIN, {"columns": 32}, c.NOT_BUILT, "rmsnorm_bf16_noadd_noquant was built for rows of 32 elements"),
        (PLAIN, {"rstd": 64}, c.NOT_BUILT, "was built without statistics, but rstd is not NULL"),
        ((0, 2, 2, -1, 0), {}, c.INVALID_ARGUMENT, "are 0, -1 and 0, not all of which exist"),
        (PLAIN, {"residual": 64}, c.INVALID_ARGUMENT, "has no residual, which must be NULL"),
        (PLAIN, {"mean": 64}, c.INVALID_ARGUMENT, "has no mean, which must be NULL"),
        (PLAIN, {"weight": None}, c.INVALID_ARGUMENT, "weight is NULL"),
        (PLAIN, {"x": 0x1001}, c.INVALID_ARGUMENT, "x is at 0x1001, but its elements need a multiple of 2"),
        (PLAIN, {"rows": -1}, c.INVALID_ARGUMENT, "x cannot have size -1 on axis 0"),
        (PLAIN, {"columns": 0}, c.INVALID_ARGUMENT, "x must have 1 to 16777216 columns, but has 0"),
        (PLAIN, {"columns": 2**24 + 1}, c.INVALID_ARGUMENT, "but has 16777217"),
        (PLAIN, {"epsilon": -1}, c.INVALID_ARGUMENT, "epsilon must be finite and at least 0, but is -1"),
        (PLAIN, {"epsilon": np.nan}, c.INVALID_ARGUMENT, "epsilon must be finite"),
        (PLAIN, {"y_stride": 63}, c.INVALID_ARGUMENT, "y has stride 63 on axis 0, so its rows overlap"),
        (PLAIN, {"y": 0x2000}, c.INVALID_ARGUMENT, "y shares its memory with weight"),
        (PLAIN, {"y": 0x1000, "y_stride": 72}, c.INVALID_ARGUMENT, "y starts where x does, but its rows"),
    ],
)  # fmt: skip
def test_a_refused_call_launches_nothing(standard, traits, changes, status, message):
    """A launch would crash on these addresses."""
    args = {"rows": 2, "columns": 64, "x": 0x1000, "weight": 0x2000, "y": 0x3000} | changes
    found, text = standard.forward(traits, **args)
    assert found == status and message in text


def test_null_arguments(standard):
    assert standard.c.norm_forward(None, None, None) == c.INVALID_ARGUMENT
    assert standard.c.norm_launch(None, None, 0, None, 0, None) == c.INVALID_ARGUMENT
    assert standard.c.norm_kernel_at(-1) == standard.c.norm_kernel_at(2) == 0


def test_each_thread_has_its_own_error(standard):
    assert standard.forward(PLAIN, rows=1, columns=64) == (c.INVALID_ARGUMENT, "x is NULL")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(standard.forward, PLAIN, rows=0, columns=64).result() == (c.OK, None)
    assert standard.c.norm_last_error() == b"x is NULL"


def test_only_the_headers_functions_are_exported(standard):
    for name in ("norm_kernels", "norm_fail", "rmsnorm_bf16_noadd_noquant_n2048"):
        assert not hasattr(standard.c, name)


def test_the_manuals_call_works_from_cpp(standard_path, tmp_path):
    include, call = blocks("ahead-of-time.md", "c")[0].split("\n", 1)
    (tmp_path / "main.cpp").write_text(f"""{include}
        #include <stdio.h>
        int main() {{
          static uint16_t x[2 * 1024], residual[2 * 1024], weight[1024];
          static int8_t q[2 * 1024];
          float scale[2];
          int64_t rows = 2;
          void *stream = NULL;
          for (int i = 0; i < 1024; i++) x[i + 1024] = weight[i] = 0x3f80;
          {call}
          printf("%d %d %#x", q[0], q[2047], residual[2047]);
        }}""")
    command = ["c++", "-std=c++20", "-Wall", "-Werror", "-I", standard_path.parent, "main.cpp", standard_path]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"]) == b"0 127 0x3f80"


MODEL = {
    "heads": one_op("layernorm", ["?x?x3x40xf16", "3x40xf32"], ["?x?x3x40xf32"], "eps = 1.0e-3 : f32"),
    "rope": one_op("rope", ["?x6xf32", "?x4xf32", "?x1xi32"], ["?x6xf32"], 'style = "half"'),
    "shuffled": one_op("quant", ["?x96xbf16"], ["?x96xf4E2M1FN", '?x3xf8E8M0FNU, "shuffled"']),
    "groups": one_op("quant", ["?x?xbf16"], ["?x?xf8E5M2", '?x?xf32, "column_major"'], "group_size = 128"),
    "partial": one_op("quant", ["?x70xbf16"], ["?x70xf4E2M1FN", "?x5xf8E4M3FN"], "group_size = 16"),
    ODD_NAME: one_op("fused_add", ["?x8xf32"] * 2, ["?x8xf32"]),
    "twin": one_op("fused_add", ["?x8xf32"] * 2, ["?x8xf32"]),
    "a.b": one_op("fused_add", ["?x9xf32"] * 2, ["?x9xf32"]),
    "a_b": one_op("fused_add", ["?x9xf32"] * 2, ["?x9xf16"]),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def quoted(name):
        return '@"' + "".join(f"\\{byte:02X}" for byte in name.encode()) + '"'

    (folder := tmp_path_factory.mktemp("model") / "inner").mkdir()
    text = "".join(text.replace("@f", quoted(name)) for name, text in MODEL.items())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(abi, "MAX_ROWS", 32)  # So a small batch takes several launches.
        patch.setenv("NORM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        library = c.Library(build_library(folder, "--target=cpu", ir=text))
    assert list(folder.parent.iterdir()) == [folder]
    assert all(re.fullmatch(r"\w[\w.]*", path.name, re.ASCII) for path in folder.iterdir())
    return library


def call_of(name, rows=5, columns=256):
    """Inputs, the results that Python gets for them, and arrays of those results' layouts."""
    inputs = inputs_for(MODEL[name], rows, columns)
    if name == "rope":
        inputs[1] = inputs[1][:4]
    results = norm_mlir.compile(MODEL[name], "cpu")["f"](*inputs)
    results = results if isinstance(results, tuple) else (results,)
    return inputs, results, list(map(np.zeros_like, results))


@pytest.mark.parametrize(
    ("name", "rows", "columns", "kernel"),
    [
        ("heads", 5, 0, "heads_n40_a1"),
        ("heads", 25, 0, "heads_n40_a1"),
        ("rope", 70, 0, "rope_n6_a1"),
        ("shuffled", 70, 0, "shuffled_n96_a1"),
        ("partial", 70, 0, "partial_n70_a1"),
        ("groups", 40, 2048, "groups_n2048"),
        ("groups", 3, 2176, "groups_loop"),
        pytest.param(ODD_NAME, 2, 0, "___a_", id="odd name"),
        ("twin", 2, 0, "___a_"),
        ("a.b", 2, 0, "a_b_n9_a1"),
        ("a_b", 2, 0, "a_b_1_n9_a1"),
    ],
)
def test_a_models_function_gives_what_python_does(model, name, rows, columns, kernel):
    inputs, results, outputs = call_of(name, rows, columns)
    inputs[0] = spread(inputs[0], 1, 2)
    status, ran = model.launch(name, [*map(as_tensor, inputs)], [*map(as_tensor, outputs)])
    assert status == c.OK and ran.startswith(kernel)
    assert same_bits(outputs, results)


@pytest.mark.parametrize(
    ("name", "position", "change", "message"),
    [
        ("heads", 1, lambda a: a.astype("f2"), "input 1 must be NORM_F32, but is NORM_F16"),
        ("heads", 1, lambda a: a[0], "input 1 must have rank 2, but has 1"),
        ("heads", 1, lambda a: a[:2], "input 1 must have size 3 on axis 0, but has 2"),
        ("heads", 2, lambda a: a[:, 1:], "output 0 must have size 5 on axis 1, but has 4"),
        ("heads", 0, lambda a: a[..., ::-1], "input 0 must have stride 1 on its last axis, but has -1"),
        ("rope", 1, lambda a: a[:0], "input 1 must have at least one row"),
        ("rope", 2, lambda a: a[1:], "input 2 must have size 5 on axis 0, but has 4"),
        ("shuffled", 1, lambda a: a[:, 1:], "output 0 must have size 48 on axis 1, but has 47"),
        ("shuffled", 2, lambda a: a[:5], "output 1 must have size 256 on axis 0, but has 5"),
        ("shuffled", 2, np.asfortranarray, "output 1 is shuffled, and so must be packed"),
        ("groups", 0, lambda a: a[:, :200], "input 0 has 200 columns, but its groups or packed codes need a "
         "multiple of 128"),
    ],
)  # fmt: skip
def test_a_tensor_that_does_not_fit(model, name, position, change, message):
    inputs, _, outputs = call_of(name)
    arrays = [change(array) if i == position else array for i, array in enumerate([*inputs, *outputs])]
    tensors = list(map(as_tensor, arrays))
    assert model.launch(name, tensors[: len(inputs)], tensors[len(inputs) :]) == (c.INVALID_ARGUMENT, message)


def test_a_wrong_name_count_or_description(model):
    blank = c.Tensor(None, 0, 2, ctypes.POINTER(ctypes.c_int64)())
    assert model.launch("g", [], []) == (c.NOT_BUILT, "no function 'g' of an IR file was built for cpu")
    assert model.launch("twin", [blank], []) == (1, "twin takes 2 inputs and 1 outputs, but got 1 and 0")
    assert model.launch("twin", [blank] * 2, [blank]) == (1, "input 0 needs sizes and strides, but has NULL")
