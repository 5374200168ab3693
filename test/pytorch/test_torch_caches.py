"""Stores into KV caches, and queries, keys and values in one launch: as functions, and from plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch_harness import (
    error,
    kernels_run,
    on_each_device,
    randn,
    with_each_backend,
    with_each_backend_slowly,
)

import norm_mlir
from norm_mlir import NormError
from norm_mlir.torch import KVCache, qk_norm, qk_rope, rms_norm, rope, store_kv

PAGES, PAGE, HEADS, HEAD = 3, 16, 2, 32
SLOTS = [17, -1, 47, 48, 0]
SIZES = {"B": PAGES, "N": PAGE, "H": HEADS, "D": HEAD}
FP8 = torch.float8_e4m3fn


def laid_out(plain, layout):
    """A packed copy of a (B, N, H, D) cache. The inner of two axes with one letter has size 8."""
    split = [
        n for letter, size in SIZES.items() for n in ([size // 8, 8] if layout.count(letter) > 1 else [size])
    ]
    order = sorted(range(len(layout)), key=lambda axis: "BNHD".index(layout[axis]))
    return (
        plain.reshape(split)
        .permute([order.index(axis) for axis in range(len(layout))])
        .clone(memory_format=torch.contiguous_format)
    )


def with_rows(plain, rows):
    flat = plain.flatten(0, 1).clone()
    for slot, row in zip(SLOTS, rows):
        if 0 <= slot < len(flat):
            flat[slot] = row
    return flat.view_as(plain)


def heads(count, device="cpu"):
    return randn(len(SLOTS), count, HEAD, dtype=torch.bfloat16, device=device)


@on_each_device
@pytest.mark.parametrize("layouts", [("BNHD", "BHND"), ("BHDND", "BHDN"), ("BHDND", "BHNDN")], ids="-".join)
def test_store_kv(layouts, device):
    plain = randn(*SIZES.values(), dtype=torch.bfloat16, device=device)
    slots = torch.tensor(SLOTS, device=device)
    for _ in range(2):  # The second call is a replay, on other tensors.
        k, v = heads(HEADS, device), heads(HEADS, device)
        cache = KVCache(*(laid_out(plain, layout) for layout in layouts), *layouts)
        with norm_mlir.record_launches() as launches:
            store_kv(k, v, cache, slots)
        (launch,) = launches
        for stored, rows, layout in zip(cache, (k, v), layouts):
            assert stored.data_ptr() in launch.arguments
            assert torch.equal(stored, laid_out(with_rows(plain, rows), layout))


def test_both_parts_of_a_latent_cache():
    plain, slots = randn(PAGES, PAGE, 40), torch.tensor(SLOTS, dtype=torch.int32)
    latent, turned, cache = randn(5, 32), randn(5, 8), plain.clone()
    store_kv(latent, turned, KVCache(cache[..., :32], cache[..., 32:], "BND"), slots)
    assert torch.equal(cache, with_rows(plain, torch.cat([latent, turned], -1)))


@on_each_device
@pytest.mark.parametrize("backend", [None, "norm_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_qk_norm_rope_and_both_stores_are_one_launch(dtype, backend, device):
    q, k, v = heads(8 + 2 * HEADS, device).split([8, HEADS, HEADS], 1)
    table, positions = randn(9, HEAD, device=device), torch.arange(5, device=device)
    weights, slots = randn(2, HEAD, device=device), torch.tensor(SLOTS, device=device)
    scales = [torch.tensor(scale, device=device) if dtype is FP8 else None for scale in (0.03, 0.01)]
    both = randn(PAGES, HEADS, PAGE, 2 * HEAD, device=device).to(dtype)
    before = both.transpose(1, 2).clone().chunk(2, -1)

    def step(q, k, v, both):
        cache = KVCache(*both.chunk(2, -1), "BHND", None, *scales)
        normed = {"q_weight": weights[0], "k_weight": weights[1], "round_before_rope": torch.bfloat16}
        return qk_rope(q, k, table, positions, **normed, v=v, cache=cache, slots=slots)

    with norm_mlir.record_launches() as launches:
        found = (torch.compile(step, backend=backend, fullgraph=True) if backend else step)(q, k, v, both)

    q, k = (rope(rms_norm(x, weight, 1e-6), table, positions) for x, weight in zip((q, k), weights))
    assert len(launches) == 1 and torch.equal(found, q)
    assert backend == "norm_eager" or both.data_ptr() in launches[0].arguments
    for stored, plain, rows, scale in zip(both.transpose(1, 2).chunk(2, -1), before, (k, v), scales):
        rows = rows if scale is None else norm_mlir.torch.quantize(rows, FP8, scale=scale)
        assert torch.equal(stored.float(), with_rows(plain.float(), rows.float()))


def test_two_tensors_with_no_cache():
    q, k, table, positions = heads(8), heads(1), randn(9, 16), torch.arange(5)
    latent, weights = randn(5, 48), (randn(HEAD), randn(48))
    with kernels_run() as kernels:
        turned, normed = qk_rope(q, k, table, positions, interleaved=True), qk_norm(q, latent, *weights, 1e-5)
    assert kernels == ["rope_and_rope", "rmsnorm_and_rmsnorm"]
    assert all(torch.equal(y, rope(x, table, positions, interleaved=True)) for x, y in zip((q, k), turned))
    assert all(torch.equal(y, rms_norm(x, w, 1e-5)) for x, w, y in zip((q, latent), weights, normed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": "BNH"}, "one of B, N, H and D for each of its 4 axes, but is 'BNH'"),
        ({"layout": "BDDN"}, "a layout needs an N, and one D or a second as its last letter"),
        (
            {"layout": "BHND"},
            r"cache.keys has shape \(3, 16, 2, 32\) in the layout BHND, which does not hold",
        ),
        ({"key_scale": torch.ones(())}, "with a scale, k's cache must be"),
        ({"values": torch.zeros(3, 16, 2, 32).to(FP8)}, "with no scale, v's cache must be"),
        ({"values": None}, "cache.values must be a torch tensor, but is None"),
    ],
)
def test_a_bad_cache(change, message):
    cache = KVCache(*randn(2, *SIZES.values()))._replace(**change)
    with pytest.raises(NormError, match=message):
        store_kv(heads(HEADS), heads(HEADS), cache, torch.tensor(SLOTS))


def test_keys_and_values_cannot_share_a_cache():
    cache = randn(*SIZES.values())
    with pytest.raises(NormError, match="shares its memory"):
        store_kv(heads(HEADS), heads(HEADS), KVCache(cache, cache), torch.tensor(SLOTS))


def normed(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def by_index_copy(cache, x, slots):
    return cache.index_copy_(2, slots, normed(x)[None].transpose(1, 2)).sum(2)


def by_assignment(cache, x, slots):
    cache[0:, :, slots - 48] = (y := normed(x[None])).transpose(1, 2)
    return y


def by_flat_view(cache, x, slots):
    cache.view(-1, HEADS, HEAD)[slots] = normed(x)
    return cache + 1


def by_page(cache, x, slots):
    cache[slots // PAGE, :, slots % PAGE] = normed(x)
    return x


def into_transposed_pages(cache, x, slots):
    cache[slots // PAGE, :, :, slots % PAGE] = normed(x)
    return x


def as_fp8(cache, x, slots):
    cache[slots] = (normed(x) / x.new_tensor(0.01)).clamp(-448, 448).to(FP8)
    return x


def into_new_zeros(cache, x, slots):
    zeros = torch.zeros(48, HEADS, HEAD, device=x.device)
    return zeros.index_copy(0, slots, normed(x)) + zeros


WRITES = {
    by_index_copy: (1, HEADS, 48, HEAD),
    by_assignment: (1, HEADS, 48, HEAD),
    by_flat_view: (PAGES, PAGE, HEADS, HEAD),
    by_page: (PAGES, HEADS, PAGE, HEAD),
    into_transposed_pages: (PAGES, HEADS, HEAD, PAGE),
    as_fp8: (48, HEADS, HEAD),
    into_new_zeros: (1,),
}


def compare(write, shape, backend, device="cpu", tokens=(3,), **settings):
    """Runs `write` compiled and in eager mode, and returns the last launches and the cache."""
    compiled = torch.compile(write, backend=backend, fullgraph=True, **settings)
    for count in tokens:
        cache = randn(*shape, device=device).to(FP8 if write is as_fp8 else torch.float32)
        x, slots = randn(count, HEADS, HEAD, device=device), torch.randperm(48, device=device)[:count]
        expected = write(eager := cache.clone(), x, slots)
        with norm_mlir.record_launches() as launches:
            found = compiled(cache, x, slots)
        assert error(found, expected) < 1e-6 and error(cache, eager) < 1e-6
    return launches, cache


@on_each_device
@with_each_backend_slowly
@pytest.mark.parametrize("tokens", [(1,), (3, 5, 7)], ids=["one token", "dynamic"])
@pytest.mark.parametrize("write", WRITES, ids=lambda write: write.__name__)
def test_a_write_joins_the_kernel_that_makes_its_rows(write, tokens, backend, device):
    (launch,), cache = compare(write, WRITES[write], backend, device, tokens)
    assert launch.kernel.startswith("rmsnorm") and "store" in launch.kernel
    assert write is into_new_zeros or cache.data_ptr() in launch.arguments


@with_each_backend
def test_a_write_alone_is_taken_only_under_rows(backend):
    def write(cache, x, slots):
        return cache.index_copy_(0, slots, x)

    (launch,), cache = compare(write, (48, HEADS, HEAD), backend, options={"norm.take": "rows"})
    assert launch.kernel == "store_kernel" and cache.data_ptr() in launch.arguments
    assert compare(write, (48, HEADS, HEAD), "norm_eager")[0] == []


def keeps_the_old_cache(cache, x, slots):
    old = cache.clone()
    cache[slots] = normed(x)
    return old


def leaves_the_cache(cache, x, slots):
    return cache.index_copy(0, slots, normed(x))


def accumulates(cache, x, slots):
    return cache.index_put_((slots,), normed(x), accumulate=True)


def writes_twice(cache, x, slots):
    cache[slots] = normed(x)
    between = cache.sum(0)
    cache[slots[:1]] = x[:1]
    return between


def broadcasts(cache, x, slots):
    cache[slots] = normed(x)[:, :1]
    return x


@with_each_backend_slowly
@pytest.mark.parametrize(
    "write", [keeps_the_old_cache, leaves_the_cache, accumulates, writes_twice, broadcasts]
)
def test_a_write_that_a_kernel_may_not_make_in_place(write, backend):
    launches, _ = compare(write, (48, HEADS, HEAD), backend, options={"norm.take": "rows"})
    assert [launch.kernel for launch in launches] == ["rmsnorm_kernel"]


@with_each_backend_slowly
def test_the_norms_of_one_input_s_parts_are_one_launch(backend):
    def latents(x, weight):
        q, kv, rest = (x @ weight).split([48, 16, 8], -1)
        return normed(normed(q) @ weight[:48]), normed(kv), rest

    x, weight = randn(2, 5, 64), randn(64, 72)
    with kernels_run() as kernels:
        found = torch.compile(latents, backend=backend, fullgraph=True)(x, weight)
    assert kernels == ["rmsnorm_and_rmsnorm", "rmsnorm"]
    assert all(error(a, b) < 1e-6 for a, b in zip(found, latents(x, weight)))
