"""The names by which a target is found."""

import pytest

from norm_mlir import NormError
from norm_mlir.passes.targets import find_target


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("AMD Instinct MI100", "gfx908"),
        ("Radeon RX 6900 XT", "gfx1030"),
        ("AMD Radeon RX 7800 XT", "gfx1101"),
        ("RX 7600", "gfx1102"),
        ("AMD Radeon 780M Graphics", "gfx1103"),
        ("Strix Point", "gfx1150"),
        ("Strix Halo", "gfx1151"),
        ("AMD Radeon 8060S", "gfx1151"),
        ("RX 9060 XT", "gfx1200"),
        ("Tesla T4", "sm_75"),
        ("NVIDIA GeForce RTX 2080 Ti", "sm_75"),
    ],
)
def test_a_product_names_its_chip(name, target):
    assert find_target(name).name == target


@pytest.mark.parametrize(
    "name",
    [
        "gfx906:xnack-",
        "gfx940",
        "gfx1031",
        "gfx1152",
        "gfx1250",
        "sm_70",
        "sm_110",
        "MI50",
        "RX 6700 XT",
        "V100",
    ],
)
def test_a_real_chip_that_we_lack_is_no_typing_mistake(name):
    with pytest.raises(NormError, match=f"^{name} is unsupported; the targets are gfx942, "):
        find_target(name)
