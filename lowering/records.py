"""Frozen records as JSON data. Reading follows a declared type, so the data cannot name what is built."""

import base64
import dataclasses
import enum
import functools
import types
import typing
from typing import Any

from norm_mlir.dialect.types import ELEMENTS, Element

_hints = functools.cache(typing.get_type_hints)


def to_data(value: Any) -> Any:
    if isinstance(value, Element):  # These compare by identity.
        return value.name
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if dataclasses.is_dataclass(value):
        return {field.name: to_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: to_data(item) for key, item in value.items()}
    return list(map(to_data, value)) if isinstance(value, tuple | list | frozenset) else value


def from_data(kind: Any, data: Any) -> Any:
    """The value of type `kind` that `to_data` made `data` of."""
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if data is None:
        return None
    if isinstance(data, dict) and data.keys() == {"base64"}:
        return base64.b64decode(data["base64"])
    if origin in (typing.Union, types.UnionType):
        return from_data(parameters[0], data)  # The others are None, or as plain as this one.
    if origin is dict:
        return {key: from_data(parameters[1], item) for key, item in data.items()}
    if origin is tuple and parameters[-1] is not ...:
        return tuple(map(from_data, parameters, data))
    if origin in (tuple, list, frozenset):
        return origin(from_data(parameters[0], item) for item in data)
    if kind is Element:
        return ELEMENTS[data]
    if isinstance(kind, enum.EnumType):
        return kind(data)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: from_data(_hints(kind)[name], item) for name, item in data.items()})
    if hasattr(kind, "_fields"):
        return kind(*map(from_data, _hints(kind).values(), data))
    return data
