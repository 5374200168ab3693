"""Turns each region into the list of ops to build, with an explicit cast wherever the model rounds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from norm_mlir.dialect import ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.building import OpKind
from norm_mlir.dialect.types import F32, I1, Element, Shape, Tensor, run_of
from norm_mlir.passes.raising.graph import COMPARISONS, HELD, Kind, Node, rounded
from norm_mlir.passes.raising.grow.arithmetic import PICKS_COLUMNS, kernel_op
from norm_mlir.passes.raising.grow.frames import Frame
from norm_mlir.passes.raising.grow.regions import Input, KernelRegion, Member, is_inner
from norm_mlir.passes.raising.match.columns import unexpanded
from norm_mlir.passes.raising.match.tracing import covered_ops
from norm_mlir.passes.raising.sites import Fusion, Operand, Result, Step


def to_fusions(regions: Sequence[KernelRegion]) -> tuple[Fusion, ...]:
    read = {each.operand.source for region in regions for each in region.inputs if each.node}
    taken = {node for region in regions for node in region.nodes}
    return tuple(_Lister(region, taken).fusion(read) for region in regions)


def _with_norm_op(steps: list[Step], rows: Shape) -> tuple[Step, ...]:
    """Returns `steps`, with a `norm.rows` on the last float result if none of them is a norm op."""
    if any(step.is_a(ops.LAYER_OPS) for step in steps):
        return tuple(steps)
    for position, step in reversed(list(enumerate(steps))):
        if (type_ := step.results[0].type).shape == rows and type_.element is not I1:
            inner = Result(type_, (), used=False)
            marker = replace(step, op=ops.Rows, operands=(Operand(inner, type_),), attributes={}, covers=())
            return (*steps[:position], replace(step, results=(inner,)), marker, *steps[position + 1 :])
    return tuple(steps)


class _Lister:
    def __init__(self, region: KernelRegion, taken: Collection[Node]) -> None:
        self._region, self._taken = region, taken
        self._steps: list[Step] = []
        self._values: dict[Node, Operand] = {}
        self._anchor: ir.OpView = None

    def fusion(self, read: Collection[object]) -> Fusion:
        """Returns the region's fusion. `read` holds the values that any kernel takes as an input."""
        region, needed = self._region, set[ir.Value]()
        members = sorted(region.members, key=lambda member: member.position)
        for member in members:
            (self._add_step if member.step else self._add_op)(member)
            outputs = (node for node in member.outputs if node.kind is not Kind.SLICE)  # It stays a view.
            needed.update(node.value for node in outputs if node.value in read or region.escapes(node))
        stored = [each for step in self._steps for each in step.results if needed.intersection(each.replaces)]
        live, steps = set(stored), []
        for step in reversed(self._steps):
            if live.intersection(step.results):
                live.update(each.source for each in step.operands if isinstance(each.source, Result))
                steps.append(step)
        parts = tuple(each.step for each in members if each.step)
        return Fusion(_with_norm_op(steps[::-1], region.rows), tuple(stored), parts, region.rows)

    def _add_step(self, member: Member) -> None:
        step = member.step
        assert step is not None
        self._anchor = step.anchor
        self._steps.append(replace(step, operands=tuple(map(self._step_operand, member.inputs))))
        self._values[member.outputs[0]] = Operand(step.results[0], step.results[0].type)

    def _step_operand(self, each: Input) -> Operand:
        node, type_, rows = each.node, each.operand.type, self._region.rows
        if held := self._region.holding(node, each.frame):
            return self._converted(self._values[held], type_.element)
        frame = Frame(rows, rows)
        if (
            node
            and not each.frame
            and frame.place(node) == type_.shape == node.shape
            and self._is_cheap(node, frame)
        ):
            return self._converted(self._compute(node, frame, {}), type_.element)
        return each.operand

    def _add_op(self, member: Member) -> None:
        (root,), frame = member.outputs, member.frame
        assert frame is not None
        self._anchor, first = root.op, len(self._steps)
        value = self._compute(root, frame, {})
        if len(self._steps) > first:  # Otherwise it is a cast that changes nothing.
            result = Result(value.type, (root.value,), self._region.escapes(root), frame.order)
            covers = covered_ops({*member.nodes, *root.spelling}, [each.operand for each in member.inputs])
            self._steps[-1] = replace(self._steps[-1], results=(result,), covers=covers)
            value = Operand(result, result.type)
        self._values[root] = value

    def _is_cheap(self, node: Node, frame: Frame) -> bool:
        """Returns whether `node` is like `1 + scale`: a small tensor with one user, cheap to compute here."""
        if node.kind not in (Kind.ADD, Kind.SUB, Kind.MUL) or node in self._taken or frame.of(node):
            return False
        source, _ = node.with_constant() or (None, None)
        is_private = len(node.users) == 1 and not node.readers
        if source is None or not is_private or (source.shape, source.element) != (node.shape, node.element):
            return False
        return bool(kernel_op(node) and frame.read(source))

    def _value(self, node: Node, frame: Frame, inner: dict[Node, Operand]) -> Operand:
        node = unexpanded(node)
        if held := self._region.holding(node, frame.of(node)):
            return self._values[held]
        if node not in inner:
            is_computed = is_inner(node) or self._is_cheap(node, frame)
            found = self._compute(node, frame, inner) if is_computed else frame.read(node)
            assert found is not None
            inner[node] = found
        return inner[node]

    def _compute(self, node: Node, frame: Frame, inner: dict[Node, Operand]) -> Operand:
        found_op, shape, element = kernel_op(node), frame.place(node), HELD[node.element]
        assert found_op is not None and shape is not None
        if run_of(shape, frame.rows):  # A kernel can read a value for each channel, but not compute one.
            shape = frame.rows
        if node.kind in PICKS_COLUMNS:
            return self._pick_columns(node, frame, Tensor(shape, element))
        terms = [
            (self._value(each, frame, inner) if each.number is None else each.number)
            if isinstance(each, Node)
            else each
            for each in found_op.operands
        ]
        # An op in 16 bits computes in f32 too, but takes only operands that 16 bits hold.
        fits = all(
            each.type.element is element if isinstance(each, Operand) else rounded(each, node.element) == each
            for each in terms
        )
        working = element if fits and node.kind not in COMPARISONS else F32
        operands = [self._spread(each, shape, working) for each in terms]
        if found_op.op is None:
            return self._converted(operands[0], element)
        type_ = Tensor(shape, I1 if element is I1 else working)
        result = self._add(found_op.op, operands, type_, found_op.attributes)
        return self._converted(result, element)

    def _pick_columns(self, node: Node, frame: Frame, type_: Tensor) -> Operand:
        found_op, wholes = kernel_op(node), list(map(frame.read_whole, node.operands))
        if node.kind is Kind.TURN and (held := self._region.holding(node.operands[0], frame)):
            wholes[0] = self._values[held]
        assert found_op is not None and found_op.op is not None
        return self._add(found_op.op, [each for each in wholes if each], type_, found_op.attributes)

    def _spread(self, term: Operand | float, shape: Shape, element: Element) -> Operand:
        if not isinstance(term, Operand):
            return self._add(
                "arith.constant", [], Tensor(shape, element), {"value": rounded(term, element.name)}
            )
        if term.type.shape != shape:
            runs = {"group_size": run} if (run := run_of(term.type.shape, shape)) else {}
            term = self._add(ops.Broadcast, [term], Tensor(shape, term.type.element), runs)
        return term if term.type.element is I1 else self._converted(term, element)

    def _converted(self, operand: Operand, element: Element) -> Operand:
        shape = operand.type.shape
        if operand.type.element not in (element, F32):
            operand = self._add("arith.extf", [operand], Tensor(shape, F32), {})
        if operand.type.element is not element:
            operand = self._add("arith.truncf", [operand], Tensor(shape, element), {})
        return operand

    def _add(
        self,
        op: OpKind,
        operands: Sequence[Operand],
        type_: Tensor,
        attributes: Mapping[str, float | str],
    ) -> Operand:
        result, anchor = Result(type_, (), used=False), self._anchor
        self._steps.append(Step(op, tuple(operands), (result,), attributes, (), anchor, anchor.location))
        return Operand(result, type_)
