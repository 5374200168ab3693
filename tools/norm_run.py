"""The norm-run command, which runs each function of a module and checks it against the reference."""

import argparse
import functools
import operator
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from norm_mlir._measure.attention_inputs import attention_inputs
from norm_mlir._measure.checking import check, random_inputs, random_weight
from norm_mlir._program import Program, machine_for
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.diagnostics import located_in
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.reference import Reference
from norm_mlir.dialect.reference.interval import Array
from norm_mlir.dialect.types import Tensor, format_shape
from norm_mlir.passes.fuse import Fuse
from norm_mlir.runtime.call_graph import PastLimitError
from norm_mlir.runtime.executable import record_launches
from norm_mlir.runtime.function import CallGraph, CompiledFunction, graph_of
from norm_mlir.runtime.linear_kernel import JitLinear
from norm_mlir.runtime.tile_kernel import AttentionKernel
from norm_mlir.tools import command


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 1 << 32:
        raise argparse.ArgumentTypeError(f"must be a whole number below 2^32, but is '{text}'")
    return int(text)


def _parser() -> command.Parser:
    parser = command.Parser(
        "norm-run",
        "Runs each function of a module, checks it against the reference, and exits 1 on a mismatch.",
    )
    add = parser.add_argument
    add("input", nargs="?", default="-", help="text or bytecode (default: standard input)")
    add("--target", help="default: this machine's GPU, or else the CPU")
    add("--simulate", action="store_true", help="run an AMD target's machine code in the simulator")
    add("--function", action="append", metavar="NAME", help="run only this function; may be repeated")
    parser.several("--inputs", "NPY", str, "a .npy file for each argument (default: random)")
    add("--rows", type=_count, default=16, help="the size of a dynamic batch axis (default: %(default)s)")
    add("--columns", type=_count, default=4096, help="the size of a dynamic last axis (default: %(default)s)")
    add("--seed", type=_count, default=0, help="for the random inputs (default: %(default)s)")
    command.add_tuning_flag(parser)
    return parser


@command.entry_point("norm-run")
def main(arguments: Sequence[str]) -> int:
    options = _parser().parse(arguments)
    machine = machine_for(options.target, options.simulate)
    code, source = command.read_input(options.input)
    with session(), located_in(source):
        program = Program(parse(code), machine, source, options.tuning)
        functions = [program[name] for name in options.function or program if graph_of(program[name]).steps]
        refusals = [] if options.function else list(program._refused.values())
        past_limits = [refusal for refusal in refusals if isinstance(refusal, PastLimitError)]
        for error in past_limits:
            print(error, file=sys.stderr)
        if not functions:
            raise NormError(
                "there is no function to run at the top level of the module that launches a kernel"
            )
        for refusal in refusals:
            if not isinstance(refusal, PastLimitError):
                print(f"skipped  {refusal.diagnostics[0].message}")
        module = parse(code)
        Fuse().run(module.operation)
        symbols = ir.SymbolTable(module.operation)
        references = [Reference(symbols[function.name]) for function in functions]
    if options.inputs and len(functions) > 1:
        raise NormError(f"--inputs are for one function; choose among {', '.join(program)} with --function")
    failed = sum(not _run(function, expected, options) for function, expected in zip(functions, references))
    print(f"{len(functions) - failed} of {len(functions)} match the reference on {machine}")
    return 1 if failed or past_limits else 0


def _run(function: CompiledFunction, expected: Reference, options: argparse.Namespace) -> bool:
    types = graph_of(function).arguments
    if not options.inputs:
        inputs = _random_arguments(graph_of(function), options)
    elif len(options.inputs) == len(types):
        inputs = list(map(_load, options.inputs, types))
    else:
        raise NormError(
            f"@{function.name} takes {len(types)} arguments, but --inputs names {len(options.inputs)}"
        )
    with record_launches() as launches:
        results = function(*inputs)
    verdicts = check(expected, inputs, results if isinstance(results, tuple) else [results])
    passed = all(verdict.passed for verdict in verdicts)
    shape = format_shape(max(inputs, key=np.size).shape)
    print(f"{'ok' if passed else 'MISMATCH'}  @{function.name}  {shape}  {'; '.join(map(str, verdicts))}")
    if counted := [launch.counts for launch in launches if launch.counts is not None]:
        counts = functools.reduce(operator.add, counted)
        print(
            f"    counted: {counts.instructions} wave instructions, {counts.bytes_read} bytes read, "
            f"{counts.bytes_written} bytes written, {counts.barriers} barriers"
        )
    return passed


def _random_arguments(graph: CallGraph, options: argparse.Namespace) -> list[Array]:
    """Attention has a batch of 2, with the rows as its queries and keys. Other tensors follow its q."""
    given: dict[int, Array] = {}
    weights = {
        operands[i] for k, operands in graph.steps if isinstance(k, JitLinear) for i in k.program.weights
    }
    for kernel, operands in graph.steps:
        if isinstance(kernel, AttentionKernel):
            values = kernel.program.by_role(operands)
            sizes = dict.fromkeys(("queries", "keys"), options.rows)
            arrays = attention_inputs(kernel.program.types, sizes, options.seed)
            given |= {value: arrays[role] for role, value in values.items()}
    types = list(graph.arguments)
    if given:
        q = next(iter(given.values())).shape
        types = [
            replace(
                t,
                shape=tuple(
                    q[a] if n is None and a >= -len(q) else n for a, n in enumerate(t.shape, -len(t.shape))
                ),
            )
            for t in types
        ]
    for position in sorted(weights.intersection(range(len(types)))):
        given[position] = random_weight(types[position], options.columns, options.seed + position)
    others = [
        replace(type_, shape=()) if position in given else type_ for position, type_ in enumerate(types)
    ]
    inputs = random_inputs(others, options.rows, options.columns, options.seed)
    return [given.get(position, array) for position, array in enumerate(inputs)]


def _load(path: str, type_: Tensor) -> Array:
    try:
        with open(path, "rb") as file:
            is_big_endian = b"'>V" in file.peek().partition(b"\n")[0]  # NumPy drops this of bare bytes.
            array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # A damaged header fails in Python's tokenizer, in many ways.
        raise NormError(
            f"cannot read {path} as a .npy file: {getattr(error, 'strerror', None) or error}"
        ) from None
    wanted = type_.element.dtype
    is_raw = array.dtype.kind == "V" and array.dtype.names is None  # As NumPy stores ml_dtypes' types.
    if is_raw and wanted.kind == "V" and array.itemsize == wanted.itemsize:
        bits = f"u{array.itemsize}"
        return array.view((">" if is_big_endian else "<") + bits).astype(bits).view(wanted)
    if array.dtype.kind not in "fiu" or (type_.element.limits and array.dtype.newbyteorder("=") != wanted):
        raise NormError(f"{path} holds {array.dtype}, which cannot be read as {type_.element}")
    with np.errstate(over="ignore"):
        return array.astype(wanted, order="C")


if __name__ == "__main__":
    sys.exit(main())
