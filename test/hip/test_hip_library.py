"""Which libamdhip64 is used, and what the real one says on a machine with no GPU."""

import ctypes
import ctypes.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import standin_hip

from norm_mlir import NormError
from norm_mlir.runtime.devices import hip

VARIANTS = Path(__file__).parents[1] / "inputs" / "variants.mlir"

WITH_THE_REAL_LIBRARY = """
import ctypes, sys
from norm_mlir.runtime.devices.hip import find_library
from norm_mlir.tools.norm_run import main
library = find_library()
status = library.hipGetDeviceCount(ctypes.byref(ctypes.c_int()))
if not status:
    sys.exit(78)
library.hipGetErrorString.restype = ctypes.c_char_p
print(f"{library.hipGetErrorString(status).decode()} ({status})", flush=True)
sys.exit(main())
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return standin_hip.build(tmp_path_factory.mktemp("hip") / "hip.so", 7)


@pytest.fixture
def place(library, tmp_path, monkeypatch):
    """Puts a copy of the stand-in in a folder that serves as site-packages, with ROCm under `rocm`."""
    # A loaded library stays, so each test has its own name for it.
    name = f"libhip{abs(hash(tmp_path))}"
    monkeypatch.setattr(hip, "_LIBRARY", name)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    for package in ("torch", "_rocm_sdk_core"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("raise SystemExit('the search imported a package')")
    monkeypatch.syspath_prepend(tmp_path)

    def place(folder, suffix=".so"):
        (tmp_path / folder / "lib").mkdir(parents=True, exist_ok=True)
        return shutil.copy(library, tmp_path / folder / "lib" / (name + suffix))

    return place


def mapped():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {Path(line.split(None, 5)[5]) for line in lines if hip._LIBRARY in line}


def test_a_library_that_is_already_loaded_is_the_only_one(place):
    place("rocm")
    place("torch")
    loaded = ctypes.CDLL(path := place("my libraries", "-1a2b3c.so.7.1"))
    assert hip.find_library()._handle == loaded._handle
    assert mapped() == {path}


def test_a_loaded_library_is_used_after_its_file_is_removed(place):
    place("rocm")
    loaded = ctypes.CDLL(path := place("old"))
    path.unlink()
    assert hip.find_library()._handle == loaded._handle


def test_of_several_loaded_libraries_pytorchs_is_used(place):
    loaded = {folder: ctypes.CDLL(place(folder)) for folder in ("rocm", "torch", "other")}
    assert hip.find_library()._handle == loaded["torch"]._handle


@pytest.mark.parametrize(("folder", "suffix"), [("torch", ".so"), ("_rocm_sdk_core", ".so.7")])
def test_the_library_that_pytorch_would_load_comes_before_the_systems(place, folder, suffix):
    place("rocm")
    expected = place(folder, suffix)
    hip.find_library()
    assert mapped() == {expected}


def test_rocm_path_needs_no_development_link(place):
    expected = place("rocm", ".so.6")
    hip.find_library()
    assert mapped() == {expected}


def test_the_latest_core_folder_of_a_newer_rocm_is_found(place):
    place("rocm/core-7.9", ".so.7")
    expected = place("rocm/core-7.10", ".so.8")
    hip.find_library()
    assert mapped() == {expected}


def test_a_missing_library_is_told_from_a_broken_one(place):
    with pytest.raises(NormError, match=r"^found no lib.*ROCM_PATH"):
        hip.find_library()
    place("rocm")
    (path := place("torch")).write_text("damaged")
    with pytest.raises(NormError, match=rf"^cannot load {path}: .*too short"):
        hip.find_library()


def test_another_process_can_use_the_stand_in(library):
    program = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).hipMalloc(ctypes.byref(ctypes.c_void_p()), 48)"
    with standin_hip.GPUs("gfx942") as gpus:
        command = [sys.executable, "-S", "-c", program, library]
        subprocess.run(command, env=gpus.environment, pass_fds=[gpus.fd], check=True)
    assert [(device, len(memory)) for device, memory in gpus.allocations.values()] == [(0, 48)]


@pytest.mark.skipif(not ctypes.util.find_library("amdhip64"), reason="HIP is not installed")
def test_the_real_library_has_every_function_and_explains_a_missing_gpu():
    command = [sys.executable, "-c", WITH_THE_REAL_LIBRARY, VARIANTS, "--target", "gfx942"]
    hidden = os.environ | {"HIP_VISIBLE_DEVICES": "-1"}
    done = subprocess.run(command, env=hidden, capture_output=True, text=True)
    if done.returncode == 78:
        pytest.skip("HIP still finds a GPU")
    assert done.returncode == 1
    # The driver binds all its functions before it counts the devices.
    assert f"no AMD GPU (hipGetDeviceCount failed: {done.stdout.splitlines()[0]})" in done.stderr
    assert "--simulate" in done.stderr


def test_importing_the_aiter_drop_ins_does_not_start_hip():
    program = """
import torch
from norm_mlir.runtime import machine as devices
asked = []
torch.version.hip, devices.default_target = "7.1", lambda: asked.append(1) or "gfx942"
from norm_mlir.compat import aiter
from norm_mlir.compat.aiter.ops.triton.quant import fused_rms_fp8_group_quant
print(len(asked), aiter.dtypes.fp8)
x = torch.ones(1, 128)
print(fused_rms_fp8_group_quant(x, x[0], 1e-6)[0][0].dtype, len(asked))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["0", "torch.float8_e4m3fnuz", "torch.float8_e4m3fnuz", "1"]
