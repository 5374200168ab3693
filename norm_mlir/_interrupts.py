"""Makes Ctrl-C end one of our commands with status 130 even while it imports a module.

The package imports this first, because a command spends its first half second in the package's imports.
A `KeyboardInterrupt` there would print a traceback, and inside an extension module's initialisation it can
become an `ImportError` or an abort. A program that only uses the package keeps its own handler.
"""

import os
import re
import signal
import sys
from types import FrameType

INTERRUPTED = 128 + signal.SIGINT

_SCRIPT = r"norm-(bench|compile|gen|import|opt|run|tune)"


def _is_command() -> bool:
    """Returns whether the process is an installed command, or `python -m` of a command's module."""
    if sys.argv[:1] == ["-m"]:  # Python has yet to find the module, whose name precedes its arguments.
        return "norm_mlir.tools." in sys.orig_argv[-len(sys.argv)]
    return bool(sys.argv and re.fullmatch(_SCRIPT, os.path.basename(sys.argv[0])))


def _interrupt(number: int, frame: FrameType | None) -> None:
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            os._exit(INTERRUPTED)
        frame = frame.f_back
    raise KeyboardInterrupt


if _is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _interrupt)
