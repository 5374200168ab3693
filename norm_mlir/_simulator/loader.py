"""Loads a code object, and launches its kernels."""

import math
from collections.abc import Sequence

from norm_mlir._simulator.descriptor import Descriptor
from norm_mlir._simulator.dispatch import Dispatch
from norm_mlir._simulator.memory import Region
from norm_mlir._simulator.program import Code, decode_kernel
from norm_mlir._simulator.scheduler import Counts, Scheduler
from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.lowering.abi import Size
from norm_mlir.lowering.backends import toolchain
from norm_mlir.lowering.backends.amd import code_object
from norm_mlir.lowering.backends.amd.assembly import Listing, parse_kernels

# A wave's default limit. A kernel spends about one wave instruction on an element, or far less.
_BASE_INSTRUCTIONS, _INSTRUCTIONS_PER_ELEMENT = 200_000, 32


class CodeObject:
    def __init__(self, kernels: dict[str, code_object.KernelInfo], listings: dict[str, Listing]) -> None:
        self.kernels = kernels
        self._listings = listings
        self._descriptors = {
            name: Descriptor(name, kernel.chip, kernel.descriptor) for name, kernel in kernels.items()
        }
        self._decoded: dict[str, Code] = {}

    def launch(
        self,
        name: str,
        grid: Size,
        block: Size,
        kernarg: bytes,
        regions: Sequence[Region],
        *,
        dynamic_lds: int = 0,
        instruction_limit: int | None = None,
    ) -> Counts:
        """Runs `grid` workgroups of `block` threads, on the host memory that `regions` describe.

        Each workgroup has `dynamic_lds` bytes of LDS after its static LDS. A wave that executes more than
        `instruction_limit` instructions is taken to be in an endless loop. The default grows with the wave's
        share of the largest tensor.
        """
        if name not in self.kernels:
            raise NormError(unknown("kernel", name, self.kernels))
        descriptor = self._descriptors[name]
        if name not in self._decoded:
            self._decoded[name] = decode_kernel(name, self._listings[name], descriptor)
        dispatch = Dispatch(
            descriptor, self.kernels[name].metadata, grid, block, kernarg, regions, dynamic_lds
        )
        if instruction_limit is None:
            elements = max((math.prod(region.shape) for region in regions), default=0)
            share = elements // (dispatch.workgroups * dispatch.waves_per_workgroup)
            instruction_limit = _BASE_INSTRUCTIONS + _INSTRUCTIONS_PER_ELEMENT * share
        return Scheduler(dispatch, self._decoded[name], instruction_limit).run()


def load(binary: bytes, assembly: str) -> CodeObject:
    """Loads the linked code object `binary`, which `assembly` must assemble to.

    The text is what runs, for want of a disassembler. All else about a kernel comes from the binary.
    """
    kernels = code_object.read(binary)
    if not kernels:
        raise NormError("the code object has no kernels")
    # These checks come first, so that the assembler gets a known chip and no text that swells.
    listings = parse_kernels(assembly, set(kernels))
    code = CodeObject(kernels, listings)
    rebuilt = toolchain.assemble(assembly, next(iter(kernels.values())).chip)
    if rebuilt != binary:
        _check_same(kernels, code_object.read(rebuilt))
    for name in kernels:
        if name not in listings or not listings[name].instructions:
            raise NormError(f"the assembly has no instructions under the label of kernel {name}")
    return code


def _check_same(given: dict[str, code_object.KernelInfo], rebuilt: dict[str, code_object.KernelInfo]) -> None:
    mismatch = "the assembly is not the source of this code object"
    if given.keys() != rebuilt.keys():
        raise NormError(f"{mismatch}: it has the kernels {sorted(rebuilt)}, and not {sorted(given)}")
    for name, kernel in given.items():
        if not kernel.code:
            raise NormError(f"cannot compare the code of kernel {name} with the assembly: it has no .size")
        for part in ("code", "descriptor", "metadata"):
            if getattr(kernel, part) != getattr(rebuilt[name], part):
                raise NormError(f"{mismatch}: the {part} of kernel {name} differs")
