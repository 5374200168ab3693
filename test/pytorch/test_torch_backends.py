"""`torch.compile` with the backends "norm" and "norm_eager"."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close
from torch_harness import (
    GPU,
    count_norms,
    error,
    kernels_run,
    on_each_device,
    randn,
    spelt_out,
    with_each_backend,
    with_each_backend_slowly,
)
from transformers import AutoConfig, AutoModelForCausalLM
from zoo import ZOO

import norm_mlir
from norm_mlir.runtime.kernel import load_kernel
from norm_mlir.torch import InductorPass, LeftToPyTorchWarning
from norm_mlir.torch._compile.inductor import _source_digest

BF16 = torch.bfloat16


def add_then_norm(x, residual, weight, eps=1e-6):
    total = x + residual
    return spelt_out(total, weight, eps), total


def block_inputs(*leading, device="cpu"):
    return randn(*leading, 64, device=device), randn(*leading, 64, device=device), randn(64, device=device)


def matching_kernels(function, inputs, backend, **options):
    """The kernels that `function` runs when compiled, after checking its results and their strides."""
    with kernels_run() as kernels:
        found = torch.compile(function, backend=backend, **options)(*inputs)
    assert_close(found, function(*inputs), check_stride=True)
    return kernels


@on_each_device
@with_each_backend
def test_new_lengths_compile_nothing(backend, device):
    compiled = torch.compile(add_then_norm, backend=backend, dynamic=True)
    compiled(*block_inputs(2, 5, device=device), 1e-6)
    kernels_compiled = load_kernel.cache_info().misses
    # PyTorch makes another graph for a size of 1.
    for leading, stance in (((3, 11), "fail_on_recompile"), ((1, 1), "default")):
        inputs = block_inputs(*leading, device=device)
        with kernels_run() as kernels, torch.compiler.set_stance(stance):
            assert_close(compiled(*inputs, 1e-6), add_then_norm(*inputs))
        assert kernels == ["add_rmsnorm"]
    assert load_kernel.cache_info().misses == kernels_compiled


@with_each_backend
def test_epsilon_is_guarded_and_other_floats_are_not(backend):
    def scaled(x, weight, eps, gain):
        return spelt_out(x, weight, eps) * gain

    compiled, x, weight = torch.compile(scaled, backend=backend, dynamic=True), randn(3, 64), randn(64)
    for eps, gain, stance in ((0.5, 2.0, "default"), (0.5, 3.0, "fail_on_recompile"), (4.0, 3.0, "default")):
        with kernels_run() as kernels, torch.compiler.set_stance(stance):
            assert_close(compiled(x, weight, eps, gain), scaled(x, weight, eps, gain))
        assert kernels == ["rmsnorm"]


@with_each_backend
def test_graph_break(backend):
    def broken(x, residual, weight):
        y, total = add_then_norm(x, residual, weight)
        torch._dynamo.graph_break()
        return F.layer_norm(y + total, (64,), weight)

    assert matching_kernels(broken, block_inputs(3), backend) == ["add_rmsnorm", "add_layernorm"]


@with_each_backend_slowly
def test_mutated_input_and_control_flow(backend):
    def step(x, residual, weight):
        residual += x
        y = spelt_out(residual, weight)
        x.zero_()
        return torch.cond(y.abs().sum() > 0, lambda y: F.layer_norm(y, (64,)), torch.cos, (y,))

    inputs = block_inputs(3)
    copies = [tensor.clone() for tensor in inputs]
    with kernels_run() as kernels:
        found = torch.compile(step, backend=backend, fullgraph=True)(*inputs)
    assert_close((found, *inputs), (step(*copies), *copies))
    assert kernels == ["add_rmsnorm", "layernorm"]


@with_each_backend_slowly
@pytest.mark.parametrize(
    ("weight_from", "expected"),
    [("sum", ["add", "rmsnorm"]), ("weight", ["add_rmsnorm"])],
    ids=["sum", "weight"],
)
def test_a_weight_made_after_the_add_by_an_op_that_the_matcher_cannot_see(backend, weight_from, expected):
    def late(x, residual, weight):
        total = x + residual
        early_user = total.cos()
        return spelt_out(total, (total[0] if weight_from == "sum" else weight).sin()), early_user

    assert matching_kernels(late, block_inputs(3), backend) == expected


@on_each_device
@with_each_backend
def test_a_transposed_input_keeps_its_strides_with_no_copy(backend, device):
    def heads(x, weight):
        return spelt_out(x.transpose(1, 2), weight).transpose(1, 2).view(2, 5, 256)

    inputs = randn(2, 5, 4, 64, device=device), randn(64, device=device)
    with norm_mlir.record_launches() as launches:
        y = torch.compile(heads, backend=backend)(*inputs)
    assert_close(y, heads(*inputs))
    assert {inputs[0].data_ptr(), y.data_ptr()} <= set(launches[0].arguments)


@with_each_backend_slowly
def test_channels_first(backend):
    def channels(x, weight):
        return spelt_out(x.permute(0, 2, 3, 1), weight).permute(0, 3, 1, 2)

    assert matching_kernels(channels, (randn(2, 64, 3, 5), randn(64)), backend) == ["rmsnorm"]


@with_each_backend_slowly
def test_operands_are_reshaped_widened_and_filled(backend):
    def odd(x, weight, bias):
        return F.layer_norm(x, (4, 16), None, bias), spelt_out(x, weight) + bias[0]

    inputs = randn(3, 4, 16), randn(16, dtype=BF16), randn(4, 16)
    assert matching_kernels(odd, inputs, backend, dynamic=True) == ["layernorm_and_rmsnorm"]


@with_each_backend
def test_quantisation_in_plain_pytorch(backend):
    def quantized(x, residual, weight):
        y, total = add_then_norm(x, residual, weight)
        scale = y.abs().amax(-1, keepdim=True) / 127
        return (y / scale).round().clamp(-127, 127).to(torch.int8), scale, total

    assert matching_kernels(quantized, block_inputs(3), backend) == ["add_rmsnorm_quant"]


@on_each_device
@with_each_backend_slowly
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_autocast(name, backend, device):
    model, tokens = ZOO[name].make().to(device), ZOO[name].inputs()[0].to(device)
    with torch.autocast(device, BF16), kernels_run() as kernels:
        found, expected = torch.compile(model, backend=backend)(tokens), model(tokens)
    assert count_norms(kernels) == ZOO[name].sites
    assert found.dtype == expected.dtype
    assert error(found, expected) < 5e-3


@on_each_device
@with_each_backend_slowly
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.usefixtures("norms_alone")
def test_generate(cache, backend, device):
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = AutoConfig.for_model("llama", **sizes, num_hidden_layers=1, initializer_range=0.3)
    model, prompt = AutoModelForCausalLM.from_config(config).to(device).eval(), torch.arange(3, 8)[None]
    options = {
        "min_new_tokens": 6,
        "max_new_tokens": 6,
        "cache_implementation": cache,
        "disable_compile": True,
    }
    expected = model.generate(prompt.to(device), **options)
    model.forward = torch.compile(model.forward, backend=backend)
    with kernels_run() as kernels:
        assert torch.equal(model.generate(prompt.to(device), **options), expected)
    assert kernels == 6 * ["rmsnorm", "add_rmsnorm", "add_rmsnorm"]


def narrow_statistics(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def test_a_near_miss_is_left_with_its_place_and_reason():
    x = randn(3, 64, dtype=BF16)
    with pytest.warns(
        LeftToPyTorchWarning,
        match=r"test_torch_backends.py:\d+: .* rounds its statistics .* norm.f32_statistics",
    ):
        assert torch.equal(torch.compile(narrow_statistics, backend="norm_eager")(x), narrow_statistics(x))


def test_another_device_is_left():
    with pytest.warns(LeftToPyTorchWarning, match="not on meta"):
        assert torch.compile(narrow_statistics, backend="norm_eager")(randn(3, 64, device="meta")).is_meta


@with_each_backend
def test_f32_statistics(backend):
    x = randn(3, 64, dtype=BF16)
    with kernels_run() as kernels:
        y = torch.compile(narrow_statistics, backend=backend, options={"norm.f32_statistics": True})(x)
    assert kernels == ["rmsnorm"]
    assert_close(y, narrow_statistics(x.float()).to(BF16))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "norm", "mode": "reduce-overhed"}, "did you mean 'reduce-overhead'"),
        ({"backend": "norm", "options": {"norm.f32_statistic": True}}, "did you mean 'norm.f32_statistics'"),
        ({"backend": "norm_eager", "mode": "max-autotune"}, "mode is 'max-autotune'"),
    ],
)
def test_bad_options(arguments, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=f"NormError: .*{message}"):
        torch.compile(add_then_norm, **arguments)(*block_inputs(3))


def test_the_exported_pass_leaves_one_undispatched_call():
    compiled = torch.compile(add_then_norm, options={"post_grad_custom_pre_pass": InductorPass()})
    inputs = block_inputs(3)
    with kernels_run() as kernels:
        found, (code,) = run_and_get_code(compiled, *inputs)
    assert kernels == ["add_rmsnorm"]
    assert_close(found, add_then_norm(*inputs))
    assert code.count("kernel.default.undispatched(") == 1
    assert "cpp_fused" not in code


def test_inductors_cache_serves_ours_and_keeps_plain_inductor_apart():
    inputs = block_inputs(13)
    matching_kernels(add_then_norm, inputs, "norm")
    torch._dynamo.reset()
    counters.clear()
    assert matching_kernels(add_then_norm, inputs, "norm") == ["add_rmsnorm"]
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert InductorPass().uuid() != InductorPass(f32_statistics=True).uuid()
    assert matching_kernels(add_then_norm, inputs, "inductor") == []


def test_the_cache_key_covers_all_that_the_matcher_reads(monkeypatch):
    read, read_bytes = set(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.add(path.name) or read_bytes(path))
    _source_digest.__wrapped__()
    assert {"regions.py", "clusters.py", "types.py", "splice.py"} <= read


@pytest.mark.parametrize("given_as", ["option", "config"])
def test_a_users_hook_runs_first(given_as):
    seen = []

    class Hook(CustomGraphPass):
        def __call__(self, graph):
            seen.extend(node.target for node in graph.nodes)

        def uuid(self):
            return None

    settings = {"option": {}, "config": {}, given_as: {"post_grad_custom_pre_pass": Hook()}}
    with torch._inductor.config.patch(settings["config"]):
        assert matching_kernels(add_then_norm, block_inputs(3), "norm", options=settings["option"])
    assert torch.ops.aten.rsqrt.default in seen


RUN_WITHOUT_IMPORT = """
import sys, torch
with torch.no_grad():
    compiled = torch.compile(torch.nn.RMSNorm(64), backend="norm_eager")
    with sys.modules["norm_mlir"].record_launches() as launches:
        compiled(torch.ones(3, 64))
print(len(launches))
"""
HIDE_ENTRY_POINTS = """
import importlib.metadata as metadata
metadata.entry_points = lambda **_: metadata.EntryPoints()
import norm_mlir.torch
"""


@pytest.mark.parametrize("prelude", ["", HIDE_ENTRY_POINTS], ids=["entry point", "import"])
def test_registration(prelude):
    if not prelude and "norm" not in metadata.entry_points(group="torch_dynamo_backends").names:
        pytest.skip("the package is not installed")
    command = [sys.executable, "-c", prelude + RUN_WITHOUT_IMPORT]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout == "1\n"


class TestCUDAGraphs:
    pytestmark = GPU

    @pytest.mark.usefixtures("norms_alone")
    def test_replays_follow_their_inputs(self):
        model = ZOO["llama"].make().cuda()
        compiled = torch.compile(model, backend="norm", mode="reduce-overhead")
        counters.clear()
        launched = []
        for _ in range(4):
            tokens = torch.randint(3, 128, (2, 7), device="cuda")
            with kernels_run() as kernels, torch.no_grad():
                assert error(compiled(tokens), model(tokens)) < 1e-5
            launched.append(len(kernels))
        assert launched[0] == ZOO["llama"].sites
        assert launched[-1] == 0  # A replay makes no call on the host.
        assert not counters["inductor"]["cudagraph_skips"]
