"""What the execution tests share: programs, machines to run them on, and the check against the reference."""

import ctypes
import functools
import mmap
import re
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np

import norm_mlir
from norm_mlir._measure.checking import check, random_inputs
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.reference import Reference
from norm_mlir.dialect.types import F32, Tensor
from norm_mlir.lowering.abi import Argument, Geometry
from norm_mlir.lowering.pipeline.stages import Build
from norm_mlir.passes.targets import all_targets
from norm_mlir.runtime.arrays import Place, View
from norm_mlir.runtime.machine import default_target
from norm_mlir.runtime.planning import PlannedLaunch

BF16 = ml_dtypes.bfloat16
CHIPS = tuple(name for name, target in all_targets().items() if target.vendor == "amd")
VARIANTS_FILE = Path(__file__).parent / "inputs" / "variants.mlir"
_ALIASES, *_FUNCTIONS = VARIANTS_FILE.read_text().split("func.func ")
_BODIES = {re.match(r"@(\w+)", text)[1]: text for text in _FUNCTIONS}
VARIANTS = tuple(_BODIES)


def variant(name, columns=8192, element="bf16", rows="?"):
    """One function of variants.mlir, named @f, for another shape or type."""
    aliases = _ALIASES.replace("8192", str(columns)).replace("bf16", element)
    aliases = re.sub(
        r"(!(?:rows|wide|codes|per_row) = tensor<)\?x", rf"\g<1>{rows}x" if rows else r"\1", aliases
    )
    return f"{aliases}func.func {_BODIES[name].replace(f'@{name}', '@f')}"


def one_op(op, operands, results, attributes=""):
    """A function @f of one op. Types are given without `tensor<>`."""
    ins, outs = ([f"tensor<{type_}>" for type_ in types] for types in (operands, results))
    names, values = [f"%a{i}" for i in range(len(ins))], ", ".join(f"%r{i}" for i in range(len(outs)))
    return f"""
    func.func @f({", ".join(map("{}: {}".format, names, ins))}) -> ({", ".join(outs)}) {{
      {values} = "norm.{op}"({", ".join(names)}) {{{attributes}}} : ({", ".join(ins)}) -> ({", ".join(outs)})
      return {values} : {", ".join(outs)}
    }}"""


def backward(norm, rows, weight=None, sums=1, attributes="", dy=None):
    """`rows` and `weight` are types such as `?x64xbf16`, and `sums` counts dweight and dbias."""
    statistic = "x".join([*rows.split("x")[:-2], "1", "f32"])
    operands = [dy or rows, rows, *[statistic] * (2 if norm == "layernorm" else 1), *filter(None, [weight])]
    return one_op(f"{norm}_backward", operands, [rows, *[weight] * (sums if weight else 0)], attributes)


@contextmanager
def _function(text):
    with session():
        module = parse(text)  # Its ops do not keep it alive.
        yield next(op for op in module.body.operations if op.name.value == "f")


def inputs_for(text, rows=5, columns=None, seed=0):
    with _function(text) as function:
        return random_inputs([Tensor.of(argument) for argument in function.arguments], rows, columns, seed)


def verdicts(text, arguments, results):
    with _function(text) as function:
        expected = Reference(function)
    return check(expected, arguments, results)


def assert_within_tolerance(text, arguments, results):
    for position, verdict in enumerate(verdicts(text, arguments, results)):
        assert verdict.passed, f"result {position}: {verdict}"


def same_bits(first, second):
    return all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))


def spread(array, offset, gap):
    """A copy whose rows start `offset` elements into a buffer, with `gap` elements of 55 between them."""
    view = np.full((*array.shape[:-1], offset + array.shape[-1] + gap), 55, array.dtype)[..., offset:]
    view = view[..., : array.shape[-1]]
    view[...] = array
    return view


def fenced(array, at_end):
    """A copy that starts or ends at a page which no one may touch, so that a stray access crashes."""
    pages = -(-array.nbytes // mmap.PAGESIZE) + 2
    mapping = mmap.mmap(-1, pages * mmap.PAGESIZE)
    memory = np.frombuffer(mapping, np.uint8)
    for page in (0, pages - 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    start = len(memory) - mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = np.frombuffer(mapping, np.uint8, array.nbytes, start).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@functools.cache
def gpu_target():
    return None if default_target() == "cpu" else default_target()


class Machine:
    def __init__(self, name):
        self.name, self.simulated = name, name in CHIPS
        self.target = gpu_target() if name == "gpu" else name

    def __str__(self):
        return self.name

    def rows(self, rows, columns):
        """The simulator gets a few workgroups of a batch; real hardware gets all of it."""
        return min(rows, max(2, 20_000 // columns), 300) if self.simulated else rows

    def compile(self, text, tuning=None):
        return norm_mlir.compile(text, self.target, simulate=self.simulated, tuning=tuning)["f"]

    def run(self, text, *arguments, out=None, tuning=None):
        """The results of @f, always as a tuple. `launches` then tells how they were made."""
        function = self.compile(text, tuning)
        with norm_mlir.record_launches() as self.launches:
            results = (
                _on_gpu(function, arguments, out) if self.name == "gpu" else function(*arguments, out=out)
            )
        assert all(launch.target == self.target for launch in self.launches)
        return results if isinstance(results, tuple) else (results,)

    def check(self, text, *arguments, kernels=1):
        results = self.run(text, *arguments)
        assert len({launch.kernel for launch in self.launches}) == kernels
        assert_within_tolerance(text, arguments, results)
        return results


def _on_gpu(function, arguments, out):
    """Mirrors each view's whole buffer on the device, so offsets, strides, gaps and aliases carry over."""
    import torch

    buffers = {}

    def buffer_of(array):
        while isinstance(array.base, np.ndarray):
            array = array.base
        if id(array) not in buffers:
            host = torch.from_numpy(array.ravel("K").view(np.uint8))
            buffers[id(array)] = array.ctypes.data, host, host.cuda()
        return buffers[id(array)]

    def upload(array):
        start, _, device = buffer_of(array)
        size, dtype = array.itemsize, getattr(torch, array.dtype.name)
        if not array.size:
            return torch.empty(array.shape, dtype=dtype, device="cuda")
        elements = device[: len(device) // size * size].view(dtype)
        strides = [stride // size for stride in array.strides]
        return elements.as_strided(array.shape, strides, (array.ctypes.data - start) // size)

    def download(tensor):
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        flat = tensor.contiguous().reshape(-1).cpu()
        return (flat.view(torch.uint8).numpy().view(dtype) if flat.numel() else np.empty(0, dtype)).reshape(
            tensor.shape
        )

    outs = list(out) if isinstance(out, tuple | list) else [out]
    results = function(
        *(upload(a) if isinstance(a, np.ndarray) else a for a in arguments),
        out=out if out is None else [a if a is None else upload(a) for a in outs],
    )
    for array in outs:
        if array is not None:
            _, host, device = buffer_of(array)
            host.copy_(device)
    return tuple(map(download, results if isinstance(results, tuple) else [results]))


def with_geometry(machine, products, shared_bytes, attributes=("programmatic_dependent_launch",)):
    """Loads a hand-written kernel `k` of two pointers, as a kind of kernel other than rows would be.

    Returns what runs it as 2 x 3 x 4 workgroups of one thread, with both pointers at 24 words.
    """
    arguments = Argument("input", 0), Argument("output", 0)
    interface = SimpleNamespace(
        name="k", target=machine.target.name, arguments=arguments, shared_bytes=shared_bytes
    )
    executable = machine.load(Build(products, (interface,)))
    planned = PlannedLaunch(24, Geometry((2, 3, 4), (1, 1, 1), shared_bytes, attributes), (0, 0), ())

    def run(address, stream=0):
        executable.run([planned], [View(address, (24,), (1,), F32)] * 2, Place(machine.memory, 0, stream))

    return run
