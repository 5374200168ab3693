"""The chips that we compile for, and the names by which they are found. Each vendor's are in its own file."""

import copyreg
import functools
import re

from norm_mlir.dialect.errors import NormError, unknown
from norm_mlir.passes.targets import amd, cpu, nvidia
from norm_mlir.passes.targets.records import Target

__all__ = ["DEFAULT", "Target", "all_targets", "find_target"]

DEFAULT = "gfx942"

_OTHER_CHIPS = re.compile(
    r"gfx([678]\d\d|90[02469c]|94[01]|1[0-3]\d\d)|sm([3-9]\d|1[0-2]\d)[af]?"
    r"|mi(25|50|60|4\d\dx?)|vii|(rx)?vega\d*|rx(5\d00|6[4-7][05]0)(xt)?|[68][0-9]0m|[vp]100s?|p40?|k80|gtx\d+(ti)?"
)
"""Matches the names of real chips that we do not support, so that they are not taken for typos."""

_NOISE = re.compile(
    r"^amdgcn-amd-amdhsa--|:(sramecc|xnack)[+-]|[\s_-]"
    r"|\b(amd|instinct|radeon|ai|pro|nvidia|geforce|tesla|graphics|oam|vf|pcie|nvl|sxm\d?|\d+gb|hbm\de?)\b"
)
"""Matches the words and feature flags that drivers and people add to a chip's name. We ignore them."""


@functools.cache
def all_targets() -> dict[str, Target]:
    return {target.name: target for target in (*amd.TARGETS, *nvidia.TARGETS, cpu.host())}


def find_target(name: str) -> Target:
    """Finds a target by its own or a product's name, in any case, also as a driver prints it."""
    names = _names()
    key = _NOISE.sub("", name.lower()) if isinstance(name, str) else ""
    if key in names:
        return names[key]
    if _OTHER_CHIPS.fullmatch(key):
        raise NormError(f"{name} is unsupported; the targets are {', '.join(all_targets())}")
    products = (product for target in all_targets().values() for product in target.products.split())
    raise NormError(unknown("target", str(name), all_targets(), also=products))


@functools.cache
def _names() -> dict[str, Target]:
    names = {}
    for name, target in all_targets().items():
        # PTX for sm_90 runs on the chips that sm_90a names.
        for other in (name, *target.products.split(), *[f"{name}a"] * (target.vendor == "nvidia")):
            names[_NOISE.sub("", other.lower())] = target
    return names


# A target travels to norm-gen's worker processes by name, since pickle cannot hold its heuristics' lambdas.
copyreg.pickle(Target, lambda target: (find_target, (target.name,)))
