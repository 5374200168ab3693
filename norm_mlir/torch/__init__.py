"""norm-mlir for PyTorch. Importing it registers the custom ops and the `torch.compile` backends."""

try:
    from torch import distributed as _distributed
except ModuleNotFoundError as _error:
    _error.add_note("norm_mlir.torch and norm_mlir.compat need PyTorch; install norm-mlir[torch]")
    raise

from norm_mlir.torch import _backends, _batching
from norm_mlir.torch._functional import layer_norm, quantize, rms_norm
from norm_mlir.torch._importer import import_model
from norm_mlir.torch._inductor import InductorPass
from norm_mlir.torch._modules import LayerNorm, RMSNorm
from norm_mlir.torch._quant import Quant
from norm_mlir.torch._report import LeftToPyTorchWarning
from norm_mlir.torch._rope import qk_norm_rope

__all__ = [
    "InductorPass",
    "LayerNorm",
    "LeftToPyTorchWarning",
    "Quant",
    "RMSNorm",
    "import_model",
    "layer_norm",
    "qk_norm_rope",
    "quantize",
    "rms_norm",
]

_backends.register()
_batching.register()
if _distributed.is_available():
    from norm_mlir.torch import _sharding

    _sharding.register()
