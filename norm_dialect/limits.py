"""The limits on a user's IR, which docs/limits.md lists."""

MAX_FILE_BYTES = 1 << 31
MAX_NESTING = 512
"""Of brackets. MLIR's parser and printer recurse, and so do we."""
MAX_EXPANSION = 1 << 24
"""The characters by which an alias, written out, may be longer than its whole file."""
MAX_RANK = 24
"""NumPy broadcasts at most 32 axes, and the reference adds some."""
MAX_KERNEL_OPS = 4096
"""At any stage on tensors. What --norm-fuse outlines stays below it when decomposed."""
