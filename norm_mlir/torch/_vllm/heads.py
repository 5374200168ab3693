"""Joins a layer's QK-norm, rope and cache store into one launch, for the layers on our attention backend.

The norms and the rope are made to hand their inputs on unchanged, and the attention layer does their work.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention.attention import Attention, get_attention_context
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)

from norm_mlir.torch._vllm.attention import Implementation
from norm_mlir.torch._vllm.dataflow import ITEM, METHOD, MODULE, Flow, Value, flow_of
from norm_mlir.torch._vllm.layers import norm_options

_VIEWS = ("view", "reshape", "unflatten", "flatten")
_ROPE_METHODS = ("forward", "forward_native", "forward_cuda", "forward_hip")


def _turn_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    table: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    layer_name: LayerNameType,
) -> Tensor:
    _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    if slots is None:  # vLLM is measuring its memory, and has no cache yet.
        return q.new_zeros(q.shape)
    tensors = {"table": table, "q_weight": q_weight, "k_weight": k_weight}
    turned: Tensor = layer.impl.turn_and_store(
        layer, [q, k, v], positions, kv_cache, slots, **tensors, **layer.forward.options
    )
    return turned


direct_register_custom_op(
    "norm_mlir_turn_and_store", _turn_and_store, fake_impl=lambda q, *_: q.new_empty(q.shape)
)


class _Unturned(NamedTuple):
    q: Tensor
    positions: Tensor
    table: Tensor


class _LateRope(nn.Module):
    """Takes the place of a rope, which layers share, and hands its arguments on with the queries."""

    def __init__(self, rope: nn.Module) -> None:
        super().__init__()
        self.rope = rope

    def forward(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[_Unturned, Tensor]:
        table: Any = self.rope.cos_sin_cache
        return _Unturned(query, positions, table), key


@dataclass
class _Attend:
    """Takes the place of an attention layer's `forward`."""

    layer: Any
    norms: list[Any]
    options: dict[str, Any]

    def __call__(self, query: _Unturned, key: Tensor, value: Tensor) -> Any:
        weights = [norm.weight.data for norm in self.norms] or [None, None]
        name = _encode_layer_name(self.layer.layer_name)
        q = torch.ops.vllm.norm_mlir_turn_and_store(
            query.q, key, value, query.positions, query.table, *weights, name
        )
        return Attention.forward(self.layer, q, None, None)  # With no keys, it stores none.


def _unchanged(x: Tensor) -> Tensor:
    return x


def take_heads(model: nn.Module) -> Iterator[str]:
    """Changes the attention layers of `model` that run on our backend, and yields what became of each."""
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(getattr(layer, "impl", None), Implementation):
                yield "attention" + _join(parent, name, layer)


def _join(parent: Any, name: str, layer: Any) -> str:
    flow = None if "forward" in vars(parent) else flow_of(parent)
    if not flow or type(layer) is not Attention or layer.kv_sharing_target_layer_name is not None:
        return ""
    calls = flow.calls(name)
    if len(calls) != 1 or list(calls[0].operands) != [0, 1, 2] or not (turn := _rope_before(flow, calls[0])):
        return ""
    rope = parent._modules.get(turn.name)
    is_plain = all(
        getattr(type(rope), each, None) is getattr(RotaryEmbedding, each) for each in _ROPE_METHODS
    )
    if not is_plain or rope.head_size != layer.head_size:
        return ""
    options = {"interleaved": not rope.is_neox_style}
    norms = [_norm_before(parent, flow, turn.operands[slot], layer.head_size) for slot in (1, 2)]
    if None not in norms and (own := norm_options(norms[0])) and own == norm_options(norms[1]):
        options |= own | {"round_before_rope": layer.dtype}
    else:
        norms = []
    for norm in norms:
        norm.forward = _unchanged
    setattr(parent, turn.name, _LateRope(rope))
    layer.forward = _Attend(layer, norms, options)
    return f" after one launch for {'QK-norm, ' * bool(norms)}rope and the cache store"


def _rope_before(flow: Flow, attend: Value) -> Value | None:
    """Returns the one call of a submodule whose two results only `attend` reads, as its queries and keys."""
    q, k = attend.operands[0], attend.operands[1]
    if q.kind != ITEM or len(q.readers) != 1 or len(k.readers) != 1:
        return None
    turn = q.operands[0]
    is_only_call = (
        turn.kind == MODULE and flow.calls(turn.name) == [turn] and list(turn.operands) == [0, 1, 2]
    )
    return turn if is_only_call and (turn.item(0), turn.item(1)) == (q, k) else None


def _norm_before(parent: Any, flow: Flow, value: Value, head_size: int) -> Any:
    """Returns the norm of each head whose result is only reshaped into `value`, if there is one."""
    while len(value.readers) == 1 and value.kind == METHOD and value.name in _VIEWS:
        value = value.operands["self"]
    if len(value.readers) != 1 or value.kind != MODULE or flow.calls(value.name) != [value]:
        return None
    norm = parent._modules.get(value.name)
    has_weight = (
        norm_options(norm) and getattr(norm, "has_weight", True) and norm.weight.shape == (head_size,)
    )
    return norm if has_weight and list(value.operands) == [0] else None
