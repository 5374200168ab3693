"""Finds this machine's GPU, and picks what runs a target's code."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.backends import backend_of
from norm_mlir.lowering.pipeline.stages import Build
from norm_mlir.passes.targets import Target, all_targets
from norm_mlir.runtime.devices.cpu import CPUExecutable
from norm_mlir.runtime.devices.cuda import CUDA
from norm_mlir.runtime.devices.driver import Driver
from norm_mlir.runtime.devices.gpu import GPUExecutable
from norm_mlir.runtime.devices.hip import HIP
from norm_mlir.runtime.executable import Executable

_DRIVERS: dict[str, Callable[[], Driver]] = {driver.vendor: driver for driver in (HIP, CUDA)}
"""In order of preference."""

_CPU_UNITS = 64


@functools.cache
def _open(vendor: str) -> Driver | str:
    """Returns the vendor's driver, or why there is none."""
    try:
        return _DRIVERS[vendor]()
    except (OSError, AttributeError, NormError) as error:
        return str(error)


def default_target() -> str:
    """Returns the target of this machine's GPU if there is one, or else `cpu`."""
    for vendor in _DRIVERS:
        found = _open(vendor)
        if isinstance(found, Driver) and (chip := found.chip(found.current_device())) in all_targets():
            return chip
    return "cpu"


def target_of(vendor: str, device: int) -> str:
    """Returns the target for one of this machine's GPUs."""
    if isinstance(found := _open(vendor), str):
        raise NormError(f"cannot open the driver of {vendor.upper()} GPU {device}: {found}")
    if (chip := found.chip(device)) not in all_targets():
        raise NormError(
            f"{vendor.upper()} GPU {device} is a {chip}, an unsupported chip for which there is no target"
        )
    return chip


@dataclass(frozen=True)
class Machine:
    """Where a program runs: on a target's own hardware, or in the simulator."""

    target: Target
    simulate: bool

    def __post_init__(self) -> None:
        if self.simulate and not backend_of(self.target).can_simulate:
            raise NormError(f"the simulator runs only AMD targets, not {self.target.name}")

    @property
    def memory(self) -> str:
        """The vendor whose memory the kernels read."""
        return "cpu" if self.simulate else self.target.vendor

    @property
    def driver(self) -> Driver:
        vendor = self.target.vendor
        if isinstance(found := _open(vendor), str):
            missing = f"cannot run {self.target.name} code: this machine has no {vendor.upper()} GPU"
            simulated = backend_of(self.target).can_simulate
            advice = "simulate=True, or --simulate, runs AMD code without one"
            raise NormError(f"{missing} ({found}); {advice if simulated else 'the target cpu needs none'}")
        return found

    @property
    def compute_units(self) -> int:
        """The GPU's compute units. Elsewhere it is fixed, so that no result depends on the host's threads."""
        if self.memory == "cpu":
            return 1 if self.simulate else _CPU_UNITS
        return max(self.driver.compute_units(self.driver.current_device()), 1)

    @property
    def tile_units(self) -> int:
        """The compute units that a tile kernel must fill. The simulator splits as a typical chip would."""
        return self.target.heuristics.tiles.compute_units if self.memory == "cpu" else self.compute_units

    def load(self, build: Build) -> Executable:
        if self.simulate:
            from norm_mlir.runtime.devices.simulated import SimulatedExecutable

            return SimulatedExecutable(build)
        return GPUExecutable(build, self.driver) if self.target.is_gpu else CPUExecutable(build)

    def __str__(self) -> str:
        return f"{self.target.name} in the simulator" if self.simulate else self.target.name
