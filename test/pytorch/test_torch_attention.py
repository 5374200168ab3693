"""`norm_mlir.torch.attention` and the drop-ins for flash-attn, against plain PyTorch in float64."""

import itertools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_harness import GPU, error, kernels_run, on_each_device, randn

from norm_mlir import NormError
from norm_mlir.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from norm_mlir.runtime.function import CompiledFunction
from norm_mlir.torch import attention

BF16 = torch.bfloat16


def exact(q, k, v, causal=False, window=(-1, -1), softcap=0.0):
    """One sequence's result and log-sum-exp, as flash-attn defines them."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) / q.shape[-1] ** 0.5
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    ahead = (torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]).to(q.device)
    left, right = (torch.inf if size < 0 else size for size in (window[0], 0 if causal else window[1]))
    scores = scores.masked_fill((ahead > right) | (ahead < -left), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1)


def batched(q, k, v, **options):
    return [torch.stack(each) for each in zip(*(exact(*own, **options) for own in zip(q, k, v)))]


def qkv(device, queries=5, keys=37, dtype=BF16, size=32):
    return randn(2, queries, 4, size, dtype=dtype, device=device), *randn(
        2, 2, keys, 2, size, dtype=dtype, device=device
    )


@on_each_device
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (3, 2), "softcap": 1.5}], ids=str)
def test_flash_attn_func(options, device):
    inputs, named = (
        qkv(device, queries=9, keys=7),
        {k.replace("window", "window_size"): v for k, v in options.items()},
    )
    with kernels_run() as kernels:
        out, lse, _ = flash_attn_func(*inputs, **named, return_attn_probs=True)
    expected = batched(*inputs, **options)
    assert set(kernels) == {"attention_kernel_splits"} and error(out, expected[0]) < 4e-3
    torch.testing.assert_close(lse, expected[1].float())


@on_each_device
@pytest.mark.parametrize("is_paged", [False, True])
def test_flash_attn_varlen_func(is_paged, device):
    q, k, v = (each.flatten(0, 1) for each in qkv(device, queries=4, keys=32))
    starts = [torch.tensor(each, dtype=torch.int32, device=device) for each in ([0, 1, 8], [0, 32, 59])]
    caches = [each.view(4, 16, 2, 32) for each in (k, v)] if is_paged else (k, v)
    table = torch.arange(4, dtype=torch.int32, device=device).view(2, 2) if is_paged else None
    found = flash_attn_varlen_func(q, *caches, *starts, 7, 32, causal=True, block_table=table)
    expected = [exact(q[:1], k[:32], v[:32], True)[0], exact(q[1:], k[32:59], v[32:59], True)[0]]
    assert error(found, torch.cat(expected)) < 4e-3


def turned(x, cos, sin, interleaved):
    cos, sin, size = cos[:, None].float(), sin[:, None].float(), 2 * cos.shape[1]
    a, b = (x[..., :size:2], x[..., 1:size:2]) if interleaved else x[..., :size].chunk(2, -1)
    both = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([both.flatten(-2).to(x.dtype), x[..., size:]], -1)


@on_each_device
@pytest.mark.parametrize(
    ("layout", "interleaved", "causal"),
    [("plain", None, True), ("paged", False, True), ("indexed", True, False)],
)
def test_flash_attn_with_kvcache_appends(layout, interleaved, causal, device):
    (q, k, v), old = qkv(device, queries=3, keys=3), randn(2, 3, 32, 2, 32, dtype=BF16, device=device)
    angles, lengths = randn(40, 8, device=device), [14, 29]
    cos, sin = angles.cos().to(BF16), angles.sin().to(BF16)
    owners, caches = [2, 0] if layout == "indexed" else [0, 1], old.clone()
    options = (
        {}
        if interleaved is None
        else {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
    )
    if layout != "plain":
        name, numbers = (
            ("block_table", [[0, 1], [2, 3]]) if layout == "paged" else ("cache_batch_idx", owners)
        )
        options[name] = torch.tensor(numbers, dtype=torch.int32, device=device)
    views = caches.view(2, 6, 16, 2, 32) if layout == "paged" else caches
    given = torch.tensor(lengths, dtype=torch.int32, device=device)
    found = flash_attn_with_kvcache(q, *views, k, v, cache_seqlens=given, causal=causal, **options)
    for own, new_k, new_v, owner, length, result in zip(q, k, v, owners, lengths, found):
        places = torch.arange(length, length + 3)
        if interleaved is not None:
            at = places if causal else places[:1]
            own, new_k = (
                turned(own, cos[at], sin[at], interleaved),
                turned(new_k, cos[places], sin[places], interleaved),
            )
        old[0, owner, places], old[1, owner, places] = new_k, new_v
        assert error(result, exact(own, *old[:, owner, : length + 3], causal)[0]) < 6e-3
    torch.testing.assert_close(caches, old)
    assert given.tolist() == lengths


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (flash_attn_func, {"dropout_p": 0.1}, "dropout is not supported"),
        (flash_attn_func, {"alibi_slopes": torch.ones(4)}, "ALiBi is not supported"),
        (flash_attn_func, {"window_size": 3}, "window_size must be two whole numbers"),
        (flash_attn_with_kvcache, {"cache_leftpad": torch.ones(2)}, "cache_leftpad is not supported"),
        (flash_attn_with_kvcache, {"k": torch.ones(2, 1, 2, 32)}, "v must be a torch tensor"),
        (attention, {"window": 0}, "window must be a whole number of at least 1"),
        (attention, {"key_scale": torch.ones(())}, "must be given together"),
        (attention, {"lengths": torch.ones(2)}, "lengths's dtype must be torch.int32 or torch.int64"),
        (attention, {"sinks": torch.ones(3)}, "sinks must have shape 4, but has shape 3"),
        (attention, {"sinks": torch.ones(4, requires_grad=True)}, "gradient"),
    ],
)
def test_what_is_not_supported_is_named(function, options, message):
    with pytest.raises(NormError, match=message):
        function(*qkv("cpu"), **options)


@on_each_device
def test_a_call_that_is_split_is_repeated_by_the_short_path(device, monkeypatch):
    inputs = qkv(device, queries=1, keys=1400)
    first = attention(*inputs)
    monkeypatch.setattr(CompiledFunction, "__call__", lambda *_, **__: pytest.fail("it was checked again"))
    with kernels_run() as kernels:
        assert torch.equal(attention(*inputs), first)
    assert kernels[-1] == "attention_kernel_merge"


@on_each_device
def test_repeated_and_compiled_calls_give_the_same_bits(device):
    inputs, out = qkv(device, queries=1, keys=1500), torch.empty(2, 1, 4, 32, dtype=BF16, device=device)
    compiled = torch.compile(
        lambda *inputs: attention(*inputs), backend="aot_eager", fullgraph=True, dynamic=True
    )
    with kernels_run() as kernels:
        first = attention(*inputs)
    assert kernels[-1] == "attention_kernel_merge"
    attention(*inputs, out=out)
    assert all(torch.equal(first, each) for each in (attention(*inputs), compiled(*inputs), out))


@on_each_device
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_the_error_is_near_that_of_pytorchs_flash_kernel(dtype, device):
    for queries, gain in itertools.product((1, 40), (1, 4)):
        q, k, v = qkv(device, queries, 1200, dtype, size=64)
        q, expected = q * gain, batched(q * gain, k, v)[0]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            heads_first = (each.transpose(1, 2) for each in (q, k, v))
            theirs = torch.nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True)
        assert error(attention(q, k, v), expected) <= 1.5 * error(theirs.transpose(1, 2), expected)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=GPU)])
def test_a_graph_follows_lengths_that_change(device):
    inputs, lengths = qkv(device, queries=1, keys=900), torch.tensor([900, 5], device=device)
    attention(*inputs, lengths=lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention(*inputs, lengths=lengths)
    lengths.copy_(torch.tensor([17, 640]))
    graph.replay()
    assert torch.equal(out, attention(*inputs, lengths=lengths))
