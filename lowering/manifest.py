"""The JSON that lets another runtime launch a binary."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, cast

from norm_mlir.lowering.abi import Argument, Cache, Convention, Interface, JointInterface
from norm_mlir.lowering.tiles.interface import TileInterface
from norm_mlir.passes.linear_program import LinearProgram

VERSION = 1


def manifest(target: str, interfaces: Sequence[Convention]) -> str:
    document = {"version": VERSION, "target": target, "kernels": list(map(_kernel, interfaces))}
    return json.dumps(document, indent=2) + "\n"


def _joint(interface: JointInterface) -> dict[str, Any]:
    """Describes a joint kernel. Each part is described as a kernel, but for its arguments' places."""
    parts = list(map(_kernel, interface.parts))
    shared: dict[str, Any] = {
        key: parts[0][key] for key in ("block", "shared_bytes", "attributes") if key in parts[0]
    }
    ranks = [argument.rank for part in interface.parts for argument in part.arguments]
    entries = [entry | {"part": number} for number, part in enumerate(parts) for entry in part["args"]]
    return {
        "name": interface.name,
        **shared,
        "max_rows": interface.max_rows,
        "args": [entry for _, entry in sorted(zip(ranks, entries), key=lambda pair: pair[0])],
        "parts": [
            {k: v for k, v in part.items() if k not in (*shared, "name", "args", "max_rows")}
            for part in parts
        ],
    }


def _kernel(interface: Convention) -> dict[str, Any]:
    if isinstance(interface, JointInterface):
        return _joint(interface)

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
        **(
            _of_tiles(interface)
            if isinstance(interface, TileInterface)
            else _of_rows(cast(Interface, interface))
        ),
        "inputs": [tensor(Argument("input", i)) for i in range(len(interface.inputs))],
        "outputs": [tensor(Argument("output", i)) for i in range(len(interface.outputs))],
    }


def _of_rows(interface: Interface) -> dict[str, Any]:
    caches = {"caches": list(map(_cache, interface.caches))} if interface.caches else {}
    return {"summed_axes": interface.summed, **caches, "x": interface.x}


def _of_tiles(interface: TileInterface) -> dict[str, Any]:
    program, schedule = interface.program, dataclasses.asdict(interface.schedule)
    results = {role: position for position, role in enumerate(program.results)}
    found: dict[str, Any] = {
        "kind": program.kind,
        "operands": program.operands,
        "results": results,
        "schedule": schedule,
    }
    if isinstance(program, LinearProgram):
        found |= {
            "prologue": program.prologue._asdict(),
            "epilogues": [s._asdict() for s in program.epilogues],
        }
    return found


def _cache(cache: Cache) -> dict[str, Any]:
    return {"output": cache.output, "input": cache.input, "slot_axes": list(cache.placement.slot_axes)}
