"""One numbering for every register of a wave, and sets of registers as bit masks."""

VCC, TTMP, M0, NULL, EXEC, SCC, VGPR = 106, 108, 124, 125, 126, 128, 129

NAMED = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "m0": (M0, 1),
    "null": (NULL, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "scc": (SCC, 1),
    "src_scc": (SCC, 1),
}
"""The first register and the number of them, for each name."""


def register_name(register: int) -> str:
    if register >= VGPR:
        return f"v{register - VGPR}"
    names = (name for name, place in NAMED.items() if place == (register, 1))
    return next(names, f"ttmp{register - TTMP}" if register >= TTMP else f"s{register}")


def halves(register: int, low: int = 0, width: int = 32) -> int:
    """Returns the mask, two bits a register, of the 16-bit halves that a bit field of `register` touches."""
    return ((2 << (low + width - 1) // 16) - (1 << low // 16)) << 2 * register


def first_register(mask: int) -> int:
    return ((mask & -mask).bit_length() - 1) // 2
