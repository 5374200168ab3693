"""Attention's operands on the device, the check of its results, and PyTorch's kernels as its peers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from norm_mlir._measure.attention_cases import AttentionCase
from norm_mlir._measure.attention_inputs import attention_input
from norm_mlir._measure.checking import first_fault
from norm_mlir._measure.timed.operands import PEER_ERROR, Binder, Tensors, as_sequence, to_numpy
from norm_mlir.dialect.reference.interval import Array
from norm_mlir.torch._execution.arrays import DTYPES

_SAMPLE_QUERIES = 32


def attention_operands(case: AttentionCase, device: torch.device) -> list[torch.Tensor]:
    generator = np.random.default_rng(0)

    def made(role: str) -> torch.Tensor:
        dtype = DTYPES[case.types[role].element]
        if role in "qkv":
            return torch.randn(case.shapes[role], dtype=DTYPES[case.element], device=device).to(dtype)
        values = attention_input(role, case.types[role].element, case.shapes, generator)
        return torch.from_numpy(np.asarray(values)).to(device, dtype)

    return list(map(made, case.roles))


class AttentionSample:
    """Checks the heads of the first KV head. In the suite, it takes one sequence and its last queries."""

    def __init__(self, case: AttentionCase, operands: Tensors) -> None:
        self._case, given = case, dict(zip(case.roles, operands))
        heads = slice(case.shape[2] // case.shapes["k"][2])
        is_cut = case.suite == "attention"
        self._rows = (slice(1), slice(-_SAMPLE_QUERIES, None), heads) if is_cut else (slice(None),) * 3
        if is_cut:
            sequences = given["pages"][0].long() if "pages" in given else slice(1)
            given = {
                role: each[sequences, :, :1] if role in "kv" else each[:1] for role, each in given.items()
            }
            given["q"] = given["q"][self._rows]
            if "pages" in given:
                given["pages"] = torch.arange(len(given["k"]), dtype=torch.int32)[None]
        self._arguments = [to_numpy(given[role]) for role in case.roles]
        self._expected = case.reference(self._arguments)[0].value

    def _results(self, returned: Any) -> list[Array]:
        """A packed peer's heads lie on two axes, since joining those would take a copy."""
        joined = (each.flatten(2, 3) if each.ndim > 4 else each for each in as_sequence(returned))
        return [to_numpy(result[self._rows]) for result in joined]

    def error(self, returned: Any) -> float:
        """Returns the norm of the first result's error over the norm of the reference."""
        found = self._results(returned)[0].astype(np.float64)
        return float(np.linalg.norm(found - self._expected) / np.linalg.norm(self._expected))

    def fault(self, returned: Any) -> str:
        return first_fault(self._case.reference, self._arguments, self._results(returned))

    def peer_fault(self, returned: Any) -> str:
        return "" if (error := self.error(returned)) <= PEER_ERROR else f"result 0 is wrong by {error:.0%}"


def _sdpa(backend: SDPBackend, packs: bool = False) -> Callable[[AttentionCase], Binder | None]:
    """Returns a peer that reads a paged cache as a plain one, since no order of keys changes a decode step.

    With `packs`, the heads that share a KV head are folded into the queries.
    """

    def peer(case: AttentionCase) -> Binder | None:
        (batch, queries, heads, size), kv_heads = case.shape, case.shapes["k"][2]
        if case.suite != "attention" or (packs and heads == kv_heads):
            return None

        def bind(operands: Tensors) -> Callable[[], torch.Tensor]:
            q, k, v = (each.view(batch, -1, *each.shape[2:]).transpose(1, 2) for each in operands[:3])
            if packs:
                q = q.reshape(batch, kv_heads, -1, size)

            def call() -> torch.Tensor:
                with sdpa_kernel(backend):
                    options: dict[str, Any] = {
                        "is_causal": case.name == "prefill",
                        "enable_gqa": q.shape[1] != kv_heads,
                    }
                    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
                return torch.unflatten(out, 2, (-1, queries)).movedim(3, 1) if packs else out.transpose(1, 2)

            return call

        return bind

    return peer


PEERS = {
    "flash": _sdpa(SDPBackend.FLASH_ATTENTION),
    "flash_packed": _sdpa(SDPBackend.FLASH_ATTENTION, packs=True),
    "cudnn": _sdpa(SDPBackend.CUDNN_ATTENTION),
}
