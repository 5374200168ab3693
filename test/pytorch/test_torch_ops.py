"""The custom ops, and the functions inside traced code."""

import io

import pytest
import torch
from torch.testing import assert_close
from torch_harness import kernels_run, on_each_device, randn
from torch_oracle import assert_matches, codes_of, quantized

from norm_mlir import NormError
from norm_mlir.torch import RMSNorm, layer_norm, rms_norm

kernel, kernel_out = torch.ops.norm_mlir.kernel.default, torch.ops.norm_mlir.kernel_out.default

IR = """
!rows = tensor<?x?x64xf32>
func.func @quantized(%x: !rows, %w: tensor<64xf32>) -> (tensor<?x?x64xi8>, tensor<?x?x1xf32>) {
  %y = "norm.rmsnorm"(%x, %w) {eps = 1.0e-6 : f32} : (!rows, tensor<64xf32>) -> !rows
  %q, %scale = "norm.quant"(%y) : (!rows) -> (tensor<?x?x64xi8>, tensor<?x?x1xf32>)
  return %q, %scale : tensor<?x?x64xi8>, tensor<?x?x1xf32>
}
"""


@on_each_device
def test_opcheck(device):
    inputs = [randn(2, 3, 64, device=device), randn(64, device=device)]
    outs = [torch.zeros_like(result) for result in kernel(IR, inputs, [])]
    for op, last in ((kernel, []), (kernel, [1, 0, 2]), (kernel_out, outs)):
        assert set(torch.library.opcheck(op, (IR, inputs, last)).values()) == {"SUCCESS"}


GROUPS = """
!rows = tensor<?x?xf32>
!codes = tensor<?x?xf4E2M1FN>
!scales = tensor<?x?xf32, "column_major">
func.func @groups(%k: tensor<i32>, %x: !rows) -> (!scales, !codes) {
  %ks = "norm.broadcast"(%k) : (tensor<i32>) -> tensor<?x?xi32>
  %gain = arith.sitofp %ks : tensor<?x?xi32> to !rows
  %y = arith.mulf %x, %gain : !rows
  %q, %scale = "norm.quant"(%y) {group_size = 32} : (!rows) -> (!codes, !scales)
  return %scale, %q : !scales, !codes
}
"""


@on_each_device
def test_any_kernel_gets_its_results(device):
    inputs = [torch.tensor(3, dtype=torch.int32, device=device), x := randn(5, 96, device=device)]
    with kernels_run() as kernels:
        scales, codes = kernel(GROUPS, inputs, [])
    assert (kernels, scales.stride()) == (["groups"], (1, 5))
    assert_matches((codes_of(codes), scales), quantized(3 * x, torch.float4_e2m1fn_x2, group=32))
    assert set(torch.library.opcheck(kernel, (GROUPS, inputs, [])).values()) == {"SUCCESS"}


def test_order_is_the_results_layout():
    inputs = [randn(2, 3, 64), randn(64)]
    for order, strides in 2 * [([], (192, 64, 1)), ([1, 0, 2], (64, 128, 1))]:
        results = kernel(IR, inputs, order)
        assert results[0].stride() == strides
        assert_close(tuple(results), rms_norm(*inputs, 1e-6, quant=torch.int8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, w: ("", [x, w], []), "ir must be one function"),
        (lambda x, w: (IR, [x], []), "takes 2 inputs, but got 1"),
        (lambda x, w: (IR, [x[0], w], []), r"inputs\[0\] must be tensor<.x.x64xf32>, but has 2 axes"),
        (lambda x, w: (IR, [x, w], [0, 0, 2]), r"order must .* but is \[0, 0, 2\]"),
        (lambda x, w: (IR, [x, w.requires_grad_()], []), r"inputs\[1\] needs a gradient"),
    ],
)
def test_bad_arguments_to_the_op(arguments, message):
    with pytest.raises(NormError, match=message):
        kernel(*arguments(randn(2, 3, 64), randn(64)))


@on_each_device
@pytest.mark.parametrize("backend", ["inductor", "norm_eager"])
def test_functions_compile_into_one_dynamic_graph(backend, device):
    def block(x, residual, weight, eps):
        y, _ = rms_norm(x, weight, eps, residual=residual, out=(None, residual))
        return layer_norm(y, weight, weight, eps, quant=torch.int8)

    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    for rows, eps, stance in ((3, 0.5, "default"), (9, 0.5, "fail_on_recompile"), (9, 0.125, "default")):
        x, residual, weight = (randn(*shape, device=device) for shape in ((rows, 64), (rows, 64), (64,)))
        expected, total = block(x, residual.clone(), weight, eps), x + residual
        with kernels_run() as kernels, torch.compiler.set_stance(stance):
            assert_close(compiled(x, residual, weight, eps), expected)
        assert kernels == ["add_rmsnorm", "layernorm_quant"]
        assert_close(residual, total)


def test_a_compiled_call_that_cannot_have_its_gradient_raises():
    compiled = torch.compile(lambda x: rms_norm(x, quant=torch.int8), backend="norm_eager")
    with pytest.raises(NormError, match="x needs a gradient"):
        compiled(randn(3, 64).requires_grad_())


def test_an_exported_module_survives_a_file():
    module, file = RMSNorm(64).requires_grad_(False), io.BytesIO()
    rows = {"x": {0: torch.export.Dim("rows")}}
    torch.export.save(torch.export.export(module, (randn(3, 64),), dynamic_shapes=rows), file)
    file.seek(0)
    with kernels_run() as kernels:
        y = torch.export.load(file).module()(x := randn(7, 64))
    assert kernels == ["rmsnorm"]
    assert_close(y, module(x))
