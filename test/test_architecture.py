"""Imports point one way, few packages import PyTorch, and few ask which vendor they have."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = {
    "norm_dialect": "norm_mlir.dialect",
    "passes": "norm_mlir.passes",
    "lowering": "norm_mlir.lowering",
    "norm_mlir": "norm_mlir",
    "tools": "norm_mlir.tools",
}
"""From the bottom up: each folder, and the package that it is."""
WITH_TORCH = tuple(ROOT / "norm_mlir" / folder for folder in ("torch", "compat", "_measure/timed"))
WITH_VENDORS = (
    ROOT / "passes" / "targets",
    ROOT / "lowering" / "backends",
    *(ROOT / f"norm_mlir/runtime/devices/{name}.py" for name in ("hip", "cuda")),
)


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*.py") if path.resolve() == path]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def height(name):
    """That of the innermost package that holds `name`; -1 for another project's."""
    holders = [(len(p), at) for at, p in enumerate(LAYERS.values()) if f"{name}.".startswith(f"{p}.")]
    return max(holders, default=(0, -1))[1]


@pytest.mark.parametrize("folder", LAYERS)
def test_no_folder_imports_one_above_it(folder):
    found = [(path.name, name) for path in sources(folder) for name in imports(path)]
    assert found and [(file, name) for file, name in found if height(name) > height(LAYERS[folder])] == []


@pytest.mark.parametrize("folder", LAYERS)
def test_pytorch_stays_in_its_packages(folder):
    others = [path for path in sources(folder) if not any(map(path.is_relative_to, WITH_TORCH))]
    heavy = ("torch", "transformers", "triton")
    assert [path for path in others if any(name.split(".")[0] in heavy for name in imports(path))] == []


def test_the_runtime_never_reaches_for_the_pytorch_package():
    ways = r"norm_mlir[./]torch|from norm_mlir import .*torch|sys\.modules|import_module|__import__"
    assert [path.name for path in sources("norm_mlir/runtime") if re.search(ways, path.read_text())] == []


def test_a_program_takes_tensors_when_only_pytorch_was_imported():
    script = """import norm_mlir, sys, torch
norm = norm_mlir.compile('''func.func @f(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %y = "norm.rmsnorm"(%x) {eps = 0.0 : f32} : (tensor<?x8xf32>) -> tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}''', "cpu")["f"]
print("norm_mlir.torch" in sys.modules, norm(torch.nn.Parameter(torch.ones(1, 8), False)).sum())"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False tensor(8.)\n"
    )


def vendor_tests(path):
    """Finds each vendor's name in a string, and each comparison of a `.vendor`."""
    for node in ast.walk(ast.parse(path.read_text())):
        compared = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        if any(isinstance(each, ast.Attribute) and each.attr == "vendor" for each in compared) or (
            isinstance(node, ast.Constant) and node.value in ("amd", "nvidia")
        ):
            yield f"{path.relative_to(ROOT)}:{node.lineno}"


@pytest.mark.parametrize("folder", LAYERS)
def test_only_back_ends_and_the_target_table_ask_for_the_vendor(folder):
    others = [path for path in sources(folder) if not any(map(path.is_relative_to, WITH_VENDORS))]
    assert [place for path in others for place in vendor_tests(path)] == []


def test_the_search_for_vendor_tests_finds_them():
    assert list(vendor_tests(ROOT / "lowering/backends/amd/to_rocdl.py"))


def test_no_command_loads_pytorch_to_start():
    commands = ", ".join(path.stem for path in (ROOT / "tools").glob("norm_*.py"))
    script = f"import sys; from norm_mlir.tools import {commands}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"


def test_without_pytorch_an_import_says_what_to_install():
    script = "import sys; sys.modules['torch'] = None; from norm_mlir.compat import aiter"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stderr.endswith("install norm-mlir[torch]\n")
