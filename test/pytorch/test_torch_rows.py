"""Under `norm.take = "rows"`, row ops with no norm beside them are one launch that has eager's results."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from fusions import agreement, llama, rotate_half, rotate_pairs, to_fp8
from torch_harness import kernels_run, on_each_device

import norm_mlir
import norm_mlir.torch as nt
from norm_mlir import NormError
from norm_mlir.dialect.context import session

B, H, S, N = 2, 3, 5, 32
SHAPES = {
    **dict.fromkeys(("x", "z"), (B, S, N)),
    "both": (B, S, 2 * N),
    "w": (N,),
    "q": (B, H, S, N),
    "tokens": (B, S, H, N),
    **dict.fromkeys(("cos", "sin"), (B, 1, S, N)),
    **dict.fromkeys(("c", "s"), (S, N // 2)),
    "table": (S, N),
    "matrices": (B, 1, S, N // 2, 2, 2),
}
ROWS = {"norm.take": "rows"}
VIEWS = {"view", "reshape", "_reshape_alias", "_unsafe_view", "as_strided", "slice", "split", "narrow"}
VIEWS |= {"permute", "transpose", "unsqueeze", "split_with_sizes", "select", "alias", "view_as_real"}
ALLOCATIONS = {"empty", "empty_strided", "empty_permuted", "empty_like", "new_empty"}


def inputs_of(function, dtype=torch.bfloat16, device="cpu", special=False):
    tensors = [3 * torch.randn(SHAPES[name]) for name in inspect.signature(function).parameters]
    for tensor in tensors if special else ():
        values = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0, 0.3])
        tensor.view(-1)[torch.randperm(tensor.numel())[:6]] = values
    return [tensor.to(device, dtype) for tensor in tensors]


def assert_one_launch(function, kernel, inputs, least=0.99, **options):
    compiled = torch.compile(function, backend="norm_eager", fullgraph=True, **options)
    compiled(*inputs)
    with kernels_run() as kernels, torch.autograd.profiler.profile() as profile:
        found = compiled(*inputs)
    assert kernels == [kernel]
    names = {event.name[6:] for event in profile.function_events if event.name.startswith("aten::")}
    assert names <= VIEWS | ALLOCATIONS
    found, expected = ([each] if torch.is_tensor(each) else each for each in (found, function(*inputs)))
    finite = ([each.double().nan_to_num(1e30, 1e31, -1e31) for each in side] for side in (found, expected))
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert agreement(*finite) >= least


def gpt_oss(both):
    gate, up = both[..., ::2].clamp(max=7.0), both[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def gelu_new(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


GATES = {
    "swiglu": (lambda x, z: F.silu(z) * x, "rows"),
    "halves": (lambda both: F.gelu(both[..., :N], approximate="tanh") * both[..., N:], "rows"),
    "gpt_oss": (gpt_oss, "slice_slice"),
    "gpt_oss_to_fp8": (lambda both: to_fp8(gpt_oss(both), 16), "slice_slice_quant"),
    "where": (lambda x, z: torch.where((z >= 0.3) & ~(z == 1), z, 0.1 * z) * x, "rows"),
    "geglu": (lambda x, z: x * F.gelu(z), "rows"),
    "gelu_new": (lambda x, z: gelu_new(z) * x, "rows"),
    "glu": (lambda x, z: x * z.sigmoid(), "rows"),
    "squared_relu": (lambda x, z, w: F.relu(z).square() * (x + w), "rows"),
    "in_f32": (lambda x, z: (F.silu(z.float()) * x.float()).to(x.dtype), "rows"),
    "regrouped": (lambda x, z: (x * z) * torch.sigmoid(z), "rows"),
    "threshold": (lambda x, z: (z * ((z <= 0.3) | (z != z))) * x, "rows"),
    "stored_mask": (lambda x, z: (z.masked_fill(mask := z < 0.3, 0) * x, mask), "rows"),
    "rotate_half": (lambda q, cos, sin: q * cos + rotate_half(q) * sin, "rotate"),
    "rotate_pairs": (lambda q, cos, sin: q * cos + rotate_pairs(q) * sin, "rotate"),
}


def turned(a, b, c, s):
    return a * c - b * s, b * c + a * s


def halves(q, c, s):
    return torch.cat(turned(*q.chunk(2, -1), c, s), -1)


def pairs(q, c, s):
    return torch.stack(turned(q[..., ::2], q[..., 1::2], c, s), -1).flatten(-2)


def first_part(q, c, s):
    part, rest = q[..., : N // 2], q[..., N // 2 :]
    return torch.cat([part * c + rotate_half(part) * s, rest], -1)


def last_part(q, c, s):
    rest, part = q.split([8, 24], -1)
    return torch.cat([rest, torch.cat(turned(part[..., ::2], part[..., 1::2], c[:, :12], s[:, :12]), -1)], -1)


def as_complex(q, table):
    angles = torch.view_as_complex(table.view(S, -1, 2))
    return with_complex_angles(q, angles)


def with_complex_angles(q, angles):
    numbers = torch.view_as_complex(q.float().reshape(*q.shape[:-1], -1, 2))
    return torch.view_as_real(numbers * angles).flatten(3).type_as(q)


def flux(q, matrices):
    wide = q.float().reshape(*q.shape[:-1], -1, 1, 2)
    return (matrices[..., 0] * wide[..., 0] + matrices[..., 1] * wide[..., 1]).reshape(*q.shape).type_as(q)


def unbound(q, cos, sin, axis):
    a, b = q.unflatten(-1, (-1, 2) if axis == -1 else (2, -1)).unbind(axis)
    return (q.float() * cos + torch.stack([-b, a], axis).flatten(3).float() * sin).to(q.dtype)


def assigned(q, c, s):
    y = torch.empty_like(q)
    y[..., ::2], y[..., 1::2] = turned(q[..., ::2], q[..., 1::2], c, s)
    return y


def inverse(q, c, s):
    a, b = q[..., : N // 2], q[..., N // 2 :]
    return torch.cat([a * c + b * s, a * (-s) + b * c], 3)


ROPES = {
    "halves": halves,
    "one_table": lambda q, table: halves(q.float(), *table.float().chunk(2, -1)).to(q.dtype),
    "pairs": pairs,
    "first_part": first_part,
    "last_part": last_part,
    "part_in_pairs": lambda q, c, s: torch.cat([pairs(q[..., :8], c[:, :4], s[:, :4]), q[..., 8:]], -1),
    "repeated": lambda q, c, s: torch.cat(
        [
            q[..., :16] * c[:, :8].repeat_interleave(2, -1)
            + rotate_pairs(q[..., :16]) * s[:, :8].repeat_interleave(2, -1),
            q[..., 16:],
        ],
        -1,
    ),
    "flux": flux,
    "unbound_pairs": lambda q, cos, sin: unbound(q, cos, sin, -1),
    "unbound_halves": lambda q, cos, sin: unbound(q, cos, sin, -2),
    "flipped": lambda q, cos, sin: q * cos + q.unflatten(-1, (2, -1)).flip(-2).flatten(-2) * sin,
    "rolled": lambda q, cos, sin: q * cos + q.roll(N // 2, -1) * sin,
    "inverse": inverse,
    "assigned": assigned,
}


def cases(table, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in table]


@on_each_device
@pytest.mark.parametrize("name", cases(GATES, ["swiglu", "halves", "gpt_oss_to_fp8", "where", "stored_mask"]))
def test_a_gated_activation_is_one_launch(name, device):
    function, kernel = GATES[name]
    assert_one_launch(function, kernel, inputs_of(function, device=device), options=ROWS)


@on_each_device
@pytest.mark.parametrize("name", cases(["where", "threshold", "stored_mask", "gpt_oss"], ["threshold"]))
def test_comparisons_and_clamps_are_exact_on_special_values(name, device):
    function, kernel = GATES[name]
    inputs = inputs_of(function, device=device, special=True)
    assert_one_launch(function, kernel, inputs, least=1, options=ROWS)


@on_each_device
@pytest.mark.parametrize("name", cases(ROPES, ["halves", "last_part", "flux"]))
def test_a_rope_is_one_launch_with_the_same_bits(name, device):
    inputs = inputs_of(ROPES[name], device=device, special=True)
    assert_one_launch(ROPES[name], "turn", inputs, least=1, options=ROWS)


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("name", [name for name in ROPES if name != "rolled"])
def test_a_rope_under_inductor(name, device):
    inputs = inputs_of(ROPES[name], device=device)
    with kernels_run() as kernels:
        found = torch.compile(ROPES[name], backend="norm", options=ROWS)(*inputs)
    assert kernels == ["turn"]
    assert agreement(found, ROPES[name](*inputs)) == 1


@on_each_device
def test_a_rope_as_a_complex_product(device):
    q, table = inputs_of(as_complex, device=device)
    angles = torch.view_as_complex(table.float().view(S, -1, 2)).clone()
    assert_one_launch(with_complex_angles, "turn", [q, angles], options=ROWS)
    assert_one_launch(as_complex, "turn", [q, table.float()], options=ROWS)
    module = nt.import_model(Wrapped(with_complex_angles), (q, angles), take="rows")
    with session():
        assert '"norm.turn"' in str(module) and "view_as_complex" not in str(module)


@pytest.mark.parametrize(("spelling", "dynamic"), [(first_part, False), (pairs, True)])
def test_a_rope_joins_a_norm_by_default(spelling, dynamic):
    def function(tokens, w, c, s):
        return spelling(llama(tokens, w).transpose(1, 2), c, s)

    tokens, *others = inputs_of(function)
    torch._dynamo.mark_dynamic(tokens, [0, 2] if dynamic else [])
    compiled = torch.compile(function, backend="norm_eager")
    with kernels_run() as kernels:
        found = compiled(tokens, *others)
        torch.compile(spelling, backend="norm_eager")(*inputs_of(spelling))
    assert kernels == ["rmsnorm_turn"]
    assert agreement(found, function(tokens, *others)) >= 0.99


@pytest.mark.parametrize(
    "function",
    [
        lambda q, c, s: torch.cat(turned(*q.chunk(2, -1), c, s)[::-1], -1),
        lambda q, c, s: torch.cat([halves(q[..., :16], c[:, :8], s[:, :8]), q[..., :16]], -1),
        lambda q, c, s: torch.cat(turned(q[..., :16], q[..., 16:].flip(-1), c, s), -1),
    ],
    ids=["swapped_results", "other_columns_pass", "other_partners"],
)
def test_what_is_nearly_a_rope_keeps_its_results(function):
    inputs = inputs_of(function)
    assert torch.equal(
        torch.compile(function, backend="norm_eager", options=ROWS)(*inputs), function(*inputs)
    )


@on_each_device
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(interleaved, device):
    x, table = inputs_of(lambda tokens, table: None, torch.float32, device)
    positions = torch.randint(S, (B, S), device=device)
    c, s = table[:, :16][positions].unsqueeze(2).chunk(2, -1)
    expected = torch.cat([(pairs if interleaved else halves)(x[..., :16], c, s), x[..., 16:]], -1)
    with kernels_run() as kernels:
        nt.rope(x, table[:, :16], positions, interleaved=interleaved, out=x)
    assert kernels == ["rope"]
    torch.testing.assert_close(x, expected)
    with pytest.raises(NormError, match=r"positions must have shape \(2, 5\) to match x, but has \(5,\)"):
        nt.rope(x, table, positions[0])


L2_NORMS = {
    "normalize": lambda x: F.normalize(x, dim=-1),
    "under_the_root": lambda x: x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) * N**-0.5,
    "gain_and_weight": lambda x, w: F.normalize(x, dim=-1, eps=0.5) * N**0.5 * w,
    "floor_on_the_sum": lambda x: x * x.square().sum(-1, keepdim=True).clamp(min=0.5).rsqrt(),
    "scaled_floor": lambda x, w: x / (x.norm(dim=-1, keepdim=True) * N**-0.5).clamp(min=0.1) * (w + 1),
    "scaled_terms": lambda x: x / (x * x / 4).sum(-1, keepdim=True).sqrt().clamp(min=0.5),
    "learned_gain": lambda x, w: F.normalize(x, dim=-1) * w[:1],
}


def with_small_rows(x, *others):
    x[0, 0], x[0, 1], x[0, 2, 0], x[0, 3, 0] = 0, x[0, 1] / 100, math.nan, math.inf
    return [x, *others]


@on_each_device
@pytest.mark.parametrize("name", cases(L2_NORMS, ["normalize", "under_the_root", "gain_and_weight"]))
def test_an_l2_norm_is_raised_by_default(name, device):
    inputs = with_small_rows(*inputs_of(L2_NORMS[name], torch.float32, device))
    assert_one_launch(L2_NORMS[name], "l2norm", inputs, least=1)


def test_an_l2_norm_that_trains_is_left_with_its_reason():
    x = torch.randn(4, N, requires_grad=True)
    with pytest.warns(nt.LeftToPyTorchWarning, match="an L2 norm has no backward kernel"):
        found = torch.compile(L2_NORMS["normalize"], backend="norm_eager")(x)
    assert torch.equal(found, F.normalize(x, dim=-1)) and found.requires_grad


@on_each_device
def test_l2_norm(device):
    x, w = with_small_rows(*inputs_of(lambda x, w: None, torch.float32, device))
    with kernels_run() as kernels:
        found = nt.l2_norm(x, w, 0.5, gain=N**0.5), nt.l2_norm(x, eps=1e-6, eps_under_root=True, gain=N**-0.5)
    assert kernels == ["l2norm", "l2norm"]
    expected = L2_NORMS["gain_and_weight"](x, w), L2_NORMS["under_the_root"](x)
    torch.testing.assert_close(found, expected, equal_nan=True)
    with pytest.raises(NormError, match="eps must be a number from 7"):
        nt.l2_norm(x, eps=1e-40)


def test_a_mask_joins_a_norm_by_default():
    x, w = inputs_of(lambda x, w: None)
    mask = torch.rand(B, S, 1) < 0.5
    assert_one_launch(lambda x, w, mask: torch.where(mask, llama(x, w), x), "rmsnorm", [x, w, mask])


def test_dynamic_sizes():
    (both,) = inputs_of(gpt_oss)
    torch._dynamo.mark_dynamic(both, [0, 1])
    assert_one_launch(gpt_oss, "slice_slice", [both], options=ROWS)


def test_parts_of_a_split_keep_the_sizes_that_guards_fix():
    def function(both, w):
        x, z = both.chunk(2, -1)
        assert both.shape[-1] == 2 * N
        return llama(x, w) * z

    both, w = inputs_of(function)
    torch._dynamo.maybe_mark_dynamic(both, [0, 1, 2])
    assert_one_launch(function, "rmsnorm", [both, w])


def test_only_a_gate_starts_a_kernel():
    def plain(x, z):
        return z * torch.sigmoid(z), x * z, torch.tanh(x) * 2

    with kernels_run() as kernels:
        torch.compile(plain, backend="norm_eager", options=ROWS)(*inputs_of(plain))
    assert kernels == []


@pytest.mark.parametrize(
    ("variable", "options", "kernels"),
    [("", None, []), ("rows", None, ["rows"]), ("rows", {"norm.take": "norms"}, [])],
)
def test_the_option_outranks_the_variable(variable, options, kernels, monkeypatch):
    monkeypatch.setenv("NORM_TAKE", variable)
    function, _ = GATES["swiglu"]
    with kernels_run() as found:
        torch.compile(function, backend="norm_eager", options=options)(*inputs_of(function))
    assert found == kernels


def test_the_inductor_pass_takes_rows_and_caches_them_apart():
    assert nt.InductorPass(take="rows").uuid() != nt.InductorPass().uuid()
    options, inputs = {"post_grad_custom_pre_pass": nt.InductorPass(take="rows")}, inputs_of(gpt_oss)
    with kernels_run() as kernels:
        found = torch.compile(gpt_oss, options=options)(*inputs)
    assert kernels == ["slice_slice"]
    assert agreement(found, gpt_oss(*inputs)) >= 0.99


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(("take", "count"), [(None, 0), ("rows", 2)])
def test_importing(take, count):
    module = nt.import_model(Wrapped(gpt_oss), inputs_of(gpt_oss), take=take)
    with session():
        assert str(module).count('"norm.slice"') == count


def test_an_unknown_value_is_refused(monkeypatch):
    with pytest.raises(NormError, match="take must be 'norms', 'rows' or 'all', but is 'row'"):
        nt.InductorPass(take="row")
    with pytest.raises(Exception, match=r"norm\.take must be 'norms', 'rows' or 'all', but is True"):
        torch.compile(torch.neg, backend="norm_eager", options={"norm.take": True})(torch.ones(1))
    monkeypatch.setenv("NORM_TAKE", "every")
    with pytest.raises(NormError, match="NORM_TAKE must be 'norms', 'rows' or 'all', but is 'every'"):
        nt.import_model(torch.nn.Identity(), (torch.ones(1),))


@on_each_device
@pytest.mark.parametrize(
    ("keywords", "formula", "kernel"),
    [
        ({}, lambda both: F.silu(both[..., :N]) * both[..., N:], "rows"),
        ({"activation": "gelu"}, lambda both: F.gelu(both[..., :N]) * both[..., N:], "rows"),
        ({"activation": "gelu_tanh"}, GATES["halves"][0], "rows"),
        ({"interleaved": True, "alpha": 1.702, "limit": 7.0, "up_offset": 1.0}, gpt_oss, "slice_slice"),
    ],
)
def test_gated_activation(keywords, formula, kernel, device):
    (both,) = inputs_of(formula, torch.float32, device)
    with kernels_run() as kernels:
        found = nt.gated_activation(both, **keywords)
    assert kernels == [kernel]
    torch.testing.assert_close(found, formula(both.double()).float())


@on_each_device
def test_gated_activation_quantises_and_compiles(device):
    def function(x, z):
        return nt.gated_activation(z, x, limit=2.0, quant=torch.float8_e4m3fn)

    x, z = inputs_of(function, device=device)
    expected = nt.quantize(x.clamp(-2, 2), torch.float8_e4m3fn, gate=z.clamp(max=2))
    with norm_mlir.record_launches() as launches:
        results = function(x, z), torch.compile(function, backend="norm_eager", fullgraph=True)(x, z)
    assert len(launches) == 2
    assert all(agreement(found, expected) >= 0.99 for found in results)


@pytest.mark.parametrize(
    ("shapes", "keywords", "message"),
    [
        ([(2, 7)], {}, r"without up, gate must have rows of an even length, but is \(2, 7\)"),
        ([(2, 8), (2, 4)], {}, r"up must have gate's shape \(2, 8\), but has \(2, 4\)"),
        ([(2, 8), (2, 8)], {"interleaved": True}, "interleaved is True, but up is a tensor"),
        ([(2, 8)], {"activation": "relu"}, "activation must be 'silu' or"),
        ([(2, 8)], {"activation": "gelu", "alpha": 2}, "only the activation 'silu' takes one"),
        ([(2, 8)], {"limit": -1}, "limit must be a number from 0"),
    ],
)
def test_gated_activation_refuses(shapes, keywords, message):
    with pytest.raises(NormError, match=message):
        nt.gated_activation(*map(torch.ones, shapes), **keywords)
