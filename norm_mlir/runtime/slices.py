"""How many slices a batch is cut into for a sum over rows. With the schedule, this fixes the sum's bits."""

from norm_mlir.passes.layouts import SUMMING_WAVES
from norm_mlir.passes.schedule_config import Schedule
from norm_mlir.passes.targets import find_target

_SIMDS = 4
"""In a compute unit."""
_MOST_ROWS = 256
"""In a slice, which keeps the rounding error of its f32 sum small."""
_FEWEST_ROWS = {"gpu": 4, "cpu": 64}
"""With fewer in a slice, its partial sums cost more than its parallelism gains."""


def count_slices(schedule: Schedule, compute_units: int, steps: int, sums: int) -> int:
    """For `sums` rows of sums, each over `steps` rows. A large batch fills the chip in whole rounds."""
    target = find_target(schedule.target)
    threads = (schedule.waves_per_eu or SUMMING_WAVES) * _SIMDS * target.wave if target.is_gpu else 1
    at_once = compute_units * max(threads // schedule.block, 1) * schedule.rows_per_block
    rounds = -(-steps * sums // (_MOST_ROWS * at_once))
    wanted = min(
        rounds * at_once // max(sums, 1), -(-steps // _FEWEST_ROWS["gpu" if target.is_gpu else "cpu"])
    )
    return max(wanted, 1)
