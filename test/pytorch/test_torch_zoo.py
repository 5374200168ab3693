"""Every model of the zoo runs its norms in our kernels, and matches eager PyTorch."""

import re

import pytest
import torch
import transformers as tf
from torch_harness import count_norms, error, kernels_run, on_each_device
from zoo import FAMILIES, ZOO, tokens

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def cases():
    for backend in ("norm_eager", "norm"):
        for name in ZOO:
            for dtype in DTYPES:
                is_quick = dtype == "bf16" if backend == "norm_eager" else (name, dtype) == ("llama", "f32")
                yield pytest.param(backend, name, dtype, marks=() if is_quick else pytest.mark.slow)


@on_each_device
@pytest.mark.parametrize(("backend", "name", "dtype"), list(cases()))
@pytest.mark.sampled
@pytest.mark.usefixtures("norms_alone")
def test_model(backend, name, dtype, device):
    entry = ZOO[name]
    model = entry.make(DTYPES[dtype]).to(device)
    inputs = [tensor.to(device) for tensor in entry.inputs(DTYPES[dtype])]
    expected = model(*inputs)
    with kernels_run() as kernels:
        found = torch.compile(model, backend=backend, fullgraph=True)(*inputs)

    assert count_norms(kernels) == entry.sites
    assert count_norms(re.findall(r"add(?:_[a-z]+norm)+", " ".join(kernels))) == entry.residual_fed
    bound = 1e-5 if dtype == "f32" else 5e-3
    if (backend, dtype) == ("norm", "bf16"):
        # For a lone norm Inductor's error can be 0, and ours that of a rounding that fell the other way.
        bound = max(error(torch.compile(model, fullgraph=True)(*inputs), expected), 5e-4)
    print(f"{backend} {name} {dtype} on {device}: error {error(found, expected):.2e}, bound {bound:.2e}")
    assert error(found, expected) <= bound


ROW_OPS = {"llama": (4, 2), "qwen3": (4, 2), "gemma3": (4, 2), "gpt_oss": (4, 2), "deepseek_v3": (4, 2)}
ROW_OPS["qwen3_next"] = (2, 3)
"""The ropes and the gated activations with no norm that each family has. Qwen3-Next gates its attention."""
NORMS = {"llama": 5, "qwen3": 9, "gemma3": 13, "gpt_oss": 5, "deepseek_v3": 9, "qwen3_next": 10}


def family_cases():
    for backend in ("norm_eager", "norm"):
        for name in FAMILIES:
            is_quick = backend == "norm_eager" and name in ("qwen3", "deepseek_v3")
            yield pytest.param(backend, name, marks=() if is_quick else pytest.mark.slow)


@on_each_device
@pytest.mark.parametrize(("backend", "name"), list(family_cases()))
def test_no_row_op_is_left_under_rows(backend, name, device):
    dtype = torch.bfloat16 if backend == "norm_eager" else torch.float32
    model, (inputs,) = FAMILIES[name](dtype).to(device), tokens()
    compiled = torch.compile(model, backend=backend, fullgraph=True, options={"norm.take": "rows"})
    with kernels_run() as kernels:
        found = compiled(inputs.to(device))

    ropes = len(re.findall("rotate|turn", " ".join(kernels)))
    gates = sum(kernel in ("rows", "slice_slice") for kernel in kernels)
    assert (count_norms(kernels), ropes, gates) == (NORMS[name], *ROW_OPS[name])
    assert error(found, model(inputs.to(device))) <= (5e-3 if dtype is torch.bfloat16 else 1e-5)


@on_each_device
@pytest.mark.parametrize(("backend", "name"), list(family_cases()))
def test_a_decode_step_stores_into_a_static_cache(backend, name, device):
    model, ids = FAMILIES[name]().to(device).model, tokens()[0].to(device)
    caches = [tf.StaticCache(model.config, max_cache_len=16) for _ in range(2)]
    compiled = torch.compile(model, backend=backend, fullgraph=True, options={"norm.take": "rows"})
    for cache in caches:
        model(ids, past_key_values=cache)
    for token in range(2):
        with kernels_run() as kernels:
            found = compiled(ids[:, token, None], past_key_values=caches[0])[0]
        assert error(found, model(ids[:, token, None], past_key_values=caches[1])[0]) <= 1e-5

    layers = [pair for pair in zip(*(cache.layers for cache in caches)) if hasattr(pair[0], "keys")]
    # In Inductor's graph of DeepSeek, the latent's store joins the norms' launch, and the key's the ropes'.
    stores = [1, 1] if (name, backend) == ("deepseek_v3", "norm") else [2]
    assert [kernel.count("store") for kernel in kernels if "store" in kernel] == stores * len(layers)
    assert all(error(a.keys, b.keys) + error(a.values, b.values) <= 1e-5 for a, b in layers)
    if name != "deepseek_v3":  # Only one of its two caches holds what a rope has turned.
        assert all(len(re.findall("rotate|turn", kernel)) == 2 for kernel in kernels if "store" in kernel)
