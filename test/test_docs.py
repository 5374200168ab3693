"""The manual's examples run, and its links lead somewhere."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from norm_mlir.tools import norm_run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "test").symlink_to(ROOT / "test")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("number", range(len(blocks("ops.md", "mlir"))))
def test_the_ir_examples_are_one_right_kernel(command, checkout, number):
    (checkout / "example.mlir").write_text(blocks("ops.md", "mlir")[number])
    with norm_run.record_launches() as launches:
        assert command(norm_run, "example.mlir", "--simulate", "--rows=2")[0] == 0
    assert len(launches) == 1


@pytest.mark.parametrize(
    "line", "".join([*blocks("passes.md", "sh"), *blocks("running.md", "sh")]).splitlines()
)
def test_the_commands(command, checkout, line):
    name, *arguments = shlex.split(line)
    assert command(importlib.import_module(f"norm_mlir.tools.{name.replace('-', '_')}"), *arguments)[0] == 0


def test_the_python_example(checkout):
    exec(blocks("running.md", "python")[0], names := {})
    assert (names["residual"] == names["total"]).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"[^\"]\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
