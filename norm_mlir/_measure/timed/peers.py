"""Loads each peer library, and adapts its functions to the variants that it supports."""

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch

from norm_mlir._measure.timed import backward_peers, paged_cache
from norm_mlir._measure.timed.formulas import Formula, evaluate
from norm_mlir._measure.timed.operands import Binder, Tensors, packed_qkv
from norm_mlir._measure.timed.timing import Call
from norm_mlir._measure.variants import HEAD, Variant, key_heads
from norm_mlir.dialect.types import E4M3, E4M3_FNUZ, I8
from norm_mlir.torch._execution.arrays import DTYPES

Peer = Callable[[Variant], Binder | None]
"""Returns the binder of a library's kernel for a variant, or None if the library has no such kernel."""


def in_place_on_qkv(function: Callable[..., Any], operands: Tensors) -> Call:
    x, *others = operands
    return partial(function, packed_qkv(x)[:, : x.shape[1]], *others)


def _plain(variant: Variant, function: Callable[..., Any]) -> Binder:
    if variant.stores:
        return partial(paged_cache.with_cache, function)
    return (
        partial(in_place_on_qkv, function) if variant.rope else lambda operands: partial(function, *operands)
    )


def _writing(results: Tensors, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Call:
    """Returns a call that runs `function`, which writes into `results`, and then returns those."""

    def call() -> Tensors:
        function(*arguments, **keywords)
        return results

    return call


def _is_rmsnorm(variant: Variant) -> bool:
    return variant.has_weight and not (
        variant.centred or variant.rope or variant.post_norm or variant.backward
    )


def _is_add_static(variant: Variant) -> bool:
    return _is_rmsnorm(variant) and variant.add and variant.static and variant.codes is not I8


def _codes_like(x: torch.Tensor, variant: Variant) -> torch.Tensor:
    return torch.empty_like(x, dtype=DTYPES[variant.codes] if variant.codes else None)


def _in_pytorch(formula: Formula) -> Callable[..., Any]:
    function = partial(evaluate, formula)
    return partial(paged_cache.in_pytorch, function) if formula.variant.stores else function


def _eager(variant: Variant) -> Binder:
    if variant.backward:
        return partial(backward_peers.eager, variant)
    if variant.name == "rmsnorm":  # Directly, so that the wall time is that of PyTorch alone.
        return lambda given: partial(
            torch.nn.functional.rms_norm, given[0], given[1].shape, given[1], variant.eps
        )
    return _plain(variant, _in_pytorch(Formula.of(variant, native=True)))


def _inductor(mode: str | None, variant: Variant) -> Binder:
    formula = _in_pytorch(Formula.of(variant, native=False))

    def forward(*tensors: torch.Tensor) -> Any:
        return formula(*tensors)

    def backward(*tensors: torch.Tensor) -> Tensors:
        return backward_peers.by_aten(variant.centred, *tensors)

    function = backward if variant.backward else forward
    function.__code__ = function.__code__.replace()  # Dynamo compiles one code object only 8 times.
    return _plain(variant, torch.compile(function, dynamic=False, fullgraph=True, mode=mode))


def _load_inductor(mode: str | None = None) -> Peer:
    # A pool of compilers takes longer to start than one kernel takes, and would disturb the wall times.
    config: Any = importlib.import_module("torch._inductor.config")
    config.compile_threads = 1
    return partial(_inductor, mode)


def _liger(ops: ModuleType, variant: Variant) -> Binder | None:
    """Binds Liger's kernels in their mode "gemma", which rounds once, as ours do."""
    if variant.backward:
        return backward_peers.liger(ops, variant)

    def rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> Any:
        return ops.rms_norm_forward(x, weight, variant.eps, 0.0, "gemma", None)[0]

    def rmsnorm_add(*given: torch.Tensor) -> Any:
        return ops.fused_add_rms_norm_forward(*given, variant.eps, 0.0, "gemma")[:2]

    def layernorm(*given: torch.Tensor) -> Any:
        y, _, mean, rstd, *_ = ops.layer_norm_forward(*given, variant.eps)
        return y, mean, rstd

    if not variant.has_weight:
        return None
    if variant.codes or variant.rope or variant.post_norm or (variant.centred and variant.add):
        return None
    return _plain(variant, layernorm if variant.centred else rmsnorm_add if variant.add else rmsnorm)


def _aiter(ops: ModuleType, variant: Variant) -> Binder | None:
    if variant.backward:
        return backward_peers.aiter(variant)
    takes_groups = ops.__name__ == "aiter"
    if not _is_rmsnorm(variant) or variant.static or (variant.group and not takes_groups):
        return None
    if variant.name == "rmsnorm":
        return lambda operands: partial(ops.rms_norm, *operands, variant.eps)
    if variant.codes not in (None, I8, E4M3, E4M3_FNUZ) or variant.mx:
        return None
    quant = ["smoothquant" if variant.smooth else "dynamicquant"] if variant.codes else []
    function = getattr(ops, "_".join(["rmsnorm2d_fwd_with", *["add"] * variant.add, *quant]))

    def bind(operands: Tensors) -> Call:
        given = dict(zip(variant.roles, operands))
        x, out = given["x"], _codes_like(given["x"], variant)
        residuals = [given["residual"], torch.empty_like(x)] if variant.add else []
        smooth = [given["smooth"]] if variant.smooth else []
        groups = x.shape[1] // variant.group if variant.group else 1
        scales = [x.new_empty((len(x), groups), dtype=torch.float32)] if variant.codes else []
        arguments = (out, x, *residuals, *smooth, *scales, given["weight"], variant.eps)
        keywords = {"group_size": variant.group} if variant.group else {}
        return _writing([out, *scales, *residuals[1:]], function, *arguments, **keywords)

    return bind


def _load_aiter() -> Peer:
    ops = importlib.import_module("aiter")
    if not hasattr(ops, "rmsnorm2d_fwd_with_add"):  # Without ROCm it has only its Triton kernels.
        ops = importlib.import_module("aiter.ops.triton.normalization.rmsnorm")
    return partial(_aiter, ops)


def _add_in_place(function: Callable[..., Any], variant: Variant, operands: Tensors) -> Call:
    x, residual, weight = operands[0].clone(), operands[1].clone(), operands[2]
    return _writing([x, residual], function, x, residual, weight, variant.eps)


def _add_static(function: Callable[..., Any], variant: Variant, operands: Tensors) -> Call:
    x, residual, weight, scale = operands
    out, residual = _codes_like(x, variant), residual.clone()
    return _writing([out, residual], function, out, x.clone(), residual, weight, scale, variant.eps)


def _flashinfer(ops: ModuleType, variant: Variant) -> Binder | None:
    if variant.name == "rmsnorm":
        return lambda operands: partial(ops.rmsnorm, *operands, variant.eps)
    if variant.name == "rmsnorm_add":
        return partial(_add_in_place, ops.fused_add_rmsnorm, variant)
    return partial(_add_static, ops.fused_add_rmsnorm_quant, variant) if _is_add_static(variant) else None


def _vllm(ops: ModuleType, variant: Variant) -> Binder | None:
    def plain(operands: Tensors) -> Call:
        out = torch.empty_like(operands[0])
        return _writing([out], ops.rms_norm, out, *operands, variant.eps)

    def dynamic(dtype: torch.dtype, operands: Tensors) -> Call:
        total = [operands[1].clone()] if variant.add else []
        function = ops.rms_norm_per_block_quant if variant.group else ops.rms_norm_dynamic_per_token_quant
        group = [[1, variant.group]] if variant.group else []
        call = partial(function, operands[0], operands[-1], variant.eps, dtype, *group, None, *total)
        return lambda: (*call(), *total)

    def rope(operands: Tensors) -> Call:
        x, weight, table, positions = operands
        qkv, heads, keys = packed_qkv(x), len(weight), key_heads(len(weight))
        arguments = (heads - keys, keys, keys, HEAD, variant.eps, weight[0], weight[-1], table, True)
        return _writing(
            [qkv[:, :heads]], ops.fused_qk_norm_rope, qkv.flatten(1), *arguments, positions.flatten()
        )

    if variant.rope:
        return None if variant.stores else rope
    if (
        not _is_rmsnorm(variant)
        or variant.smooth
        or variant.mx
        or variant.codes not in (None, I8, E4M3, E4M3_FNUZ)
    ):
        return None
    if variant.static:
        function = torch.ops._C.fused_add_rms_norm_static_fp8_quant
        return partial(_add_static, function, variant) if _is_add_static(variant) else None
    if variant.codes:
        return partial(dynamic, DTYPES[variant.codes])
    return partial(_add_in_place, ops.fused_add_rms_norm, variant) if variant.add else plain


def _from_module(name: str, peer: Callable[[ModuleType, Variant], Binder | None]) -> Callable[[], Peer]:
    return lambda: partial(peer, importlib.import_module(name))


LOADERS: Mapping[str, Callable[[], Peer]] = {
    "eager": lambda: _eager,
    "inductor": _load_inductor,
    "inductor_tuned": partial(_load_inductor, "max-autotune-no-cudagraphs"),
    "liger": _from_module("liger_kernel.ops", _liger),
    "aiter": _load_aiter,
    "flashinfer": _from_module("flashinfer.norm", _flashinfer),
    "vllm": _from_module("vllm._custom_ops", _vllm),
}
ON_CPU = ("eager", "inductor")
