"""Fine-tunes under Hugging Face's Trainer follow the stock model's loss."""

import peft
import pytest
import torch
import transformers as tf
from torch.testing import assert_close
from torch_harness import kernels_run, passes_in

from norm_mlir.torch import patch

STEPS = 8
NORMS = {"gemma3_text": 7, "qwen3": 5}
slow = pytest.mark.slow


def tiny(family):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(
        tf.AutoConfig.for_model(family, vocab_size=64, **sizes, **heads)
    )
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) / 4
    return model


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))


def losses(model, folder, **options):
    rows = torch.randint(3, 64, (4, 12), generator=torch.Generator().manual_seed(1))
    arguments = tf.TrainingArguments(
        folder,
        max_steps=STEPS,
        learning_rate=2e-2,
        logging_steps=1,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
        **options,
    )
    trainer = tf.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3_text", {"activation_checkpointing": True}),
        ("qwen3", {"bf16": True}),
        pytest.param("gemma3_text", {"bf16": True}, marks=slow),
        pytest.param("qwen3", {}, marks=slow),
        pytest.param(
            "qwen3",
            {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
            marks=slow,
        ),
    ],
    ids=str,
)
def test_a_lora_fine_tune(tmp_path, family, options):
    expected = losses(with_lora(tiny(family)), tmp_path, **options)
    model = tiny(family)
    assert len(patch(model).patched) == NORMS[family]
    with kernels_run() as kernels:
        found = losses(with_lora(model), tmp_path, **options)
    forward, backward = passes_in(kernels)
    assert len(forward) >= STEPS * NORMS[family] and len(backward) >= STEPS * (NORMS[family] - 1)
    assert expected[-1] < expected[0] - 0.05
    assert_close(found, expected, rtol=0, atol=5e-3 if options.get("bf16") else 2e-4)


@slow
def test_the_norm_backend_under_trainer(tmp_path):
    expected, model = losses(tiny("qwen3"), tmp_path), tiny("qwen3")
    model.compile(backend="norm")
    with kernels_run() as kernels:
        found = losses(model, tmp_path)
    assert passes_in(kernels)[0].count("add_rmsnorm") == 2 * STEPS
    assert_close(found, expected, rtol=0, atol=1e-3)


def test_a_saved_model_loads_as_a_stock_one(tmp_path):
    patch(model := tiny("gemma3_text").eval())
    model.save_pretrained(tmp_path)
    loaded, tokens = tf.AutoModelForCausalLM.from_pretrained(tmp_path), torch.arange(3, 9)[None]
    with kernels_run() as kernels:
        assert_close(model(tokens).logits, loaded(tokens).logits)
    assert len(kernels) == NORMS["gemma3_text"]
