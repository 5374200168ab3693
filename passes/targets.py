"""The chips that we compile for. Adding one of a known family takes one line here."""

import functools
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

    @property
    def is_gpu(self) -> bool:
        return self.vendor != "cpu"


_CDNA = RegisterFile(512, 8, 8, 4, 64 << 10)
_CDNA4 = RegisterFile(512, 8, 8, 4, 160 << 10)
_RDNA = RegisterFile(1536, 24, 16, 4, 128 << 10)

_OCP = (E4M3, E5M2)

_GPUS = (
    Target("gfx942", "amd", 64, register_file=_CDNA, native_codes=(E4M3_FNUZ, E5M2_FNUZ)),
    Target("gfx950", "amd", 64, native_bf16=True, register_file=_CDNA4, native_codes=(*_OCP, E2M1)),
    Target("gfx90a", "amd", 64, register_file=_CDNA),
    Target("gfx1100", "amd", 32, register_file=_RDNA),
    Target("gfx1201", "amd", 32, register_file=_RDNA, native_codes=_OCP),
    *(
        Target(f"sm_{sm}", "nvidia", 32, native_bf16=True, native_codes=_OCP if sm >= 89 else ())
        for sm in (80, 86, 87, 89, 90, 100, 103, 120, 121)
    ),
)

DEFAULT = "gfx942"


@functools.cache
def all_targets() -> dict[str, Target]:
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    return {target.name: target for target in (*_GPUS, Target("cpu", "cpu", lanes))}


def find_target(name: str) -> Target:
    if not isinstance(name, str) or name not in all_targets():
        raise NormError(unknown("target", str(name), all_targets()))
    return all_targets()[name]
