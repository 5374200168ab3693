"""Comments that say what each kernel takes for granted, which its code does not show.

Without them, code for rows of 8192 would pass for a kernel of the same name with rows of 128.
"""

import re
from collections.abc import Sequence

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.abi import Interface

_STAMP = re.compile(r"norm-mlir kernel (\w+): (.*)")
_COMMENT_MARKS = {"llvm": ";", "amd": ";", "nvidia": "//", "cpu": "#"}


def stamps(interfaces: Sequence[Interface], language: str) -> str:
    said = (
        f"{interface.name}: {' '.join(map('='.join, facts_of(interface).items()))}"
        for interface in interfaces
    )
    return "".join(f"{_COMMENT_MARKS[language]} norm-mlir kernel {line}\n" for line in said)


def stamps_in(text: str, language: str) -> str:
    """The stamps of `text`, as comments of another language."""
    return "".join(f"{_COMMENT_MARKS[language]} {match[0]}\n" for match in _STAMP.finditer(text))


def facts_of(interface: Interface) -> dict[str, str]:
    schedule, lengths = interface.schedule, interface.schedule.lengths
    arguments = (f"{interface.tensor(a).element}*" if a.is_pointer else a.kind for a in interface.arguments)
    return {
        "target": schedule.target,
        "arguments": ",".join(arguments),
        "row_length": f"{lengths[0]}..{lengths[-1]}/{lengths.step}" if lengths[1:] else str(lengths[0]),
        "alignment": str(schedule.alignment),
        "block": str(schedule.block),
        "rows_per_block": str(schedule.rows_per_block),
    }


def check_facts(found: dict[str, str], interface: Interface) -> None:
    for key, wanted in facts_of(interface).items():
        value = found.get(key, wanted)
        if value != wanted and not (key == "alignment" and value.isdecimal() and int(value) < int(wanted)):
            raise NormError(f"its {interface.name} has {key}={value}, but this one needs {key}={wanted}")


def check_stamp(text: str, interface: Interface) -> None:
    for name, facts in _STAMP.findall(text):
        if name == interface.name:
            check_facts(dict(re.findall(r"(\w+)=(\S+)", facts)), interface)
