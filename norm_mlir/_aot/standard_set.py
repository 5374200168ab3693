"""The functions that `norm_forward` reaches, and the flags that choose among them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from norm_mlir._aot.functions import Function, read_kernel
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import session
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.layer import Layer, Quantizer, build_layer
from norm_mlir.dialect.rewriting import before, walk
from norm_mlir.dialect.types import E4M3, E4M3_FNUZ, ELEMENTS, F32, SCALAR, Element, Tensor
from norm_mlir.dialect.user_input import find_float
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
_ROWS, _COLUMNS = (None, None), (None,)
_RESULTS = ("y", "sum", "scale", "mean", "rstd")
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
    rows, columns = Tensor(_ROWS, element), Tensor(_COLUMNS, element)
    inputs = _present(
        x=rows,
        residual=variant.add != "none" and rows,
        weight=columns,
        bias=variant.api == "layernorm" and columns,
        smooth=variant.quant == "smooth" and Tensor(_COLUMNS, F32),
        epsilon=SCALAR,
    )
    layer = Layer(
        variant.api,
        _ANY_EPS,
        round_sum=variant.add == "pre",  # If the sum is stored, the norm sees the stored value.
        quant=Quantizer(y_element) if variant.codes else None,
        return_sum=variant.add == "pre",
        return_stats=variant.stats,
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
        kernel, outputs = build_layer(module, layer, inputs, variant.stem, _RESULTS)
        _make_row_program(kernel, outputs)
        bytecode, buckets = read_kernel(kernel, target)
    constants = tuple((field, f"NORM_{value.upper()}") for field, value in traits.items())
    return Function((variant.stem,), variant.stem, bytecode, buckets, constants, (*inputs, *outputs))


def _present(**tensors: Tensor | bool) -> dict[str, Tensor]:
    return {role: tensor for role, tensor in tensors.items() if isinstance(tensor, Tensor)}


def _make_row_program(kernel: ir.OpView, outputs: list[str]) -> None:
    """Decomposes a layer into a kernel whose statistics are optional and whose last argument is epsilon."""
    kernel.attributes[KERNEL] = ir.UnitAttr.get()
    marks = [{OPTIONAL: ir.UnitAttr.get()} if role in ("mean", "rstd") else {} for role in outputs]
    kernel.attributes["res_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, marks)))
    Decompose().run(kernel)
    (rsqrt,) = walk(kernel, "math.rsqrt")
    total = rsqrt.operands[0].owner
    with before(total):
        total.operands[1] = Value(kernel.arguments[-1]).broadcast(total.result.type).ir
