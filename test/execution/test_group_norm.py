"""`norm.groupnorm`, whose groups are one row or several."""

import numpy as np
import pytest
from harness import inputs_for, one_op, same_bits

from norm_mlir.dialect.group_view import ONE_ROW, view_groups


def group_norm(rows, *affine):
    return one_op("groupnorm", [rows, *affine], [rows], "eps = 1.0e-5 : f32")


@pytest.mark.parametrize(
    ("rows", "weight", "kernels"),
    [
        ("?x3x1x1x140xf32", "3x1x1x4xbf16", 1),
        ("?x2x3x2x256xbf16", "2x3x1x1xbf16", 2),
        ("?x2x2x1x96xf16", "2x2x1x3xf32", 2),
        ("?x1x700x3xf32", "700x1xf32", 2),
    ],
)
def test_groups_of_one_row_and_of_many(machine, rows, weight, kernels):
    text = group_norm(rows, weight, weight)
    x, *affine = inputs_for(text, rows=1 if "700" in rows else 2)
    expected = machine.check(text, x, *affine, kernels=kernels)
    assert same_bits(machine.run(text, x, *affine, out=x), expected)


def test_a_far_mean_a_constant_and_a_nan_stay_in_their_groups(machine):
    text = group_norm("?x3x2x100xf32")
    (x,) = inputs_for(text, rows=4)
    x[0], x[1], x[2, 1, 1, 7] = x[0] + 1000, 0.1, np.nan
    (y,) = machine.check(text, x, kernels=2)
    assert not y[1].any() and np.isnan(y[2]).all() and np.isfinite(y[[0, 3]]).all()


@pytest.mark.parametrize(
    ("channels", "positions"), [(4, 35), (4, 512 * 512), (10, 4096), (40, 1024), (1, 3 * 8193)]
)
def test_a_row_is_whole_channels_or_a_piece_of_one(channels, positions):
    (_, joins, pieces, length), (*_, joined) = view_groups(32, channels, positions)
    assert joins * pieces * length == channels * positions and joins * joined == channels
    assert 1 in (pieces, joined) and (joins * pieces == 1) == (channels * positions <= ONE_ROW)
