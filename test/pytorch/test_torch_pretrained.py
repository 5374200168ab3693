"""Models with real weights generate what eager PyTorch does, and their kernels pass in the simulator."""

import pytest
import torch
from torch_harness import count_norms, kernels_run, with_each_backend
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from norm_mlir.tools import norm_run
from norm_mlir.torch._execution import launch

pytestmark = [pytest.mark.slow, pytest.mark.hub]

TOKENS = 32
STORY = "Once upon a time, in a village by the sea, there lived"
LETTER = (
    "translate English to German: The old lighthouse keeper climbed the stairs every evening, lit the lamp, "
    "and watched the fishing boats return to the harbour before the storm arrived from the west."
)


@with_each_backend
@pytest.mark.parametrize(
    ("name", "auto", "text", "sites"),
    [
        ("distilbert/distilgpt2", AutoModelForCausalLM, STORY, 13),
        ("google-t5/t5-small", AutoModelForSeq2SeqLM, LETTER, 32),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM, STORY, 61),
    ],
    ids=["distilgpt2", "t5", "smollm2"],
)
def test_greedy_tokens(name, auto, text, sites, backend, monkeypatch, tmp_path):
    model = auto.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")

    def generate(tokens):
        return model.generate(**prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)

    expected = generate(TOKENS)
    described, function = set(), launch._function
    monkeypatch.setattr(launch, "_replays", {})
    monkeypatch.setattr(launch, "_recent", {})
    monkeypatch.setattr(launch, "_function", lambda ir, *place: described.add(ir) or function(ir, *place))
    # `generate` calls an encoder by itself, not through the model's `forward`.
    for part in [model, *([model.encoder] if model.config.is_encoder_decoder else [])]:
        part.forward = torch.compile(part.forward, backend=backend, dynamic=True)

    with kernels_run() as first_token:
        generate(1)
    with kernels_run() as all_tokens:
        assert torch.equal(generate(TOKENS), expected)
    assert count_norms(first_token) == sites
    encoder_sites = 2 * model.config.num_layers + 1 if model.config.is_encoder_decoder else 0
    assert count_norms(all_tokens) == encoder_sites + TOKENS * (sites - encoder_sites)

    assert described
    for ir in described:
        (file := tmp_path / "kernel.mlir").write_text(ir)
        assert norm_run.main([str(file), "--target=gfx942", "--simulate"]) == 0
    print(f"{name} under {backend}: {sites} sites, {len(described)} kernels, {TOKENS} equal tokens")
