"""Makes a model's norms and SwiGLUs quantise for the linear layer that is their only reader."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import CompilationMode
from vllm.model_executor.layers import linear as linears
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fusion.fused_act_quant import _FUSED_ACT_QUANT
from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.models.transformers.fusers.glu import ActAndMulQuant
from vllm.model_executor.models.transformers.fusers.rms_norm import TPAwareGemmaRMSNorm, TPAwareRMSNorm

from norm_mlir.torch import gated_activation, rms_norm
from norm_mlir.torch._vllm.dataflow import MODULE, Value, flow_of
from norm_mlir.torch._vllm.formats import Format, format_of

_OFFSETS = {RMSNorm: 0.0, TPAwareRMSNorm: 0.0, GemmaRMSNorm: 1.0, TPAwareGemmaRMSNorm: 1.0}
_PLAIN_LINEARS = (linears.ReplicatedLinear, linears.ColumnParallelLinear, linears.RowParallelLinear)
_MERGED_LINEARS = (linears.QKVParallelLinear, linears.MergedColumnParallelLinear)


def norm_options(norm: Any) -> dict[str, Any] | None:
    """Returns the keywords with which `rms_norm` rounds as `norm` does, if that is one of vLLM's own."""
    if type(norm) not in _OFFSETS or getattr(norm, "variance_size_override", None) is not None:
        return None
    is_rounded = not _OFFSETS[type(norm)] and norm.has_weight and norm.weight.dtype != torch.float32
    rounding = norm.weight.dtype if is_rounded else None
    return {
        "eps": norm.variance_epsilon,
        "weight_offset": _OFFSETS[type(norm)],
        "round_before_weight": rounding,
    }


@dataclass
class _Norm:
    """Computes one of vLLM's norms, in the format that `linear` takes if there is one."""

    norm: Any
    options: dict[str, Any]
    format: Format | None = None
    linear: Any = None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Any:
        options = dict(self.options, **(self.format.options(self.linear) if self.format else {}))
        if residual is not None:
            options.update(residual=residual, residual_dtype=x.dtype, round_sum=False)
        weight = self.norm.weight.data if getattr(self.norm, "has_weight", True) else None
        found = rms_norm(x, weight, dtype=x.dtype, **options)
        if not self.format:
            return found
        results = list(found) if isinstance(found, tuple) else [found]
        y = self.format.record(self.linear, results, x.dtype, x.shape)
        return y if residual is None else (y, results[0])


@dataclass
class _Destination:
    """Holds a linear layer, so that a module can refer to it without owning its weights."""

    linear: Any
    format: Format


class _SwiGLU(nn.Module):
    def __init__(self, destination: _Destination) -> None:
        super().__init__()
        self.destination = destination

    def forward(self, x: Tensor, linear: nn.Module | None = None) -> Any:
        """vLLM's Transformers backend also passes the linear layer."""
        linear, format_ = self.destination.linear, self.destination.format
        found = gated_activation(x, round_activation=True, dtype=x.dtype, **format_.options(linear))
        results = list(found) if isinstance(found, tuple) else [found]
        return format_.record(linear, results, x.dtype, torch.Size([*x.shape[:-1], x.shape[-1] // 2]))


def take_layers(model: nn.Module, config: Any) -> Iterator[str]:
    """Changes the norms and SwiGLUs of `model`, and yields what became of each."""
    is_compiled = config.compilation_config.mode != CompilationMode.NONE
    has_passes = config.compilation_config.mode == CompilationMode.VLLM_COMPILE
    passes = config.compilation_config.pass_config
    # An adapter, and some of the batch-invariant layers, need the rows as they were.
    quantizes = config.lora_config is None and not envs.VLLM_BATCH_INVARIANT
    holders = Counter(child for parent in model.modules() for child in parent._modules.values())
    for parent in list(model.modules()):
        for name, child in dict[str, Any](parent._modules).items():
            options, is_swiglu = norm_options(child), _is_swiglu(child)
            if not is_swiglu and (options is None or "forward" in vars(child)):
                continue
            linear = _linear_after(parent, name) if quantizes and (is_swiglu or holders[child] == 1) else None
            format_ = None if linear is None else format_of(linear)
            what = "SwiGLU" if is_swiglu else "norm"
            if format_ and _is_fused_by_vllm(is_swiglu, linear, format_, passes if has_passes else None):
                yield f"{what} to {format_.name}, left to vLLM's own fusion"
            elif format_:
                format_.open_layer()
                if options:
                    child._forward_method = _Norm(child, options, format_, linear)
                else:
                    setattr(parent, name, _SwiGLU(_Destination(linear, format_)))
                yield f"{what} to {format_.name}"
            elif options and not is_compiled:
                child._forward_method = _Norm(child, options)
                yield what


def _is_swiglu(module: Any) -> bool:
    return type(module.act if type(module) is ActAndMulQuant else module) is SiluAndMul


def _is_fused_by_vllm(is_swiglu: bool, linear: Any, format_: Format, passes: Any) -> bool:
    """Returns whether vLLM has a fusion here that ours would hide. `passes` is None if it runs none."""
    if is_swiglu:
        has_pattern = format_.name in ("static fp8", "block fp8")
        is_in_model = (SiluAndMul, get_input_quant_key(linear)) in _FUSED_ACT_QUANT
        return is_in_model or bool(passes and passes.fuse_act_quant and has_pattern)
    has_pattern = format_.name in ("static fp8", "per-token fp8", "block fp8")
    return bool(passes and (passes.fuse_allreduce_rms or (passes.fuse_norm_quant and has_pattern)))


def _linear_after(parent: nn.Module, name: str) -> Any:
    """Returns the linear layer that alone reads what the submodule `name` returns, if there is one."""
    if type(parent._modules[name]) is ActAndMulQuant:  # vLLM adds it only where the last layer reads it.
        return _only([each for each in parent.children() if isinstance(each, linears.RowParallelLinear)])
    flow = flow_of(parent)
    # A norm that is given a residual also returns the sum.
    results = [
        call.item(0) if len(call.operands) > 1 else call for call in (flow.calls(name) if flow else ())
    ]
    return _only([result and _linear_reading(parent, result) for result in results])


def _linear_reading(owner: nn.Module, value: Value) -> Any:
    found: list[Any] = []
    for reader, slot in value.readers:
        child = _submodule(owner, reader.name) if reader.kind == MODULE else None
        if child is None or child._forward_pre_hooks or isinstance(child, linears.LinearBase):
            found.append(child if child is not None and _takes_records(child) else None)
        else:
            flow = flow_of(child)
            argument = flow.arguments.get(slot) if flow else None
            found.append(argument and _linear_reading(child, argument))
    return _only(found)


def _submodule(owner: nn.Module, name: str) -> Any:
    """Also finds the layer into which the Transformers backend has merged a projection of that name."""
    if hasattr(owner, name) or "forward" not in vars(owner):
        return owner._modules.get(name)
    return _only([each for each in owner.children() if isinstance(each, _MERGED_LINEARS)])


def _takes_records(linear: Any) -> bool:
    is_plain = type(linear).forward in [each.forward for each in _PLAIN_LINEARS]
    return is_plain and not linear._forward_pre_hooks and getattr(linear, "input_is_parallel", True)


def _only(found: list[Any]) -> Any:
    return found[0] if len(set(found)) == 1 else None
