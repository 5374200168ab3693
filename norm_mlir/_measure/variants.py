"""The kernels that the benchmark, the tuner and the tests all take from one list."""

from dataclasses import dataclass
from typing import Any

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.building import build_function
from norm_mlir.dialect.context import session
from norm_mlir.dialect.types import (
    E2M1,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    E8M0,
    F32,
    I8,
    I64,
    Element,
    Shape,
    Tensor,
)

HEAD = 128
"""The columns of one attention head."""
POSITIONS = 4096
"""The rows of a table of angles."""


@dataclass(frozen=True)
class Variant:
    name: str
    centred: bool = False
    """LayerNorm with a bias, and not RMSNorm."""
    add: bool = False
    post_norm: bool = False
    """Nothing else uses the sum, so it is neither rounded nor stored."""
    statistics: bool = False
    codes: Element | None = None
    smooth: bool = False
    static: bool = False
    group: int = 0
    mx: bool = False
    rope: bool = False
    """The columns are the Q and K heads of a token, each normalised and turned by itself."""
    backward: bool = False
    """The gradients. With `add`, x is the stored sum, and that sum's own gradient is added to dx."""

    @property
    def eps(self) -> float:
        return 1e-5 if self.centred else 1e-6

    @property
    def stores_sum(self) -> bool:
        return self.add and not self.post_norm

    @property
    def roles(self) -> list[str]:
        """The arguments, in order."""
        if self.backward:
            return ["dy", "x", *["mean"] * self.centred, "rstd", "weight", *["dtotal"] * self.add]
        present = {
            "x": True,
            "residual": self.add,
            "weight": True,
            "bias": self.centred,
            "smooth": self.smooth,
            "scale": self.static,
            "table": self.rope,
            "positions": self.rope,
        }
        return [role for role, is_present in present.items() if is_present]

    @property
    def column_multiple(self) -> int:
        """Rope needs a head of Q and one of K."""
        return 2 * HEAD if self.rope else self.group or 1

    def text(self, columns: int, element: Element) -> str:
        """A function of the variant's name, for any number of rows."""
        row = (columns // HEAD, HEAD) if self.rope else (columns,)
        types = {
            **dict.fromkeys(("x", "residual", "dy", "dtotal"), Tensor((None, *row), element)),
            **dict.fromkeys(("mean", "rstd"), Tensor((None, 1), F32)),
            **dict.fromkeys(("weight", "bias"), Tensor(row, element)),
            "smooth": Tensor(row, F32),
            "scale": Tensor((1,), F32),
            "table": Tensor((POSITIONS, HEAD), element),
            "positions": Tensor((None, 1, 1), I64),
        }

        def body(arguments: list[ir.Value]) -> list[ir.Value]:
            build = self._backward if self.backward else self._forward
            return build(dict(zip(self.roles, arguments)), types["x"].shape, element)

        with session():
            build_function(module := ir.Module.create(), self.name, [types[r] for r in self.roles], body)
            return str(module)

    def _backward(self, given: dict[str, Any], shape: Shape, element: Element) -> list[Any]:
        dx, *sums = (ops.LayerNormBackward if self.centred else ops.RMSNormBackward).create(
            [value for role, value in given.items() if role != "dtotal"],
            [Tensor(shape, F32 if self.add else element).type, *[given["weight"].type] * (1 + self.centred)],
        )
        if self.add:
            (dx,) = ops.FusedAdd.create([dx, given["dtotal"]], [given["x"].type])
        return [dx, *sums]

    def _forward(self, given: dict[str, Any], shape: Shape, element: Element) -> list[Any]:
        narrow, wide, per_row = (
            t.type for t in (Tensor(shape, element), Tensor(shape, F32), Tensor((None, 1), F32))
        )
        x = given["x"]
        if self.add:
            (x,) = ops.FusedAdd.create([x, given["residual"]], [narrow if self.stores_sum else wide])
        y, *saved = (ops.LayerNorm if self.centred else ops.RMSNorm).create(
            [x, given["weight"], given.get("bias")],
            [
                wide if self.codes or self.rope else narrow,
                *[per_row] * (self.statistics * (1 + self.centred)),
            ],
            eps=self.eps,
        )
        results = [y]
        if self.rope:
            results = ops.Rope.create([y, given["table"], given["positions"]], [narrow], style="half")
        elif self.codes and self.static:
            results = ops.QuantStatic.create([y, given["scale"]], [Tensor(shape, self.codes).type])
        elif self.codes:
            scales = Tensor(
                (None, (shape[-1] or 0) // self.group if self.group else 1), E8M0 if self.mx else F32
            )
            results = ops.Quant.create(
                [y, given.get("smooth")], [Tensor(shape, self.codes).type, scales.type]
            )
        return [*results, *[x] * self.stores_sum, *saved]


def key_heads(heads: int) -> int:
    """How many of a token's Q and K heads are K's. V has as many again, packed behind them."""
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
        Variant("rmsnorm_backward", backward=True),
        Variant("rmsnorm_add_backward", add=True, backward=True),
        Variant("layernorm_backward", centred=True, backward=True),
    )
}
