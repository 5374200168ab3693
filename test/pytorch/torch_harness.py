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


def passes_in(names):
    """The forward kernels, and the backward ones less the small launch that adds up their partial sums."""
    backward = [
        name.split("_kernel")[0] for name in names if "backward" in name and not name.endswith("_sums")
    ]
    return [name for name in names if "backward" not in name], backward


def gradients(function, tensors, seed=1):
    """Of each of `tensors` that needs one, for random gradients of the results, which any type holds."""
    results = function(*tensors)
    results = [r for r in (results if isinstance(results, tuple) else [results]) if r.requires_grad]
    generator = torch.Generator().manual_seed(seed)
    incoming = [(torch.randint(-64, 65, r.shape, generator=generator) / 32).to(r) for r in results]
    return torch.autograd.grad(results, [t for t in tensors if t is not None and t.requires_grad], incoming)


def in_float64(tensors):
    return [t if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in tensors]


def assert_gradients_match(found, expected):
    """Within 1e-5 of the largest element, and for a 16-bit type half a step more."""
    assert len(found) == len(expected)
    for ours, exact in zip(found, expected):
        step = 0 if ours.dtype is torch.float32 else torch.finfo(ours.dtype).eps / 2
        assert ours.shape == exact.shape
        assert ((ours - exact).abs() <= 1e-5 * exact.abs().max() + step * exact.abs()).all()
