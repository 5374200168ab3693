"""The ops that give a kernel its rows when it has no norm to take them from."""

from norm_mlir.dialect import checks
from norm_mlir.dialect.checks import Invalid
from norm_mlir.dialect.ops.base import NormOp


class Rows(NormOp, name="rows"):
    """Returns x unchanged, and so makes a kernel of the arith and math ops that touch it.

    %y = "norm.rows"(%product) : (tensor<?x64xbf16>) -> tensor<?x64xbf16>
    """

    result_roles = ("y",)
    same_types = {"y": "x"}

    def check(self) -> None:
        x = checks.rows("x", self.operands[0])
        checks.tensor("y", self.results[0], [x.element], x.shape)


class Slice(NormOp, name="slice"):
    """Reads evenly spaced columns of a tensor in memory: `y[..., c] = x[..., start + c * step]`.

    Both row lengths are static. Like `norm.rows` it makes a kernel, which has y's shape.

        %up = "norm.slice"(%both) {start = 1, step = 2} : (tensor<?x128xbf16>) -> tensor<?x64xbf16>
    """

    result_roles = ("y",)
    known = {"start": checks.whole(least=0), "step": checks.whole(least=1)}
    required = ("start", "step")

    def check(self) -> None:
        x, length = checks.static_rows("x", self.operands[0])
        _, count = checks.static_rows("y", self.results[0])
        checks.tensor("y", self.results[0], [x.element], (*x.shape[:-1], count))
        if (last := self.option("start") + (count - 1) * self.option("step")) >= length:
            raise Invalid(f"reads up to column {last}, but x is {x}")
