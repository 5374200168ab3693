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
import tomllib
from pathlib import Path

import torch

import norm_mlir
import norm_mlir.compat
import norm_mlir.tools
from norm_mlir._pipeline import PASSES
from norm_mlir._simulator import Counts
from norm_mlir.dialect import ops
from norm_mlir.lowering import environment
from norm_mlir.lowering.pipeline.stages import all_stages
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.pins import PINNABLE
from norm_mlir.passes.targets import all_targets
from norm_mlir.passes.targets.records import CACHE_HINTS
from norm_mlir.runtime.executable import Launch
from norm_mlir.torch import _backends

ROOT = Path(__file__).parents[2]


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}: "
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}({position}{parameter.name}{default})"


def python():
    found = pkgutil.walk_packages(norm_mlir.compat.__path__, "norm_mlir.compat.")
    drop_ins = [module.name for module in found if not re.search(r"\._(?!custom_ops)", module.name)]
    for module in map(importlib.import_module, ["norm_mlir", "norm_mlir.norm", "norm_mlir.torch", *drop_ins]):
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


def settings():
    source = Path(environment.__file__).read_text() + (ROOT / "norm_mlir_vllm.py").read_text()
    yield from (f"variable {name}" for name in re.findall(r'"((?:NORM|AMD)_[A-Z_]+)"', source))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for name, place in project["entry-points"]["torch_dynamo_backends"].items():
        yield f"backend {name} = {place}"
    yield from (f"backend option {name}" for name in _backends._OPTIONS)
    yield from (f"tuning cache_hint: {name}" for name in CACHE_HINTS)


def custom_ops():
    """A saved program, or Inductor's cache, calls these by name."""
    schemas = map(str, torch._C._jit_get_all_schemas())
    yield from (f"op {schema}" for schema in schemas if schema.startswith("norm_mlir::"))


def stages():
    """Each stage's name, as `--emit` takes it, and the ending of its file in a dump."""
    for target in ("gfx942", "sm_90", "cpu"):
        stages = all_stages(ScheduleOptions(target))
        yield from (f"stage {target} {stage.name} {stage.ending}".strip() for stage in stages)


def launches():
    """What `record_launches` collects."""
    yield from (f"Launch.{field.name} ({place})" for place, field in enumerate(dataclasses.fields(Launch)))
    yield from (f"Launch.counts.{name}" for name in {*dir(Counts), *Counts.__annotations__} if name[0] != "_")


def c_header():
    """Each function, and each enumerator and field with its place, which a compiled caller relies on."""
    text = re.sub(r"//.*|^#.*", "", (ROOT / "norm_mlir/_aot/library/norm_kernels.h").read_text(), flags=re.M)
    text = " ".join(text.split())
    for kind, body, name in re.findall(r"typedef (enum|struct) \{(.*?)\} (\w+);", text):
        members = filter(None, map(str.strip, body.split("," if kind == "enum" else ";")))
        yield from (f"C {name}[{place}]: {member}" for place, member in enumerate(members))
    yield from (f"C {function.strip()}" for function in re.findall(r"[^;{}]*\bnorm_\w+\([^)]*\)", text))


def surface():
    parts = python, commands, ir, settings, custom_ops, stages, launches, c_header
    return sorted({line for part in parts for line in part()})


if __name__ == "__main__":
    print(*surface(), sep="\n")
