"""Training under the backends "norm" and "norm_eager"."""

import contextlib
import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_harness import (
    GPU,
    error,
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
from zoo import ZOO

import norm_mlir
from norm_mlir.torch import LeftToPyTorchWarning

BF16 = torch.bfloat16
TEXT = {"vocab_size": 128, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
LANGUAGE_MODELS = {
    "llama": {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 1},
    "gpt2": {"n_embd": 64, "n_head": 4, "n_layer": 1, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}


def losses_of(model, forward, batches):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for tokens in batches:
        logits = forward(tokens).logits
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@on_each_device
@pytest.mark.parametrize(("name", "norm"), [("llama", "rmsnorm"), ("gpt2", "layernorm")])
def test_fifty_steps_follow_eager_pytorch(name, norm, device):
    config = AutoConfig.for_model(name, **TEXT, **LANGUAGE_MODELS[name])
    original = AutoModelForCausalLM.from_config(config).to(device).train()
    model = copy.deepcopy(original)
    batches = ((torch.randint(128, (50, 4, 1)) + 3 * torch.arange(16)) % 128).to(
        device
    )  # Counting in threes.
    expected = losses_of(original, original, batches)
    with kernels_run() as kernels:
        found = losses_of(model, torch.compile(model, backend="norm", fullgraph=True), batches)
    forward, backward = passes_in(kernels)
    assert forward == 50 * [norm, f"add_{norm}", f"add_{norm}"]
    assert backward == 50 * [f"{norm}_backward", f"{norm}_backward_add", f"{norm}_backward"]
    print(f"{name} on {device}: loss {found[0]:.3f} to {found[-1]:.3f}, at most", end=" ")
    print(f"{max(abs(a - b) for a, b in zip(found, expected)):.1e} from eager's")
    assert expected[-1] < expected[0] / 2
    assert found == pytest.approx(expected, abs=1e-4)


def parameter_gradients(model, forward, inputs):
    """As one vector."""
    output = forward(*inputs)
    dy = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    found = torch.autograd.grad(output, list(model.parameters()), dy, materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


@on_each_device
@pytest.mark.parametrize(
    "name",
    [
        name if name in ("gemma3", "nn_rmsnorm") else pytest.param(name, marks=pytest.mark.slow)
        for name in ZOO
        if name != "f_rms_norm"
    ],
)
def test_each_family_trains(name, device):
    entry = ZOO[name]
    model, inputs = entry.make().requires_grad_().to(device), [t.to(device) for t in entry.inputs()]
    with kernels_run() as kernels:
        found = parameter_gradients(model, torch.compile(model, backend="norm_eager", fullgraph=True), inputs)
    forward, backward = passes_in(kernels)
    assert len(forward) == len(backward) == entry.sites
    # Only one of two norms can take the add that they share.
    assert len(re.findall("add_", " ".join(forward))) == entry.residual_fed - (name == "gpt_neox")
    assert error(found, parameter_gradients(model, model, inputs)) < 1e-5


@on_each_device
@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_16_bit_gradients_are_as_close_to_f32s_as_eagers_are(name, autocast, device):
    wide, inputs = (
        ZOO[name].make(BF16).float().requires_grad_().to(device),
        [ZOO[name].inputs()[0].to(device)],
    )
    model, expected = (
        wide if autocast else copy.deepcopy(wide).to(BF16),
        parameter_gradients(wide, wide, inputs),
    )
    narrow = torch.autocast(device, BF16, enabled=autocast)(model.forward)
    with kernels_run() as kernels:
        found = parameter_gradients(model, torch.compile(narrow, backend="norm_eager"), inputs)
    assert len(passes_in(kernels)[1]) == ZOO[name].sites
    assert error(found, expected) < 1.2 * error(parameter_gradients(model, narrow, inputs), expected)


def block_inputs(*leading, device="cpu", dtype=torch.float32):
    shapes = ((*leading, 64), (*leading, 64), (64,))
    return [randn(*shape, device=device, dtype=dtype).requires_grad_() for shape in shapes]


def matching_passes(function, inputs, backend="norm_eager", **options):
    """The kernels that `function` trains with when compiled, after checking its results and gradients."""
    compiled = torch.compile(function, backend=backend, **options)
    with kernels_run() as kernels:
        found = gradients(compiled, inputs)
    assert_close(found, gradients(function, inputs), rtol=1e-5, atol=2e-5)
    assert_close(compiled(*inputs), function(*inputs), check_stride=True)
    return passes_in(kernels)


def add_then_norm(x, residual, weight, eps=1e-6):
    total = x + residual
    return spelt_out(total, weight, eps), total


ALONE, ADDED = (["rmsnorm"], ["rmsnorm_backward"]), (["add_rmsnorm"], ["rmsnorm_backward_add"])


@on_each_device
@with_each_backend
def test_new_lengths_compile_nothing(backend, device):
    def block(x, residual, weight):
        return add_then_norm(x, residual, weight, settings["eps"])

    settings = {"eps": 0.5}
    for leading, stance in (((2, 5), "default"), ((3, 11), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert (
                matching_passes(block, block_inputs(*leading, device=device), backend, dynamic=True) == ADDED
            )


def test_inductors_cache_serves_both_passes():
    for _ in range(2):
        torch._dynamo.reset()
        counters.clear()
        assert matching_passes(add_then_norm, block_inputs(13), "norm") == ADDED
    assert counters["inductor"]["fxgraph_cache_hit"] == 2


@with_each_backend_slowly
def test_a_checkpoint_runs_the_norm_again(backend):
    def block(x, residual, weight):
        return checkpoint(
            lambda *given: add_then_norm(*given)[0].sin(), x, residual, weight, use_reentrant=False
        )

    found = matching_passes(block, block_inputs(3), backend, fullgraph=True)
    assert found == (["add_rmsnorm"] * 2, ["rmsnorm_backward"])


def test_frozen_norms_fuse_as_in_inference():
    def tuned(x, frozen, weight):
        return F.layer_norm(F.silu(spelt_out(x, frozen)), (64,), weight)

    inputs = [randn(3, 64), randn(64), randn(64).requires_grad_()]
    assert matching_passes(tuned, inputs) == (["rmsnorm", "layernorm"], ["layernorm_backward"])


def test_a_transposed_input_needs_no_copy():
    def heads(x, weight):
        return spelt_out(x.transpose(1, 2), weight).transpose(1, 2).view(2, 5, 256)

    x, _, weight = block_inputs(2, 5, 4)
    assert matching_passes(heads, [x, weight]) == ALONE
    with norm_mlir.record_launches() as launches:
        y = torch.compile(heads, backend="norm_eager")(x, weight)
    assert {x.data_ptr(), y.data_ptr()} <= set(launches[0].arguments)


def in_place_steps(x, residual, weight):
    total = (x * 2).add_(residual)
    return (total * total.square().mean(-1, keepdim=True).add_(1e-6).rsqrt_()).mul_(weight), total


def written_between_add_and_norm(x, residual, weight):
    total = x + residual
    total[0].zero_()
    return spelt_out(total, weight)


def weight_from_the_sum(x, residual, weight):
    total = x + residual
    return spelt_out(total, total[0] * weight)


def added_without_gradients(x, residual, weight):
    with torch.no_grad():
        total = x + residual
    return spelt_out(total, weight) + x * residual


def hooked_sum(x, residual, weight):
    total = x + residual
    y = spelt_out(total, weight)  # Any op between the add and the norm would keep them apart by itself.
    total.register_hook(lambda gradient: 2 * gradient)
    return y


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def custom_gradient(x, residual, weight):
    return spelt_out(Reversed.apply(x + residual), weight)


def channels_first(x, residual, weight):
    return spelt_out((x * residual).mT.contiguous().mT, weight)


def two_axes_and_a_bias(x, residual, weight):
    return F.rms_norm((x * residual).view(3, 4, 16), (4, 16), eps=1e-6) + weight.view(4, 16)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (in_place_steps, ADDED),
        (written_between_add_and_norm, ALONE),
        (weight_from_the_sum, ALONE),
        (added_without_gradients, ALONE),
        (hooked_sum, ALONE),
        (custom_gradient, ALONE),
        (channels_first, ALONE),
        (two_axes_and_a_bias, ALONE),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_what_surrounds_a_norm_keeps_its_meaning(function, expected):
    assert matching_passes(function, block_inputs(3)) == expected


@with_each_backend_slowly
def test_a_stream_that_is_updated_in_place(backend):
    def blocks(x, residual, weight):
        stream = x + residual
        for _ in range(2):
            stream += spelt_out(stream, weight)  # Autograd saves the f32 copy, so this is allowed.
        return stream

    inputs = block_inputs(3, dtype=BF16)
    with kernels_run() as kernels:
        found = gradients(torch.compile(blocks, backend=backend), inputs)
    assert len(passes_in(kernels)[1]) == 2
    assert max(map(error, found, gradients(blocks, inputs))) < 2e-2


def detached_statistic(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).detach() + 1e-6) * weight


def statistic_without_gradients(x, weight):
    with torch.no_grad():
        rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * rstd * weight


def written_while_it_runs(x, weight):
    x = x.sin()
    rstd = torch.rsqrt(x.clone().pow(2).mean(-1, keepdim=True) + 1e-6)
    x.view(-1).mul_(2)
    return x * rstd * weight


def hooked_copy(x, weight):
    y = spelt_out(rows := x.clone(), weight)
    rows.register_hook(lambda gradient: 2 * gradient)
    return y


def hooked_offset_weight(x, weight):
    y = spelt_out(x, factor := 1 + weight)
    factor.register_hook(lambda gradient: 2 * gradient)
    return y


def other_axis(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6) * weight


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (detached_statistic, "not all its steps can be followed"),
        (statistic_without_gradients, "not all its steps can be followed"),
        (written_while_it_runs, "may be written while it runs"),
        (other_axis, "norm not raised: .* axis"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_what_only_looks_like_a_norm_is_left(function, message):
    inputs = block_inputs(3)[1:]
    with norm_mlir.record_launches() as launches, pytest.warns(LeftToPyTorchWarning, match=message):
        found = gradients(torch.compile(function, backend="norm_eager"), inputs)
    assert not launches
    assert_close(found, gradients(function, inputs))


@pytest.mark.parametrize("function", [hooked_copy, hooked_offset_weight])
def test_a_hook_on_a_step_of_a_norm_runs(function):
    """PyTorch 2.11 ends the graph at the hook, so the hooked value is a result and the norm can be raised."""
    inputs, traced = block_inputs(3)[1:], torch.__version__ >= "2.12"
    warns = pytest.warns(LeftToPyTorchWarning, match="a hook .* one of its steps")
    with norm_mlir.record_launches() as launches, warns if traced else contextlib.nullcontext():
        found = gradients(torch.compile(function, backend="norm_eager"), inputs)
    assert bool(launches) != traced
    assert_close(found, gradients(function, inputs))


def test_a_norm_under_no_grad_in_a_graph_that_trains_is_left():
    def distilled(x, weight):
        with torch.no_grad():
            target = spelt_out(x, weight).sin()
        return x * weight - target

    with pytest.warns(LeftToPyTorchWarning, match="follows from a trainable tensor"):
        torch.compile(distilled, backend="norm_eager")(*block_inputs(3)[1:])


class TestCUDAGraphs:
    pytestmark = GPU

    def test_replays_follow_their_inputs(self):
        compiled, launched = torch.compile(add_then_norm, backend="norm", mode="reduce-overhead"), []
        for _ in range(4):
            inputs = block_inputs(33, device="cuda")
            with kernels_run() as kernels:
                found = [each.clone() for each in gradients(compiled, inputs)]
            assert_close(found, list(gradients(add_then_norm, inputs)), rtol=1e-5, atol=2e-5)
            launched.append(passes_in(kernels))
        assert (launched[0], launched[-1]) == (ADDED, ([], []))  # A replay makes no call on the host.
