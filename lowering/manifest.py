"""The JSON that lets another runtime launch a binary."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from norm_mlir.dialect.types import Tensor
from norm_mlir.lowering.interface import Interface

VERSION = 1


def manifest(target: str, interfaces: Sequence[Interface]) -> str:
    document = {"version": VERSION, "target": target, "kernels": list(map(_kernel, interfaces))}
    return json.dumps(document, indent=2) + "\n"


def _kernel(interface: Interface) -> dict[str, Any]:
    schedule = interface.schedule

    def tensor(type_: Tensor) -> dict[str, Any]:
        varies = type_.shape[-1:] not in ((), (1,))
        alignment = schedule.access_alignment(type_.element.size) if varies else type_.element.size
        return {"shape": type_.shape, "type": type_.element.name, "alignment": alignment}

    return {
        "name": interface.name,
        "block": [schedule.block, 1, 1],
        "rows_per_block": schedule.rows_per_block,
        "max_rows": interface.max_rows,
        "args": [dataclasses.asdict(argument) for argument in interface.arguments],
        "x": interface.x,
        "inputs": list(map(tensor, interface.inputs)),
        "outputs": list(map(tensor, interface.outputs)),
    }
