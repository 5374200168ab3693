"""Attention, the modifiers that give it further tensors, and the two ops that it is split into."""

from typing import TYPE_CHECKING

from norm_mlir.dialect import checks
from norm_mlir.dialect.attention_sizes import STATISTICS, check_sizes
from norm_mlir.dialect.bindings import ext, ir
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.ops.base import NormDialect, NormOp, Role
from norm_mlir.dialect.rewriting import producer
from norm_mlir.dialect.types import (
    BF16,
    CODES,
    F16,
    F32,
    FLOATS,
    I1,
    I32,
    I64,
    PARTIAL_SUMS,
    Element,
    Tensor,
    per_row,
    shape_of,
)

HALVES = (F16, BF16)
FP8 = tuple(element for element in CODES if element.has_nan)
_EMPTY = {"empty": checks.one_of("zeros", "nan", default="zeros")}


class ModifierType(ext.Type, dialect=NormDialect, name="modifier"):  # type: ignore[misc, call-arg]
    """The result of a modifier. An op's optional operands must share one type, which tensors would not."""


class Modifier(NormOp):
    """An op that hands tensors to the `norm.attention` that takes its result."""

    if TYPE_CHECKING:
        elements: tuple[Element, ...]

    result_roles = ("modifier",)
    other_types = {"modifier": ModifierType}
    elements = (I32, I64)

    def check(self) -> None:
        for role, operand in zip(self.roles, self.operands):
            checks.tensor(role, operand, self.elements)
        if str(self.result.type) != f"!{ModifierType.type_name}":
            raise Invalid(f"must return !{ModifierType.type_name}, but returns {self.result.type}")


class Mask(Modifier, name="mask"):
    """Hides the keys where a mask is false, or adds a mask of floats to the scores.

    The mask is batch x heads x queries x keys, and any of those sizes may be 1.

        %m = "norm.mask"(%mask) : (tensor<?x1x?x?xi1>) -> !norm.modifier
    """

    roles = {"mask": Role.TABLE}
    elements = (I1, *FLOATS)


class Lengths(Modifier, name="lengths"):
    """Gives the number of keys in each sequence. A length is clamped to the keys that there are.

    %l = "norm.lengths"(%lengths) : (tensor<?xi32>) -> !norm.modifier
    """

    roles = {"lengths": Role.TABLE}


class Pages(Modifier, name="pages"):
    """Makes k and v paged caches, pages x page size x KV heads x head size, and lists each sequence's pages.

    A page number is clamped to the cache.

        %p = "norm.pages"(%table) : (tensor<?x?xi32>) -> !norm.modifier
    """

    roles = {"pages": Role.TABLE}


class QueryStarts(Modifier, name="query_starts"):
    """Makes q ragged: it has a batch of 1, and sequence i has its queries from starts[i] to starts[i + 1].

    A query that is in no sequence sees no key.

        %s = "norm.query_starts"(%starts) : (tensor<?xi32>) -> !norm.modifier
    """

    roles = {"query_starts": Role.TABLE}


class KeyStarts(Modifier, name="key_starts"):
    """Makes k and v ragged, as `norm.query_starts` does q.

    %s = "norm.key_starts"(%starts) : (tensor<?xi32>) -> !norm.modifier
    """

    roles = {"key_starts": Role.TABLE}


class Sinks(Modifier, name="sinks"):
    """Gives each head one more score, which takes part in the softmax and has no value.

    %s = "norm.sinks"(%sinks) : (tensor<32xf32>) -> !norm.modifier
    """

    roles = {"sinks": Role.TABLE}
    elements = FLOATS


class Scales(Modifier, name="scales"):
    """Multiplies k and v by scales, with no rounding. Each is one number, or one for each KV head.

    %s = "norm.scales"(%key_scale, %value_scale) : (tensor<f32>, tensor<f32>) -> !norm.modifier
    """

    roles = {"key_scale": Role.TABLE, "value_scale": Role.TABLE}
    operand_counts = (2,)
    elements = (F32,)


MODIFIERS = (Mask, Lengths, Pages, QueryStarts, KeyStarts, Sinks, Scales)


class TileOp(NormOp):
    """An op of the tile generator."""

    @property
    def tensors(self) -> dict[str, ir.Value]:
        """The tensors that it reads, by role."""
        return dict(zip(self.roles, self.operands))


class _Attends(TileOp):
    roles = {
        "q": Role.STREAMED,
        "k": Role.TABLE,
        "v": Role.TABLE,
        **{f"modifier {number}": Role.TABLE for number in range(1, len(MODIFIERS) + 1)},
    }
    operand_list = "modifiers"
    other_types = {operand_list: ModifierType}
    same_types = {"out": "q"}
    operand_counts = tuple(range(3, len(roles) + 1))
    known = {
        "scale": checks.f32(),
        "causal": checks.unit,
        "ahead": checks.whole(least=0),
        "window": checks.whole(least=1),
        "align": checks.one_of("last", "first", default="last"),
        "softcap": checks.f32(least=2.0**-100),
        **_EMPTY,
    }

    @property
    def tensors(self) -> dict[str, ir.Value]:
        found = dict(zip("qkv", self.operands))
        for operand in list(self.operands)[3:]:
            if not isinstance(modifier := producer(operand), Modifier):
                names = ", ".join(each.OPERATION_NAME for each in MODIFIERS)
                raise Invalid(f"an operand after v must come from one of {names}, but is {operand.type}")
            if found.keys() & modifier.roles.keys():
                raise Invalid(f"has two of '{modifier.OPERATION_NAME}'")
            found.update(zip(modifier.roles, modifier.operands))
        return found

    def check(self) -> None:
        q = checks.tensor("q", self.operands[0], HALVES)
        k = checks.tensor("k", self.operands[1], (q.element, *FP8))
        checks.tensor("v", self.operands[2], [k.element])
        check_sizes({role: shape_of(value.type) for role, value in self.tensors.items()})
        if "causal" in self.attributes and "ahead" in self.attributes:
            raise Invalid("has both 'causal' and 'ahead'; 'causal' means an 'ahead' of 0")
        _check_results(q, dict(zip(self.result_roles, self.results)))


def _check_results(q: Tensor, results: dict[str, ir.Value]) -> None:
    checks.tensor("out", results["out"], [q.element], q.shape)
    if "lse" in results and checks.tensor("lse", results["lse"], [F32]).shape != q.shape[:-1]:
        checks.tensor("lse", results["lse"], [F32], per_row(q.shape))
    if "workspace" in results and str(results["workspace"].type) != str(wanted := workspace_of(q)):
        raise Invalid(f"workspace must be {wanted}, but is {results['workspace'].type}")


def workspace_of(q: Tensor) -> Tensor:
    """Returns the type that holds each split's unnormalised rows and their statistics."""
    *leading, size = q.shape
    return Tensor((*leading, size and size + STATISTICS, None), F32, PARTIAL_SUMS)


class Attention(_Attends, name="attention"):
    """Computes `softmax(scale * q k^T) v` for each head, and optionally the log-sum-exp of the scores.

    q and out are batch x queries x heads x head size, and k and v are batch x keys x KV heads x head size.
    The last query stands at the last key, or with `align = "first"` the first at the first. A query sees the
    `window` keys that end at its own, and the `ahead` after it; `causal` is an `ahead` of 0. A query that
    sees no key gives zeros, or with `empty = "nan"` NaN. Any operands after v are modifiers.

        %out = "norm.attention"(%q, %k, %v) {causal} : (tensor<?x?x32x128xbf16>, tensor<?x?x8x128xbf16>,
            tensor<?x?x8x128xbf16>) -> tensor<?x?x32x128xbf16>
    """

    result_roles = ("out", "lse")
    result_counts = (1, 2)


class SplitAttention(_Attends, name="split_attention"):
    """Computes attention over each split of the keys, into the slices of a workspace.

    With one slice it writes out and lse instead.

        %parts, %out = "norm.split_attention"(%q, %k, %v)
            : (tensor<?x1x8x64xf16>, tensor<?x?x8x64xf16>, tensor<?x?x8x64xf16>)
            -> (tensor<?x1x8x68x?xf32, "partial_sums">, tensor<?x1x8x64xf16>)
    """

    result_roles = ("workspace", "out", "lse")
    result_counts = (2, 3)


class Merge(TileOp, name="merge"):
    """Combines the slices of a workspace into out and lse. With one slice it changes nothing.

    %new = "norm.merge"(%parts, %out)
        : (tensor<?x1x8x68x?xf32, "partial_sums">, tensor<?x1x8x64xf16>) -> tensor<?x1x8x64xf16>
    """

    roles = {"workspace": Role.STREAMED, "out": Role.DESTINATION, "lse": Role.DESTINATION}
    operand_counts = (2, 3)
    result_roles = ("out", "lse")
    result_counts = (1, 2)
    same_types = {"out_result": "out"}
    known = {**_EMPTY}

    def check(self) -> None:
        out = checks.tensor("out", self.operands[1], HALVES)
        check_sizes(dict.fromkeys("qkv", out.shape))
        _check_results(out, self.tensors)
        if [each.type for each in self.results] != [each.type for each in list(self.operands)[1:]]:
            raise Invalid("must return the types of its operands after the workspace")
