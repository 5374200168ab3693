"""norm-import: from a model to IR with norm ops."""

import argparse
import contextlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.diagnostics import Source, located_in
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.rewriting import walk
from norm_mlir.dialect.types import FLOATS
from norm_mlir.passes.raising import Raise, find_sites
from norm_mlir.passes.raising.report import Report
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
    parser.add_argument("--mlir-print-debuginfo", action="store_true", help="print locations")
    hub = parser.add_argument_group("for a Hugging Face model, of which only the config is read")
    hub.add_argument("--dtype", choices=[element.name for element in FLOATS], help="default: the config's")
    hub.add_argument("--batch", type=int, metavar="N", help=f"default: {_BATCH}")
    hub.add_argument("--sequence", type=int, metavar="N", help=f"tokens (default: {_SEQUENCE})")
    hub.add_argument("--dynamic", action="store_true", default=None, help="leave batch and sequence open")
    hub.add_argument(
        "--trust-remote-code", action="store_true", default=None, help="run Python code that the model brings"
    )
    return parser


def _load(options: argparse.Namespace) -> tuple[ir.Module, Source]:
    name, path = options.model, Path(options.model)
    is_pretrained = path.is_dir() or path.name == "config.json"
    if not is_pretrained and not path.exists():
        is_pretrained = bool(re.fullmatch(_HUB_NAME, name)) and path.suffix not in _FILE_SUFFIXES
    for flag in ("dtype", "batch", "sequence", "dynamic", "trust_remote_code"):
        if (value := getattr(options, flag)) is None:
            continue
        if not is_pretrained:
            raise NormError(f"--{flag.replace('_', '-')} is for a Hugging Face model, and {name} is not one")
        if flag in ("batch", "sequence") and value < 1 + bool(options.dynamic):
            raise NormError(
                f"--{flag} must be at least {'2 with --dynamic' if options.dynamic else 1}, but is {value}"
            )
    if is_pretrained or path.suffix == ".pt2":
        with contextlib.redirect_stdout(sys.stderr):  # A model may print.
            return _from_pytorch(options, is_pretrained), Source(name)
    code, source = command.read_input(name)
    with located_in(source):
        return parse(code), source


def _from_pytorch(options: argparse.Namespace, is_pretrained: bool) -> ir.Module:
    try:
        from norm_mlir.torch import _importer, _load
    except ImportError as error:
        raise NormError(f"{options.model} needs PyTorch; install norm-mlir[torch] ({error})") from None
    if not is_pretrained:
        return _importer.import_program(_load.load_program(Path(options.model)))
    sizes = options.batch or _BATCH, options.sequence or _SEQUENCE
    example = _load.Example(*sizes, options.dtype, bool(options.dynamic))
    return _importer.import_program(
        _load.export_pretrained(options.model, example, bool(options.trust_remote_code))
    )


def _main(arguments: Sequence[str]) -> int:
    options = _parser().parse(arguments)
    module, source = _load(options)
    with session(), located_in(source):
        functions = walk(module.operation, "func.func")
        report = Report(
            [find_sites(each, f32_statistics=options.f32_statistics) for each in functions], source
        )
        Raise(f32_statistics=options.f32_statistics).run(module.operation)
        summary = report.render(module, options.explain)
        text = module.operation.get_asm(enable_debug_info=options.mlir_print_debuginfo)
    command.write_output(options.output, text)
    print(summary, file=sys.stderr)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    return command.run("norm-import", _main, arguments)


if __name__ == "__main__":
    sys.exit(main())
