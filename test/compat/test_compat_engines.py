"""The drop-ins that engines call round attention and the MLP, against plain PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F
from compat_harness import BF16, FP8, launched, operands
from pytorch.torch_harness import error, on_each_device, randn
from torch_oracle import FP4, assert_matches, codes_of, encoded, mx_quantized, quantized, rms, rope

from norm_mlir import NormError, record_launches
from norm_mlir.compat import aiter, vllm
from norm_mlir.compat.aiter.ops.triton import activation, fused_fp8_quant, fused_kv_cache, fused_mxfp4_quant
from norm_mlir.compat.aiter.ops.triton.unified_attention import unified_attention

pytestmark = on_each_device
TOKENS, HEADS, KV_HEADS, SIZE, PAGES, PAGE = 5, 4, 2, 32, 3, 16
FLOOR = 1 / (512 * 448)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Step:
    """One layer's new tokens, of which the second is padding."""

    def __init__(self, device):
        self.device = device
        self.qkv = self.random(TOKENS, (HEADS + 2 * KV_HEADS) * SIZE)
        self.q, self.k, self.v = self.qkv.view(TOKENS, -1, SIZE).split([HEADS, KV_HEADS, KV_HEADS], 1)
        self.table, self.weights = self.random(9, SIZE), self.random(2, SIZE)
        self.positions = torch.tensor([3, 0, 8, 1, 3], device=device)
        self.slots = torch.tensor([17, -1, 40, 2, 31], device=device)
        self.scale = torch.tensor(0.25, device=device)

    def random(self, *shape):
        return randn(*shape, dtype=BF16, device=self.device)

    def caches(self, dtype=BF16, shape=(PAGES, PAGE, KV_HEADS, SIZE)):
        return torch.zeros(2, *shape, device=self.device).to(dtype)

    def turned(self, x, interleaved=False, angles=None):
        return rope(x, self.table[self.positions] if angles is None else angles, interleaved)

    def normed(self, offset=0):
        return [(rms(x) * (w.double() + offset)).to(BF16) for x, w in zip((self.q, self.k), self.weights)]

    def assert_stored(self, by_slot, rows):
        """`by_slot` is a cache with its pages and their tokens first."""
        expected = torch.zeros(PAGES * PAGE, *rows.shape[1:], dtype=torch.float64)
        expected[self.slots[self.slots >= 0].cpu()] = rows.double().cpu()[self.slots.cpu() >= 0]
        expected = encoded(expected / self.scale.item(), FP8) if by_slot.dtype == FP8 else expected.to(BF16)
        assert_matches(by_slot.reshape(expected.shape), expected)


@pytest.mark.parametrize(
    ("name", "arguments", "formula"),
    [
        ("silu_and_mul", (), lambda a, b: F.silu(a).to(BF16) * b),
        ("mul_and_silu", (), lambda a, b: F.silu(b).to(BF16) * a),
        ("gelu_and_mul", (), lambda a, b: F.gelu(a).to(BF16) * b),
        ("gelu_tanh_and_mul", (), lambda a, b: F.gelu(a, approximate="tanh").to(BF16) * b),
        ("silu_and_mul_with_clamp", (1.0,), lambda a, b: F.silu(a.clamp(max=1)).to(BF16) * b.clamp(-1, 1)),
    ],
)
def test_vllms_activations_round_before_the_product(device, name, arguments, formula):
    x, *_ = operands(device)
    out = x.new_empty(2, 7, 64)
    launched(getattr(vllm, name), out, x, *arguments)
    assert_matches(out, formula(*x.double().chunk(2, -1)).to(BF16))


def test_gpt_oss_activation(device):
    x, *_ = operands(device)
    out, gate, up = (
        x.new_empty(2, 7, 64),
        x[..., ::2].double().clamp(max=1),
        x[..., 1::2].double().clamp(-1, 1),
    )
    launched(vllm.swigluoai_and_mul, out, x, limit=1.0)
    assert_matches(out, (gate * torch.sigmoid(1.702 * gate) * (up + 1)).to(BF16))


def test_activations_to_fp8(device):
    x, *_ = operands(device, (9, 256))
    gate, up = x.double().chunk(2, -1)
    out, scale = x.new_empty(9, 128, dtype=FP8), torch.tensor([0.125], device=device)
    launched(vllm.silu_and_mul_quant, out, x, scale)
    assert_matches(out, encoded((F.silu(gate).to(BF16) * up).to(BF16) * 8, FP8))
    found = launched(vllm.silu_and_mul_per_block_quant, x, 64, FP8, scale / 32, True)
    assert_matches(found, quantized(F.silu(gate) * up, FP8, 64, amax_max=448 / 256, scale_min=FLOOR))
    assert found[1].stride() == (1, 9) and found[1].max() == 1 / 256
    found = launched(activation.act_mul_and_fp8_group_quant, x, "gelu", 64, FP8)
    assert_matches(found, quantized(F.gelu(gate) * up, FP8, 64))


def test_vllms_quantisers(device):
    x, *_ = operands(device, (9, 128), torch.float32)
    x[0] = 0
    scale, bound = torch.tensor([[0.03], [2.0]], device=device)
    codes, scales = launched(vllm.scaled_fp8_quant, x, None, 12, bound, True)
    assert len(codes) == len(scales) == 12
    assert_matches((codes[:9], scales[:9]), quantized(x, codes.dtype, amax_max=2.0, scale_min=FLOOR))
    assert_matches(launched(vllm.scaled_fp8_quant, x, scale)[0], encoded(x / scale, FP8))
    whole = x.abs().max()[None] / 448
    assert_matches(launched(vllm.scaled_fp8_quant, x), (encoded(x / whole, FP8), whole))
    assert not launched(vllm.scaled_fp8_quant, x[:1])[0].view(torch.uint8).any()
    assert_matches(launched(vllm.scaled_int8_quant, x)[:2], quantized(x, torch.int8, zero_scale=0.0))
    assert_matches(launched(vllm.scaled_int8_quant, x, scale)[0], encoded(x / scale, torch.int8))
    with pytest.raises(NormError, match="symmetric must be True"):
        vllm.scaled_int8_quant(x, symmetric=False)


def test_rotary_embedding(device):
    s = Step(device)
    expected = s.turned(s.q).to(BF16), s.turned(s.k).to(BF16), s.v.clone()
    launched(vllm.rotary_embedding, s.positions, s.q.flatten(1), s.k, SIZE, s.table, True)
    assert_matches((s.q, s.k, s.v), expected)
    cos, sin = s.table[s.positions, :16].chunk(2, -1)
    back = torch.cat([s.q[..., :16], s.turned(s.q[..., 16:], True, torch.cat([cos, -sin], -1)).to(BF16)], -1)
    launched(vllm.rotary_embedding, s.positions, s.q, None, SIZE, s.table[:, :16], False, 16, True)
    assert_matches(s.q, back)
    with pytest.raises(NormError, match=r"query must have heads of 48 for each of \(5,\) positions"):
        vllm.rotary_embedding(s.positions, s.q, None, 48, s.table, True)


def test_vllms_caches(device):
    s = Step(device)
    keys, values = s.caches(torch.uint8)
    padded = [torch.cat([x, x]) for x in (s.k, s.v)]
    launched(vllm.reshape_and_cache_flash, *padded, keys, values, s.slots, "fp8", s.scale, s.scale)
    s.assert_stored(keys.view(FP8), s.k)
    s.assert_stored(values.view(FP8), s.v)
    for is_interleaved in (False, True):
        keys, values = s.caches(shape=(PAGES, KV_HEADS, SIZE, PAGE))
        keys = keys.view(PAGES, KV_HEADS, -1, PAGE, 8)
        launched(
            vllm.reshape_and_cache, s.k, s.v, keys, values, s.slots, "auto", s.scale, s.scale, is_interleaved
        )
        s.assert_stored(keys.permute(0, 3, 1, 2, 4), s.k)
        runs = values.view(PAGES, KV_HEADS, -1, SIZE, 8 if is_interleaved else PAGE)
        s.assert_stored(runs.permute(0, 2, 4, 1, 3), s.v)
    with pytest.raises(NormError, match=r"kv_cache_dtype must be .* but is 'nvfp4'"):
        vllm.reshape_and_cache_flash(s.k, s.v, *s.caches(), s.slots, "nvfp4", s.scale, s.scale)


def test_vllms_latent_cache(device):
    s = Step(device)
    latent, cache, k_pe = s.random(TOKENS, 48), s.caches(shape=(PAGES, PAGE, 48 + SIZE))[0], s.k[:, 0]
    q, k = s.turned(s.q).to(BF16), s.turned(s.k).to(BF16)[:, 0]
    vllm.concat_and_cache_mla_rope_fused(
        s.positions, s.q, k_pe, latent, s.table, True, s.slots, cache, "auto", s.scale
    )
    assert_matches((s.q, k_pe), (q, k))
    s.assert_stored(cache, torch.cat([latent, k], 1))


def test_vllms_qk_norm_with_a_cache(device):
    s = Step(device)
    keys, values = s.caches()
    sizes = HEADS, KV_HEADS, SIZE, SIZE
    found = vllm.fused_qknorm_rope_cache(
        s.qkv, *s.weights, s.table, s.positions, s.slots, keys, values, *sizes, 1e-6, 1.0
    )
    q, k = (s.turned(x).to(BF16) for x in s.normed(1))
    assert_matches(found, (q.flatten(1), k.flatten(1), s.v.flatten(1)))
    s.assert_stored(keys, k)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_aiters_qk_norm_rope_and_store_is_one_launch(device, is_shuffled):
    s = Step(device)
    (keys, values), out = s.caches(FP8), torch.empty_like(s.q)
    launched(
        aiter.fused_qk_norm_rope_cache_pts_quant_shuffle,
        *(s.qkv, *s.weights, s.table, s.positions, TOKENS, HEADS, KV_HEADS, KV_HEADS, SIZE, True, 1e-6, out),
        *(keys, values, s.slots, s.scale.cpu(), s.scale.cpu(), None, None, False, is_shuffled, PAGE, 16),
    )
    q, k = map(s.turned, s.normed())
    if is_shuffled:
        keys = keys.view(PAGES, KV_HEADS, -1, PAGE, 16).permute(0, 3, 1, 2, 4)
        values = values.view(PAGES, KV_HEADS, -1, SIZE, 16).permute(0, 2, 4, 1, 3)
    assert_matches(out, q.to(BF16))
    s.assert_stored(keys, k.to(BF16))
    s.assert_stored(values, s.v)


@pytest.mark.parametrize(
    ("is_interleaved", "owners"),
    [(False, [0] * 8 + [1] * 5 + [2] * 3), (True, [0, 1, 2] * 3 + [0, 1, 0] * 2 + [0])],
)
def test_three_positions_for_a_token(device, is_interleaved, owners):
    s = Step(device)
    (keys, values), outs = s.caches(), [torch.empty_like(x) for x in (s.q, s.k, s.v)]
    positions = torch.randint(9, (3, TOKENS), device=device)
    aiter.fused_qk_norm_mrope_3d_cache_pts_quant_shuffle(
        *(s.qkv, *s.weights, s.table, positions, TOKENS, HEADS, KV_HEADS, KV_HEADS, SIZE, True, [8, 5, 3]),
        *(
            is_interleaved,
            1e-6,
            outs[0],
            keys,
            values,
            s.slots,
            s.scale,
            s.scale,
            *outs[1:],
            True,
            False,
            0,
            0,
        ),
    )
    angles = torch.stack([s.table[positions[owner], column] for column, owner in enumerate(2 * owners)], 1)
    q, k = (s.turned(x, angles=angles).to(BF16) for x in s.normed())
    assert_matches(tuple(outs), (q, k, s.v))
    s.assert_stored(keys, k)


@pytest.mark.parametrize("is_one_table", [True, False])
def test_aiters_rope_with_a_cache(device, is_one_table):
    s = Step(device)
    (keys, values), halves = s.caches(), [x if is_one_table else x.clone() for x in s.table.chunk(2, -1)]
    arguments = s.q, s.k, s.v, keys, values, s.slots, s.positions
    found = fused_kv_cache.fused_qk_rope_reshape_and_cache(*arguments, *halves, s.scale, s.scale, False, True)
    q, k = (s.turned(x, True).to(BF16) for x in (s.q, s.k))
    assert_matches(found, (q, k, keys, values, torch.zeros_like(q)))
    s.assert_stored(keys, k)
    with pytest.raises(NormError, match="cos and sin must have 16 columns"):
        fused_kv_cache.fused_qk_rope_reshape_and_cache(*arguments, s.table, s.table, None, None, False, True)


def test_aiters_latent_cache(device):
    s = Step(device)
    q_nope, k_nope, k_pe = s.random(3, HEADS, 48), s.random(TOKENS, 1, 48), s.k[:, :1]
    cache = s.caches(FP8, (PAGES * PAGE, 1, 48 + SIZE))[0]
    found = fused_kv_cache.fused_qk_rope_cat_and_cache_mla(
        q_nope, s.q[:3], k_nope, k_pe, cache, s.slots, s.positions, *s.table.chunk(2, -1), s.scale, True, 2
    )
    q, k = s.turned(s.q).to(BF16)[:3], s.turned(k_pe).to(BF16)
    assert_matches(found, (torch.cat([q_nope, q], -1), q[:2], k, torch.zeros_like(q_nope[:2])))
    s.assert_stored(cache, torch.cat([k_nope, k], -1))


def test_the_two_latent_norms(device):
    (q, residual, weight), (k, _, k_weight) = operands(device, (9, 256)), operands(device, (9, 64))
    q_out, k_out, total = map(torch.empty_like, (q, k, q))
    second = {"k": k, "k_weight": k_weight, "k_epsilon": 1e-6, "k_out": k_out}
    launched(aiter.fused_qk_rmsnorm, q_out, None, q, weight, **second)
    assert_matches((q_out, k_out), ((rms(q) * weight).to(BF16), (rms(k) * k_weight).to(BF16)))

    codes, scales = torch.empty_like(q, dtype=FP8), torch.empty(9, 2, device=device)
    options = {"quant_type": aiter.QuantType.per_1x128, "transpose_scale": True, "gemma_norm": True}
    aiter.fused_qk_rmsnorm(
        codes, scales, q, weight, 1e-6, q_out, q_res_out=total, q_residual=residual, **second, **options
    )
    y = rms(q.double() + residual) * (1 + weight.double())
    assert_matches(
        (codes, scales.view(2, 9).T, q_out, total), (*quantized(y, FP8, 128), y.to(BF16), q + residual)
    )
    assert_matches(k_out, (rms(k) * (1 + k_weight.double())).to(BF16))

    launched(aiter.fused_qk_rmsnorm, codes, scales[:, :1], q, weight, quant_type=aiter.QuantType.per_Token)
    assert_matches((codes, scales[:, :1]), quantized(rms(q) * weight, FP8))
    packed, exponents = (torch.empty(9, n, dtype=torch.uint8, device=device) for n in (128, 8))
    launched(aiter.fused_qk_rmsnorm_group_quant, packed.view(FP4), exponents, q, weight, group_size=32)
    assert_matches((codes_of(packed), exponents), mx_quantized(rms(q) * weight, FP4, "round_up"))


def test_heads_are_quantised_as_one_row(device):
    x = operands(device, (3, 7, 64), torch.float32)[0].transpose(0, 1)
    found = launched(fused_fp8_quant.fused_flatten_fp8_group_quant, x, 32, FP8, True)
    assert_matches(found, quantized(x.flatten(1), FP8, 32))
    codes, scales = launched(fused_mxfp4_quant.fused_flatten_mxfp4_quant, x)
    assert_matches((codes_of(codes), scales), mx_quantized(x.flatten(1), FP4, "even"))
    assert found[1].stride() == scales.stride() == (1, 7)


def test_a_gated_norm_to_fp8(device):
    x, z, weight = operands(device, (9, 128))
    function, gate = fused_fp8_quant.fused_rms_gated_fp8_group_quant, F.silu(z.double())
    found = launched(function, x, weight, weight, z, 1e-6, out_dtype=FP8, group_size=64)
    assert_matches(found, quantized((rms(x) * weight + weight) * gate, FP8, 64))
    codes, scales = launched(function, x, weight, None, z, 1e-6, out_dtype=FP8, norm_before_gate=False)
    assert_matches((codes, scales[:, None]), quantized(rms(x * gate) * weight, FP8))
    with pytest.raises(NormError, match="use_ue8m0 is not supported, so it must be False"):
        function(x, weight, None, z, 1e-6, use_ue8m0=True)


@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_unified_attention(device, dtype):
    s = Step(device)
    keys, values = s.random(2, PAGES, PAGE, KV_HEADS, SIZE).to(dtype)
    starts, lengths, pages = (
        torch.tensor(each, device=device) for each in ([0, 1, 5], [20, 9], [[2, 0], [1, 1]])
    )
    out, scales = torch.empty_like(s.q), s.scale.expand(2, KV_HEADS)
    with record_launches() as launches:
        unified_attention(
            s.q, keys, values, out, starts, 4, lengths, 20, 0.2, True, (5, 0), pages, 0, None, scales, scales
        )
    assert launches and all("attention" in launch.kernel for launch in launches)
    for token, (sequence, end) in enumerate([(0, 20), (1, 6), (1, 7), (1, 8), (1, 9)]):
        seen = [
            x.double()[pages[sequence]].flatten(0, 1)[end - 6 : end].transpose(0, 1) for x in (keys, values)
        ]
        k, v = (x.repeat_interleave(2, 0) * (0.25 if dtype == FP8 else 1) for x in seen)
        expected = F.scaled_dot_product_attention(s.q[token, :, None].double(), k, v, scale=0.2)
        assert error(out[token], expected[:, 0]) < 0.01
