"""Checks that code from a user's file can be launched as the kernel that it replaces.

LLVM IR and assembly end in a comment for each kernel, which states what its code takes for granted. Without
it, code for rows of 8192 would pass for a kernel of the same name with rows of 128.
"""

import itertools
import re
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.rewriting import symbol_of
from norm_mlir.lowering.abi import Convention, KernelInterface
from norm_mlir.lowering.kernel_module import functions_of, kernel_modules, target_of
from norm_mlir.passes.schedule.record import SCHEDULE

_COMMENT = re.compile(r"norm-mlir kernel (\w+): (.*)")


def comments_for(interfaces: Sequence[Convention]) -> str:
    """Returns each kernel's comment, as LLVM IR."""
    facts = ((each.name, " ".join(map("=".join, _facts_of(each).items()))) for each in interfaces)
    return "".join(f"; norm-mlir kernel {name}: {words}\n" for name, words in facts)


def comments_in(text: str, mark: str) -> str:
    """Returns the kernels' comments in `text`, for a language whose comments start with `mark`."""
    return "".join(f"{mark} {match[0]}\n" for match in _COMMENT.finditer(text))


def _facts_of(interface: Convention) -> dict[str, str]:
    """Returns the facts by name. Where a joint kernel's parts differ, a fact lists them all."""
    parts = list(map(_facts_of_part, interface.parts))
    listed = {key: [facts[key] for facts in parts] for key in parts[0]}
    return {key: "+".join(values) if len(set(values)) > 1 else values[0] for key, values in listed.items()}


def _facts_of_part(interface: KernelInterface) -> dict[str, str]:
    schedule, lengths = interface.schedule, interface.schedule.lengths
    arguments = (f"{interface.tensor(a).element}*" if a.is_pointer else a.kind for a in interface.arguments)
    return {
        "target": schedule.target,
        "arguments": ",".join(arguments),
        "row_length": f"{lengths[0]}..{lengths[-1]}/{lengths.step}" if lengths[1:] else str(lengths[0]),
        "alignment": str(schedule.alignment),
        "block": str(schedule.block),
        "rows_per_block": str(interface.rows_per_block),
    }


def check_facts(found: dict[str, str], interface: Convention) -> None:
    for key, wanted in _facts_of(interface).items():
        value = found.get(key, wanted)
        if value != wanted and not (
            key == "alignment" and (value + wanted).isdecimal() and int(value) < int(wanted)
        ):
            raise NormError(f"its {interface.name} has {key}={value}, but this one needs {key}={wanted}")


def check_comment(text: str, interface: Convention) -> None:
    for name, facts in _COMMENT.findall(text):
        if name == interface.name:
            check_facts(dict(re.findall(r"(\w+)=(\S+)", facts)), interface)


def check_interfaces(found: Sequence[Convention], wanted: Convention) -> None:
    """Checks a user's kernel on tensors. It may have another schedule, since the launch follows that."""
    if (names := [interface.name for interface in found]) != [wanted.name]:
        raise NormError(f"it must hold the one kernel {wanted.name}, but holds {', '.join(names) or 'none'}")
    free = ("block", "rows_per_block")
    check_facts({key: value for key, value in _facts_of(found[0]).items() if key not in free}, wanted)
    for new, old in itertools.zip_longest(found[0].parts, wanted.parts):
        if not new or not old:
            raise NormError(f"its {wanted.name} must have {len(wanted.parts)} parts")
        if type(new) is not type(old) or replace(cast(Any, new), schedule=old.schedule) != old:
            types = (", ".join(map(str, tensors)) for tensors in (old.inputs, old.outputs))
            raise NormError("its {} must have the arguments ({}) and results ({})".format(old.name, *types))


def check_lowered(module: ir.Module, interface: Convention) -> None:
    """Checks a user's IR from --norm-to-vector on, where the schedule is part of the code."""
    for nested in kernel_modules(module.operation):
        check_facts({"target": target_of(nested).name}, interface)
        for function, part in itertools.product(functions_of(nested), interface.parts):
            scheduled = symbol_of(function) == part.name and SCHEDULE in function.attributes
            if scheduled and type(part.schedule).of(function, "norm-to-gpu") != part.schedule:
                raise NormError(f"it has another {SCHEDULE}; change that in the stage 'scheduled'")


def check_arguments(found: list[str], interface: Convention, pointer: str = "ptr") -> None:
    wanted = [pointer if a.is_pointer else f"i{8 * struct.calcsize(a.format)}" for a in interface.arguments]
    if [type_.replace("float", "i32") for type_ in found] != wanted:
        raise NormError(
            f"its {interface.name} takes the arguments ({', '.join(found)}), but gets ({', '.join(wanted)})"
        )


def check_block(exactly: int | None, at_most: int | None, interface: Convention) -> None:
    block = interface.block[0]
    if exactly not in (None, block) or block > (at_most or block):
        allowed = exactly if exactly not in (None, block) else f"at most {at_most}"
        raise NormError(f"its {interface.name} takes workgroups of {allowed} threads, but gets {block}")
