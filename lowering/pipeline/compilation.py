"""A compilation under way, what a stage does to it, and the loop over stages."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from norm_mlir.dialect.bindings import ir
from norm_mlir.lowering import joining
from norm_mlir.lowering.abi import Interface
from norm_mlir.lowering.dump_and_insert.edits import Edit
from norm_mlir.passes.targets import Target


@dataclass
class Job:
    module: ir.Module
    target: Target
    interfaces: tuple[Interface, ...] = ()
    products: dict[str, Any] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    inserted: set[str] = field(default_factory=set)
    """The stages that came from a user's file. Nothing made from those is trusted, or cached."""


@dataclass(frozen=True)
class Stage:
    name: str
    ending: str
    """Of its file in a dump; empty if an earlier file has the same contents."""

    def make(self, job: Job) -> str | bytes | None:
        """A pass gives None, and changes the job's module."""
        raise NotImplementedError

    def take(self, job: Job, content: Any) -> None:
        """Prepares the job to go on from a user's version of this stage."""

    def check(self, job: Job, original: Interface) -> None:
        """Raises unless what came of an insertion can be called as `original` was."""

    def join(self, job: Job, products: Sequence[Any]) -> str | bytes:
        """The product for all of the job's kernels, from that of each."""
        return joining.join(self.name, products, job.target)


def run(job: Job, stages: Sequence[Stage], keep: Collection[str], edit: Edit | None = None) -> None:
    """MLIR is slow to print, so the job has the text of a pass only if that is among `keep`."""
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
