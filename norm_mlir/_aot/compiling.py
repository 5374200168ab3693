"""Compiles the library's kernels, on every core."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

from norm_mlir._aot.functions import Kernel
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.lowering.abi import Interface, row_parts
from norm_mlir.lowering.kinds import AttachSchedule
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.merge_reductions import MergeReductions
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.record import Schedule

_KERNELS_PER_PROCESS = 4
"""The fewest kernels for which starting a process pays."""


def compile_all(kernels: Sequence[Kernel], jobs: int) -> Iterator[tuple[bytes, Interface]]:
    """Yields each kernel's binary and interface in order. MLIR holds the GIL, so this uses processes."""
    jobs = min(jobs, len(kernels) // _KERNELS_PER_PROCESS)
    if jobs <= 1:
        yield from map(_compile, kernels)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker)
    try:
        yield from pool.map(_compile, kernels)
    except BrokenProcessPool:
        raise NormError("a compiling process died; if memory ran out, lower --jobs") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    """Makes a worker ignore Ctrl-C, which its parent handles, and exit when the parent dies."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()


def _compile(kernel: Kernel) -> tuple[bytes, Interface]:
    with session():
        module = parse(kernel.function.bytecode)
        (function,) = module.body.operations
        ir.SymbolTable.set_symbol_name(function, kernel.name)
        if kernel.bucket.lengths:
            _schedule_for_lengths(function, kernel, kernel.bucket.lengths)
        options = ScheduleOptions(kernel.target.name, kernel.bucket.alignment)
        built = build(module, options, outlined=True, cached=True)
    return built.products["binary"], row_parts(built.interfaces[0])[0]


def _schedule_for_lengths(function: ir.OpView, kernel: Kernel, lengths: range) -> None:
    MergeReductions().run(function)
    AttachSchedule(kernel.target.name, kernel.bucket.alignment, kernel.bucket.typical).run(function)
    typical = Schedule.of(function, AttachSchedule.name)
    replace(
        typical,
        row_length=0,
        min_length=lengths[0],
        max_length=lengths[-1],
        length_multiple=lengths.step,
        chunks=ceil_div(lengths[-1], typical.chunk_length) if typical.resident else typical.chunks,
    ).attach(function)
