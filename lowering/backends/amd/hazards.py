"""Finds the hazards of `hazard_rules` in AMDGCN assembly, on every path, and repairs them."""

import functools
import heapq
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.backends.amd.assembly import Instruction, Listing, kernel_names, parse_kernels
from norm_mlir.lowering.backends.amd.dataflow import Effects, Registers, effects_of, predecessors, successors
from norm_mlir.lowering.backends.amd.hazard_rules import (
    DEPENDENCES,
    FORBIDDEN,
    Forbidden,
    Separator,
    WaitStates,
)

_LONGEST_NOP = 16
"""The most wait states that one `s_nop` gives. The assembler accepts a larger count, and the chip cuts it."""


@dataclass(frozen=True)
class Hazard:
    kernel: str
    instruction: Instruction
    detail: str
    rule: WaitStates | Separator | Forbidden
    repaired: tuple[str, ...] = ()
    """The instructions to put in its place, if the hazard can be repaired."""
    cause: Instruction | None = None
    """The first instruction of the two, if the hazard is a dependence."""

    def __str__(self) -> str:
        where = f"line {self.instruction.line}: {self.instruction.text}"
        return f"hazard in kernel {self.kernel}: {self.detail}\n  {where}"


def find_hazards(assembly: str, chip: str) -> list[Hazard]:
    """Returns the hazards of every kernel in `assembly`, in the order of their lines."""
    listings = parse_kernels(assembly, kernel_names(assembly))
    return [hazard for name, listing in listings.items() for hazard in hazards_in(name, listing, chip)]


def hazards_in(kernel: str, listing: Listing, chip: str) -> list[Hazard]:
    return sorted(_Search(kernel, listing).hazards(chip), key=lambda hazard: hazard.instruction.line)


def checked_assembly(generate: Callable[[list[str]], str], chip: str) -> str:
    """Returns assembly with no hazard, or raises. `generate` takes the LLVM target features to turn off."""
    hazards = find_hazards(assembly := generate([]), chip)
    if features := {each.rule.feature for each in hazards if isinstance(each.rule, Forbidden)} - {""}:
        hazards = find_hazards(assembly := generate(sorted(features)), chip)
    while hazards:
        lines, mended = assembly.split("\n"), 0
        for hazard in hazards:  # Of several on one line, this mends the last and finds the others again.
            if not hazard.repaired:
                raise NormError(
                    f"LLVM's code for {chip} would give wrong results, so it is refused: {hazard}"
                )
            line = hazard.instruction.line
            # A repair between the two instructions may serve this hazard too. If not, it is found again.
            if isinstance(hazard.rule, WaitStates) and hazard.cause and hazard.cause.line < mended < line:
                continue
            lines[line - 1], mended = "\n".join(f"\t{text}" for text in hazard.repaired), line
        assembly = "\n".join(lines)
        hazards = find_hazards(assembly, chip)
    return assembly


class _Search:
    def __init__(self, kernel: str, listing: Listing) -> None:
        self._kernel, self._predecessors = kernel, predecessors(listing)
        self._successors = successors(self._predecessors)
        self._code = list(map(effects_of, listing.instructions))
        self._wait_states = list(map(_wait_states, listing.instructions))
        self._matching = functools.cache(self._find)

    def hazards(self, chip: str) -> Iterator[Hazard]:
        for forbidden in (rule for rule in FORBIDDEN if re.match(rule.chips, chip)):
            for index in self._matching(forbidden.pattern):
                if forbidden.only_if(self._code[index]):
                    yield Hazard(self._kernel, self._code[index].instruction, forbidden.reason, forbidden)
        for rule in (rule for rule in DEPENDENCES if re.match(rule.chips, chip)):
            yield from self._violations(rule)

    def _violations(self, rule: WaitStates | Separator) -> Iterator[Hazard]:
        (of_first, of_second), code = rule.clash, self._code
        firsts = self._matching(rule.first)
        if not firsts or not (seconds := self._matching(rule.second)):
            return
        exposed = {index: registers for index in firsts if (registers := of_first(code[index]))}
        anywhere = frozenset().union(*exposed.values())
        if isinstance(rule, Separator):  # Its search has no bound, so it starts only where it may succeed.
            seconds = seconds & self._unseparated(exposed, rule)
        for index in seconds if anywhere else ():
            touched = of_second(code[index]) & anywhere
            for before, distance in self._within_reach(index, rule) if touched else ():
                shared = touched.intersection(exposed.get(before, ()))
                if shared and not rule.unless(code[before], code[index]):
                    yield self._report(rule, code[before], code[index], shared, distance)
                    break

    def _unseparated(self, firsts: Iterable[int], rule: Separator) -> set[int]:
        """Returns the instructions that can follow one of `firsts` with nothing between that ends `rule`."""
        ends, pending = self._matching(rule.ended_by), list(firsts)
        reached: set[int] = set()
        while pending:
            for after in self._successors[pending.pop()]:
                if after not in reached and after not in ends:
                    pending.append(after)
                reached.add(after)
        return reached

    def _find(self, pattern: str) -> set[int]:
        match = re.compile(pattern).match
        return {index for index, effects in enumerate(self._code) if match(effects.instruction.text)}

    def _within_reach(self, start: int, rule: WaitStates | Separator) -> Iterator[tuple[int, int]]:
        """Yields each earlier instruction that is too close for `rule`, with its distance, nearest first."""
        pending, seen = [(0, before) for before in self._predecessors[start]], set()
        while pending:
            distance, index = heapq.heappop(pending)
            if index in seen:
                continue
            seen.add(index)
            yield index, distance
            if (further := self._past(index, distance, rule)) is not None:
                for before in self._predecessors[index]:
                    heapq.heappush(pending, (further, before))

    def _past(self, index: int, distance: int, rule: WaitStates | Separator) -> int | None:
        """Returns the distance once instruction `index` lies between too, or None if that is far enough."""
        if isinstance(rule, WaitStates):
            distance += self._wait_states[index]
            return distance if distance < rule.count else None
        distance += self._code[index].instruction.mnemonic.startswith("v_")
        is_far = rule.valu_limit is not None and distance > rule.valu_limit
        return None if is_far or index in self._matching(rule.ended_by) else distance

    def _report(
        self, rule: WaitStates | Separator, first: Effects, second: Effects, shared: Registers, distance: int
    ) -> Hazard:
        if isinstance(rule, Separator) and not rule.repair:
            return Hazard(self._kernel, second.instruction, rule.advice.format(first.instruction.line), rule)
        register = min(shared, key=lambda name: (name.endswith("_hi"), len(name), name))
        after = f"after line {first.instruction.line}"
        if isinstance(rule, WaitStates):
            repair = f"s_nop {min(rule.count - distance, _LONGEST_NOP) - 1}"
            problem = f"{register} needs {rule.count} wait states {after}, and has {distance}"
        else:
            repair = rule.repair
            problem = f"{'the LDS store' if rule.is_memory_wait else register} is not waited for {after}"
        rewritten = rule.rewrite(second.instruction) if isinstance(rule, Separator) else None
        repaired = tuple(rewritten or (repair, second.instruction.text))
        detail = f"{problem}; add {repair}"
        return Hazard(self._kernel, second.instruction, detail, rule, repaired, first.instruction)


def _wait_states(instruction: Instruction) -> int:
    """Returns the wait states that an instruction provides. An `s_nop` with no plain count gives 1."""
    count = re.fullmatch(r"s_nop (0x[\da-f]+|[1-9]\d*)", instruction.text)
    return 1 + (int(count[1], 0) % _LONGEST_NOP if count else 0)
