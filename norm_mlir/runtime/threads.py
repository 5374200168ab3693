"""Makes several calls of one native function at once, on the host's cores."""

import ctypes
import functools
import os
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir

from norm_mlir.lowering.codegen import target_machine
from norm_mlir.passes.targets import find_target
from norm_mlir.runtime.environment import host_threads

_NEXT, _COUNT, _FUNCTION, _ARGUMENTS = range(4)
"""The words of a job."""

_forked = False


def call_in_parallel(function: int, calls: Sequence[Sequence[int]]) -> None:
    """Calls the function at that address with each list of 64-bit arguments, and waits for all."""
    words = [0, len(calls), function, *(argument for call in calls for argument in call)]
    job, (worker, _) = (ctypes.c_int64 * len(words))(*words), _worker(len(calls[0]))
    threads = min(len(calls), host_threads())
    # PyTorch's OpenMP threads spin between its ops, and would hold up any others. So join them if they exist.
    process = _process()
    if not _forked and hasattr(process, "GOMP_parallel"):
        process.GOMP_parallel(worker, job, min(threads, process.omp_get_max_threads()), 0)
        return
    others = [_pool().submit(worker, job) for _ in range(threads - 1)]
    try:
        worker(job)  # ctypes releases the GIL.
    finally:  # The caller may free the tensors as soon as this returns.
        futures.wait([other for other in others if not other.cancel()])


@functools.cache
def _worker(arity: int) -> tuple[Any, Any]:
    """A native function that takes calls from a job until none is left, and the engine that owns it."""
    word, module = ir.IntType(64), ir.Module()
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [word.as_pointer()]), "worker")
    entry, take, make, done = map(worker.append_basic_block, ("entry", "take", "make", "done"))
    ir.IRBuilder(entry).branch(take)
    ir.IRBuilder(done).ret_void()
    (job,), build = worker.args, ir.IRBuilder(take)
    taken = build.atomic_rmw("add", build.gep(job, [word(_NEXT)]), word(1), "monotonic")
    build.cbranch(build.icmp_signed("<", taken, build.load(build.gep(job, [word(_COUNT)]))), make, done)
    build.position_at_end(make)
    first = build.gep(job, [build.mul(taken, word(arity))])
    arguments = [build.load(build.gep(first, [word(_ARGUMENTS + position)])) for position in range(arity)]
    signature = ir.FunctionType(ir.VoidType(), [word] * arity).as_pointer()
    build.call(build.inttoptr(build.load(build.gep(job, [word(_FUNCTION)])), signature), arguments)
    build.branch(take)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), target_machine(find_target("cpu")))
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("worker")), engine


@functools.cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _pool() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(host_threads(), "norm-mlir")


def _after_fork() -> None:
    """A child has none of its parent's threads, and OpenMP would wait for them for ever."""
    global _forked
    _forked = True
    _pool.cache_clear()


os.register_at_fork(after_in_child=_after_fork)
