"""Under `norm.take = "all"`, the backends raise attention as people write it, and leave what they should."""

import math

import pytest
import torch
import transformers as tf
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_harness import error, kernels_run, on_each_device, randn, with_each_backend_slowly
from zoo import FAMILIES, tokens

import norm_mlir
from norm_mlir.passes.targets import find_target
from norm_mlir.torch import import_model

BF16, F16 = torch.bfloat16, torch.float16
ALL = {"norm.take": "all"}
sdpa = F.scaled_dot_product_attention


def tensors(device, queries=3, dtype=BF16, size=32):
    """q, k, v and a mask, whose first query of the last sequence sees no key."""
    q = randn(2, queries, 4, size, dtype=dtype, device=device).transpose(1, 2)
    k, v = randn(2, 2, 2, 21, size, dtype=dtype, device=device)
    mask = torch.rand(2, 1, queries, 21, device=device) < 0.7
    mask[..., 0], mask[-1, :, 0] = True, False
    return q, k, v, mask


def repeated(x):
    batch, heads, keys, size = x.shape
    return x[:, :, None].expand(batch, heads, 2, keys, size).reshape(batch, 2 * heads, keys, size)


def repeated_by_token(x):
    x = x.transpose(1, 2)
    return x[:, :, :, None].expand(-1, -1, -1, 2, -1).flatten(2, 3).transpose(1, 2)


def lowest(mask, dtype):
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)


def scores_of(q, k):
    return q @ repeated(k).transpose(2, 3)


def weigh(scores, v):
    return torch.softmax(scores, -1, dtype=torch.float32).to(v.dtype) @ repeated(v)


def with_sinks(q, k, v, mask):
    sinks = v[0, 0, 0, :4].reshape(1, -1, 1, 1).expand(len(q), -1, q.shape[2], -1)
    joined = torch.cat([scores_of(q, k) * 0.2 + lowest(mask, q.dtype), sinks], -1)
    joined = joined - joined.max(-1, keepdim=True).values
    return joined.softmax(-1)[..., :-1] @ repeated(v)


def by_math(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v, mask, enable_gqa=True)


def grouped(q, k, v, mask):
    scores = torch.matmul(q.unflatten(1, (2, 2)), k[:, :, None].mT) / 6
    return (scores.masked_fill(~mask[:, None], -1e30).softmax(-1) @ v[:, :, None]).flatten(1, 2)


SPELLINGS = {
    "gqa": lambda q, k, v, mask: sdpa(q, k, v, enable_gqa=True),
    "causal": lambda q, k, v, mask: sdpa(q, repeated(k), repeated(v), is_causal=True, scale=0.1),
    "boolean_mask": lambda q, k, v, mask: sdpa(q, repeated(k), repeated(v), mask | ~mask.any(-1, True)),
    "float_mask": lambda q, k, v, mask: sdpa(q, repeated(k), repeated(v), mask[0, 0].to(q.dtype)),
    "interleaved": lambda q, k, v, mask: sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)),
    "by_token": lambda q, k, v, mask: sdpa(q, repeated_by_token(k), repeated_by_token(v)),
    "one_kv_head": lambda q, k, v, mask: sdpa(q, *(x[:, :1].expand(-1, 4, -1, -1) for x in (k, v))),
    "math": by_math,
    "eager": lambda q, k, v, mask: weigh(scores_of(q, k) * 0.2 + lowest(mask, q.dtype), v),
    "nan_rows": lambda q, k, v, mask: weigh((scores_of(q, k) / 5).masked_fill(~mask, -math.inf), v),
    "capped": lambda q, k, v, mask: weigh(
        torch.tanh(scores_of(q, k) * 0.2 / 2) * 2 + lowest(mask, q.dtype), v
    ),
    "unmasked": lambda q, k, v, mask: weigh(scores_of(q, k) / math.sqrt(32), v),
    "sinks": with_sinks,
    "grouped": grouped,
}


def attentions(function, inputs, backend="norm_eager", **options):
    """Checks the compiled function against eager PyTorch, and returns the launches of attention."""
    with kernels_run(), norm_mlir.record_launches() as launches:
        found = torch.compile(function, backend=backend, fullgraph=True, options=ALL, **options)(*inputs)
    torch.testing.assert_close(found, function(*inputs), atol=0.04, rtol=0.02, equal_nan=True)
    return list({each.kernel: each for each in launches if each.kernel.endswith("_splits")}.values())


@on_each_device
@with_each_backend_slowly
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_reads_the_cache_where_it_lies(name, backend, device):
    inputs = tensors(device)
    (launch,) = attentions(SPELLINGS[name], inputs, backend)
    assert launch.arguments[:3] == tuple(each.data_ptr() for each in inputs[:3])


@pytest.mark.parametrize("name", ["eager", "boolean_mask"])
def test_f16_with_dynamic_shapes(name):
    assert attentions(SPELLINGS[name], tensors("cpu", dtype=F16), dynamic=True)


def either_shift(scores, v):
    """Has the form that Inductor gives a scaled softmax, but scales one arm differently."""
    shifted = scores - scores.amax(-1, keepdim=True)
    powers = torch.where(scores.sum(-1, keepdim=True) > 0, shifted * 0.1, shifted).exp()
    return (powers / powers.sum(-1, keepdim=True)).to(v.dtype) @ repeated(v)


NEAR_MISSES = {
    "first_axis": lambda q, k, v, mask: scores_of(q, k).softmax(-2) @ repeated(v),
    "scaled_mask": lambda q, k, v, mask: weigh((scores_of(q, k) + mask) * 0.2, v),
    "small_fill": lambda q, k, v, mask: weigh((scores_of(q, k) * 0.2).masked_fill(~mask, -1.0), v),
    "scaled_weights": lambda q, k, v, mask: (scores_of(q, k).softmax(-1) * 2) @ repeated(v),
    "unequal_arms": lambda q, k, v, mask: either_shift(scores_of(q, k).float(), v),
    "returned_weights": lambda q, k, v, mask: ((p := scores_of(q, k).softmax(-1)) @ repeated(v), p),
    "short_values": lambda q, k, v, mask: weigh(scores_of(q, k), v[..., :16]),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_is_not_attention_is_left(name):
    assert not attentions(NEAR_MISSES[name], tensors("cpu"))


def test_heads_that_are_tiled_are_not_taken_for_repeated():
    def tiled(q, k, v, mask):
        return sdpa(q, *(x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2) for x in (k, v)))

    assert attentions(tiled, tensors("cpu"))


@pytest.mark.parametrize(
    ("options", "trains", "reason"),
    [
        ({"dtype": torch.float32}, False, "it is in torch.float32"),
        ({"queries": 300}, False, "more than 16 queries"),
        ({}, True, "it needs a gradient"),
    ],
)
def test_what_pytorch_does_better_is_left_with_a_reason(options, trains, reason, capsys, monkeypatch):
    monkeypatch.setenv("NORM_EXPLAIN", "1")
    q, *others = tensors("cpu", **options)
    assert not attentions(SPELLINGS["gqa"], (q.requires_grad_(trains), *others))
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("queries", "most_heads", "is_taken"), [(33, 8, True), (33, 7, False), (32, 7, True)]
)
def test_a_chunk_of_queries_is_left_if_its_heads_fill_the_chip(queries, most_heads, is_taken, monkeypatch):
    limits = vars(find_target("cpu").heuristics.tiles)
    monkeypatch.setitem(limits, "most_queries", 64)
    monkeypatch.setitem(limits, "most_chunk_heads", most_heads)
    assert bool(attentions(SPELLINGS["gqa"], tensors("cpu", queries))) == is_taken


def test_a_head_size_that_we_lack_is_left_with_a_warning():
    with pytest.warns(norm_mlir.torch.LeftToPyTorchWarning, match="multiple of 16 up to 256, but is 24"):
        torch.compile(SPELLINGS["gqa"], backend="norm_eager", options=ALL)(*tensors("cpu", size=24))


def test_rows_leaves_attention():
    with kernels_run() as kernels:
        torch.compile(SPELLINGS["gqa"], backend="norm_eager", options={"norm.take": "rows"})(*tensors("cpu"))
    assert not kernels


@on_each_device
@with_each_backend_slowly
@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        ("qwen3", "sdpa"),
        ("gpt_oss", "eager"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in (("llama", "eager"), ("gemma3", "sdpa"))),
    ],
)
def test_a_decode_step_attends_to_a_static_cache(name, implementation, backend, device):
    model, ids = FAMILIES[name](BF16).to(device).model, tokens()[0].to(device)
    model.set_attn_implementation(implementation)
    caches = [tf.StaticCache(model.config, max_cache_len=48) for _ in range(2)]
    compiled = torch.compile(model, backend=backend, fullgraph=True, options=ALL)
    for cache in caches:
        model(ids, past_key_values=cache)
    for token in range(2):
        with kernels_run(), norm_mlir.record_launches() as launches:
            found = compiled(ids[:, token, None], past_key_values=caches[0])[0]
        assert error(found, model(ids[:, token, None], past_key_values=caches[1])[0]) < 0.02
    read = {launch.arguments[1] for launch in launches if launch.kernel.endswith("_splits")}
    assert read == {layer.keys.data_ptr() for layer in caches[0].layers}


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_importing_raises_attention(implementation):
    model = FAMILIES["llama"](BF16)
    model.model.set_attn_implementation(implementation)
    module = import_model(model, tokens(), take="all")
    assert str(module).count('"norm.attention"') == 2 and "softmax" not in str(module)
    assert any(
        len(norm_mlir.runtime.function.graph_of(f).steps) == 2
        for f in norm_mlir.compile(module, "cpu").values()
    )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() or torch.version.hip, reason="needs cuDNN")
def test_a_boolean_mask_stays_one_although_cudnn_wants_numbers():
    def attend(q, k, v, mask):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return sdpa(q, k, v, mask, enable_gqa=True)

    q, k, v, mask = tensors("cuda")
    mask[..., -1], v[:, :, -1] = False, math.nan
    found = torch.compile(attend, backend="norm", options=ALL)(q, k, v, mask)
    assert found.isfinite().all() and not found[-1, :, 0].any()


def test_layers_that_are_left_to_pytorch_share_one_converted_mask():
    def layers(q, k, v, mask):
        for _ in range(3):
            q = sdpa(q, k, v, mask, enable_gqa=True)
        return q

    inputs, ours = tensors("cpu", queries=100), torch.compile(layers, backend="norm_eager", options=ALL)
    assert torch.equal(ours(*inputs), layers(*inputs))
    with torch.profiler.profile() as trace:
        ours(*inputs)
    assert [event.name for event in trace.events()].count("aten::where") == 1
