"""Dumping every stage, and going on from a user's file."""

import codecs
import dataclasses
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import gpu_target, variant

import norm_mlir
from norm_mlir import _simulator
from norm_mlir._program import machine_for
from norm_mlir.dialect.context import parse
from norm_mlir.lowering.backends import llvm_child
from norm_mlir.lowering.backends.base import Backend
from norm_mlir.lowering.backends.cpu.backend import HOST
from norm_mlir.lowering.pipeline.stages import build
from norm_mlir.passes.schedule import ScheduleOptions
from norm_mlir.runtime.devices.cpu import CPUExecutable, CPULaunch
from norm_mlir.runtime.planning import PlannedLaunch
from norm_mlir.tools import norm_compile, norm_run


def program(eps="3.0", columns=8, name="f"):
    """Rows of ones give 1/2. With an eps of 15 they give 1/4."""
    x = f"tensor<?x{columns}xf32>"
    return f"""func.func @{name}(%x: {x}) -> {x} {{
      %y = "norm.rmsnorm"(%x) {{eps = {eps} : f32}} : ({x}) -> {x}
      return %y : {x}
    }}\n"""


TEXT, PAIR = program(), program() + program(columns=16, name="g")
ONES = np.ones((3, 8), np.float32)
THREE_TO_FIFTEEN = {
    "3.000000e+00": "1.500000e+01",
    "0x40400000": "0x41700000",
    "0f40400000": "0f41700000",
}


def edit(file, replacements=THREE_TO_FIFTEEN):
    before = after = file.read_bytes()
    for old, new in replacements.items():
        after = after.replace(old.encode(), new.encode())
    if file.suffix in (".hsaco", ".o"):
        after = after.replace(np.float32(3).tobytes(), np.float32(15).tobytes())
    assert after != before
    file.write_bytes(after)
    return file


def find(ending, folder="dump", kernel="f_kernel"):
    (file,) = Path(folder).glob(f"*/{kernel}*{ending}")
    return file


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("_NORM_INSERTION_LEDGER", str(tmp_path / "ledger"))  # Or pytest would hear at exit.
    Path("in.mlir").write_text(TEXT)


@pytest.fixture
def dump(monkeypatch):
    def dump(target="gfx942", text=TEXT):
        with monkeypatch.context() as patch:
            patch.setenv("NORM_DUMP_DIR", "dump")
            return build(parse(text), ScheduleOptions(target))

    return dump


def result(target="gfx942", text=TEXT):
    y = norm_mlir.compile(text, target, simulate=target.startswith("gfx"))["f"](ONES)
    return pytest.approx(float(y.mean()), rel=1e-5)


@pytest.mark.parametrize(
    ("target", "endings"),
    [
        ("gfx942", "gpu.mlir rocdl.mlir llir amdgcn hsaco"),
        ("sm_90", "gpu.mlir nvvm.mlir llir ptx"),
        ("cpu", "llvm-dialect.mlir llir s o"),
    ],
)
def test_every_stage_of_every_kernel_is_dumped_on_a_hit(command, monkeypatch, target, endings):
    Path("in.mlir").write_text(PAIR)
    arguments = (norm_compile, "in.mlir", "--target", target, "--timing", "-o")
    command(*arguments, "first")
    assert "cache" in command(*arguments, "first")[2]
    monkeypatch.setenv("NORM_DUMP_DIR", "new/dump")
    assert command(*arguments, "second")[0] == 0
    assert Path("first").read_bytes() == Path("second").read_bytes()
    for kernel in ("f_kernel", "g_kernel"):
        (folder,) = Path("new/dump").glob(f"{kernel}-{target}-*")
        found = {re.sub(rf"{kernel}\.(\d+-)?", "", file.name) for file in folder.iterdir()}
        assert found == {"SHA256SUMS", "merged.mlir", "scheduled.mlir", "vector.mlir", *endings.split()}
    assert "norm.rmsnorm" in find("fused.mlir", "new/dump", "f").read_text()
    assert "norm.reduce" in find("decomposed.mlir", "new/dump", "f").read_text()


def test_python_dumps_what_it_has_already_loaded_and_only_once_for_a_program(monkeypatch):
    text = program(columns="?")
    assert result("cpu", text) == 0.5
    monkeypatch.setenv("NORM_DUMP_DIR", "dump")
    function = norm_mlir.compile(text, "cpu")["f"]
    function(ONES), function(np.ones((3, 16), np.float32))
    assert len(list(Path("dump").glob("f_kernel-cpu-*/f_kernel.o"))) == 2
    shutil.rmtree("dump")
    function(ONES[:2])
    assert not Path("dump").exists()
    assert result("cpu", text) == 0.5 and find(".o") and find("fused.mlir", kernel="f")


def test_a_failed_compilation_is_dumped_and_its_name_stays_in_the_folder(command, monkeypatch):
    fused = command(norm_compile, "in.mlir", "--emit=fused")[1]
    Path("in.mlir").write_text(fused.replace("@f_kernel", f'@"../../{"k" * 300}"').replace("@f(", '@"../f"('))
    monkeypatch.setenv("NORM_DUMP_DIR", "a/b/dump")
    assert "must be an identifier" in command(norm_compile, "in.mlir")[2]
    assert {file.parent.parent for file in Path().glob("*/**/*.mlir")} == {Path("a/b/dump")}
    assert find("scheduled.mlir", "a/b/dump", "______kkk")


def test_a_dump_that_cannot_be_written(command, monkeypatch):
    monkeypatch.setenv("NORM_DUMP_DIR", "in.mlir")
    status, _, err = command(norm_compile, "in.mlir")
    assert status == 1 and "cannot write to NORM_DUMP_DIR=in.mlir: Not a directory" in err


@pytest.mark.parametrize(
    ("variable", "ending"), [("AMD_INSERT_AMDGCN", "gcn"), ("AMD_INSERT_LLVM_IR", "llir")]
)
def test_an_insertion_runs_is_announced_and_is_never_cached(dump, monkeypatch, capsys, variable, ending):
    dump()
    with monkeypatch.context() as patch:
        patch.setenv("NORM_CACHE_DIR", "cache")
        patch.setenv(variable, str(file := edit(find(ending))))
        assert result() == 0.25
        assert f"f_kernel: inserting {file}" in capsys.readouterr().err and not Path("cache").exists()
        edit(file, {new: old for old, new in THREE_TO_FIFTEEN.items()})
        assert result() == 0.5
    assert result() == 0.5


def test_a_hazard_in_inserted_assembly_gets_a_warning_with_its_line(dump, monkeypatch, capsys):
    dump()
    file = edit(find(".amdgcn"), {"\tv_rsq_f32": "\tv_rcp_f32 v1, v1\n\tv_mov_b32 v1, v1\n\tv_rsq_f32"})
    monkeypatch.setenv("AMD_INSERT_AMDGCN", str(file))
    assert build(parse(TEXT), ScheduleOptions()).products["asm"] == file.read_text().rstrip() + "\n"
    line = file.read_text().splitlines().index("\tv_mov_b32 v1, v1") + 1
    assert (
        f"{file}:{line}: warning: hazard on gfx942 at 'v_mov_b32 v1, v1': v1 needs 1"
        in capsys.readouterr().err
    )


def test_a_file_reads_the_same_however_it_was_saved(dump, monkeypatch):
    dump()
    text = edit(find("gcn")).read_text()
    monkeypatch.setenv("AMD_INSERT_AMDGCN", "k.s")
    saved = (codecs.BOM_UTF8 + text.encode(), text.replace("\n", "\r\n").encode("utf-16"), text[:-1].encode())
    for data in saved:
        Path("k.s").write_bytes(data)
        assert build(parse(TEXT), ScheduleOptions()).products["asm"] == text


@pytest.mark.parametrize(
    ("target", "ending"),
    [
        *(("gfx942", e) for e in ("merged.mlir", "scheduled.mlir", "vector.mlir", "gpu.mlir", "rocdl.mlir")),
        ("gfx1201", ".amdgcn"),
        *(("cpu", ending) for ending in ("llvm-dialect.mlir", ".llir", ".s", ".o")),
    ],
)
def test_any_stage_is_overridden_from_a_whole_copy(dump, monkeypatch, capsys, target, ending):
    dump(target, PAIR)
    shutil.copytree("dump", "copy")
    file = edit(find(ending, "copy"))
    monkeypatch.setenv("NORM_OVERRIDE_DIR", "copy")
    assert result(target) == 0.25 and f"inserting {file}" in capsys.readouterr().err


@pytest.mark.parametrize("data", ["", "@data = global [4088 x i8] zeroinitializer, align 8"])
def test_an_inserted_object_may_call_the_c_library(dump, monkeypatch, data):
    """The calls need a GOT, whether the object has no writable data or a page full of it."""
    dump("cpu")
    code = f"""{data}
    declare ptr @memcpy(ptr, ptr, i64)
    declare ptr @memmove(ptr, ptr, i64)
    define void @f_kernel(ptr %x, ptr %y) {{
      call ptr @memcpy(ptr %y, ptr %x, i64 48)
      %rest = getelementptr i8, ptr %y, i64 48
      call ptr @memmove(ptr %rest, ptr %x, i64 48)
      ret void
    }}"""
    find(".o").write_bytes(llvm_child.object_file(code.encode(), HOST))
    monkeypatch.setenv("NORM_OVERRIDE_DIR", "dump")
    assert result("cpu") == 1


@pytest.mark.gpu
@pytest.mark.skipif(not gpu_target(), reason="needs a GPU")
@pytest.mark.parametrize("stage", ["vector.mlir", ".llir", "assembly"])
def test_an_override_runs_on_the_gpu(monkeypatch, stage):
    def run():
        return pytest.approx(norm_mlir.compile(TEXT)["f"](ONES).mean(), rel=1e-5)

    assembly = ".ptx" if gpu_target().startswith("sm_") else ".amdgcn"
    monkeypatch.setenv("NORM_DUMP_DIR", "dump")
    assert run() == 0.5
    file = edit(find(stage.replace("assembly", assembly)))
    monkeypatch.setenv("NORM_OVERRIDE_DIR", "dump")
    assert run() == 0.25
    if stage == "assembly":
        edit(file, {"mul": "no_such_instruction"})
        with pytest.raises(norm_mlir.NormError, match=r"cuModuleLoadData failed|cannot assemble"):
            run()


@pytest.mark.gpu
@pytest.mark.skipif(not gpu_target(), reason="needs a GPU")
def test_a_joined_binary_loads_on_the_gpu(dump, monkeypatch):
    dump(gpu_target(), PAIR)
    edit(find(".llir"))
    monkeypatch.setenv("NORM_OVERRIDE_DIR", "dump")
    binary = build(parse(PAIR), ScheduleOptions(gpu_target())).products["binary"]
    driver = machine_for(None, simulate=False).driver
    with driver.on(0):
        assert driver.load(binary, "f_kernel") and driver.load(binary, "g_kernel")


def test_the_stages_of_a_module_are_overridden_in_place(dump, monkeypatch):
    dump()
    file = edit(find("fused.mlir", kernel="f"))
    monkeypatch.setenv("NORM_OVERRIDE_DIR", "dump")
    assert "0x41700000" in build(parse(TEXT), ScheduleOptions(), "asm").products["asm"]
    assert result() == 0.25
    edit(file, {"@f(": "@h("})
    with pytest.raises(norm_mlir.NormError, match="must define @f with the arguments"):
        result()


def test_an_edited_schedule_changes_the_launch(dump, command, monkeypatch):
    rows = dump().interfaces[0].schedule.rows_per_block
    edit(find("scheduled.mlir"), {f"rows_per_block = {rows}": f"rows_per_block = {rows // 2}"})
    monkeypatch.setenv("NORM_OVERRIDE_DIR", "dump")
    (kernel,) = json.loads(command(norm_compile, "in.mlir", "--emit=manifest")[1])["kernels"]
    with norm_mlir.record_launches() as launches:
        assert result() == 0.5
    assert kernel["rows_per_block"] == rows // 2 and launches[0].block == kernel["block"][0] == 128


def test_the_latest_edit_wins_in_one_kernels_folder(dump, monkeypatch, capsys):
    dump()
    early, late = edit(find("vector.mlir")), edit(find("gcn"), {"0x40400000": "0x427c0000"})
    monkeypatch.setenv("NORM_OVERRIDE_DIR", str(late.parent))
    assert result() == 0.125 and f"ignoring {early}" in capsys.readouterr().err


def test_a_dump_by_another_compiler_is_no_edit(dump, command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Backend, "optimise", lambda *given, real=Backend.optimise: real(*given) + "; older\n")
        dump()
    monkeypatch.setenv("NORM_OVERRIDE_DIR", "dump")
    status, _, err = command(norm_compile, "in.mlir", "-o", "out")
    assert status == 0 and "nothing was inserted" in err and "inserting" not in err


def test_dumping_never_overwrites_the_edit(dump, command, monkeypatch):
    dump()
    monkeypatch.setenv("NORM_DUMP_DIR", "dump")
    with monkeypatch.context() as patch:
        patch.setenv("NORM_OVERRIDE_DIR", "dump")
        edited = (file := edit(find("gpu.mlir"))).read_text()
        assert command(norm_compile, "in.mlir", "-o", "out")[0] == 0
    assert file.read_text() == edited
    assert "0x41700000" in Path(f"{file.parent}-inserted", "f_kernel.amdgcn").read_text()
    monkeypatch.setenv(
        "AMD_INSERT_AMDGCN", str(file := edit(file.with_name("f_kernel.amdgcn"), {"f_k": "h_k"}))
    )
    assert command(norm_compile, "in.mlir", "-o", "out")[0] == 1 and "h_kernel" in file.read_text()


@pytest.mark.parametrize("target", ["gfx942", "sm_90", "cpu"])
def test_one_kernel_of_a_binary_is_replaced(dump, monkeypatch, target):
    dump(target, PAIR)
    edit(find("vector.mlir", kernel="g_kernel"))
    monkeypatch.setenv("NORM_OVERRIDE_DIR", "dump")
    built = build(parse(PAIR), ScheduleOptions(target), keep=["vector"])
    assert [interface.name for interface in built.interfaces] == ["f_kernel", "g_kernel"]
    for stage in ("vector", "llvm", "asm"):
        text = built.products[stage]
        assert any(0 <= text.find(old) < text.find(new) for old, new in THREE_TO_FIFTEEN.items())
    binary, assembly = built.products["binary"], built.products["asm"]
    if target == "gfx942":
        assert list(_simulator.load(binary, assembly).kernels) == ["f_kernel", "g_kernel"]
    elif target == "sm_90":
        assert re.findall(r"\.(version|target|entry) ", assembly) == ["version", "target", "entry", "entry"]
    else:
        for interface, value in zip(built.interfaces, (0.5, 0.25)):
            executable = CPUExecutable(dataclasses.replace(built, interfaces=(interface,)))
            x = np.ones(16, np.float32)
            planned = PlannedLaunch(1, interface.geometry(1), (0, 0), (1, 0, 0))
            CPULaunch(executable, [planned]).run([x.ctypes.data, x.ctypes.data], 0)
            assert x[0] == pytest.approx(value)


def test_a_file_of_several_kernels_replaces_each(command, monkeypatch):
    Path("in.mlir").write_text(PAIR)
    command(norm_compile, "in.mlir", "--emit=asm", "-o", "k.s")
    monkeypatch.setenv("AMD_INSERT_AMDGCN", str(edit(Path("k.s"))))
    assert command(norm_compile, "in.mlir", "--emit=asm")[1] == Path("k.s").read_text()
    status, out, err = command(norm_run, "in.mlir", "--simulate", "--rows=1")
    assert (status, out.count("MISMATCH"), err.count("inserting")) == (1, 2, 2)


NO_STAMP = {"norm-mlir kernel": ""}
UNSELECTABLE = {"  ret void": "  call void @llvm.nvvm.exit()\n  ret void"}


@pytest.mark.parametrize(
    ("target", "ending", "replacements", "message"),
    [
        ("gfx942", "gcn", {"s_endpgm": "s_end"}, r"f_kernel.amdgcn:\d+:2: error: invalid instruction"),
        ("gfx942", "gcn", {"s_endpgm": "s_branch nowhere"}, "undefined.*nowhere"),
        ("gfx942", "gcn", {"--gfx942": "--gfx950"}, "has target=gfx950, but this one needs target=gfx942"),
        ("gfx942", "gcn", {"by_value": "global_buffer"}, r"takes the arguments \(ptr, ptr, ptr"),
        ("gfx942", "gcn", {"      - 256": "      - 64"}, "workgroups of 64 threads, but gets 256"),
        ("gfx942", "gcn", {"row_length=8": "row_length=16"}, "has row_length=16"),
        ("gfx942", "hsaco", {"\x7fELF": "text"}, "not a linked AMD code object"),
        ("gfx942", "llir", {"fadd": "fad"}, r"f_kernel.llir:\d+:\d+: error"),
        (
            "gfx942",
            "llir",
            {"inreg %4)": "inreg %4, i32 %more)"},
            r"arguments \(ptr, ptr, i64, i64, i64, i32\)",
        ),
        ("gfx942", "llir", {'"amdgcn-amd-amdhsa"': '"nvptx64"'}, "it is for nvptx64"),
        ("gfx942", "llir", UNSELECTABLE, "Cannot select"),
        ("gfx942", "gpu.mlir", {"arith.addf": "arith.add"}, r"gpu.mlir:\d+:\d+: error: .*\n.*arith.add "),
        ("gfx942", "gpu.mlir", {"prefetch = 0": "prefetch = 1"}, "another norm.schedule"),
        ("gfx942", "rocdl.mlir", {"@f_kernel(%": "@other(%"}, "does not define f_kernel"),
        ("gfx942", "merged.mlir", {"x8x": "x16x"}, "has row_length=16"),
        ("gfx942", "merged.mlir", {"?x": "4x"}, r"must have the arguments \(tensor<\?x8xf32>\)"),
        ("gfx942", "scheduled.mlir", {"gfx942": "gfx950"}, "has target=gfx950"),
        ("sm_90", "ptx", {".target sm_90": ".target sm_80"}, "has target=sm_80"),
        ("sm_90", "ptx", {".u64 f_kernel_param_4": ".u32 f_kernel_param_4"}, "takes the arguments"),
        ("sm_90", "ptx", {".maxntid ": ".maxntid 1 //"}, "at most 1 threads"),
        ("cpu", ".s", {"f_kernel": "other"}, "does not define f_kernel"),
        ("cpu", ".s", {"f_kernel:": "f_kernel: what"}, r"f_kernel.s:\d+:\d+: error"),
        ("cpu", ".s", {"f_kernel:": "f_kernel: .quad missing_symbol"}, "missing_symbol"),
        ("cpu", ".s", {"\t.text": '.section .tbss,"awT",@nobits\n.zero 4\n.text'}, "thread-local"),
        ("cpu", ".o", {"\x7fELF": "text"}, "cannot insert"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_a_bad_edit(dump, command, monkeypatch, target, ending, replacements, message):
    dump(target)
    file = edit(find(ending), replacements)
    monkeypatch.setenv("NORM_OVERRIDE_DIR", "dump")
    status, _, err = command(norm_compile, "in.mlir", "--target", target, "-o", "out")
    error = err.partition("\n")[2]
    assert status == 1 and re.search(message, error) and str(file) in error and not Path("out").exists()


@pytest.mark.parametrize(
    ("variable", "value", "flags", "message"),
    [
        ("AMD_INSERT_AMDGCN", "none.s", [], "cannot read AMD_INSERT_AMDGCN=none.s: No such file"),
        ("AMD_INSERT_AMDGCN", "dump", [], "Is a directory"),
        ("AMD_INSERT_AMDGCN", "*.hsaco", [], "must be text, but is binary"),
        ("AMD_INSERT_LLVM_IR", "*.amdgcn", [], "matches no kernel: it has no 'define amdgpu_kernel' line"),
        ("AMD_INSERT_AMDGCN", "*.amdgcn", ["--target=cpu"], "these were compiled: f_kernel for cpu"),
        ("AMD_INSERT_LLVM_IR", "*.llir", ["--target=gfx950"], "has target=gfx942"),
        ("NORM_OVERRIDE_DIR", "none", [], "cannot read NORM_OVERRIDE_DIR=none: No such file"),
        ("NORM_OVERRIDE_DIR", "dump", ["--target=gfx950"], "has f_kernel for gfx942, but not for gfx950"),
        ("NORM_OVERRIDE_DIR", "dump", ["--alignment=4"], "NORM_OVERRIDE_DIR=dump matches no kernel"),
    ],
)
def test_a_wrong_file(dump, command, monkeypatch, variable, value, flags, message):
    dump()
    monkeypatch.setenv(variable, str(find(value[1:])) if "*" in value else value)
    status, _, err = command(norm_compile, "in.mlir", *flags, "-o", "out")
    assert status == 1 and message in err and not Path("out").exists()


def test_another_kernel_of_the_same_name(dump, monkeypatch):
    dump(text=variant("rmsnorm", 8))
    monkeypatch.setenv("AMD_INSERT_AMDGCN", str(find("gcn")))
    with pytest.raises(norm_mlir.NormError, match=r"has arguments=bf16\*,bf16\*,bf16\*"):
        result()
    edit(find("gcn"), NO_STAMP)
    with pytest.raises(norm_mlir.NormError, match=r"takes the arguments \(ptr, ptr, ptr, i64"):
        result()


def test_a_file_that_matches_no_kernel(dump, command, monkeypatch):
    dump(text=program(name="g"))
    monkeypatch.setenv("AMD_INSERT_AMDGCN", str(find("gcn", kernel="g_kernel")))
    monkeypatch.delenv("_NORM_INSERTION_LEDGER")
    message = "which defines g_kernel, matches no kernel; these were compiled: f_kernel for"
    status, _, err = command(norm_run, "in.mlir", "--simulate")
    assert status == 1 and message in err
    script = f"import norm_mlir, numpy; norm_mlir.compile({TEXT!r}, 'cpu')['f'](numpy.ones((1, 8), 'f'))"
    assert message in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
