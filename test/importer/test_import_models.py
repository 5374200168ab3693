"""Whole models: the sites found, and the numbers that the raised IR gives."""

import cProfile
import functools
import subprocess
import sys

import pytest
import torch
import transformers
from raised_ir import FORMS, agreement, execute, lowered, norm_ops, signatures
from torch.overrides import TorchFunctionMode
from torch_mlir import fx
from torch_mlir.extras.fx_decomp_util import get_decomposition_table
from zoo import ZOO, LastHidden, tokens

import norm_mlir
from norm_mlir.dialect import ops
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.rewriting import name_of, walk
from norm_mlir.passes.raising import TORCH_OPS, Raise, find_sites
from norm_mlir.torch import import_model
from norm_mlir.torch._import.importer import export, import_program

BF16 = torch.bfloat16


@functools.cache
def imported(name, dtype):
    """Raw IR, and the arguments of its function."""
    program = export(ZOO[name].make(dtype), ZOO[name].inputs(dtype), None, None)
    state = program.state_dict | program.constants
    weights = [state[spec.target] for spec in program.graph_signature.input_specs if spec.target]
    return import_program(program), [*weights, *ZOO[name].inputs(dtype)]


def sites_of(module):
    with session():
        return find_sites(walk(module.operation, "func.func")[0]).sites


# One model for each way to round or to share a sum. In f32 there would be no rounding to keep.
@pytest.mark.parametrize("name", ["llama", "gemma3", "cohere_qk", "gpt_neox", "bert", "mamba2"])
@pytest.mark.sampled
def test_zoo_in_bf16(name):
    entry, (raw, arguments) = ZOO[name], imported(name, BF16)
    sites = sites_of(raw)
    assert len(sites) == entry.sites
    assert sum(site.steps[0].op is ops.FusedAdd for site in sites) == entry.residual_fed
    module = lowered(raw, "raw")
    Raise().run(module.operation)
    assert not [op for op in walk(module.operation) if name_of(op).endswith(("rsqrt", "layer_norm"))]
    (found,) = execute(module, arguments)
    assert agreement(found, entry.make(BF16)(*entry.inputs(BF16))) > 0.9


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5_encoder"])
def test_every_form_has_the_same_sites(name):
    model = ZOO[name].make()
    model.model.set_attn_implementation("eager")  # PyTorch cannot decompose GPT-2's fused attention.
    program = export(model, ZOO[name].inputs(), None, None).run_decompositions(get_decomposition_table())
    raw, found = parse(str(fx.stateless_fx_import(program.graph_module))), []
    for form in FORMS:
        module = lowered(raw, form)
        Raise().run(module.operation)
        found.append(signatures(module))
    assert len(found[0]) == ZOO[name].sites + ZOO[name].residual_fed
    assert found[0] == found[1] == found[2]


class CountNorms(TorchFunctionMode):
    """Counts as the model runs, with no graph: each of these families calls one of two functions per norm."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("layer_norm", "rsqrt")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", ["opt", "gemma2"])
def test_families_outside_the_zoo(family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 128}
    model = LastHidden(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes)))
    model.model.config.use_cache = False
    with CountNorms() as counter:
        model.eval()(*tokens())
    assert len([op for op in norm_ops(import_model(model, tokens())) if "norm" in op]) == counter.count > 1


def test_finding_sites_changes_nothing_and_names_their_values():
    raw = imported("llama", BF16)[0]
    before = str(raw)
    sites = sites_of(raw)
    assert str(raw) == before
    add, norm = sites[1].steps
    assert norm.operands[0].source is add.results[0]
    assert [name_of(op) for op in add.covers] == ["torch.aten.add.Tensor"]
    assert [operand.source for operand in add.operands] == list(add.covers[0].operands)[:2]
    assert norm.results[0].replaces == (norm.covers[-1].result,)
    assert len(norm.covers) == 8  # Two casts, a square, a mean, eps, rsqrt and two products.
    assert {name_of(op).removeprefix("torch.") for op in norm.covers} <= TORCH_OPS
    assert [site.steps[0].results[0].used for site in sites[1:]] == [True, True, True, False]


def test_weights_stay_arguments_and_sizes_may_be_dynamic():
    model = torch.nn.RMSNorm(4096, device="meta", dtype=BF16)
    x = torch.empty(4, 4096, device="meta", dtype=BF16)
    module = import_model(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert signatures(module)[0][2] == ["tensor<?x4096xbf16>", "tensor<4096xbf16>", "tensor<?x4096xbf16>"]


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (torch.relu, (), "model must be a torch.nn.Module"),
        (torch.nn.LayerNorm(4), torch.ones(4), "example_args must be a tuple"),
        (torch.nn.LayerNorm(4), (torch.ones(5),), "torch.export cannot trace LayerNorm: .*normalized_shape"),
        (Branching(), (torch.ones(4),), "torch.export cannot trace Branching"),
    ],
)
def test_bad_input(model, arguments, message):
    with pytest.raises(norm_mlir.NormError, match=message):
        import_model(model, arguments)


def test_the_matcher_needs_no_pytorch():
    code = "import sys, norm_mlir.tools.norm_import; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def residual_stream(layers):
    """Every layer shares one weight and extends one chain of adds, where a careless search is quadratic."""
    x, w, one = "!torch.vtensor<[2,8],f32>", "!torch.vtensor<[8],f32>", "!torch.int"
    lines = [
        f"func.func @main(%h0: {x}, %w: {w}) -> {x} {{",
        "%one = torch.constant.int 1\n%eight = torch.constant.int 8\n%none = torch.constant.none",
        "%row = torch.prim.ListConstruct %eight : (!torch.int) -> !torch.list<int>",
    ]
    for i in range(layers):
        lines += [
            f"%y{i} = torch.aten.rms_norm %h{i}, %row, %w, %none",
            f"    : {x}, !torch.list<int>, {w}, !torch.none -> {x}",
            f"%h{i + 1} = torch.aten.add.Tensor %h{i}, %y{i}, %one : {x}, {x}, {one} -> {x}",
        ]
    return parse("\n".join([*lines, f"return %h{layers} : {x}", "}"]))


def test_work_is_linear_in_the_model():
    calls = {}
    for layers in (20, 160):
        module = residual_stream(layers)
        with cProfile.Profile() as profile:  # Unlike a clock, it does not feel a busy machine.
            Raise().run(module.operation)
        calls[layers] = sum(entry.callcount for entry in profile.getstats())
        assert len(walk(module.operation, "norm.fused_add")) == layers - 1
    assert calls[160] < 8.5 * calls[20]
