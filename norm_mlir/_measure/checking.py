"""Makes random inputs for a function, and checks its results against the reference."""

import functools
import math
import operator
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.limits import MAX_ROW_LENGTH
from norm_mlir.dialect.reference import Reference
from norm_mlir.dialect.reference.interval import Array
from norm_mlir.dialect.reference.tolerance import Verdict, judge, unpack
from norm_mlir.dialect.types import I1, INTEGERS, TILINGS, Shape, Tensor, format_shape
from norm_mlir.lowering.environment import host_threads

_SLICE_ELEMENTS = 1 << 18
"""The reference takes a large batch in slices of about this size, which bounds its float64 temporaries."""


def fixed_sizes(shapes: Iterable[Shape]) -> dict[int, int]:
    """Returns the static sizes that do not broadcast, by negative axis. These also fix those axes of x."""
    return {
        axis: size for shape in shapes for axis, size in enumerate(shape, -len(shape)) if size and size > 1
    }


def input_shapes(types: Sequence[Tensor], rows: int, columns: int) -> list[tuple[int, ...]]:
    """Returns a concrete shape for each type.

    A dynamic axis takes the size that another argument fixes for it. Failing that, the last axis gets
    `columns`, the innermost of the others gets `rows`, and the rest get 2.
    """
    shapes = [type_.shape for type_ in types]
    deepest = max(shapes, key=lambda shape: (len(shape), shape.count(None)), default=())
    batch = max((axis for axis, size in enumerate(deepest[:-1], -len(deepest)) if size is None), default=0)
    sizes = {batch: rows, -1: columns}
    sizes |= fixed_sizes(shape for shape in shapes if shape[-1:] == deepest[-1:] or not deepest[-1])
    return [
        tuple(sizes.get(axis, 2) if size is None else size for axis, size in enumerate(shape, -len(shape)))
        for shape in shapes
    ]


def random_inputs(types: Sequence[Tensor], rows: int, columns: int, seed: int) -> list[Array]:
    generator = np.random.default_rng(seed)
    arrays, shapes = [], input_shapes(types, rows, columns)
    _check_room(shapes)
    for type_, shape in zip(types, shapes):
        values: Array = np.asarray(generator.standard_normal(shape, np.float32))
        if type_.element in INTEGERS:  # Positions, and the operands of integer ops: small, and never zero.
            values = values > 0 if type_.element is I1 else np.asarray(generator.integers(1, 8, shape))
        elif all(size == 1 for size in type_.shape):  # Most likely a static scale: make some codes saturate.
            values = np.asarray((1 + np.abs(values)) / 100)
        arrays.append(values.astype(type_.element.dtype))
    return arrays


def random_weight(type_: Tensor, columns: int, seed: int) -> Array:
    """Returns a linear layer's weight. One of 16 bits keeps the size of the rows that it multiplies."""
    shape = tuple(size or columns for size in type_.shape)
    _check_room([shape])
    spread = shape[-1] ** -0.5 if type_.element.size > 1 else 2
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * spread).astype(
        type_.element.dtype
    )


def _check_room(shapes: Sequence[tuple[int, ...]]) -> None:
    for shape in shapes:
        if shape and shape[-1] > MAX_ROW_LENGTH:
            raise NormError(f"a row may have at most {MAX_ROW_LENGTH} columns, not {shape[-1]}")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if sum(map(math.prod, shapes)) * np.float32().itemsize > memory:
        largest = format_shape(max((math.prod(shape), shape) for shape in shapes)[1])
        raise NormError(f"out of memory: inputs of {largest} do not fit this machine's {memory >> 30} GiB")


def first_fault(reference: Reference, arguments: Sequence[Array], results: Sequence[Array]) -> str:
    """Returns what is wrong with the first result that misses the reference, or an empty string."""
    verdicts = enumerate(check(reference, arguments, results))
    return next((f"result {n} is wrong: {each}" for n, each in verdicts if not each.passed), "")


def check(reference: Reference, arguments: Sequence[Array], results: Sequence[Array]) -> list[Verdict]:
    """Compares each result with the reference, and returns a verdict for each."""
    if reference.sums_rows:  # Slices of the batch would have other sums.
        verdicts = [
            judge(unpack(result, type_, len(np.atleast_1d(expected.value))), expected, type_.element)
            for result, type_, expected in zip(results, reference.results, reference(arguments))
        ]
        return [replace(v, narrow=False, is_loose=True) if reference.rounds_inside else v for v in verdicts]
    tables = reference.tables
    whole = max((a for i, a in enumerate(arguments) if i not in tables), key=lambda a: (a.ndim, a.size))
    unpadded = (a for a, type_ in zip(results, reference.results) if a.ndim and type_.layout not in TILINGS)
    rows = len(next(unpadded, whole))
    results = [unpack(result, type_, rows) for result, type_ in zip(results, reference.results)]
    elements = [type_.element for type_ in reference.results]

    def is_batched(array: Array) -> bool:
        return array.ndim == whole.ndim and len(array) == len(whole)

    def judge_rows(rows: slice) -> list[Verdict]:
        cut = [a[rows] if is_batched(a) and i not in tables else a for i, a in enumerate(arguments)]
        return list(map(judge, (result[rows] for result in results), reference(cut), elements))

    if whole.ndim < 2 or whole.size <= _SLICE_ELEMENTS or not all(map(is_batched, results)):
        return list(map(judge, results, reference(arguments), elements))
    step = max(1, _SLICE_ELEMENTS // math.prod(whole.shape[1:]))
    with ThreadPoolExecutor(host_threads()) as pool:
        parts = list(pool.map(judge_rows, [slice(row, row + step) for row in range(0, len(whole), step)]))
    return [functools.reduce(operator.add, verdicts) for verdicts in zip(*parts)]
