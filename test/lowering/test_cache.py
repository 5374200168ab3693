"""The disk cache: what makes a hit, and that no accident costs more than a recompile."""

import errno
import os
import resource
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import msgspec
import pytest
from harness import VARIANTS_FILE, inputs_for, variant

import norm_mlir
from norm_mlir.dialect.context import parse
from norm_mlir.lowering import environment
from norm_mlir.lowering.backends.base import Backend
from norm_mlir.lowering.backends.cpu.backend import CPU, HOST
from norm_mlir.lowering.pipeline import cache
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.passes.schedule.pins import Entry, Tuning
from norm_mlir.runtime.kernel import load_kernel
from norm_mlir.tools import norm_compile

TEXT = variant("rmsnorm", 8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NORM_CACHE_DIR", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


def compiled(text=TEXT, target="sm_90", **options):
    return build(parse(text), ScheduleOptions(target, **options), cached=True)


def hits(*arguments, **options):
    return list(compiled(*arguments, **options).seconds) == ["cache"]


def test_a_hit_is_the_same_build():
    text = variant("rmsnorm_add_dq", 64)
    first, second = compiled(text, "gfx942"), compiled(f"\n// moved down\n{text}", "gfx942")
    assert "asm" in first.seconds and list(second.seconds) == ["cache"]
    assert first == second and second.interfaces[0].arguments == first.interfaces[0].arguments


def test_a_cached_kernel_runs(machine, monkeypatch):
    arguments = inputs_for(TEXT)
    load_kernel.cache_clear()
    machine.check(TEXT, *arguments)
    load_kernel.cache_clear()
    monkeypatch.setattr(Backend, "optimise", lambda *_: pytest.fail("it was compiled again"))
    machine.check(TEXT, *arguments)


def test_every_variant_of_interface_is_stored(command):
    arguments = (norm_compile, VARIANTS_FILE, "--emit=manifest", "--timing")
    (_, first, miss), (_, second, hit) = command(*arguments), command(*arguments)
    assert first == second and "scheduled" in miss and "scheduled" not in hit and "cache" in hit


def test_what_the_key_covers(monkeypatch):
    assert not hits() and hits()
    eps = "eps = 1.0e-6 : f32"
    assert not hits(TEXT.replace(eps, "eps = 1.0000001e-6 : f32"))
    assert not hits(TEXT.replace(eps, f"{eps}, weight_offset = 1.0 : f32"))
    assert not hits(target="sm_80")
    assert not hits(alignment=2)
    assert not hits(tuning=Tuning((Entry((("rows_per_block", 2),)),)))
    dynamic = variant("rmsnorm", "?")
    assert not hits(dynamic, row_length=8) and not hits(dynamic, row_length=16)
    monkeypatch.setattr(cache, "COMPILER", b"another")
    assert not hits()


def test_the_key_covers_the_processors_features(monkeypatch):
    assert not hits(target="cpu") and hits(target="cpu")
    monkeypatch.setattr(CPU, "processor", HOST._replace(features=""))
    assert not hits(target="cpu")


def test_the_fingerprint_follows_the_source_wherever_it_is_installed(tmp_path, monkeypatch):
    installed, copy = Path(norm_mlir.__file__).parent, tmp_path / "norm_mlir"
    shutil.copytree(installed, copy, ignore=shutil.ignore_patterns("__pycache__"))  # As a wheel has no links.
    seen = [cache.fingerprint(copy)]
    assert seen == [cache.fingerprint(installed)]
    for name in (
        "__init__.py",
        "dialect/ops/row.py",
        "passes/schedule/tiling.py",
        "lowering/backends/amd/to_rocdl.py",
    ):
        (copy / name).write_text((copy / name).read_text().swapcase())
        seen.append(cache.fingerprint(copy))
    monkeypatch.delitem(sys.modules, "ziglang", raising=False)
    for version in ("1", "2"):
        (tmp_path / "ziglang").mkdir(exist_ok=True)
        (tmp_path / "ziglang" / "__init__.py").touch()
        (tmp_path / f"ziglang-{version}.dist-info").mkdir()
        monkeypatch.syspath_prepend(tmp_path)
        seen.append(cache.fingerprint(copy))
    assert len(set(seen)) == len(seen)


def test_where_it_lives(monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    monkeypatch.setenv("NORM_CACHE_DIR", "~/ours")
    assert environment.cache_dir() == Path("/home/user/ours")
    monkeypatch.setenv("NORM_CACHE_DIR", "")
    assert environment.cache_dir() == Path("/caches/norm-mlir")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert environment.cache_dir() == Path("/home/user/.cache/norm-mlir")


def test_an_entry_is_plain_data(folder):
    compiled()
    (entry,) = folder.iterdir()
    products, _ = msgspec.msgpack.decode(zlib.decompress(entry.read_bytes()[32:]))
    assert ".entry f_kernel" in products["asm"]


def test_a_damaged_entry_is_replaced(folder):
    compiled(target="sm_80")
    (other,) = folder.iterdir()
    right = compiled()
    (entry,) = set(folder.iterdir()) - {other}
    whole = entry.read_bytes()
    flipped = whole[:99] + bytes([whole[99] ^ 1]) + whole[100:]
    for damaged in (b"", whole[: len(whole) // 2], bytes(len(whole)), flipped, other.read_bytes()):
        entry.write_bytes(damaged)
        again = compiled()
        assert again == right and "asm" in again.seconds and hits()


RANKS = """
import multiprocessing, os, pathlib, signal, sys
import numpy as np
import norm_mlir

function = norm_mlir.compile(sys.argv[1], "cpu")["f"]
ones = np.ones((1, 8), norm_mlir.dialect.types.BF16.dtype)
fork = multiprocessing.get_context("fork")

def start(count, target):
    ranks = [fork.Process(target=target) for _ in range(count)]
    for step in ("start", "join"):
        for process in ranks:
            getattr(process, step)()
    return [process.exitcode for process in ranks]

def die_before_the_rename():
    pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    function(ones, ones[0])

def rank():
    together.wait()
    assert (function(ones, ones[0]) == 1).all()

assert start(1, die_before_the_rename) == [-signal.SIGKILL]
(left,) = pathlib.Path(os.environ["NORM_CACHE_DIR"]).iterdir()
os.utime(left, (0, 0))
together = fork.Barrier(8)
assert start(8, rank) == [0] * 8
"""


def test_a_process_is_killed_and_then_eight_ranks_start_at_once(folder):
    done = subprocess.run([sys.executable, "-c", RANKS, TEXT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (entry,) = folder.iterdir()  # What the killed process left is old, and so has gone.
    assert cache.load(entry.stem)


def test_a_full_disk(folder):
    """No file may grow past 100 bytes, so the write fails part of the way through."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        built = compiled(target="gfx942")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(folder.iterdir()) == [] and built == compiled(target="gfx942")


def test_a_read_only_disk_still_gives_hits(monkeypatch):
    def refuse(*_, **__):  # Permissions would not stop root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    compiled()
    for owner, name in ((os, "utime"), (os, "mkdir"), (Path, "write_bytes"), (Path, "unlink")):
        monkeypatch.setattr(owner, name, refuse)
    assert hits() and not hits(alignment=2) and not hits(alignment=2)


def test_a_folder_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NORM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert not hits() and not hits()


def test_the_least_recently_used_go_and_nothing_else(folder, monkeypatch):
    monkeypatch.setenv("NORM_CACHE_SIZE", "20K")
    folder.mkdir(parents=True)
    (notes := folder / "notes.kernel").write_bytes(bytes(30_000))
    os.utime(notes, (0, 0))
    keys = [cache.key(str(number)) for number in range(60)]
    for number, key in enumerate(keys):
        cache.store(key, os.urandom(1000))
        os.utime(folder / f"{key}.kernel", (number + 1, number + 1))
        assert cache.load(keys[0])
        assert sum(file.stat().st_size for file in folder.iterdir() if file != notes) <= 20 << 10
    assert notes.exists() and all(map(cache.load, keys[-10:])) and not any(map(cache.load, keys[1:40]))


def test_the_size_variable(folder, monkeypatch):
    monkeypatch.setenv("NORM_CACHE_SIZE", "0")
    assert not hits() and not folder.exists()
    monkeypatch.setenv("NORM_CACHE_SIZE", "2 GiB")
    assert environment.cache_size() == 2 << 30
    monkeypatch.setenv("NORM_CACHE_SIZE", "-1")
    with pytest.raises(norm_mlir.NormError, match=r"NORM_CACHE_SIZE must be a number of bytes.*'-1'"):
        compiled()
