"""Makes several calls of one native function at once, on the host's cores."""

import ctypes
import functools
import os
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir

from norm_mlir.dialect.lock import LOCK
from norm_mlir.lowering.backends.cpu.backend import HOST
from norm_mlir.lowering.environment import host_threads

_NEXT, _COUNT, _FUNCTION, _BASES = range(4)
"""The words of a job. After a base for each argument come each call's arguments, less those bases."""

_forked = False


class Job:
    """Calls of the function at an address, with 64-bit arguments. Not for sharing between threads."""

    def __init__(self, function: int, calls: Sequence[Sequence[int]]) -> None:
        arity = len(calls[0])
        words = [0, len(calls), function, *[0] * arity, *(argument for call in calls for argument in call)]
        self._words = (ctypes.c_int64 * len(words))(*words)
        with LOCK:  # Of two workers made at once the cache would keep one, and the other's code be freed.
            self._worker, _ = _worker(arity)
        self._threads = min(len(calls), host_threads())

    def run(self, bases: Sequence[int]) -> None:
        """Makes the calls with `bases` added to their first arguments, and waits for all."""
        words, worker = self._words, self._worker
        words[_NEXT], words[_BASES : _BASES + len(bases)] = 0, [*bases]
        if shares_openmp():
            process = _process()
            process.GOMP_parallel(worker, words, min(self._threads, process.omp_get_max_threads()), 0)
            return
        others = [_pool().submit(worker, words) for _ in range(self._threads - 1)]
        try:
            worker(words)  # ctypes releases the GIL.
        finally:  # The caller may free the tensors as soon as this returns.
            futures.wait([other for other in others if not other.cancel()])


def shares_openmp() -> bool:
    """PyTorch's OpenMP threads spin between its ops, and would hold up any others. So jobs join them."""
    return not _forked and hasattr(_process(), "GOMP_parallel")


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
    own = build.gep(job, [build.mul(build.add(taken, word(1)), word(arity))])
    arguments = [
        build.add(*(build.load(build.gep(start, [word(_BASES + position)])) for start in (job, own)))
        for position in range(arity)
    ]
    signature = ir.FunctionType(ir.VoidType(), [word] * arity).as_pointer()
    build.call(build.inttoptr(build.load(build.gep(job, [word(_FUNCTION)])), signature), arguments)
    build.branch(take)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), HOST.machine())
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
