"""The library's use of HIP and CUDA. It keeps the driver that it finds, so each test has a process."""

import ast
import os
import struct
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import aot_binding as c
import numpy as np
import pytest
import standin_hip
from aot_harness import build_library, register_dump
from harness import assert_within_tolerance, inputs_for, one_op

WIDE, NARROW = "rmsnorm_bf16_noadd_noquant_n128_v8", "rmsnorm_bf16_noadd_noquant_n256_v1"
FLAGS = "--receipt=1", "--api=rmsnorm", "--traits=add=none,quant=none"
LOADS = "hipGetDeviceProperties", "hipModuleLoadData"

PRELUDE = """
import ctypes, os, sys, threading
from aot_binding import *
library = Library(sys.argv[1])
def call(**changes):
    args = {"rows": 2, "columns": 128, "x": 0x1000, "weight": 0x2000, "y": 0x3000} | changes
    return library.forward((RMSNORM, BF16, BF16, 0, 0), **args)
"""


class Recorder(standin_hip.GPUs):
    """Runs no launch, so the tensors need not exist. test_aot_cmake.py checks the results."""

    def run(self, launch):
        self.launches.append(launch)

    def _answer(self, name, *request):
        if name in LOADS:
            time.sleep(0.01)  # Other threads get time to miss the same thing.
        return super()._answer(name, *request)


def run_script(library, script, environment, **options):
    command = [sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(script), library]
    environment = {**environment, "PYTHONPATH": str(Path(__file__).parent)}
    return subprocess.check_output(command, env=environment, text=True, **options)


@pytest.fixture(scope="module")
def amd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("amd")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NORM_DUMP_DIR", str(folder / "dump"))
        build_library(folder, *FLAGS, "--target=gfx942,gfx1100", f"--filter={WIDE},{NARROW}")
    standin_hip.build(folder / "rocm7/lib/libamdhip64.so.7", 7)
    standin_hip.build(folder / "rocm5/lib/libamdhip64.so", 5)
    standin_hip.build(folder / "rocm8/core-7.10/lib/libamdhip64.so.8", 7)
    (folder / "rocm8/core-7.9/lib").mkdir(parents=True)
    (folder / "rocm8/core-7.9/lib/libamdhip64.so.7").write_text("an older one, which must not be opened")
    return folder


@pytest.fixture
def on_amd(amd):
    """Runs a script that prints one value, and gives that value and the GPUs."""

    def run(script, *chips, rocm="rocm7", failures=()):
        with Recorder(*chips or ["gfx942:sramecc+:xnack-"]) as gpus:
            register_dump(gpus, amd / "dump")
            gpus.failures.update(failures)
            streams = [gpus.stream(device) for device in range(len(gpus.chips))]
            hip = f"hip = lambda: ctypes.CDLL({str(amd / 'rocm7/lib/libamdhip64.so.7')!r})"
            script = f"streams = {streams}\n{hip}\n{textwrap.dedent(script)}"
            environment = gpus.environment | {"ROCM_PATH": str(amd / rocm)}
            printed = run_script(amd / "libnorm_kernels.so", script, environment, pass_fds=[gpus.fd])
        assert not gpus.faults
        return ast.literal_eval(printed), gpus

    return run


@pytest.mark.parametrize("rocm", ["rocm5", "rocm7", "rocm8"])
def test_length_and_alignment_pick_the_kernel(on_amd, rocm):
    calls = "call(), call(columns=127), call(x=0x1002), call(weight=0x2008), call(y_stride=132)"
    outcomes, gpus = on_amd(f"print([{calls}, call(rows=1, y_stride=132)])", rocm=rocm)
    expected = [WIDE, NARROW, NARROW, NARROW, NARROW, WIDE]
    assert outcomes == [(c.OK, name) for name in expected]
    assert [launch.name for launch in gpus.launches] == expected


def test_threads_on_several_chips_load_everything_once(on_amd):
    script = """
        outcomes, gate = [], threading.Barrier(12)
        def work(device):
            hip().hipSetDevice(device)
            for rows, eps in (0, 0.5), (2, 0.5), (2, 2), (2, 0.5):
                gate.wait()
                outcomes.append(call(rows=rows, stream=streams[device], epsilon=eps))
        threads = [threading.Thread(target=work, args=[i % 3]) for i in range(12)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(outcomes)"""
    outcomes, gpus = on_amd(script, "gfx942", "gfx1100", "gfx942", rocm="none: the program's own is used")
    assert outcomes == [(c.OK, None)] * 12 + [(c.OK, WIDE)] * 36
    assert list(map(gpus.calls.count, LOADS)) == [3, 3] and not gpus.allocations
    assert all(launch.stream for launch in gpus.launches)
    seen = [(launch.device, *struct.unpack_from("<f", launch.arguments, 24)) for launch in gpus.launches]
    assert sorted(seen) == [(device, eps) for device in range(3) for eps in [0.5] * 8 + [2] * 4]


def test_a_repeated_call_only_launches(on_amd):
    """That is all that a graph capture allows."""
    _, gpus = on_amd("print([call(), call(x=0x5000, rows=9, epsilon=3)])")
    assert gpus.calls[-3:] == ["hipModuleGetFunction", *["hipModuleLaunchKernel"] * 2]


def test_a_batch_of_more_than_2_to_the_32_threads_is_split(on_amd):
    rows = (1 << 30) + 1
    outcome, gpus = on_amd(f"print(call(rows={rows}, y_stride=136))")
    assert outcome == (c.OK, WIDE) and len(gpus.launches) == 3
    done = 0
    for launch in gpus.launches:
        x, weight, y, _, count, *rest = struct.unpack("@3qf4q", launch.arguments)
        assert (x, weight, y, *rest) == (0x1000 + 256 * done, 0x2000, 0x3000 + 272 * done, 128, 128, 136)
        done += count
    assert done == rows


@pytest.mark.parametrize(("offset", "kernel"), [(0, "f_n256_v8"), (2, "f_n256_v1")])
def test_a_models_groups_fill_their_bucket(amd, tmp_path, monkeypatch, offset, kernel):
    text = one_op("quant", ["?x?xbf16"], ["?x?xi8", "?x?xf32"], "group_size = 128")
    monkeypatch.setenv("NORM_DUMP_DIR", str(tmp_path / "dump"))
    library = build_library(tmp_path, f"--filter={kernel}", ir=text)
    (x,) = inputs_for(text, 3, 256)
    with standin_hip.GPUs("gfx942") as gpus:
        register_dump(gpus, tmp_path / "dump")
        arrays, tensors = [], []
        for like in (x, np.zeros((3, 256), np.int8), np.zeros((3, 2), "f")):
            start = offset if like is x else 0
            memory = gpus.allocate(0, start + like.nbytes)[1]
            arrays.append(array := np.frombuffer(memory, like.dtype, offset=start).reshape(like.shape))
            array[...] = like
            tensors.append(f"tensor({array.ctypes.data}, '{like.dtype}', {like.shape}, ({like.shape[1]}, 1))")
        script = "print(library.launch('f', [{}], [{}, {}]))".format(*tensors)
        environment = gpus.environment | {"ROCM_PATH": str(amd / "rocm7")}
        assert run_script(library, script, environment, pass_fds=[gpus.fd]).strip() == str((c.OK, kernel))
    assert not gpus.faults
    assert_within_tolerance(text, [x], arrays[1:])


def test_a_chip_that_was_not_built(on_amd):
    message = "the kernels were built for gfx1100, gfx942, but this GPU is gfx90a"
    assert on_amd("print(call())", "gfx90a:xnack-")[0] == (c.NOT_BUILT, message)


@pytest.mark.parametrize(
    ("function", "action"),
    [
        ("hipGetDeviceProperties", "finding an AMD GPU"),
        ("hipModuleLoadData", "loading the kernel"),
        ("hipModuleLaunchKernel", "the launch"),
    ],
)
def test_a_drivers_error_is_passed_on_and_cleared(on_amd, function, action):
    outcomes, gpus = on_amd("print([call(), call(), hip().hipGetLastError()])", failures={function: 2})
    assert outcomes == [*[(c.DRIVER_ERROR, f"{action} failed: the stand-in's text for 2 (2)")] * 2, 0]
    assert gpus.calls.count(function) == 2


def test_a_damaged_hip_is_not_passed_over(on_amd, amd):
    (path := amd / "damaged/lib/libamdhip64.so").parent.mkdir(parents=True)
    path.write_text("damaged")
    first, second = on_amd("print([call(), call()])", rocm="damaged")[0]
    assert first == second and first[0] == c.DRIVER_ERROR and first[1].startswith(f"cannot load {path}: ")


@pytest.fixture(scope="module")
def nvidia(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvidia")
    build_library(folder, *FLAGS, "--target=sm_90,sm_80", f"--filter={WIDE}")
    source = Path(__file__).with_name("standin_cuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    return folder


@pytest.fixture
def on_nvidia(nvidia):
    library, environment = nvidia / "libnorm_kernels.so", {**os.environ, "LD_LIBRARY_PATH": str(nvidia)}
    return lambda sm, script: run_script(library, script, environment | {"STANDIN_SM": str(sm)}).splitlines()


@pytest.mark.parametrize(("sm", "chip"), [(80, "sm_80"), (89, "sm_80"), (90, "sm_90"), (120, "sm_90")])
def test_the_newest_ptx_that_fits_is_used(on_nvidia, nvidia, sm, chip):
    size = (nvidia / f"{WIDE}.{chip}.ptx").stat().st_size
    dependent = "1 attribute 6 = 1, " * (chip == "sm_90")
    assert on_nvidia(sm, "call(epsilon=2), call(stream=0x70)") == [
        f"load {chip} of {size} bytes",
        f"{dependent}launch on (nil) with 2",
        f"{dependent}launch on 0x70 with 1e-06",
    ]


def test_a_new_context_at_an_old_address_gets_its_own_kernels(on_nvidia):
    lines = on_nvidia(80, "call(), ctypes.CDLL('libcuda.so.1').cuCtxSetCurrent(None), call()")
    assert [line.split()[0] for line in lines] == ["load", "launch"] * 2


@pytest.mark.parametrize(
    ("sm", "outcome"),
    [
        (75, (c.NOT_BUILT, "the kernels were built for sm_80, sm_90, but this GPU is sm_75")),
        (0, (c.DRIVER_ERROR, "finding an NVIDIA GPU failed: no GPU (100)")),
    ],
)
def test_an_old_or_missing_nvidia_gpu(on_nvidia, sm, outcome):
    assert on_nvidia(sm, "print(call())") == [str(outcome)]
