"""Finds the format in which a linear layer can take its rows ready-quantised, and makes it take them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm._aiter_ops import rocm_aiter_ops
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearKernel
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.kernels.linear.int8.aiter import AiterInt8LinearKernel
from vllm.model_executor.kernels.linear.int8.triton import TritonInt8LinearKernel
from vllm.model_executor.kernels.linear.mxfp4.aiter import AiterMxfp4LinearKernel
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, get_input_quant_key
from vllm.model_executor.layers.quantization.utils import quant_utils as keys

from norm_mlir.compat.vllm._formats import QMAX, STATIC, dynamic
from norm_mlir.torch import Quant

_PASS_ON = {
    *("Fp8LinearMethod", "Fp8PerTensorOnlineLinearMethod", "Fp8PerBlockOnlineLinearMethod"),
    *("Fp8PtpcOnlineLinearMethod", "Mxfp4OnlineLinearMethod", "Mxfp8OnlineLinearMethod"),
    *("CompressedTensorsLinearMethod", "CompressedTensorsW8A8Fp8", "CompressedTensorsW8A8Int8"),
    *("CompressedTensorsW8A8Mxfp8", "CompressedTensorsW4A4Mxfp4"),
    *("QuarkLinearMethod", "QuarkW8A8Fp8", "QuarkW8A8Fp8PerBlock", "QuarkW8A8Int8", "QuarkOCP_MX"),
}
"""vLLM's quantisation methods and schemes that hand a layer's input to its kernel without looking at it."""


class Quantized(QuantizedActivation):
    """vLLM's record of quantised rows, with the `shape` that transformers' attention asks its input for."""

    @property
    def shape(self) -> Any:
        return self.orig_shape


@dataclass(frozen=True)
class Format:
    name: str
    key: Any
    quant: Quant
    open_layer: Callable[[], None] = lambda: None
    """Makes the layer accept this format, if it does not already."""

    def options(self, linear: torch.nn.Module) -> dict[str, Any]:
        """Returns the keywords with which a function of `norm_mlir.torch` gives this format."""
        return {"quant": self.quant, "scale": linear.input_scale if self.key.scale.static else None}

    def record(self, linear: Any, results: list[Any], dtype: torch.dtype, shape: Any) -> Quantized:
        """Takes the codes and their scales from the front of `results`, and returns them as vLLM's record."""
        codes = results.pop(0)
        scales = linear.input_scale if self.key.scale.static else results.pop(0)
        return Quantized(codes, scales.view(torch.uint8) if self.quant.mx else scales, dtype, shape, self.key)


def format_of(linear: torch.nn.Module) -> Format | None:
    """Returns the format to which `linear` quantises its input, if it can skip that and we can do it."""
    owners = [
        each for name in ("quant_method", "scheme") if (each := getattr(linear, name, None)) is not None
    ]
    kernels = [each for owner in owners for each in vars(owner).values() if isinstance(each, LinearKernel)]
    is_open = get_input_quant_key(linear) is not None
    if len(kernels) != 1 or not (is_open or all(type(owner).__name__ in _PASS_ON for owner in owners)):
        return None
    if (
        getattr(linear, "requires_unquantized_input", False)
        or getattr(linear, "input_scale_ub", None) is not None
    ):
        return None
    (kernel,) = kernels
    if isinstance(kernel, Fp8LinearKernel | Fp8BlockLinearKernel):
        return _fp8(kernel, is_open)
    key = kernel.input_quant_key()
    # Only the kernels that read plain scales have this method. The others want them swizzled.
    if key == keys.kMxfp8Dynamic and hasattr(kernel, "supports_quantized_input"):
        quant = Quant(torch.float8_e4m3fn, mx=True)
        return Format("MXFP8", key, quant) if kernel.supports_quantized_input(linear) else None
    int8 = functools.partial(Format, "int8", keys.kInt8DynamicTokenSym, Quant(torch.int8, zero_scale=0.0))
    if key == keys.kInt8DynamicTokenSym:
        return int8()
    if type(kernel) in _INT8 and kernel.config.input_symmetric and not kernel.config.is_static_input_scheme:
        return int8(functools.partial(_accept, kernel, _INT8[type(kernel)]))
    if type(kernel) is AiterMxfp4LinearKernel and not kernel.use_asm_gemm:
        quant = Quant(torch.float4_e2m1fn_x2, mx=True, scale_rule="even")
        return Format("MXFP4", keys.kMxfp4Dynamic, quant, functools.partial(_accept, kernel, _aiter_mxfp4))
    return None


def _fp8(kernel: Any, is_open: bool) -> Format | None:
    """vLLM's two base classes take any format that `input_quant_key` names, though few kernels name one."""
    key, theirs = kernel.config.activation_quant_key, kernel.quant_fp8
    is_plain = type(kernel).apply_weights in (
        Fp8LinearKernel.apply_weights,
        Fp8BlockLinearKernel.apply_weights,
    )
    if not is_open and not (is_plain and getattr(kernel, "apply_input_quant", True)):
        return None

    def open_layer() -> None:
        kernel.input_quant_key = _Constant(key)

    if key == keys.kFp8StaticTensorSym:
        return Format("static fp8", key, STATIC[key.dtype], open_layer)
    if key == keys.kFp8DynamicTokenSym:
        return Format("per-token fp8", key, dynamic(key.dtype), open_layer)
    if key == keys.kFp8Dynamic128Sym and not (theirs.use_ue8m0 or theirs.tma_aligned_scales):
        layout: Any = "column_major" if theirs.column_major_scales else "row_major"
        quant = Quant(key.dtype, group_size=128, qmax=QMAX[key.dtype], amax_min=1e-10, scale_layout=layout)
        return Format("block fp8", key, quant, open_layer)
    return None


@dataclass
class _Constant:
    value: Any

    def __call__(self) -> Any:
        return self.value


@dataclass
class _Accepting:
    """Stands for the `apply_weights` of a kernel that always quantises, and skips to its product."""

    kernel: Any
    product: Callable[..., Any]

    def __call__(self, layer: torch.nn.Module, x: Any, bias: torch.Tensor | None = None) -> Any:
        if isinstance(x, QuantizedActivation):
            return self.product(self.kernel, layer, x, bias)
        return type(self.kernel).apply_weights(self.kernel, layer, x, bias)


def _accept(kernel: Any, product: Callable[..., Any]) -> None:
    kernel.apply_weights = _Accepting(kernel, product)


def _triton_int8(kernel: Any, layer: Any, x: Any, bias: Any) -> Any:
    weight, scales, *_ = kernel._get_layer_params(layer)
    return torch.ops.vllm.int8_scaled_mm_func(x.data, weight, x.scale, scales, x.orig_dtype, bias, None, None)


def _aiter_int8(kernel: Any, layer: Any, x: Any, bias: Any) -> Any:
    weight, scales, *_ = kernel._get_layer_params(layer)
    return rocm_aiter_ops.w8a8_gemm(x.data, weight.t(), x.scale, scales, bias, x.orig_dtype)


def _aiter_mxfp4(kernel: Any, layer: Any, x: Any, bias: Any) -> Any:
    y = rocm_aiter_ops.mxfp4_gemm_dynamic_quant(
        x.data, layer.weight, layer.weight_scale, False, kernel.out_dtype, x.scale
    )
    return y if bias is None else y + bias


_INT8 = {TritonInt8LinearKernel: _triton_int8, AiterInt8LinearKernel: _aiter_int8}
