"""Explains why a single op that is a whole norm or quantiser, such as `aten.group_norm`, was not raised."""

import re

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.rewriting import producer

_NORM, _QUANTISATION = "norm not raised", "quantisation not raised"
_ONNX = "it is still an ONNX op; run norm-opt --convert-torch-onnx-to-torch first"
_BY_CHANNEL = "it is one op that normalises channels over their positions, and norm ops take rows"
_WHOLE_QUANTISER = "it is one op, and only a quantiser that is written out as arithmetic is raised"

_READABLE = ("layer_norm", "native_layer_norm", "rms_norm", "_fused_rms_norm")
_BATCH_NORMS = {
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
    **{f"aten.{name}": f"{_NORM}: {_BY_CHANNEL}" for name in ("group_norm", "native_group_norm")},
    **{f"aten.{name}": f"{_NORM}: {_BY_CHANNEL}" for name in ("instance_norm", *_BATCH_NORMS)},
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

REFUSED_OPS = frozenset(_REASONS) - {"aten.batch_norm", "aten._native_batch_norm_legit"}
"""The refused ops that are pure. The two that are left out update their running statistics in place."""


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
    return _REASONS.get(name)
