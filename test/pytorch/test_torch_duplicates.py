"""Nodes that compute one value are merged, and those that only look alike are not."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from norm_mlir.torch._compile.duplicates import merge_duplicates


def around_a_write(x):
    first = x.sin()
    x.view(-1).add_(1)
    return first * x.sin()


@pytest.mark.parametrize(
    ("function", "merged"),
    [
        (lambda x: (x + 1).sin() * (x + 1).sin(), 2),
        (lambda x: (x * 0.0).sin() * (x * -0.0).sin(), 0),
        (lambda x: torch.rand_like(x) * torch.rand_like(x), 0),
        (lambda x: (x.sin() * (kept := x.sin()), kept.view(-1)), 0),
        (around_a_write, 0),
    ],
    ids=["equal", "signed_zero", "random", "returned", "written"],
)
def test_what_is_merged(function, merged):
    graph = make_fx(function)(torch.ones(2, 2)).graph
    count = len(graph.nodes)
    merge_duplicates(graph, list(graph.nodes))
    graph.lint()
    assert count - len(graph.nodes) == merged
