"""The manual's reference of the ops, and the examples in their docstrings, are current."""

import pytest
from op_reference import PAGE, as_function, examples, page
from torch_mlir import ir

from norm_mlir import norm
from norm_mlir.dialect.ops import NormDialect


def test_the_page_is_the_generated_one():
    assert PAGE.read_text() == page(), "run python test/op_reference.py"


@pytest.mark.parametrize("kind", NormDialect.operations, ids=lambda kind: kind.OPERATION_NAME)
def test_each_op_has_an_example_that_its_builder_builds_again(kind):
    found = [text for text in examples() if f'"{kind.OPERATION_NAME}"' in text]
    assert found
    for text in found:
        module = norm.parse(as_function(text))
        (op,) = norm.walk(module, kind.OPERATION_NAME)
        signature = kind.signature
        given = {
            name: getattr(op, name) for name in (*signature.operands.required, *signature.operands.optional)
        }
        given |= {name: getattr(op, name) for name in op.attributes}
        given |= {name: result.type for name in signature.results.names if (result := getattr(op, name))}
        with norm.session():
            copy = kind(**given, ip=ir.InsertionPoint(op))
            assert str(copy).partition(" = ")[2] == str(op).partition(" = ")[2]
