"""The JSON that lets another runtime launch a binary."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from norm_mlir.lowering.abi import Argument, Interface

VERSION = 1


def manifest(target: str, interfaces: Sequence[Interface]) -> str:
    document = {"version": VERSION, "target": target, "kernels": list(map(_kernel, interfaces))}
    return json.dumps(document, indent=2) + "\n"


def _kernel(interface: Interface) -> dict[str, Any]:
    def tensor(pointer: Argument) -> dict[str, Any]:
        type_, alignment = interface.tensor(pointer), interface.alignment(pointer)
        return {
            "shape": type_.shape,
            "type": type_.element.name,
            "layout": type_.layout,
            "alignment": alignment,
        }

    def entry(argument: Argument) -> dict[str, Any]:
        is_workspace = argument.is_pointer and interface.is_workspace(argument)
        return dataclasses.asdict(argument) | {"kind": "workspace" if is_workspace else argument.kind}

    return {
        "name": interface.name,
        "block": interface.block,
        "rows_per_block": interface.rows_per_block,
        **({"shared_bytes": interface.shared_bytes} if interface.shared_bytes else {}),
        **({"attributes": interface.attributes} if interface.attributes else {}),
        "max_rows": interface.max_rows,
        "args": [entry(argument) for argument in interface.arguments],
        "summed_axes": interface.summed,
        "x": interface.x,
        "inputs": [tensor(Argument("input", i)) for i in range(len(interface.inputs))],
        "outputs": [tensor(Argument("output", i)) for i in range(len(interface.outputs))],
    }
