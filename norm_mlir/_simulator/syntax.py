"""Splits assembly text into kernels, labels and instructions."""

import re
from dataclasses import dataclass, field

from norm_mlir.dialect.errors import NormError

_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|/\*.*?\*/|(?:;|//|^[ \t]*#)[^\n]*', re.DOTALL | re.MULTILINE)
_LABEL = re.compile(r'\s*(?:([\w.$]+)|"([^"]+)")\s*:(?!:)')
_TOKEN = re.compile(r"(,?)\s*((?:\[[^\]]*\]|\([^)]*\)|[^\s,])+)\s*")
_NAMED_MODIFIER = re.compile(r"\w+:")

# These would make the assembler see other instructions than the ones written.
_REWRITING = re.compile(r"\.(macro|rept?|irpc?|if\w*|include)\b", re.IGNORECASE)
# These add nothing to the code, but for the no-ops of an alignment.
_HARMLESS = re.compile(r"\.(loc|file|cfi_\w+|set|globl|protected|type|p2align\s+\d+$)(?!\w)")
_END_OF_CODE = re.compile(r"\.(section|rodata|size|amdhsa_kernel|amdgpu_metadata)\b")


@dataclass(frozen=True)
class Instruction:
    line: int
    text: str
    mnemonic: str
    """Without `_e32` or `_e64`, which change only the encoding."""
    operands: tuple[str, ...]
    modifiers: dict[str, str]
    """`offset:16` is "offset": "16", and a bare flag has an empty value."""


@dataclass(frozen=True)
class Listing:
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


def parse_instruction(line: int, text: str) -> Instruction:
    mnemonic, _, rest = text.partition(" ")
    operands: list[str] = []
    modifiers = {}
    for comma, token in _TOKEN.findall(rest):
        if _NAMED_MODIFIER.match(token) or (operands and not comma):
            name, _, value = token.partition(":")
            modifiers[name] = value
        else:
            operands.append(token)
    return Instruction(line, text, re.sub("_e32|_e64", "", mnemonic.lower()), tuple(operands), modifiers)


def parse_kernels(assembly: str, names: set[str]) -> dict[str, Listing]:
    """The code that follows the label of each kernel in `names`."""
    listings: dict[str, Listing] = {}
    listing = None
    uncommented = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), assembly)
    for number, text in enumerate(uncommented.split("\n"), 1):
        while match := _LABEL.match(text):
            label, text = match[1] or match[2], text[match.end() :]
            if label in names and label not in listings:
                listing = listings[label] = Listing()
            if listing is not None:
                listing.labels[label] = len(listing.instructions)
        text = " ".join(text.split())
        if _REWRITING.match(text):
            raise NormError(f"line {number}: the simulator does not expand '{text}'; write the code out")
        if _END_OF_CODE.match(text):
            listing = None
        elif listing is not None and text and not _HARMLESS.match(text):
            # Any other directive, such as `.long`, is kept, and is then refused as an unknown instruction.
            listing.instructions.append(parse_instruction(number, text))
    for name in sorted(names):
        if name not in listings or not listings[name].instructions:
            raise NormError(f"the assembly has no instructions under the label of kernel {name}")
    return listings
