"""Builds the entry of each joint kernel, once its parts are functions in the LLVM dialect."""

from collections import defaultdict

from norm_mlir.dialect.bindings import ir, llvm
from norm_mlir.dialect.rewriting import before, body_of, symbol_of, walk

PART_OF = "norm.part_of"
"""On a lowered part: the name of its joint kernel."""
RANKS = "norm.ranks"
"""On a lowered part: the `Argument.rank` of each argument, by which the entry sorts those of all parts."""


def add_entries(module: ir.OpView) -> None:
    parts = defaultdict(list)
    for function in walk(module, "llvm.func"):
        if PART_OF in function.attributes and RANKS in function.attributes:
            parts[function.attributes[PART_OF]].append(function)
    for name, functions in parts.items():
        with before(functions[0]):
            _add_entry(name, functions)


def _add_entry(name: ir.Attribute, parts: list[ir.OpView]) -> None:
    """The entry takes over the attributes that make the first part a kernel, and the parts are inlined."""
    ranks = {
        each: rank for part in parts for each, rank in zip(body_of(part).arguments, part.attributes[RANKS])
    }
    own = sorted(ranks, key=ranks.__getitem__)
    types = [argument.type for argument in own]
    signature = ir.Type.parse(f"!llvm.func<void ({', '.join(map(str, types))})>")
    attributes = {**dict(parts[0].attributes.items()), "sym_name": name}
    attributes["function_type"] = ir.TypeAttr.get(signature)
    for key in (PART_OF, RANKS, "arg_attrs"):
        attributes.pop(key, None)
    block = (
        ir.Operation.create("llvm.func", attributes=attributes, regions=1).regions[0].blocks.append(*types)
    )
    passed = dict(zip(own, block.arguments))
    with ir.InsertionPoint(block):
        for part in parts:
            arguments = [passed[argument] for argument in body_of(part).arguments]
            llvm.call(None, arguments, [], [], callee=symbol_of(part))
        llvm.return_()
    for part in parts:
        for key in [key for key in part.attributes if "." in key]:  # Ours, and those of a GPU's dialects.
            del part.attributes[key]
        part.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
        part.attributes["always_inline"] = ir.UnitAttr.get()
