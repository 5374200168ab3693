"""Drop-ins for the norm and attention functions of other libraries, under those libraries' own signatures."""

from norm_mlir import torch as _torch  # noqa: F401  (Without PyTorch, this says what to install.)
