"""A kernel that only moves data. Importing this needs Triton."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def stream(  # type: ignore[no-untyped-def]
    first,
    second,
    third,
    out,
    SOURCES: tl.constexpr,
    BLOCK: tl.constexpr,
    LOAD: tl.constexpr,
    STORE: tl.constexpr,
):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(first + offsets, cache_modifier=LOAD)
    if SOURCES >= 2:
        values += tl.load(second + offsets, cache_modifier=LOAD)
    if SOURCES == 3:
        values += tl.load(third + offsets, cache_modifier=LOAD)
    tl.store(out + offsets, values.to(out.dtype.element_ty), cache_modifier=STORE)
