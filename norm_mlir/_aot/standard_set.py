"""Builds the standard set: the functions that C calls through `norm_forward`, as chosen by flags."""

import itertools
from collections.abc import Iterator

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
_RESULTS = ("y", "sum", "scale", "mean", "rstd")
_ANY_EPS = 2.0**-140
"""A placeholder for the epsilon argument. It is subnormal, so no pass assumes that epsilon is larger."""


def choices(api: str, traits: str, receipt: int) -> Choices:
    """Returns the values to build for `api` and for each trait, namely those that all three flags allow."""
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
            yield _function(target, api, type_, add, quant, codes, "yes" in chosen["stats"])


def _element(name: str, target: Target) -> Element:
    if name == "fp8":
        return E4M3_FNUZ if E4M3_FNUZ in target.native_codes else E4M3
    return ELEMENTS[_MLIR_NAMES.get(name, name)]


def _function(
    target: Target, api: str, type_: str, add: str, quant: str, codes: str | None, stats: bool
) -> Function:
    quant_name = f"{quant}_{codes}" if codes else "noquant"
    stem = "_".join([api, type_, "noadd" if add == "none" else f"{add}add", quant_name])
    element, y_element = _element(type_, target), _element(codes or type_, target)
    rows, columns, smooth = Tensor((None, None), element), Tensor((None,), element), Tensor((None,), F32)
    types = {"x": rows, "residual": rows, "weight": columns, "bias": columns, "smooth": smooth}
    absent = {"residual": add == "none", "bias": api != "layernorm", "smooth": quant != "smooth"}
    inputs = {role: types[role] for role in types if not absent.get(role)} | {"epsilon": SCALAR}
    layer = Layer(
        api,
        _ANY_EPS,
        round_sum=add == "pre",  # If the sum is stored, the norm sees the stored value.
        quant=Quantizer(y_element) if codes else None,
        return_sum=add == "pre",
        return_stats=stats,
    )
    traits = {
        "op": api,
        "x_type": element.name,
        "y_type": y_element.name,
        "add": f"add_{add}",
        "quant": f"quant_{quant}",
    }
    with session():
        module = ir.Module.create()
        kernel, outputs = build_layer(module, layer, inputs, stem, _RESULTS)
        _make_row_program(kernel, outputs)
        bytecode, buckets = read_kernel(kernel, target)
    constants = tuple((field, f"NORM_{value.upper()}") for field, value in traits.items())
    return Function((stem,), stem, bytecode, buckets, constants, (*inputs, *outputs))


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
