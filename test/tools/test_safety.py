"""Names stay text, outputs are whole, and threads, forks and many calls do no harm."""

import gc
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from harness import one_op, variant

import norm_mlir
from norm_mlir.dialect.context import parse, session
from norm_mlir.dialect.rewriting import walk
from norm_mlir.passes.schedule.tuning_file import as_tuning
from norm_mlir.runtime.devices import threads
from norm_mlir.tools import norm_compile, norm_gen, norm_import, norm_opt, norm_tune

ADD = one_op("fused_add", ["?x?xf32"] * 2, ["?x?xf32"])
NAME = '../../up */ "); ??/\n#error\n$(touch x) `id` ${A};=1,\\ é'


def test_a_name_stays_text(command, tmp_path, monkeypatch):
    (here := tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(here)
    monkeypatch.setenv("NORM_DUMP_DIR", "out/dump")
    quoted = "".join(f"\\{byte:02X}" for byte in NAME.encode())
    (file := tmp_path / "in.mlir").write_text(variant("rmsnorm", 8).replace("@f", f'@"{quoted}"'))
    assert command(norm_gen, file, "-g", "-l", "-w", "out", "--target=cpu")[0] == 0
    assert (
        command(norm_tune, file, "--target=gfx942", "--budget=1", "--shape=1x8", "-o", "out/t.yaml")[0] == 0
    )
    manifest = json.loads(command(norm_compile, file, "--emit=manifest")[1])
    assert manifest["kernels"][0]["name"].isidentifier() and len(as_tuning("out/t.yaml").entries) == 1
    written = [path for path in tmp_path.rglob("*") if path.is_file() and path != file]
    assert all(
        here / "out" in path.parents and path.name.replace("-", "_").replace(".", "_").isidentifier()
        for path in written
    )
    subprocess.run(
        ["cc", "-std=c11", "-Wall", "-Werror", "-c", "out/norm_tables.c", "-I", "out", "-Wa,-Iout"],
        check=True,
    )
    assert NAME.encode() + b"\0" in Path("norm_tables.o").read_bytes()


@pytest.mark.parametrize("tool", [norm_compile, norm_import, norm_opt])
def test_ctrl_c_while_writing(command, tmp_path, monkeypatch, tool):
    def write_half(path, data):
        with open(path, "wb") as file:
            file.write(data[: len(data) // 2])
        raise KeyboardInterrupt

    (file := tmp_path / "in.mlir").write_text(ADD)
    (output := tmp_path / "out").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert command(tool, file, "-o", output) == (130, "", "")
    assert sorted(tmp_path.iterdir()) == [file, output] and output.read_text() == "old"


def test_ctrl_c_leaves_no_part_of_a_library(command, tmp_path, monkeypatch):
    def replace_and_interrupt(source, destination):
        monkeypatch.undo()
        os.replace(source, destination)
        raise KeyboardInterrupt

    (file := tmp_path / "in.mlir").write_text(variant("rmsnorm", 8))
    assert command(norm_gen, file, "-g", "-w", tmp_path / "whole", "--target=cpu")[0] == 0
    monkeypatch.setattr(os, "replace", replace_and_interrupt)
    assert command(norm_gen, file, "-g", "-w", tmp_path / "cut", "--target=cpu")[0] == 130
    assert sorted(os.listdir(tmp_path / "cut")) == sorted(os.listdir(tmp_path / "whole"))


def test_ctrl_c_inside_the_bindings():
    class Interrupting(str):
        def __eq__(self, other):
            raise KeyboardInterrupt

    with session(), pytest.raises(KeyboardInterrupt):
        module = parse(ADD)
        walk(module.operation, Interrupting())


INTERRUPT_AN_IMPORT = """
import os, signal, sys
class Finder:
    def find_spec(self, name, *_):
        if name == os.environ["INTERRUPTED_MODULE"]:
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Finder())
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


@pytest.mark.parametrize(
    ("program", "module", "status"),
    [
        (["norm-import"], "numpy", 130),
        (["norm-import"], "torch", 130),
        (["-m", "norm_mlir.tools.norm_import"], "numpy", 130),
        (["library.py"], "numpy", -signal.SIGINT),
    ],
)
def test_ctrl_c_during_a_commands_imports(tmp_path, program, module, status):
    (tmp_path / "sitecustomize.py").write_text(INTERRUPT_AN_IMPORT)
    (tmp_path / "model.pt2").write_bytes(b"PK\x03\x04")
    for script in ("norm-import", "library.py"):
        (tmp_path / script).write_text(
            "from norm_mlir.tools.norm_import import main; raise SystemExit(main())"
        )
    path = os.pathsep.join(map(str, (tmp_path, Path(norm_mlir.__file__).parents[1])))
    environment = {**os.environ, "PYTHONPATH": path, "INTERRUPTED_MODULE": module}
    done = subprocess.run(
        [sys.executable, *program, "model.pt2"], cwd=tmp_path, env=environment, capture_output=True
    )
    assert (done.returncode, bool(done.stderr)) == (status, status != 130)


def test_threads_share_one_function(monkeypatch):
    monkeypatch.setenv("NORM_NUM_THREADS", "2")
    add = norm_mlir.compile(ADD, "cpu")["f"]
    threads._worker.cache_clear()

    def work(number):
        x = np.full((600 if number % 2 else 1, 1024), number, "f")
        return (add(x, x) == 2 * number).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(100)))


def test_a_fork_while_another_thread_compiles():
    script = f"""
import os, signal, threading, time, numpy, norm_mlir
from norm_mlir.dialect.context import session
inside = threading.Event()
def compiling():
    with session():
        inside.set()
        time.sleep(0.2)
threading.Thread(target=compiling).start()
inside.wait()
if os.fork() == 0:
    signal.alarm(30)
    x = numpy.ones((2, 8), "f")
    os._exit(int((norm_mlir.compile({ADD!r}, "cpu")["f"](x, x) != 2).any()))
assert os.wait()[1] == 0
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.slow
def test_calls_with_ever_new_shapes_hold_no_more_memory():
    add, x = norm_mlir.compile(ADD, "cpu")["f"], np.ones((8192, 4), "f")
    add(x, x)
    tracemalloc.start()
    try:
        held = []
        for start in (1, 1025, 2049):  # What is remembered of shapes is dropped at every 1024th.
            for rows in range(start, start + 1024):
                add(x[:rows], x[:rows])
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[2] - held[1] < 8 * 1024
