"""What the PyTorch tests share."""

import warnings
from contextlib import contextmanager

import pytest
import torch

import norm_mlir
from norm_mlir.torch import LeftToPyTorchWarning

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
with_each_backend = pytest.mark.parametrize("backend", ["norm_eager", "norm"])
# Inductor takes seconds of C++ compilation for each graph that has ops of its own.
with_each_backend_slowly = pytest.mark.parametrize(
    "backend", ["norm_eager", pytest.param("norm", marks=pytest.mark.slow)]
)


def randn(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(*shape).to(device, dtype)


def error(found, expected):
    """The relative L2 error."""
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def spelt_out(x, weight, eps=1e-6):
    """RMSNorm as Llama writes it."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


@contextmanager
def kernels_run():
    """Collects the ops of each launch, such as "add_rmsnorm". No norm may be left to PyTorch."""
    names = []
    with warnings.catch_warnings(), norm_mlir.record_launches() as launches:
        warnings.simplefilter("error", LeftToPyTorchWarning)
        yield names
    names += [launch.kernel.removesuffix("_kernel") for launch in launches]


def count_norms(names):
    return sum(name.count("norm") for name in names)
