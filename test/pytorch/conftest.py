import logging

import pytest
import torch

# pytest gives a handler to each logger that does not propagate, and with one PyTorch prints every graph.
_trace = logging.getLogger("torch.__trace")
_trace.propagate = True
_trace.setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    torch._dynamo.reset()


@pytest.fixture
def norms_alone(monkeypatch):
    """For a test that counts the norms' kernels, since on NVIDIA the backend "norm" takes more by default."""
    monkeypatch.setenv("NORM_TAKE", "norms")
