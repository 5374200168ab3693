"""The report that `patch` returns."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class PatchReport:
    """Says what became of each norm module, by its name in `model.named_modules()`."""

    patched: dict[str, str]
    """The class of each module that now runs our kernels, and what they compute."""
    left: dict[str, str]
    """The class of each module that looks like a norm but is unchanged, and the reason."""

    def __repr__(self) -> str:
        count = len(self.patched)
        lines = [f"norm-mlir: {count} module{'s' * (count != 1)} patched, {len(self.left)} left"]
        for label, entries in (("patched", self.patched), ("left", self.left)):
            alike = defaultdict(list)
            for name, text in entries.items():
                alike[text].append(name or "the model")
            for text, (first, *others) in alike.items():
                lines.append(f"  {label} {first}{f' and {len(others)} more' * bool(others)}, {text}")
        return "\n".join(lines)
