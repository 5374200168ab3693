"""norm_mlir.norm: builders, accessors, and running passes."""

import inspect
from dataclasses import dataclass

import pytest
from harness import assert_within_tolerance, inputs_for, one_op
from torch_mlir import ir
from torch_mlir.dialects import func

import norm_mlir
from norm_mlir import NormError, norm
from norm_mlir.dialect import ops

X, W, ROW = "tensor<?x64xbf16>", "tensor<64xbf16>", "tensor<?x1xf32>"
RMSNORM = one_op("rmsnorm", ["?x64xbf16", "64xbf16"], ["?x64xbf16"], "eps = 0.5 : f32")


@pytest.fixture
def arguments():
    """Opens a function, and gives a maker of its arguments by their types."""
    with norm.session():
        module = ir.Module.create()
        block = func.FuncOp("f", ([], []), ip=ir.InsertionPoint(module.body)).add_entry_block()
        with ir.InsertionPoint(block):
            yield lambda *types: [block.add_argument(ir.Type.parse(t), ir.Location.unknown()) for t in types]


def test_every_op_that_people_write_is_public():
    written = {op.__name__ for op in (*ops.LAYER_OPS, *ops.MODIFIERS, ops.Broadcast)}
    assert written == {name for name in norm.__all__ if hasattr(getattr(norm, name), "OPERATION_NAME")}


def test_a_built_function_runs():
    with norm.session():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):

            @func.func(*map(ir.Type.parse, (X, X, W)))
            def f(x, residual, weight):
                y = norm.RMSNorm(
                    norm.FusedAdd(x, residual=residual), weight=weight, eps=1e-6, weight_offset=1
                )
                quant = norm.Quant(y, qmax=100, q=ir.Type.parse("tensor<?x64xi8>"), scale=ir.Type.parse(ROW))
                return quant.q, quant.scale

    text = str(module)
    assert "SegmentSizes" not in text and "weight_offset = 1.0" in text
    inputs = inputs_for(text)
    results = norm_mlir.compile(module, "cpu")["f"](*inputs)
    assert_within_tolerance(text, inputs, results)
    assert abs(results[0]).max() == 100


def test_accessors_give_none_or_the_default_for_what_is_left_out():
    module = norm.parse(RMSNORM)
    function, op = norm.walk(module, "func.func", "norm.rmsnorm")
    assert (
        isinstance(op, norm.RMSNorm) and [op.x, op.weight] == list(function.arguments) and op.y == op.result
    )
    assert (op.bias, op.rstd, op.eps, op.weight_offset, op.round_before_weight) == (None, None, 0.5, 0, None)


def test_attributes_can_be_set_and_a_bad_value_changes_nothing():
    module = norm.parse(RMSNORM)
    (op,) = norm.walk(module, "norm.rmsnorm")
    with norm.session():
        op.eps, op.weight_offset, op.round_before_weight = 2, 1.0, ir.F16Type.get()
        op.weight_offset = None
        for value, message in (
            (-1, "at least 0"),
            (None, "needs the attribute 'eps'"),
            ("2", "must be an f32"),
        ):
            with pytest.raises(NormError, match=message):
                op.eps = value
    assert "{eps = 2.000000e+00 : f32, round_before_weight = f16}" in str(module)


def test_attention_takes_a_list_of_modifiers(arguments):
    q, lengths, sinks = arguments("tensor<?x1x4x32xf16>", "tensor<?xi32>", "tensor<4xf32>")
    modifiers = [norm.Lengths(lengths), norm.Sinks(sinks=sinks)]
    op = norm.Attention(q, q, q, modifiers, causal=True, window=8, lse=ir.Type.parse("tensor<?x1x4xf32>"))
    assert op.modifiers == [each.modifier for each in modifiers] and op.out.type == q.type
    assert (op.causal, op.window, op.align, op.scale, op.lse.result_number) == (True, 8, "last", None, 1)
    plain = norm.Attention(q, q, q, causal=False)
    assert (plain.causal, plain.modifiers, len(plain.attributes)) == (False, [], 0)


def test_an_affine_map_is_an_attribute(arguments):
    x, angles = arguments(X, "tensor<?x32xf32>")
    pairs = ir.AffineMap.get(1, 0, [ir.AffineDimExpr.get(0) % 32])
    op = norm.Turn(x, cos=angles, sin=angles, cos_columns=pairs, sin_columns=pairs)
    assert (op.cos_columns, op.style, op.start) == (pairs, "half", 0)


def test_a_builder_shows_its_parameters():
    wanted = "(x, table, positions, *, style=None, y=None, loc=None, ip=None)"
    assert str(inspect.signature(norm.Rope)) == wanted


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, w: norm.RMSNorm(x), "missing a required .*argument: 'eps'"),
        (lambda x, w: norm.RMSNorm(x, eps=1, wieght=w), "unknown argument 'wieght'; did you mean 'weight'"),
        (lambda x, w: norm.RMSNorm(x, bias=w, eps=1), "has bias but no weight"),
        (lambda x, w: norm.RMSNorm(None, eps=1), "has no x"),
        (lambda x, w: norm.RMSNorm(w, x, eps=1), "'norm.rmsnorm' op weight must have x's row length"),
        (lambda x, w: norm.RMSNorm(x, 1.0, eps=1), "takes weight as a value .* not as float"),
        (lambda x, w: norm.RMSNorm(x, eps=[1]), "'eps' must be a number"),
        (lambda x, w: norm.RMSNorm(x, eps=1, y="f32"), "takes the result y as a type, not as str"),
        (lambda x, w: norm.LayerNorm(x, eps=1, rstd=ir.Type.parse(ROW)), "has rstd but no mean"),
        (lambda x, w: norm.Slice(x, start=0.5, step=1, y=x.type), "'start' must be a whole number"),
        (lambda x, w: norm.Rotate(x, style="halff"), "unknown style 'halff'; did you mean 'half'"),
        (lambda x, w: norm.Attention(x, x, x, w), "takes modifiers as a list"),
    ],
)
def test_a_bad_op_is_refused_and_not_left_behind(arguments, build, message):
    x, w = arguments(X, W)
    with pytest.raises(NormError, match=message):
        build(x, w)
    assert len(x.owner.operations) == 0


def test_a_builder_needs_the_session():
    module = norm.parse(RMSNORM)
    (op,) = norm.walk(module, "norm.rmsnorm")
    with pytest.raises(NormError, match=r"inside `with norm.session"):
        norm.Rows(op.x)
    with ir.Context(), pytest.raises(NormError, match=r"inside `with norm.session"):
        norm.Rows(op.x)


@dataclass(frozen=True)
class SetEps(norm.Pass):
    name = "set-eps"
    eps: float

    def rewrite(self, op):
        for each in norm.walk(op, "norm.rmsnorm"):
            each.eps = self.eps


def test_passes_run_in_order():
    module = norm.parse(RMSNORM)
    norm.run_passes(module, SetEps(4), "norm-fuse,func.func(norm-decompose)", "builtin.module(cse)")
    assert "4.000000e+00" in str(module) and "norm.reduce" in str(module)


def test_bad_pipeline_text_is_found_before_any_pass_runs():
    module = norm.parse(RMSNORM)
    for bad, message in (("norm-fuze", "did you mean 'norm-fuse'"), (SetEps, "an instance of Pass")):
        with pytest.raises(NormError, match=message):
            norm.run_passes(module, "norm-fuse", bad)
    assert "norm.kernel" not in str(module)


def test_bad_modules_are_refused():
    with pytest.raises(norm.IRError, match=r"<input>:3:13: error: 'norm.rmsnorm' op needs the attribute"):
        norm.parse(RMSNORM.replace("eps = 0.5 : f32", ""))
    with pytest.raises(NormError, match="must be MLIR text or bytecode, but is int"):
        norm.parse(1)
    with pytest.raises(NormError, match="must be an MLIR module, but is str"):
        norm.run_passes(RMSNORM, "cse")
    with pytest.raises(NormError, match="another MLIR context"):
        norm.run_passes(ir.Module.parse("", ir.Context()), "cse")
