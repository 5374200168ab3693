"""Explains why a single op that is a whole norm or quantiser, such as `aten.batch_norm`, was not raised."""

import re

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import producer

_NORM, _QUANTISATION = "norm not raised", "quantisation not raised"
_ONNX = "it is still an ONNX op; run norm-opt --convert-torch-onnx-to-torch first"
_RUNNING = "it keeps running statistics"
_SAVED = "its mean or its rstd is used, and a GroupNorm kernel stores neither"
_WHOLE_QUANTISER = "it is one op, and only a quantiser that is written out as arithmetic is raised"

_READABLE = ("layer_norm", "native_layer_norm", "rms_norm", "_fused_rms_norm")
_BATCH_NORMS = {
    "instance_norm": 5,
    "batch_norm": 5,
    "native_batch_norm": 5,
    "cudnn_batch_norm": 5,
    "miopen_batch_norm": 5,
    "_native_batch_norm_legit": 5,
    "_native_batch_norm_legit_functional": 5,
    "_native_batch_norm_legit.no_stats": 3,
}
"""The position of each batch norm's `training` operand. In inference they compute no statistics."""
_REASONS = {
    **{f"aten.{name}": f"{_NORM}: {_SAVED}" for name in ("group_norm", "native_group_norm", *_BATCH_NORMS)},
    **{f"aten._native_batch_norm_legit{end}": f"{_NORM}: {_RUNNING}" for end in ("", "_functional")},
    **{
        f"{name}{overload}": f"{_QUANTISATION}: {_WHOLE_QUANTISER}"
        for name, overloads in {
            "aten.quantize_per_tensor": [""],
            "aten.quantize_per_channel": [""],
            "quantized_decomposed.quantize_per_tensor": ["", ".tensor"],
            "quantized_decomposed.quantize_per_channel": [""],
            "quantized_decomposed.quantize_per_token": [""],
            "torchao.quantize_affine": [""],
        }.items()
        for overload in overloads
    },
}

IMPURE_OPS = frozenset({"aten.batch_norm", "aten._native_batch_norm_legit"})
"""The ops that may update their running statistics in place."""
REFUSED_OPS = frozenset(_REASONS) - IMPURE_OPS
"""The pure ops that get a near miss if they are not read."""


def refusal(op: ir.OpView, name: str, reason: str) -> str | None:
    """Returns the near miss's message for an op that was not read. `reason` is the reader's, or empty."""
    if re.fullmatch(r"onnx\.(\w*Normalization|ReduceL2)", name):
        return f"{_NORM}: {_ONNX}"
    if re.fullmatch(r"onnx\.(Dynamic)?QuantizeLinear", name):
        return f"{_QUANTISATION}: {_ONNX}"
    if name == "onnx.ReduceMean":
        return f"{_NORM}: this mean may be part of one, but {_ONNX}"
    name = name.removeprefix("torch.").removesuffix(".default")
    short = name.removeprefix("aten.")
    if short in _READABLE:
        return f"{_NORM}: {reason or 'its operands are not those of the ATen op'}"
    if short in _BATCH_NORMS and len(op.operands) > _BATCH_NORMS[short]:
        training = producer(op.operands[_BATCH_NORMS[short]], "torch.constant.bool")
        if training and not training.attributes["value"].value:
            return None
    return f"{_NORM}: {reason}" if reason and name in _REASONS else _REASONS.get(name)
