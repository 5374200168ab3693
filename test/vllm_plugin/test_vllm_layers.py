"""The plugin on vLLM's own layers: who is paired with whom, and the formats of kernels that need a GPU.

The linear kernels are vLLM's, and only their matrix products are replaced, by a recorder.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_oracle import FP4, assert_matches, codes_of, encoded, mx_quantized, quantized, rms
from vllm._aiter_ops import rocm_aiter_ops
from vllm.config import CompilationMode, VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels.linear.fp8.pytorch import PerTensorTorchFp8LinearKernel
from vllm.model_executor.kernels.linear.fp8.triton import TritonFp8BlockLinearKernel
from vllm.model_executor.kernels.linear.int8.aiter import AiterInt8LinearKernel
from vllm.model_executor.kernels.linear.int8.triton import TritonInt8LinearKernel
from vllm.model_executor.kernels.linear.mxfp4.aiter import AiterMxfp4LinearKernel
from vllm.model_executor.kernels.linear.mxfp8.aiter import AiterTritonMxfp8LinearKernel
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.online.mxfp8 import Mxfp8OnlineLinearMethod
from vllm.model_executor.layers.quantization.utils import quant_utils as keys

from norm_mlir import NormError, record_launches
from norm_mlir.torch import attention
from norm_mlir.torch._vllm.attention import Batch, Implementation
from norm_mlir.torch._vllm.layers import take_layers

WIDTH, BF16, FP8 = 256, torch.bfloat16, torch.float8_e4m3fn
NAMES = ["weight", "weight_scale", "input_scale", "input_zero_point", "azp_adj"]


@pytest.fixture(autouse=True)
def inside_vllm():
    torch.manual_seed(0)
    with set_current_vllm_config(VllmConfig()), torch.no_grad():
        yield


def bare(kind, **attributes):
    """Makes one of vLLM's objects without its constructor, which would ask for a GPU."""
    made = object.__new__(kind)
    if isinstance(made, nn.Module):
        nn.Module.__init__(made)
    vars(made).update(attributes)
    return made


def fp8_kernel(kind, key):
    theirs = SimpleNamespace(use_ue8m0=False, tma_aligned_scales=False, column_major_scales=False)
    config = SimpleNamespace(activation_quant_key=key, out_dtype=BF16)
    return bare(kind, config=config, quant_fp8=theirs, fp8_dtype=FP8, layer_param_names=NAMES[:4])


def int8_kernel(kind):
    config = SimpleNamespace(input_symmetric=True, is_static_input_scheme=False)
    return bare(kind, config=config, layer_param_names=NAMES)


def linear_with(kernel):
    weights = {"weight": torch.empty(WIDTH, WIDTH), "weight_scale": torch.empty(WIDTH, 8, dtype=torch.uint8)}
    options = {"bias": None, "skip_bias_add": False, "return_bias": True, "input_scale": torch.tensor([0.02])}
    return bare(
        ReplicatedLinear, quant_method=bare(Mxfp8OnlineLinearMethod, kernel=kernel), **weights, **options
    )


def take(model, mode=CompilationMode.NONE, lora=None, **fusions):
    passes = dict.fromkeys(("fuse_norm_quant", "fuse_act_quant", "fuse_allreduce_rms"), False) | fusions
    compilation = SimpleNamespace(mode=mode, pass_config=SimpleNamespace(**passes))
    return list(take_layers(model, SimpleNamespace(compilation_config=compilation, lora_config=lora)))


class Mlp(nn.Module):
    def __init__(self, make_kernel):
        super().__init__()
        self.up, self.act, self.down = linear_with(make_kernel()), SiluAndMul(), linear_with(make_kernel())

    def forward(self, x, both):
        self.up(x)
        x = self.act(both)
        x, _ = self.down(x)
        return x


class Layer(nn.Module):
    def __init__(self, make_kernel=lambda: int8_kernel(AiterInt8LinearKernel), norm=RMSNorm):
        super().__init__()
        self.norm, self.mlp = norm(WIDTH).to(BF16), Mlp(make_kernel)
        self.norm.weight.normal_()

    def forward(self, x, residual, both):
        if residual is None:
            residual, x = x, x
            x = self.norm(x)
        else:
            x, residual = self.norm(x, residual)
        return self.mlp(x, both), residual


def as_mxfp4(y):
    return mx_quantized(y, FP4, "even")


FORMATS = {
    "static fp8": (
        lambda: fp8_kernel(PerTensorTorchFp8LinearKernel, keys.kFp8StaticTensorSym),
        (PerTensorTorchFp8LinearKernel, "apply_scaled_mm", lambda self, A, As, **_: (A, As)),
        lambda y: (encoded(y.float() * 50, FP8), torch.tensor([0.02])),
    ),
    "block fp8": (
        lambda: fp8_kernel(TritonFp8BlockLinearKernel, keys.kFp8Dynamic128Sym),
        (TritonFp8BlockLinearKernel, "apply_block_scaled_mm", lambda self, A, As, **_: (A, As)),
        lambda y: quantized(y, FP8, 128),
    ),
    "int8": (
        lambda: int8_kernel(AiterInt8LinearKernel),
        (rocm_aiter_ops, "w8a8_gemm", lambda x, w, scales, *_: (x, scales)),
        lambda y: quantized(y, torch.int8),
    ),
    "int8 with Triton": (
        lambda: int8_kernel(TritonInt8LinearKernel),
        (torch.ops.vllm, "int8_scaled_mm_func", lambda x, w, scales, *_: (x, scales)),
        lambda y: quantized(y, torch.int8),
    ),
    "MXFP8": (
        lambda: bare(AiterTritonMxfp8LinearKernel),
        (rocm_aiter_ops, "triton_mxfp8_gemm", lambda x, scales, *_: (x, scales)),
        lambda y: mx_quantized(y, FP8, "round_up"),
    ),
    "MXFP4": (
        lambda: bare(AiterMxfp4LinearKernel, use_asm_gemm=False, out_dtype=BF16),
        (rocm_aiter_ops, "mxfp4_gemm_dynamic_quant", lambda x, *others: (codes_of(x), others[-1])),
        as_mxfp4,
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_rows_reach_the_product_ready_quantised(monkeypatch, name):
    make_kernel, (owner, product, operands), expected = FORMATS[name]
    seen = []

    def record(*arguments, **keywords):
        seen.append(operands(*arguments, **keywords))
        return torch.zeros(9, WIDTH, dtype=BF16)

    monkeypatch.setattr(owner, product, record, raising=False)
    layer, label = Layer(make_kernel), name.removesuffix(" with Triton")
    assert take(layer) == [f"norm to {label}", f"SwiGLU to {label}"]
    x, residual, gate, up = torch.randn(4, 9, WIDTH, dtype=BF16)
    with record_launches() as launches:
        _, total = layer(x, residual, torch.cat([gate, up], -1))
    assert len(launches) == 2 and torch.equal(total, x + residual)
    assert_matches(seen[0], expected(rms(x.double() + residual).to(BF16) * layer.norm.weight))
    assert_matches(seen[1], expected(F.silu(gate) * up))


def test_gemmas_norm_keeps_its_offset(monkeypatch):
    monkeypatch.setattr(rocm_aiter_ops, "w8a8_gemm", lambda x, w, scales, *_: x * scales)
    layer, x = Layer(norm=GemmaRMSNorm), torch.randn(9, WIDTH, dtype=BF16)
    expected = layer.norm(x)
    assert "norm to int8" in take(layer)
    assert (layer.mlp.up(layer.norm(x))[0] - expected).abs().max() < expected.abs().max() / 127


class ReadsItTwice(Layer):
    def forward(self, x, both):
        x = self.norm(x)
        return self.mlp(x, both) + x


class ReadsItOnOnePath(Layer):
    def forward(self, x, both):
        y = self.norm(x)
        if len(x) < 4:
            return y
        return self.mlp(y, both)


class ReadsItInALoop(Layer):
    def forward(self, x, both):
        y = self.norm(x)
        for _ in range(2):
            x = x + y
        return self.mlp(y, both)


class NormsAfterwards(Layer):
    def forward(self, x, both):
        return x + self.norm(self.mlp(x, both))


class GivesTheSum(Layer):
    def forward(self, x, residual, both):
        y, total = self.norm(x, residual)
        return self.mlp(total, both), y


class LendsItsNorm(Layer):
    def forward(self, x, both):
        return self.mlp(self.norm(x), both), list(map(self.norm, both))


@pytest.mark.parametrize(
    "kind", [ReadsItTwice, ReadsItOnOnePath, ReadsItInALoop, NormsAfterwards, GivesTheSum, LendsItsNorm]
)
def test_a_norm_with_another_reader_stays_unquantised(kind):
    assert take(kind()) == ["norm", "SwiGLU to int8"]


def test_adapters_and_transforms_keep_their_rows():
    assert take(Layer(), lora=object()) == ["norm"]
    layer = Layer()
    layer.mlp.up.requires_unquantized_input = True
    assert take(layer) == ["norm", "SwiGLU to int8"]


def test_vllms_own_fusions_are_not_displaced():
    compiled, left = CompilationMode.VLLM_COMPILE, "left to vLLM's own fusion"
    both = {"fuse_norm_quant": True, "fuse_act_quant": True}
    layer = Layer(FORMATS["block fp8"][0])
    methods = layer.norm._forward_method, layer.mlp.act
    assert take(layer, compiled, **both) == [f"norm to block fp8, {left}", f"SwiGLU to block fp8, {left}"]
    assert (layer.norm._forward_method, layer.mlp.act) == methods
    assert take(Layer(), compiled, **both) == ["norm to int8", "SwiGLU to int8"]  # vLLM has none for int8.
    assert take(Layer(), compiled, fuse_allreduce_rms=True) == [f"norm to int8, {left}", "SwiGLU to int8"]


def test_the_backend_with_an_fp8_cache_and_padded_tokens():
    backend = Implementation(4, 32, 0.2, 2, kv_cache_dtype="fp8")
    layer = SimpleNamespace(_k_scale=torch.tensor(0.5), _v_scale=torch.tensor(0.25))
    q, k, v = torch.randn(8, 8, 32, dtype=BF16).split([4, 2, 2], 1)
    cache, out = torch.zeros(3, 2, 16, 64, dtype=torch.uint8), torch.zeros(8, 4, 32, dtype=BF16)
    backend.do_kv_cache_update(layer, k, v, cache, torch.arange(32, 37))
    batch = Batch(5, torch.tensor([0, 5, 5]), torch.tensor([5, 0]), torch.tensor([[2], [0]]))
    backend.forward(layer, q, k, v, cache, batch, out)
    stored = [(x[None, :5] / scale).to(FP8).to(BF16) * scale for x, scale in ((k, 0.5), (v, 0.25))]
    torch.testing.assert_close(out[:5], attention(q[None, :5], *stored, scale=0.2, causal=True)[0])
    with pytest.raises(NormError, match="NORM_MLIR has no ALiBi"):
        Implementation(4, 32, 0.2, 2, [1.0] * 4)
