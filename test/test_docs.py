"""The manual's examples run, and its links and flags lead somewhere.

Every sh and python block of every page is found and run. `HEAVY` only says which ones `make test` leaves out.
"""

import importlib
import os
import re
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from harness import VARIANTS_FILE
from ml_dtypes import bfloat16

import norm_mlir
from norm_mlir.tools import norm_compile, norm_import, norm_run

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

HEAVY = {
    "from_pretrained": [pytest.mark.slow, pytest.mark.hub],
    "HuggingFaceTB": [pytest.mark.slow, pytest.mark.hub],
    "torch.compile": [pytest.mark.slow],
    "cmake --build": [pytest.mark.slow],
    "norm-bench": [pytest.mark.slow],
}
"""The marks of a block that holds these words."""

SMALLER = {
    "--shape 32768x8192": "--shape 8x256 --rounds 2",
    "--suite widths decode": "--suite widths decode --width 128 --elements 1024 --rounds 2 --peer eager",
}
"""A GPU's benchmarks would take a CPU hours."""

OTHER_LANGUAGES = {
    ("ahead-of-time.md", "c"): 1,  # aot/test_aot_calls.py compiles and calls it.
    ("ahead-of-time.md", "cmake"): 1,
    ("tuning.md", "yaml"): 1,  # passes/tuning_test.py applies it.
}
"""How many such blocks have a test of their own. A text block is no example."""


def blocks(page, language):
    return [code for found, code in FENCE.findall(PAGES[page].read_text()) if found == language]


def each_block(language, but=()):
    return pytest.mark.parametrize(
        ("page", "code"),
        [
            pytest.param(
                page,
                code,
                id=f"{page}-{number}",
                marks=[mark for words, marks in HEAVY.items() if words in code for mark in marks],
            )
            for page in PAGES
            for number, code in enumerate(blocks(page, language))
            if page not in but
        ],
    )


def tool(name):
    return importlib.import_module(f"norm_mlir.tools.{name.replace('-', '_')}")


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in ("CMakeLists.txt", "Makefile", "pyproject.toml", "examples", "norm_mlir", "test"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return tmp_path


@pytest.fixture
def shell(command, checkout, monkeypatch):
    """Runs a line, and gives its status, output and errors. Our commands run in this process."""

    def run(line):
        for usual, smaller in SMALLER.items():
            line = line.replace(usual, smaller)
        if ours := re.match(r"(?:([A-Z_]+)=(\S+) )?(norm-\w+)(.*)", line):
            with monkeypatch.context() as patch:
                if ours[1]:
                    patch.setenv(ours[1], ours[2])
                return command(tool(ours[3]), *shlex.split(ours[4], comments=True))
        line = re.sub(r"^make ", "make --dry-run ", line)  # It would install, and then run these tests.
        done = subprocess.run(line, shell=True, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return run


def test_no_block_is_without_a_test():
    found = [(name, kind) for name, page in PAGES.items() for kind, _ in FENCE.findall(page.read_text())]
    assert 2 * len(found) == sum(page.read_text().count("```") for page in PAGES.values())
    others = [(name, kind) for name, kind in found if kind not in ("sh", "python", "mlir", "text")]
    assert {each: others.count(each) for each in others} == OTHER_LANGUAGES


@each_block("sh", but=["dump-and-insert.md"])
def test_the_commands(shell, page, code):
    for line in code.splitlines():
        status, output, errors = shell(line)
        assert status == 0, line + output + errors
        if (page, line.split()[0]) == ("importing.md", "norm-import"):
            assert_is_the_report(errors, blocks(page, "text")[0])


def assert_is_the_report(errors, shown):
    def words(report):
        return re.sub(r"\S+:\d+", "FILE:LINE", report).split()

    assert words(errors)[-len(words(shown)) :] == words(shown)


def test_the_walk_through_editing_assembly(shell):
    lines = "".join(blocks("dump-and-insert.md", "sh")).splitlines()
    runs = [shell(line) for line in lines]
    assert [status for status, *_ in runs] == [line.startswith("AMD_INSERT_AMDGCN=wrong") for line in lines]
    _, outputs, errors = zip(*(run for line, run in zip(lines, runs) if " norm-" in line))
    usual, slower = (int(re.search(r"counted: (\d+)", output)[1]) for output in outputs[:2])
    assert slower - usual == 8 and "MISMATCH" in outputs[2]
    assert [error.count("inserting") for error in errors] == [0, 1, 1, 1]


@pytest.mark.slow
def test_the_demo(checkout):
    output = subprocess.check_output([sys.executable, "examples/demo.py"], text=True)
    assert output.count("  ok  ") == 10 and (checkout / "build/demo/llama.gfx942.hsaco").exists()


@pytest.mark.slow
def test_the_decoder_layer_has_the_launches_shown(checkout):
    output = subprocess.check_output([sys.executable, "examples/decoder_layer.py"], text=True)
    shown = re.findall(r"`(\w+)` \| (\d+) \|", PAGES["stages.md"].read_text())
    assert shown and shown == re.findall(r"(\w+) +(\d+) workgroups", output)


def given(page):
    """What a page's examples take for granted: tensors, a model, and its earlier imports."""
    if page == "simulator.md":
        x = np.ones((2, 8192), bfloat16)
        return {"norm_mlir": norm_mlir, "text": VARIANTS_FILE.read_text(), "x": x, "weight": x[0]}
    if page not in ("importing.md", "pytorch.md", "training.md"):
        return {}
    import torch

    import norm_mlir.torch as ours

    torch._dynamo.reset()
    names = {name: torch.randn(4, 4096) for name in ("x", "residual", "up", "gate")}
    names |= {name: torch.randn(4096) for name in ("weight", "bias")}
    names |= {name: getattr(ours, name) for name in ours.__all__}
    model = torch.nn.Sequential(torch.nn.Embedding(8, 64), torch.nn.RMSNorm(64))
    return names | {
        "torch": torch,
        "F": torch.nn.functional,
        "norm_mlir": norm_mlir,
        "model": model,
        "tokens": torch.randint(8, (2, 5)),
        "loss_of": torch.sum,
        "original": torch.nn.RMSNorm(4096),
        "qkv": torch.randn(3, 8 * 64),
        "q_heads": 4,
        "kv_heads": 2,
        "head_size": 64,
        "q_weight": torch.randn(64),
        "k_weight": torch.randn(64),
        "table": torch.randn(8, 64),
        "positions": torch.arange(3),
    }


@each_block("python")
def test_the_python_examples(command, checkout, page, code):
    if "torch.compile" in code:
        importlib.import_module("norm_mlir.torch")  # A source tree has no entry points for the backends.
    names = given(page)
    with warnings.catch_warnings(), norm_mlir.record_launches() as launches:
        warnings.filterwarnings("error", ".*not raised")
        exec(code, names)
    for expression, shown in re.findall(r"^print\((.*)\)\n# (.*)$", code, re.MULTILINE):
        assert str(eval(expression, names)) == shown
    if "import_model" in code:
        assert '"norm.rmsnorm"(' in str(names["module"])
    elif "gated.pt2" in code:
        assert {launch.kernel for launch in launches} == {"rmsnorm_quant_kernel"}
        assert_is_the_report(
            command(norm_import, "gated.pt2", "-o", "gated.mlir")[2], blocks(page, "text")[1]
        )
    elif page != "drop-ins.md":  # Those only import.
        assert launches or names["launches"]


def test_the_cmake_example_is_that_of_the_example_project():
    project = (ROOT / "examples/ahead_of_time/CMakeLists.txt").read_text().replace("check_kernels", "engine")
    for line in blocks("ahead-of-time.md", "cmake")[0].splitlines():
        assert line.partition(")")[0] in project


@each_block("mlir")
def test_the_ir_examples_are_one_right_kernel(command, checkout, page, code):
    (checkout / "example.mlir").write_text(code)
    with norm_mlir.record_launches() as launches:
        assert command(norm_run, "example.mlir", "--simulate", "--rows=2")[0] == 0
    assert (
        len([launch for launch in launches if not launch.kernel.endswith(("_sums", "_moments", "_merge"))])
        == 1
    )


@pytest.mark.parametrize(
    "section", PAGES["stages.md"].read_text().split("\n### ")[1:], ids=lambda section: section.split()[0]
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


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "tools").glob("norm_*.py")))
def test_the_flags_in_running_text_exist(capsys, name):
    manual = "".join(page.read_text() for page in PAGES.values())
    mentions = " ".join(re.findall(rf"`{name.replace('_', '-')} ([^`]*)`", manual))
    flags = re.compile(r"(?<![\w-])--?[a-z][\w-]*")
    with pytest.raises(SystemExit):
        tool(name).main(["--help"])
    assert set(flags.findall(mentions)) <= set(flags.findall(capsys.readouterr().out))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links(page):
    for path, anchor in re.findall(
        r"[^\"]\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES["README.md"].read_text()
