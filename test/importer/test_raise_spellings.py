"""Each spelling raises to the expected ops from all three forms of IR, and gives eager PyTorch's bits."""

import inspect
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from raised_ir import FORMS, Function, agreement, execute, lowered, norm_ops

from norm_mlir.dialect.diagnostics import listening
from norm_mlir.dialect.rewriting import name_of, walk
from norm_mlir.passes.raising import Raise
from norm_mlir.torch._import.importer import export, import_program

N, EPS = 48, 1e-3  # An eps this large changes the bits, and 1/48 is no f32.
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ROWS = (3, 5, N)
SHAPES = {
    "x": ROWS,
    "r": ROWS,
    "w": (N,),
    "b": (N,),
    "heads": (5, N),
    "per_row": (3, 5, 1),
    "smooth": (N,),
    "scale": (1,),
}


@dataclass
class Case:
    """The function's parameters name its inputs. `smooth` and `scale` are f32, and the rest `dtype`."""

    function: object
    ops: list
    remark: str = ""
    dtype: torch.dtype = BF16
    shapes: dict = field(default_factory=dict)
    forms: tuple = FORMS
    dynamic: bool = False

    def inputs(self):
        generator = torch.Generator().manual_seed(0)
        return tuple(
            (torch.rand(shape, generator=generator) + 0.5) / (40 if name == "scale" else 1)
            if name in ("smooth", "scale")
            else (torch.randn(shape, generator=generator) + 0.3).to(self.dtype)
            for name in inspect.signature(self.function).parameters
            for shape in [(SHAPES | self.shapes)[name]]
        )

    def imported(self):
        model, inputs = Function(self.function), self.inputs()
        leading = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
        dynamic = [leading if each.shape[:2] == ROWS[:2] else None for each in inputs]
        return import_program(export(model, inputs, None, (tuple(dynamic),) if self.dynamic else None))


def mean(x, axes=-1):
    return x.mean(axes, keepdim=True)


def rstd(x, axes=-1):
    return torch.rsqrt(mean(x.float().pow(2), axes) + EPS)


def rms(x, axes=-1):
    return x.float() * rstd(x, axes)


def centred(x):
    return x.float() - mean(x.float())


def llama(x, w):
    return w * rms(x).to(x.dtype)


def pre_norm(x, r, w):
    total = x + r
    return llama(total, w), total


def amax(v):
    return v.abs().amax(-1, keepdim=True)


def codes(scaled, least=-128, greatest=127):
    return scaled.round().clamp(least, greatest).to(torch.int8)


def per_row(v, scale_of=lambda v: amax(v) / 127):
    scale = scale_of(v)
    return codes(v / scale), scale


def by_inverse(v):
    largest = amax(v).clamp(min=1e-5)
    return codes(v * (127 / largest)), (largest / 127).squeeze(-1)


def fp8(scaled, dtype):
    return scaled.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def per_row_fp8(v, dtype, qmax=None):
    scale = amax(v) / (qmax or torch.finfo(dtype).max)
    return fp8(v / scale, dtype), scale


def bounded(v):
    largest = v.abs().max(-1)[0].float().clamp(max=2)
    scale = (largest / 448).clamp(min=1 / (448 * 512))[..., None]
    return fp8(v.float() / scale, E4M3), scale


def in_groups(v):
    groups = v.view(*v.shape[:-1], -1, 16)
    largest = groups.abs().amax(-1).clamp(1e-4)
    return (groups * (448 / largest.unsqueeze(-1))).to(E4M3).view(v.shape), largest / 448


def one_for_zero(v):
    scale = amax(v) / 127
    scale[scale == 0] = 1
    return scale


def one_unless_positive(v):
    largest = amax(v)
    return torch.where(largest > 0, largest / 127, 1.0)


def from_var_mean(x, w, b):
    variance, centre = torch.var_mean(x, -1, correction=0)
    return (x - centre[..., None]) / (variance + EPS).sqrt().unsqueeze(-1) * w + b


def two_norms(x, r, w, b):
    total = x + r
    return F.layer_norm(total, (N,), w, b), F.layer_norm(total, (N,), b, w)


def f32_stream(x, r, w):
    total = x + r.float()
    return llama(total.to(x.dtype), w), total


def with_rstd(x, w):
    statistic = rstd(x)
    return w * (x * statistic).to(x.dtype), statistic


def with_normalised(x, w):
    normalised = rms(x).to(x.dtype)
    return w * normalised, normalised


def with_amax(x):
    y = rms(x)
    largest = amax(y)
    return codes(y / (largest / 127)), largest


def weight_from_sum(x, r):
    total = x + r
    return llama(total, total[0, 0])


def with_y(x, r, w):
    y, total = pre_norm(x, r, w)
    return y, total, *per_row(y.float())


RMS, WEIGHTED, LLAMA, ADD = "rmsnorm(1)", "rmsnorm(2)", "rmsnorm(2) round=bf16", "fused_add(2)"
# torch-mlir's own lowerings of a 16-bit rms_norm and layer_norm compute in 16 bits.
RAW = ("raw",)

SITES = {
    "l2_by_sum": Case(lambda x: x * (x * x).sum(-1, True).rsqrt(), ["l2norm(1)"], dtype=F32),
    "l2_with_floor": Case(lambda x, w: F.normalize(x, dim=-1) * N**0.5 * w, ["l2norm(2)"], dtype=F32),
    "llama": Case(llama, [LLAMA]),
    "llama_f16": Case(llama, ["rmsnorm(2) round=f16"], dtype=F16),
    "rounded_once": Case(lambda x, w: (rms(x) * w).to(x.dtype), [WEIGHTED]),
    "rounded_then_f32_weight": Case(lambda x, smooth: rms(x).to(x.dtype) * smooth, [LLAMA]),
    "uncast_x": Case(lambda x, w: w * (x * rstd(x)).to(w.dtype), [LLAMA]),
    "gemma": Case(lambda x, w: (rms(x) * (1 + w.float())).type_as(x), [f"{WEIGHTED} weight_offset=1"]),
    "one_plus_weight_in_bf16": Case(lambda x, w: (rms(x) * (1 + w)).type_as(x), [WEIGHTED]),
    "square_over_sqrt": Case(lambda x: x / (EPS + mean(x.square())).sqrt(), [RMS], dtype=F32),
    "product_and_power": Case(lambda x: (mean(x * x) + EPS).pow(-0.5) * x, [RMS], dtype=F32),
    "reciprocal": Case(lambda x: x * (1 / torch.sqrt(mean(x.abs() ** 2) + EPS)), [RMS], dtype=F32),
    "no_eps": Case(lambda x: x * mean(x * x).rsqrt(), [RMS], dtype=F32),
    "scaled_sum_then_reshape": Case(
        lambda x, w: x * torch.rsqrt(((x * x).sum(-1) * (1 / N)).reshape(3, 5, 1) + EPS) * w,
        [WEIGHTED],
        dtype=F32,
    ),
    "result_reshaped": Case(lambda x, w: rms(x).reshape(15, N).to(x.dtype) * w, [LLAMA]),
    "scaled_terms": Case(lambda x: x * ((x * x / N).sum(-1, True) + EPS).rsqrt(), [RMS], dtype=F32),
    "scaled_afterwards": Case(
        lambda x, w: x * ((x * x).sum(-1, True) + N * EPS).rsqrt() * w * N**0.5, [WEIGHTED], dtype=F32
    ),
    "vector_norm": Case(lambda x: x / (x.norm(2, -1, keepdim=True) * N**-0.5), [RMS], dtype=F32),
    "eps_in_a_tensor": Case(lambda x: x * (mean(x * x) + torch.tensor(EPS)).rsqrt(), [RMS], dtype=F32),
    "weight_first": Case(lambda x, w: (w.float() * x * rstd(x)).to(x.dtype), [WEIGHTED]),
    "weight_into_rstd": Case(lambda x, w: (x * (rstd(x) * w)).to(x.dtype), [WEIGHTED]),
    "expanded": Case(lambda x, w: x * rstd(x).expand_as(x) * w.expand_as(x), [WEIGHTED]),
    "bias": Case(lambda x, w, b: (rms(x) * w + b).to(x.dtype), ["rmsnorm(3)"]),
    "bias_of_another_type": Case(lambda x, w, smooth: torch.addcmul(smooth, rms(x), w), ["rmsnorm(3)"]),
    "bias_alone": Case(lambda x, b: F.layer_norm(x, (N,), None, b), ["layernorm(3)"], dtype=F32),
    "per_head": Case(lambda x, heads: llama(x, heads), [LLAMA]),
    "grouped": Case(lambda x, w: rms(x.view(3, 5, 4, 12)).view(ROWS).to(x.dtype) * w, [LLAMA]),
    "several_axes": Case(lambda x, heads: heads * rms(x, (1, 2)).to(x.dtype), [LLAMA]),
    "transposed": Case(lambda x, w: llama(x.transpose(0, 1), w), [LLAMA]),
    "one_row": Case(llama, [LLAMA], shapes={"x": (N,)}),
    "rms_norm": Case(lambda x, w: F.rms_norm(x, (N,), w, EPS), [WEIGHTED], forms=RAW),
    "rms_norm_default_eps": Case(lambda x: F.rms_norm(x * 2**-12, (N,)), [RMS], forms=RAW),
    "layer_norm": Case(lambda x, w, b: F.layer_norm(x, (N,), w, b, EPS), ["layernorm(3)"], forms=RAW),
    "layer_norm_of_two_axes": Case(
        lambda x, r, heads: F.layer_norm(x + r, (5, N), heads, heads), [ADD, "layernorm(3)"], dtype=F32
    ),
    "saved_statistics": Case(
        lambda x, w, b: torch.native_layer_norm(x, (N,), w, b, EPS), ["layernorm(3)"], dtype=F32, forms=RAW
    ),
    "centred_twice": Case(
        lambda x, w: w * (centred(x) * rstd(centred(x))).to(x.dtype), ["layernorm(2) round=bf16"]
    ),
    "var_mean": Case(from_var_mean, ["layernorm(3)"], dtype=F32),
    "one_pass_variance": Case(
        lambda x: (x - mean(x)) * (mean(x * x) - mean(x) ** 2 + EPS).rsqrt(), ["layernorm(1)"], dtype=F32
    ),
    "pre_norm": Case(pre_norm, [ADD, LLAMA]),
    "unrounded_sum": Case(lambda x, r: rms(x.float() + r.float()).to(x.dtype), [ADD, RMS]),
    "sum_rounded_by_a_cast": Case(f32_stream, [ADD, LLAMA]),
    "sum_then_reshape": Case(
        lambda x, r, w: llama(F.dropout(x + r, 0.1, False).view(-1, N), w), [ADD, LLAMA]
    ),
    "one_add_two_norms": Case(two_norms, [ADD, "layernorm(3)", "layernorm(3)"], dtype=F32),
    "norm_add_norm_on_one_row": Case(
        lambda x, r, w: rms(r + rms(x) * w),
        [WEIGHTED, ADD, RMS],
        dtype=F32,
        shapes={"x": (1, 1, N), "r": (1, 1, N)},
    ),
    "per_row_factor": Case(lambda x, per_row: rms(x) * per_row, [RMS]),
    "gate": Case(lambda x, r: rms(x) * r, [RMS]),
    "rounded_before_bias": Case(lambda x, w, b: llama(x, w) + b, [LLAMA]),
    "negative_broadcast_add": Case(lambda x, heads: rms(x + heads), [RMS]),
    "negative_mean_without_its_sign": Case(
        lambda x: rms(x - (mean(x) ** 2) ** 0.5), [RMS], dtype=F32, shapes={"x": (64, 2)}, forms=RAW
    ),
    "negative_scaled_add": Case(lambda x, r: rms(torch.add(x, r, alpha=2)), [RMS], forms=("raw", "torch")),
    "negative_sum_rounded_twice": Case(lambda x, r: rms((x + r).to(BF16)), [RMS], dtype=F16),
    "negative_weight_from_the_sum": Case(weight_from_sum, [LLAMA]),
    "negative_normalised_value_used": Case(with_normalised, [RMS]),
    "dynamic": Case(with_y, [ADD, LLAMA, "quant(1)"], dynamic=True),
    "dynamic_two_axes": Case(
        lambda x, r: F.layer_norm(x + r, (4, N)),
        [ADD, "layernorm(1)"],
        dtype=F32,
        dynamic=True,
        shapes={"x": (3, 5, 4, N), "r": (3, 5, 4, N)},
    ),
    "quant": Case(lambda x, w: per_row(rms(x) * w), [WEIGHTED, "quant(1)"]),
    "quant_of_rounded": Case(with_y, [ADD, LLAMA, "quant(1)"]),
    "quant_smooth": Case(lambda x, w, smooth: per_row(llama(x, w) * smooth), [LLAMA, "quant(2)"]),
    "quant_by_inverse": Case(lambda x: by_inverse(rms(x)), [RMS, "quant(1) amax_min=1e-05"]),
    "quant_scale_floor": Case(
        lambda x: per_row(rms(x), lambda v: (v.abs().max(-1, keepdim=True)[0] / 63).clamp(min=0.04)),
        [RMS, "quant(1) qmax=63 scale_min=0.04"],
    ),
    "quant_zero_guard": Case(lambda x: per_row(rms(x), one_unless_positive), [RMS, "quant(1)"]),
    "quant_zero_assigned": Case(lambda x: per_row(rms(x), one_for_zero), [RMS, "quant(1)"], forms=RAW),
    "quant_static": Case(lambda x, scale: codes(rms(x) / scale), [RMS, "quant_static(2)"]),
    "quant_static_symmetric": Case(
        lambda x, scale: codes(rms(x) * (1 / scale), -127), [RMS, "quant_static(2) qmax=127"]
    ),
    "quant_through_int32": Case(
        lambda x, scale: (rms(x) / scale).round().int().clamp(-128, 127).to(torch.int8),
        [RMS, "quant_static(2)"],
        forms=("raw", "torch"),
    ),
    "quant_static_constant": Case(lambda x: codes(rms(x) / 0.01), [RMS, "quant_static(2)"]),
    "quant_groups": Case(lambda x: per_row(rms(x).view(-1, 16)), [RMS, "quant(1)"]),
    "quant_alone": Case(lambda x: per_row(x.float()), ["quant(1)"]),
    "fp8_static": Case(lambda x, scale: fp8(rms(x) / (scale / 8), E4M3), [RMS, "quant_static(2)"]),
    "fp8_static_alone": Case(lambda x, scale: fp8(x.float() / scale, E5M2), ["quant_static(2)"]),
    "fp8_fnuz_at_224": Case(
        lambda x: per_row_fp8(rms(x), torch.float8_e4m3fnuz, 224), [RMS, "quant(1) qmax=224"], forms=RAW
    ),
    "fp8_e5m2_fnuz": Case(lambda x: per_row_fp8(rms(x), torch.float8_e5m2fnuz), [RMS, "quant(1)"], forms=RAW),
    "fp8_bounded": Case(
        lambda x, w: bounded(llama(x, w)), [LLAMA, "quant(1) amax_max=2 scale_min=4.36e-06"], forms=RAW
    ),
    "fp8_groups": Case(lambda x: in_groups(rms(x)), [RMS, "quant(1) amax_min=0.0001"], dynamic=True),
}

NEAR_MISSES = {
    "another_axis": Case(lambda x: rms(x, 1), [], "reduces axis 1 of a rank-3 tensor"),
    "statistic_along_columns": Case(
        lambda x: x * ((x * x).mean(-1) + EPS).rsqrt(), [], "along another axis", F32, {"x": (N, N)}
    ),
    "statistics_in_bf16": Case(
        lambda x: x * (mean(x * x) + EPS).rsqrt(), [], "rounds its statistics to bf16"
    ),
    "rstd_in_bf16": Case(lambda x: x * rstd(x).to(x.dtype), [], "rounds its statistics to bf16"),
    "mean_in_bf16": Case(lambda x: rms(x - mean(x)), [], "rounds its statistics to bf16"),
    "weight_first_in_bf16": Case(lambda x, w: (x * w) * rstd(x), [], "rounds a product with the weight"),
    "rstd_used": Case(with_rstd, [], "another user, func.return"),
    "eps_outside": Case(lambda x: x / (mean(x * x).sqrt() + EPS), [], "outside the square root", F32),
    "eps_is_an_input": Case(lambda x, scale: x * (mean(x * x) + scale).rsqrt(), [], "not a constant", F32),
    "negative_eps": Case(lambda x: x * (mean(x * x) - EPS).rsqrt(), [], "epsilon, -0.001,", F32),
    "unbiased": Case(lambda x: (x - mean(x)) / (x.var(-1, keepdim=True) + EPS).sqrt(), [], "by 47, not", F32),
    "no_root": Case(lambda x: x / (mean(x * x) + EPS), [], "to the power -1", F32),
    "clamped": Case(lambda x: centred(x) / x.std(-1, False, True).clamp(min=EPS), [], "clamps its stat", F32),
    "uncentred_result": Case(lambda x: x * rstd(centred(x)), [], "not both"),
    "f64": Case(lambda x: F.layer_norm(x, (N,)), [], "computes in f64", torch.float64),
    "statistic_of_another_tensor": Case(lambda x, r: x * rstd(r), []),
    "factor_that_widens_the_row": Case(
        lambda x, w: F.layer_norm(x, (1,)) * w,
        ["layernorm(1)"],
        "shape 2 is no weight",
        F32,
        {"x": (1, 1), "w": (2,)},
    ),
    "fp8_rounded_twice": Case(lambda x: (rms(x) / 0.1).round().to(E4M3), [RMS], "rounds to an integer"),
    "fp8_static_unclamped": Case(lambda x, scale: (rms(x) / scale).to(E4M3), [RMS], "saturates at -inf"),
    "groups_of_twelve": Case(lambda x: per_row(rms(x).view(3, 5, 4, 12)), [RMS], "every 12 elements"),
    "integer_cast_alone": Case(lambda x, scale: (x.float() * scale).to(torch.int8), []),
    "quant_truncates": Case(lambda x: (rms(x) / 0.1).clamp(-128, 127).to(torch.int8), [RMS], "truncates"),
    "quant_by_columns": Case(
        lambda x: per_row(rms(x), lambda v: v.abs().amax(1, keepdim=True) / 127), [RMS], "reduces axis 1"
    ),
    "quant_static_uneven": Case(lambda x, scale: codes(rms(x) / scale, 0), [RMS], "saturates at 0 and 127"),
}
CUSTOM = [RMS, "amax(1)", "quant_static(1)"]
CUSTOM_SCALES = {
    "fp8_bounded_unclamped": Case(
        lambda x: ((y := rms(x)) / (amax(y).clamp(max=200) / 448)).to(E4M3), CUSTOM
    ),
    "quant_in_bf16": Case(lambda x: per_row(rms(x).to(x.dtype)), CUSTOM),
    "quant_clips": Case(lambda x: per_row(rms(x), lambda v: amax(v) / 200), CUSTOM),
    "quant_amax_used": Case(with_amax, CUSTOM),
}
CASES = SITES | CUSTOM_SCALES | NEAR_MISSES


def raised(raw, form, **options):
    module = lowered(raw, form)
    with listening() as remarks:
        Raise(explain=True, **options).run(module.operation)
    return module, remarks


@pytest.mark.parametrize("name", CASES)
def test_spelling(name):
    case = CASES[name]
    raw = case.imported()
    for form in case.forms:
        module, remarks = raised(raw, form)
        assert norm_ops(module) == case.ops, (form, [remark.message for remark in remarks])
        assert [case.remark in remark.message for remark in remarks] == [True] * bool(case.remark), form
        assert all(remark.file == inspect.getfile(Function) for remark in remarks)
        if not case.ops:
            assert str(module) == str(lowered(raw, form))
        if name in SITES and not name.startswith("negative"):
            names = {name_of(op) for op in walk(module.operation)}
            assert not [each for each in names if "sqrt" in each or "pow" in each], form
    if case.ops:
        expected = case.function(*case.inputs())
        found = execute(raised(raw, "raw")[0], case.inputs())
        for result, wanted in zip(
            found, expected if isinstance(expected, tuple) else [expected], strict=True
        ):
            assert agreement(result, wanted) >= 0.99


@pytest.mark.parametrize("form", FORMS)
def test_statistics_in_f32_on_request(form):
    case = Case(lambda x, w: x * (mean(x * x) + EPS).rsqrt() * w, [LLAMA])
    module, remarks = raised(case.imported(), form, f32_statistics=True)
    assert (norm_ops(module), remarks) == (case.ops, [])
    if form == "raw":
        assert agreement(*execute(module, case.inputs()), llama(*case.inputs())) >= 0.99


def test_a_moved_rounding_would_be_noticed():
    x, w = SITES["llama"].inputs()
    assert agreement(SITES["rounded_once"].function(x, w), llama(x, w)) < 0.9
