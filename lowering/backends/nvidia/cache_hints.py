"""Cache hints for NVIDIA. LLVM's back end ignores `nontemporal` and prefetches, so they go in as PTX."""

from norm_mlir.dialect.bindings import ir, llvm
from norm_mlir.dialect.rewriting import ERASE, name_of, pattern
from norm_mlir.dialect.values import Value, integer, integer_attribute

_FORMS = {4: "b32", 8: "v2.b32", 16: "v4.b32"}
"""The PTX type of an access, by its size in bytes. Narrower accesses ran slower with the hint."""


ROW_HINT, TILE_HINT = "cs", "L1::no_allocate.L2::256B"
"""The qualifiers of a non-temporal load. A tile's load takes part of each row, so L2 fetches the rest."""


@pattern("llvm.intr.prefetch", "llvm.load", "llvm.store", "nvvm.cp.async.shared.global")
def lower_cache_hints(op: ir.OpView, hint: str) -> object:
    """Rewrites a prefetch or a non-temporal access as inline PTX, if one instruction can make it."""
    if name_of(op).startswith("nvvm."):
        size = op.attributes["size"].value
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::256B [$0], [$1], {size};"
        operands = [llvm.ptrtoint(integer(32), op.operands[0]), op.operands[1]]
        llvm.inline_asm(None, operands, text, "r,l,~{memory}", has_side_effects=True)
        return ERASE
    if name_of(op) == "llvm.intr.prefetch":
        llvm.inline_asm(None, [op.addr], "prefetch.global.L2 [$0];", "l", has_side_effects=True)
        return ERASE
    stores = name_of(op) == "llvm.store"
    type_ = (op.value if stores else op.result).type
    if op.nontemporal and isinstance(type_, ir.VectorType):
        size = type_.shape[0] * type_.element_type.width // 8
        if size in _FORMS and op.alignment.value >= size:
            words = ir.VectorType.get([size // 4], integer(32))
            return _store(op, words) if stores else _load(op, words, hint)
    return None


def _store(op: ir.OpView, words: ir.Type) -> object:
    (count,), data = words.shape, llvm.bitcast(words, op.value)
    parts = [llvm.extractelement(data, _place(position)) for position in range(count)]
    text = f"st.global.cs.{_FORMS[4 * count]} [${count}], {_registers(count)};"
    llvm.inline_asm(None, [*parts, op.addr], text, "r," * count + "l,~{memory}", has_side_effects=True)
    return ERASE


def _load(op: ir.OpView, words: ir.Type, hint: str) -> Value:
    (count,), word, data = words.shape, words.element_type, llvm.mlir_poison(words)
    result = llvm.StructType.get_literal([word] * count) if count > 1 else word
    text = f"ld.global.{hint}.{_FORMS[4 * count]} {_registers(count)}, [${count}];"
    parts = llvm.inline_asm(result, [op.addr], text, "=r," * count + "l", has_side_effects=True)
    for position in range(count):
        part = llvm.extractvalue(word, parts, [position]) if count > 1 else parts
        data = llvm.insertelement(data, part, _place(position))
    return Value(llvm.bitcast(op.result.type, data))


def _place(position: int) -> ir.Value:
    return llvm.mlir_constant(integer_attribute(position, 32))


def _registers(count: int) -> str:
    return "{" + ", ".join(f"${position}" for position in range(count)) + "}"
