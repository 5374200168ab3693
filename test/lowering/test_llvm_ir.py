import pytest

from norm_mlir import NormError
from norm_mlir.dialect.context import parse, session
from norm_mlir.lowering.backends.llvm_ir import respell_floats, translate


@pytest.mark.parametrize(
    ("literal", "double"),
    [
        ("f0x3F800000", "0x3FF0000000000000"),
        ("f0x3FF8000000000000", "0x3FF8000000000000"),
        ("1.000000e-01", "0x3FB99999A0000000"),
        ("-0.000000e+00", "0x8000000000000000"),
        ("+inf", "0x7FF0000000000000"),
        ("-inf", "0xFFF0000000000000"),
        ("+qnan", "0x7FF8000000000000"),
    ],
)
def test_float_literals(literal, double):
    assert respell_floats(f"fadd <2 x float> %1, splat (float {literal})").endswith(f"(float {double})")


def test_a_literal_is_rounded_to_the_type_named_before_it():
    text = "fadd half %a, 9.997560e-02\nphi bfloat [ 1.000980e-01, %b ]\nfmul float %c, 1.000000e-01"
    doubles = [word for word in respell_floats(text).replace(",", "").split() if word.startswith("0x")]
    assert doubles == ["0x3FB9980000000000", "0x3FB9A00000000000", "0x3FB99999A0000000"]


def test_names_and_strings_stay():
    text = 'call float @llvm.fma.f32(float %a.1.5, i32 7) "version"="1.5" @f0x3F800000'
    assert respell_floats(text) == text


def test_an_op_that_would_crash_the_translation_is_refused():
    with session(), pytest.raises(NormError, match=r"'func\.func' has no lowering"):
        module = parse("func.func @f() { return }")
        translate(module.operation)
