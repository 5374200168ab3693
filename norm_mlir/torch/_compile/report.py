"""Tells the user what became of a graph's norms: a warning for each that is left, and `norm.explain`."""

import functools
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import fx
from torch._guards import CompileContext
from torch.utils._pytree import tree_leaves

from norm_mlir.passes.raising import F32_STATISTICS
from norm_mlir.torch._compile.buildable import refusal_of_gpu

F32_STATISTICS_OPTION, EXPLAIN_OPTION, TAKE_OPTION = "norm.f32_statistics", "norm.explain", "norm.take"

_INSIDE_PYTORCH = f"{Path(torch.__file__).parent}{os.sep}"


class LeftToPyTorchWarning(UserWarning):
    """A norm, or something much like one, does not run in our kernels."""


class GraphReport:
    """Collects the kernels that one rewrite of a graph makes, and the norms and quantisers that it leaves."""

    def __init__(self, phase: str, explain: bool) -> None:
        """Starts a report on the form of the graph that `phase` names, such as "inference"."""
        self._phase, self._explain = phase, explain
        self._kernels = Counter[str]()
        self._left = Counter[str]()
        self._warnings: list[str] = []
        self._unsupported: dict[str, None] = {}
        self.left_stacks: set[str | None] = set()
        """The stack trace of each op that belongs to something that was left."""

    def add_kernel(self, name: str, anchor: fx.Node, fused: Iterable[fx.Node]) -> None:
        """Records a kernel that does the work of the ATen nodes `fused`."""
        packets = (getattr(node.target, "overloadpacket", None) for node in fused)
        work = ", ".join(packet.__name__ for packet in packets if packet) or "already in the graph"
        self._kernels[f"{_place(anchor)}{name}: {work}"] += 1

    def add_left(
        self, node: fx.Node | None, reason: str, others: Iterable[fx.Node] = (), warns: bool = True
    ) -> None:
        """Records why the op at `node`, which also spans `others`, stays with PyTorch.

        Without `warns` that is as it should be, and only the explanation says so.
        """
        self.left_stacks.update(each.meta.get("stack_trace") for each in (node, *others) if each)
        if not (node and self.check_devices(node.meta.get("val", node.meta.get("example_value")))):
            message = _place(node) + reason.replace(F32_STATISTICS, F32_STATISTICS_OPTION)
            self._left[message] += 1
            self._warnings += [message] * warns

    def check_devices(self, values: object) -> bool:
        """Records each GPU among `values` that we cannot compile for, and returns whether there is one."""
        devices = {value.device for value in tree_leaves(values) if isinstance(value, torch.Tensor)}
        refusals = [refusal for device in devices if (refusal := refusal_of_gpu(device))]
        self._unsupported |= dict.fromkeys(f"{each}; its norms are all left to PyTorch" for each in refusals)
        return bool(refusals)

    def issue(self, even_if_empty: bool = True) -> None:
        """Prints the explanation if one was asked for, and then warns."""
        if self._explain and (even_if_empty or self._kernels or self._left):
            print(self._explanation(), file=sys.stderr)
        for message in self._unsupported:
            _warn_once(message)
        for message in self._warnings:
            _warn(message)

    def _explanation(self) -> str:
        count = self._kernels.total()
        lines = [
            f"norm-mlir: graph {CompileContext.current_compile_id()}, {self._phase}: "
            f"{count} kernel{'s' * (count != 1)}, {'all' if self._unsupported else self._left.total()} left"
        ]
        left = self._left + Counter(self._unsupported.keys())
        for label, entries in (("kernel", self._kernels), ("left", left)):
            lines += [f"  {label} {f'({n} x) ' * (n > 1)}{entry}" for entry, n in entries.items()]
        return "\n".join(lines)


def _place(node: fx.Node | None) -> str:
    """Returns `file:line: ` for the innermost frame of the node that is the model's own, if there is one."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', (node and node.meta.get("stack_trace")) or "")
    frames = [frame for frame in frames if not frame[0].startswith(_INSIDE_PYTORCH)] or frames
    return f"{':'.join(frames[-1])}: " if frames else ""


def _warn(message: str) -> None:
    warnings.warn(message, LeftToPyTorchWarning, stacklevel=1)


_warn_once = functools.cache(_warn)
