"""A decomposed kernel, and what scheduling and emission need to know about it."""

import math
from collections.abc import Iterable

from norm_mlir.dialect import elementwise, ops
from norm_mlir.dialect.bindings import ir
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.rewriting import body_of, name_of, producer, symbol_of, users
from norm_mlir.dialect.sizes import ceil_div
from norm_mlir.dialect.types import (
    CODES,
    E4M3,
    E8M0,
    FLOATS,
    INTEGERS,
    PARTIAL_SUMS,
    SCALAR,
    Shape,
    Tensor,
    broadcasts_to,
    format_shape,
    is_argument,
    is_supported,
    per_row,
    run_of,
    shape_of,
    with_rank,
)
from norm_mlir.dialect.values import element_of
from norm_mlir.passes.kernels import PARTS, require_decomposed

OPTIONAL = "norm.optional"
"""On a kernel's result: the caller may pass a null pointer for it, and then it is not stored."""

_COMPUTED = {"f32", *(element.name for element in INTEGERS)}
_MOVED = {*_COMPUTED, *(element.name for element in FLOATS)}
_ELEMENTS_OF = {
    "arith.extf": _MOVED,
    "arith.select": _MOVED,
    "arith.bitcast": {*_MOVED, E8M0.name, E4M3.name},
    "arith.truncf": {*_MOVED, *(element.name for element in CODES)},
}
"""The ops that may touch more than f32 and integers."""


class RowProgram:
    """Each value has a *grain*: one element for the row, for each group of columns, or for each column."""

    def __init__(self, function: ir.OpView, pass_name: str) -> None:
        self.name = symbol_of(function)
        if len(function.regions[0].blocks) != 1:
            raise IRError.at(function, "a kernel must have a single block")
        if PARTS in function.attributes:
            raise IRError.at(function, f"this takes one row program, but @{self.name} is a joint kernel")
        *self.ops, terminator = body_of(function).operations
        require_decomposed(function, pass_name)
        for op in self.ops:
            check_row_op(op, pass_name)
        self.inputs = list(body_of(function).arguments)
        self.outputs = list(terminator.operands)
        takes_all = all(is_argument(value.type) for value in self.inputs)
        if not (takes_all and self.outputs and all(is_supported(value.type) for value in self.outputs)):
            raise IRError.at(function, f"a kernel maps ranked tensors to ranked tensors, not {function.type}")
        self.input_types = tuple(map(Tensor.of, self.inputs))
        self.output_types = tuple(map(Tensor.of, self.outputs))
        marks = function.attributes.get("res_attrs", ())
        self.optional = tuple(position for position, mark in enumerate(marks) if OPTIONAL in mark)
        every_reduction = [op for op in self.ops if isinstance(op, ops.Reduce)]
        self.reductions = [op for op in every_reduction if not op.option("group_size")]
        """Those over whole rows, which end a pass."""
        self.slices = [op for op in self.ops if _resizes(op)]
        """The gathers from an input whose row length is not the kernel's, which no result can alias."""
        self.gathers = [op for op in self.ops if isinstance(op, ops.Gather) and not _resizes(op)]
        """The other gathers, for which a row must stay in the registers of one wave."""
        self.resized = self._find_resized()
        """The inputs that `slices` read."""
        self.tables = self._find_tables()
        """The inputs whose rows are picked by position."""
        self.stores = {i: op for i, value in enumerate(self.outputs) if (op := producer(value, "norm.store"))}
        """The stores into caches, by the position of their result."""
        self.caches = self._find_caches()
        """For each such result, the input whose place it takes."""
        self.pooled = self._find_pooled()
        """The inputs that hold a statistic of each row, of which a row reads those of its whole group."""
        self.sums = [op for op in self.ops if isinstance(op, ops.SumRows)]
        """Sums over rows, each of which the kernel leaves in a workspace."""
        self.adds_slices = any(op.option("kind") == "sum" for op in self.reductions)
        """Whether this is the kernel that finishes such sums. Its rows are the columns of workspaces."""
        whole = [op.operands[0] for op in (*every_reduction, *self.sums, *self.stores.values())]
        whole = whole or self.outputs
        self.shape: Shape = max(
            (shape_of(value.type) for value in whole), key=lambda shape: shape[-1:] != (1,)
        )

        self._leaves = {value: frozenset([position]) for position, value in enumerate(self.inputs)}
        self._depth = dict.fromkeys(self.inputs, 0)
        self._grain = {value: int(self._spans_row(value)) for value in self.inputs}
        self._grouped: set[ir.Value] = set()
        for op in self.ops:
            self._analyse(op)
        self.groups = sorted({grain for grain in self._grain.values() if grain > 1})
        self.used = self.leaves(self.outputs)
        self.x = self._find_x(function)
        self.summed = self._find_summed()
        """The leading axes that the sums run over. Without sums it is None."""

    def _find_summed(self) -> tuple[int, ...] | None:
        if not self.sums:
            return None
        shape = self.sums[0].sum_shape
        for op in self.sums:
            if op.sum_shape != shape or any(name_of(user) != "func.return" for user in users(op.result)):
                raise IRError.at(op, "a kernel's partial sums must have one shape, and can only be returned")
        padded = with_rank(shape, len(self.shape))
        return tuple(axis for axis, size in enumerate(padded[:-1]) if size == 1)

    def _find_tables(self) -> list[int]:
        for op in filter(ops.reads_table, self.gathers):
            if op.operands[0] not in self.inputs or not all(map(ops.is_table, op.operands[0].uses)):
                raise IRError.at(op, "a table must be an argument of the kernel that serves as nothing else")
        return [position for position, value in enumerate(self.inputs) if any(map(ops.is_table, value.uses))]

    def _find_caches(self) -> dict[int, int]:
        for op in (op for op in self.ops if isinstance(op, ops.Store)):
            readers = [name_of(use.owner) for use in op.result.uses]
            if op.operands[1] not in self.inputs or readers != ["func.return"]:
                raise IRError.at(
                    op, "a cache must be an argument of the kernel, and be returned once, unread"
                )
            if any(isinstance(other, ops.SumRows) for other in self.ops):
                raise IRError.at(op, "a kernel that sums over rows cannot store into a cache")
        return {position: self.inputs.index(op.operands[1]) for position, op in self.stores.items()}

    def _find_pooled(self) -> list[int]:
        pooled = {value: op for op in self.ops if isinstance(op, ops.Pool) for value in op.operands}
        for value, op in pooled.items():
            if value not in self.inputs:
                raise IRError.at(op, "a kernel can only pool its arguments; run --norm-split-sums first")
            if not all(isinstance(user, ops.Pool) for user in users(value)):
                raise IRError.at(op, "an argument that is pooled can serve as nothing else")
        return sorted(map(self.inputs.index, pooled))

    def _find_resized(self) -> list[int]:
        for op in self.slices:
            if op.operands[0] not in self.inputs or not all(map(_resizes, users(op.operands[0]))):
                raise IRError.at(op, "rows of another length must be an argument that only gathers read")
        return sorted({self.inputs.index(op.operands[0]) for op in self.slices})

    def _shape_as_read(self, position: int) -> Shape:
        """Returns an input's shape, with the kernel's row length if it is read through `slices`."""
        shape = shape_of(self.inputs[position].type)
        return (*shape[:-1], *self.shape[-1:]) if position in self.resized else shape

    def _spans_row(self, value: ir.Value) -> bool:
        shape = shape_of(value.type)
        return bool(shape) and (shape[-1] != 1 or self.shape[-1:] == (1,))

    def _analyse(self, op: ir.OpView) -> None:
        operands = read_by(op)
        depths = [self._depth[operand] for operand in operands]
        grains = {self._grain[operand] for operand in operands} - {0}
        group = op.option("group_size") if isinstance(op, ops.Reduce | ops.Broadcast) else None
        if isinstance(op, ops.Reduce):
            expected, grain = {1}, group or 0
            depths[0] += not group  # A variance needs its centre only once the pass is over.
        elif isinstance(op, ops.Gather | ops.Column | ops.SumRows | ops.Store) or group:
            expected, grain = {group or 1}, 1
        else:
            grain = max(grains, default=0)
            expected = {grain}
        after_groups = any(operand in self._grouped for operand in operands)
        if not grains <= expected or (isinstance(op, ops.Gather) and after_groups):
            raise IRError.at(op, "cannot mix values for groups of one size with other columns here")
        if grain > 1 or (grain and after_groups):
            self._grouped.add(op.result)
        self._grain[op.result] = grain
        self._depth[op.result] = max(depths, default=0)
        self._leaves[op.result] = frozenset(self.leaves(operands))

    def _find_x(self, function: ir.OpView) -> int:
        """The input that gives the kernel its shape, after checking that everything fits that shape."""
        rows = [op.operands[0] for op in self.ops if isinstance(op, ops.Reduce | ops.SumRows | ops.Store)]
        rows += [op.result for op in (*self.gathers, *self.slices)]
        layout = PARTIAL_SUMS if self.adds_slices else None
        elsewhere = [op.result for op in (*self.sums, *self.stores.values())]
        read = [i for i in self.used if i not in self.tables]
        computed = (i for i in read if not all(isinstance(user, ops.Store) for user in users(self.inputs[i])))
        inputs = [self.input_types[i] for i in computed]
        fits = (
            all(shape_of(value.type) == self.shape for value in rows)
            and all(broadcasts_to(self._shape_as_read(i), self.shape) for i in read)
            and all(self.input_types[i].shape == per_row(self.shape) for i in self.pooled)
            and all(
                input.element.name in _MOVED and input.layout in (layout, SCALAR.layout) for input in inputs
            )
            and all(
                shape_of(value.type) == self._shape_at(self.output_grain(value))
                and Tensor.of(value).layout != PARTIAL_SUMS
                for value in self.outputs
                if value not in elsewhere
            )
        )
        if not (self.shape and self.shape[-1] != 0 and fits and self.streamed):
            raise IRError.at(
                function,
                f"a kernel on rows of {format_shape(self.shape)} needs an input of that shape, not only "
                "constants and broadcasts, and its other inputs must broadcast to it",
            )
        return min(self.streamed, key=self.resized.__contains__)

    def _shape_at(self, grain: int) -> Shape:
        if self.adds_slices:
            return self.shape[:-1]
        length = self.shape[-1] if self.shape else None
        return (*self.shape[:-1], length and ceil_div(length, grain)) if grain else per_row(self.shape)

    def grain(self, value: ir.Value) -> int:
        """The columns that share an element of `value`; 0 if the whole row does."""
        return self._grain[value]

    def output_grain(self, value: ir.Value) -> int:
        """The same for `value` in memory, where one that is only broadcast takes its full size."""
        return self._grain[value] or int(shape_of(value.type) == self.shape)

    def varies(self, value: ir.Value) -> bool:
        return self._grain[value] > 0

    def depth(self, value: ir.Value) -> int:
        """How many passes over the row must end before `value` can be computed."""
        return self._depth[value]

    def leaves(self, values: Iterable[ir.Value]) -> list[int]:
        """The positions of the inputs that `values` depend on."""
        return sorted(frozenset().union(*(self._leaves[value] for value in values)))

    @property
    def passes(self) -> int:
        """Passes over a row that is not held in registers: one a round of reductions, and one to store."""
        return 1 + max(map(self.depth, self.outputs))

    @property
    def kept(self) -> int:
        """How many values for each column outlive a reduction, and so stay in registers in a resident row."""
        streamed = set(self.streamed)
        carried = {
            operand
            for op in self.ops
            if not isinstance(op, ops.Reduce)
            for operand in op.operands
            if self.varies(operand) and self.depth(operand) < self.depth(op.result)
        }
        return sum(bool(streamed & self._leaves[value]) for value in carried)

    @property
    def streamed(self) -> list[int]:
        """The inputs of x's shape, which come from memory; the others are shared by rows and stay cached."""
        # Outside a rope, a shorter row holds a value for each channel, which is no traffic to speak of.
        runs = [i for i in self.resized if not self.gathers and run_of(self.input_types[i].shape, self.shape)]
        others = (*self.tables, *self.pooled, *runs)
        return [i for i in self.used if self._shape_as_read(i) == self.shape and i not in others]

    @property
    def streamed_outputs(self) -> list[int]:
        """The outputs of x's shape that are always stored."""
        whole = (i for i, output in enumerate(self.output_types) if output.shape == self.shape)
        skipped = (*self.optional, *self.stores)
        return [i for i in whole if i not in skipped and self.output_types[i].layout != PARTIAL_SUMS]

    @property
    def roles(self) -> tuple[ops.Role, ...]:
        """The role of each input in the whole kernel. A weight as large as x is streamed like x."""
        roles = dict.fromkeys(self.caches.values(), ops.Role.DESTINATION)
        roles |= {i: ops.Role.SCALAR if self.input_types[i] == SCALAR else ops.Role.SHARED for i in self.used}
        roles |= dict.fromkeys(self.streamed, ops.Role.STREAMED)
        roles |= {position: ops.Role.POOLED for position in self.pooled if position in roles}
        roles |= {position: ops.Role.TABLE for position in self.tables if position in roles}
        return tuple(roles.get(position, ops.Role.UNUSED) for position in range(len(self.inputs)))

    def follows_sums(self, position: int) -> bool:
        """Whether an input differs between the rows that are summed together."""
        padded = with_rank(shape_of(self.inputs[position].type), len(self.shape))
        return any(padded[axis] != 1 for axis in self.summed or ())

    @property
    def output_grains(self) -> tuple[int, ...]:
        return tuple(map(self.output_grain, self.outputs))

    @property
    def whole_groups(self) -> list[int]:
        """The group sizes that must divide the row. Only a static row can end in part of a group."""
        return [group for group in self.groups if (self.shape[-1] or 0) % group == 0]

    @property
    def length_multiple(self) -> int:
        """What a row's length must be a multiple of, to hold whole groups and whole bytes of codes."""
        return math.lcm(*self.whole_groups, *(output.element.per_byte for output in self.output_types))


def read_by(op: ir.OpView) -> list[ir.Value]:
    """Returns the operands that a kernel reads to compute `op`, which are all but a store's cache."""
    return [op.operands[0], op.operands[2]] if isinstance(op, ops.Store) else list(op.operands)


def _resizes(op: ir.OpView) -> bool:
    is_plain = isinstance(op, ops.Gather) and not ops.reads_table(op)
    return is_plain and shape_of(op.operands[0].type)[-1] != shape_of(op.result.type)[-1]


def check_row_op(op: ir.OpView, pass_name: str) -> None:
    """Refuses an op that a row program cannot hold."""
    name = name_of(op)
    if isinstance(op, ops.Linear):
        raise IRError.at(op, f"--{pass_name} needs a bare product here; run --norm-decompose first")
    if isinstance(op, ops.SumRows) and not op.is_partial:
        raise IRError.at(op, f"--{pass_name} needs partial sums here; run --norm-split-sums first")
    if isinstance(op, ops.TileOp | ops.Modifier):
        raise IRError.at(op, f"--{pass_name} needs attention to be split; run --norm-split-sums first")
    if isinstance(op, ops.NormOp):
        return
    elements = [str(element_of(value.type)) for value in (*op.operands, *op.results)]
    is_scalar = name == "arith.constant" and not isinstance(op.result.type, ir.ShapedType)
    if not (is_scalar or name in elementwise.NAMES) or not set(elements) <= _ELEMENTS_OF.get(name, _COMPUTED):
        raise IRError.at(op, f"a row program cannot hold '{name}' on {', '.join(dict.fromkeys(elements))}")
