"""The --norm-to-linalg pass, which expands norm ops into upstream linalg on tensors."""

from collections.abc import Callable, Iterator, Sequence

from norm_mlir.dialect import columns, ops
from norm_mlir.dialect.bindings import arith, ir, tensor
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import before, body_of, clone_with, name_of, producer, replace, users, walk
from norm_mlir.dialect.types import PARTIAL_SUMS, Tensor, shape_of
from norm_mlir.dialect.values import Value, index, select
from norm_mlir.lowering.to_linalg.linear import lower_linears
from norm_mlir.lowering.to_linalg.loops import Size, generic, place
from norm_mlir.lowering.to_linalg.pooling import expand_pools
from norm_mlir.lowering.to_linalg.reductions import REDUCTIONS, reduce_terms, sum_rows
from norm_mlir.passes.base import FunctionPass
from norm_mlir.passes.decompose import compute_in_f32, decompose
from norm_mlir.passes.kernels import DECOMPOSED_NAMES, is_kernel, require_tensors

_ROW_OPS = (ops.Reduce, ops.Broadcast, ops.Gather, ops.Column, ops.SumRows, ops.Pool)
_REDUCING = ops.Reduce | ops.SumRows


class ToLinalg(FunctionPass):
    """Rewrite norm ops as linalg on tensors, for another compiler to take on.

    Needs norm ops on tensors with no layout, at any stage before --norm-to-vector and among any other ops.
    Leaves only upstream ops in their place, with the same roundings. Packing 4-bit codes is left to the
    compiler that follows. Refuses `norm.store` and attention.
    """

    name = "norm-to-linalg"

    def rewrite(self, op: ir.OpView) -> None:
        for nested in sorted(filter(_is_refused, walk(op)), key=lambda each: isinstance(each, ops.Modifier)):
            reason = ", which is a scatter" if isinstance(nested, ops.Store) else ""
            raise IRError.at(nested, f"--{self.name} cannot express '{name_of(nested)}'{reason}")
        for nested in walk(op):
            if is_kernel(nested):
                require_tensors(nested, self.name)
            for value in (*nested.operands, *nested.results) if isinstance(nested, ops.NormOp) else ():
                if _is_tensor(value) and value.type.encoding is not None:
                    is_split = Tensor.of(value).layout == PARTIAL_SUMS
                    advice = "run it before --norm-split-sums" if is_split else "use row-major scales"
                    raise IRError.at(
                        nested, f"--{self.name} cannot express the layout of {value.type}; {advice}"
                    )
        super().rewrite(op)

    def rewrite_function(self, function: ir.OpView) -> None:
        if is_kernel(function) or any(isinstance(op, _ROW_OPS) for op in walk(function)):
            foreign = set()
            compute_in_f32(function, constants=False)
        else:
            foreign = {op.result for op in walk(function) if _is_elementwise(op)}
        results = {value for op in walk(function, *DECOMPOSED_NAMES) for value in decompose(op)}
        expand_pools(function)
        program = [op for op in walk(function) if _is_row_op(op) and op.result not in foreign]
        _Lowering(function, program).run(results)
        lower_linears(function)
        for op in walk(function):
            for name in [name for name in op.attributes if name.startswith("norm.")]:
                del op.attributes[name]


def _is_refused(op: ir.OpView) -> bool:
    """Returns whether `op` is a norm op that has no lowering here."""
    is_lowered = isinstance(op, (*_ROW_OPS, ops.Linear)) or name_of(op) in DECOMPOSED_NAMES
    return isinstance(op, ops.NormOp) and not is_lowered


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _is_elementwise(op: ir.OpView) -> bool:
    on_tensors = len(op.results) == 1 and _is_tensor(op.result)
    return on_tensors and len(op.operands) > 0 and name_of(op).startswith(("arith.", "math."))


def _is_row_op(op: ir.OpView) -> bool:
    return isinstance(op, _ROW_OPS) or _is_elementwise(op)


def _looks_up(op: ir.OpView) -> bool:
    """Returns whether `op` reads other columns of its first operand, which no indexing map can express."""
    return isinstance(op, ops.Gather) or (isinstance(op, ops.Broadcast) and "group_size" in op.attributes)


def _is_table(value: ir.Value) -> bool:
    return any(map(ops.is_table, value.uses))


class _Lowering:
    """Gives each value that must exist as a tensor one `linalg.generic`, which computes the rest inline.

    A broadcast so becomes an indexing map, and each generic takes its sizes from the tensors that it reads.
    That keeps a broadcast right when CSE has shared it between rows of different dynamic sizes.
    """

    def __init__(self, function: ir.OpView, program: list[ir.OpView]) -> None:
        # By result, since an op's hash changes with its operands.
        self._pending = {op.result: op for op in program}
        self._erase_unused()
        # Only a kernel's arguments are known to share their dynamic sizes.
        arguments = body_of(function).arguments if is_kernel(function) else ()
        self._implied = [value for value in arguments if users(value) and not _is_table(value)]

    def run(self, results: set[ir.Value]) -> None:
        """Lowers the program. `results` stay tensors, so that later layers do not recompute earlier ones."""
        stored = [op for op in self._pending.values() if op.result in results or self._needs_tensor(op)]
        for op in stored:
            with before(op):
                lowered = self._reduce(op) if isinstance(op, _REDUCING) else self._map([op.result])
            del self._pending[op.result]
            replace(op, [lowered])
        self._erase_unused()

    def _erase_unused(self) -> None:
        for op in list(reversed(self._pending.values())):
            if users(op.result):
                continue
            scalars = {producer(operand, "arith.constant") for operand in op.operands}
            del self._pending[op.result]
            op.operation.erase()
            for scalar in scalars:
                if scalar is not None and not users(scalar.result):
                    scalar.operation.erase()

    def _needs_tensor(self, op: ir.OpView) -> bool:
        readers = users(op.result)
        if isinstance(op, _REDUCING) or not all(map(self._is_pending, readers)):
            return True
        if any(_looks_up(reader) and reader.operands[0] == op.result for reader in readers):
            return True
        # Inline, a value such as rstd would be computed again for every element of its row.
        is_repeated = _is_elementwise(op) and any(isinstance(reader, ops.Broadcast) for reader in readers)
        return is_repeated and self._tells_its_sizes(op.result)

    def _tells_its_sizes(self, value: ir.Value) -> bool:
        reached = self._reached([value])
        dynamic = [axis for axis, size in enumerate(shape_of(value.type), -value.type.rank) if size is None]
        return all(any(self._size_sources(reached, axis)) for axis in dynamic)

    def _is_pending(self, op: ir.OpView) -> bool:
        return any(result in self._pending for result in op.results)

    def _map(self, values: Sequence[ir.Value], function: Callable[..., Value] = lambda x: x) -> ir.Value:
        """Builds a tensor shaped like the first of `values`, by applying `function` to their elements."""
        like, reached = values[0], self._reached(values)
        inputs = [value for value in reached if _is_tensor(value) and value not in self._pending]

        def body(known: dict[ir.Value, ir.Value], _: ir.Value) -> ir.Value:
            return function(*(Value(self._element(value, known, like.type.rank)) for value in values)).ir

        output = tensor.empty(self._sizes(like, reached), like.type.element_type)
        return generic(shape_of(like.type), inputs, output, body)

    def _reduce(self, op: ops.NormOp) -> ir.Value:
        if isinstance(op, ops.SumRows):
            return sum_rows(self._map(list(op.operands)), op.result.type)
        reduction = REDUCTIONS[op.option("kind")]
        return reduce_terms(self._map(list(op.operands), reduction.term), reduction, op.option("group_size"))

    def _reached(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """Returns the values whose own element is read or computed on the way to an element of `values`."""
        seen: dict[ir.Value, None] = {}

        def visit(value: ir.Value) -> None:
            if value not in seen:
                seen[value] = None
                if (op := self._pending.get(value)) is not None:
                    for operand in list(op.operands)[_looks_up(op) :]:
                        visit(operand)

        for value in values:
            visit(value)
        return list(seen)

    def _element(self, value: ir.Value, known: dict[ir.Value, ir.Value], loops: int) -> ir.Value:
        """Builds one element of `value` from the `known` elements of other values."""
        if value not in known and (op := self._pending.get(value)) is not None:
            operands = [self._element(each, known, loops) for each in list(op.operands)[_looks_up(op) :]]
            if _looks_up(op):
                known[value] = _look_up(op, loops, *operands)
            elif isinstance(op, ops.Broadcast):
                known[value] = operands[0]
            elif isinstance(op, ops.Column):
                (column,) = place(shape_of(value.type), loops)
                known[value] = arith.index_cast(value.type.element_type, column.ir)
            else:
                scalar = clone_with(op, operands)
                scalar.result.set_type(value.type.element_type)
                known[value] = scalar.result
        return known.get(value, value)

    def _sizes(self, value: ir.Value, reached: Sequence[ir.Value]) -> list[Size]:
        def dynamic_size(axis: int) -> ir.Value:
            for source, group in self._size_sources(reached, axis):
                size = Value(tensor.dim(source, index(source.type.rank + axis).ir))
                return (size * group if group else size).ir
            raise IRError.at(
                value.owner, f"cannot tell the dynamic sizes of {value.type}: outside a kernel there is no x"
            )

        shape = shape_of(value.type)
        return [dynamic_size(axis) if size is None else size for axis, size in enumerate(shape, -len(shape))]

    def _size_sources(self, reached: Sequence[ir.Value], axis: int) -> Iterator[tuple[ir.Value, int | None]]:
        """Yields the tensors that give the size of `axis`, best first, each with a group size as factor."""
        yield from ((value, None) for value in reached if value not in self._pending and _spans(value, axis))
        for op in (self._pending[value] for value in reached if value in self._pending):
            if (
                _looks_up(op)
                and len(op.operands) == 1
                and _spans(op.operands[0] if axis < -1 else op.result, axis)
            ):
                yield op.operands[0], op.option("group_size") if axis == -1 else None
        yield from ((value, None) for value in self._implied if _spans(value, axis))


def _spans(value: ir.Value, axis: int) -> bool:
    """Returns whether `value` has `axis`, counted from the end, and is not repeated along it."""
    return _is_tensor(value) and value.type.rank >= -axis and shape_of(value.type)[axis] != 1


def _look_up(op: ops.NormOp, loops: int, position: ir.Value | None = None) -> ir.Value:
    """Returns the current element of a gather, or of a broadcast by groups."""
    source = op.operands[0]
    row, column = place(shape_of(source.type), loops)[:-1], place(shape_of(op.result.type), loops)[-1]
    if position is not None:
        wanted = Value(arith.index_cast(ir.IndexType.get(), position))
        row = [select(wanted < 0, 0, wanted).minimum(Value(tensor.dim(source, index(0).ir)) - 1)]
    if isinstance(op, ops.Gather):
        column = columns.apply(op.option("columns"), column)
    else:
        column //= op.option("group_size")
    return tensor.extract(source, [each.ir for each in (*row, column)])
