"""norm-gen's flags, its list, and the files that it writes."""

import errno
import itertools
import os
import re
import shlex
from pathlib import Path

import pytest
from aot_harness import listed
from harness import VARIANTS_FILE, one_op, variant

from norm_mlir._aot import compiling
from norm_mlir._aot.standard_set import choices, standard_set
from norm_mlir.dialect.errors import NormError
from norm_mlir.passes.targets import find_target
from norm_mlir.tools import norm_gen

ONE = "--filter=rmsnorm_fp16_noadd_noquant_n128_v8"


@pytest.fixture
def kernels(command, tmp_path):
    """The names of the binaries that --list_blobs gives for some flags."""

    def run(*flags):
        assert command(norm_gen, "-l", "-w", tmp_path / "out", *flags) == (0, "", "")
        return [path.name for path in listed(tmp_path / "out") if path.suffix not in (".c", ".h")]

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_default_set(kernels):
    names = kernels()
    assert len(set(names)) == len(names) == 780
    quants = ["noquant", *map("_".join, itertools.product(("dynamic", "smooth"), ("int8", "fp8")))]
    parts = ("rmsnorm", "layernorm"), ("fp16", "bf16"), ("noadd", "preadd", "postadd"), quants
    for stem in map("_".join, itertools.product(*parts)):
        assert {f"{stem}_loop_v8.gfx942.hsaco", f"{stem}_loop_v1.gfx942.hsaco"} <= set(names)


@pytest.mark.parametrize(("target", "multiples"), [("gfx942", (8, 1)), ("cpu", (1,))])
def test_buckets_leave_no_gap(target, multiples):
    function = next(standard_set(choices("both", "all", 0), find_target(target)))
    for step in multiples:
        ranges = [bucket.lengths for bucket in function.buckets if bucket.lengths.step == step]
        assert [lengths[0] for lengths in ranges] == [step, *(lengths[-1] + step for lengths in ranges[:-1])]
        assert ranges[-1][-1] == 1 << 24


@pytest.mark.parametrize(
    ("flags", "count", "pattern"),
    [
        ("-a layernorm -t type=fp16,add=none,post,quant=none", 26, "layernorm_fp16_(no|post)add_noquant_.*"),
        ("--api=rmsnorm,layernorm -r 1 --traits=codes=fp8,quant=smooth", 78, r"\w+_bf16_\w+_smooth_fp8_.*"),
        ("-a fwd -r 1 -f *_preadd_noquant_n256_v?,rms*_noadd_noquant_loop_v1", 5, r".*(n256_v.|loop_v1)\..*"),
        ("-r 1 -t add=pre,quant=none --target gfx950,gfx942,gfx950", 52, r".*\.gfx9(42|50)\.hsaco"),
        ("-r 1 -t add=pre,quant=none --target sm_90", 26, r".*\.sm_90\.ptx"),
    ],
)
def test_flags_choose_kernels(kernels, flags, count, pattern):
    names = kernels(*flags.split())
    assert len(names) == count and all(re.fullmatch(pattern, name) for name in names)


def test_the_list_is_overwritten_and_names_what_is_written(command, kernels, tmp_path):
    kernels("-r1", "-t", "quant=none")
    assert kernels("-t", "quant=none", ONE) == ["rmsnorm_fp16_noadd_noquant_n128_v8.gfx942.hsaco"]
    folder, names = tmp_path / "out", listed(tmp_path / "out")
    (folder / "norm_blobs.txt").unlink()
    status, output, errors = command(norm_gen, "--gen_blobs", "--working_path", folder, ONE)
    assert (status, output) == (0, "") and "1/1" in errors
    assert sorted(folder.iterdir()) == sorted(names)


def test_processes_and_folders_change_no_byte(command, tmp_path, monkeypatch):
    flags = "-g", "-a", "rmsnorm", "-t", "quant=none,add=none", "-f", "*_n128_*,*_n256_*,*_n512_*"
    assert command(norm_gen, *flags, "-j1", "-w", tmp_path / "one")[0] == 0
    monkeypatch.setenv("NORM_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr(compiling, "build", None)  # Only other processes can compile now.
    assert command(norm_gen, *flags, "-j2", "-w", tmp_path / "made" / "two")[0] == 0
    assert contents(tmp_path / "one") == contents(tmp_path / "made" / "two")


class Deadly:
    def __reduce__(self):
        return os._exit, (9,)


def test_a_process_that_dies_is_an_error():
    with pytest.raises(NormError, match="a compiling process died"):
        list(compiling.compile_all([Deadly()] * 8, jobs=2))


def test_a_second_run_comes_from_the_cache(command, tmp_path, monkeypatch):
    flags = "-g", "-t", "quant=none,add=none", ONE, "-w"
    assert command(norm_gen, *flags, tmp_path / "one")[0] == 0
    monkeypatch.setattr("norm_mlir.lowering.backends.toolchain.assemble", None)
    assert command(norm_gen, *flags, tmp_path / "two")[0] == 0
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_an_ir_file_takes_the_place_of_the_set(kernels):
    names = kernels(VARIANTS_FILE)
    assert len(names) == 16 and names[:2] == [f"rmsnorm_n8192_a{size}.gfx942.hsaco" for size in (16, 1)]


@pytest.mark.parametrize("failure", ["compiler", "disk"])
def test_a_failure_leaves_the_folder_as_it_was(command, tmp_path, monkeypatch, failure):
    (tmp_path / "norm_kernels.h").write_text("old")

    def refuse(*arguments, **options):
        raise NormError("no")

    def write_bytes(path, data, write_bytes=Path.write_bytes):
        if path.name == "norm_tables.c":
            raise OSError(errno.ENOSPC, "no")
        return write_bytes(path, data)

    if failure == "compiler":
        monkeypatch.setattr(compiling, "build", refuse)
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    status, _, errors = command(norm_gen, "-g", "-l", "-t", "quant=none,add=none", ONE, "-w", tmp_path)
    assert status == 1 and errors.endswith(": no\n")
    assert contents(tmp_path) == {"norm_kernels.h": b"old"}


def test_a_link_in_the_folder_is_not_followed(kernels, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "kept").write_text("mine")
    (tmp_path / "out" / "norm_blobs.txt").symlink_to(tmp_path / "kept")
    assert kernels(VARIANTS_FILE) and (tmp_path / "kept").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --list_blobs, --gen_blobs or both"),
        ("-l -a groupnorm", "unknown api 'groupnorm'"),
        ("-l -t bf16", "--traits must be 'all' or like type=bf16"),
        ("-l -t types=bf16", "unknown trait 'types'; did you mean 'type'?"),
        ("-l -t add=none,both", "unknown value of add 'both'; expected one of none, pre, post"),
        ("-l -r 1 -t type=fp16", "receipt 1 has type=bf16, but not fp16"),
        ("-l -r 2", "unknown receipt '2'; expected one of 0, 1"),
        ("-l --target gfx906", "gfx906 is unsupported"),
        ("-l --target gfx942,cpu", "one kind of memory"),
        ("-l -t quant=none -f bf16", "--filter 'bf16' matches no kernel; one of the names is rmsnorm_fp16_"),
        ("-g -j 0", "--jobs must be at least 1, but is 0"),
        ("-l missing.mlir", "cannot read missing.mlir"),
        ("-l file -r 1", "--receipt chooses from the standard set"),
        ("-l file", "the module has no norm ops to compile"),
        ("-g -t quant=none -w file/out", "cannot write in"),
        ("-l -t quant=none -w 'two\nlines'", "the list has a path on each line"),
    ],
)
def test_bad_flags(command, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    status, _, errors = command(norm_gen, *shlex.split(flags))
    assert status == 1 and message in errors
    assert list(contents(tmp_path)) == ["file"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            one_op("rmsnorm_backward", ["?x8xf32", "?x8xf32", "?x1xf32", "8xf32"], ["?x8xf32", "8xf32"]),
            r"model.mlir:3:\d+: error: norm-gen cannot build this: a sum over rows",
        ),
        (variant("rmsnorm", 8, rows="x".join("?" * 8)), "@f has 9 axes, but the dispatcher takes at most 8"),
        (variant("rmsnorm", 8).replace("@f", r'@"a\00b"'), "holds a zero byte"),
        (
            "module {module {" + one_op("fused_add", ["?x8xf32"] * 2, ["?x8xf32"]) + "}}",
            "this module is nested",
        ),
    ],
    ids=["backward", "rank", "name", "nested"],
)
def test_ir_that_cannot_be_built(command, tmp_path, text, message):
    (tmp_path / "model.mlir").write_text(text)
    status, _, errors = command(norm_gen, "-g", "--target=cpu", "-w", tmp_path, tmp_path / "model.mlir")
    assert status == 1 and re.search(message, errors)
    assert list(contents(tmp_path)) == ["model.mlir"]
