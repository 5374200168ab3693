"""The state of a compilation, the base class of its stages, and the loop that runs them."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from norm_mlir.dialect.bindings import ir
from norm_mlir.lowering.abi import Interface
from norm_mlir.lowering.backends.base import Backend
from norm_mlir.lowering.dump_and_insert.edits import Edit


@dataclass
class Compilation:
    module: ir.Module
    backend: Backend
    interfaces: tuple[Interface, ...] = ()
    products: dict[str, Any] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    inserted: set[str] = field(default_factory=set)
    """The stages that came from a user's file. Nothing made from those is trusted, or cached."""


@dataclass(frozen=True)
class Stage:
    name: str
    ending: str
    """The ending of its file in a dump. It is empty if an earlier file has the same contents."""

    def make(self, job: Compilation) -> str | bytes | None:
        """Returns the stage's product. A pass returns None, and changes the module in place."""
        raise NotImplementedError

    def take(self, job: Compilation, content: Any) -> None:
        """Prepares the compilation to go on from a user's version of this stage."""

    def check(self, job: Compilation, original: Interface) -> None:
        """Raises unless what came of an insertion can be called as `original` was."""

    def join(self, job: Compilation, products: Sequence[Any]) -> str | bytes:
        """Joins the distinct products of kernels that were compiled one by one."""
        return "// -----\n".join(products)


def run(job: Compilation, stages: Sequence[Stage], keep: Collection[str], edit: Edit | None = None) -> None:
    """Runs `stages` in order. MLIR is slow to print, so a pass's text is kept only if it is among `keep`."""
    original = job.interfaces
    for stage in stages:
        start = time.perf_counter()
        if edit and edit.stage == stage.name:
            job.inserted.add(stage.name)
            stage.take(job, edit.content)
            job.products[stage.name] = edit.content
        elif (product := stage.make(job)) is not None:
            job.products[stage.name] = product
        elif stage.name in keep:
            job.products[stage.name] = str(job.module)
        for interface in original if edit else ():
            stage.check(job, interface)
        job.seconds[stage.name] = time.perf_counter() - start
