"""The vLLM drop-ins against vLLM's conventions, stated in plain PyTorch."""

import pytest
import torch
from compat_harness import BF16, FP8, launched, operands, row
from pytorch.torch_harness import on_each_device
from torch_oracle import assert_matches, encoded, quantized, rms, rope

from norm_mlir import NormError, record_launches
from norm_mlir.compat import vllm
from norm_mlir.lowering.backends.base import Backend

FNUZ = torch.float8_e4m3fnuz
LIMITS = {
    torch.int8: {"scale_min": 2.0**-23},
    FP8: {"scale_min": 1 / (512 * 448)},
    FNUZ: {"scale_min": 1 / (512 * 224), "qmax": 224},
}


def as_llama_rounds(total, weight):
    return rms(total).to(weight.dtype) * weight


@on_each_device
def test_rms_norm(device):
    x, _, weight = operands(device)
    out = torch.empty_like(x)
    assert launched(vllm.rms_norm, out, x, weight, 1e-6) is None
    assert_matches(out, (rms(x) * weight).to(BF16))
    launched(vllm.rms_norm, out, x, None, 0.5)
    assert_matches(out, rms(x, 0.5).to(BF16))
    launched(vllm.rms_norm, out, x, by_batch := torch.stack([weight, -weight]), 1e-6)
    assert_matches(out, (rms(x) * by_batch[:, None]).to(BF16))


@on_each_device
def test_fused_add_rms_norm(device):
    x, residual, weight = operands(device)
    total = x + residual
    assert launched(vllm.fused_add_rms_norm, x, residual, weight, 1e-6) is None
    assert_matches((x, residual), ((rms(total) * weight).to(BF16), total))


@pytest.mark.parametrize(("dtype", "qmax"), [(FP8, 448), (FNUZ, 224)], ids=str)
@on_each_device
def test_static_fp8(dtype, qmax, device):
    x, residual, weight = operands(device)
    result, scale, total = torch.empty_like(x, dtype=dtype), torch.tensor(0.009, device=device), x + residual

    def expected(summed):
        return encoded((rms(summed) * weight).to(BF16).double() / scale, dtype, qmax)

    launched(vllm.rms_norm_static_fp8_quant, result, x, weight, scale, 1e-6)
    assert torch.equal(result.cpu().float(), expected(x).float())
    launched(vllm.fused_add_rms_norm_static_fp8_quant, result, x, residual, weight, scale, 1e-6)
    assert torch.equal(result.cpu().float(), expected(total).float()) and torch.equal(residual, total)


@pytest.mark.parametrize(("dtype", "adds"), [(torch.int8, True), (FP8, False), (FNUZ, True)], ids=str)
@on_each_device
def test_per_token(dtype, adds, device):
    x, residual, weight = operands(device)
    x[0, 3] = residual[0, 3] = 0
    total = x.float() + residual * adds
    found = launched(
        vllm.rms_norm_dynamic_per_token_quant, x, weight, 1e-6, dtype, None, residual if adds else None
    )
    codes, scales = quantized(as_llama_rounds(total, weight), dtype, **LIMITS[dtype])
    assert_matches(found, (codes, scales.view(14, 1)))
    assert not adds or torch.equal(residual, total.to(BF16))


@pytest.mark.parametrize(
    ("shape", "transposed", "alignment", "scale_shape", "strides"),
    [
        ((2, 7, 128), False, 0, (14, 2), (2, 1)),
        ((2, 7, 128), True, 0, (14, 2), (1, 14)),
        ((2, 7, 128), True, 4, (2, 7, 2), (16, 1, 8)),
        ((7, 128), True, 4, (7, 2), (1, 8)),
    ],
)
@on_each_device
def test_per_block(shape, transposed, alignment, scale_shape, strides, device):
    x, residual, weight = operands(device, shape)
    total, bound = x.float() + residual, torch.tensor(3.0, device=device)
    arguments = (x, weight, 1e-6, FP8, [1, 64], bound, residual, transposed, alignment)
    found = launched(vllm.rms_norm_per_block_quant, *arguments)
    codes, scales = quantized(as_llama_rounds(total, weight), FP8, 64, amax_max=3.0, **LIMITS[FP8])
    assert_matches((*found, residual), (codes, scales.view(scale_shape), total.to(BF16)))
    assert found[1].stride() == strides


@on_each_device
def test_the_kernel_reads_scale_ub_so_a_new_value_compiles_nothing(device, monkeypatch):
    x, weight, bound = (
        torch.randn(3, 256, device=device),
        torch.ones(256, device=device),
        torch.ones(1, device=device),
    )
    vllm.rms_norm_dynamic_per_token_quant(x, weight, 1e-6, FP8, bound)
    monkeypatch.setattr(torch.Tensor, "item", lambda _: pytest.fail("the host read a tensor"))
    monkeypatch.setattr(Backend, "optimise", lambda *_: pytest.fail("a kernel was compiled"))
    for value, scale in ((0.5, 0.5 / 448), (-1.0, 1 / (512 * 448))):
        bound.data.fill_(value)
        with record_launches() as launches:
            _, scales = vllm.rms_norm_dynamic_per_token_quant(x, weight, 1e-6, FP8, bound)
        assert scales.flatten().tolist() == pytest.approx([scale] * 3)
        assert all(bound.data_ptr() in launch.arguments for launch in launches) and launches


@pytest.mark.parametrize(("head", "rotary", "is_neox"), [(128, 128, True), (96, 48, False)])
@on_each_device
def test_fused_qk_norm_rope(head, rotary, is_neox, device):
    (_, qkv, _), (table, _, q_weight) = operands(device, (5, 8 * head)), operands(device, (40, head))
    table, k_weight = table[:, :rotary], q_weight.flip(0)
    positions = torch.tensor([3, 39, 0, 3, 17], device=device)
    q, k, v = qkv.clone().view(5, 8, head).split([4, 2, 2], 1)
    turned = rope(torch.cat([rms(q) * q_weight, rms(k) * k_weight], 1), table[positions], not is_neox)
    launched(vllm.fused_qk_norm_rope, qkv, 4, 2, 2, head, 1e-6, q_weight, k_weight, table, is_neox, positions)
    assert_matches(qkv[:, : 6 * head], turned.flatten(1).to(BF16))
    assert torch.equal(qkv[:, 6 * head :], v.flatten(1))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        vllm.fused_qk_norm_rope(qkv, 4, 2, 2, head, 1e-6, q_weight, k_weight, table, is_neox, positions)
    views = {"view", "narrow", "slice", "as_strided", "unsqueeze"}
    assert {event.name[6:] for event in profile.events() if event.name.startswith("aten::")} <= views


@pytest.mark.parametrize("weight_dtype", [BF16, torch.float32, torch.float16], ids=str)
@on_each_device
def test_ir_ops(weight_dtype, device):
    x, residual, weight = operands(device)
    weight, total, kept = weight.to(weight_dtype), x.float() + residual, residual.clone()
    assert_matches(launched(vllm.ir.ops.rms_norm, x, weight, 1e-6), as_llama_rounds(x, weight).to(BF16))
    found = launched(vllm.ir.ops.fused_add_rms_norm, x, residual, weight, 1e-6)
    assert_matches((*found, residual), (as_llama_rounds(total, weight).to(BF16), total.to(BF16), kept))


@on_each_device
def test_variance_size(device):
    x, residual, weight = operands(device)
    x[0, 0, 100] = torch.inf

    def normalized(total):
        return (total / (total[..., :40].double().square().mean(-1, keepdim=True) + 0.5).sqrt()).to(BF16)

    found = launched(vllm.ir.ops.rms_norm, x, None, 0.5, 40)
    assert_matches(found.nan_to_num(posinf=1), normalized(x).nan_to_num(posinf=1))
    total = x.nan_to_num_(posinf=1).float() + residual
    found = launched(vllm.ir.ops.fused_add_rms_norm, x, residual, weight, 0.5, 40)
    assert_matches(found, (normalized(total) * weight, total.to(BF16)))


@on_each_device
def test_which_sum_is_normalised(device):
    x, residual, ones = row(device, 1, 2, 3, 4), row(device, 2**-8, 0, 0, 0), row(device, 1, 1, 1, 1)[0]
    assert launched(vllm.ir.ops.fused_add_rms_norm, x, residual, ones, 1e-6)[0][0, 0] == 0.3671875
    launched(vllm.fused_add_rms_norm, x, residual, ones, 1e-6)
    assert x[0, 0] == 0.365234375
    launched(vllm.fused_add_rms_norm, ones[None].clone(), residual.fill_(3 / 512), ones, 1e-6)
    assert residual[0, 0] == 1.0078125


@on_each_device
def test_which_op_rounds_before_the_weight(device):
    x, weight = row(device, 1, 2, 3, 5), row(device, 7, 7, 7, 7)[0]
    assert launched(vllm.ir.ops.rms_norm, x, weight, 1e-6)[0, :2].tolist() == [2.25, 4.5]
    launched(vllm.rms_norm, x, x, weight, 1e-6)
    assert x[0, :2].tolist() == [2.234375, 4.46875]


@on_each_device
def test_int8_rounds_to_nearest(device):
    x = row(device, 1, 2, 3, 5, dtype=torch.float32)
    assert launched(vllm.rms_norm_dynamic_per_token_quant, x, x[0] / x[0], 1e-6, torch.int8)[0][0, 1] == 51


@on_each_device
def test_the_ops_trace(device):
    def block(x, residual, weight, positions):
        vllm.fused_add_rms_norm(x, residual, weight, 1e-6)
        vllm.fused_qk_norm_rope(
            x, 2, 1, 1, 32, 1e-6, weight[:32], weight[32:64], weight.view(4, 32), True, positions
        )
        return (
            *vllm.rms_norm_per_block_quant(x, weight, 1e-6, FP8, [1, 64], None, residual, True, 4),
            x,
            residual,
        )

    positions = torch.arange(4, device=device)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    assert_matches(*(each(*operands(device, (4, 128)), positions) for each in (compiled, block)))


X, W = torch.ones(2, 8), torch.ones(8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vllm.rms_norm(None, X, W, 0), "out must be a torch tensor, but is None"),
        (lambda: vllm.rms_norm_static_fp8_quant(X, X, W, W[0], 0), "result must .* but has torch.float32"),
        (
            lambda: vllm.rms_norm_dynamic_per_token_quant(X, W, 0, BF16),
            "quant_dtype .* but is torch.bfloat16",
        ),
        (lambda: vllm.rms_norm_dynamic_per_token_quant(X, W, 0, FP8, W), r"scale_ub .* has shape \(8,\)"),
        (lambda: vllm.rms_norm_per_block_quant(X, W, 0, FP8, [2, 4]), r"group_size .* but is \[2, 4\]"),
        (lambda: vllm.rms_norm_per_block_quant(X, W, 0, FP8, [1, 3]), "3 does not divide x's row length 8"),
        (lambda: vllm.rms_norm_per_block_quant(X, W, 0, FP8, [1, 4], tma_alignment=8), "0 or 4, but is 8"),
        (lambda: vllm.rms_norm_per_block_quant(W, W, 0, FP8, [1, 4], None, None, True, 4), r"axes .* \(8,\)"),
        (lambda: vllm.fused_qk_norm_rope(X, 1, 1, 1, 4, 0, W, W, X, True, W), r"\(1, 1, 1\) heads of 4"),
        (lambda: vllm.ir.ops.rms_norm(X, W, 0, 9), "variance_size must be .* but is 9"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(NormError, match=message):
        call()


def test_the_functional_ops_have_gradients_except_with_variance_size():
    x, residual, weight = operands("cpu")
    assert vllm.ir.ops.fused_add_rms_norm(x, residual, weight.requires_grad_(), 1e-6)[0].requires_grad
    with pytest.raises(NormError, match="weight needs a gradient"):
        vllm.ir.ops.rms_norm(x, weight, 1e-6, variance_size=64)
