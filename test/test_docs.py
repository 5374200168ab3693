"""The manual's examples run, and its links lead somewhere."""

import importlib
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from norm_mlir.tools import norm_compile, norm_run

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
    assert len([launch for launch in launches if not launch.kernel.endswith("_sums")]) == 1


@pytest.mark.parametrize(
    "section", (ROOT / "docs" / "stages.md").read_text().split("\n## ")[1:], ids=lambda s: s.split()[0]
)
def test_each_stage_is_as_shown(command, checkout, section):
    (checkout / "example.mlir").write_text(blocks("stages.md", "mlir")[0])
    output = command(
        norm_compile, "example.mlir", "--target=gfx942", "--emit", section.split()[0], "-o", "-"
    )[1]
    lines, shown = iter(output.splitlines()), section.split("```")[1].splitlines()[1:]
    for line in shown:
        pattern = ".*".join(map(re.escape, line.strip().split("...")))
        assert any(re.search(pattern, found) for found in lines), line


@pytest.mark.parametrize(
    "line",
    "".join(
        block for page in ("passes.md", "running.md", "cache.md") for block in blocks(page, "sh")
    ).splitlines(),
)
def test_the_commands(command, checkout, line):
    assert run_line(command, line)[0] == 0


def run_line(command, line):
    name, *arguments = shlex.split(line)
    return command(importlib.import_module(f"norm_mlir.tools.{name.replace('-', '_')}"), *arguments)


def test_the_walk_through_editing_assembly(command, checkout, monkeypatch):
    runs = []
    for line in "".join(blocks("dump-and-insert.md", "sh")).splitlines():
        if setting := re.match(r"([A-Z_]+)=(\S+) (.*)", line):
            with monkeypatch.context() as patch:
                patch.setenv(setting[1], setting[2])
                runs.append(run_line(command, setting[3]))
        else:
            subprocess.run(line, shell=True, check=True)
    statuses, outputs, errors = zip(*runs)
    usual, slower = (int(re.search(r"counted: (\d+)", output)[1]) for output in outputs[:2])
    assert statuses == (0, 0, 1, 0) and slower - usual == 8 and "MISMATCH" in outputs[2]
    assert [error.count("inserting") for error in errors] == [0, 1, 1, 1]


def test_the_python_example(checkout):
    exec(blocks("running.md", "python")[0], names := {})
    assert (names["residual"] == names["total"]).all()


def test_the_training_example():
    exec(example := blocks("training.md", "python")[0], names := {})
    assert example.endswith(f"# {names['kernels']}\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"[^\"]\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
