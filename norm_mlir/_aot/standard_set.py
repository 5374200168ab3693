"""The functions that `norm_forward` reaches, and the flags that choose among them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from norm_mlir._aot.functions import Function, read_kernel
from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import func, ir
from norm_mlir.dialect.context import session
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.rewriting import before, walk
from norm_mlir.dialect.spelling import find_float
from norm_mlir.dialect.types import E4M3, E4M3_FNUZ, ELEMENTS, F32, Element, Tensor
from norm_mlir.dialect.values import Value
from norm_mlir.passes.decompose import Decompose
from norm_mlir.passes.kernels import KERNEL
from norm_mlir.passes.row_program import OPTIONAL
from norm_mlir.passes.targets import Target

Choices = dict[str, tuple[str, ...]]

APIS = ("rmsnorm", "layernorm")
TRAITS: Choices = {
    "type": ("fp16", "bf16"),
    "add": ("none", "pre", "post"),
    "quant": ("none", "dynamic", "smooth"),
    "codes": ("int8", "fp8"),
    "stats": ("yes", "no"),
}
RECEIPTS: dict[int, Choices] = {0: {}, 1: {"type": ("bf16",), "stats": ("no",)}}

_MLIR_NAMES = {"fp16": "f16", "int8": "i8"}
_ROWS, _COLUMNS, _PER_ROW = (None, None), (None,), (None, 1)
_ANY_EPS = 2.0**-140
"""Stands for the argument until the norm is decomposed. As it is subnormal, no pass assumes more."""


class _Variant(NamedTuple):
    api: str
    type: str
    add: str
    quant: str
    codes: str | None
    stats: bool

    @property
    def stem(self) -> str:
        add = "noadd" if self.add == "none" else f"{self.add}add"
        quant = f"{self.quant}_{self.codes}" if self.codes else "noquant"
        return f"{self.api}_{self.type}_{add}_{quant}"


def choices(api: str, traits: str, receipt: int) -> Choices:
    """The values to build for `api` and for each trait: those that all three flags allow."""
    if receipt not in RECEIPTS:
        raise NormError(unknown("receipt", str(receipt), map(str, RECEIPTS)))
    allowed, wanted = TRAITS | RECEIPTS[receipt], dict[str, list[str]]()
    key = ""
    for word in [] if traits == "all" else traits.split(","):
        key, _, value = word.strip().partition("=") if "=" in word else (key, "", word.strip())
        if not key:
            raise NormError(f"--traits must be 'all' or like type=bf16,add=none,pre, but is '{traits}'")
        if key not in TRAITS:
            raise NormError(unknown("trait", key, TRAITS))
        if key == "type":
            element = find_float(value)
            value = next((own for own in TRAITS[key] if find_float(own) is element), value)
        if value not in TRAITS[key]:
            raise NormError(unknown(f"value of {key}", value, TRAITS[key]))
        if value not in allowed[key]:
            raise NormError(f"receipt {receipt} has {key}={','.join(allowed[key])}, but not {value}")
        wanted.setdefault(key, []).append(value)
    # CK's scripts have one norm each, and call its forward pass fwd.
    wanted["api"] = [*APIS] if api in ("all", "both", "fwd") else [word.strip() for word in api.split(",")]
    for name in wanted["api"]:
        if name not in APIS:
            raise NormError(unknown("api", name, [*APIS, "both"]))
    return {
        key: tuple(value for value in values if value in wanted.get(key, values))
        for key, values in {"api": APIS, **allowed}.items()
    }


def standard_set(chosen: Choices, target: Target) -> Iterator[Function]:
    for api, type_, add, quant in itertools.product(*(chosen[k] for k in ("api", "type", "add", "quant"))):
        for codes in [None] if quant == "none" else chosen["codes"]:
            # A kernel that can save statistics serves both kinds of caller.
            yield _function(_Variant(api, type_, add, quant, codes, "yes" in chosen["stats"]), target)


def _element(name: str, target: Target) -> Element:
    if name == "fp8":
        return E4M3_FNUZ if E4M3_FNUZ in target.native_codes else E4M3
    return ELEMENTS[_MLIR_NAMES.get(name, name)]


def _function(variant: _Variant, target: Target) -> Function:
    element, y_element = _element(variant.type, target), _element(variant.codes or variant.type, target)
    rows, columns, per_row = Tensor(_ROWS, element), Tensor(_COLUMNS, element), Tensor(_PER_ROW, F32)
    centred = variant.api == "layernorm"
    inputs = _present(
        x=rows,
        residual=variant.add != "none" and rows,
        weight=columns,
        bias=centred and columns,
        smooth=variant.quant == "smooth" and Tensor(_COLUMNS, F32),
        epsilon=Tensor((), F32),
    )
    outputs = _present(
        y=Tensor(_ROWS, y_element),
        sum=variant.add == "pre" and rows,
        scale=variant.quant != "none" and per_row,
        mean=variant.stats and centred and per_row,
        rstd=variant.stats and per_row,
    )
    traits = {
        "op": variant.api,
        "x_type": element.name,
        "y_type": y_element.name,
        "add": f"add_{variant.add}",
        "quant": f"quant_{variant.quant}",
    }
    with session():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            kernel = _row_program(variant.stem, inputs, outputs)
        bytecode, buckets = read_kernel(kernel, target)
    constants = tuple((field, f"NORM_{value.upper()}") for field, value in traits.items())
    return Function((variant.stem,), variant.stem, bytecode, buckets, constants, (*inputs, *outputs))


def _present(**tensors: Tensor | bool) -> dict[str, Tensor]:
    return {role: tensor for role, tensor in tensors.items() if isinstance(tensor, Tensor)}


def _row_program(name: str, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> ir.OpView:
    types = {role: tensor.type for role, tensor in (inputs | outputs).items()}
    wide, saved = Tensor(_ROWS, F32).type, [role for role in ("mean", "rstd") if role in outputs]
    kernel = func.FuncOp(name, ([types[role] for role in inputs], [types[role] for role in outputs]))
    kernel.attributes[KERNEL] = ir.UnitAttr.get()
    marks = [{OPTIONAL: ir.UnitAttr.get()} if role in saved else {} for role in outputs]
    kernel.attributes["res_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, marks)))
    with ir.InsertionPoint(kernel.add_entry_block()):
        values = dict(zip(inputs, kernel.arguments))
        x = values["x"]
        if "residual" in inputs:  # The norm sees a sum that is stored as it is stored.
            x = values["sum"] = ops.FusedAdd.create([x, values["residual"]], [types.get("sum", wide)])[0]
        results = [wide if "scale" in outputs else types["y"], *(types[role] for role in saved)]
        norm = ops.LayerNorm if "bias" in inputs else ops.RMSNorm
        operands = [x, values["weight"], values.get("bias")]
        values |= zip(("y", *saved), norm.create(operands, results, eps=_ANY_EPS))
        if "scale" in outputs:
            operands = [values["y"], values.get("smooth")]
            values |= zip(("y", "scale"), ops.Quant.create(operands, [types["y"], types["scale"]]))
        func.ReturnOp([values[role] for role in outputs])
    Decompose().run(kernel)
    (rsqrt,) = walk(kernel, "math.rsqrt")
    total = rsqrt.operands[0].owner
    with before(total):
        total.operands[1] = Value(values["epsilon"]).broadcast(total.result.type).ir
    return kernel
