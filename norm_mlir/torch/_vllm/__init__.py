"""The vLLM plugin. It registers an attention backend, and changes each model after vLLM has loaded it.

`layers` makes norms and SwiGLUs hand ready-quantised rows (`formats`) to the linear layers that read them,
and `heads` joins QK-norm, rope and the cache store. Both learn who reads what from `dataflow`. `inductor`
takes the norms that are left in a compiled model.
"""

import functools
from collections import Counter
from typing import Any

import torch
from vllm.config import CompilationMode
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from norm_mlir.torch._compile.buildable import refusal_of_gpu
from norm_mlir.torch._vllm.attention import NAME, Backend
from norm_mlir.torch._vllm.heads import take_heads
from norm_mlir.torch._vllm.inductor import add_pass
from norm_mlir.torch._vllm.layers import take_layers
from norm_mlir_vllm import logger


@functools.cache
def _backend() -> Any:
    """Registers our attention backend, and returns its member of vLLM's enumeration."""
    register_backend(NAME, f"{Backend.__module__}.{Backend.__name__}")
    member = AttentionBackendEnum[NAME]
    # A new engine process unpickles its configuration before it loads any plugin.
    member.__reduce_ex__ = lambda protocol: (_backend, ())
    return member


@functools.cache
def install() -> None:
    _backend()
    load = BaseModelLoader.load_model

    # vLLM has no hook that runs for every model, and a model's own hook would need a subclass of each.
    @functools.wraps(load)
    def load_and_take(self: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        if refusal := refusal_of_gpu(torch.device(vllm_config.device_config.device_type)):
            logger.warning("norm-mlir leaves this model to vLLM: %s", refusal)
            return load(self, vllm_config, model_config, prefix)
        is_compiled = vllm_config.compilation_config.mode != CompilationMode.NONE
        notes = [add_pass(vllm_config)] if is_compiled else []
        model = load(self, vllm_config, model_config, prefix)
        counts = Counter([*take_heads(model), *take_layers(model, vllm_config)])
        lines = [*(f"{count} x {what}" for what, count in counts.items()), *notes]
        logger.info("norm-mlir in %s: %s", type(model).__name__, "; ".join(lines) or "nothing to take")
        return model

    BaseModelLoader.load_model = load_and_take
