"""`norm_mlir.compile` and its functions, on good input and bad."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import BF16, VARIANTS, VARIANTS_FILE, gpu_target, inputs_for, one_op, same_bits, variant

import norm_mlir
from norm_mlir import NormError
from norm_mlir.dialect.context import parse, to_bytecode

ADD = variant("rmsnorm_add", 8)
X, W = np.ones((2, 8), BF16), np.ones(8, BF16)


def test_a_program_lists_its_functions():
    program = norm_mlir.compile(VARIANTS_FILE.read_text())
    assert (tuple(program), program.target) == (VARIANTS, gpu_target() or "cpu")
    assert "other" not in program
    with pytest.raises(NormError, match="did you mean 'rmsnorm_dq'"):
        program["rms_norm_dq"]


def test_a_module_or_bytecode_compiles_and_is_left_alone():
    module = parse(ADD)
    before = str(module)
    results = [
        norm_mlir.compile(code, "cpu")["f"](X, X, W) for code in (module, to_bytecode(module.operation))
    ]
    assert str(module) == before and same_bits(*results) and (results[0][1] == 2).all()


def test_torch_in_and_torch_out_with_no_copy():
    text = variant("rmsnorm_dq", 64)
    x, weight = torch.randn(5, 192, dtype=torch.bfloat16)[:, 64:128], torch.randn(64, dtype=torch.bfloat16)
    function = norm_mlir.compile(text, "cpu")["f"]
    with norm_mlir.record_launches() as launches:
        q, scale = function(x, weight)
    assert launches[0].arguments[:4] == (x.data_ptr(), weight.data_ptr(), q.data_ptr(), scale.data_ptr())
    assert same_bits(
        (q.numpy(), scale.numpy()), function(*(t.float().numpy().astype(BF16) for t in (x, weight)))
    )


def test_the_core_does_not_import_torch():
    script = (
        "import sys, norm_mlir.tools.norm_opt, norm_mlir.tools.norm_run; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_threads_compile_and_call_at_once():
    def work(columns):
        text = variant("rmsnorm", columns)
        return norm_mlir.compile(text, "cpu")["f"](*inputs_for(text))

    widths = [17, 18, 19, 20] * 2
    with ThreadPoolExecutor(4) as pool:
        assert same_bits(list(pool.map(work, widths)), list(map(work, widths)))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("arguments", "out", "message"),
    [
        ((X, X), None, "@f takes 3 arguments, but got 2"),
        ((X.tolist(), X, W), None, r"argument 0 \(x\) must be a NumPy array or a torch tensor, but is list"),
        ((X, X, torch.ones(8)), None, r"argument 2 \(weight\) must be a NumPy array like the others"),
        ((X, X, W.astype(np.float32)), None, r"\(weight\) must be tensor<8xbf16>, but is tensor<8xf32>"),
        ((X.astype(np.float64), X, W), None, r"argument 0 \(x\) has the type float64"),
        ((X[0], X, W), None, r"\(x\) must be tensor<\?x8xbf16>, but is tensor<8xbf16>"),
        ((X, X[:1], W), None, r"\(residual\) must have shape 2x8 to match argument 0 \(x\), but has 1x8"),
        ((X, X, W), X.copy(), "out must have a tensor or None for each of 2 results, but has 1"),
        ((X, X, W), (None, X[:1].copy()), r"out\[1\] must be tensor<2x8xbf16>, but is tensor<1x8xbf16>"),
        ((X, X, W), (read_only(X), None), r"out\[0\] is read-only"),
        ((X, X, W), (np.broadcast_to(W, (2, 8)), None), r"out\[0\] is a broadcast view"),
    ],
)
def test_bad_arguments(arguments, out, message):
    with pytest.raises(NormError, match=message):
        norm_mlir.compile(ADD, "cpu")["f"](*arguments, out=out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.to("meta"), r"\(x\) is on meta"),
        (lambda t: t.requires_grad_(), r"\(x\) needs a gradient"),
        (lambda t: t.to_sparse(), r"\(x\) must be a plain dense tensor"),
    ],
)
def test_bad_tensors(change, message):
    x, weight = change(torch.ones(2, 8)), change(torch.ones(8))
    with pytest.raises(NormError, match=message):
        norm_mlir.compile(variant("rmsnorm", 8, "f32"), "cpu")["f"](x, weight)


def test_dynamic_sizes_are_checked():
    function = norm_mlir.compile(variant("rmsnorm", "?"), "cpu")["f"]
    with pytest.raises(NormError, match=r"\(weight\) must have shape 8 to match .*, but has 1"):
        function(X, W[:1])
    with pytest.raises(NormError, match=r"\(x\) must have rows of 1 to 16777216 elements, but has 0"):
        function(X[:, :0], W[:0])


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        (ADD, {"target": "gfx924"}, "unknown target 'gfx924'; did you mean 'gfx942'"),
        (ADD, {"target": "cpu", "simulate": True}, "only AMD targets, not cpu"),
        (ADD.replace("eps", "epz"), {}, r"<input>:\d+:8: error: .* unknown attribute 'epz'.*\n  %y = "),
        ("func.func @f() { return }", {}, "no norm ops"),
        (7, {}, "must be MLIR text, bytecode or a module, but is int"),
    ],
)
def test_bad_programs(code, options, message):
    with pytest.raises(NormError, match=message):
        norm_mlir.compile(code, **options)


def test_a_function_with_other_ops_offers_its_kernels():
    text = ADD.replace("return %y,", "%z = math.cos %y : !rows\n  return %z,")
    program = norm_mlir.compile(text, "cpu")
    assert list(program) == ["f_kernel"]
    assert len(program["f_kernel"](X, X, W)) == 2
    with pytest.raises(NormError, match=r"'math\.cos' is not a norm op(?s:.*)these can run: f_kernel"):
        program["f"]


@pytest.mark.skipif(bool(gpu_target()), reason="needs a machine with no GPU")
def test_a_gpu_target_without_its_gpu():
    with pytest.raises(NormError, match="cannot run sm_90 code: this machine has no NVIDIA GPU"):
        norm_mlir.compile(ADD, "sm_90")["f"](X, X, W)


def test_a_bad_thread_count(monkeypatch):
    monkeypatch.setenv("NORM_NUM_THREADS", "many")
    with pytest.raises(NormError, match="NORM_NUM_THREADS must be a positive whole number, but is 'many'"):
        norm_mlir.compile(ADD, "cpu")["f"](X, X, W)


@pytest.mark.parametrize("first", ["pass", "import torch; torch.ones(1 << 20).sin()"])
def test_threads_work_with_and_without_openmp_and_after_a_fork(first):
    script = f"""
import os, signal, numpy, norm_mlir
{first}
add = norm_mlir.compile({one_op("fused_add", ["?x1024xf32"] * 2, ["?x1024xf32"])!r}, "cpu")["f"]
x = numpy.arange(1 << 20, dtype="f").reshape(-1, 1024)
with norm_mlir.record_launches() as launches:
    assert (add(x, x) == 2 * x).all() and len(launches) == 3
if os.fork() == 0:
    signal.alarm(20)
    os._exit(int((add(x, x) != 2 * x).any()))
assert os.wait()[1] == 0
"""
    environment = {**os.environ, "NORM_NUM_THREADS": "3"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0
