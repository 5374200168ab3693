"""`patch` takes a module by what it computes, and the model then works as before."""

import copy
import functools
import inspect
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch_harness import error, gradients, kernels_run, on_each_device, passes_in, randn, spelt_out
from zoo import ZOO, tokens

import norm_mlir.torch
from norm_mlir import NormError, record_launches
from norm_mlir.torch import LeftToPyTorchWarning, patch, unpatch
from norm_mlir.torch._patch import recipes

WIDTH = 32


class Block(nn.Module):
    """A module whose name says nothing, and which computes `formula(self, ...)`."""

    def __init__(self, formula):
        super().__init__()
        self.gain, self.shift = nn.Parameter(1 + randn(WIDTH) / 4), nn.Parameter(randn(WIDTH))
        self.formula, self.tiny = formula, 1e-3

    def forward(self, x, other=None):
        return self.formula(self, x) if other is None else self.formula(self, x, other)


def unit(x, eps=1e-3):
    wide = x.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)


def llama(m, x):
    return spelt_out(x, m.gain, m.tiny)


def gemma(m, x):
    return (unit(x) * (1 + m.gain.float())).type_as(x)


def offset_in_16_bits(m, x):
    return F.layer_norm(x, (WIDTH,), m.gain + 1, m.shift)


def rounded_before_the_bias(m, x):
    return F.layer_norm(x.float(), (WIDTH,)).to(x.dtype) * m.gain + m.shift


def in_place_steps(m, x):
    wide = x.float()
    return (wide * wide.square().mean(-1, keepdim=True).add_(1e-3).rsqrt_()).to(x.dtype) * m.gain


def in_groups(m, x):
    return unit(x.view(*x.shape[:-1], 2, -1)).view(x.shape).to(x.dtype) * m.gain


def gated(m, x, gate):
    return (llama(m, x) * F.silu(gate.float())).to(x.dtype)


def with_residual(m, x, residual):
    total = x + residual
    return llama(m, total), total


def outputs_and_gradients(module, inputs):
    tensors = [*inputs, *module.parameters()]
    results = module(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((each * torch.linspace(-1, 2, WIDTH).to(each)).sum() for each in results)
    return results, [
        each for each in torch.autograd.grad(loss, tensors, allow_unused=True) if each is not None
    ]


@on_each_device
@pytest.mark.parametrize(
    ("formula", "kernel"),
    [
        (llama, "rmsnorm"),
        (gemma, "rmsnorm"),
        (offset_in_16_bits, "layernorm"),
        (rounded_before_the_bias, "layernorm"),
        (in_place_steps, "rmsnorm"),
        (in_groups, "rmsnorm"),
        (gated, "rmsnorm"),
        (with_residual, "add_rmsnorm"),
    ],
)
def test_a_module_is_taken_by_what_it_computes(device, formula, kernel):
    stock = Block(formula)
    ours = copy.deepcopy(stock)
    assert list(patch(ours).patched) == [""]
    # What the module computes changes with its type, which it gets only after the patch.
    stock, ours = (each.to(device, torch.bfloat16) for each in (stock, ours))
    count = len(inspect.signature(formula).parameters) - 1
    inputs = [randn(5, 7, WIDTH, dtype=torch.bfloat16, device=device).requires_grad_() for _ in range(count)]
    with kernels_run() as kernels:
        found, found_gradients = outputs_and_gradients(ours, inputs)
    expected, expected_gradients = outputs_and_gradients(stock, inputs)
    assert passes_in(kernels)[0] == [kernel] and len(passes_in(kernels)[1]) == 1
    # Rounding at another step would change about a quarter of the elements.
    assert all((a != b).float().mean() < 0.01 for a, b in zip(found, expected, strict=True))
    assert all(error(a, b) < 0.03 for a, b in zip(found_gradients, expected_gradients, strict=True))


@pytest.mark.parametrize(
    "name", [name if name == "gemma3" else pytest.param(name, marks=pytest.mark.slow) for name in ZOO]
)
def test_every_norm_of_a_model_runs_in_a_kernel(name):
    make, inputs, sites, _ = ZOO[name]
    model, args = make(torch.bfloat16), inputs(torch.bfloat16)
    expected, report = model(*args), patch(model)
    with kernels_run() as kernels:
        found = model(*args)
    assert (len(report.patched), report.left, len(kernels)) == (sites, {}, sites)
    assert error(found, expected) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "olmo",
        "olmo3",
        "gemma2",
        "granite",
        "helium",
        "phi3",
        "stablelm",
        "starcoder2",
        "glm4",
        "smollm3",
        "exaone4",
        "nanochat",
    ],
)
def test_families_outside_the_zoo(family):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = tf.AutoConfig.for_model(family, vocab_size=128, pad_token_id=0, **sizes, **heads)
    model = tf.AutoModel.from_config(config).bfloat16().eval().requires_grad_(False)
    norms = {name: module for name, module in model.named_modules() if "Norm" in type(module).__name__}
    calls = []
    for module in norms.values():
        module.register_forward_hook(lambda *_: calls.append(None))
        for parameter in module.parameters():
            parameter += randn(*parameter.shape) / 8
    expected = model(*tokens())[0]
    count = len(calls)
    assert patch(model).patched.keys() == norms.keys()
    with kernels_run() as kernels:
        assert error(model(*tokens())[0], expected) < 2e-3
    assert len(kernels) == count > 0


def over_the_batch(m, x):
    return x * torch.rsqrt(x.square().mean(0, keepdim=True) + 1e-3)


def detached(m, x):
    return x * torch.rsqrt(x.detach().square().mean(-1, keepdim=True) + 1e-3) * m.gain


def frozen_gain(m, x):
    return spelt_out(x, m.gain.data)


def counting(m, x):
    m.tiny *= 2
    return llama(m, x)


def writing(m, x):
    with torch.no_grad():
        m.shift.add_(1)
    return llama(m, x)


def branching(m, x):
    return llama(m, x) if x.sum() > 0 else x


def projecting(m, x):
    return llama(m, x) @ m.shift


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (over_the_batch, "reduces axis 0"),
        (frozen_gain, "detaches a tensor"),
        (counting, "changes the attribute tiny"),
        (writing, "writes to an argument or a buffer"),
        (branching, "cannot be traced"),
        (projecting, "more than a norm"),
        (lambda m, x: F.normalize(x, dim=-1), "L2 norm has no backward kernel"),
    ],
)
def test_what_a_kernel_would_change_is_left_with_the_reason(formula, reason):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Block(formula))
    before = copy.deepcopy(model.state_dict())
    report = patch(model)
    assert (report.patched, list(report.left)) == ({}, ["1"]) and reason in report.left["1"]
    assert "forward" not in vars(model[1]) and model[1].tiny == 1e-3
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_detached_statistic_keeps_its_gradient():
    module, x = Block(detached), randn(3, WIDTH).requires_grad_()
    expected = gradients(module, [x])
    assert not patch(module).patched
    assert_close(gradients(module, [x]), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_probing_leaves_no_trace_in_other_modules():
    table = functools.cache(torch.arange)

    def recording(m, x):
        m.seen.append(x)
        return llama(m, x)

    recorder, scripted = Block(recording), torch.jit.script(nn.LayerNorm(WIDTH))
    recorder.seen = []
    report = patch(nn.Sequential(recorder, scripted, Block(lambda m, x: x + table(WIDTH)), nn.LazyLinear(4)))
    assert not report.patched and "changes the attribute seen" in report.left["0"] and "1" in report.left
    assert not recorder.seen and type(table(WIDTH)) is torch.Tensor


def test_the_report():
    class SomeRMSNorm(nn.Identity):
        pass

    replaced = nn.LayerNorm(WIDTH)
    replaced.forward = torch.relu
    norms = [Block(gemma), Block(gemma), SomeRMSNorm(), norm_mlir.torch.RMSNorm(WIDTH), replaced]
    assert str(patch(nn.Sequential(*norms))).splitlines() == [
        "norm-mlir: 2 modules patched, 2 left",
        "  patched 0 and 1 more, Block: rms_norm(eps=0.001, weight_offset=1)",
        "  left 3, RMSNorm: it already runs in our kernels",
        "  left 4, LayerNorm: something else has replaced its forward",
    ]
    with pytest.raises(NormError, match=r"model must be a torch\.nn\.Module, but is function"):
        patch(llama)


def narrow(m, x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-3) * m.gain


def test_16_bit_statistics_need_the_option():
    module, x = Block(narrow), randn(3, WIDTH).bfloat16()
    assert patch(module).patched
    with (
        pytest.warns(LeftToPyTorchWarning, match="patched Block .* f32_statistics"),
        record_launches() as none,
    ):
        assert torch.equal(module.bfloat16()(x), narrow(module, x))
    assert not none and "f32_statistics" in patch(module).left[""]
    assert patch(module, f32_statistics=True).patched
    with kernels_run() as kernels:
        assert error(module(x), narrow(module, x)) < 0.01
    assert kernels == ["rmsnorm"]


def check(module, *inputs):
    """Checks that a call is one launch, with the result and the strides of the class's own `forward`."""
    with kernels_run() as kernels:
        found = module(*inputs)
    assert len(kernels) == 1
    assert_close(found, type(module).forward(module, *inputs), check_stride=True)


def test_the_module_may_change_after_the_patch():
    class Doubled(nn.Module):
        def forward(self, weight):
            return 2 * weight

    module, x = Block(lambda m, x: gemma(m, x) if m.training else llama(m, x)), randn(3, WIDTH)
    patch(module)
    check(module, x)
    check(module.eval(), x)
    module.tiny = 0.5
    check(module, x)
    module.gain = nn.Parameter(randn(WIDTH))
    check(module, x)
    parametrize.register_parametrization(module, "gain", Doubled())
    check(module, x)
    assert patch(module).patched
    check(module, x)


def test_new_sizes_and_modules_that_are_alike_need_no_new_trace(monkeypatch):
    model = nn.Sequential(Block(in_groups), Block(in_groups))
    patch(model)
    check(model[0], randn(3, 5, WIDTH))
    monkeypatch.setattr(recipes, "trace", None)
    check(model[1], randn(9, 4, WIDTH))
    check(model[1], randn(6, 6, 2 * WIDTH)[..., :WIDTH])


def test_a_forward_that_asks_about_a_size_gets_its_answer():
    module = Block(lambda m, x: gemma(m, x) if len(x) > 6 else llama(m, x))
    patch(module)
    for rows in (4, 9, 1):
        check(module, randn(rows, WIDTH))


def test_transposed_rows_keep_their_layout():
    module = Block(llama)
    patch(module)
    check(module, randn(3, 5, WIDTH).transpose(0, 1))
    check(module, randn(3, WIDTH, 5).transpose(1, 2))
    assert module(randn(0, WIDTH)).shape == (0, WIDTH)


@on_each_device
@pytest.mark.parametrize("make", [lambda: Block(llama), lambda: nn.LayerNorm(WIDTH)], ids=["llama", "torch"])
def test_autocast_gives_the_type_that_it_gave(device, make):
    module = make().to(device)
    patch(module)
    with torch.autocast(device, torch.bfloat16):
        check(module, randn(3, WIDTH, dtype=torch.bfloat16, device=device))


def test_parameters_and_hooks_stay_and_the_patch_can_be_undone():
    module, x, seen = Block(llama), randn(3, WIDTH), []
    module.register_forward_pre_hook(lambda *_: seen.append("before"))
    module.register_forward_hook(lambda *_: seen.append("after"))
    before = dict(vars(module)), list(module.named_parameters()), inspect.signature(module.forward)
    assert patch(module) == patch(module) and not seen
    check(module, x)
    assert (
        seen == ["before", "after"]
        and type(module) is Block
        and list(module.state_dict()) == ["gain", "shift"]
    )
    assert (list(module.named_parameters()), inspect.signature(module.forward)) == before[1:]
    unpatch(module)
    with record_launches() as launches:
        module(x)
    assert not launches and vars(module) == before[0]


def pickled(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def replica(module):
    """Does what `DataParallel` does for each GPU."""
    made = module._replicate_for_data_parallel()
    made._former_parameters = {}
    made.gain, made.shift = module.gain.detach().clone(), module.shift
    return made


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, replica])
def test_a_copy_reads_its_own_weight(duplicate):
    module, x = Block(llama), randn(3, WIDTH)
    patch(module)
    check(module, x)
    other = duplicate(module)
    other.gain.data.neg_()
    check(other, x)
    assert_close(other(x), -module(x))


def test_accelerates_hooks_go_on_running():
    class Negate(ModelHook):
        def post_forward(self, module, output):
            return -output

    module, x = add_hook_to_module(Block(llama), Negate()), randn(3, WIDTH)
    patch(module)
    with kernels_run() as kernels:
        assert_close(module(x), -llama(module, x))
        unpatch(module)
        assert_close(module(x), -llama(module, x))
    assert kernels == ["rmsnorm"] and patch(module).patched
    check(remove_hook_from_module(module), x)


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [("aot_eager", True), *(pytest.param(b, None, marks=pytest.mark.slow) for b in ("inductor", "norm"))],
)
def test_a_later_compile_keeps_the_kernels_in_one_graph(backend, dynamic):
    stock = nn.Sequential(Block(llama), Block(in_groups))
    patch(ours := copy.deepcopy(stock))
    compiled = torch.compile(pickled(ours), backend=backend, fullgraph=True, dynamic=dynamic)
    for rows in (3, 6):
        x = randn(rows, 5, WIDTH).requires_grad_()
        with kernels_run() as kernels:
            found = gradients(compiled, [x])
        assert passes_in(kernels) == (2 * ["rmsnorm"], 2 * ["rmsnorm_backward"])
        assert_close(found, gradients(stock, [x]))


def test_a_patched_model_can_be_exported():
    patch(module := Block(llama).requires_grad_(False))
    exported = torch.export.export(nn.Sequential(module), (randn(3, WIDTH),)).module()
    with kernels_run() as kernels:
        assert_close(exported(x := randn(3, WIDTH)), llama(module, x))
    assert kernels == ["rmsnorm"]


def test_a_call_that_no_kernel_takes_warns_and_runs_the_modules_own_code():
    patch(module := nn.LayerNorm(WIDTH))
    with pytest.warns(LeftToPyTorchWarning, match="patched LayerNorm"):
        assert module.double()(randn(3, WIDTH).double()).dtype == torch.float64
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="normalized_shape"):
        module.float()(randn(3, WIDTH + 1))


@pytest.mark.parametrize(
    ("formula", "options"), [(gemma, {"weight_offset": 1.0}), (llama, {"round_before_weight": True})]
)
def test_our_modules_have_options_for_gemma_and_llama(formula, options):
    stock, x = Block(formula).bfloat16(), randn(35, WIDTH).bfloat16()
    ours = norm_mlir.torch.RMSNorm(WIDTH, 1e-3, dtype=torch.bfloat16, **options)
    assert_close(ours(x), unit(x).bfloat16())  # A new module is a plain norm, whatever its offset.
    ours.load_state_dict({"weight": stock.gain})
    assert (ours(x) != stock(x)).float().mean() < 0.01 and next(iter(options)) in repr(ours)


def test_layer_norm_has_them_too():
    ours, x = (
        norm_mlir.torch.LayerNorm(WIDTH, weight_offset=1.0, round_before_weight=torch.float16),
        randn(3, WIDTH),
    )
    ours.load_state_dict({"weight": randn(WIDTH), "bias": randn(WIDTH)})
    assert_close(ours(x), F.layer_norm(x, (WIDTH,)).half() * (1 + ours.weight) + ours.bias)
    with pytest.raises(NormError, match=r"weight_offset is 1\.0, but elementwise_affine is False"):
        norm_mlir.torch.LayerNorm(WIDTH, elementwise_affine=False, weight_offset=1.0)
    with pytest.raises(NormError, match=r"round_before_weight must be .* but is 'bf16'"):
        norm_mlir.torch.RMSNorm(WIDTH, round_before_weight="bf16")
