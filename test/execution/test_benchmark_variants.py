"""Every kernel that norm-bench times is also right on every machine."""

import pytest
from harness import VARIANTS as LISTED
from harness import inputs_for, variant

from norm_mlir._measure.variants import VARIANTS
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.types import BF16


def text_of(name, columns):
    return VARIANTS[name].text(columns, BF16).replace(f"@{name}", "@f")


@pytest.mark.parametrize("name", LISTED)
def test_the_variants_of_the_input_file_are_the_same(name):
    with session():
        assert text_of(name, 8192) == str(parse(variant(name)))


@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in LISTED])
def test_the_others_match_the_reference(machine, name):
    text = text_of(name, 256)
    machine.check(text, *inputs_for(text, rows=3), kernels=1 + VARIANTS[name].backward)
