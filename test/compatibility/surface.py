"""Lists the public surface, a line for each thing that a program may rely on.

After adding to it, run `python test/compatibility/surface.py > test/compatibility/surface.txt`. That may only
add lines: a released one has to keep working.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import pkgutil
import re

import norm_mlir
import norm_mlir.compat
import norm_mlir.tools
from norm_mlir.dialect import ops
from norm_mlir.passes.targets import all_targets
from norm_mlir.passes.tuning import PINNABLE
from norm_mlir.tools.opt.registry import PASSES


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}: "
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}({position}{parameter.name}{default})"


def python():
    found = pkgutil.walk_packages(norm_mlir.compat.__path__, "norm_mlir.compat.")
    drop_ins = [module.name for module in found if not re.search(r"\._(?!custom_ops)", module.name)]
    for module in map(importlib.import_module, ["norm_mlir", "norm_mlir.torch", *drop_ins]):
        own = (name for name, value in vars(module).items() if inspect.getmodule(value) is module)
        for name in getattr(module, "__all__", None) or [name for name in own if name[0] != "_"]:
            value = getattr(module, name)
            yield (name := f"{module.__name__}.{name}")
            is_built_by_users = inspect.isclass(value) and module is not norm_mlir
            if inspect.isfunction(value) or (is_built_by_users and not issubclass(value, Warning)):
                yield from parameters(name, value)


def commands():
    for module in pkgutil.iter_modules(norm_mlir.tools.__path__):
        if module.name.startswith("norm_"):
            with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
                importlib.import_module(f"norm_mlir.tools.{module.name}").main(["--help"])
            for line in re.findall(r"^  (-.*?)(?:  |$)", text.getvalue(), re.MULTILINE):
                flags = re.findall(r"(?:^|, )(--?[\w-]+)", line)
                yield from (f"{module.name.replace('_', '-')} {flag}" for flag in flags)


def ir():
    for op in (*ops.LAYER_OPS, ops.Broadcast, ops.Column, ops.Gather, ops.Reduce, ops.SumRows):
        yield op.OPERATION_NAME
        yield from (f"{op.OPERATION_NAME} {{{name}}}" for name in op.known)
    for name, pass_ in PASSES.items():
        yield f"--{name}"
        yield from (f"--{name}={field.name.replace('_', '-')}" for field in dataclasses.fields(pass_))
    yield from (f"target {name}" for name in all_targets())
    yield from (f"tuning {name}" for name in PINNABLE)


def surface():
    return sorted({*python(), *commands(), *ir()})


if __name__ == "__main__":
    print(*surface(), sep="\n")
