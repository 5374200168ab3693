"""The list of kernels that the benchmark, the tuner and the tests share."""

from dataclasses import dataclass

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.building import RowBuilder, build_function
from norm_mlir.dialect.context import session
from norm_mlir.dialect.gating import Gating
from norm_mlir.dialect.group_view import view_groups
from norm_mlir.dialect.layer import Layer, Quantizer, build_layer
from norm_mlir.dialect.types import (
    E2M1,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    F32,
    I8,
    I64,
    Element,
    Shape,
    Tensor,
)
from norm_mlir.passes.fuse.joining import ONE_LAUNCH

HEAD = 128
"""The columns of one attention head."""
GROUPS = 32
"""The groups of a GroupNorm."""
POSITIONS = 4096
"""The number of rows in rope's table of angles."""


@dataclass(frozen=True)
class Variant:
    """A benchmarked kernel, described without its row length and element type."""

    name: str
    centred: bool = False
    """Whether the norm is LayerNorm with a bias, or else RMSNorm."""
    add: bool = False
    post_norm: bool = False
    """Whether only the norm uses the sum, which is then neither rounded nor stored."""
    statistics: bool = False
    codes: Element | None = None
    smooth: bool = False
    static: bool = False
    group: int = 0
    mx: bool = False
    rope: bool = False
    """Whether the columns are a token's Q and K heads, each of which is normalised and rotated."""
    stores: bool = False
    """Whether the columns also hold V's heads, and K and V go into a paged cache. It needs `rope`."""
    swiglu: bool = False
    """Whether `silu(gate) * x` stands in the place of the norm."""
    l2: bool = False
    """Whether an L2 norm, with eps as its floor, stands in the place of RMSNorm."""
    channels: int = 0
    """If not 0, the columns are an image with so many channels, and the norm is GroupNorm with SiLU."""
    backward: bool = False
    """Whether this is a backward pass. With `add`, x is the stored sum, whose gradient is added to dx."""

    @property
    def eps(self) -> float:
        return 1e-5 if self.centred or self.channels else 1e-6

    @property
    def has_weight(self) -> bool:
        """Whether the variant has an RMSNorm or a LayerNorm, and so a weight."""
        return not (self.swiglu or self.l2 or self.channels)

    @property
    def stores_sum(self) -> bool:
        return self.add and not self.post_norm

    @property
    def roles(self) -> list[str]:
        """The role of each argument, in order, as `build_layer` names them."""
        if self.backward:
            return ["dy", "x", *["mean"] * self.centred, "rstd", "weight", *["dtotal"] * self.add]
        if self.stores:
            return ["x", "weight", "table", "positions", "k", "k_weight", "v"]
        present = {
            "x": True,
            "residual": self.add,
            "gate": self.swiglu,
            "weight": self.has_weight or self.channels,
            "bias": self.centred or self.channels,
            "smooth": self.smooth,
            "scale": self.static,
            "table": self.rope,
            "positions": self.rope,
        }
        return [role for role, is_present in present.items() if is_present]

    @property
    def column_multiple(self) -> int:
        """The number that the row length must be a multiple of. Rope needs a head of Q and one of K."""
        return (2 + 2 * self.stores) * HEAD if self.rope else self.channels or self.group or 1

    def text(self, columns: int, element: Element) -> str:
        """Returns the IR of a function that has the variant's name and takes any number of rows."""
        if self.stores:
            return self._before_stores(columns // HEAD, element)
        row: Shape = (columns // HEAD, HEAD) if self.rope else (columns,)
        by_column = row
        if self.channels:
            row, by_column = view_groups(GROUPS, self.channels // GROUPS, columns // self.channels)
        types = {
            **dict.fromkeys(("x", "residual", "gate", "dy", "dtotal"), Tensor((None, *row), element)),
            **dict.fromkeys(("mean", "rstd"), Tensor((None, 1), F32)),
            **dict.fromkeys(("weight", "bias"), Tensor(by_column, element)),
            "smooth": Tensor(row, F32),
            "scale": Tensor((1,), F32),
            "table": Tensor((POSITIONS, HEAD), element),
            "positions": Tensor((None, 1, 1), I64),
        }
        norms = {"layernorm": self.centred, "l2norm": self.l2, "groupnorm": self.channels}
        layer = Layer(
            next((name for name, is_chosen in norms.items() if is_chosen), "rmsnorm"),
            None if self.l2 else self.eps,
            floor=self.eps if self.l2 else None,
            activation="silu" if self.channels else None,
            round_sum=self.stores_sum,
            quant=Quantizer(self.codes, self.mx, group_size=self.group or None) if self.codes else None,
            rope="half" if self.rope else None,
            gating=Gating() if self.swiglu else None,
            return_sum=self.stores_sum,
            return_stats=self.statistics,
            dx_dtypes=[element],
            sums=["weight", "bias"] if self.centred else ["weight"],
        )
        with session():
            build_layer(module := ir.Module.create(), layer, {r: types[r] for r in self.roles}, self.name)
            return str(module)

    def _before_stores(self, heads: int, element: Element) -> str:
        """Returns the IR of what is stored, with Q before it. The benchmark adds the cache and its slots."""
        q, k = (Tensor((None, n, HEAD), element) for n in (heads - 2 * key_heads(heads), key_heads(heads)))
        weight, angles = (
            Tensor((HEAD,), element),
            (Tensor((POSITIONS, HEAD), element), Tensor((None, 1, 1), I64)),
        )

        def body(given: list[ir.Value]) -> list[ir.Value]:
            def turned(x: ir.Value, weight: ir.Value) -> ir.Value:
                rows = RowBuilder(Tensor.of(x).shape)
                normed = rows.apply(ops.RMSNorm, x, weight, eps=self.eps)
                return rows.apply(ops.Rope, normed, *given[2:4], element=element)

            values = RowBuilder(k.shape).apply(ops.Rows, given[6], element=element)
            return [turned(*given[:2]), turned(*given[4:6]), values]

        with session():
            function = build_function(
                module := ir.Module.create(), self.name, [q, weight, *angles, k, weight, k], body
            )
            function.attributes[ONE_LAUNCH] = ir.UnitAttr.get()
            return str(module)


def key_heads(heads: int) -> int:
    """Returns how many of a token's Q and K heads are K's. V has as many, packed behind them."""
    return max(heads // 8, 1)


VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("rmsnorm"),
        Variant("rmsnorm_dq", codes=I8),
        Variant("rmsnorm_sq", codes=I8, smooth=True),
        Variant("rmsnorm_add", add=True),
        Variant("rmsnorm_add_dq", add=True, codes=I8),
        Variant("rmsnorm_add_sq", add=True, codes=I8, smooth=True),
        Variant("layernorm_stats", centred=True, statistics=True),
        Variant("layernorm_add_sq", centred=True, add=True, post_norm=True, codes=I8, smooth=True),
        Variant("rmsnorm_add_fp8", add=True, codes=E4M3),
        Variant("rmsnorm_add_fp8_group", add=True, codes=E4M3, group=128),
        Variant("rmsnorm_add_fp8_static", add=True, codes=E4M3, static=True),
        Variant("rmsnorm_add_e4m3fnuz", add=True, codes=E4M3_FNUZ),
        Variant("rmsnorm_add_e5m2", add=True, codes=E5M2),
        Variant("rmsnorm_add_e5m2fnuz", add=True, codes=E5M2_FNUZ),
        Variant("rmsnorm_add_mxfp8", add=True, codes=E4M3, group=32, mx=True),
        Variant("rmsnorm_add_mxfp4", add=True, codes=E2M1, group=32, mx=True),
        Variant("qk_norm_rope", rope=True),
        Variant("qk_norm_rope_store", rope=True, stores=True),
        Variant("swiglu_fp8", swiglu=True, codes=E4M3),
        Variant("l2norm", l2=True),
        Variant("groupnorm_silu", channels=128),
        Variant("rmsnorm_backward", backward=True),
        Variant("rmsnorm_add_backward", add=True, backward=True),
        Variant("layernorm_backward", centred=True, backward=True),
    )
}
