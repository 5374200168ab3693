"""What a kernel that sums over rows takes of a GPU, and how many slices that cuts its batch into."""

from norm_mlir.dialect.rewriting import name_of
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.passes.row_program import RowProgram
from norm_mlir.passes.schedule.record import MAX_BLOCK, SIMDS, Schedule
from norm_mlir.passes.targets import Target, find_target

FEW_SLICES = 1024
"""The kernel that adds up a workspace has one layout for this many slices or fewer, and one for more."""
_AMD_WAVES, _AMD_ROOMY_WAVES = 4, 2
"""On a SIMD, which leaves each thread 128 registers, or 256."""
_PLAIN_OPS = {
    *(f"arith.{name}" for name in ("addf", "subf", "mulf", "negf", "extf", "truncf")),
    *("math.fma", "norm.broadcast", "norm.sum_rows"),
}
_NVIDIA_REGISTERS, _OTHER_REGISTERS = 1 << 16, 40
"""Those of a multiprocessor; and what a thread needs besides the row's values."""
_MOST_ROWS = 256
"""In a slice, which keeps the rounding error of its f32 sum small."""
_FEWEST_GPU_ROWS, _FEWEST_CPU_ROWS = 4, 64
"""With fewer in a slice, its partial sums cost more than its parallelism gains."""


def registers(program: RowProgram, width: int, lookahead: bool) -> int:
    """For one vector: the running sums, what is kept across a reduction, and what `lookahead` loads early."""
    count = (program.kept + len(program.sums)) * width
    for position in program.used if lookahead else ():
        if program.varies(program.inputs[position]):
            size = program.input_types[position].element.size if program.follows_sums(position) else 4
            count += ceil_div(size * width, 4)
    return count


def _amd_waves(program: RowProgram) -> int:
    """`registers` is fitted to one whole backward op and an add. Other kernels spill with 128 registers."""
    varying = [program.inputs[i] for i in program.used if program.varies(program.inputs[i])]
    names = {name_of(op) for op in program.ops if program.varies(op.result)}
    is_plain = names <= _PLAIN_OPS and len(varying) <= 4 and len(program.sums) <= 2 and program.passes <= 2
    return _AMD_WAVES if is_plain and len(program.reductions) in (1, 2) else _AMD_ROOMY_WAVES


def limits(program: RowProgram, width: int, vectors: int, target: Target) -> list[tuple[int, int, bool]]:
    """The most chunks and threads that a resident row may have, and whether it looks ahead. Best first."""
    ahead, alone = (registers(program, width, lookahead) for lookahead in (True, False))

    def chunks(elements: int, budget: int, each: int) -> int:
        return min(max(elements // width, 1), budget // each)

    if target.vendor == "amd":
        threads = MAX_BLOCK * _amd_waves(program) // _AMD_WAVES
        return [(chunks(16, 80, ahead), threads, True), (chunks(24, 80, alone), threads, False)]
    # Where 16 elements crowd a thread's 128 registers, half the threads with twice the registers ran faster.
    is_crowded = ahead > 5 * width and width >= 4 and vectors >= 96
    roomy = [(chunks(32, 208, ahead), 256, True)] if is_crowded else []
    budget = 104 if width >= 4 else 80
    usual = [(chunks(16, budget, ahead), 512, True), (chunks(32, budget, alone), 512, False)]
    # This one may spill a little, and still ran up to twice as fast as a loop.
    return [*roomy, *usual, *[(chunks(64, 256, alone), 256, False)] * (width >= 4)]


def waves(program: RowProgram, held: int, block: int, target: Target) -> int:
    """On a SIMD, for workgroups of `block` threads that each hold so many registers of values."""
    if target.vendor == "amd":
        return _amd_waves(program)
    blocks = min(_NVIDIA_REGISTERS // (held + _OTHER_REGISTERS), MAX_BLOCK) // block
    return max(blocks * block // (SIMDS * target.wave), ceil_div(block, SIMDS * target.wave))


def count_slices(schedule: Schedule, compute_units: int, steps: int, sums: int) -> int:
    """For `sums` rows of sums, each over `steps` rows. A large batch fills the chip in whole rounds."""
    target = find_target(schedule.target)
    at_once = compute_units * max(schedule.blocks_per_unit, 1) * schedule.rows_per_block
    rounds = ceil_div(steps * sums, _MOST_ROWS * at_once)
    fewest = _FEWEST_GPU_ROWS if target.is_gpu else _FEWEST_CPU_ROWS
    return max(min(rounds * at_once // max(sums, 1), ceil_div(steps, fewest)), 1)
