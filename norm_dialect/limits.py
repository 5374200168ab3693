"""The limits on a user's IR, which docs/limits.md lists."""

MAX_FILE_BYTES = 1 << 31
MAX_NESTING = 512
"""The deepest nesting of brackets. MLIR's parser and printer recurse, and so do we."""
MAX_EXPANSION = 1 << 24
"""The characters by which an alias, written out, may be longer than its whole file."""
MAX_RANK = 24
"""The highest rank of a tensor. NumPy broadcasts at most 32 axes, and the reference adds some."""
MAX_KERNEL_OPS = 4096
"""The most ops in a kernel on tensors. What --norm-fuse outlines stays below it when decomposed."""
MAX_ROW_LENGTH = 1 << 24
"""The longest row. Beyond this, f32 cannot count a row's elements."""
