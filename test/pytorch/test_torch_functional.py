"""`rms_norm`, `layer_norm` and the modules, called directly."""

import inspect
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch_harness import GPU, kernels_run, on_each_device, randn, spelt_out

import norm_mlir
from norm_mlir import NormError
from norm_mlir.dialect.layer import Layer
from norm_mlir.runtime.kernel import load_kernel
from norm_mlir.torch import LayerNorm, RMSNorm, layer_norm, rms_norm
from norm_mlir.torch._api.request import ROLES, Options

BF16 = torch.bfloat16


def reference(x, weight=None, eps=1e-6):
    return F.rms_norm(x.double(), x.shape[-1:], None if weight is None else weight.double(), eps).to(x.dtype)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16], ids=str)
def test_rms_norm(dtype, device):
    weight = randn(96, dtype=dtype, device=device)
    for _ in range(2):  # The second call repeats the first one's launch.
        x = randn(3, 5, 96, dtype=dtype, device=device)
        with kernels_run() as kernels:
            y = rms_norm(x, weight, 0.25)
        assert kernels == ["rmsnorm"]
        assert_close(y, reference(x, weight, 0.25))


@pytest.mark.parametrize(
    ("weight_dtype", "bias_dtype"),
    [(None, None), (BF16, None), (None, BF16), (BF16, BF16), (BF16, torch.half)],
)
def test_layer_norm_with_any_parameters(weight_dtype, bias_dtype):
    x = randn(4, 40) + 3
    weight, bias = (dtype and randn(40, dtype=dtype) for dtype in (weight_dtype, bias_dtype))
    wide = [each if each is None else each.float() for each in (weight, bias)]
    assert_close(layer_norm(x, weight, bias, 1e-3), F.layer_norm(x, (40,), *wide, 1e-3))


def test_default_epsilon_is_pytorchs():
    x = randn(4, 40) * 1e-4
    assert_close(rms_norm(x), F.rms_norm(x, (40,)))
    assert_close(layer_norm(x), F.layer_norm(x, (40,)))


def test_same_layouts_in_other_roles_are_another_kernel():
    x, other = randn(40), randn(40)
    assert_close(rms_norm(x, other, 1e-6), reference(x, other))
    assert_close(rms_norm(x, None, 1e-6, residual=other), (reference(x + other), x + other))


@on_each_device
def test_residual(device):
    x, residual = (randn(6, 64, dtype=BF16, device=device) for _ in range(2))
    y, total = rms_norm(x, None, 1e-6, residual=residual, dtype=torch.float32)
    assert torch.equal(total, x + residual)
    assert_close(y, reference(total.float()))
    y, total = rms_norm(x, None, 1e-6, residual=residual, residual_dtype=torch.float32)
    assert torch.equal(total, x.float() + residual.float())
    assert_close(y, reference(total).to(BF16))


def test_weight_options():
    x, weight, heads = randn(6, 4, 64, dtype=BF16), randn(64, dtype=BF16), randn(4, 64, dtype=BF16)
    assert_close(rms_norm(x, weight, 1e-6, weight_offset=1.0), reference(x, weight.double() + 1))
    assert_close(rms_norm(x, heads, 1e-6), (reference(x.double()) * heads).to(BF16))
    rounded = rms_norm(x, weight, 1e-6, round_before_weight=BF16)
    assert (rounded == spelt_out(x, weight)).float().mean() > 0.99


@on_each_device
def test_everything_is_one_launch(device):
    x, residual = (randn(6, 64, device=device) for _ in range(2))
    weight, bias, smooth = (randn(64, device=device) for _ in range(3))
    with kernels_run() as kernels:
        codes, scale, total, mean, rstd = layer_norm(
            x, weight, bias, residual=residual, quant=torch.int8, smooth=smooth, return_stats=True
        )
    assert kernels == ["add_layernorm_quant"]
    y, *statistics = torch.native_layer_norm(x + residual, (64,), weight, bias, 1e-5)
    assert_close([total, mean, rstd], [x + residual, *statistics])
    assert_close(scale, (y * smooth).abs().amax(-1, keepdim=True) / 127)
    assert (codes - y * smooth / scale).abs().max() < 0.501


def test_static_scale():
    x, scale = randn(6, 64), torch.tensor(0.01)
    codes = rms_norm(x, None, 1e-6, quant=torch.int8, scale=scale)
    assert codes.dtype == torch.int8
    assert (codes - (reference(x) / scale).clamp(-128, 127)).abs().max() < 0.501


@on_each_device
def test_in_place(device):
    for _ in range(2):
        x, residual = (randn(6, 64, device=device) for _ in range(2))
        expected = (reference(x + residual), x + residual)
        y, total = rms_norm(x, None, 1e-6, residual=residual, out=(x, residual))
        assert y is x and total is residual
        assert_close((x, residual), expected)
        assert x._version and residual._version


def test_out_may_be_partial_and_strided():
    x, residual = randn(6, 64), randn(6, 64)
    for _ in range(2):
        out = torch.zeros(64, 6).T
        _, total = rms_norm(x, None, 1e-6, residual=residual, out=(out, None))
        assert_close((out, total), (reference(x + residual), x + residual))


@on_each_device
def test_layouts(device):
    memory = randn(6 * 256 + 1, device=device)
    packed = memory[:-1].view(6, 256)
    shifted = memory[1:].view(6, 256)[:, :64]  # The layout of the first, but not its alignment.
    for x in 2 * [packed[:, :64], shifted, packed[:, ::4], packed[:1, :64].expand(6, 64), packed[:0, :64]]:
        with norm_mlir.record_launches() as launches:
            assert_close(rms_norm(x, None, 1e-6), reference(x))
        assert len(launches) == bool(x.numel())


def test_a_weight_at_an_odd_address():
    x, weight = randn(6, 64), torch.frombuffer(bytearray(257), dtype=torch.float32, offset=1).copy_(randn(64))
    for _ in range(2):
        assert_close(rms_norm(x, weight, 1e-6), reference(x, weight))


def test_a_lazily_negated_tensor():
    x = randn(6, 64)
    assert_close(rms_norm(x, None, 1e-6), reference(x))
    assert_close(rms_norm(torch._neg_view(x), None, 1e-6), reference(-x))


def test_new_batch_sizes_compile_nothing():
    rms_norm(randn(1, 1, 72))
    compiled = load_kernel.cache_info().misses
    for shape in ((2, 1), (1, 9), (3, 50)):
        assert_close(rms_norm(x := randn(*shape, 72)), F.rms_norm(x, (72,)))
    assert load_kernel.cache_info().misses == compiled


@on_each_device
def test_threads(device):
    inputs, results = [randn(6, 64, device=device) for _ in range(4)], {}

    def work(position):
        results[position] = [rms_norm(inputs[position], None, 1e-6) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(position,)) for position in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for position, x in enumerate(inputs):
        assert_close(torch.stack(results[position]), reference(x).expand(50, 6, 64))


def test_a_dispatch_mode_sees_the_op():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    expected = rms_norm(x := randn(6, 64))
    with Watch():
        found = rms_norm(x)
    assert seen == [torch.ops.norm_mlir.kernel.default]
    assert torch.equal(found, expected)


def test_meta_tensors():
    codes, scale = rms_norm(torch.empty(3, 5, 64, device="meta"), quant=torch.int8)
    assert (codes.shape, codes.dtype, scale.shape, scale.is_meta) == ((3, 5, 64), torch.int8, (3, 5, 1), True)


def test_no_gradient_is_dropped():
    x, weight = randn(6, 64), torch.nn.Parameter(randn(64))
    with torch.no_grad():
        assert_close(rms_norm(x, weight, 1e-6), reference(x, weight))
    assert rms_norm(x, weight, 1e-6).requires_grad
    with forward_ad.dual_level(), pytest.raises(NormError, match="has a tangent"):
        rms_norm(forward_ad.make_dual(x, x), weight.detach(), 1e-6)


X, ROW = torch.ones(2, 8), torch.ones(8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": None}, "x must be a torch tensor, but is None"),
        ({"x": X.double()}, "x's dtype must be .*, but is torch.float64"),
        ({"x": X[0, 0]}, r"x must have a last axis .* \(\)"),
        ({"x": X.to_sparse()}, "x must be a dense tensor, but is torch.sparse_coo"),
        ({"weight": [1.0]}, "weight must be a torch tensor, but is list"),
        ({"weight": ROW[:4]}, r"weight must have x's row length .* \(2, 8\), but has \(4,\)"),
        ({"bias": torch.ones(3, 8)}, r"bias must .* but has \(3, 8\)"),
        ({"weight": ROW.to("meta")}, "weight is on meta, but x is on cpu"),
        ({"residual": X[:1]}, r"residual must have x's shape \(2, 8\), but has \(1, 8\)"),
        ({"eps": -1.0}, "eps must be a number from 0 .* but is -1.0"),
        ({"eps": float("nan")}, "eps must .* but is nan"),
        ({"eps": [1e-6]}, r"eps must .* but is \[1e-06\]"),
        ({"weight_offset": 1.0}, "weight_offset is 1.0, but weight is None"),
        ({"residual_dtype": BF16}, "residual_dtype is torch.bfloat16, but residual is None"),
        ({"round_before_weight": True}, "round_before_weight must be torch.float32 .* but is True"),
        ({"quant": torch.int32}, "quant must be torch.int8.*, but is torch.int32"),
        ({"activation": "gelu"}, "activation must be None or 'silu', but is 'gelu'"),
        ({"gate_first": True}, "gate_first is True, but gate is None"),
        ({"round_sum": None}, "round_sum must be False or True, but is None"),
        ({"return_unquantized": True}, "return_unquantized is True, but quant is None"),
        ({"return_unquantized": "smoothed"}, "return_unquantized is smoothed, but smooth is None"),
        ({"smooth": ROW}, "smooth is given, but quant is None"),
        ({"quant": torch.int8, "scale": ROW}, r"scale must hold one value .* \(8,\)"),
        ({"quant": torch.int8, "scale": ROW[0], "smooth": ROW}, "smooth and scale are both given"),
        ({"out": ()}, "out must have a tensor or None for each of 1 results, but has 0"),
        ({"out": X.half()}, r"out\[0\] must be torch.float32 of shape \(2, 8\), but is torch.float16"),
        ({"out": ROW.expand(2, 8)}, r"out\[0\] is a broadcast view"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(NormError, match=message):
        rms_norm(**{"x": X, **arguments})


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (RMSNorm, torch.nn.RMSNorm, {"normalized_shape": 64, "eps": 0.1}),
        (LayerNorm, torch.nn.LayerNorm, {"normalized_shape": (4, 64), "eps": 0.1}),
        (LayerNorm, torch.nn.LayerNorm, {"normalized_shape": 64, "bias": False}),
    ],
)
@torch.no_grad()
def test_modules_load_pytorchs_state(ours, theirs, options):
    module, original = ours(**options), theirs(**options)
    for parameter in original.parameters():
        parameter.normal_()
    module.load_state_dict(original.state_dict())
    x, residual = randn(3, 4, 64), randn(3, 4, 64)
    with kernels_run() as kernels:
        assert_close(module(x), original(x))
        assert_close(module(x, residual), (original(x + residual), x + residual))
    assert len(kernels) == 2
    with pytest.raises(NormError, match=r"x must be a tensor whose shape ends in .* \(3, 4, 32\)"):
        module(x[..., :32])


class TestOnGPU:
    pytestmark = GPU

    def test_each_tensor_runs_on_its_own_device(self):
        with norm_mlir.record_launches() as launches:
            for device in 2 * ["cpu", "cuda"]:
                assert_close(rms_norm(x := randn(6, 64, device=device), None, 1e-6), reference(x))
        assert [launch.target == "cpu" for launch in launches] == 2 * [True, False]

    def test_capture_in_a_graph(self):
        x, graph = randn(6, 64, device="cuda"), torch.cuda.CUDAGraph()
        rms_norm(x, None, 1e-6)
        with torch.cuda.graph(graph):
            y = rms_norm(x, None, 1e-6)
        x.normal_()
        graph.replay()
        assert_close(y, reference(x))


def test_a_repeated_call_still_notices_what_changed():
    x, weight = torch.randn(3, 24), torch.nn.Parameter(torch.ones(24))
    with torch.no_grad():
        *_, expected = (rms_norm(x, weight) for _ in range(3))
        assert torch.equal(rms_norm(x._neg_view(), weight), -expected)
        assert torch.equal(rms_norm(x[:2], weight), expected[:2])
        assert "norm_mlir.kernel" in make_fx(lambda: rms_norm(x, weight))().code
    assert not any(rms_norm(x, weight.detach()).requires_grad for _ in range(3))
    assert all(rms_norm(x, weight).requires_grad for _ in range(3))


@pytest.mark.parametrize("norm", [rms_norm, layer_norm])
def test_each_keyword_reaches_the_option_and_the_role_of_its_name(norm, monkeypatch):
    """The functions pack their arguments by position, for speed."""
    monkeypatch.setattr("norm_mlir.torch._api.functional.call", lambda _, *packed: packed)
    options, tensors, *_ = norm(**{name: name for name in inspect.signature(norm).parameters})
    assert options[1:] == Options._fields[1:] and tensors == ROLES[: ROLES.index("counted")]
    assert set(Options._fields) <= set(Layer._fields)
