"""Generates AMD assembly that has no known hazard, and warns of those in a user's own."""

from collections.abc import Callable

from norm_mlir.dialect.errors import NormError
from norm_mlir.lowering.backends.amd.hazard_rules import Forbidden
from norm_mlir.lowering.backends.amd.hazards import find_hazards, repair


def checked_assembly(generate: Callable[[str], str], chip: str) -> str:
    """Runs `generate`, which takes further LLVM target features, and repairs or refuses what it makes."""
    assembly = generate("")
    hazards = find_hazards(assembly, chip)
    if features := {each.rule.feature for each in hazards if isinstance(each.rule, Forbidden)} - {""}:
        assembly = generate("".join(f",-{feature}" for feature in sorted(features)))
        hazards = find_hazards(assembly, chip)
    return repair(assembly, hazards, chip)


def warnings_for(assembly: str, chip: str, file: str) -> list[str]:
    """Describes each hazard of assembly that a user wrote, which is run as it stands."""
    try:
        hazards = find_hazards(assembly, chip)
    except NormError as error:
        return [f"{file}: warning: it may have hazards: {error}"]
    return [
        f"{file}:{h.instruction.line}: warning: hazard on {chip} at '{h.instruction.text}': {h.detail}"
        for h in hazards
    ]
