"""Builds and installs the library with CMake, and runs the C example against the installed package."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aot_binding as c
import numpy as np
import pytest
from aot_harness import STRICT, as_tensor, build_library, listed, register_dump
from harness import CHIPS, VARIANTS_FILE, assert_within_tolerance, gpu_target, inputs_for, variant

ROOT = Path(__file__).parents[2]
GENERATOR = "-GNinja" if shutil.which("ninja") else "-GUnix Makefiles"

needs_gpu = pytest.mark.skipif(not gpu_target(), reason="there is no GPU")


def cmake(*arguments, **environment):
    command = ["cmake", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def configure(source, build, *flags, **options):
    options |= {"CMAKE_C_FLAGS": " ".join(STRICT[1:]), "Python3_EXECUTABLE": sys.executable}
    cmake("-S", source, "-B", build, *flags, *(f"-D{name}={value}" for name, value in options.items()))


def example(folder):
    """Installs folder/build, moves the installation, and builds the example against that."""
    cmake("--install", folder / "build", "--prefix", folder / "first")
    (folder / "first").rename(folder / "prefix")
    configure(
        ROOT / "examples/ahead_of_time", folder / "example", GENERATOR, CMAKE_PREFIX_PATH=folder / "prefix"
    )
    cmake("--build", folder / "example")
    return folder / "example" / "check_kernels"


def widths_run(*command, **options):
    """The widths at which each kernel was right."""
    done = subprocess.run(command, capture_output=True, text=True, **options)
    wrong = [line for line in done.stdout.splitlines() if not line.endswith("right")]
    assert (done.returncode, wrong) == (0, []), done.stderr
    widths = {}
    for name, columns in re.findall(r"(\w+) at (\d+) columns: right", done.stdout):
        widths.setdefault(name, set()).add(int(columns))
    return widths


def assert_every_kernel_ran_at_its_edges(widths, folder):
    """A bucket's name gives its upper edge, and its neighbour's name its lower one."""
    blobs = listed(folder / "build/library/generated")
    assert widths.keys() == {blob.name.split(".")[0] for blob in blobs if blob.suffix not in (".c", ".h")}
    for name, columns in widths.items():
        if match := re.fullmatch(r"(\w+)_n(\d+)(_v8|_v1|)", name):
            stem, edge, vectors = match[1], int(match[2]), match[3]
            others = [widths[other] for other in widths if other.startswith(stem) and other.endswith(vectors)]
            assert edge in columns and edge + (8 if vectors == "_v8" else 1) in set().union(*others)


def times(folder):
    return {
        path: path.stat().st_mtime_ns
        for path in folder.rglob("*.*")
        if path.suffix in (".c", ".h", ".o", ".so")
    }


def test_on_the_cpu_with_make(tmp_path):
    folder = tmp_path / "a b é"
    build, wanted = folder / "build", "rmsnorm_fp16_postadd_dynamic_int8_*,layernorm_bf16_noadd_noquant_*"
    configure(ROOT, build, "-GUnix Makefiles", NORM_TARGET="cpu", NORM_FILTER=wanted)
    cmake("--build", build)
    built, names = times(build), (build / "library/generated/norm_blobs.txt").stat().st_mtime_ns
    cmake(build)
    cmake("--build", build)
    assert (times(build), (build / "library/generated/norm_blobs.txt").stat().st_mtime_ns) == (built, names)
    assert_every_kernel_ran_at_its_edges(widths_run(example(folder)), folder)
    # An option that changes only the kernels' contents takes effect too.
    configure(ROOT, build, NORM_TRAITS="stats=no")
    cmake("--build", build)
    library = c.Library(build / "library/libnorm_kernels.so.0.1")  # Programs linked with 0.1 ask for this.
    outcome = library.forward((c.LAYERNORM, c.BF16, c.BF16, 0, 0), rows=0, columns=8, mean=64)
    assert outcome == (
        c.NOT_BUILT,
        "layernorm_bf16_noadd_noquant was built without statistics, but mean is not NULL",
    )


@pytest.mark.parametrize(
    ("chip", "wanted"),
    [
        ("gfx942", "layernorm_bf16_preadd_smooth_fp8_*"),
        *(
            pytest.param(
                chip, "rmsnorm_fp16_postadd_dynamic_*,layernorm_bf16_noadd_noquant_*", marks=pytest.mark.slow
            )
            for chip in CHIPS
        ),
    ],
)
def test_through_the_stand_in_hip_library(tmp_path, chip, wanted):
    import standin_hip  # It needs the simulator's packages, and the tests on a GPU do not.

    configure(ROOT, tmp_path / "build", GENERATOR, NORM_TARGET=chip, NORM_FILTER=wanted, NORM_SHARED="OFF")
    cmake("--build", tmp_path / "build", NORM_DUMP_DIR=str(tmp_path / "dump"))
    program, hip = example(tmp_path), standin_hip.build(tmp_path / "hip/libamdhip64.so", 7)
    with standin_hip.GPUs(chip) as gpus:
        register_dump(gpus, tmp_path / "dump")
        environment = gpus.environment | {"LD_LIBRARY_PATH": str(hip.parent)}
        widths = widths_run(program, "*", "2", env=environment, pass_fds=[gpus.fd])
    assert not gpus.faults and {launch.name for launch in gpus.launches} == widths.keys()
    assert_every_kernel_ran_at_its_edges(widths, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=[pytest.mark.gpu, needs_gpu])])
def test_the_whole_default_set(tmp_path, where):
    configure(ROOT, tmp_path / "build", GENERATOR, NORM_TARGET=gpu_target() if where == "gpu" else where)
    cmake("--build", tmp_path / "build")
    program = example(tmp_path)
    parts = [
        f"{op}*_{type_}_{add}*" for op in "rl" for type_ in ("fp16", "bf16") for add in ("no", "pre", "post")
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = list(pool.map(lambda pattern: widths_run(program, pattern, "11"), parts))
    widths = {name: columns for part in found for name, columns in part.items()}
    assert_every_kernel_ran_at_its_edges(widths, tmp_path)
    print(f"{len(widths)} kernels were right at {sum(map(len, widths.values()))} widths in all")


@pytest.mark.gpu
@needs_gpu
def test_a_call_is_captured_in_pytorchs_graph(tmp_path):
    import torch

    flags = f"--target={gpu_target()}", "--filter=rmsnorm_bf16_noadd_noquant_n128_v8"
    library = c.Library(build_library(tmp_path, *flags))
    x, y, weight = (
        torch.ones(*size, dtype=torch.bfloat16, device="cuda") for size in ((9, 128), (9, 128), (128,))
    )
    args = {"rows": 9, "columns": 128, "x": x.data_ptr(), "y": y.data_ptr(), "weight": weight.data_ptr()}

    def call():
        stream = torch.cuda.current_stream().cuda_stream
        assert library.forward((c.RMSNORM, c.BF16, c.BF16, 0, 0), stream, **args)[0] == c.OK

    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    x.fill_(-3)
    graph.replay()
    assert (y == -1).all()


@pytest.mark.slow
def test_the_wheel_carries_a_project_that_builds_a_model(tmp_path):
    """setuptools lays out the wheel's contents, from a copy so that the checkout stays clean."""
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "norm_mlir", source / "norm_mlir", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "norm_mlir_vllm.py"):
        shutil.copy(ROOT / name, source)
    lay_out = [sys.executable, "-c", "import setuptools; setuptools.setup()", "build_py", "-d", site]
    subprocess.run(lay_out, cwd=source, check=True, capture_output=True)
    ask = [sys.executable, "-m", "norm_mlir.tools.norm_gen", "--cmake_dir"]
    project = Path(subprocess.check_output(ask, cwd=site, text=True).strip())
    assert project.is_relative_to(site)
    model = shutil.copy(VARIANTS_FILE, tmp_path / "my model.mlir")
    configure(project, tmp_path / "build", GENERATOR, NORM_TARGET="cpu", NORM_MODEL=model)
    # An edited model is listed again.
    Path(model).write_text(text := variant("rmsnorm", 24))
    cmake("--build", tmp_path / "build")
    inputs = inputs_for(text)
    y, library = np.zeros_like(inputs[0]), c.Library(tmp_path / "build/libnorm_kernels.so")
    assert library.launch("f", [*map(as_tensor, inputs)], [as_tensor(y)]) == (c.OK, "f_n24_a1")
    assert_within_tolerance(text, inputs, [y])
