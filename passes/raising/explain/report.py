"""Formats the report that `norm-import` prints: sites, kernels, memory traffic and near misses."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import PurePath

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.building import Composite
from norm_mlir.dialect.diagnostics import UNNAMED, Diagnostic, Source, file_location
from norm_mlir.dialect.elementwise import is_elementwise
from norm_mlir.dialect.rewriting import body_of, name_of, symbol_of, walk
from norm_mlir.dialect.types import Tensor
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.kernels import LAYER_OP_NAMES, is_kernel
from norm_mlir.passes.raising.explain.traffic import DYNAMIC_SIZE, bytes_moved
from norm_mlir.passes.raising.match.tracing import label
from norm_mlir.passes.raising.sites import Findings, Site, Step

_NEIGHBOURS = (ops.Rotate, ops.Rows, ops.Slice, ops.Turn)
"""The norm ops that stand for neighbours, whose traffic is counted as the model wrote them."""


class ImportReport:
    def __init__(self, source: Source) -> None:
        self._source, self._is_dynamic = source, False
        self._added = self._quantised = self._unnormed = self._alone = self._as_written = (
            self._pulled_bytes
        ) = 0
        self._sites = Counter[tuple[str, str]]()
        self._pulled, self._misses = Counter[str](), Counter[str]()

    def add(self, findings: Findings) -> None:
        """Counts a block's findings. Call it before they are raised, while the ops that they cover exist."""
        sites, fusions, source = findings.sites, findings.fusions, self._source
        steps = [step for fusion in fusions for step in fusion.steps]
        in_sites = {step for site in sites for step in site.steps}
        self._unnormed += sum(step not in in_sites for fusion in fusions for step in fusion.parts)
        self._alone += sum(not fusion.parts for fusion in fusions)
        pulled = {op: None for step in steps if not step.nodes for op in step.covers}
        self._pulled.update(_short_name(op) for op in pulled if bytes_moved(op))
        self._pulled_bytes += sum(map(bytes_moved, pulled))
        self._sites.update((_describe(site), _place(site.norm.location, source.name)) for site in sites)
        self._added += sum(site.steps[0].op is ops.FusedAdd for site in sites)
        self._quantised += sum(site.steps[-1].is_a(ops.Quantization) for site in sites)
        self._as_written += sum(map(bytes_moved, {op.operation for step in steps for op in step.covers}))
        self._is_dynamic |= any(None in step.results[0].type.shape for step in steps)
        self._misses.update(
            Diagnostic.at(miss.op.location, "remark", miss.message).render(source)
            for miss in findings.near_misses
        )

    def render(self, raised: ir.Module, explain: bool) -> str:
        lines = self._raised(raised) if self._sites or self._unnormed or self._alone else ["0 norm sites"]
        total = self._misses.total()
        if total or explain:
            lines.append(f"{total} near miss{'es' * (total != 1)}{'' if explain else '; --explain says why'}")
        if explain:  # Every layer of a model repeats the same line of its source.
            lines += [
                text if count == 1 else f"{text} ({count} times)" for text, count in self._misses.items()
            ]
        return "\n".join(lines)

    def _raised(self, raised: ir.Module) -> list[str]:
        heading = f"{_counted(self._sites.total(), 'norm site')}: {self._added} with a residual add"
        lines = [f"{heading}, {self._quantised} with quantisation"]
        lines += _table([f"{count} x", *site] for site, count in self._sites.items())
        if self._unnormed:
            lines.append(f"{_counted(self._unnormed, 'quantisation')} with no norm directly before it")
        if self._alone:
            lines.append(f"{_counted(self._alone, 'row op')} with no norm: rope or a gated activation")
        if self._pulled:
            names = ", ".join(f"{count} {name}" for name, count in self._pulled.most_common())
            lines.append(f"{_counted(self._pulled.total(), 'neighbouring op')} pulled in: {names}")
        fused = raised.operation.clone()
        Fuse().run(fused)
        kernels = {
            symbol_of(function): function for function in walk(fused, "func.func") if is_kernel(function)
        }
        calls = [call for call in walk(fused, "func.call") if call.callee.value in kernels]
        lines.append(f"{_counted(len(kernels), 'distinct kernel')}, in {_counted(len(calls), 'call')}")
        lines += _table(
            [f"{count} x", f"@{name}", *_contents(kernels[name])]
            for name, count in Counter(call.callee.value for call in calls).items()
        )
        layers = [op for op in walk(raised.operation, *LAYER_OP_NAMES) if not isinstance(op, _NEIGHBOURS)]
        apart = sum(map(bytes_moved, layers)) + self._pulled_bytes
        return lines + self._traffic(apart, sum(map(bytes_moved, calls)))

    def _traffic(self, apart: int, fused: int) -> list[str]:
        def row(title: str, moved: int) -> list[str]:
            return [title, _bytes(moved), f"fusing saves {_bytes(moved - fused)} ({1 - fused / moved:.0%})"]

        baselines = {"op by op, as written": self._as_written, "one kernel for each norm op": apart}
        rows = [row(title, moved) for title, moved in baselines.items() if moved >= max(fused, 1)]
        assumption = f", with each dynamic size taken as {DYNAMIC_SIZE}" if self._is_dynamic else ""
        return [f"memory traffic of the sites{assumption}", *_table([["fused", _bytes(fused), ""], *rows])]


def _describe(site: Site) -> str:
    return f"{_chain(map(_with_operands, site.steps))} on {_spell(site.norm.operands[0].type)}"


def _with_operands(step: Step) -> str:
    if isinstance(step.op, Composite):
        return "quant(custom scales)"
    assert not isinstance(step.op, str)
    roles = () if step.op is ops.FusedAdd else list(step.op.roles)[1 : len(step.operands)]
    return f"{step.op.OPERATION_NAME}({', '.join(roles)})" if roles else str(step.op.OPERATION_NAME)


def _contents(kernel: ir.OpView) -> list[str]:
    """Describes a kernel in two table cells: its chain of ops, and the results that it stores."""
    stored = list(body_of(kernel).operations)[-1].operands
    roles = [getattr(value.owner.opview, "result_roles", ["result"])[value.result_number] for value in stored]
    work = [op for op in walk(kernel) if name_of(op) in LAYER_OP_NAMES or is_elementwise(op)]
    runs = groupby(name_of(op) if name_of(op) in LAYER_OP_NAMES else "elementwise" for op in work)
    chain = _chain(name for key, run in runs for name in ([key] if key == "elementwise" else run))
    x = Tensor.of(walk(kernel, *LAYER_OP_NAMES)[0].operands[0])
    return [f"{chain} on {_spell(x)}", f"stores {', '.join(roles)}"]


def _short_name(op: ir.OpView) -> str:
    """Returns an op's name without dialect or overload, such as `mul` for `torch.aten.mul.Tensor`."""
    name = label(op)
    return name.split(".")[2] if name.startswith("torch.") else name


def _chain(names: Iterable[str]) -> str:
    return " + ".join(name.removeprefix("norm.") for name in names)


def _spell(type_: Tensor) -> str:
    return str(type_).removeprefix("tensor<").removesuffix(">")


def _place(location: ir.Location, source_name: str) -> str:
    if (place := file_location(location)) is None:
        return ""
    return f"{PurePath(source_name if place.filename == UNNAMED else place.filename).name}:{place.start_line}"


def _bytes(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _table(rows: Iterable[Sequence[str]]) -> list[str]:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]
