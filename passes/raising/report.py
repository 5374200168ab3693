"""What `norm-import` says about the sites of a module."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import UNNAMED, Diagnostic, Source, file_location
from norm_mlir.dialect.rewriting import body_of, name_of, symbol_of, walk
from norm_mlir.dialect.types import Tensor
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.kernels import LAYER_OP_NAMES, is_kernel
from norm_mlir.passes.raising.sites import Findings, Site, Step
from norm_mlir.passes.raising.traffic import DYNAMIC_SIZE, bytes_moved


class Report:
    """Make it before the sites are raised, while the ops that they cover exist."""

    def __init__(self, findings: Sequence[Findings], source: Source) -> None:
        sites = [site for each in findings for site in each.sites]
        steps = list(dict.fromkeys(step for site in sites for step in site.steps))
        self._sites = Counter((_describe(site), _place(site.norm.location, source.name)) for site in sites)
        self._added = sum(site.steps[0].op is ops.FusedAdd for site in sites)
        self._quantised = sum(issubclass(site.steps[-1].op, ops.Quantization) for site in sites)
        self._as_written = sum(map(bytes_moved, {op.operation for step in steps for op in step.covers}))
        self._is_dynamic = any(None in step.results[0].type.shape for step in steps)
        self._misses = Counter(
            Diagnostic.at(miss.op.location, "remark", miss.message).render(source)
            for each in findings
            for miss in each.near_misses
        )

    def render(self, raised: ir.Module, explain: bool) -> str:
        lines = self._raised(raised) if self._sites else ["0 norm sites"]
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
        apart = sum(map(bytes_moved, walk(raised.operation, *LAYER_OP_NAMES)))
        return lines + self._traffic(apart, sum(map(bytes_moved, calls)))

    def _traffic(self, apart: int, fused: int) -> list[str]:
        def row(label: str, moved: int) -> list[str]:
            return [label, _bytes(moved), f"fusing saves {_bytes(moved - fused)} ({1 - fused / moved:.0%})"]

        baselines = {"op by op, as written": self._as_written, "one kernel for each norm op": apart}
        rows = [row(label, moved) for label, moved in baselines.items() if moved >= max(fused, 1)]
        assumption = f", with each dynamic size taken as {DYNAMIC_SIZE}" if self._is_dynamic else ""
        return [f"memory traffic of the sites{assumption}", *_table([["fused", _bytes(fused), ""], *rows])]


def _describe(site: Site) -> str:
    return f"{_chain(map(_with_operands, site.steps))} on {_spell(site.norm.operands[0].type)}"


def _with_operands(step: Step) -> str:
    roles = () if step.op is ops.FusedAdd else step.op.roles[1 : len(step.operands)]
    return f"{step.op.OPERATION_NAME}({', '.join(roles)})" if roles else str(step.op.OPERATION_NAME)


def _contents(kernel: ir.OpView) -> list[str]:
    """Its ops, and which of their results it stores."""
    stored = list(body_of(kernel).operations)[-1].operands
    roles = [value.owner.opview.result_roles[value.result_number] for value in stored]
    chain = _chain(map(name_of, walk(kernel, *LAYER_OP_NAMES)))
    return [f"{chain} on {_spell(Tensor.of(body_of(kernel).arguments[0]))}", f"stores {', '.join(roles)}"]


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
