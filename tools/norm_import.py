"""The norm-import command, which turns a model into IR with norm ops and reports what it found."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, session, verify
from norm_mlir.dialect.diagnostics import IRError, Source, located_in
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.rewriting import walk
from norm_mlir.dialect.user_input import find_float
from norm_mlir.lowering import environment
from norm_mlir.passes.kernels import is_kernel
from norm_mlir.passes.raising import raise_sites
from norm_mlir.passes.raising.explain.report import ImportReport
from norm_mlir.passes.raising.take import TAKES
from norm_mlir.tools import command

_BATCH, _SEQUENCE = 2, 128
_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
_FILE_SUFFIXES = (".mlir", ".mlirbc", ".pt2")


def _parser() -> command.Parser:
    parser = command.Parser(
        "norm-import",
        "Finds a model's norms and writes its IR with norm ops. The report goes to standard error.",
    )
    parser.add_argument(
        "model", help="a Hugging Face name or folder, a .pt2 file, or torch-mlir output (or -)"
    )
    parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="default: standard output")
    parser.add_argument("--explain", action="store_true", help="give each near miss's location and reason")
    parser.add_argument(
        "--f32-statistics", action="store_true", help="compute statistics in f32 where the model uses 16 bits"
    )
    parser.add_argument(
        "--take",
        choices=TAKES,
        help="rows adds rope and gated activations, and all attention and linear layers (default: norms)",
    )
    parser.add_argument("--mlir-print-debuginfo", action="store_true", help="print locations")
    hub = parser.add_argument_group("for a Hugging Face model, of which only the config is read")
    hub.add_argument(
        "--dtype", type=find_float, metavar="TYPE", help="bf16, f16 or f32 (default: the config's)"
    )
    hub.add_argument("--batch", type=int, metavar="N", help=f"default: {_BATCH}")
    hub.add_argument("--sequence", type=int, metavar="N", help=f"tokens (default: {_SEQUENCE})")
    hub.add_argument("--dynamic", action="store_true", default=None, help="leave batch and sequence open")
    hub.add_argument(
        "--trust-remote-code", action="store_true", default=None, help="run Python code that the model brings"
    )
    return parser


def _is_pretrained(name: str) -> bool:
    path = Path(name)
    if path.exists():
        return path.is_dir() or path.name == "config.json"
    return bool(re.fullmatch(_HUB_NAME, name)) and path.suffix.lower() not in _FILE_SUFFIXES


def _check_flags(options: argparse.Namespace) -> None:
    least, condition = (2, " with --dynamic") if options.dynamic else (1, "")  # PyTorch fixes a size of 1.
    for name in ("dtype", "batch", "sequence", "dynamic", "trust_remote_code"):
        flag, value = f"--{name.replace('_', '-')}", getattr(options, name)
        if value is not None and not _is_pretrained(options.model):
            raise NormError(f"{flag} is for a Hugging Face model, and {options.model} is not one")
        if type(value) is int and value < least:
            raise NormError(f"{flag} must be at least {least}{condition}, but is {value}")


def _read(options: argparse.Namespace) -> tuple[ir.Module, Source]:
    if _is_pretrained(options.model) or options.model.lower().endswith(".pt2"):
        return _from_pytorch(options), Source(options.model)
    code, source = command.read_input(options.model)
    with located_in(source):
        return parse(code), source


def _from_pytorch(options: argparse.Namespace) -> ir.Module:
    try:
        from norm_mlir.torch._import import importer, models
    except ImportError as error:
        raise NormError(f"{options.model} needs PyTorch; install norm-mlir[torch] ({error})") from None
    with models.quietly():
        if not _is_pretrained(options.model):
            return importer.import_program(models.load_program(Path(options.model)), options.take)
        sizes = options.batch or _BATCH, options.sequence or _SEQUENCE
        example = models.Example(*sizes, options.dtype and options.dtype.name, bool(options.dynamic))
        program = models.export_pretrained(options.model, example, bool(options.trust_remote_code))
        return importer.import_program(program, options.take)


@command.entry_point("norm-import")
def main(arguments: Sequence[str]) -> int:
    options = _parser().parse(arguments)
    _check_flags(options)
    options.take = environment.take(options.take, "--take")
    module, source = _read(options)
    with session(), located_in(source):
        functions = walk(module.operation, "func.func")
        for kernel in filter(is_kernel, functions):
            raise IRError.at(kernel, "this IR is past --norm-fuse, so there is nothing to import")
        report = ImportReport(source)
        for function in functions:
            raise_sites(function, options.f32_statistics, options.take, report.add)
        verify(module.operation)
        summary = report.render(module, options.explain)
        text = module.operation.get_asm(enable_debug_info=options.mlir_print_debuginfo)
    command.write_output(options.output, text)
    print(summary, file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
