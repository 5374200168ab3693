"""Finds the indexed writes of an ATen graph that a kernel may make in place.

The graph is functional: such a write gives a new tensor, which a `copy_` at the end puts back into the input.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from norm_mlir.dialect.ops import STORED
from norm_mlir.torch._compile.editing import is_same_size, value_of
from norm_mlir.torch._compile.shadow import READ_NO_ELEMENTS
from norm_mlir.torch._execution.arrays import ELEMENT_OF

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten.reshape.default, _aten._unsafe_view.default)
_FILLS = (_aten.full.default, _aten.zeros.default)


@dataclass(frozen=True)
class CacheWrite:
    node: fx.Node
    cache: fx.Node
    rows: fx.Node
    slots: fx.Node
    """One index for each position on the axis `axis` of `rows`."""
    axis: int
    cache_axes: Sequence[Sequence[int]]
    """For each axis of `rows`, the axes of the cache that take its place. Only `axis` may have several."""
    wraps: bool
    write_back: fx.Node | None
    """The `copy_` into the graph's input, or None if the cache is a tensor that the graph fills itself."""


def find_cache_writes(graph: fx.Graph) -> Iterator[CacheWrite]:
    for node in list(graph.nodes):
        if not (found := _read(node)):
            continue
        cache, rows, slots, indexed, wraps = found
        write_back = _write_back(node, cache)
        if (write_back or cache.target in _FILLS) and _has_types(cache, rows, slots):
            others = [[axis] for axis in range(value_of(cache).ndim) if axis not in indexed]
            # As in NumPy, indices that are not adjacent put their axis first.
            axis = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
            axes = [*others[:axis], indexed, *others[axis:]]
            write = CacheWrite(node, cache, rows, slots, axis, axes, wraps, write_back)
            if _has_shapes(write):
                yield write


def _read(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node, list[int], bool] | None:
    """Returns a write's cache, rows and slots, the axes that those index, and whether negative ones wrap."""
    arguments: Any = node.args
    if node.target is _aten.index_copy.default:
        cache, axis, slots, rows = arguments
        return cache, rows, slots, [axis % max(value_of(cache).ndim, 1)], False
    if node.target is not _aten.index_put.default or any(arguments[3:]) or node.kwargs.get("accumulate"):
        return None
    cache, indices, rows = arguments[:3]
    indexed = [axis for axis, index in enumerate(indices) if index is not None]
    slots = indices[indexed[0]] if len(indexed) == 1 else None
    if len(indexed) == 2:
        slots = _paged_slots(indices[indexed[0]], indices[indexed[1]], value_of(cache).shape[indexed[1]])
    return slots and (cache, rows, slots, indexed, True)


def _paged_slots(page: fx.Node, place: fx.Node, size: Any) -> fx.Node | None:
    """Returns `slots` if the two indices are `slots // size` and `slots % size`."""
    rounds_down = page.target is _aten.div.Tensor_mode and page.kwargs.get("rounding_mode") == "floor"
    if not (rounds_down or page.target is _aten.floor_divide.default):
        return None
    if place.target is not _aten.remainder.Scalar or place.args[0] is not page.args[0]:
        return None
    divisors = fx.map_arg((page.args[1], place.args[1]), value_of)
    fits = all(isinstance(each, int | torch.SymInt) and is_same_size(each, size) for each in divisors)
    return page.all_input_nodes[0] if fits else None


def _write_back(write: fx.Node, cache: fx.Node) -> fx.Node | None:
    """Returns the `copy_` of a write's result into an input, if nothing else reads that input's elements."""
    chain = [write, cache]
    while chain[-1].target in _RESHAPES:
        chain.append(chain[-1].all_input_nodes[0])
    readers = {user for node in chain[1:] for user in node.users if user.target not in READ_NO_ELEMENTS}
    others = [user for user in readers.difference(chain) if user.users or user.is_impure()]
    if chain[-1].op != "placeholder" or len(others) != 1 or others[0].target is not _aten.copy_.default:
        return None
    destination, source = others[0].args[:2]
    while isinstance(source, fx.Node) and source.target in _RESHAPES:
        source = source.args[0]
    is_whole = source is write and destination is chain[-1]
    # A reshape of a packed tensor is a view, and any other might be a copy.
    is_view = len(chain) == 2 or value_of(chain[-1]).is_contiguous()
    return others[0] if is_whole and is_view else None


def _has_types(cache: fx.Node, rows: fx.Node, slots: fx.Node) -> bool:
    old, new, index = map(value_of, (cache, rows, slots))
    is_storable = old.dtype == new.dtype and ELEMENT_OF.get(old.dtype) in STORED
    is_index = index.dtype in (torch.int32, torch.int64) and index.ndim == 1
    return is_storable and is_index and old.device == new.device == index.device and rows is not cache


def _has_shapes(write: CacheWrite) -> bool:
    """Returns whether whole rows of a static length are written, with nothing broadcast."""
    cache, rows = value_of(write.cache).shape, value_of(write.rows).shape
    wanted = [cache[axes[0]] for axes in write.cache_axes]
    wanted[write.axis] = value_of(write.slots).shape[0]
    found = [*[1] * (len(wanted) - len(rows)), *rows]
    is_row = write.axis < len(wanted) - 1
    return is_row and len(found) == len(wanted) and all(guard_or_false(a == b) for a, b in zip(found, wanted))
