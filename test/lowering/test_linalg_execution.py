"""What --norm-to-linalg leaves, compiled by stock passes and judged against the reference."""

import ctypes
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from torch_mlir import runtime
from torch_mlir.execution_engine import ExecutionEngine

from norm_mlir._checking import check, random_inputs
from norm_mlir.dialect.bindings import PassManager, ir
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.reference import reference
from norm_mlir.dialect.rewriting import body_of, name_of, symbol_of, walk
from norm_mlir.dialect.types import Tensor
from norm_mlir.lowering.to_linalg import ToLinalg
from norm_mlir.passes.base import run_upstream
from norm_mlir.passes.decompose import Decompose
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.merge_reductions import MergeReductions
from norm_mlir.passes.schedule import AttachSchedule

VARIANTS = Path(__file__).parents[1].joinpath("inputs", "variants.mlir").read_text()
STAGES = {
    "unfused": [],
    "fused": [Fuse()],
    "scheduled": [Fuse(), Decompose(), MergeReductions(), AttachSchedule()],
}
# The one pass of torch-mlir's turns copies into loops, for want of MLIR's runner library.
TO_LLVM = """
    one-shot-bufferize{bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map},
    func.func(refback-munge-memref-copy),
    convert-linalg-to-loops, expand-strided-metadata, lower-affine, convert-scf-to-cf,
    arith-expand{include-bf16}, func.func(llvm-request-c-wrappers), convert-to-llvm,
    reconcile-unrealized-casts
"""

OPTIONS = """
func.func @llama(%x: tensor<?x?x?xbf16>, %w: tensor<?xbf16>) -> tensor<?x?x?xbf16> {
  %y = "norm.rmsnorm"(%x, %w) {eps = 1.0e-6 : f32, round_before_weight = bf16, weight_offset = 1.0 : f32}
      : (tensor<?x?x?xbf16>, tensor<?xbf16>) -> tensor<?x?x?xbf16>
  return %y : tensor<?x?x?xbf16>
}
func.func @heads(%x: tensor<?x4x133xf16>, %w: tensor<1x4x133xf32>, %b: tensor<1x4x133xf32>)
    -> tensor<?x4x133xf16> {
  %y = "norm.layernorm"(%x, %w, %b) {eps = 1.0e-5 : f32}
      : (tensor<?x4x133xf16>, tensor<1x4x133xf32>, tensor<1x4x133xf32>) -> tensor<?x4x133xf16>
  return %y : tensor<?x4x133xf16>
}
func.func @one_row(%x: tensor<?xf32>) -> (tensor<?xf32>, tensor<1xf32>) {
  %y, %rstd = "norm.rmsnorm"(%x) {eps = 0.0 : f32} : (tensor<?xf32>) -> (tensor<?xf32>, tensor<1xf32>)
  return %y, %rstd : tensor<?xf32>, tensor<1xf32>
}
func.func @one_column(%x: tensor<?x1xf32>, %w: tensor<1xf32>) -> tensor<?x1xf32> {
  %y = "norm.rmsnorm"(%x, %w) {eps = 0.5 : f32} : (tensor<?x1xf32>, tensor<1xf32>) -> tensor<?x1xf32>
  return %y : tensor<?x1xf32>
}
func.func @saturating(%x: tensor<?x96xf16>, %scale: tensor<f32>) -> tensor<?x96xi8> {
  %q = "norm.quant_static"(%x, %scale) : (tensor<?x96xf16>, tensor<f32>) -> tensor<?x96xi8>
  return %q : tensor<?x96xi8>
}
func.func @bounded(%x: tensor<?x96xf32>) -> (tensor<?x96xi8>, tensor<?x1xf32>) {
  %q, %scale = "norm.quant"(%x) {qmax = 7, amax_min = 2.5 : f32}
      : (tensor<?x96xf32>) -> (tensor<?x96xi8>, tensor<?x1xf32>)
  return %q, %scale : tensor<?x96xi8>, tensor<?x1xf32>
}
"""

TWO_BATCHES = """
!rows = tensor<?x?xf32>
func.func @two(%a: !rows, %b: !rows) -> (!rows, !rows) {
  %y = "norm.rmsnorm"(%a) {eps = 1.0e-6 : f32} : (!rows) -> !rows
  %z = "norm.rmsnorm"(%b) {eps = 1.0e-6 : f32} : (!rows) -> !rows
  return %y, %z : !rows, !rows
}
"""


class Lowered:
    def __init__(self, text, steps=(), cleanup=""):
        with session():
            module = parse(text)
            functions = {symbol_of(function): function for function in walk(module.operation, "func.func")}
            self.references = {name: reference(function) for name, function in functions.items()}
            self.inputs = {name: list(map(Tensor.of, body_of(f).arguments)) for name, f in functions.items()}
            self.outputs = {
                name: list(map(Tensor.of, list(body_of(f).operations)[-1].operands))
                for name, f in functions.items()
            }
            for step in steps:
                step.run(module.operation)
            if cleanup:
                run_upstream(cleanup, module.operation)
            ToLinalg().run(module.operation)
            lowered = str(module)
        with ir.Context():  # One that has never heard of the norm dialect.
            module = ir.Module.parse(lowered)
            PassManager.parse(f"builtin.module({TO_LLVM})").run(module.operation)
            self.engine = ExecutionEngine(module, opt_level=0)

    def __call__(self, name, *arguments):
        # A descriptor does not depend on its element type, so integers of the same size stand in.
        def descriptor(array):
            return runtime.get_ranked_memref_descriptor(array.view(f"i{array.itemsize}"))

        outputs = self.outputs[name]
        kinds = [type(descriptor(np.empty((1,) * len(t.shape), t.element.dtype))) for t in outputs]
        fields = [(f"result{position}", kind) for position, kind in enumerate(kinds)]
        results = type("Results", (ctypes.Structure,), {"_fields_": fields})()
        packed = [results, *map(descriptor, arguments)]
        self.engine.invoke(name, *(ctypes.pointer(ctypes.pointer(each)) for each in packed))
        return [
            runtime.ranked_memref_to_numpy([getattr(results, field)]).view(output.element.dtype)
            for (field, _), output in zip(fields, outputs)
        ]

    def check(self, name, arguments):
        results = self(name, *arguments)
        assert [result.shape for result in results] == [
            e.value.shape for e in self.references[name](arguments)
        ]
        verdicts = check(self.references[name], arguments, results)
        assert all(verdict.passed for verdict in verdicts), f"@{name}: {list(map(str, verdicts))}"
        return results


@pytest.fixture(scope="module", params=STAGES)
def lowered(request):
    return Lowered(VARIANTS + OPTIONS, STAGES[request.param])


def test_random_rows_meet_the_tolerance(lowered):
    for name, types in lowered.inputs.items():
        lowered.check(name, random_inputs(types, rows=13, columns=769, seed=0))


def test_special_rows_stay_in_their_row(lowered):
    for name in ("rmsnorm_add_dq", "layernorm_stats", "layernorm_add_sq", "bounded"):
        arguments = random_inputs(lowered.inputs[name], rows=5, columns=0, seed=1)
        for rows in (argument for argument in arguments if argument.ndim == 2):
            rows[0], rows[1, 7], rows[2, 7], rows[3] = 0, np.nan, np.inf, 0.3
        statistic = lowered.check(name, arguments)[1]
        assert np.isnan(statistic[1]) and np.isfinite(statistic[[0, 3, 4]]).all()


def test_a_zero_row_has_the_scale_one(lowered):
    x, weight = np.zeros((1, 8192), ml_dtypes.bfloat16), np.ones(8192, ml_dtypes.bfloat16)
    q, scale = lowered("rmsnorm_dq", x, weight)
    assert not q.any() and scale.tolist() == [[1]]


def test_codes_saturate_and_ties_go_to_even(lowered):
    x = np.resize(np.array([1000, -1000, np.inf, 0.5, 1.5, -2.5], np.float16), (1, 96))
    (q,) = lowered("saturating", x, np.ones((), np.float32))
    assert q[0, :6].tolist() == [127, -128, 127, 0, 2, -2]


def test_a_long_row_keeps_its_precision(lowered):
    lowered.check("one_row", [np.full(1 << 17, 0.3, np.float32)])


def test_an_empty_batch(lowered):
    assert lowered("one_column", np.ones((0, 1), np.float32), np.ones(1, np.float32))[0].shape == (0, 1)


@pytest.mark.parametrize(("steps", "cleanup"), [([], ""), ([Fuse(), Decompose()], "inline,cse")])
def test_norms_in_one_function_keep_their_own_sizes(steps, cleanup):
    generator = np.random.default_rng(0)
    arguments = [generator.standard_normal(shape, np.float32) for shape in [(2, 5), (7, 9)]]
    Lowered(TWO_BATCHES, steps, cleanup).check("two", arguments)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_imported_llama_goes_on_through_torch_mlir():
    import torch
    from zoo import ZOO

    from norm_mlir.torch import import_model

    make, inputs, sites, _ = ZOO["llama"]
    # torch-mlir cannot lower the attention mask's `aten.diff` until PyTorch has decomposed it.
    exported = torch.export.export(make(torch.bfloat16), inputs(torch.bfloat16)).run_decompositions()
    raised = str(import_model(exported))
    assert raised.count('"norm.rmsnorm"') == sites
    for stage in ("unfused", "fused"):
        with session():
            module = parse(raised)
            for step in (*STAGES[stage], ToLinalg()):
                step.run(module.operation)
            run_upstream("torchdynamo-export-to-torch-backend-pipeline", module.operation)
            run_upstream("torch-backend-to-linalg-on-tensors-backend-pipeline", module.operation)
            dialects = {name_of(op).split(".")[0] for op in walk(module.operation)}
            assert "linalg" in dialects and not dialects & {"norm", "torch", "torch_c"}
            assert len(walk(module.operation, "math.rsqrt")) == sites
