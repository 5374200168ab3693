"""Drop-ins for the norm and attention functions of other libraries, under those libraries' own signatures."""

import sys as _sys

from norm_mlir import torch as _torch  # noqa: F401  (Without PyTorch, this says what to install.)
from norm_mlir.compat._lacking import LackingModules as _LackingModules

_sys.meta_path.append(_LackingModules())
