"""The custom ops `norm_mlir::kernel` and `norm_mlir::kernel_out`, and the backends' own for caches.

Their arguments describe the kernel fully, so a graph from a cache or a file needs only this module's import.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._execution.arrays import refuse_gradient
from norm_mlir.torch._execution.launch import Tensors, allocate, launch, launch_in_place

# `torch.library.custom_op` would wrap each call in several more layers of Python.
LIBRARY: Any = torch.library.Library("norm_mlir", "DEF")  # type: ignore[no-untyped-call]
# Any strides give the right result, but a compiler that moved the row's axis would cause a copy.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)
LIBRARY.define("kernel(str ir, Tensor[] inputs, int[] order) -> Tensor[]", tags=_TAGS)
LIBRARY.define("kernel_out(str ir, Tensor[] inputs, Tensor(a!)[] outs) -> ()", tags=_TAGS)
# The backends insert this after PyTorch's own transforms, none of which could take its schema.
LIBRARY.define("_kernel_in_place(str ir, Tensor(a!)[] inputs, int[] order) -> Tensor(a!)[]")

KERNEL_IN_PLACE: Any = torch.ops.norm_mlir._kernel_in_place.default
KERNEL: Any = torch.ops.norm_mlir.kernel.default
KERNEL_OUT: Any = torch.ops.norm_mlir.kernel_out.default


def define_with_autograd(schema: str, function: Callable[..., Any]) -> Any:
    """Defines and returns an op that is implemented by a function that applies an `autograd.Function`."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, function, "CompositeImplicitAutograd")
    # Under torch.func, the function has to be applied before the transform takes the call apart.
    LIBRARY.impl(name, function, "FuncTorchDynamicLayerFrontMode")
    return getattr(torch.ops.norm_mlir, name).default


def _kernel_out(ir: str, inputs: Tensors, outs: Tensors) -> None:
    if not outs:
        raise NormError("outs must have a tensor for each result, but is empty")
    launch(ir, inputs, (), outs)


def _without_gradients(op: Any) -> Callable[..., Any]:
    """Returns an autograd kernel that refuses gradients. PyTorch's default drops them with a warning."""

    def call(ir: str, inputs: Tensors, last: Sequence[Any]) -> Any:
        for name, tensors in (("inputs", inputs), ("outs", last if op is KERNEL_OUT else ())):
            for position, tensor in enumerate(tensors):
                refuse_gradient(f"{name}[{position}]", tensor)
                if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
                    raise NormError(f"{name}[{position}] has a tangent, which kernels do not carry forward")
        with torch._C._AutoDispatchBelowAutograd():
            return op(ir, inputs, last)

    return call


for _op, _real, _fake in ((KERNEL, launch, allocate), (KERNEL_OUT, _kernel_out, lambda *_: None)):
    LIBRARY.impl(_op, _real, "CompositeExplicitAutograd")
    LIBRARY.impl(_op, _without_gradients(_op), "Autograd")
    torch.library.register_fake(_op, _fake, lib=LIBRARY)

LIBRARY.impl(KERNEL_IN_PLACE, launch_in_place, "CompositeExplicitAutograd")
torch.library.register_fake(KERNEL_IN_PLACE, functools.partial(allocate, in_place=True), lib=LIBRARY)

# Inductor's generated code calls these in the ops' places: it has no name of ours in scope but the ops'.
KERNEL.undispatched, KERNEL_OUT.undispatched = launch, _kernel_out
