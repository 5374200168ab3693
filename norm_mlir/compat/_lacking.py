"""Makes the errors for a function or a module that a drop-in lacks, which name the library that has it."""

import dis
import sys
from collections.abc import Callable
from typing import Any

_PACKAGE = "norm_mlir.compat."
_LIBRARIES = {"aiter": "AITER", "flash_attn": "flash-attn", "flashinfer": "FlashInfer", "vllm": "vLLM"}


def _message(module: str, name: str) -> str:
    theirs = module.removeprefix(_PACKAGE)
    library = _LIBRARIES[theirs.partition(".")[0]]
    return (
        f"{module} has no '{name}': norm-mlir offers only a part of {library}. "
        f"If {library} has it, import it from the real '{theirs}'"
    )


def lacking(module: str, **computed: Callable[[], Any]) -> Callable[[str], Any]:
    """Returns the `__getattr__` of a drop-in module, which has only the attributes that are `computed`."""

    def attribute(name: str) -> Any:
        if name in computed:
            return computed[name]()
        caller = sys._getframe(1)
        # `from ... import` would replace an AttributeError's message, while `hasattr` needs that type.
        if caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]:
            raise ImportError(_message(module, name), name=module)
        raise AttributeError(_message(module, name))

    return attribute


class LackingModules:
    """A finder that stands behind Python's own, and so is asked only for modules that do not exist."""

    @staticmethod
    def find_spec(fullname: str, path: Any = None, target: Any = None) -> None:
        parent, _, name = fullname.rpartition(".")
        if parent.startswith(_PACKAGE) and parent.split(".")[2] in _LIBRARIES:
            raise ModuleNotFoundError(_message(parent, name), name=fullname)
