"""The norm-opt command, which runs passes on MLIR as mlir-opt does."""

import sys
from collections.abc import Sequence

from norm_mlir.dialect.context import session
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.tools import command
from norm_mlir.tools.opt import pipeline
from norm_mlir.tools.opt.driver import OptDriver
from norm_mlir.tools.opt.registry import PASSES, USUAL_UPSTREAM, describe_passes

_SWITCHES = {
    "--split-input-file": "split the input at '// -----' and take each part by itself",
    "--verify-diagnostics": "check diagnostics against the input's expected-* comments",
    "--allow-unregistered-dialect": "accept ops of unknown dialects",
    "--emit-bytecode": "write bytecode",
    "--mlir-print-debuginfo": "print locations",
    "--mlir-print-op-generic": "print every op in generic form",
    "--mlir-print-ir-before-all": "print the IR to standard error before each pass",
    "--mlir-print-ir-after-all": "print the IR to standard error after each pass",
    "--mlir-timing": "report the time of each pass",
    "--list-passes": "list the passes and their options",
}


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
    for flag, text in _SWITCHES.items():
        parser.add_argument(flag, action="store_true", help=text)
    return parser


@command.entry_point("norm-opt")
def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    with session() as context:
        elements, others = list[pipeline.Item](), []
        for word in arguments:
            name, _, pass_options = word.lstrip("-").partition("=")
            if not word.startswith("-") or not name or {f"-{name}", f"--{name}"} & set(parser.flags):
                others.append(word)
            elif pipeline.is_pass(name):
                elements.append(pipeline.from_flag(name, pass_options))
            else:
                known = [*parser.flags, *(f"--{name}" for name in PASSES)]
                upstream = [f"--{name}" for name in USUAL_UPSTREAM]
                raise NormError(unknown("flag or pass", f"--{name}", known, upstream))
        options = parser.parse(others)
        if options.list_passes:
            print(describe_passes())
            return 0
        if options.pass_pipeline is not None:
            if elements:
                raise NormError("--pass-pipeline cannot be combined with the flags of single passes")
            elements += pipeline.from_text(options.pass_pipeline)
        context.allow_unregistered_dialects = options.allow_unregistered_dialect
        try:
            return OptDriver(options, elements).run()
        finally:
            context.allow_unregistered_dialects = False


if __name__ == "__main__":
    sys.exit(main())
