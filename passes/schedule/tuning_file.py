"""Reads and writes tuning files, the YAML format that docs/tuning.md describes.

Only YAML's syntax tree is read. So no tag builds an object, and every error has a line.
"""

import dataclasses
import os
import re
from collections.abc import Collection
from typing import Any, NoReturn

import yaml

from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.user_input import decode, read_file, rows_and_columns
from norm_mlir.passes.schedule.pins import ATTENTION_PINS, LINEAR_PINS, PINNABLE, ROW_PINS, Entry, Tuning
from norm_mlir.passes.schedule.record import Schedule
from norm_mlir.passes.targets import find_target
from norm_mlir.passes.targets.records import CACHE_HINTS

VERSION = 1
MAX_BYTES = 1 << 21

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MAY_BE_ZERO = {
    "prefetch",
    "stages",
    "split_keys",
    "warm_steps",
    *(field.name for field in dataclasses.fields(Schedule) if field.default == 0),
}
_PINS_BY_KEY = {
    r"rows=\S+( shared=\S+)?( reduce=\S+)?( gather=\d+)?( slice=\d+)?( store=\d+)? out=\S+": ROW_PINS,
    r"attention=\S+ cache=\S+ rows=\d+( with=\S+)?": ATTENTION_PINS,
    r"linear=\S+ weights=\S+ reductions=\d+": LINEAR_PINS,
}
"""The form of the key of each kind of kernel, and the fields that its entries may pin."""


def as_tuning(given: "Tuning | str | os.PathLike[str] | None") -> Tuning:
    """Returns `given` as a `Tuning`, reading the file if it is a path. None and "" pin nothing."""
    if isinstance(given, Tuning):
        return given
    if not isinstance(given, str | os.PathLike | None):
        raise NormError(f"tuning must be the path of a file, but is {type(given).__name__}")
    if not given:
        return Tuning()
    data = read_file(given, f"the tuning file {given}", MAX_BYTES)
    return _Reader(os.fspath(given)).tuning(decode(data))


def to_yaml(tuning: Tuning) -> str:
    document: dict[str, Any] = {"version": VERSION}
    for entry in tuning.entries:
        shape = (entry.rows or entry.columns) and f"{entry.rows or '?'}x{entry.columns or '?'}"
        keys = {"target": entry.target, "kernel": entry.kernel, "shape": shape, "note": entry.note}
        if given := {key: value for key, value in keys.items() if value}:
            document.setdefault("kernels", []).append({**given, "tuning": dict(entry.pins)})
        else:
            document["tuning"] = dict(entry.pins)
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=200)


class _Reader:
    def __init__(self, name: str) -> None:
        self._name = name

    def tuning(self, text: str) -> Tuning:
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise NormError(f"{self._name}:{line}: bad YAML: {error.problem}") from None
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            raise NormError(f"{self._name}: bad YAML: {str(error).splitlines()[0]}") from None
        except RecursionError:
            raise NormError(f"{self._name}: bad YAML: it nests too deeply") from None
        if root is None:
            return Tuning()
        fields = self._mapping(root, "a tuning file", ("version", "tuning", "kernels"))
        if "version" in fields and (version := self._number(fields["version"], "version", 1)) != VERSION:
            self._fail(fields["version"], f"this release reads version {VERSION}, not {version}")
        entries = [self._entry({"tuning": fields["tuning"]}, root)] if "tuning" in fields else []
        if (listed := fields.get("kernels")) and listed.value:
            if not isinstance(listed, yaml.SequenceNode):
                self._fail(listed, "kernels must be a list, each item starting with '- '")
            keys = ("target", "kernel", "shape", "note", "tuning")
            entries += [self._entry(self._mapping(item, "an entry", keys), item) for item in listed.value]
        seen: dict[object, Entry] = {}
        for entry in entries:
            if (first := seen.setdefault(entry.key, entry)) is not entry:
                raise NormError(f"{entry.origin}: this is for the same kernels and shapes as {first.origin}")
        return Tuning.of(entries)

    def _entry(self, fields: dict[str, yaml.Node], node: yaml.Node) -> Entry:
        if "tuning" not in fields:
            self._fail(node, "an entry needs a 'tuning' block")
        block = fields.pop("tuning")
        found: dict[str, Any] = {}
        for key, value in fields.items():
            text = self._text(value, key)
            try:
                found |= _keyed(key, text)
            except NormError as error:
                self._fail(value, str(error))
        names = _pins_for(found["kernel"]) if "kernel" in found else PINNABLE
        pins = [(name, self._pin(name, n)) for name, n in self._mapping(block, "tuning", names).items()]
        return Entry(tuple(pins), origin=self._origin(block), **found)

    def _pin(self, name: str, node: yaml.Node) -> object:
        if PINNABLE[name] is int:
            return self._number(node, name, int(name not in _MAY_BE_ZERO))
        text = self._text(node, name)
        if PINNABLE[name] is bool:
            if text.lower() not in _BOOLEANS:
                self._fail(node, f"{name} must be true or false, but is '{text}'")
            return _BOOLEANS[text.lower()]
        if name == "cache_hint" and text not in CACHE_HINTS:
            self._fail(node, unknown(name, text, CACHE_HINTS))
        return text

    def _number(self, node: yaml.Node, name: str, least: int) -> int:
        text = self._text(node, name)
        try:
            number = float(text)  # YAML 1.1 would take 1e3 for text, and 010 for 8.
        except ValueError:
            number = -1
        if not (number >= least and number.is_integer()):
            self._fail(node, f"{name} must be a whole number of at least {least}, but is '{text}'")
        return int(number)

    def _text(self, node: yaml.Node, name: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            self._fail(node, f"{name} must be a single value")
        return str(node.value).strip()

    def _mapping(self, node: yaml.Node, name: str, keys: Collection[str]) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            self._fail(node, f"{name} must be lines of 'key: value', with the keys {', '.join(keys)}")
        fields = {}
        for key_node, value in node.value:
            if (key := self._text(key_node, "a key")) not in keys:
                self._fail(key_node, unknown("key", key, keys))
            if key in fields:
                self._fail(key_node, f"'{key}' is given twice")
            fields[key] = value
        return fields

    def _origin(self, node: yaml.Node) -> str:
        return f"{self._name}:{node.start_mark.line + 1}"

    def _fail(self, node: yaml.Node, message: str) -> NoReturn:
        raise NormError(f"{self._origin(node)}: {message}")


def _keyed(key: str, text: str) -> dict[str, Any]:
    if key == "shape":
        return dict(zip(("rows", "columns"), rows_and_columns(text)))
    if key == "target":
        return {key: find_target(text).name}
    return {key: " ".join(text.split()) if key == "kernel" and _pins_for(text) else text}


def _pins_for(key: str) -> Collection[str]:
    key = " ".join(key.split())
    for form, pins in _PINS_BY_KEY.items():
        if re.fullmatch(form, key):
            return pins
    raise NormError(f"kernel must be a key as norm-tune --list prints it, but is '{key}'")
