"""Splits AMDGCN assembly text into kernels, labels and instructions."""

import contextlib
import re
from dataclasses import dataclass, field

from norm_mlir.dialect.errors import NormError

_COMMENT = re.compile(
    r'("(?:[^"\\\n]|\\.)*"?)|/\*.*?(?:\*/|\Z)|(?:;|//|^[ \t]*#)[^\n]*', re.DOTALL | re.MULTILINE
)
_LABEL = re.compile(r'\s*(?:([\w.$]+)|"([^"]+)")\s*:(?!:)')
_TOKEN = re.compile(r"(,?)\s*((?:\[[^\]]*\]|\([^)]*\)|[^\s,])+)\s*")
_NAMED_MODIFIER = re.compile(r"\w+:")

# These would make the assembler see other instructions than the ones written.
_REWRITING = re.compile(r"\.(macro|rept?|irpc?|if\w*|include|incbin)\b", re.IGNORECASE)
# These make as many bytes as their first operand says, or for `p2align` two to that power.
_FILLING = re.compile(
    r"\.(fill|zero|space|skip|org|nops|ds|dcb|b?align|p2align)(?:\.\w|[wl]|32)?\b ?([^,]*)", re.IGNORECASE
)
_MOST_FILLED_BITS = 16
_LONGEST_INSTRUCTION = 500
# These add nothing to the code, but for the no-ops of an alignment.
_HARMLESS = re.compile(r"\.(loc|file|cfi_\w+|set|globl|protected|type|p2align\s+\d+$)(?!\w)")
_END_OF_CODE = re.compile(r"\.(section|rodata|size|amdhsa_kernel|amdgpu_metadata)\b")


@dataclass(frozen=True)
class Instruction:
    line: int
    text: str
    mnemonic: str
    """The opcode without `_e32` or `_e64`, which change only the encoding."""
    operands: tuple[str, ...]
    modifiers: dict[str, str]
    """The modifiers by name: `offset:16` is "offset": "16", and a bare flag has an empty value."""


@dataclass(frozen=True)
class Listing:
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    aligned_to_256: list[int] = field(default_factory=list)
    """The index of the instruction after each `.p2align 8`."""


def parse_instruction(line: int, text: str) -> Instruction:
    if len(text) > _LONGEST_INSTRUCTION:
        raise NormError(f"line {line}: an instruction may have at most {_LONGEST_INSTRUCTION} characters")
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


def kernel_names(assembly: str) -> set[str]:
    return set(re.findall(r'^[ \t]*\.amdhsa_kernel\s+"?([\w.$]+)', assembly, re.MULTILINE))


def parse_kernels(assembly: str, names: set[str]) -> dict[str, Listing]:
    """Returns the code that follows the label of each kernel in `names`."""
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
        _check_directive(number, text)
        if _END_OF_CODE.match(text):
            listing = None
        elif listing is not None and text == ".p2align 8":
            listing.aligned_to_256.append(len(listing.instructions))
        elif listing is not None and text and not _HARMLESS.match(text):
            # Any other directive, such as `.long`, is kept, and is then refused as an unknown instruction.
            listing.instructions.append(parse_instruction(number, text))
    return listings


def _check_directive(line: int, text: str) -> None:
    if _REWRITING.match(text):
        raise NormError(f"line {line}: the hazard check does not expand '{text}'; write the code out")
    if filling := _FILLING.match(text):
        most = _MOST_FILLED_BITS if filling[1].lower() == "p2align" else 1 << _MOST_FILLED_BITS
        with contextlib.suppress(ValueError):
            if int(filling[2], 0) <= most:
                return
        raise NormError(f"line {line}: '{text}' must start with a plain number of at most {most}")
