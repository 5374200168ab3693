"""--norm-raise, and the matcher behind it.

Torch and linalg ops are read into one vocabulary (`graph`), and the matcher works on that alone: `statistics`
brings per-row values to one form, `normalization` finds a norm's core, and `affine`, `residual` and
`quantization` what lies round it. `find` makes `sites` of them, which `build` turns into ops.

For those who rewrite another form of the program, such as an FX graph:

- `find_sites(function)` gives the `Findings` of a `func.func`, and changes nothing. Each `Site` is a list of
  `Step`s, one for each norm op: its operands, its attributes, its results with the values that they replace,
  and the ops that it covers. Call it inside `context.session()`.
- `TORCH_OPS` names the ops that the matcher can read, as the torch dialect does after `torch.`:
  `aten.add.Tensor`, and `aten.rsqrt` for a default overload. It takes any cast among them to stay on one
  device, and cannot see a dependence that passes through an op left out of `function`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import remark
from norm_mlir.dialect.rewriting import name_of
from norm_mlir.passes.base import FunctionPass
from norm_mlir.passes.raising.build import build
from norm_mlir.passes.raising.find import find_in_graph
from norm_mlir.passes.raising.read import read_block
from norm_mlir.passes.raising.read_torch import TORCH_OPS
from norm_mlir.passes.raising.sites import Findings, NearMiss, Operand, Result, Site, Step

__all__ = ["TORCH_OPS", "Findings", "NearMiss", "Operand", "Raise", "Result", "Site", "Step", "find_sites"]


@dataclass(frozen=True)
class Raise(FunctionPass):
    """Replace each norm, with its residual add and its quantisation, by norm ops.

    Needs torch-mlir's raw, torch or linalg-on-tensors output. Leaves norm ops on builtin tensors among the
    other ops, rounding where the model did.
    """

    name = "norm-raise"

    explain: bool = False
    """Issue a remark for each near miss."""
    f32_statistics: bool = False
    """Raise a norm that rounds its statistics to 16 bits, and so compute them in f32."""

    def rewrite_function(self, function: ir.OpView) -> None:
        for block in _blocks(function):
            graph = read_block(block)
            findings = find_in_graph(graph, self.f32_statistics)
            for miss in findings.near_misses if self.explain else ():
                remark(miss.op, miss.message)
            if findings.sites:
                build(findings.sites, block, graph)


def find_sites(function: ir.OpView, *, f32_statistics: bool = False) -> Findings:
    """What `Raise` would do to `function`, block by block in order."""
    found = [find_in_graph(read_block(block), f32_statistics) for block in _blocks(function)]
    return Findings(
        tuple(site for each in found for site in each.sites),
        tuple(miss for each in found for miss in each.near_misses),
    )


def _blocks(op: ir.OpView) -> Iterator[ir.Block]:
    for region in op.regions:
        for block in region.blocks:
            yield block
            for nested in block.operations:
                if len(nested.regions) and not name_of(nested).startswith(("linalg.", "func.")):
                    yield from _blocks(nested)
