"""The --norm-raise pass, which finds norms in torch or linalg IR and replaces them with norm ops.

`read` translates each block into a small dataflow graph (`graph`), on which all the rest works. `match`
recognises norms, weights, residual adds and quantisers, and `find` assembles them into sites: a site is one
norm with its add and its quantisers. `grow` adds elementwise neighbours, `build` creates the ops, and
`explain` reports what was raised and why something similar was not.

To rewrite another form of the program, such as an FX graph, call `find_sites` inside `context.session()`.
`TORCH_OPS` names the ops that it can read, as the torch dialect does after `torch.`: `aten.add.Tensor`, or
`aten.rsqrt` for a default overload. It assumes that no cast changes the device, and learns of dependences
through ops that were left out of the function only from `unseen`.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import remark
from norm_mlir.dialect.rewriting import name_of
from norm_mlir.passes.base import FunctionPass
from norm_mlir.passes.raising.build import build
from norm_mlir.passes.raising.find import F32_STATISTICS, find_in_graph
from norm_mlir.passes.raising.match.tracing import Unseen
from norm_mlir.passes.raising.read import read_block
from norm_mlir.passes.raising.read.aten import ROPE_OPS, TORCH_OPS
from norm_mlir.passes.raising.sites import Findings, Fusion, NearMiss, Operand, Result, Site, Step
from norm_mlir.passes.raising.take import NORMS, check_take

__all__ = [
    "F32_STATISTICS",
    "ROPE_OPS",
    "TORCH_OPS",
    "Findings",
    "Fusion",
    "NearMiss",
    "Operand",
    "Raise",
    "Result",
    "Site",
    "Step",
    "Unseen",
    "find_sites",
    "raise_sites",
]


@dataclass(frozen=True)
class Raise(FunctionPass):
    """Replace each norm, residual add and quantisation by norm ops, and pull in their neighbours.

    Needs torch-mlir's raw, torch or linalg-on-tensors output. Leaves norm, arith and math ops on builtin
    tensors among the other ops, rounding where the model did.
    """

    name = "norm-raise"

    explain: bool = False
    """Issue a remark for each near miss."""
    f32_statistics: bool = False
    """Raise a norm that rounds its statistics to 16 bits, and so compute them in f32."""
    take: str = NORMS
    """With "rows", also raise the rotary embeddings and gated activations that touch no norm.

    "all" does the same here, since attention and linear layers are raised from the FX graph, by norm-import.
    """

    def __post_init__(self) -> None:
        check_take(self.take, f"--{self.name}: option 'take'")

    def rewrite_function(self, function: ir.OpView) -> None:
        def explain(findings: Findings) -> None:
            for miss in findings.near_misses if self.explain else ():
                remark(miss.op, miss.message)

        raise_sites(function, self.f32_statistics, self.take, explain)


def raise_sites(
    function: ir.OpView, f32_statistics: bool, take: str, observe: Callable[[Findings], None]
) -> None:
    """Raises every site in `function`. `observe` gets each block's findings before the block changes."""
    for block in _blocks(function):
        graph = read_block(block)
        observe(findings := find_in_graph(graph, f32_statistics, take))
        if findings.fusions:
            build(findings.fusions, block, graph)


def find_sites(
    function: ir.OpView,
    *,
    f32_statistics: bool = False,
    take: str = NORMS,
    unseen: Unseen | None = None,
    trains: bool = False,
    products: Collection[ir.Value] = (),
) -> Findings:
    """Returns what `Raise` would do to `function`, block by block, and changes nothing.

    With `trains`, a GroupNorm that is written out is found as a LayerNorm, which has a gradient. The
    elementwise ops that follow one of `products` are taken too, so that they can share its launch.
    """
    found = [
        find_in_graph(read_block(block), f32_statistics, take, unseen, trains, products)
        for block in _blocks(function)
    ]
    return Findings(
        tuple(site for each in found for site in each.sites),
        tuple(fusion for each in found for fusion in each.fusions),
        tuple(miss for each in found for miss in each.near_misses),
    )


def _blocks(op: ir.OpView) -> Iterator[ir.Block]:
    for region in op.regions:
        for block in region.blocks:
            yield block
            for nested in block.operations:
                if len(nested.regions) and not name_of(nested).startswith(("linalg.", "func.")):
                    yield from _blocks(nested)
