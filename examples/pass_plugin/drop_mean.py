"""A pass plugin: `norm-opt --load-pass-plugin drop_mean.py --drop-mean`. drop_mean.mlir is its lit test."""

from dataclasses import dataclass

from torch_mlir import ir

from norm_mlir import norm


@dataclass(frozen=True)
class DropMean(norm.Pass):
    """Replace each LayerNorm by an RMSNorm, for a model whose rows already have a mean of zero."""

    name = "drop-mean"
    anchors = ("builtin.module", "func.func")

    least_eps: float = 0.0
    """A field is an option: `--drop-mean=least-eps=1e-5` raises any smaller eps to that."""

    def rewrite(self, op: ir.OpView) -> None:
        for old in norm.walk(op, "norm.layernorm"):
            if old.mean is not None:
                raise norm.IRError.at(old, "--drop-mean cannot replace a LayerNorm that returns its mean")
            new = norm.RMSNorm(
                old.x,
                old.weight,
                old.bias,
                eps=max(old.eps, self.least_eps),
                weight_offset=old.weight_offset or None,
                round_before_weight=old.round_before_weight,
                y=old.y.type,
                loc=old.location,
                ip=ir.InsertionPoint(old),
            )
            old.y.replace_all_uses_with(new.y)
            old.erase()
