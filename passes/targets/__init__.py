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
    llvm_features: str = ""
    streaming_bits: int = 0
    """The cache policy that makes an AMD buffer access non-temporal."""
    streams_by_default: bool = False
    """Whether rows that are read once are loaded past the cache, unless a tuning file says otherwise."""
    preloads_arguments: bool = False
    """Whether a wave can start with the kernel's first arguments in its scalar registers."""

    @property
    def is_gpu(self) -> bool:
        return self.vendor != "cpu"


_OCP, _FNUZ = (E4M3, E5M2), (E4M3_FNUZ, E5M2_FNUZ)

_CDNA_FILE = RegisterFile(512, 8, 8, 4, 64 << 10)
_LARGE_RDNA_FILE = RegisterFile(1536, 24, 16, 4, 128 << 10)
_SMALL_RDNA_FILE = RegisterFile(1024, 16, 16, 4, 128 << 10)

_cdna = functools.partial(Target, vendor="amd", wave=64, streaming_bits=3, streams_by_default=True)
_rdna = functools.partial(Target, vendor="amd", wave=32)
_rdna3 = functools.partial(_rdna, streaming_bits=6)
_rdna4 = functools.partial(_rdna, streaming_bits=1, native_codes=_OCP, native_maximum=True)
_ampere = functools.partial(Target, vendor="nvidia", wave=32, native_bf16=True, native_maximum=True)

_GPUS = (
    _cdna("gfx942", register_file=_CDNA_FILE, preloads_arguments=True, native_codes=_FNUZ),
    _cdna(
        "gfx950",
        register_file=RegisterFile(512, 8, 8, 4, 160 << 10),
        preloads_arguments=True,
        native_codes=(*_OCP, E2M1),
        native_bf16=True,
        native_maximum=True,
        llvm_features="-bitop3-insts",  # LLVM 22 computes some truth tables wrongly.
    ),
    _cdna("gfx90a", register_file=_CDNA_FILE, preloads_arguments=True),
    _cdna("gfx908", register_file=RegisterFile(256, 4, 10, 4, 64 << 10)),
    _rdna("gfx1030", register_file=_SMALL_RDNA_FILE, streaming_bits=2),
    _rdna3("gfx1100", register_file=_LARGE_RDNA_FILE),
    _rdna3("gfx1101", register_file=_LARGE_RDNA_FILE),
    _rdna3("gfx1102", register_file=_SMALL_RDNA_FILE),
    _rdna3("gfx1103", register_file=_SMALL_RDNA_FILE),
    _rdna3("gfx1150", register_file=_SMALL_RDNA_FILE),
    _rdna3("gfx1151", register_file=_LARGE_RDNA_FILE),
    _rdna4("gfx1200", register_file=_LARGE_RDNA_FILE),
    _rdna4("gfx1201", register_file=_LARGE_RDNA_FILE),
    Target("sm_75", "nvidia", 32),
    *(_ampere(f"sm_{sm}") for sm in (80, 86, 87)),
    # PTX 8.1 gave sm_89 its fp8 converts. For the later chips, LLVM's own choice of version has them.
    _ampere("sm_89", native_codes=_OCP, llvm_features="+ptx81"),
    *(_ampere(f"sm_{sm}", native_codes=_OCP) for sm in (90, 100, 103, 120, 121)),
)

DEFAULT = "gfx942"

_PRODUCTS = {
    "gfx942": "MI300 MI300A MI300X MI308X MI325 MI325X CDNA3",
    "gfx950": "MI350 MI350X MI355 MI355X CDNA4",
    "gfx90a": "MI200 MI210 MI250 MI250X CDNA2",
    "gfx908": "MI100 CDNA1",
    "gfx1030": "RX6800 RX6800XT RX6900XT RX6950XT W6800 V620",
    "gfx1100": "RX7900 RX7900XT RX7900XTX RX7900GRE W7800 W7900",
    "gfx1101": "RX7700 RX7700XT RX7800XT W7700 V710",
    "gfx1102": "RX7600 RX7600XT RX7700S W7500 W7600",
    "gfx1103": "740M 760M 780M Phoenix HawkPoint",
    "gfx1150": "880M 890M StrixPoint",
    "gfx1151": "8040S 8050S 8060S StrixHalo",
    "gfx1200": "RX9060 RX9060XT",
    "gfx1201": "RX9070 RX9070XT RX9070GRE R9700",
    "sm_75": "T4 T4G RTX2060 RTX2070 RTX2080 RTX2080Ti",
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

_OTHER_CHIPS = re.compile(
    r"gfx([678]\d\d|90[02469c]|94[01]|1[0-3]\d\d)|sm([3-9]\d|1[0-2]\d)[af]?"
    r"|mi(25|50|60|4\d\dx?)|vii|(rx)?vega\d*|rx(5\d00|6[4-7][05]0)(xt)?|[68][0-9]0m|[vp]100s?|p40?|k80|gtx\d+(ti)?"
)
"""Real chips and products, for those among them that are no target. Their names are not typing mistakes."""

_NOISE = re.compile(
    r"^amdgcn-amd-amdhsa--|:(sramecc|xnack)[+-]|[\s_-]"
    r"|\b(amd|instinct|radeon|ai|pro|nvidia|geforce|tesla|graphics|oam|vf|pcie|nvl|sxm\d?|\d+gb|hbm\de?)\b"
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
    key = _NOISE.sub("", name.lower()) if isinstance(name, str) else ""
    if key in names:
        return names[key]
    if _OTHER_CHIPS.fullmatch(key):
        raise NormError(f"{name} is unsupported; the targets are {', '.join(all_targets())}")
    products = (product for listed in _PRODUCTS.values() for product in listed.split())
    raise NormError(unknown("target", str(name), all_targets(), also=products))


@functools.cache
def _names() -> dict[str, Target]:
    names = {}
    for name, target in all_targets().items():
        # PTX for sm_90 runs on the chips that sm_90a names.
        for other in (name, *_PRODUCTS.get(name, "").split(), *[f"{name}a"] * (target.vendor == "nvidia")):
            names[_NOISE.sub("", other.lower())] = target
    return names
