"""The norm-opt command, which runs passes on MLIR as mlir-opt does."""

import argparse
import itertools
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from norm_mlir import _pipeline as pipeline
from norm_mlir._pipeline import PASSES, USUAL_UPSTREAM, describe_passes
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.context import parse, session, to_bytecode
from norm_mlir.dialect.diagnostics import UNNAMED, Diagnostic, IRError, Source, listening, located_in
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.irdl import irdl_module
from norm_mlir.dialect.rewriting import walk
from norm_mlir.lowering.pipeline.stages import Lower
from norm_mlir.tools import command
from norm_mlir.tools.opt import dialects, plugins
from norm_mlir.tools.opt.expectations import mismatches

_SEPARATOR = "// -----"
_SWITCHES = {
    "--split-input-file": "split the input at '// -----' and take each part by itself",
    "--verify-diagnostics": "check diagnostics against the input's expected-* comments",
    "--allow-unregistered-dialect": "accept ops of unknown dialects",
    "--emit-bytecode": "write bytecode",
    "--mlir-print-debuginfo": "print locations",
    "--mlir-print-op-generic": "print every op in generic form",
    "--mlir-print-local-scope": "print types and attributes in place, without aliases",
    "--mlir-disable-threading": "has no effect, as passes always run on one thread",
    "--mlir-print-ir-before-all": "print the IR to standard error before each pass",
    "--mlir-print-ir-after-all": "print the IR to standard error after each pass",
    "--mlir-timing": "report the time of each pass",
    "--list-passes": "list the passes and their options",
    "--show-dialects": "list the dialects that can be read",
    "--print-irdl": "write the norm dialect as IRDL, for the --irdl-file of another mlir-opt",
}
_PLUGIN = "--load-pass-plugin"


class OptDriver:
    def __init__(self, options: argparse.Namespace, elements: Sequence[pipeline.Item]) -> None:
        self._options, self._elements = options, elements
        self._seconds: dict[str, float] = {}

    def run(self) -> int:
        options = self._options
        code, source = command.read_input(options.input)
        chunks = _chunks(code) if options.split_input_file and isinstance(code, str) else [code]
        if options.emit_bytecode and len(chunks) > 1:
            raise NormError("--emit-bytecode writes one module, but --split-input-file found several")
        with located_in(source):
            outputs, passed = zip(*(self._process(chunk, source) for chunk in chunks))
        if all(passed) or options.output == "-":
            command.write_output(options.output, f"{_SEPARATOR}\n".encode().join(outputs))
        if options.mlir_timing:
            self._report_timing()
        return 0 if all(passed) else 1

    def _process(self, chunk: str | bytes, source: Source) -> tuple[bytes, bool]:
        output, errors = b"", tuple[Diagnostic, ...]()
        with listening() as heard:
            try:
                with self._timed("Parser"):
                    module = parse(chunk)
                pipeline.run(self._elements, module.operation, self._observe)
                with self._timed("Output"):
                    output = self._output(module, source)
            except IRError as error:
                errors = error.diagnostics
        reported = [*heard, *errors]
        if self._options.verify_diagnostics:
            reported = mismatches(chunk if isinstance(chunk, str) else "", reported)
        for diagnostic in reported:
            print(diagnostic.render(source), file=sys.stderr)
        return output, not any(diagnostic.severity == "error" for diagnostic in reported)

    def _output(self, module: ir.Module, source: Source) -> bytes:
        if self._options.emit_bytecode or self._options.mlir_print_debuginfo:
            _name_locations(module, source.name.encode(errors="replace").decode())
        op = module.operation
        return to_bytecode(op) if self._options.emit_bytecode else self._text(op).encode()

    def _text(self, op: ir.Operation) -> str:
        options = self._options
        text = op.get_asm(
            enable_debug_info=options.mlir_print_debuginfo,
            print_generic_op_form=options.mlir_print_op_generic,
            use_local_scope=options.mlir_print_local_scope,
            large_elements_limit=options.mlir_elide_elementsattrs_if_larger,
        )
        return f"{text.rstrip()}\n\n"

    @contextmanager
    def _observe(self, name: str, op: ir.Operation) -> Iterator[None]:
        options, is_step = self._options, name != Lower.name
        if name in options.mlir_print_ir_before or (is_step and options.mlir_print_ir_before_all):
            self._dump(f"Before {name}", op)
        with (
            self._timed(name) if is_step else nullcontext(),
            plugins.reporting_errors(options.load_pass_plugin),
        ):
            yield
        if name in options.mlir_print_ir_after or (is_step and options.mlir_print_ir_after_all):
            self._dump(f"After {name}", op)

    def _dump(self, when: str, op: ir.Operation) -> None:
        print(f"// -----// IR Dump {when} //----- //\n{self._text(op)}", end="", file=sys.stderr)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[name] = self._seconds.get(name, 0.0) + time.perf_counter() - start

    def _report_timing(self) -> None:
        total = sum(self._seconds.values())
        lines = ["===--- Execution time report ---===", f"  Total Execution Time: {total:.4f} seconds", ""]
        for name, seconds in (*self._seconds.items(), ("Total", total)):
            lines.append(f"  {seconds:8.4f} ({seconds / (total or 1):6.1%})  {name}")
        print("\n".join(lines), file=sys.stderr)


def _chunks(text: str) -> list[str]:
    """Splits the input at `// -----`. Each part is padded with empty lines to keep its line numbers."""
    chunks, lines = [], 0
    for chunk in re.split(rf"(?m)^[ \t]*{_SEPARATOR}[ \t]*$", text):
        chunks.append("\n" * lines + chunk)
        lines += chunk.count("\n")
    return chunks


def _name_locations(module: ir.Module, name: str) -> None:
    """Puts the file's name into the module's locations, as the bindings cannot name text that they parse."""
    for op in walk(module.operation):
        arguments = [argument for region in op.regions for block in region for argument in block.arguments]
        for owner in (op.operation, *arguments):
            if isinstance(place := owner.location, ir.FileLineColLoc) and place.filename == UNNAMED:
                named = ir.Location.file(name, place.start_line, place.start_col)
                if isinstance(owner, ir.Operation):
                    owner.location = named
                else:
                    owner.set_location(named)


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"must be a whole number of at most 18 digits, but is '{text}'")
    return int(text)


def _parser() -> command.Parser:
    parser = command.Parser(
        "norm-opt",
        "Runs passes on MLIR, in the order of their flags. Options go as --pass='key=value key=value'.",
        epilog=f"passes:\n{describe_passes()}",
    )
    parser.add_argument("input", nargs="?", default="-", help="text or bytecode (default: standard input)")
    parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="default: standard output")
    parser.add_argument(
        "--pass-pipeline", metavar="TEXT", help="such as 'builtin.module(norm-fuse,func.func(cse))'"
    )
    parser.add_argument(
        _PLUGIN, action="append", default=[], metavar="FILE", help="add the passes of this Python file"
    )
    for when in ("before", "after"):
        parser.add_argument(
            f"--mlir-print-ir-{when}",
            action="extend",
            type=lambda names: names.split(","),
            default=[],
            metavar="PASS,...",
            help=f"print the IR to standard error {when} these passes",
        )
    parser.add_argument(
        "--mlir-elide-elementsattrs-if-larger",
        type=_count,
        metavar="N",
        help="leave out the elements of a constant that has more than this many",
    )
    for flag, text in _SWITCHES.items():
        parser.add_argument(flag, action="store_true", help=text)
    return parser


def _plugin_files(arguments: Sequence[str]) -> Iterator[str]:
    """Finds the plugins ahead of the other flags, which may name their passes."""
    for word, following in itertools.zip_longest(arguments, arguments[1:]):
        flag, equals, path = word.partition("=")
        if flag in (_PLUGIN, _PLUGIN[1:]) and (equals or following is not None):
            yield path if equals else following


def _sort_flags(
    arguments: Sequence[str], parser: command.Parser, passes: pipeline.Passes
) -> tuple[list[pipeline.Item], argparse.Namespace]:
    """Returns the passes that the flags name, in order, and the other options."""
    elements, others = list[pipeline.Item](), []
    for word in arguments:
        name, _, pass_options = word.lstrip("-").partition("=")
        if not word.startswith("-") or not name or {f"-{name}", f"--{name}"} & set(parser.flags):
            others.append(word)
        elif pipeline.is_pass(name, passes):
            elements.append(pipeline.from_flag(name, pass_options, passes))
        else:
            known = [*parser.flags, *(f"--{name}" for name in passes)]
            upstream = [f"--{name}" for name in USUAL_UPSTREAM]
            raise NormError(unknown("flag or pass", f"--{name}", known, upstream))
    options = parser.parse(others)
    for name in (*options.mlir_print_ir_before, *options.mlir_print_ir_after):
        if not pipeline.is_pass(name, passes):
            raise NormError(f"cannot print the IR at an {unknown('pass', name, passes, USUAL_UPSTREAM)}")
    if options.pass_pipeline is not None:
        if elements:
            raise NormError("--pass-pipeline cannot be combined with the flags of single passes")
        elements += pipeline.from_text(options.pass_pipeline, passes)
    return elements, options


@command.entry_point("norm-opt")
def main(arguments: Sequence[str]) -> int:
    parser, files = _parser(), list(_plugin_files(arguments))
    with session() as context:
        with plugins.reporting_errors(files):
            passes = plugins.with_plugins(PASSES, files, parser.flags)
            elements, options = _sort_flags(arguments, parser, passes)
        if options.list_passes or options.show_dialects:
            print(describe_passes(passes) if options.list_passes else dialects.describe())
            return 0
        if options.print_irdl:
            command.write_output(options.output, str(irdl_module()))
            return 0
        context.allow_unregistered_dialects = options.allow_unregistered_dialect
        try:
            return OptDriver(options, elements).run()
        finally:
            context.allow_unregistered_dialects = False


if __name__ == "__main__":
    sys.exit(main())
