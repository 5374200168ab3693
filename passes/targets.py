"""The chips that we compile for. Adding one of a known family takes one line here."""

import functools
import re
from dataclasses import dataclass
from typing import Literal

from llvmlite import binding as llvm

from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.dialect.types import E2M1, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, Element


@dataclass(frozen=True)
class RegisterFile:
    """What bounds the waves that one SIMD of an AMD chip holds."""

    registers: int
    granule: int
    max_waves: int
    simds: int
    """SIMDs that share `lds_bytes`."""
    lds_bytes: int


@dataclass(frozen=True)
class Target:
    name: str
    vendor: Literal["amd", "nvidia", "cpu"]
    wave: int
    """Lanes in a wave; on the CPU, f32 lanes in a SIMD register."""
    native_bf16: bool = False
    """Whether an instruction rounds f32 to bf16, to nearest even and keeping subnormals."""
    register_file: RegisterFile | None = None
    native_codes: tuple[Element, ...] = ()
    """The minifloats that an instruction converts to."""
    native_maximum: bool = False
    """Whether an instruction takes the IEEE 754 maximum of two floats, which is NaN if either is."""

    @property
    def is_gpu(self) -> bool:
        return self.vendor != "cpu"


_CDNA = RegisterFile(512, 8, 8, 4, 64 << 10)
_CDNA4 = RegisterFile(512, 8, 8, 4, 160 << 10)
_RDNA = RegisterFile(1536, 24, 16, 4, 128 << 10)

_OCP = (E4M3, E5M2)

_GPUS = (
    Target("gfx942", "amd", 64, register_file=_CDNA, native_codes=(E4M3_FNUZ, E5M2_FNUZ)),
    Target(
        "gfx950",
        "amd",
        64,
        native_bf16=True,
        register_file=_CDNA4,
        native_codes=(*_OCP, E2M1),
        native_maximum=True,
    ),
    Target("gfx90a", "amd", 64, register_file=_CDNA),
    Target("gfx1100", "amd", 32, register_file=_RDNA),
    Target("gfx1201", "amd", 32, register_file=_RDNA, native_codes=_OCP, native_maximum=True),
    *(
        Target(
            f"sm_{sm}",
            "nvidia",
            32,
            native_bf16=True,
            native_codes=_OCP if sm >= 89 else (),
            native_maximum=True,
        )
        for sm in (80, 86, 87, 89, 90, 100, 103, 120, 121)
    ),
)

DEFAULT = "gfx942"

_PRODUCTS = {
    "gfx942": "MI300 MI300A MI300X MI308X MI325 MI325X CDNA3",
    "gfx950": "MI350 MI350X MI355 MI355X CDNA4",
    "gfx90a": "MI200 MI210 MI250 MI250X CDNA2",
    "gfx1100": "RX7900 RX7900XT RX7900XTX RX7900GRE W7800 W7900",
    "gfx1201": "RX9070 RX9070XT R9700",
    "sm_80": "A100 A30 A800",
    "sm_86": "A10 A10G A40 RTX3090",
    "sm_89": "L4 L40 L40S RTX4090",
    "sm_90": "H100 H200 H20 H800 GH200",
    "sm_100": "B200 GB200",
    "sm_103": "B300 GB300",
    "sm_120": "RTX5090",
    "sm_121": "GB10",
    "cpu": "host",
}
"""Other names for a target."""

_NOISE = re.compile(
    r"^amdgcn-amd-amdhsa--|:(sramecc|xnack)[+-]|[\s_-]"
    r"|\b(amd|instinct|radeon|ai|pro|nvidia|geforce|oam|vf|pcie|nvl|sxm\d?|\d+gb|hbm\de?)\b"
)
"""What drivers and people add to a chip's name. Our code runs with either setting of a feature."""


@functools.cache
def all_targets() -> dict[str, Target]:
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    return {target.name: target for target in (*_GPUS, Target("cpu", "cpu", lanes))}


def find_target(name: str) -> Target:
    """Also by a product's name, in any case, and as `rocminfo` or `nvidia-smi` prints it."""
    names = _names()
    if not isinstance(name, str) or (key := _NOISE.sub("", name.lower())) not in names:
        products = (product for listed in _PRODUCTS.values() for product in listed.split())
        raise NormError(unknown("target", str(name), all_targets(), also=products))
    return names[key]


@functools.cache
def _names() -> dict[str, Target]:
    names = {}
    for name, target in all_targets().items():
        # PTX for sm_90 runs on the chips that sm_90a names.
        for other in (name, *_PRODUCTS.get(name, "").split(), *[f"{name}a"] * (target.vendor == "nvidia")):
            names[_NOISE.sub("", other.lower())] = target
    return names
