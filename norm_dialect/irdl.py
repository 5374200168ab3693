"""Writes the dialect in IRDL, from which an mlir-opt that knows nothing of it can load and check it.

IRDL cannot look inside a builtin tensor type, nor declare an optional attribute. So element types, shapes and
optional attributes are left to our own verifier.
"""

from norm_mlir.dialect.bindings import ir, irdl
from norm_mlir.dialect.checks import AttributeKind
from norm_mlir.dialect.ops import NormDialect, NormOp
from norm_mlir.dialect.ops.signature import Values


def irdl_module() -> ir.Module:
    """Returns a module that holds the dialect's definition."""
    module = ir.Module.create()
    with ir.InsertionPoint(module.body), ir.InsertionPoint(irdl.dialect(NormDialect.name).body):
        for type_ in NormDialect.types:
            irdl.type_(type_.type_name.partition(".")[2])
        for op in NormDialect.operations:
            with ir.InsertionPoint(irdl.operation_(op.OPERATION_NAME.partition(".")[2]).body):
                _define(op)
    return module


def _define(op: type[NormOp]) -> None:
    constraints: dict[str, ir.Value] = {}

    def constraint(name: str) -> ir.Value:
        """Returns the constraint on a value's type. The values that share a constraint must have one type."""
        if (name := op.same_types.get(name, name)) not in constraints:
            constraints[name] = _type_constraint(op, name)
        return constraints[name]

    for values, declare in ((op.signature.operands, irdl.operands_), (op.signature.results, irdl.results_)):
        if groups := _groups(values):
            declare(list(map(constraint, groups)), list(groups), list(groups.values()))
    if op.required:
        irdl.attributes_([_attribute_constraint(op.known[name]) for name in op.required], list(op.required))


def _groups(values: Values) -> dict[str, irdl.Variadicity]:
    """Lists the groups of operands or results. A second optional group would need `operandSegmentSizes`."""
    groups = dict.fromkeys(values.required, irdl.Variadicity.single)
    if values.group:
        is_one = values.counts[-1] - values.counts[0] == 1
        groups[values.group] = irdl.Variadicity.optional if is_one else irdl.Variadicity.variadic
    return groups


def _type_constraint(op: type[NormOp], name: str) -> ir.Value:
    if name not in op.other_types:
        return irdl.base(base_name=f"!{ir.RankedTensorType.type_name}")
    class_ = op.other_types[name]
    return irdl.any() if class_ is None else irdl.base(base_ref=class_.type_name.split("."))


def _attribute_constraint(kind: AttributeKind) -> ir.Value:
    if kind.choices:
        return irdl.any_of([irdl.is_(ir.StringAttr.get(choice)) for choice in kind.choices])
    return irdl.base(base_name=f"#{kind.base}") if kind.base else irdl.any()
