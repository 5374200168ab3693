"""The norm-gen command, which generates a C library of kernels that needs no Python at run time."""

import argparse
import os
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from norm_mlir._aot import blobs
from norm_mlir._aot.functions import Function, Kernel
from norm_mlir._aot.model import model_functions
from norm_mlir._aot.standard_set import TRAITS, choices, standard_set
from norm_mlir.dialect.diagnostics import Source, located_in
from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.environment import host_threads
from norm_mlir.passes import targets
from norm_mlir.passes.targets import Target
from norm_mlir.tools import command

_STANDARD_DEFAULTS = {"api": "both", "traits": "all", "receipt": 0}


def _parser() -> command.Parser:
    parser = command.Parser(
        "norm-gen", "Generates a C library of kernels: a header, a dispatcher and binaries."
    )
    add = parser.add_argument
    add("input", nargs="?", help="an IR file whose kernels are built in place of the standard set")
    add(
        "-l", "--list_blobs", action="store_true", help=f"name the files in {blobs.LIST}, and compile nothing"
    )
    add("-g", "--gen_blobs", action="store_true", help="write the files")
    add("-w", "--working_path", default=".", metavar="DIR", help="where both go (default: here)")
    add(
        "-f",
        "--filter",
        default="*",
        metavar="PATTERNS",
        help="keep kernels whose names match: '*_bf16_*,*_v1'",
    )
    add("-a", "--api", help="rmsnorm, layernorm or both (the default)")
    every = " ".join(f"{key}={','.join(values)}" for key, values in TRAITS.items())
    add("-t", "--traits", help=f"all (the default), or some of these, joined by commas: {every}")
    add("-r", "--receipt", type=int, help="0: the whole standard set (the default); 1: bf16 inference only")
    add(
        "--target",
        default=targets.DEFAULT,
        help="cpu, or chips of one vendor with commas (default: %(default)s)",
    )
    add("-j", "--jobs", type=int, metavar="N", help="compiling processes (default: one for each core)")
    add(
        "--cmake_dir",
        action="store_true",
        help="print the folder of the CMake project that builds the library",
    )
    parser.set_defaults(**_STANDARD_DEFAULTS)
    return parser


def _targets(names: str) -> list[Target]:
    found = sorted(set(map(targets.find_target, names.split(","))), key=lambda target: target.name)
    if len({target.vendor for target in found}) > 1:
        raise NormError(f"a library serves one kind of memory, so AMD, NVIDIA or the CPU, but not {names}")
    return found


def _kernels(options: argparse.Namespace, code: str | bytes | None) -> list[Kernel]:
    def functions(target: Target) -> list[Function]:
        if code is None:
            return list(standard_set(choices(options.api, options.traits, options.receipt), target))
        for flag, default in _STANDARD_DEFAULTS.items():
            if getattr(options, flag) != default:
                raise NormError(f"--{flag} chooses from the standard set; with an IR file, use --filter")
        return model_functions(code, target)

    every = [
        Kernel(function, bucket, target)
        for target in _targets(options.target)
        for function in functions(target)
        for bucket in function.buckets
    ]
    patterns = [pattern.strip() for pattern in options.filter.split(",")] if options.filter else ["*"]
    kept = [kernel for kernel in every if any(fnmatchcase(kernel.name, pattern) for pattern in patterns)]
    if not kept:
        raise NormError(f"--filter '{options.filter}' matches no kernel; one of the names is {every[0].name}")
    return kept


@command.entry_point("norm-gen")
def main(arguments: Sequence[str]) -> int:
    options = _parser().parse(arguments)
    if options.cmake_dir:
        print(blobs.LIBRARY)
        return 0
    if not options.list_blobs and not options.gen_blobs:
        raise NormError("give --list_blobs, --gen_blobs or both")
    if options.jobs is not None and options.jobs < 1:
        raise NormError(f"--jobs must be at least 1, but is {options.jobs}")
    folder = Path(os.path.abspath(options.working_path))
    code, source = (None, Source()) if options.input is None else command.read_input(options.input)
    with located_in(source):
        kernels = _kernels(options, code)
        if options.gen_blobs:
            blobs.generate_blobs(folder, kernels, options.jobs or host_threads())
    if options.list_blobs:
        blobs.list_blobs(folder, kernels)
    return 0


if __name__ == "__main__":
    sys.exit(main())
