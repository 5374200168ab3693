"""The norm-import command."""

import json
import re
import sys

import pytest
import torch
from fusions import FUSIONS
from raised_ir import Function, lowered, norm_ops

from norm_mlir.dialect.context import parse, to_bytecode
from norm_mlir.tools import norm_import, norm_run
from norm_mlir.torch._import.importer import export, import_program

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(64)

    def forward(self, x, residual, narrow):
        total = x + residual
        return self.norm(total), total, narrow * narrow.pow(2).mean(-1, keepdim=True).rsqrt()


@pytest.fixture(scope="module")
def program():
    return export(
        Block(), (torch.ones(10, 64), torch.ones(10, 64), torch.ones(10, 64).bfloat16()), None, None
    )


@pytest.fixture
def saved(program, tmp_path):
    torch.export.save(program, tmp_path / "block.pt2")
    return tmp_path / "block.pt2"


@pytest.fixture
def run(capfd):
    def run(*arguments):
        status = norm_import.main([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return run


def folder(path, config):
    (path / "config.json").write_text(json.dumps(config))
    return path


def test_a_saved_program_and_its_report(run, saved):
    status, out, report = run(saved)
    assert (status, norm_ops(parse(out))) == (0, ["fused_add(2)", "layernorm(3)"])
    assert "1 norm site: 1 with a residual add, 0 with quantisation" in report
    assert "1 x  fused_add + layernorm(weight, bias) on 10x64xf32" in report
    assert re.search(r"1 distinct kernel, in 1 call\n.*stores sum, y", report)
    # Four tensors of 2560 bytes and two of 256. Apart, the sum is read back.
    assert re.search(r"fused +10.8 kB", report)
    assert re.search(r"one kernel for each norm op +13.3 kB +fusing saves 2.6 kB \(19%\)", report)
    assert "1 near miss; --explain says why" in report


def test_the_report_tells_what_fused(run, tmp_path):
    fusion = FUSIONS["swiglu_quant"]
    torch.export.save(export(Function(fusion.function), fusion.inputs(), None, None), tmp_path / "glu.pt2")
    report = run(tmp_path / "glu.pt2")[2]
    assert "1 quantisation with no norm directly before" in report
    assert "2 neighbouring ops pulled in: 1 silu, 1 mul" in report
    assert re.search(
        r"1 distinct kernel, in 1 call\n.*elementwise \+ quant on 2x5x64xbf16 +stores q, scale", report
    )


def test_a_saved_program_by_any_name_and_damaged(run, saved):
    whole, expected = saved.read_bytes(), run(saved)[:2]
    (other := saved.with_name("caf\udce9 1.PT2")).write_bytes(whole)
    assert run(other)[:2] == expected
    for damaged in (whole[: len(whole) // 2], whole.replace(b"aten.add", b"aten.sub")):
        saved.write_bytes(damaged)
        status, out, err = run(saved)
        assert (status, out, err.count("\n")) == (1, "", 1) and "is damaged" in err


def test_explain_points_at_the_models_source(run, saved):
    line = Block.forward.__code__.co_firstlineno + 2
    assert re.search(
        rf"{re.escape(__file__)}:{line}:.*rounds its statistics to bf16", run(saved, "--explain")[2]
    )


def test_f32_statistics(run, saved):
    status, out, report = run(saved, "--f32-statistics")
    assert (status, norm_ops(parse(out))[-1]) == (0, "rmsnorm(1)")
    assert "near miss" not in report


@pytest.mark.parametrize("form", ["raw", "torch", "linalg"])
def test_torch_mlir_output_goes_on_to_run(run, program, tmp_path, form):
    module, output = lowered(import_program(program), form), tmp_path / "norm.mlir"
    (tmp_path / "in").write_bytes(to_bytecode(module.operation) if form == "torch" else str(module).encode())
    assert run(tmp_path / "in", "-o", output)[:2] == (0, "")
    assert norm_ops(parse(output.read_text())) == ["fused_add(2)", "layernorm(3)"]
    assert norm_run.main([str(output), "--target", "cpu"]) == 0


def test_a_config_is_enough(run, tmp_path):
    status, out, report = run(folder(tmp_path, LLAMA), "--dynamic")
    assert (status, norm_ops(parse(out)).count("rmsnorm(2) round=bf16")) == (0, 3)
    assert "2 x  fused_add + rmsnorm(weight) on ?x?x8192xbf16  modeling_llama.py" in report


def test_the_example_follows_the_flags(run, tmp_path):
    report = run(folder(tmp_path, LLAMA), "--dtype=f16", "--batch=3", "--sequence=5")[2]
    assert "rmsnorm(weight) on 3x5x8192xf16" in report


def test_remote_code_runs_only_on_request(run, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "own.py").write_text(
        "import pathlib, torch, transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.PretrainedConfig):\n"
        "    model_type = 'own'\n"
        "class Model(transformers.PreTrainedModel):\n"
        "    config_class = Config\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.layers = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.LayerNorm(8))\n"
        "    def forward(self, input_ids):\n"
        "        print('chatter')\n"
        "        return self.layers(input_ids)\n"
    )
    folder(
        tmp_path, {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    )
    status, _, error = run(tmp_path)
    assert (status, (tmp_path / "ran").exists()) == (1, False)
    assert "--trust-remote-code" in error
    status, out, _ = run(tmp_path, "--trust-remote-code")
    assert (status, norm_ops(parse(out))) == (0, ["layernorm(3)"])


@pytest.mark.parametrize(
    ("file", "content", "flags", "message"),
    [
        ("missing.mlir", None, [], "cannot read .*missing.mlir: No such file"),
        ("missing.pt2", None, [], "cannot read .*missing.pt2: No such file"),
        ("bad.mlir", "func.func @f(", [], r"bad.mlir:1:\d+: error"),
        ("bad.pt2", "text", [], "not a file from torch.export.save"),
        ("empty.mlir", "", ["--batch=2"], "--batch is for a Hugging Face model"),
        ("config.json", "{", [], "cannot read the config"),
        ("config.json", '{"model_type": "no_such_family"}', [], "no_such_family"),
        ("config.json", json.dumps(LLAMA), ["--sequence=0"], "--sequence must be at least 1, but is 0"),
        ("config.json", json.dumps(LLAMA | {"num_key_value_heads": 7}), [], "cannot trace LlamaForCausalLM"),
        ("", None, [], "there is no config.json"),
    ],
)
def test_bad_input_leaves_the_output_alone(run, tmp_path, file, content, flags, message):
    output = tmp_path / "out.mlir"
    output.write_text("kept")
    if content is not None:
        (tmp_path / file).write_text(content)
    status, out, error = run(tmp_path / file, "-o", output, *flags)
    assert (status, out, output.read_text()) == (1, "", "kept")
    assert re.search(message, error)
    assert "Traceback" not in error


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "sites"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", 61), ("google-t5/t5-small", 32), ("distilbert/distilgpt2", 13)],
)
def test_published_models(run, name, sites):
    status, _, report = run(name)
    assert status == 0
    assert re.search(rf"^{sites} norm sites", report, re.MULTILINE)


def test_take_rows_gives_kernels_that_run(command, tmp_path):
    def block(both, cos, sin):
        a, b = (torch.nn.functional.silu(both[..., ::2]) * both[..., 1::2]).chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    inputs = torch.randn(4, 64), torch.randn(16), torch.randn(16)
    torch.export.save(export(Function(block), inputs, None, None), saved := tmp_path / "block.pt2")
    assert command(norm_import, saved)[2].startswith("0 norm sites")
    status, _, report = command(norm_import, saved, "--take", "rows", "-o", raised := tmp_path / "block.mlir")
    assert (
        status == 0 and "1 row op with no norm" in report and "slice + slice + elementwise + turn" in report
    )
    assert command(norm_run, raised)[0] == 0
