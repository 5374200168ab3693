"""The passes that norm-opt knows, and pipelines of them. MLIR's own pipeline text cannot name ours."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeAlias

from norm_mlir.dialect.bindings import PassManager, ir
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.rewriting import name_of
from norm_mlir.lowering.backends.amd.to_rocdl import ToROCDL
from norm_mlir.lowering.backends.cpu.to_llvm import ToLLVM
from norm_mlir.lowering.backends.nvidia.to_nvvm import ToNVVM
from norm_mlir.lowering.kinds import AttachSchedule
from norm_mlir.lowering.pipeline.stages import Lower, mlir_stages
from norm_mlir.lowering.to_gpu import ToGPU
from norm_mlir.lowering.to_linalg import ToLinalg
from norm_mlir.lowering.to_vector import ToVector
from norm_mlir.passes.base import Pass
from norm_mlir.passes.canonicalize import Canonicalize
from norm_mlir.passes.decompose import Decompose
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.merge_reductions import MergeReductions
from norm_mlir.passes.raising import Raise
from norm_mlir.passes.split_sums import SplitSums
from norm_mlir.passes.upstream import Upstream, upstream

_IN_ORDER: tuple[type[Pass], ...] = (
    Raise,
    Canonicalize,
    Fuse,
    Decompose,
    SplitSums,
    MergeReductions,
    AttachSchedule,
    ToVector,
    ToGPU,
    ToROCDL,
    ToNVVM,
    ToLLVM,
    Lower,
    ToLinalg,
)

Passes: TypeAlias = Mapping[str, type[Pass]]
"""The Python passes that a pipeline may name: ours, and any from plugins."""

PASSES: Passes = {pass_.name: pass_ for pass_ in _IN_ORDER}

USUAL_UPSTREAM = (
    "canonicalize",
    "convert-scf-to-cf",
    "convert-to-llvm",
    "cse",
    "inline",
    "one-shot-bufferize",
    "reconcile-unrealized-casts",
    "strip-debuginfo",
    "symbol-dce",
    "torch-backend-to-linalg-on-tensors-backend-pipeline",
    "torchdynamo-export-to-torch-backend-pipeline",
)
"""Upstream passes to suggest for a misspelt name, since the bindings cannot list them."""
_MAX_NESTING = 32


def describe_passes(passes: Passes = PASSES) -> str:
    lines = []
    for name, pass_ in passes.items():
        summary = (pass_.__doc__ or "").strip().partition("\n")[0]
        lines.append(f"  --{name:23} {summary}".rstrip())
        if options := list(map(_describe_option, dataclasses.fields(pass_))):
            lines.append(f"{'':28}Options: {' '.join(options).replace('=False', '=false')}")
    return "\n".join([*lines, "", "MLIR's and torch-mlir's own passes, such as --canonicalize, work too."])


def _describe_option(field: dataclasses.Field[object]) -> str:
    return (
        f"{field.name.replace('_', '-')}={'...' if field.default is dataclasses.MISSING else field.default}"
    )


@dataclass(frozen=True)
class Nested:
    """A pipeline that runs on each child op named `anchor`."""

    anchor: str
    elements: tuple["Item", ...]


Item: TypeAlias = Pass | Upstream | Nested
Observer = Callable[[str, ir.Operation], AbstractContextManager[None]]
"""Wraps the run of each pass, given its name and the op. It wraps --norm-lower and each of its steps."""


def run(elements: Sequence[Item], op: ir.Operation, observe: Observer) -> None:
    for element in elements:
        if isinstance(element, Nested):
            for child in [child for region in op.regions for block in region for child in block]:
                is_isolated = child.operation.has_trait(ir.IsIsolatedFromAboveTrait)
                if element.anchor == name_of(child) or (element.anchor == "any" and is_isolated):
                    run(element.elements, child.operation, observe)
        elif isinstance(element, Lower):
            with observe(element.name, op):
                run(list(mlir_stages(element).values()), op, observe)
        else:
            with observe(element.name, op):
                element.run(op)


def from_flag(name: str, options: str, passes: Passes = PASSES) -> Item:
    """Returns the pass for `--name=options`. As in mlir-opt, a function pass is nested automatically."""
    if name not in passes:
        text = f"{name}{{{options}}}" if options else name
        if restricted := re.search(r"restricted to '([\w.]+)'", _complaint(text, "builtin.module")):
            return Nested(restricted[1], (_pass(name, options, restricted[1], passes),))
    return _pass(name, options, "builtin.module", passes)


def is_pass(name: str, passes: Passes = PASSES) -> bool:
    return name in passes or (
        re.fullmatch(r"[\w-]+", name) is not None and "does not refer to a" not in _complaint(name, "any")
    )


def from_text(text: str, passes: Passes = PASSES) -> tuple[Item, ...]:
    """Parses `builtin.module(pass, func.func(pass{key=value}))`."""
    match = re.fullmatch(r"\s*(?:builtin\.module|any)\s*\((.*)\)\s*", text, re.DOTALL)
    if not match:
        raise NormError(f"--pass-pipeline must have the form 'builtin.module(...)', but is '{text}'")
    return _elements(match[1], "builtin.module", 0, passes)


def _elements(text: str, anchor: str, depth: int, passes: Passes) -> tuple[Item, ...]:
    if depth > _MAX_NESTING:
        raise NormError(f"--pass-pipeline nests more than {_MAX_NESTING} deep")
    elements: list[Item] = []
    for part in _split(text) if text.strip() else ():
        match = re.fullmatch(r"([\w.-]+)\s*(?:\((.*)\)|\{(.*)\})?", part.strip(), re.DOTALL)
        if not match:
            raise NormError(f"--pass-pipeline: expected a pass or a nested pipeline, but found '{part}'")
        name, nested, options = match.groups()
        if nested is None:
            elements.append(_pass(name, options or "", anchor, passes))
        elif name == "any" or ir.Context.current.is_registered_operation(name):
            elements.append(Nested(name, _elements(nested, name, depth + 1, passes)))
        else:
            raise NormError(f"--pass-pipeline: cannot nest under '{name}', which is not an op")
    return tuple(elements)


def _split(text: str) -> Iterator[str]:
    """Splits `text` at the commas that no bracket or quote encloses."""
    start, closers = 0, list[str]()
    for token in re.finditer(r"""'[^']*'|"[^"]*"|[(){},]""", text):
        if token[0] in "({":
            closers.append(")" if token[0] == "(" else "}")
        elif token[0] in ")}" and (not closers or closers.pop() != token[0]):
            raise NormError(f"--pass-pipeline has an unmatched '{token[0]}' in '{text}'")
        elif token[0] == "," and not closers:
            yield text[start : token.start()]
            start = token.end()
    if closers:
        raise NormError(f"--pass-pipeline lacks a '{closers[-1]}' in '{text}'")
    yield text[start:]


def _pass(name: str, options: str, anchor: str, passes: Passes) -> Item:
    if name in passes:
        if anchor != "any" and anchor not in passes[name].anchors:
            raise NormError(f"{name} runs on {' or '.join(passes[name].anchors)}, not on {anchor}")
        lexer = shlex.shlex(options, posix=True)
        lexer.whitespace, lexer.whitespace_split, lexer.commenters = f"{lexer.whitespace},", True, ""
        try:
            words = list(lexer)
        except ValueError as error:
            raise NormError(f"--{name}: {error} in '{options}'") from None
        return passes[name].with_options(dict(word.partition("=")[::2] for word in words))
    if not is_pass(name, passes):
        raise NormError(unknown("pass", name, passes, USUAL_UPSTREAM))
    text = f"{name}{{{options}}}" if options else name
    if complaint := _complaint(text, anchor):
        raise NormError(f"--{name}: {complaint}")
    return upstream(name, text)


def _complaint(text: str, anchor: str) -> str:
    """Returns MLIR's error for the pipeline `text` under `anchor`, or "" if it parses."""
    try:
        PassManager.parse(f"{anchor}({text})")
    except (TypeError, UnicodeError):  # Python keeps such an argument's bytes as surrogates.
        return f"{text!a} is not UTF-8"
    except ValueError as error:
        return str(error).strip()
    return ""
