"""The cases that norm-bench and norm-tune run, and the suites that group them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from norm_mlir._measure.attention_cases import AttentionCase, attention_suite
from norm_mlir._measure.checking import input_shapes
from norm_mlir._measure.linear_cases import LinearCase, linear_suite
from norm_mlir._measure.matching import VariantMatch, match_variant
from norm_mlir._measure.variants import POSITIONS, VARIANTS, Variant
from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.diagnostics import Source, located_in
from norm_mlir.dialect.reference import Reference
from norm_mlir.dialect.rewriting import body_of, symbol_of, walk
from norm_mlir.dialect.types import BF16, F16, F32, Element, Tensor, format_shape
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.fuse.joining import ONE_LAUNCH
from norm_mlir.passes.kernels import kernels, require_kernels
from norm_mlir.passes.tile_program import is_tiled

Size = tuple[int, int]
"""Rows and columns."""

SUITES = ("standard", "widths", "decode", "images", "attention", "linear")
SWEEP_ELEMENTS = 1 << 28
SITE_SIZE = (4096, 4096)
"""The default rows and columns for the dynamic axes of a model's kernels."""

_ATTENTION_SIZE, _LINEAR_SIZE = (8, 2048), (1, 4096)
_TILE_SUITES: dict[str, Callable[[Element, bool], Iterator["AnyCase"]]] = {
    "attention": attention_suite,
    "linear": linear_suite,
}

_STANDARD = (
    ((64, 256), F32),
    ((128, 1024), F32),
    ((32, 128), F16),
    ((64, 2000), F32),
    ((16, 512), BF16),
    ((1024, 8192), BF16),
    ((32768, 8192), BF16),
)
_SWEEP_WIDTHS = sorted(
    [*(1 << bits for bits in range(7, 19)), 160, 768, 2880, 5120, 7168, 12288, 20480, 1001, 4097, 16385]
)
_DECODE_ROWS, _DECODE_WIDTHS = (1, 8, 64), (2048, 4096, 8192, 16384)
_IMAGES = ((1, 128, 512 * 512), (1, 512, 128 * 128), (8, 320, 64 * 64), (8, 640, 32 * 32), (8, 1280, 16 * 16))
"""The batch, the channels and the positions of GroupNorms in Stable Diffusion's decoder and U-Net."""
_DEFAULT_VARIANTS = {
    "widths": ("rmsnorm", "rmsnorm_add_dq"),
    "decode": ("rmsnorm", "rmsnorm_add", "rmsnorm_add_dq"),
}


@dataclass(frozen=True)
class Case:
    """One kernel with concrete shapes: a variant, or a kernel (a site) from an imported model."""

    suite: str
    name: str
    text: str
    """The IR of one function, whose symbol is `name`."""
    types: tuple[Tensor, ...]
    shapes: tuple[tuple[int, ...], ...]
    """The shape of each argument."""
    reference: Reference
    variant: Variant | None
    """None for a kernel from a model."""
    match: VariantMatch | None
    """The variant that the peers run for comparison, if there is one."""
    sums: tuple[int, ...] = ()
    """The positions of the results that are sums over rows, such as dweight."""
    sums_by_column: bool = False
    """Whether each column of those sums depends only on the same column of the arguments."""

    @property
    def x(self) -> int:
        """The position of the largest argument, whose shape is the kernel's."""
        others = (i for i in range(len(self.shapes)) if i not in self.reference.tables)
        return max(others, key=lambda i: (math.prod(self.shapes[i]), len(self.shapes[i])))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[self.x]

    @property
    def element(self) -> Element:
        return self.types[self.x].element

    @property
    def size(self) -> str:
        """The shape as the user gave it. For rope, all of a token's heads count as its columns."""
        if self.variant and self.variant.stores:
            return format_shape(
                (self.shape[0], math.prod(self.shape[1:]) + 2 * math.prod(self.shapes[-1][1:]))
            )
        return format_shape((self.shape[0], math.prod(self.shape[1:])) if self.variant else self.shape)

    @property
    def title(self) -> str:
        return f"{self.name} {self.size}"

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def pools(self) -> bool:
        """Whether it has a GroupNorm that takes two launches."""
        return self.reference.joint_axes > 1 and ops.rows_in_group(self.shape) > 1

    @property
    def bytes_moved(self) -> int:
        """The least traffic: each argument read once, each result written once, one table row a row."""
        total = 0
        for position, (type_, shape) in enumerate(zip(self.types, self.shapes)):
            if position in self.reference.tables:
                shape = (min(shape[0], self.rows), *shape[1:])
            total += math.prod(shape) * type_.element.size
        for position, result in enumerate(self.reference.results):
            rows = self.rows
            if position in self.sums or (self.variant and self.variant.stores):
                sizes = zip(result.shape[-2::-1], self.shape[-2::-1])
                rows = math.prod(declared or found for declared, found in sizes)
            columns = result.shape[-1] or self.shape[-1]
            total += rows * columns * result.element.size // result.element.per_byte
        return total


AnyCase = Case | AttentionCase | LinearCase


def _case(suite: str, function: ir.OpView, size: Size, variant: Variant | None = None) -> Case:
    reference, types = Reference(function), tuple(map(Tensor.of, function.arguments))
    sized = list(types)
    for i in reference.tables:
        sized[i] = replace(types[i], shape=(types[i].shape[0] or POSITIONS, *types[i].shape[1:]))
    text, shapes = function.get_asm(use_local_scope=True), tuple(input_shapes(sized, *size))
    in_order = tuple(range(len(reference.results)))
    match = VariantMatch(variant, in_order) if variant else match_variant(function)
    *body, terminator = body_of(function).operations
    totals = [total for op in body if isinstance(op, ops.Backward) for total in op.sums]
    sums = tuple(position for position, result in enumerate(terminator.operands) if result in totals)
    by_column = sum(not isinstance(op, ops.FusedAdd) for op in body) == 1
    return Case(suite, symbol_of(function), text, types, shapes, reference, variant, match, sums, by_column)


def variant_case(suite: str, variant: Variant, size: Size, element: Element) -> Case:
    with session():
        module = parse(variant.text(size[1], element))
        return _case(suite, module.body.operations[0], size, variant)


@dataclass(frozen=True)
class Selection:
    """The variants, shapes and types that the user chose. An empty field leaves the choice to the suite."""

    variants: Sequence[str] = ()
    sizes: Sequence[Size] = ()
    widths: Sequence[int] = ()
    elements: Sequence[Element] = ()
    sweep_elements: int = SWEEP_ELEMENTS
    is_gpu: bool = True

    def cases(self, suite: str) -> Iterator[AnyCase]:
        """Yields the cases whose groups divide their rows. The suite "shapes" has the chosen sizes."""
        if suite in _TILE_SUITES:
            for element in self.elements or [BF16]:
                yield from _TILE_SUITES[suite](element, self.is_gpu)
            return
        if suite == "images":
            yield from self._images()
            return
        for size, usual in self._sizes(suite):
            for element in self.elements or [usual]:
                for name in self.variants or _DEFAULT_VARIANTS.get(suite, list(VARIANTS)):
                    if size[1] % VARIANTS[name].column_multiple == 0:
                        yield variant_case(suite, VARIANTS[name], size, element)

    def _images(self) -> Iterator[Case]:
        chosen = [VARIANTS[name] for name in self.variants or VARIANTS if VARIANTS[name].channels]
        for (batch, channels, positions), element, variant in product(
            _IMAGES, self.elements or [BF16], chosen
        ):
            sized = replace(variant, channels=channels)
            yield variant_case("images", sized, (batch, channels * positions), element)

    def _sizes(self, suite: str) -> Sequence[tuple[Size, Element]]:
        if suite == "standard":
            return _STANDARD
        sizes = self.sizes
        if suite == "widths":
            sizes = [(max(self.sweep_elements // width, 1), width) for width in self.widths or _SWEEP_WIDTHS]
        elif suite == "decode":
            sizes = [(rows, width) for width in self.widths or _DECODE_WIDTHS for rows in _DECODE_ROWS]
        return [(size, BF16) for size in sizes]


def site_cases(
    code: str | bytes, source: Source, sizes: Sequence[Size], apart: bool, say: Callable[[str], None]
) -> list[AnyCase]:
    """Returns a case for each distinct kernel of a module, with `sizes` for its dynamic axes.

    For attention a size is the batch and the keys, and a dynamic number of queries is 1. With `apart`, each
    part of a joint kernel is a case. A kernel that stores into a cache is skipped, with a message to `say`.
    """

    def cases_of(kernel: ir.OpView) -> Iterator[AnyCase]:
        if walk(kernel, ops.Store.OPERATION_NAME):
            say(f"{symbol_of(kernel)}: skipped, since it stores into a cache, whose slots we cannot guess")
            return iter(())
        if not is_tiled(kernel):
            return (_case("sites", kernel, size) for size in sizes or [SITE_SIZE])
        if walk(kernel, ops.Linear.OPERATION_NAME):
            return (LinearCase.of("sites", kernel, size) for size in sizes or [_LINEAR_SIZE])
        named = [dict(zip(("batch", "keys"), size)) for size in sizes or [_ATTENTION_SIZE]]
        return (AttentionCase.of("sites", kernel, each) for each in named)

    with session(), located_in(source):
        module = parse(code)
        require_kernels(module.operation)
        for function in walk(module.operation, "func.func") if apart else ():
            if ONE_LAUNCH in function.attributes:
                del function.attributes[ONE_LAUNCH]
        Fuse().run(module.operation)
        functions = kernels(module.operation, Fuse.name)
        found = [case for kernel in functions for case in cases_of(kernel)]
    return list({(case.name, str(case.shapes)): case for case in found if 0 not in case.shape}.values())
