"""The reference agrees with PyTorch, and its tolerance refuses what a loose one would pass."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import BF16, inputs_for, one_op, variant, verdicts


def passes(text, arguments, *results):
    return all(verdict.passed for verdict in verdicts(text, arguments, results))


def test_layernorm_is_pytorchs():
    text = variant("layernorm_stats", 300, "f32")
    arguments = inputs_for(text)
    x, weight, bias = map(torch.from_numpy, arguments)
    y, mean, rstd = (result.numpy() for result in torch.native_layer_norm(x, (300,), weight, bias, 1e-5))
    assert passes(text, arguments, y, mean, rstd)
    assert not passes(text, arguments, y * np.float32(1 + 2e-5), mean, rstd)
    assert not passes(text, arguments, y, mean, rstd * np.float32(1 + 1e-5))


@pytest.fixture
def case():
    text = variant("rmsnorm", 1024)
    arguments = inputs_for(text, rows=4)
    x, weight = (torch.from_numpy(argument.astype(np.float64)) for argument in arguments)
    return text, arguments, F.rms_norm(x, (1024,), weight, 1e-6).numpy()


def test_rmsnorm_is_pytorchs_rounded_once(case):
    text, arguments, y = case
    assert passes(text, arguments, y.astype(BF16))


def test_truncation_is_refused(case):
    text, arguments, y = case
    assert not passes(
        text, arguments, (y.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).view(BF16)
    )


@pytest.mark.parametrize("wrong", [lambda y: np.nextafter(y, BF16(np.inf)), lambda y: np.nan])
def test_one_wrong_element_is_refused(case, wrong):
    text, arguments, y = case
    y = y.astype(BF16)
    y[2, 100] = wrong(y[2, 100])
    (verdict,) = verdicts(text, arguments, [y])
    assert not verdict.passed and "1 of 4096 elements are wrong; at [2, 100]" in str(verdict)


def test_a_tie_may_go_either_way_but_not_often():
    text = one_op("quant_static", ["?x1000xf32", "f32"], ["?x1000xi8"])
    for rows, expected in ((1, True), (100, False)):
        arguments = np.full((rows, 1000), 2.5, np.float32), np.ones((), np.float32)
        assert passes(text, arguments, np.full((rows, 1000), 3, np.int8)) == expected
        assert not passes(text, arguments, np.full((rows, 1000), 1, np.int8))
