"""A name that a drop-in lacks gives an error that names the real library."""

import importlib
import pkgutil

import pytest

import norm_mlir.compat

MODULES = [
    each.name
    for each in pkgutil.walk_packages(norm_mlir.compat.__path__, "norm_mlir.compat.")
    if "._" not in each.name.replace("._custom_ops", "")
]
LIBRARIES = {"aiter": "AITER", "flash_attn": "flash-attn", "flashinfer": "FlashInfer", "vllm": "vLLM"}


@pytest.mark.parametrize("name", MODULES)
def test_an_attribute(name):
    module, theirs = importlib.import_module(name), name.removeprefix("norm_mlir.compat.")
    message = (
        f"has no 'gemm': norm-mlir offers only a part of {LIBRARIES[theirs.split('.')[0]]}.*real '{theirs}'"
    )
    assert not hasattr(module, "gemm")
    with pytest.raises(AttributeError, match=message):
        _ = module.gemm
    with pytest.raises(ImportError, match=message):
        exec(f"from {name} import gemm")


def test_a_module():
    with pytest.raises(ModuleNotFoundError, match=r"ops has no 'gemm': .* the real 'aiter\.ops'"):
        importlib.import_module("norm_mlir.compat.aiter.ops.gemm.basic")


def test_aiters_flat_paths_hold_the_same_functions():
    for name, folder, function in (
        ("fused_fp8_quant", "quant", "fused_rms_fp8_group_quant"),
        ("fused_add_rmsnorm_pad", "normalization", "fused_add_rmsnorm_pad"),
    ):
        flat, nested = (
            importlib.import_module(f"norm_mlir.compat.aiter.ops.triton.{p}")
            for p in (name, f"{folder}.{name}")
        )
        assert getattr(flat, function) is getattr(nested, function)
