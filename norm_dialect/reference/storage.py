"""Reads a tensor back from the array that stores it packed or shuffled."""

import numpy as np

from norm_mlir.dialect.reference.interval import Array
from norm_mlir.dialect.types import SHUFFLE_COLUMNS, SHUFFLE_ROWS, SHUFFLED, Tensor


def unpack(stored: Array, type_: Tensor, rows: int) -> Array:
    """Returns `stored` in the type's own shape. `rows` is its first size, without a shuffle's padding."""
    if type_.element.per_byte > 1:
        nibbles = np.stack([stored & 15, stored >> 4], axis=-1)
        return nibbles.reshape(*stored.shape[:-1], 2 * stored.shape[-1]).view(type_.element.dtype)
    if type_.layout == SHUFFLED:
        # In memory a tile runs by column mod 4, row mod 16, the columns' half, and the rows' half.
        height, width = stored.shape
        tiles = stored.reshape(height // SHUFFLE_ROWS, width // SHUFFLE_COLUMNS, 4, 16, 2, 2)
        return tiles.transpose(0, 5, 3, 1, 4, 2).reshape(height, width)[:rows, : type_.shape[1]]
    return stored
