"""The ops of the norm dialect. `semantics.py` defines what they compute."""

from norm_mlir.dialect.ops.attention import (
    FP8,
    HALVES,
    MODIFIERS,
    Attention,
    Merge,
    Modifier,
    ModifierType,
    SplitAttention,
    TileOp,
    workspace_of,
)
from norm_mlir.dialect.ops.backward import Backward, LayerNormBackward, RMSNormBackward
from norm_mlir.dialect.ops.base import NormDialect, NormOp, Role, is_table
from norm_mlir.dialect.ops.grouped import GROUP_AXES, GroupNorm, Pool, rows_in_group
from norm_mlir.dialect.ops.linear import FACTORS, MAX_FEATURES, Linear
from norm_mlir.dialect.ops.normalization import (
    SMALLEST_FLOOR,
    FusedAdd,
    L2Norm,
    LayerNorm,
    Normalization,
    RMSNorm,
)
from norm_mlir.dialect.ops.quantization import (
    MX_BLOCK,
    SMALLEST_AMAX,
    Amax,
    DynamicQuant,
    Quant,
    QuantBounded,
    QuantGlobal,
    Quantization,
    QuantStatic,
)
from norm_mlir.dialect.ops.rotary import Rope, Rotate, Turn
from norm_mlir.dialect.ops.row import Broadcast, Column, Gather, Reduce, SumRows, reads_table
from norm_mlir.dialect.ops.selection import Rows, Slice
from norm_mlir.dialect.ops.store import STORED, Placement, Store

LAYER_OPS = (
    RMSNorm,
    LayerNorm,
    L2Norm,
    GroupNorm,
    FusedAdd,
    Quant,
    QuantBounded,
    QuantGlobal,
    QuantStatic,
    Amax,
    Rope,
    Rotate,
    Turn,
    Rows,
    Slice,
    Store,
    RMSNormBackward,
    LayerNormBackward,
    Attention,
    Linear,
)
"""The ops that people and the importer write, as opposed to those of a row program."""
