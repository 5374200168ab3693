"""Imports the part of an FX graph that the matcher can read into MLIR, and maps values back to nodes.

torch-mlir cannot import every graph that `torch.compile` makes. So only the ops that the matcher can read
are copied into a shadow graph, which takes whatever else they read and returns whatever else reads them.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Container
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.passes.shape_prop import TensorMetadata

from norm_mlir.dialect.bindings import fx_importer, ir
from norm_mlir.dialect.rewriting import body_of
from norm_mlir.passes.raising import TORCH_OPS, Unseen
from norm_mlir.torch._compile.symbolic_sizes import keep_dynamic_axes, name_row_lengths, static
from norm_mlir.torch._import.devices import SOURCES, node_importer

_aten = torch.ops.aten
ASSERTION = _aten._assert_tensor_metadata.default
READ_NO_ELEMENTS = (ASSERTION, _aten.sym_size.int, _aten.sym_stride.int, _aten.sym_numel.default)
_SPLITS = (_aten.split.Tensor, _aten.split_with_sizes.default, _aten.chunk.default, _aten.unbind.int)
_ON_COMPLEX = (_aten.view_as_complex.default, _aten.mul.Tensor, _aten.view_as_real.default)


class Shadow:
    """The readable ops of an FX graph as the MLIR `function`. Use it inside `context.session()`."""

    def __init__(self, graph: fx.Graph, context: ir.Context, left_out: Container[fx.Node] = ()) -> None:
        self.copied: dict[fx.Node, None] = {}
        """The nodes that the matcher sees, in order. All are pure."""
        for node in graph.nodes:
            if node in left_out:
                continue
            if _is_readable(node) or (node.target is operator.getitem and node.args[0] in self.copied):
                self.copied[node] = None
        shadow, originals = self._copy()
        self._nodes: dict[ir.Value, list[fx.Node]] = defaultdict(list)
        nodes = self._nodes

        class Recorder(node_importer()):  # type: ignore[misc]
            def bind_node_value(self, node: fx.Node, value: ir.Value, result_index: int = 0) -> None:
                super().bind_node_value(node, value, result_index)
                if node in originals:
                    nodes[value].append(originals[node])

        self._importer = fx_importer().FxImporter(context=context, graph_node_importer_cls=Recorder)
        self.function = self._importer.import_stateless_graph(shadow)
        # What the shadow returns may be read by any op, so a near miss must not blame `func.return`.
        *_, terminator = body_of(self.function).operations
        terminator.attributes["name"] = ir.StringAttr.get("elsewhere in the model")
        self.unseen = self._find_unseen(graph)

    def tensors(self, value: ir.Value) -> list[fx.Node]:
        """Returns the FX nodes that hold `value`. A result that is never taken from its tuple has none."""
        return [node for node in self._nodes[value] if isinstance(node.meta["val"], torch.Tensor)]

    def inputs_among(self, nodes: Container[fx.Node | None]) -> set[ir.Value]:
        """Returns the function's arguments that stand for these nodes."""
        arguments = body_of(self.function).arguments
        return {value for value in arguments if any(node in nodes for node in self._nodes[value])}

    def node(self, op: ir.OpView) -> fx.Node:
        return next(node for result in op.results for node in self._nodes[result])

    def _find_unseen(self, graph: fx.Graph) -> Unseen:
        """Finds the dependences through ops that were not copied, so that fusion makes no cycle."""
        values: dict[fx.Node, set[ir.Value]] = defaultdict(set)
        for value in self._nodes:
            for node in self.tensors(value):
                values[node].add(value)
        behind: dict[fx.Node, set[ir.Value]] = {}
        for node in graph.nodes:
            sources = () if node.target in READ_NO_ELEMENTS else node.all_input_nodes
            behind[node] = values[node] if node in self.copied else set().union(*(behind[n] for n in sources))
        return {
            value: behind[node] for node in graph.nodes if node not in self.copied for value in values[node]
        }

    def _copy(self) -> tuple[fx.Graph, dict[fx.Node, fx.Node]]:
        shadow = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in self.copied:
            for source in node.all_input_nodes:
                if source not in self.copied and source not in copies:
                    copies[source] = shadow.placeholder(f"input_{len(copies)}")
        for node in self.copied:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: _fixed(each, copies[each]))
            target, args = (_aten.view.default, args[:2]) if _is_plain_view(node) else (node.target, args)
            copies[node] = shadow.create_node("call_function", target, args, kwargs)
            copies[node].meta[SOURCES] = node.meta.get(SOURCES)
        for node, copy in copies.items():
            copy.meta["val"] = value = node.meta["val"]
            if isinstance(value, torch.Tensor):
                # The importer takes a symbolic size for dynamic even after a guard has fixed it.
                shape: Any = tuple(map(static, value.shape))
                copy.meta["tensor_meta"] = TensorMetadata(shape, value.dtype, False, (), None, False, {})
            elif isinstance(value, tuple | list) and copy.target in _SPLITS:
                copy.meta["val"] = [part.new_empty([*map(static, part.shape)]) for part in value]
        keep_dynamic_axes(shadow)
        name_row_lengths(shadow)
        shadow.output([copies[node] for node in self.copied if self._escapes(node)])
        return shadow, {copy: node for node, copy in copies.items()}

    def _escapes(self, node: fx.Node) -> bool:
        return any(user not in self.copied and user.target not in READ_NO_ELEMENTS for user in node.users)


def _fixed(node: fx.Node, copy: fx.Node) -> Any:
    return size if isinstance(size := static(node.meta["val"]), int) else copy


def _is_plain_view(node: fx.Node) -> bool:
    """Returns whether `node` is an `as_strided` that only reshapes, as in GroupNorm's decomposition."""
    if node.target is not _aten.as_strided.default or len(node.args) != 3 or node.kwargs:
        return False
    old, new = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return all(map(_is_packed, (old, new))) and statically_known_true(old.numel() == new.numel())


def _is_packed(tensor: torch.Tensor) -> bool:
    """Returns whether `tensor` is known to be contiguous, without adding a guard."""
    return all(
        statically_known_true(size == 1)
        or statically_known_true(stride == math.prod(tensor.shape[axis + 1 :]))
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride()))
    )


def _is_readable(node: fx.Node) -> bool:
    target = _aten.view.default if _is_plain_view(node) else node.target
    if not isinstance(target, torch._ops.OpOverload) or str(target).removesuffix(".default") not in TORCH_OPS:
        return False
    value = node.meta.get("val")
    results: Any = value if isinstance(value, tuple | list) else [value]
    if not results or not all(map(_is_importable, results)):
        return False
    if results is value and any(user.target is not operator.getitem for user in node.users):
        return False
    values: list[Any] = [source.meta.get("val") for source in node.all_input_nodes]
    tensors = [each for each in values if not isinstance(each, torch.SymInt | torch.SymFloat)]
    if not all(map(_is_importable, tensors)) or _has_complex_number(node):
        return False
    if any(each.is_complex() for each in (*results, *tensors)) and target not in _ON_COMPLEX:
        return False
    # The matcher would take a move between devices for a copy. Arithmetic may mix in a host scalar.
    elsewhere = [tensor for tensor in tensors if tensor.device != results[0].device]
    return not elsewhere or (len(elsewhere) < len(tensors) and all(tensor.ndim == 0 for tensor in elsewhere))


def _is_importable(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and value.dtype in fx_importer().TORCH_DTYPE_TO_MLIR_TYPE_ASM
        and (not value.is_complex() or (value.dtype == torch.complex64 and not value.is_conj()))
    )


def _has_complex_number(node: fx.Node) -> bool:
    return any(isinstance(argument, complex) for argument in (*node.args, *node.kwargs.values()))
