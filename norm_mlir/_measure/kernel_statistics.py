"""Reports an AMD kernel's registers, LDS and occupancy, and the simulator's counts for one row."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from norm_mlir._measure.attention_inputs import attention_inputs
from norm_mlir._measure.checking import fixed_sizes
from norm_mlir._measure.linear_cases import linear_shapes
from norm_mlir.dialect.attention_sizes import STATISTICS
from norm_mlir.dialect.errors import NormError
from norm_mlir.dialect.ops import Role
from norm_mlir.dialect.reference.interval import Array
from norm_mlir.dialect.sizes import ceil_div, round_up
from norm_mlir.dialect.types import PARTIAL_SUMS, Tensor
from norm_mlir.lowering.abi import Convention, Interface, row_parts
from norm_mlir.lowering.backends.amd import code_object
from norm_mlir.lowering.pipeline.stages import Build
from norm_mlir.lowering.tiles.interface import TileInterface
from norm_mlir.passes.linear_program import LinearProgram
from norm_mlir.passes.targets import Target
from norm_mlir.passes.targets.records import SIMDS
from norm_mlir.passes.tile_program import TileProgram
from norm_mlir.runtime.arrays import HOST, NUMPY
from norm_mlir.runtime.devices.simulated import SimulatedExecutable, SimulatedLaunch
from norm_mlir.runtime.planning import join_launches, plan_items, plan_launches

_ANY_LENGTH = 8192
"""The row length at which a kernel that takes it as an argument is counted."""
_ANY_KEYS = 1024


@dataclass(frozen=True)
class Statistics:
    kernel: str
    columns: int
    threads: int
    vgprs: int
    sgprs: int
    lds_bytes: int
    scratch_bytes: int
    occupancy: str
    """The resident waves on a SIMD and the most that it can hold, as in "6/8"."""
    instructions: float
    """Counted for one row and summed over its waves, waits included. So are the figures below.

    For a tile kernel they are those of one workgroup.
    """
    bytes_read: float
    bytes_written: float
    barriers: float


def statistics(build: Build, target: Target) -> list[Statistics]:
    if target.register_file is None:
        raise NormError(f"statistics come from the AMD simulator, which cannot run {target.name}")
    kernels = code_object.read(build.products["binary"])
    found = []
    for kernel, interface in ((each, part) for each in build.interfaces for part in each.parts):
        metadata, schedule = kernels[kernel.name].metadata, interface.schedule
        vgprs, lds = metadata[".vgpr_count"], metadata[".group_segment_fixed_size"] + kernel.shared_bytes
        file, waves = target.register_file, ceil_div(schedule.block, target.wave)
        by_registers = file.registers // round_up(max(vgprs, 1), file.granule)
        workgroups = min(min(by_registers, target.max_waves) * SIMDS // waves, file.lds_bytes // max(lds, 1))
        occupancy = f"{workgroups * waves / SIMDS:g}/{target.max_waves}"
        scratch = metadata[".private_segment_fixed_size"]  # The simulator has no scratch memory.
        if isinstance(interface, TileInterface):
            columns, count = schedule.row_length, partial(_count_tile, build, interface)
        else:
            columns = _columns(rows := cast(Interface, interface))
            count = partial(_count, build, kernel, rows, columns)
        counts = (math.nan,) * 4 if scratch else count()
        resources = vgprs, metadata[".sgpr_count"], lds, scratch, occupancy
        found.append(Statistics(interface.name, columns, schedule.block, *resources, *counts))
    return found


def _columns(interface: Interface) -> int:
    if interface.schedule.row_length or interface.schedule.max_length:
        return interface.row_lengths[-1]
    return _fixed_sizes(interface).get(-1) or round_up(_ANY_LENGTH, interface.length_multiple)


def _attention_arrays(program: TileProgram, size: int) -> dict[str, Array]:
    """Attention is not split, and a merge has two splits."""
    if program.kind == "attention":
        arrays = attention_inputs(program.types, {"keys": _ANY_KEYS, "size": size}, seed=0)
        *leading, _ = arrays["q"].shape
    else:
        arrays, leading = {}, [each or 1 for each in program.types["out"].shape[:-1]]
    shapes = {"workspace": (*leading, size + STATISTICS, 1 if arrays else 2), "out": (*leading, size)}
    for role in program.types.keys() - arrays.keys():
        type_ = program.types[role]
        arrays[role] = NUMPY.empty(
            shapes.get(role, (*leading, 1)[: len(type_.shape)]), type_.element, HOST, type_.layout
        )
    return arrays


def _linear_arrays(program: LinearProgram, size: int) -> dict[str, Array]:
    """A dynamic batch has one row. Untouched zeros take no memory."""
    inputs = linear_shapes(program, 1, size)
    shapes = program.by_role(inputs) | dict(zip(program.results, program.result_shapes(inputs)))
    return {role: np.zeros(shape, program.types[role].element.dtype) for role, shape in shapes.items()}


def _count_tile(build: Build, interface: TileInterface) -> tuple[float, float, float, float]:
    """Runs the first workgroup that has work."""
    program, size = interface.program, interface.schedule.row_length
    arrays = (
        _linear_arrays(program, size)
        if isinstance(program, LinearProgram)
        else _attention_arrays(program, size)
    )
    views = {role: NUMPY.view(array, "") for role, array in arrays.items()}
    read = {position: views[role] for role, position in program.operands.items()}
    inputs = [read.get(position, views[program.results[-1]]) for position in range(len(program.inputs))]
    outputs = [views[role] for role in program.results]
    pointers, executable = (
        interface.pointers(inputs, outputs),
        SimulatedExecutable(replace(build, interfaces=(interface,))),
    )
    for planned in plan_items(interface, inputs, outputs, lambda _: 1):
        counts = SimulatedLaunch(executable, planned, pointers).simulate([view.address for view in pointers])
        if counts.bytes_written:
            break
    return counts.instructions, counts.bytes_read, counts.bytes_written, counts.barriers


def _fixed_sizes(interface: Interface) -> dict[int, int]:
    """Returns the sizes that x may leave dynamic, but that a weight or its gradient fixes."""
    shapes = [interface.inputs[i].shape for i in interface.used if i not in interface.tables]
    shapes += [output.shape[:-1] for output in interface.outputs if output.layout == PARTIAL_SUMS]
    return fixed_sizes(shapes)


def _zeros(interface: Interface, columns: int) -> list[Array]:
    """Returns the inputs and then the outputs of at least one workgroup. Untouched zeros take no memory."""
    per_block, fixed = interface.schedule.rows_per_block, _fixed_sizes(interface)
    has_rows = math.prod(n or 1 for n in interface.inputs[interface.x].shape[:-1]) >= per_block
    dynamic = 1 if has_rows and interface.summed is None else per_block

    def zeros(type_: Tensor) -> Array:
        if type_.layout == PARTIAL_SUMS and interface.summed is not None:
            one_slice = zeros(Tensor(type_.shape[:-1], type_.element))
            return np.moveaxis(np.zeros((per_block, *one_slice.shape), one_slice.dtype), 0, -1)
        *leading, last = type_.shape or (1,)
        axes = enumerate(leading, -len(leading) - 1)
        shape = (*(fixed.get(a, dynamic) if n is None else max(n, 1) for a, n in axes), last or columns)
        return np.zeros(type_.stored_shape(shape[: len(type_.shape)]), type_.stored_element.dtype)

    def cache(type_: Tensor) -> Array:
        rows = max([per_block, *(size for axis, size in fixed.items() if axis != -1)])
        return np.zeros([n or rows for n in type_.shape], type_.element.dtype)

    caches = [each.output for each in interface.caches]
    outputs = [(cache if i in caches else zeros)(type_) for i, type_ in enumerate(interface.outputs)]
    arrays = [*map(zeros, interface.inputs), *outputs]
    for each in interface.caches:
        if interface.roles[each.input] is Role.DESTINATION:
            arrays[each.input] = outputs[each.output]
    return arrays


def _count(
    build: Build, kernel: Convention, counted: Interface, columns: int
) -> tuple[float, float, float, float]:
    """Runs one workgroup of one part on zeros. No kernel branches on its data, but for a cache's slots."""
    parts = row_parts(kernel)
    arrays = [_zeros(part, part.schedule.row_length or columns) for part in parts]
    launches, read, written = [], [], []
    for part, own in zip(parts, arrays):
        views = [NUMPY.view(array, "") for array in own]
        inputs, outputs = views[: len(part.inputs)], views[len(part.inputs) :]
        whole = plan_launches(part, inputs, outputs, part.max_rows)[0]
        launches.append([whole._replace(rows=min(part.rows_per_block, whole.rows) * (part is counted))])
        read += part.pointers(inputs, [])
        written += outputs
    pointers = read + written
    (planned,) = join_launches(parts, launches)
    launch = SimulatedLaunch(SimulatedExecutable(replace(build, interfaces=(kernel,))), planned, pointers)
    scalars = [0 for argument in kernel.arguments if argument.kind == "scalar"]
    counts, rows = launch.simulate([*(view.address for view in pointers), *scalars]), planned.rows
    return counts.instructions / rows, counts.bytes_read / rows, counts.bytes_written / rows, counts.barriers
