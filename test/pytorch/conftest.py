import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    torch._dynamo.reset()
