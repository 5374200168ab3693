"""What the runtime and the command processor do before a wave's first instruction."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from norm_mlir._simulator.descriptor import Descriptor
from norm_mlir._simulator.gang import Gang
from norm_mlir._simulator.lds import Lds
from norm_mlir._simulator.memory import Memory, Region
from norm_mlir._simulator.registers import EXEC, TTMP, VGPR
from norm_mlir._simulator.values import UNWRITTEN, Array, lanes_to_mask, uniform
from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.abi import Size

_MOST_THREADS, _MOST_ARGUMENT_BYTES = 1024, 1 << 16


class Dispatch:
    """One launch of a kernel, whose `metadata` is its entry in the code object's note."""

    def __init__(
        self,
        descriptor: Descriptor,
        metadata: dict[str, Any],
        grid: Size,
        block: Size,
        kernarg: bytes,
        regions: Sequence[Region],
        dynamic_lds: int = 0,
    ) -> None:
        self.name: str = metadata[".name"]
        self.descriptor, self.grid, self.block = descriptor, grid, block
        self._check_sizes(metadata)
        self._lds_size = descriptor.lds_size + dynamic_lds
        room = descriptor.chip.lds_bytes - descriptor.lds_size
        if not 0 <= dynamic_lds <= room:
            raise NormError(f"kernel {self.name} has room for {room} bytes of dynamic LDS, not {dynamic_lds}")
        self.workgroups = math.prod(grid)
        self.waves_per_workgroup = -(-math.prod(block) // descriptor.lanes)
        # The start of an HSA dispatch packet: its header, its dimensions, and both sizes in threads.
        packet = struct.pack("<HH3H2x3I", 0, 3, *block, *(count * size for count, size in zip(grid, block)))
        self._segments = {
            "kernarg_segment_ptr": _aligned(self._arguments(metadata, kernarg)),
            "dispatch_ptr": _aligned(packet),
        }
        segments = [
            Region.of(name.removesuffix("_ptr"), data, False) for name, data in self._segments.items()
        ]
        self.memory = Memory(regions, segments)

    def _check_sizes(self, metadata: dict[str, Any]) -> None:
        grid, block, most = self.grid, self.block, min(metadata[".max_flat_workgroup_size"], _MOST_THREADS)
        required = tuple(metadata.get(".reqd_workgroup_size", block))
        if len(grid) != 3 or len(block) != 3 or min(*grid, *block) < 1:
            problem = "each must be three positive sizes"
        elif math.prod(block) > most:
            problem = f"it allows at most {most} threads in a workgroup"
        elif tuple(block) != required:
            problem = f"it requires the block {required}"
        elif any(count * size >= 2**32 for count, size in zip(grid, block)):
            problem = "an axis must have fewer than 2^32 threads"
        else:
            return
        raise NormError(f"cannot launch kernel {self.name} with grid {grid} and block {block}: {problem}")

    def _arguments(self, metadata: dict[str, Any], kernarg: bytes) -> bytes:
        """Returns the whole argument segment: the caller's bytes, then the hidden arguments."""
        arguments, size = metadata.get(".args", []), metadata[".kernarg_segment_size"]
        if not 0 <= size <= _MOST_ARGUMENT_BYTES:
            limit = f"the limit is {_MOST_ARGUMENT_BYTES}"
            raise NormError(f"kernel {self.name} declares {size} bytes of arguments, but {limit}")
        if outside := [
            each for each in arguments if not 0 <= each[".offset"] < each[".offset"] + each[".size"] <= size
        ]:
            raise NormError(
                f"kernel {self.name} has {size} bytes of arguments, which do not hold {outside[0]}"
            )
        hidden = [each for each in arguments if each[".value_kind"].startswith("hidden_")]
        needed = max((each[".offset"] + each[".size"] for each in arguments if each not in hidden), default=0)
        if not needed <= len(kernarg) <= -(-size // 16) * 16:
            raise NormError(f"kernel {self.name} takes {needed} bytes of arguments, but got {len(kernarg)}")
        values = {"hidden_grid_dims": 3}
        for axis, count, threads in zip("xyz", self.grid, self.block):
            values |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": threads}
        segment = bytearray(kernarg[:size].ljust(size, b"\0"))
        for each in hidden:
            value = values.get(each[".value_kind"], 0).to_bytes(8, "little")[: each[".size"]]
            segment[each[".offset"] : each[".offset"] + len(value)] = value
        return bytes(segment)

    def workgroup_id(self, index: Any) -> tuple[Any, ...]:
        """Returns (x, y, z) of the workgroup at `index`, which is a number or an array."""
        x, y, _ = self.grid
        return index % x, index // x % y, index // (x * y)

    def preloaded_arguments(self) -> dict[int, int]:
        """Returns the dword of the arguments that each preloaded SGPR starts with."""
        segment, wanted = self._segments["kernarg_segment_ptr"], self.descriptor.preloaded
        dwords = segment[: len(segment) // 4 * 4].view(np.uint32).tolist()
        if max(wanted.values(), default=-1) >= len(dwords):
            raise NormError(f"kernel {self.name} preloads more than its {len(segment)} bytes of arguments")
        return {register: dwords[index] for register, index in wanted.items()}

    def start(self, workgroups: range, preloaded: bool = True) -> Gang:
        """Sets up every wave of `workgroups` as the descriptor says. All other registers are undefined."""
        descriptor, lanes = self.descriptor, self.descriptor.lanes
        waves = np.arange(len(workgroups) * self.waves_per_workgroup)
        workgroup, wave = np.divmod(waves[:, None], self.waves_per_workgroup)
        ids = self.workgroup_id(workgroup + workgroups.start)
        thread, (width, height, _) = wave * lanes + np.arange(lanes), self.block
        coordinates = (thread % width, thread // width % height, thread // (width * height))
        mask = lanes_to_mask(thread < math.prod(self.block)).astype(np.uint64)
        initial: dict[int, Any] = {EXEC: mask, EXEC + 1: mask >> 32}
        enabled = coordinates[: descriptor.workitem_axes]
        if descriptor.chip.packs_workitem_ids:
            initial[VGPR] = sum(coordinate << 10 * axis for axis, coordinate in enumerate(enabled))
        else:
            initial |= dict(enumerate(enabled, VGPR))
        if preloaded:
            initial |= {register: uniform(dword) for register, dword in self.preloaded_arguments().items()}
        for name, data in self._segments.items():
            if (first := descriptor.user_sgprs.get(name)) is not None:
                initial |= {first: uniform(data.ctypes.data), first + 1: uniform(data.ctypes.data >> 32)}
        if descriptor.chip.generation < 12:
            initial |= {register: ids[axis] for axis, register in descriptor.workgroup_id_sgprs.items()}
        else:
            initial |= {TTMP + 9: ids[0], TTMP + 8: wave << 25}
            if descriptor.workgroup_id_sgprs.keys() & {1, 2}:
                initial[TTMP + 7] = ids[2] << 16 | ids[1]
        registers = [UNWRITTEN] * (VGPR + descriptor.vgprs)
        for register, bits in initial.items():
            registers[register] = bits.astype(np.uint32), None
        lds = Lds(self._lds_size, len(workgroups), self.waves_per_workgroup)
        gang = Gang(self.memory, lds, lanes, waves, registers, descriptor.denormals)
        gang.refresh_active()
        return gang


def _aligned(data: bytes) -> Array:
    """Returns a copy of `data` at a multiple of 64 bytes."""
    room = np.zeros(len(data) + 64, np.uint8)
    copy = room[-room.ctypes.data % 64 :][: len(data)]
    copy[:] = np.frombuffer(data, np.uint8)
    return copy
