"""Runs AMDGCN code objects with no GPU, and reports the faults that hardware would hide.

`docs/simulator.md` says what is checked and what is not modelled.
"""

from norm_mlir._simulator.faults import FaultKind, SimulatorFault
from norm_mlir._simulator.loader import CodeObject, load
from norm_mlir._simulator.memory import Region
from norm_mlir._simulator.scheduler import Counts

__all__ = ["CodeObject", "Counts", "FaultKind", "Region", "SimulatorFault", "load"]
