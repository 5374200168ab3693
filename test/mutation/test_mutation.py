"""A short run of `mutation.py`, and checks that its comparison can fail."""

import math

import mutation
import pytest
import torch
from mutation_oracle import difference

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize(
    ("backend", "count"), [("norm_eager", 60), pytest.param("norm", 30, marks=pytest.mark.slow)]
)
def test_mutants_agree_with_eager(backend, count, device):
    findings = []
    counts = mutation.search(range(count), device, backend, findings.append)
    assert not findings, "\n".join(findings)
    assert counts["ran_kernels"] >= count / 2 and counts["ran_kernels_in_training"] >= count / 30


def test_a_backend_that_drops_an_op_is_found():
    def without_clamps(module, _):
        for node in module.graph.nodes:
            if "clamp" in str(node.target):
                node.replace_all_uses_with(node.args[0])
        module.recompile()
        return module.forward

    assert mutation.search(range(30), backend=without_clamps, report=str)["findings"]


@pytest.mark.parametrize("wrong", [1.0001, math.nan, math.inf])
def test_only_noise_is_forgiven(wrong):
    right, noisy = torch.ones(2), [torch.full((2,), 1.000001)]
    assert difference(torch.tensor([1, 1.000002]), right, noisy) is None
    assert "1 elements differ" in difference(torch.tensor([1, wrong]), right, noisy)
    assert "1 elements differ" in difference(right, torch.tensor([1, wrong]), [torch.tensor([1, wrong])])
