"""What the backends leave to PyTorch, what they say about it, and what compiling must not touch."""

import random
import re
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_harness import (
    gradients,
    kernels_run,
    on_each_device,
    passes_in,
    randn,
    spelt_out,
    with_each_backend,
    with_each_backend_slowly,
)
from transformers import AutoConfig, AutoModelForCausalLM

import norm_mlir
from norm_mlir.runtime import machine as devices
from norm_mlir.runtime import shapes as signature
from norm_mlir.tools import norm_import
from norm_mlir.torch import InductorPass, LeftToPyTorchWarning, rms_norm
from norm_mlir.torch._compile import buildable, report

with_and_without_gradients = pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
with_each_way_in = pytest.mark.parametrize("way", ["norm_eager", "norm", "pass"])


@pytest.fixture
def uncached():
    """A hit in Inductor's cache does not repeat a warning."""
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def compiled_by(way, function, explain=False):
    if way == "pass":
        return torch.compile(function, options={"post_grad_custom_pre_pass": InductorPass(explain=explain)})
    return torch.compile(function, backend=way, options={"norm.explain": explain})


def warnings_of(function, *inputs):
    """The results, the kernels that ran, and our warnings."""
    with warnings.catch_warnings(record=True) as caught, norm_mlir.record_launches() as launches:
        warnings.simplefilter("always")
        results = function(*inputs)
    messages = [str(each.message) for each in caught if each.category is LeftToPyTorchWarning]
    return results, [launch.kernel.removesuffix("_kernel") for launch in launches], messages


PAST_A_LIMIT = {
    "a long row": (lambda x: F.rms_norm(x, (65, 512, 512)), (1, 65, 512, 512), "16777216"),
    "many axes": (lambda x: F.rms_norm(x, (8,)), (*[1] * 23, 2, 8), "24"),
    "a large epsilon": (lambda x: spelt_out(x, x[0], 1e39), (4, 32), "(epsilon|statistic)"),
}


@with_each_backend_slowly
@with_and_without_gradients
@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_norm_past_a_limit_is_left(case, trains, backend, uncached):
    function, shape, reason = PAST_A_LIMIT[case]
    x = randn(*shape).requires_grad_(trains)
    found, kernels, (message,) = warnings_of(torch.compile(function, backend=backend), x)
    assert_close(found, function(x), rtol=1e-2, atol=1e-2)  # Inductor sums so long a row less exactly.
    assert not kernels and re.search(rf"\.py:\d+: norm not raised: .*{reason}", message)


@pytest.mark.slow
def test_a_decomposed_layernorm_past_the_longest_row_runs_as_one_group(uncached):
    x, norm = randn(1, 65, 512, 512), lambda x: F.layer_norm(x, (65, 512, 512))
    found, kernels, messages = warnings_of(torch.compile(norm, backend="norm"), x)
    assert_close(found.double(), norm(x.double()), rtol=1e-5, atol=1e-5)
    assert "groupnorm_kernel_apply" in kernels and not messages


@with_each_backend_slowly
@pytest.mark.parametrize("constant", [1e39, -1e39, 1e-50, float("inf")])
def test_a_constant_outside_f32_beside_a_norm(constant, backend):
    def scaled(x):
        return F.rms_norm(x, (32,)) * constant

    x = randn(4, 32)
    assert_close(warnings_of(torch.compile(scaled, backend=backend), x)[0], scaled(x))


@with_each_backend_slowly
@with_and_without_gradients
def test_a_dynamic_row_that_grows_past_the_limit_is_compiled_again(monkeypatch, trains, backend):
    def norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    monkeypatch.setattr(signature, "MAX_ROW_LENGTH", 100)
    compiled = torch.compile(norm, backend=backend, dynamic=True)
    for length, expected in ((64, ["rmsnorm"]), (128, []), (96, ["rmsnorm"])):
        x = randn(3, length).requires_grad_(trains)
        with torch._inductor.config.patch(fx_graph_cache=False):
            found, kernels, _ = warnings_of(compiled, x)
        assert_close(found, norm(x))
        assert kernels == expected


@with_and_without_gradients
def test_a_number_of_rows_that_depends_on_the_data(trains):
    def routed(x, weight):
        return spelt_out(x[x[:, 0] > 0], weight)

    inputs = randn(9, 32), randn(32).requires_grad_(trains)
    with kernels_run() as kernels, torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(torch.compile(routed, backend="norm_eager", fullgraph=True)(*inputs), routed(*inputs))
    assert kernels == ["rmsnorm"]


def test_a_fault_of_ours_is_not_taken_for_a_limit(monkeypatch):
    monkeypatch.setattr(signature.KernelShapes, "check", lambda *_: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):
        torch.compile(spelt_out, backend="norm_eager")(randn(4, 32), randn(32))


@on_each_device
@with_each_way_in
@pytest.mark.parametrize("chip", ["gfx906", pytest.param("sm_70", marks=pytest.mark.slow)])
def test_an_unsupported_gpu_warns_once(monkeypatch, chip, way, device, uncached):
    monkeypatch.setattr(devices, "_open", lambda vendor: SimpleNamespace(chip=lambda device: chip))
    if device == "cpu":  # The CPU stands in for that GPU.
        monkeypatch.setattr(buildable, "_GPU", "cpu")
    report._warn_once.cache_clear()

    def model(x, weight):
        y = spelt_out(spelt_out(x, weight), weight)
        torch._dynamo.graph_break()
        return y * torch.rsqrt(y.pow(2).mean(0, keepdim=True) + 1e-6)

    def infer_and_train(function):
        return function(x, weight), function(x, weight.clone().requires_grad_())

    x, weight = randn(4, 32, device=device), randn(32, device=device)
    found, kernels, (message,) = warnings_of(infer_and_train, compiled_by(way, model))
    assert_close(found, infer_and_train(model))
    assert not kernels and f"{chip}, an unsupported chip" in message


@with_each_backend
def test_the_first_call_may_be_inside_a_checkpoint(backend):
    model = torch.nn.Sequential(torch.nn.RMSNorm(64), torch.nn.Linear(64, 64))
    compiled, inputs = (
        torch.compile(model, backend=backend),
        [randn(4, 64).requires_grad_(), *model.parameters()],
    )
    with kernels_run() as kernels:
        found = gradients(lambda x, *_: checkpoint(compiled, x, use_reentrant=False), inputs)
    assert_close(found, gradients(lambda x, *_: model(x), inputs))
    assert passes_in(kernels) == (["rmsnorm"] * 2, ["rmsnorm_backward"])


def state_of_pytorch(device):
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
        device == "cuda" and torch.cuda.get_rng_state().tolist(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(device),
    )


@on_each_device
@with_each_backend_slowly
def test_compiling_is_seen_by_no_hook_and_draws_no_random_number(backend, device):
    model, seen = torch.nn.LayerNorm(72, device=device), []
    model.register_forward_hook(lambda *_: seen.append("module"))
    model.weight.register_hook(lambda _: seen.append("weight"))
    x = randn(4, 72, device=device).requires_grad_()
    compiled, calls = torch.compile(model, backend=backend), []
    before = state_of_pytorch(device)
    for _ in range(2):
        hooks = (lambda t: seen.append(type(t)) or t), (lambda t: seen.append("unpack") or t)
        with kernels_run() as kernels, torch.autograd.graph.saved_tensors_hooks(*hooks):
            compiled(x).sum().backward()
        calls.append(seen.copy())
        seen.clear()
    assert calls[0] == calls[1] and {"module", "weight", "unpack"} <= {*calls[0]}
    assert passes_in(kernels) == (["layernorm"], ["layernorm_backward"])
    rms_norm(x.detach(), eps=0.125)
    assert state_of_pytorch(device) == before
    assert (x._version, model.weight._version) == (0, 1)  # Its initialisation has written the weight once.


@on_each_device
@with_each_backend_slowly
@pytest.mark.parametrize("norm", [torch.nn.RMSNorm, torch.nn.LayerNorm])
@pytest.mark.parametrize("axes", [(1, 2), (1, 3)], ids=["heads", "channels"])
def test_a_transposed_qk_norm_trains(axes, norm, backend, device):
    def heads(x, *_):
        return module(x.transpose(*axes))

    module = norm(32, device=device)
    inputs = [randn(2, 32, 4, 32, device=device).requires_grad_(), *module.parameters()]
    compiled = torch.compile(heads, backend=backend)
    with kernels_run() as kernels:
        assert_close(gradients(compiled, inputs), gradients(heads, inputs), rtol=1e-4, atol=1e-4)
    assert [*map(len, passes_in(kernels))] == [1, 1]
    assert_close(compiled(*inputs), heads(*inputs), check_stride=True)


@on_each_device
@with_each_backend_slowly
def test_native_layer_norm_trains_with_its_statistics(backend, device, uncached):
    def norm(x, weight):
        y, mean, rstd = torch.native_layer_norm(x + x.sin(), (32,), weight, None, 1e-5)
        return y * rstd + mean, rstd

    inputs = randn(4, 32, device=device).requires_grad_(), randn(32, device=device).requires_grad_()
    compiled = torch.compile(norm, backend=backend)
    with kernels_run() as kernels:
        assert_close(gradients(compiled, inputs), gradients(norm, inputs), rtol=1e-4, atol=1e-4)
    assert passes_in(kernels) == (["add_layernorm"], ["layernorm_backward"])
    assert_close(compiled(*inputs), norm(*inputs))


def test_a_loss_with_a_root_is_not_taken_for_a_norm():
    with kernels_run():
        torch.compile(lambda x: x.square().sum().sqrt(), backend="norm_eager")(randn(4, 32).requires_grad_())


@pytest.mark.parametrize(
    "way", ["norm_eager", *(pytest.param(w, marks=pytest.mark.slow) for w in ("norm", "pass"))]
)
@torch.no_grad()
def test_the_fast_path_of_an_encoder_layer_is_named(way, uncached):
    layer, x = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), randn(2, 5, 32)
    _, kernels, (message,) = warnings_of(compiled_by(way, layer), x)
    assert (
        not kernels and "fast path" in message and "torch.backends.mha.set_fastpath_enabled(False)" in message
    )
    torch._dynamo.reset()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        assert warnings_of(compiled_by(way, layer), x)[1:] == (["add_layernorm"] * 2, [])
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@with_each_backend_slowly
@pytest.mark.skipif(torch.__version__ < "2.12", reason="this PyTorch traces the checkpoint")
def test_a_checkpoint_that_dynamo_skips_is_named(backend):
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = AutoConfig.for_model("llama", **sizes, num_hidden_layers=1, use_cache=False)
    model, tokens = AutoModelForCausalLM.from_config(config).train(), torch.randint(128, (2, 5))
    model.gradient_checkpointing_enable()
    option = "skip_fwd_side_effects_in_bwd_under_checkpoint"
    _, kernels, messages = warnings_of(torch.compile(model, backend=backend), tokens)
    assert len(kernels) == 1 and messages and all(option in message for message in messages)
    torch._dynamo.reset()
    with torch._dynamo.config.patch({option: True}):
        _, kernels, messages = warnings_of(torch.compile(model, backend=backend), tokens)
    assert (len(kernels), messages) == (3, [])


def test_a_graph_break_inside_a_checkpoint_is_named():
    def noisy(x):
        print(end="")
        return F.rms_norm(x, (32,))

    def model(x):
        return checkpoint(noisy, x + 1, use_reentrant=False).sin()

    compiled = torch.compile(model, backend="norm_eager")
    _, kernels, (message,) = warnings_of(compiled, randn(4, 32).requires_grad_())
    assert (
        not kernels and f"py:{noisy.__code__.co_firstlineno + 1}: any norms inside this checkpoint" in message
    )


def test_a_saved_program_with_an_op_of_another_library(tmp_path):
    @torch.library.custom_op("elsewhere::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    class Model(torch.nn.Module):
        def forward(self, x):
            return twice(x)

    twice.register_fake(torch.empty_like)
    torch.export.save(torch.export.export(Model(), (randn(4),)), file := tmp_path / "model.pt2")
    done = subprocess.run([sys.executable, "-m", norm_import.__name__, file], capture_output=True, text=True)
    assert done.returncode == 1 and "uses torch.ops.elsewhere.twice.default" in done.stderr
    assert "damaged" not in done.stderr


def block(x, residual, weight):
    y = F.rms_norm(x + residual, (32,), weight, 1e-6)
    scale = y.abs().amax(-1, keepdim=True) / 127
    codes = (y / scale).round().clamp(-127, 127).to(torch.int8)
    return y, codes, scale, x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6)


def line(offset):
    return rf"test_torch_fallback.py:{block.__code__.co_firstlineno + offset}: "


@with_each_way_in
@pytest.mark.parametrize("by", ["option", "variable"])
def test_explaining_inference_even_after_it_was_cached(monkeypatch, capsys, by, way):
    inputs = randn(4, 32), randn(4, 32), randn(32)
    warnings_of(compiled_by(way, block), *inputs)
    assert "norm-mlir" not in capsys.readouterr().err
    monkeypatch.setenv("NORM_EXPLAIN", str(int(by == "variable")))
    for _ in range(2):
        torch._dynamo.reset()
        assert warnings_of(compiled_by(way, block, by == "option"), *inputs)[1] == ["add_rmsnorm_quant"]
        text = capsys.readouterr().err
        assert "inference: 1 kernel, 1 left" in text
        assert re.search(rf"kernel .*{line(1)}add_rmsnorm_quant: add, .*rsqrt, .*amax, .*round", text)
        assert re.search(rf"left .*{line(4)}norm not raised: .*axis", text)


@with_each_way_in
def test_explaining_training(capsys, way):
    inputs = [each.requires_grad_() for each in (randn(4, 32), randn(4, 32), randn(32))]
    for _ in range(2):
        torch._dynamo.reset()
        messages = warnings_of(lambda: gradients(compiled_by(way, block, True), inputs))[2]
        text = capsys.readouterr().err
        assert len(messages) == text.count("\n  left ") == 3 - (way != "pass")
        assert re.search(r"left .*quantisation not raised: .* graph that trains", text)
        if way == "pass":
            assert re.search(rf"left .*{line(1)}.*only the backends train", text)
        else:
            assert re.search(rf"kernel .*{line(1)}add_rmsnorm and its backward kernel: add, ", text)
            assert re.search(rf"left .*{line(4)}norm not raised: .*axis", text)


def test_a_bad_value_of_the_variable(monkeypatch):
    monkeypatch.setenv("NORM_EXPLAIN", "please")
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="NORM_EXPLAIN must be 1 or 0"):
        torch.compile(spelt_out, backend="norm_eager")(randn(4, 32), randn(32))
