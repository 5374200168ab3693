"""Checks that code from a user's file can be launched as the kernel that it replaces."""

import ctypes
import json
import re
from collections.abc import Sequence
from dataclasses import replace

from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.rewriting import symbol_of
from norm_mlir.lowering.abi import Interface
from norm_mlir.lowering.backends import base, llvm_child
from norm_mlir.lowering.kernel_module import functions_of, kernel_modules, target_of
from norm_mlir.lowering.stamps import check_facts, check_stamp, facts_of
from norm_mlir.passes.schedule.record import SCHEDULE, Schedule
from norm_mlir.passes.targets import Target

_PTX_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


def check_interfaces(found: Sequence[Interface], wanted: Interface) -> None:
    """A kernel on tensors may have another schedule, since the launch follows that."""
    if (names := [interface.name for interface in found]) != [wanted.name]:
        raise NormError(f"it must hold the one kernel {wanted.name}, but holds {', '.join(names) or 'none'}")
    free = ("block", "rows_per_block")
    check_facts({key: value for key, value in facts_of(found[0]).items() if key not in free}, wanted)
    if replace(found[0], schedule=wanted.schedule) != wanted:
        types = (", ".join(map(str, tensors)) for tensors in (wanted.inputs, wanted.outputs))
        raise NormError("its {} must have the arguments ({}) and results ({})".format(wanted.name, *types))


def check_lowered(module: ir.Module, interface: Interface) -> None:
    """From --norm-to-vector on, the schedule is part of the code."""
    for nested in kernel_modules(module.operation):
        check_facts({"target": target_of(nested).name}, interface)
        for function in functions_of(nested):
            scheduled = symbol_of(function) == interface.name and SCHEDULE in function.attributes
            if scheduled and Schedule.of(function, "norm-to-gpu") != interface.schedule:
                raise NormError(f"it has another {SCHEDULE}; change that in the stage 'scheduled'")


def check_llvm(text: str, interface: Interface, target: Target) -> None:
    functions = json.loads(base.run(llvm_child.signatures, text.encode(), target, trusted=False))
    if interface.name not in functions:
        raise NormError(f"it does not define {interface.name}")
    _check_arguments([re.sub(r" addrspace.*", "", type_) for type_ in functions[interface.name]], interface)
    check_stamp(text, interface)


def check_assembly(text: str, interface: Interface) -> None:
    """The assembler and `check_binary` see to the rest."""
    for chip in re.findall(r'^\s*\.amdgcn_target\s+"[^"]*--(\w+)', text, re.MULTILINE):
        check_facts({"target": chip}, interface)
    check_stamp(text, interface)


def check_binary(binary: bytes, interface: Interface, target: Target) -> None:
    if target.vendor == "amd":
        _check_code_object(binary, interface, target)
    elif target.vendor == "nvidia":
        _check_ptx(_PTX_COMMENT.sub("", binary.decode()), interface)
    else:
        _check_host_object(binary, interface, target)


def _check_host_object(binary: bytes, interface: Interface, target: Target) -> None:
    from norm_mlir.lowering.backends.amd import code_object

    base.run(llvm_child.load, f"{interface.name}\n".encode() + binary, target, trusted=False)
    # LLVM's loader says nothing of a symbol that it cannot find, and the kernel would then crash.
    for name in code_object.undefined_symbols(binary):
        if name != "_GLOBAL_OFFSET_TABLE_" and not hasattr(ctypes.CDLL(None), name):
            raise NormError(f"it uses {name}, which is defined nowhere")


def _check_code_object(binary: bytes, interface: Interface, target: Target) -> None:
    from norm_mlir.lowering.backends.amd import (
        code_object,  # It needs pyelftools, which NVIDIA machines can do without.
    )

    if (kernel := code_object.read(binary).get(interface.name)) is None:
        raise NormError(f"its metadata does not list {interface.name}")
    check_facts({"target": kernel.chip}, interface)
    metadata = kernel.metadata
    if (wave := metadata.get(".wavefront_size", target.wave)) != target.wave:
        raise NormError(f"its {interface.name} has waves of {wave} lanes, not {target.wave}")
    passed = [entry for entry in metadata.get(".args", ()) if not entry[".value_kind"].startswith("hidden")]
    types = ["ptr" if a[".value_kind"] == "global_buffer" else f"i{8 * a['.size']}" for a in passed]
    _check_arguments(types, interface)
    exactly = metadata.get(".reqd_workgroup_size", [None])[0]
    _check_block(exactly, metadata.get(".max_flat_workgroup_size"), interface)


def _check_ptx(text: str, interface: Interface) -> None:
    """Only the driver can assemble PTX, and it says so when the kernel is loaded."""
    if not (entry := re.search(rf"\.entry\s+{interface.name}\s*\(([^)]*)\)([^{{]*)\{{", text)):
        raise NormError(f"it does not define {interface.name}")
    for chip in re.findall(r"\.target\s+(sm_\d+)", text):
        check_facts({"target": chip}, interface)
    widths = re.findall(r"\.param\s[^,]*?\.[a-z](\d+)\b", entry[1])
    _check_arguments([f"i{width}" for width in widths], interface, pointer="i64")
    bounds = {name: int(size) for name, size in re.findall(r"\.(reqntid|maxntid)\s+(\d+)", entry[2])}
    _check_block(bounds.get("reqntid"), bounds.get("maxntid"), interface)


def _check_arguments(found: list[str], interface: Interface, pointer: str = "ptr") -> None:
    wanted = [pointer if argument.is_pointer else "i64" for argument in interface.arguments]
    if found != wanted:
        raise NormError(
            f"its {interface.name} takes the arguments ({', '.join(found)}), but gets ({', '.join(wanted)})"
        )


def _check_block(exactly: int | None, at_most: int | None, interface: Interface) -> None:
    block = interface.schedule.block
    if exactly not in (None, block) or block > (at_most or block):
        allowed = exactly if exactly not in (None, block) else f"at most {at_most}"
        raise NormError(f"its {interface.name} takes workgroups of {allowed} threads, but gets {block}")
