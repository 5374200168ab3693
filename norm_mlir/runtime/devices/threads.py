"""Makes several calls of one native function at once, on the host's cores."""

import ctypes
import functools
import os
import struct
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from llvmlite import ir

from norm_mlir.dialect.lock import LOCK
from norm_mlir.lowering.backends.cpu.backend import HOST
from norm_mlir.lowering.backends.llvm_child import link, object_file
from norm_mlir.lowering.environment import host_threads

_NEXT, _COUNT, _FUNCTION, _BASES, _CALLS = range(5)
"""The words of a job: the next call to take, the number of calls, two addresses, and the calls' slots."""
_TYPES = {"q": ir.IntType(64), "I": ir.FloatType()}
_PROCESS = ctypes.CDLL(None)

_forked = False


def prepare(function: int, formats: str, calls: Sequence[bytes], bases: Any) -> tuple[Any, Any]:
    """Returns a worker, and the job that has it make `calls` of the native `function`.

    `formats` are the arguments' types, as `struct` spells them. An argument is the sum of the call's word
    and the one that the array `bases` has at the time. The job's first word must be zeroed for each run.
    """
    job = struct.pack("4q", 0, len(calls), function, ctypes.addressof(bases)) + b"".join(calls)
    with LOCK:
        return _worker(formats), (ctypes.c_int64 * (len(job) // 8)).from_buffer_copy(job)


def run_on_threads(worker: Any, job: int, threads: int) -> None:
    """Runs the worker on several threads, which share the job at that address, and waits for them."""
    if shares_openmp():
        _PROCESS.GOMP_parallel(worker, ctypes.c_void_p(job), min(threads, _PROCESS.omp_get_max_threads()), 0)
        return
    others = [_pool().submit(worker, job) for _ in range(threads - 1)]
    try:
        worker(job)
    finally:  # The caller may free the tensors as soon as this returns.
        futures.wait([other for other in others if not other.cancel()])


def shares_openmp() -> bool:
    """Returns whether calls run on an OpenMP runtime that is already loaded.

    PyTorch's OpenMP threads spin between its ops, and would hold up any others.
    """
    return not _forked and hasattr(_PROCESS, "GOMP_parallel")


@functools.cache
def _worker(formats: str) -> Any:
    """Returns a native function that takes calls from a job until none is left."""
    word, module = ir.IntType(64), ir.Module()
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [word.as_pointer()]), "worker")
    entry, take, make, done = map(worker.append_basic_block, ("entry", "take", "make", "done"))
    ir.IRBuilder(entry).branch(take)
    ir.IRBuilder(done).ret_void()
    (job,), build = worker.args, ir.IRBuilder(take)
    taken = build.atomic_rmw("add", build.gep(job, [word(_NEXT)]), word(1), "monotonic")
    build.cbranch(build.icmp_signed("<", taken, build.load(build.gep(job, [word(_COUNT)]))), make, done)
    build.position_at_end(make)
    bases = build.inttoptr(build.load(build.gep(job, [word(_BASES)])), word.as_pointer())
    own = build.gep(job, [build.add(build.mul(taken, word(len(formats))), word(_CALLS))])
    arguments = []
    for position, format_ in enumerate(formats):
        bits = build.add(*(build.load(build.gep(start, [word(position)])) for start in (bases, own)))
        low = build.trunc(bits, ir.IntType(8 * struct.calcsize(format_)))
        arguments.append(build.bitcast(low, _TYPES[format_]))
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments]).as_pointer()
    build.call(build.inttoptr(build.load(build.gep(job, [word(_FUNCTION)])), signature), arguments)
    build.branch(take)
    address, code = link(object_file(str(module).encode(), HOST), "worker", HOST)
    function: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
    function.code = code  # This keeps it loaded for as long as any launch holds it.
    return function


@functools.cache
def _pool() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(host_threads(), "norm-mlir")


def _after_fork() -> None:
    """Forgets the parent's threads, which a child lacks and OpenMP would wait for for ever."""
    global _forked
    _forked = True
    _pool.cache_clear()


os.register_at_fork(after_in_child=_after_fork)
