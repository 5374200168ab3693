"""Describes the simulated chips, and parses the kernel descriptor that says how a wave starts."""

import struct
from dataclasses import dataclass

from norm_mlir.dialect.errors import NormError, unknown


@dataclass(frozen=True)
class Chip:
    generation: int
    cdna: int = 0
    """The chip's CDNA version, or 0 for RDNA."""
    fnuz: bool = False
    """Whether its fp8 and bf8 are the formats with no negative zero."""
    lds_bytes: int = 64 << 10
    """The most LDS that one workgroup can have."""

    @property
    def packs_workitem_ids(self) -> bool:
        """Whether v0 holds all three of a lane's IDs, in ten bits each."""
        return self.cdna >= 2 or self.generation >= 11


CHIPS = {
    "gfx908": Chip(9, cdna=1),
    "gfx90a": Chip(9, cdna=2),
    "gfx942": Chip(9, cdna=3, fnuz=True),
    "gfx950": Chip(9, cdna=4, lds_bytes=160 << 10),
    "gfx1030": Chip(10),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"), Chip(11)),
    **dict.fromkeys(("gfx1200", "gfx1201"), Chip(12)),
}

_FIELDS = struct.Struct("<I40xIIIHH4x")

# In the order of their enable bits, which is also their order in the SGPRs.
_USER_SGPRS = {
    "private_segment_buffer": 4,
    "dispatch_ptr": 2,
    "queue_ptr": 2,
    "kernarg_segment_ptr": 2,
    "dispatch_id": 2,
    "flat_scratch_init": 2,
    "private_segment_size": 1,
}


def bit_field(word: int, low: int, width: int = 1) -> int:
    return word >> low & ((1 << width) - 1)


class Descriptor:
    def __init__(self, kernel: str, chip_name: str, data: bytes) -> None:
        if chip_name not in CHIPS:
            raise NormError(f"cannot simulate kernel {kernel}: {unknown('chip', chip_name, CHIPS)}")
        self.chip_name = chip_name
        self.chip = chip = CHIPS[chip_name]
        if len(data) != _FIELDS.size:
            raise NormError(f"the descriptor of kernel {kernel} has {len(data)} bytes, not {_FIELDS.size}")
        self.lds_size, rsrc3, rsrc1, rsrc2, properties, preload = _FIELDS.unpack(data)
        if self.lds_size > chip.lds_bytes:
            raise NormError(
                f"kernel {kernel} asks for {self.lds_size} bytes of LDS, but {chip_name} has {chip.lds_bytes}"
            )
        if bit_field(rsrc1, 12, 4) or bit_field(rsrc1, 26):
            raise NormError(
                f"cannot simulate kernel {kernel}: its descriptor sets float_round_mode or fp16_overflow, "
                "and only rounding to nearest even, with overflow to infinity, is modelled"
            )
        self.lanes = 32 if bit_field(properties, 10) else 64
        # gfx908 keeps its accumulation registers in a second file, with as many allocated as in the first.
        vgprs = (bit_field(rsrc1, 0, 6) + 1) * (8 if chip.cdna >= 2 or self.lanes == 32 else 4)
        self.vgprs = 2 * vgprs if chip.cdna == 1 else vgprs
        """The number of vector registers allocated, accumulation registers included."""
        self.first_agpr = vgprs if chip.cdna == 1 else (bit_field(rsrc3, 0, 6) + 1) * 4
        self.user_sgprs: dict[str, int] = {}
        """The first SGPR of each enabled user value."""
        position = 0
        for bit, (name, size) in enumerate(_USER_SGPRS.items()):
            if bit_field(properties, bit):
                self.user_sgprs[name] = position
                position += size
        self.preloaded = {position + n: bit_field(preload, 7, 9) + n for n in range(bit_field(preload, 0, 7))}
        """For each SGPR that starts with a dword of the arguments, which dword that is."""
        axes = [axis for axis in range(3) if bit_field(rsrc2, 7 + axis)]
        self.workgroup_id_sgprs = {axis: bit_field(rsrc2, 1, 5) + index for index, axis in enumerate(axes)}
        """The SGPR of each enabled axis."""
        self.workitem_axes = bit_field(rsrc2, 11, 2) + 1
        self.denormals = bit_field(rsrc1, 16, 4)
        """MODE.FP_DENORM: keep f32 inputs, f32 outputs, f16 inputs, f16 outputs, from bit 0 up."""
        # gfx12 gave these two bits other meanings.
        self.ieee = chip.generation < 12 and bool(bit_field(rsrc1, 23))
        self.clamp_nan_to_zero = chip.generation >= 12 or bool(bit_field(rsrc1, 21))
