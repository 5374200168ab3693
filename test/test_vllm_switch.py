"""The vLLM plugin stays off, and light, unless it is asked for and vLLM is the right one."""

import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def plugin():
    spec = importlib.util.spec_from_file_location("norm_mlir_vllm", ROOT / "norm_mlir_vllm.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_while_it_is_off_its_entry_point_imports_nothing_heavy(monkeypatch):
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    module, function = points["vllm.general_plugins"]["norm_mlir"].split(":")
    script = f"import sys, {module}; {module}.{function}(); print(*sys.modules)"
    monkeypatch.delenv("NORM_VLLM", raising=False)
    loaded = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split())
    assert module in loaded and loaded.isdisjoint({"norm_mlir", "numpy", "torch", "torch_mlir", "vllm"})


@pytest.mark.parametrize("version", ["0.35.2", "0.37.0", "0.360.0"])
def test_with_another_vllm_it_says_so_and_stays_off(plugin, monkeypatch, caplog, version):
    monkeypatch.setenv("NORM_VLLM", "1")
    monkeypatch.setattr(plugin.metadata, "version", {"vllm": version}.get)
    plugin.register()
    assert caplog.messages == [
        f"norm-mlir's plugin was made for vLLM 0.36, but this is {version}, so it stays off"
    ]
    assert "norm_mlir.torch._vllm" not in sys.modules


def test_a_bad_value_is_refused(plugin, monkeypatch):
    monkeypatch.setenv("NORM_VLLM", "all")
    with pytest.raises(ValueError, match="NORM_VLLM must be 1 or 0, but is 'all'"):
        plugin.register()
