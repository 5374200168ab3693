"""norm-mlir for PyTorch. Importing it registers the custom ops and the `torch.compile` backends."""

try:
    from torch import distributed as _distributed
except ModuleNotFoundError as _error:
    _error.add_note("norm_mlir.torch and norm_mlir.compat need PyTorch; install norm-mlir[torch]")
    raise

from norm_mlir.torch import _backends
from norm_mlir.torch._api.attention import attention
from norm_mlir.torch._api.functional import layer_norm, quantize, rms_norm
from norm_mlir.torch._api.gating import gated_activation
from norm_mlir.torch._api.group_norm import group_norm, instance_norm
from norm_mlir.torch._api.heads import KVCache, qk_norm, qk_rope, store_kv
from norm_mlir.torch._api.l2_norm import l2_norm
from norm_mlir.torch._api.rope import qk_norm_rope, rope
from norm_mlir.torch._compile.inductor import InductorPass
from norm_mlir.torch._compile.report import LeftToPyTorchWarning
from norm_mlir.torch._execution import batching as _batching
from norm_mlir.torch._import.importer import import_model
from norm_mlir.torch._modules import LayerNorm, RMSNorm
from norm_mlir.torch._patch import patch, unpatch
from norm_mlir.torch._quant import Quant

__all__ = [
    "InductorPass",
    "KVCache",
    "LayerNorm",
    "LeftToPyTorchWarning",
    "Quant",
    "RMSNorm",
    "attention",
    "gated_activation",
    "group_norm",
    "import_model",
    "instance_norm",
    "l2_norm",
    "layer_norm",
    "patch",
    "qk_norm",
    "qk_norm_rope",
    "qk_rope",
    "quantize",
    "rms_norm",
    "rope",
    "store_kv",
    "unpatch",
]

_backends.register()
_batching.register()
if _distributed.is_available():
    from norm_mlir.torch._execution import sharding as _sharding

    _sharding.register()
