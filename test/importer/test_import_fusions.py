"""Elementwise neighbours are raised with their site, and --norm-fuse makes one kernel of both."""

import pytest
import torch
import torch.nn.functional as F
from fusions import FUSIONS, Fusion, agreement, llama, rms, rotate_half
from raised_ir import Function, execute, lowered, norm_ops

from norm_mlir.dialect.elementwise import is_elementwise
from norm_mlir.dialect.rewriting import name_of, symbol_of, walk
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.raising import Raise
from norm_mlir.torch import import_model
from norm_mlir.torch._import.importer import export, import_program

FREE = ("constant", "prim.", "view", "squeeze", "flatten", "permute", "split", "chunk", "slice", "_assert")


def work_left(module):
    """The ops of a fused `main` that would move memory."""
    (main,) = [each for each in walk(module.operation, "func.func") if symbol_of(each) == "main"]
    assert not any(map(is_elementwise, walk(main)))
    names = [name_of(op) for op in walk(main) if name_of(op).startswith(("torch.", "linalg.", "func.call"))]
    return [name.removeprefix("torch.aten.") for name in names if not any(part in name for part in FREE)]


@pytest.mark.parametrize("name", FUSIONS)
def test_a_fusion_is_one_kernel(name):
    fusion = FUSIONS[name]
    module = import_model(Function(fusion.function), fusion.inputs())
    kinds = [op.partition("(")[0].removeprefix("fused_") for op in norm_ops(module)]
    assert "_".join(kinds) == fusion.kernel
    assert agreement(execute(module, fusion.inputs()), fusion.function(*fusion.inputs())) >= 0.99
    assert work_left(module) == ["func.call"]


@pytest.mark.parametrize("name", ["gate_before", "norm_add_norm", "f32_residual"])
def test_from_linalg(name):
    fusion = FUSIONS[name]
    module = lowered(import_program(export(Function(fusion.function), fusion.inputs(), None, None)), "linalg")
    Raise().run(module.operation)
    Fuse().run(module.operation)
    assert work_left(module) == ["func.call"]


def through_a_product(x, w, matrix):
    y = llama(x, w)
    return y * (y @ matrix)


def reduced_outside(x, w):
    y = llama(x, w)
    return y, y.abs().sum(-1)


def across_a_transpose(matrix, w):
    y = llama(matrix.view(8, 8, -1), w)
    return y + y.transpose(0, 1)


def not_a_rotation(x, w):
    y = llama(x, w)
    return torch.cat((-y[..., :32], y[..., 32:]), -1)


LEFT = {
    "an operand comes from the result": (through_a_product, "mul.Tensor"),
    "nothing is saved": (reduced_outside, "abs"),
    "another row is read": (across_a_transpose, "add.Tensor"),
    "the halves are not swapped": (not_a_rotation, "cat"),
    "a larger result": (lambda x, q, w: llama(x, w)[:, :, None] * q, "mul.Tensor"),
    "no input has the kernel's shape": (lambda w, matrix: rms(w + matrix[:, :1]), "add.Tensor"),
    "a choice by integers": (lambda x, z: torch.where(z.int() > 0, rms(x), z), "gt"),
    "f64": (lambda x: rms(x).double() * 3, "mul"),
    "no site": (lambda x, z: F.silu(z) * rotate_half(x), "silu"),
}


@pytest.mark.parametrize("why", LEFT)
def test_left_outside(why):
    function, op = LEFT[why]
    inputs = Fusion(function, "").inputs()
    module = import_model(Function(function), inputs)
    assert agreement(execute(module, inputs), function(*inputs)) >= 0.99
    assert any(name.startswith(op) for name in work_left(module))


@pytest.mark.parametrize(
    ("name", "moved"),
    [
        ("gate_after", lambda x, z, w: (llama(x, w) * F.silu(z.float())).to(x.dtype)),
        ("gate_after", lambda x, z, w: llama(x, w) * (z / (1 + torch.exp(-z)))),
        ("scaled_residual", lambda x, r, w: (llama(t := r + x * torch.tensor([0.22]).to(x.dtype), w), t)),
    ],
    ids=["a rounding less", "roundings inside silu", "a rounded scalar"],
)
def test_a_moved_rounding_would_be_noticed(name, moved):
    inputs = FUSIONS[name].inputs()
    assert agreement(moved(*inputs), FUSIONS[name].function(*inputs)) < 0.98
