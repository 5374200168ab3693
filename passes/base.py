"""The base classes of our Python passes, their option parsing, and helpers that run MLIR's own passes."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from norm_mlir.dialect.bindings import PassManager, ir
from norm_mlir.dialect.context import session
from norm_mlir.dialect.diagnostics import IRError, mlir_errors
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.rewriting import name_of, walk

_MOST_DIGITS = 20


@dataclass(frozen=True)
class Pass:
    """A pass on MLIR. A subclass's fields are its options, and its docstring's first line is its summary."""

    name: ClassVar[str]
    anchors: ClassVar[tuple[str, ...]] = ("builtin.module",)
    """The ops that the pass can run on."""

    def rewrite(self, op: ir.OpView) -> None:
        """Changes `op` in place, or raises `IRError`."""
        raise NotImplementedError

    def run(self, op: ir.Operation) -> None:
        """Runs the pass under MLIR's pass manager, which verifies what it leaves."""
        if name_of(op) not in self.anchors:
            raise IRError.at(op, f"--{self.name} runs on {' or '.join(self.anchors)}, not on {name_of(op)}")
        raised: list[BaseException] = []

        def callback(root: ir.Operation, _: Any) -> None:
            try:
                self.rewrite(root.opview)
            except BaseException as error:  # It cannot cross MLIR's C++ frames.
                raised.append(error)

        with session(), mlir_errors():
            manager = PassManager()
            manager.add(callback, self.name)
            try:
                manager.run(op.operation)
            finally:
                if raised:
                    raise raised[0] from None

    @classmethod
    def with_options(cls, options: Mapping[str, str]) -> Self:
        """Creates the pass from options as the command line spells them."""
        fields = {field.name.replace("_", "-"): field.name for field in dataclasses.fields(cls)}
        hints = typing.get_type_hints(cls)
        for key in options:
            if key not in fields:
                raise NormError(f"--{cls.name}: {unknown('option', key, fields)}")
        for field in dataclasses.fields(cls):
            has_default = (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
            if not has_default and (key := field.name.replace("_", "-")) not in options:
                raise NormError(f"--{cls.name} needs the option '{key}'")
        return cls(
            **{fields[key]: cls._option(key, text, hints[fields[key]]) for key, text in options.items()}
        )

    @classmethod
    def _option(cls, key: str, text: str, hint: Any) -> Any:
        kinds = typing.get_args(hint) or (hint,)
        if bool in kinds:
            if text not in ("", "true", "false", "1", "0"):
                raise NormError(f"--{cls.name}: option '{key}' must be true or false, but is '{text}'")
            return text not in ("false", "0")
        if int in kinds:
            if not text.isdecimal():
                raise NormError(f"--{cls.name}: option '{key}' must be a whole number, but is '{text}'")
            if len(text) > _MOST_DIGITS:
                raise NormError(f"--{cls.name}: option '{key}' has more than {_MOST_DIGITS} digits")
            return int(text)
        if float in kinds:
            try:
                return float(text)
            except ValueError:
                raise NormError(f"--{cls.name}: option '{key}' must be a number, but is '{text}'") from None
        return text


class FunctionPass(Pass):
    """A pass that takes each function by itself, and so may be nested under `func.func`."""

    anchors = ("builtin.module", "func.func")

    def rewrite(self, op: ir.OpView) -> None:
        for function in walk(op, "func.func"):
            if not function.is_external:
                self.rewrite_function(function)

    def rewrite_function(self, function: ir.OpView) -> None:
        raise NotImplementedError


def tidy(op: ir.Operation) -> None:
    """Removes repeated and unused ops. Unlike `canonicalize`, it leaves the others as they were built."""
    run_upstream("cse,trivial-dce", op)


def run_upstream(pipeline: str, op: ir.Operation) -> None:
    """Runs MLIR's own passes, given as pipeline text, on `op`."""
    with session(), mlir_errors():
        PassManager.parse(f"{name_of(op)}({pipeline})").run(op.operation)
