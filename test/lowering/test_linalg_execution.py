"""What --norm-to-linalg leaves, compiled by stock passes and judged against the reference."""

import ctypes
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from harness import backward, one_op
from linear_cases import case
from op_reference import as_function, examples
from torch_mlir import runtime
from torch_mlir.execution_engine import ExecutionEngine

from norm_mlir._measure.checking import check, random_inputs
from norm_mlir.dialect.bindings import PassManager, ir
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.diagnostics import IRError
from norm_mlir.dialect.ops import MODIFIERS
from norm_mlir.dialect.reference import Reference
from norm_mlir.dialect.rewriting import body_of, name_of, symbol_of, walk
from norm_mlir.dialect.types import CODES, Tensor
from norm_mlir.lowering.kinds import AttachSchedule
from norm_mlir.lowering.to_linalg import ToLinalg
from norm_mlir.passes.base import run_upstream
from norm_mlir.passes.decompose import Decompose
from norm_mlir.passes.fuse import Fuse
from norm_mlir.passes.merge_reductions import MergeReductions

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

FORMATS = "".join(
    f"""
func.func @{name}(%x: tensor<?x{length}xbf16>) -> (tensor<?x{length}x{codes}>, tensor<?x{scale}>) {{
  %y = "norm.rmsnorm"(%x) {{eps = 1.0e-6 : f32}} : (tensor<?x{length}xbf16>) -> tensor<?x{length}xf32>
  %q, %scale = "norm.quant"(%y) {{{options}}}
      : (tensor<?x{length}xf32>) -> (tensor<?x{length}x{codes}>, tensor<?x{scale}>)
  return %q, %scale : tensor<?x{length}x{codes}>, tensor<?x{scale}>
}}"""
    for name, length, codes, scale, options in [
        ("groups", 70, "i8", "10xf32", ""),
        ("partial_group", 70, "i8", "3xf32", "group_size = 32"),
        ("dynamic_groups", "?", "f8E4M3FN", "?xf32", "group_size = 16"),
        ("bounded_fp8", 96, "f8E4M3FNUZ", "1xf32", "amax_max = 1.0 : f32"),
        ("mxfp8", 96, "f8E5M2", "3xf8E8M0FNU", 'scale_rule = "floor"'),
        ("mxfp4", "?", "f4E2M1FN", "?xf8E8M0FNU", "group_size = 32"),
    ]
)

ROTARY = "".join(
    f"""
func.func @rope_{style}(%table: tensor<?x8xbf16>, %positions: tensor<?x1x1xi32>, %x: tensor<?x?x12xbf16>)
    -> (tensor<?x?x12xf32>, tensor<?x?x12xbf16>) {{
  %n = "norm.rmsnorm"(%x) {{eps = 1.0e-6 : f32}} : (tensor<?x?x12xbf16>) -> tensor<?x?x12xf32>
  %y = "norm.rope"(%n, %table, %positions) {{style = "{style}"}}
      : (tensor<?x?x12xf32>, tensor<?x8xbf16>, tensor<?x1x1xi32>) -> tensor<?x?x12xf32>
  %z = "norm.rotate"(%x) {{style = "{style}"}} : (tensor<?x?x12xbf16>) -> tensor<?x?x12xbf16>
  return %y, %z : tensor<?x?x12xf32>, tensor<?x?x12xbf16>
}}"""
    for style in ("half", "interleaved")
)

OTHER_LENGTHS = """
!t = tensor<?x?x12xf32>
func.func @f(%wide: tensor<?x?x24xf32>, %angles: tensor<?x1x4xbf16>) -> !t {
  %x = "norm.slice"(%wide) {start = 1, step = 2} : (tensor<?x?x24xf32>) -> !t
  %n = "norm.l2norm"(%x) {floor = 3.0 : f32, gain = 2.0 : f32} : (!t) -> !t
  %y = "norm.turn"(%n, %angles, %angles) {style = "deinterleaved", start = 4,
      cos_columns = affine_map<(c) -> (c mod 4)>, sin_columns = affine_map<(c) -> (c floordiv 2)>}
      : (!t, tensor<?x1x4xbf16>, tensor<?x1x4xbf16>) -> !t
  %z = "norm.rows"(%y) : (!t) -> !t
  return %z : !t
}"""

NEIGHBOURS = """
!t = tensor<?x?x72xbf16>
!batch = tensor<?x1x72xbf16>
func.func @modulated(%x: !t, %z: !t, %b: !batch) -> !t {
  %alpha = arith.constant 0.22 : bf16
  %alphas = "norm.broadcast"(%alpha) : (bf16) -> !t
  %branch = arith.mulf %x, %alphas fastmath<fast> : !t
  %sum = "norm.fused_add"(%branch, %z) : (!t, !t) -> !t
  %n = "norm.layernorm"(%sum) {eps = 1.0e-6 : f32} : (!t) -> !t
  %small = "norm.broadcast"(%alpha) : (bf16) -> !batch
  %gain = math.exp %small : !batch
  %gains = "norm.broadcast"(%gain) : (!batch) -> !t
  %shifts = "norm.broadcast"(%b) : (!batch) -> !t
  %y = math.fma %n, %gains, %shifts : !t
  return %y : !t
}
"""

DEQUANTISE = """
func.func @spread(%scale: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %wide = "norm.broadcast"(%scale) {group_size = 3} : (tensor<?x?xf32>) -> tensor<?x?xf32>
  return %wide : tensor<?x?xf32>
}
"""

MINIFLOATS = "|".join(codes.name for codes in CODES if codes.minifloat)


def before_the_casts(text):
    """Stock MLIR has no fp8 cast for a CPU, so the functions return what they would cast."""
    text = re.sub(rf"arith\.truncf(?= \S+ : f32 to ({MINIFLOATS})\b)", "arith.bitcast", text)
    return re.sub(rf"({MINIFLOATS})\b", "f32", text)


def stored(values, element):
    """Casts without saturating, as `arith.truncf` does, and packs 4-bit codes."""
    if not element.minifloat:
        return values.view(element.dtype)
    codes = values.view(np.float32).astype(element.dtype)
    return codes if element.per_byte == 1 else codes.view("u1")[..., ::2] | codes.view("u1")[..., 1::2] << 4


class Lowered:
    def __init__(self, text, steps=(), cleanup=""):
        with session():
            module = parse(text)
            functions = {symbol_of(function): function for function in walk(module.operation, "func.func")}
            self.references = {name: Reference(function) for name, function in functions.items()}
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
            module = ir.Module.parse(before_the_casts(lowered))
            PassManager.parse(f"builtin.module({TO_LLVM})").run(module.operation)
            self.engine = ExecutionEngine(module, opt_level=0)

    def __call__(self, name, *arguments):
        # A descriptor does not depend on its element type, so integers of the same size stand in.
        def descriptor(array):
            return runtime.get_ranked_memref_descriptor(array.view(f"i{array.itemsize}"))

        outputs = self.outputs[name]
        dtypes = [np.float32 if t.element.minifloat else t.element.dtype for t in outputs]
        kinds = [type(descriptor(np.empty((1,) * len(t.shape), dtype))) for t, dtype in zip(outputs, dtypes)]
        fields = [(f"result{position}", kind) for position, kind in enumerate(kinds)]
        results = type("Results", (ctypes.Structure,), {"_fields_": fields})()
        packed = [results, *map(descriptor, arguments)]
        self.engine.invoke(name, *(ctypes.pointer(ctypes.pointer(each)) for each in packed))
        return [
            stored(runtime.ranked_memref_to_numpy([getattr(results, field)]), output.element)
            for (field, _), output in zip(fields, outputs)
        ]

    def check(self, name, arguments):
        results = self(name, *arguments)
        for result, output, expected in zip(results, self.outputs[name], self.references[name](arguments)):
            assert result.shape == output.stored_shape(expected.value.shape)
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


@pytest.mark.parametrize("stage", STAGES)
def test_formats_and_groups(stage):
    lowered = Lowered(FORMATS, STAGES[stage])
    for name, types in lowered.inputs.items():
        (x,) = random_inputs(types, rows=5, columns=160, seed=0)
        x[1], x[2, :32], x[3, 40] = 0, 0, np.nan
        lowered.check(name, [x])


@pytest.mark.parametrize("stage", STAGES)
def test_rope_and_rotate(stage):
    lowered, generator = Lowered(ROTARY, STAGES[stage]), np.random.default_rng(0)
    table, x = (generator.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in [(9, 8), (4, 3, 12)])
    for name in lowered.inputs:
        lowered.check(name, [table, np.array([5, -2, 99, 1], np.int32).reshape(4, 1, 1), x])


@pytest.mark.parametrize("stage", STAGES)
def test_operands_with_rows_of_another_length(stage):
    wide, angles = map(np.random.default_rng(0).standard_normal, [(4, 3, 24), (4, 1, 4)])
    lowered = Lowered(OTHER_LENGTHS, STAGES[stage])
    lowered.check("f", [wide.astype(np.float32), angles.astype(ml_dtypes.bfloat16)])


@pytest.mark.parametrize("stage", STAGES)
def test_neighbours_round_as_in_a_kernel(stage):
    lowered, generator = Lowered(NEIGHBOURS, STAGES[stage]), np.random.default_rng(0)
    shapes = [(2, 5, 72), (2, 5, 72), (2, 1, 72)]
    lowered.check("modulated", [generator.standard_normal(s).astype(ml_dtypes.bfloat16) for s in shapes])


def test_groups_give_a_dynamic_row_its_length():
    scale = np.arange(8, dtype=np.float32).reshape(2, 4)
    assert np.array_equal(Lowered(DEQUANTISE)("spread", scale)[0], scale.repeat(3, axis=1))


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


@pytest.mark.parametrize("steps", [[], [Fuse(), Decompose()]])
@pytest.mark.parametrize(
    "text",
    [
        backward("layernorm", "?x?x3x20xf32", "3x20xf32", 2),
        backward("rmsnorm", "?x?x?xbf16", "?x1x?xf32", 1, "round_before_weight = bf16"),
    ],
    ids=["heads", "samples"],
)
def test_gradients(text, steps):
    lowered = Lowered(text, steps)
    lowered.check("f", random_inputs(lowered.inputs["f"], rows=70, columns=9, seed=0))


@pytest.mark.parametrize(
    ("operands", "result"),
    [
        (["?x3x?xbf16", "?x?xbf16", "?xf32"], "?x3x?xbf16"),
        (["1x300xi8", "1x300xf16"], "1x1xf32"),
        (["300xf16", "7x300xi8", "7xf16"], "7xf16"),
    ],
)
def test_linear(operands, result):
    lowered, generator = Lowered(one_op("linear", operands, [result])), np.random.default_rng(0)
    shapes = [(2, 3, 300), (7, 300), (7,)] if "?" in result else [each.shape for each in lowered.inputs["f"]]
    dtypes = [each.element.dtype for each in lowered.inputs["f"]]
    lowered.check(
        "f", [generator.uniform(-9, 9, shape).astype(dtype) for shape, dtype in zip(shapes, dtypes)]
    )


def test_each_op_is_lowered_or_refused_by_name():
    refused = set()
    for example in examples():
        with session():
            module = parse(as_function(example))
            try:
                ToLinalg().run(module.operation)
            except IRError as error:
                refused.add(re.search(r'"norm\.(\w+)"', example)[1])
                assert "--norm-to-linalg cannot express" in str(error)
            else:
                assert "norm." not in str(module)
    modifiers = {op.OPERATION_NAME.removeprefix("norm.") for op in MODIFIERS}
    with_workspaces = {"split_attention", "merge", "sum_rows"}
    assert refused == {"attention", "store", *modifiers, *with_workspaces}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["gate_up", "add_layernorm", "int8"])
def test_linear_with_its_neighbours(name, stage):
    text, arguments = case(name, 3, 64, 24)
    Lowered(text, STAGES[stage]).check("f", arguments)
