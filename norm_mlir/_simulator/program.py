"""Decodes a kernel, once, into basic blocks of functions."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from norm_mlir._simulator.accesses import decode_access
from norm_mlir._simulator.alu import decode_alu
from norm_mlir._simulator.control import decode_control
from norm_mlir._simulator.descriptor import Descriptor
from norm_mlir._simulator.faults import FaultKind, SimulatorFault, Trap, unsupported
from norm_mlir._simulator.lanes import decode_lanes
from norm_mlir._simulator.matrix import decode_matrix
from norm_mlir._simulator.operands import Decoder
from norm_mlir.lowering.backends.amd.assembly import Instruction, Listing
from norm_mlir.lowering.backends.amd.hazard_rules import Separator
from norm_mlir.lowering.backends.amd.hazards import hazards_in

_FAMILIES = (decode_control, decode_access, decode_lanes, decode_matrix, decode_alu)
_MOST_IN_256_BYTES = 32
"""The instructions that surely fit in 256 bytes, as those of the chips that preload have at most 8."""


@dataclass(frozen=True)
class Block:
    steps: list[Decoder]
    target: int | None
    """The index of the block that its last step may branch to."""
    mnemonics: Counter[str]


@dataclass(frozen=True)
class Code:
    blocks: list[Block]
    entry: int
    """The block at which a wave starts. It is not the first if the kernel's arguments are preloaded."""


def decode_kernel(name: str, listing: Listing, descriptor: Descriptor) -> Code:
    steps = []
    for instruction in listing.instructions:
        try:
            steps.append(_decode(instruction, listing, descriptor))
        except Trap as trap:
            raise SimulatorFault(trap.kind, trap.detail, name, instruction.line, instruction.text) from None
    for hazard in hazards_in(name, listing, descriptor.chip_name):
        if not (isinstance(hazard.rule, Separator) and hazard.rule.is_memory_wait):
            line, text = hazard.instruction.line, hazard.instruction.text
            raise SimulatorFault(FaultKind.HAZARD, hazard.detail, name, line, text)
    entry = _preloaded_entry(name, listing) if descriptor.preloaded else 0
    ends = {index + 1 for index, step in enumerate(steps) if step.ends_block}
    targets = {listing.labels[step.target] for step in steps if step.target is not None}
    starts = sorted({0, entry, len(steps), *ends, *targets})
    blocks = []
    for start, end in pairwise(starts):
        body, target = steps[start:end], steps[end - 1].target
        mnemonics = Counter(_counted_as(step.instruction) for step in body)
        blocks.append(
            Block(body, None if target is None else starts.index(listing.labels[target]), mnemonics)
        )
    return Code(blocks, starts.index(entry))


def _preloaded_entry(name: str, listing: Listing) -> int:
    """Returns the index of the instruction 256 bytes into the kernel, where preloading firmware starts it."""
    entry = next(filter(None, listing.aligned_to_256), 0)
    if not 0 < entry < min(len(listing.instructions), _MOST_IN_256_BYTES + 1):
        first = listing.instructions[0]
        detail = (
            f"preloaded arguments need a '.p2align 8' after the first 1 to {_MOST_IN_256_BYTES} instructions"
        )
        raise SimulatorFault(FaultKind.ENTRIES, detail, name, first.line, first.text)
    return entry


def _decode(instruction: Instruction, listing: Listing, descriptor: Descriptor) -> Decoder:
    decoder = Decoder(instruction, descriptor)
    run = next(filter(None, (decode(decoder) for decode in _FAMILIES)), None)
    if run is None:
        raise unsupported(f"unknown instruction '{instruction.mnemonic}'")
    if decoder.modifiers:
        raise unsupported(f"unknown modifier '{next(iter(decoder.modifiers))}' for this instruction")
    if decoder.target is not None and decoder.target not in listing.labels:
        raise unsupported(f"'{decoder.target}' is not a label of this kernel")
    decoder.run = run
    return decoder


def _counted_as(instruction: Instruction) -> str:
    """Returns the name under which an instruction is counted. A VOPD pair counts once, with both names."""
    return " :: ".join(re.findall(r"v_dual_\w+", instruction.text)) or instruction.mnemonic
