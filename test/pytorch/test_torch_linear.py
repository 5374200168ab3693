"""Under `norm.take = "all"`, the backends take products of few rows, and a decoder layer is all ours."""

import re
import warnings
from collections import Counter

import pytest
import torch
import transformers as tf
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F
from torch.profiler import profile
from torch_harness import error, on_each_device, randn, spelt_out, with_each_backend_slowly

import norm_mlir
from norm_mlir.passes.targets import find_target
from norm_mlir.torch import import_model
from norm_mlir.torch._execution import launch

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
ALL = {"norm.take": "all"}
SLOW = pytest.mark.slow
PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::_scaled_mm", "aten::_int_mm"}

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def launched(function, *arguments, **keywords):
    """Returns a call's result, and the ops of each of our launches, of which a CPU records several shares."""
    with norm_mlir.record_launches() as launches, torch.no_grad():
        result = function(*arguments, **keywords)
    firsts = [each for n, each in enumerate(launches) if not n or each.kernel != launches[n - 1].kernel]
    return result, [re.sub(r"_kernel(_\d+)?|_rows|_splits", "", each.kernel) for each in firsts]


def compiled(function, backend="norm_eager", **options):
    return torch.compile(function, backend=backend, options=ALL, fullgraph=True, **options)


def per_row(x, dtype, largest):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-6) / largest
    scaled = x.float() / scale
    return (scaled.round() if dtype is torch.int8 else scaled).clamp(-largest, largest).to(dtype), scale


def fp8_layer(x, w, u, b, g):
    (codes, scale), (weight, scales) = per_row(spelt_out(x, g), FP8, 448), w
    rows = codes.flatten(0, 1), weight.t(), scale.flatten(0, 1), scales.t()
    return torch._scaled_mm(*rows, bias=b, out_dtype=BF16)


def fp8_siblings(x, w, u, b, g):
    """Each layer quantises the same rows for itself."""
    y, results = spelt_out(x, g).flatten(0, 1), []
    for part in (slice(0, 16), slice(16, 64)):
        codes, scale = per_row(y, FP8, 448)
        results.append(
            torch._scaled_mm(codes, w[0][part].t(), scale, w[1][part].t(), bias=b[part], out_dtype=BF16)
        )
    return results


def scaled_mm(a, b, scale_a, scale_b, bias, out_dtype):
    return (a.float() @ b.float() * scale_a * scale_b + bias).to(out_dtype)


def int8_layer(x, w, u, b, g):
    (codes, scale), (weight, scales) = per_row(x, torch.int8, 127), w
    sums = torch._int_mm(codes.flatten(0, 1), weight.t()).view(*x.shape[:-1], -1)
    return (sums * scale * scales.flatten()).to(BF16) + b


def torchao_layer(x, w, u, b, g):
    """torchao's dynamic int8, whose scale has 16 bits and is read through casts."""
    y = spelt_out(x, g).view(-1, 64)
    scale = (torch.maximum(-y.amin(-1).clamp(max=0), y.amax(-1).clamp(min=0)) / 127.5).clamp(min=1e-5)
    wide = scale.view(-1, 1).float()
    codes = (y * (1.0 / wide)).round().clamp(-128, 127).to(torch.int8)
    sums = torch._int_mm(codes, w[0].t()).float() * wide
    return (sums.to(BF16).view(2, 2, -1) * w[1].flatten() + b).to(BF16)


def packed(x, w, u, b, g):
    gate, up = F.linear(spelt_out(x, g), w, b).chunk(2, -1)
    return F.silu(gate) * up


def parallel_block(x, w, u, b, g):
    y = F.layer_norm(x, (64,), g, g)
    return x + F.linear(F.gelu(F.linear(y, w)), u) + F.linear(y, u)


SPELLINGS = {
    "linear": (lambda x, w, u, b, g: F.linear(x, w), ["linear"]),
    "bias": (lambda x, w, u, b, g: F.linear(x, w, b), ["linear"]),
    "matmul": (lambda x, w, u, b, g: x @ w.T, ["linear"]),
    "unfolded": (lambda x, w, u, b, g: x.transpose(0, 1) @ w.T, ["linear"]),
    "addmm": (lambda x, w, u, b, g: torch.addmm(x[1], x[0], w.t()), ["linear"]),
    "activation": (lambda x, w, u, b, g: F.gelu(F.linear(x, w) + b), ["linear"]),
    "siblings": (lambda x, w, u, b, g: (F.linear(x, w), F.linear(x, u[:20])), ["linear_linear"]),
    "chain": (lambda x, w, u, b, g: F.linear(F.linear(x, w), u), ["linear"]),
    "head": (lambda x, w, u, b, g: F.linear(spelt_out(x[:, -1], g), w).float(), ["rmsnorm_linear"]),
    "kept": (lambda x, w, u, b, g: (y := spelt_out(x, g), F.linear(y, w)), ["rmsnorm_linear"]),
    "gated": (lambda x, w, u, b, g: F.silu(F.linear(x, w)) * F.linear(x, u), ["linear_linear"]),
    "packed": (packed, ["rmsnorm_linear_linear"]),
    "halves": (lambda x, w, u, b, g: F.linear(x, w).chunk(2, -1), ["linear"]),
    "residual": (
        lambda x, w, u, b, g: (h := x + F.linear(x, w)) + F.linear(spelt_out(h, g), u),
        ["linear_add", "rmsnorm_linear"],
    ),
    "int8_weight": (
        lambda x, w, u, b, g: F.linear(x, w[0].to(x.dtype)) * w[1].flatten().to(BF16),
        ["linear"],
    ),
    "int8_layer": (int8_layer, ["quant_linear"]),
    "int8_of_torchao": (torchao_layer, ["rmsnorm_amax_quant_static_linear"]),
    "fp8_layer": (fp8_layer, ["rmsnorm_quant_linear"]),
    "fp8_siblings": (fp8_siblings, ["rmsnorm_quant_linear_linear"]),
    "parallel_block": (parallel_block, None),
}


def operands(name, device):
    x, b, g = (randn(*shape, dtype=BF16, device=device) for shape in ((2, 2, 64), (64,), (64,)))
    w, u = randn(2, 64, 64, dtype=BF16, device=device) / 8
    if name.startswith(("int8", "fp8")):
        w = per_row(w, *((FP8, 448) if name.startswith("fp8") else (torch.int8, 127)))
    return x, w, u, b, g


@on_each_device
@with_each_backend_slowly
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, backend, device, monkeypatch):
    (function, kernels), given = SPELLINGS[name], operands(name, device)
    ours = compiled(function, backend)
    found, names = launched(ours, *given)
    assert names == (kernels or names)
    with profile() as trace, torch.no_grad():
        ours(*given)
    assert not PRODUCTS & {event.name for event in trace.events()}
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)  # PyTorch 2.11 takes no scales by row on the CPU.
    if name in ("int8_layer", "int8_of_torchao") and device == "cuda":  # cuBLAS takes no so few rows.
        given = torch.utils._pytree.tree_map(torch.Tensor.cpu, given)
    for result, expected in zip(
        *map(torch.utils._pytree.tree_leaves, (found, function(*given))), strict=True
    ):
        assert (result.dtype, result.shape, result.stride()) == (
            expected.dtype,
            expected.shape,
            expected.stride(),
        )
        assert error(result.cpu(), expected.cpu()) < 4e-3


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: F.linear(x.float() * 2, w.float()), "it multiplies torch.float32 by torch.bfloat16"),
        (lambda x, w: x @ w, "does not lie in memory as N x K"),
        (lambda x, w: F.linear(x.repeat(40, 1), w), "rows, for which the BLAS library is faster"),
        (lambda x, w: torch.addmm(x, x, w.t(), alpha=2), "its alpha or beta is not 1"),
        (lambda x, w: torch._int_mm(x.to(torch.int8), w.to(torch.int8).t()) % 3, "read as integers"),
        (lambda x, w: F.linear(x[:0], w), "it is empty"),
    ],
)
def test_what_is_left_has_its_reason(function, reason, capsys, monkeypatch):
    monkeypatch.setenv("NORM_EXPLAIN", "1")
    x, w = randn(2, 32, dtype=BF16), randn(32, 32, dtype=BF16)
    with warnings.catch_warnings():
        warnings.simplefilter("error", norm_mlir.torch.LeftToPyTorchWarning)
        found, names = launched(compiled(function), x, w)
    assert not names and torch.equal(found, function(x, w))
    assert re.search(f"linear not raised: .*{reason}", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("length", "widths", "is_taken"),
    [(8192, [16], True), (8200, [63], False), (8200, [64], True), (8200, [48, 16], True)],
)
def test_a_long_product_is_left_if_it_and_its_siblings_have_few_columns(
    length, widths, is_taken, monkeypatch
):
    monkeypatch.setitem(vars(find_target("cpu").heuristics.linears), "fewest_columns", 64)
    x, *weights = (torch.randn(*rows, length, dtype=BF16) for rows in ([1, 1], *zip(widths)))
    _, launches = launched(compiled(lambda x, *weights: [F.linear(x, each) for each in weights]), x, *weights)
    assert len(launches) == is_taken


def test_a_layer_that_trains_stays_with_pytorch():
    layer, x = torch.nn.Linear(32, 32, dtype=BF16), randn(2, 32, dtype=BF16)
    with norm_mlir.record_launches() as launches:
        compiled(layer)(x).sum().backward()
    assert not launches and torch.equal(layer.weight.grad, x.sum(0).expand(32, 32))


@with_each_backend_slowly
def test_a_weight_that_changes_is_seen(backend):
    layer, x = torch.nn.Linear(32, 32, bias=False, dtype=BF16), randn(1, 32, dtype=BF16)
    ours = compiled(layer, backend)
    first, _ = launched(ours, x)
    layer.weight.data *= 2
    second, names = launched(ours, x)
    assert names == ["linear"] and torch.equal(second, first * 2)


@with_each_backend_slowly
def test_dynamic_shapes_compile_one_graph_for_few_rows_and_one_for_many(backend):
    def block(x):
        total = x + F.linear(F.silu(F.linear(y := spelt_out(x, g), w)) * F.linear(y, u), w)
        return spelt_out(total, g)

    _, w, u, _, g = operands("", "cpu")
    for each in (w, u, g):
        torch._dynamo.mark_static(each)
    ours, graphs = compiled(block, backend, dynamic=True), torch._dynamo.utils.counters["stats"]
    start = graphs["unique_graphs"]
    for tokens in (3, 100, 8, 9, 2):
        found, names = launched(ours, x := randn(2, tokens, 64, dtype=BF16))
        assert error(found, block(x)) < 6e-3
        assert (names == ["rmsnorm_linear_linear", "linear_add", "rmsnorm"]) == (tokens < 9)
        assert any("linear" in name for name in names) == (tokens < 9)
    assert graphs["unique_graphs"] - start == 2


def tiny(family, device="cpu", layers=2):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = tf.AutoConfig.for_model(
        family, **sizes, head_dim=16, num_hidden_layers=layers, vocab_size=100, pad_token_id=0
    )
    return tf.AutoModelForCausalLM.from_config(config, dtype=BF16).to(device).eval()


def decode_step(model, function, batch):
    tokens = torch.randint(100, (batch, 10), generator=torch.Generator().manual_seed(1)).to(model.device)
    cache = tf.StaticCache(config=model.config, max_cache_len=16)
    with torch.no_grad():
        model(tokens[:, :-1], past_key_values=cache)
    return launched(lambda: function(tokens[:, -1:], past_key_values=cache).logits)


@on_each_device
@with_each_backend_slowly
@pytest.mark.parametrize(("family", "batch"), [("qwen3", 1), pytest.param("llama", 4, marks=SLOW)])
def test_a_decoder_layer_is_at_most_seven_launches(family, batch, backend, device):
    model = tiny(family, device)
    ours, traced = compiled(model, backend), profile()

    def profiled(*arguments, **keywords):
        with traced:
            return ours(*arguments, **keywords)

    found, names = decode_step(model, ours, batch)
    assert error(found, decode_step(model, model, batch)[0]) < 0.02
    decode_step(model, profiled, batch)
    left = {event.name for event in traced.events()}
    assert not PRODUCTS & left and not [name for name in left if "scaled_dot_product" in name]
    qkv, heads, *rest = names[:6]
    assert (qkv, heads.count("store")) == ("rmsnorm_linear_linear_linear", 2)
    assert rest == ["attention", "linear_add", "rmsnorm_linear_linear", "linear_add"]
    assert [name.removesuffix("_add") for name in names[6:]] == [
        *(name.removesuffix("_add") for name in names[:6]),
        "rmsnorm_linear",
    ]


@on_each_device
def test_inductor_launches_nothing_between_the_layers(device):
    model = tiny("llama", device, layers=3)
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        _, (code,) = run_and_get_code(decode_step, model, compiled(model, "norm"), 2)
    calls = re.findall(
        r"^ +(?:\w+ = )?(cpp_fused|triton_|torch\.ops\.norm_mlir)\S*\((.{0,30})",
        code.split("def call")[1],
        re.M,
    )
    start = next(n for n, (_, text) in enumerate(calls) if "@attention" in text)
    assert [name for name, _ in calls[start:-1]] == ["torch.ops.norm_mlir"] * (4 + 6 + 6 + 1)
    assert calls[-1][0] != "torch.ops.norm_mlir"  # It advances all three counters.


@with_each_backend_slowly
def test_a_position_that_is_kept_does_not_move_with_its_counter(backend):
    def step(lengths, last, table):
        rows = [table[torch.arange(1) + length] for length in lengths]
        position, returned = (torch.arange(1) + length for length in lengths)
        for length in lengths:
            length += 1
        last.copy_(position)
        return returned.unbind()[0], *rows

    lengths, last = [torch.tensor(3), torch.tensor(5)], torch.tensor([0])
    found, _ = launched(compiled(step, backend), lengths, last, torch.arange(8.0))
    assert [each.item() for each in (*found, last, *lengths)] == [5, 3, 5, 3, 4, 6]


@pytest.mark.parametrize("part", [0, slice(None)], ids=["mm", "bmm"])
def test_an_outer_product_is_no_call_of_the_blas_library(part):
    column, row = torch.tensor([[[-1.5], [3.1], [torch.inf]]])[part], torch.tensor([[[0.0, 7.3]]])[part]
    ours = compiled(lambda a, b: a @ b)
    found, _ = launched(ours, column, row)
    with profile() as trace, torch.no_grad():
        ours(column, row)
    assert not PRODUCTS & {event.name for event in trace.events()}
    torch.testing.assert_close(found, column @ row, rtol=0, atol=0, equal_nan=True)


def test_only_an_input_after_another_product_is_a_stable_weight(monkeypatch):
    def chain(x, w, u, b, g):
        y = F.linear(F.linear(F.linear(F.linear(F.linear(x, w), u[:32]), w[:, :32] * 2), w), written)
        written.neg_()
        return y

    texts, general = [], launch.launch_and_remember
    monkeypatch.setattr(launch, "repeat", lambda *_: None)
    monkeypatch.setattr(
        launch, "launch_and_remember", lambda *given: texts.append(given[1]) or general(*given)
    )
    given, written = operands("", "cpu"), randn(8, 64, dtype=BF16)
    assert error(launched(compiled(chain), *given)[0], -chain(*given)) < 8e-3
    assert ["stable_weight" in text for text in texts] == [False, True, False, True, False]


@pytest.mark.parametrize(("rows", "is_padded"), [(3, False), (17, True)])
def test_inductor_pads_no_product_that_we_take(rows, is_padded):
    seen = []
    options = ALL | {
        "post_grad_custom_post_pass": lambda _: seen.append(torch._inductor.config.shape_padding)
    }
    with torch.no_grad():
        torch.compile(F.linear, backend="norm", options=options)(
            randn(rows, 8, dtype=BF16), randn(9, 8, dtype=BF16)
        )
    assert seen == [is_padded]


@on_each_device
@pytest.mark.parametrize("backend", ["norm", "norm_eager"])
def test_the_default_follows_the_device_and_the_backend(backend, device, monkeypatch):
    monkeypatch.delenv("NORM_TAKE", raising=False)
    x, w, *_ = operands("", device)
    _, names = launched(torch.compile(F.linear, backend=backend), x, w)
    assert names == ["linear"] * (backend == "norm" and device == "cuda" and not torch.version.hip)


@pytest.mark.parametrize(
    ("backend", "variable", "names"), [("norm", "", ["linear"]), ("norm", "rows", []), ("norm_eager", "", [])]
)
def test_a_wider_default_is_for_the_backend_norm_and_yields_to_the_user(
    backend, variable, names, monkeypatch
):
    monkeypatch.setenv("NORM_TAKE", variable)
    monkeypatch.setitem(vars(find_target("cpu").heuristics), "take", "all")
    assert launched(torch.compile(F.linear, backend=backend), *operands("", "cpu")[:2])[1] == names


@SLOW
@pytest.mark.parametrize(
    "family",
    ["mistral", "qwen2", "gemma", "gemma2", "gemma3_text", "phi3", "olmo2", "cohere", "granite", "stablelm"],
)
def test_other_families_leave_no_product_to_pytorch(family):
    model = tiny(family)
    found, names = decode_step(model, compiled(model), 2)
    assert error(found, decode_step(model, model, 2)[0]) < 0.03
    weights = sum(isinstance(module, torch.nn.Linear) for module in model.modules())
    assert sum(Counter(name.split("_"))["linear"] for name in names) >= weights


@SLOW
@on_each_device
def test_generate_with_a_static_cache_and_graphs(device):
    model, prompt = tiny("llama", device), torch.randint(100, (1, 20), device=device)
    settings = {"cache_implementation": "static", "do_sample": False, "disable_compile": True}
    settings |= {
        "min_new_tokens": 6,
        "max_new_tokens": 6,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected, eager = model.generate(prompt, **settings), model.forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NORM_TAKE", "all")
        ours = torch.compile(eager, backend="norm", mode="reduce-overhead", fullgraph=True)
        model.forward = lambda input_ids, **others: (ours if input_ids.shape[1] == 1 else eager)(
            input_ids, **others
        )
        found, names = launched(model.generate, prompt, **settings)
    assert "linear_add" in names and error(found.logits[1], expected.logits[1]) < 0.02


TOPICS = ("rivers", "chess", "bread", "Python", "Rome", "whales", "music", "taxes")


@SLOW
@pytest.mark.hub
@on_each_device
def test_real_weights_stay_as_close_to_f32_as_eager_does(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    exact, model = (
        tf.AutoModelForCausalLM.from_pretrained(name, dtype=t).to(device) for t in (torch.float32, BF16)
    )
    # The error on one text varies by a fifth with the order of the sums, so several are taken together.
    texts = [f"Tell me all that you know about {topic}." for topic in TOPICS]
    prompt = torch.tensor([each[-7:] for each in tf.AutoTokenizer.from_pretrained(name)(texts).input_ids])
    tokens = exact.generate(prompt.to(device), min_new_tokens=32, max_new_tokens=32, do_sample=False)

    def logits(base, function):
        cache = tf.StaticCache(config=base.config, max_cache_len=64)
        base(tokens[:, :-32], past_key_values=cache)
        return torch.cat(
            [function(token, past_key_values=cache).logits for token in tokens[:, -32:].split(1, 1)]
        )

    (expected, _), (eager, _) = launched(logits, exact, exact), launched(logits, model, model)
    found, names = launched(logits, model, compiled(model))
    print(f"error against f32: ours {error(found, expected):.3e}, eager {error(eager, expected):.3e}")
    assert sum("linear" in name for name in names) == 32 * (4 * 30 + 1)
    # With eight rows, the last norm is launched before the output head.
    assert len(names) == 32 * (6 * 30 + 2) and names[-2:] == ["rmsnorm", "linear"]
    assert error(found, expected) <= 1.1 * error(eager, expected)


def test_the_importer_raises_them_and_the_pass_fuses_them():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up = torch.nn.RMSNorm(64, eps=1e-6), torch.nn.Linear(64, 48)

        def forward(self, x):
            return self.up(self.norm(x))

    block, x = Block().to(BF16).requires_grad_(False), randn(1, 2, 64, dtype=BF16)
    assert '"norm.linear"' not in str(import_model(block, (x,)))
    (kernel,) = norm_mlir.compile(import_model(block, (x,), take="all"), "cpu").values()
    assert error(kernel(x, block.norm.weight, block.up.weight, block.up.bias), block(x)) < 4e-3
